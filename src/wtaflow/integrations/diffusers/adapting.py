"""`adapt`: post-train a text-to-image pipeline on captioned images, and write an adapter."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from wtaflow.checkpoints.run_directory import RUN_FORMAT, RunDirectory
from wtaflow.config import AdapterConfig, Recipe
from wtaflow.config.commands import AdaptConfig, TrainConfig
from wtaflow.config.keywords import AdaptKeywords
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.data.sources import ImageSource, open_images
from wtaflow.errors import WtaflowError, require
from wtaflow.integrations.diffusers.adapter_files import check_adapter_directory, write_adapter
from wtaflow.integrations.diffusers.attaching import get_attachment
from wtaflow.integrations.diffusers.base_network import check_trainable, copy_network, get_quantization_kwargs
from wtaflow.integrations.diffusers.captioned_examples import (
    BUCKETS_SUFFIX,
    CaptionedExamples,
    is_cache_directory,
)
from wtaflow.integrations.diffusers.memory import GB, check_weights_fit, compute_memory_estimate
from wtaflow.integrations.diffusers.meta_pipeline import load_meta_pipeline
from wtaflow.integrations.diffusers.options import parse_options, resolve_config
from wtaflow.runtime.budgets import get_total_memory
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.storage.job_directory import open_job_directory
from wtaflow.storage.output_manifest import require_owned_directory
from wtaflow.training.job import run_training
from wtaflow.wrappers.diffusers import pipelines, schedulers
from wtaflow.wrappers.wrap import wrap


@track_rank_failure
def adapt(
    pipeline: pipelines.PipelineSource, data: ImageSource, out: str | Path, **options: Unpack[AdaptKeywords]
) -> Path:
    """Post-train a text-to-image pipeline on captioned images, and write an adapter for `attach`.

    The pipeline is not modified. The same call resumes an interrupted job.

    Args:
        pipeline: A Stable Diffusion 1.5, XL or 3, Flux, Flux 2, Flux 2 Klein, Sana or Qwen-Image pipeline,
            its directory, or its Hub id. It may be offloaded, cast layerwise or quantised.
        data: Captioned images: a directory with a .txt for each or a metadata.csv, a list, parquet or tar.
        out: The output directory for the run, the cached embeddings and the adapter.
        **options: Fields of `AdapterConfig`, `Recipe` and `TrainingRuntimeConfig`, such as `trains`.

    Returns:
        The adapter's directory, `out/adapter`.

    Raises:
        WtaflowError: If a setting is invalid, the pipeline is unsupported, the images have no captions, `out`
            holds other files, or the job exceeds GPU memory. The message then lists settings that would fit.

    Example:
        >>> adapter = wtaflow.adapt(pipeline, "photos", "runs/photos", trains="lora", steps=1000)
        >>> wtaflow.attach(pipeline, adapter)
    """
    config = parse_options(options)
    out = Path(out).expanduser()
    world = init_distributed()
    device = choose_device(config.runtime.device)
    images = open_images(data)
    world.run_on_main(lambda: _check_output_directory(out))

    pipeline = _load_pipeline(pipeline, config, device)
    network = pipelines.get_network(pipeline)
    settings, recipe = resolve_config(config, pipeline)
    is_sharded = config.runtime.fsdp and world.size > 1
    require(get_attachment(network) is None, "pipeline has an adapter attached. Call wtaflow.detach first.")
    check_trainable(network, settings, is_sharded=is_sharded)
    if config.adapter.crop is None and world.run_on_main(
        lambda: _has_square_crops(RunDirectory(out / "run"))
    ):
        settings = replace(settings, crop="square")
    examples = CaptionedExamples(images, pipeline, settings, recipe, out / "cache")
    shape = pipelines.get_latent_shape(pipeline, settings.image_size)
    flow = schedulers.build_flow(network, pipeline.scheduler, shape, for_training=True)

    with open_job_directory(out, world):
        examples.fill_cache(device, world, config.runtime.quiet)
        try:
            model = _build_model(network, flow, settings, recipe, device, is_sharded=is_sharded)
            train_config = TrainConfig(recipe=recipe, runtime=config.runtime)
            model = run_training(model, examples, out / "run", train_config)
        except torch.OutOfMemoryError as error:
            estimate = compute_memory_estimate(pipeline, config, get_total_memory(device) / GB)
            raise WtaflowError(f"The GPU ran out of memory. {estimate.describe_alternatives()}") from error
        world.run_on_main(
            lambda: write_adapter(out / "adapter", model, pipeline, settings, recipe, len(images))
        )
    return out / "adapter"


def _load_pipeline(source: pipelines.PipelineSource, config: AdaptConfig, device: torch.device) -> Any:
    """Return the pipeline. A job whose weights exceed GPU memory fails before they are downloaded."""
    dtype = pipelines.get_weight_dtype(device, config.runtime.precision)
    if math.isfinite(memory := get_total_memory(device)):
        check_weights_fit(load_meta_pipeline(source, dtype), config, memory / GB)
    if not isinstance(source, str | Path):
        return source
    return pipelines.load_pipeline(source, dtype, **get_quantization_kwargs(config.adapter, dtype))


def _build_model(
    network: Any,
    flow: Flow,
    settings: AdapterConfig,
    recipe: Recipe,
    device: torch.device,
    *,
    is_sharded: bool,
) -> FlowModel:
    """Return the model to train, with only those weights on `device` that will stay there."""
    is_frozen = settings.trains != "all"
    # FSDP2 moves the blocks from the host one at a time, as it shards them.
    on_host = is_frozen and (settings.offload or is_sharded)
    base = copy_network(network, in_float8=settings.quantize == "float8", on_host=on_host)
    # Frozen weights move to the device once and are shared. The trainer copies trainable ones there.
    return wrap(
        base.to(device if is_frozen else "cpu"),
        flow,
        None if settings.sites == "time" else settings.sites,
        trains=settings.trains,
        lora_rank=settings.lora_rank,
        code_dim=recipe.code_dim,
        seed=recipe.seed,
    )


def _has_square_crops(run: RunDirectory) -> bool:
    return bool(run.list_saved_steps()) and not str(run.read_manifest().get("data")).endswith(BUCKETS_SUFFIX)


def _check_output_directory(directory: Path) -> None:
    run_manifest = directory / "run" / "run.json"
    require(
        RUN_FORMAT.is_format_of(run_manifest)
        or is_cache_directory(directory / "cache")  # The job was interrupted while encoding.
        or not any(directory.glob("[!.]*")),
        f"{directory} holds other files. Choose a new or empty directory.",
    )
    require_owned_directory(run_manifest, RUN_FORMAT)
    check_adapter_directory(directory / "adapter")
