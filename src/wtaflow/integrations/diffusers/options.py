"""The config of `adapt`, and the defaults that depend on the pipeline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wtaflow.config import AdapterConfig, Recipe
from wtaflow.config.commands import AdaptConfig
from wtaflow.config.recipes import RECIPES
from wtaflow.errors import require
from wtaflow.integrations.diffusers.module_hooks import is_offloaded_layerwise
from wtaflow.training.recipes import resolve_recipe
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.specs import get_pipeline_spec, is_distilled

LEARNING_RATES = {"codes": (1e-4, 10), "lora": (1e-4, 10), "all": (1e-5, 100)}
"""The default `learning_rate` and `code_rate_factor` for each value of `trains`."""


def parse_options(options: Mapping[str, Any]) -> AdaptConfig:
    """Return the config for the keywords of `adapt`, validated as far as is possible without the pipeline."""
    config = AdaptConfig.from_options({"activation_checkpointing": True, **options})
    if resolve_recipe("adapter", config.recipe_overrides).selection != "balanced":
        return config
    require(
        config.adapter.crop != "buckets",
        "selection='balanced' shares noise between steps, so it needs square crops; got crop='buckets'.",
    )
    return replace(config, adapter=replace(config.adapter, crop="square"))


def resolve_config(config: AdaptConfig, pipeline: Any) -> tuple[AdapterConfig, Recipe]:
    """Return the adapter settings and the recipe, with unset fields filled in from `pipeline`.

    Raises:
        WtaflowError: If `adapt` does not support the pipeline's class, or `image_size` is invalid for it.
    """
    get_pipeline_spec(pipeline)
    adapter = config.adapter
    network = pipelines.get_network(pipeline)
    distilled = is_distilled(network, pipeline)
    trains = adapter.trains or ("codes" if distilled else "lora")
    latent_size = pipelines.get_latent_shape(pipeline, adapter.image_size)[-1]
    can_offload = trains != "all" and not config.runtime.fsdp
    settings = replace(
        adapter,
        trains=trains,
        image_size=latent_size * pipelines.get_pixels_per_cell(pipeline),
        crop=adapter.crop or "buckets",
        offload=adapter.offload or (can_offload and is_offloaded_layerwise(network)),
    )
    learning_rate, code_rate_factor = LEARNING_RATES[trains]
    defaults = replace(RECIPES["adapter"], learning_rate=learning_rate, code_rate_factor=code_rate_factor)
    if distilled:  # A distilled network never runs without its caption.
        defaults = replace(defaults, label_dropout=0)
    return settings, resolve_recipe(defaults, config.recipe_overrides)
