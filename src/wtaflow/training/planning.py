"""`plan`: what `train` would do and what it would cost (Eq. 18 to 20), without training."""

from dataclasses import dataclass
from typing import Unpack

import torch

from wtaflow.backbones.families import BACKBONES
from wtaflow.checkpoints.loading import ModelSource, create, ensure_model_loaded
from wtaflow.checkpoints.presets import IMAGENET_IMAGE_COUNT, PRESETS, find_preset
from wtaflow.config import Architecture, Recipe
from wtaflow.config.commands import TrainConfig
from wtaflow.config.keywords import TrainKeywords
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import should_drop_classes
from wtaflow.data.examples import Examples
from wtaflow.data.images import ImageDataset
from wtaflow.data.tensors import TensorSource, open_tensors
from wtaflow.errors import WtaflowError, require
from wtaflow.runtime.distributed import World
from wtaflow.training.inputs import TrainingData, open_source
from wtaflow.training.recipes import Schedule, get_default_recipe, resolve_recipe
from wtaflow.training.trainer import BACKWARD_RATIO, count_forward_passes


@dataclass(frozen=True)
class Plan:
    """A run's resolved `recipe`, its number of `examples` and `steps`, and its estimated cost."""

    recipe: Recipe
    examples: int
    steps: int
    plain_macs: int
    """F₀: the multiply-accumulates of one example's forward pass without codes."""
    coded_macs: int
    """F₁: the multiply-accumulates of one example's forward pass with the code pathway."""
    pretraining_examples: int | None
    """How many examples a released model of this architecture was pretrained on, if there is one."""

    @property
    def flops(self) -> float:
        """The floating-point operations of the whole run (Eq. 18)."""
        return 2 * self.steps * self.recipe.batch_size * count_forward_passes(self.recipe) * self.coded_macs

    @property
    def cost_ratio(self) -> float:
        """A step's cost, in steps of plain flow matching (Eq. 19)."""
        return count_forward_passes(self.recipe) / (1 + BACKWARD_RATIO) * self.coded_macs / self.plain_macs

    @property
    def share_of_pretraining(self) -> float | None:
        """The run's cost as a fraction of the released model's pretraining (Eq. 20), where that is known."""
        if self.pretraining_examples is None:
            return None
        return self.steps * self.recipe.batch_size / self.pretraining_examples * self.cost_ratio


def plan(
    init: ModelSource | Architecture,
    data: TrainingData | None = None,
    *,
    recipe: str | Recipe | None = None,
    new_classes: bool = False,
    **options: Unpack[TrainKeywords],
) -> Plan:
    """Return what `train` would do and what it would cost, without training or downloading a preset.

    Args:
        init: A model, anything that `load` takes, or an `Architecture`.
        data: The training data, as for `train`. By default, a set of ImageNet's size is assumed.
        recipe: A `Recipe` or its name. By default, the one that `train` would choose.
        new_classes: Whether the model's classes would be replaced by those of `data`.
        **options: Fields of `Recipe`, which override it, and of `TrainingRuntimeConfig`.

    Raises:
        WtaflowError: For a wrapped model, whose cost cannot be counted without running it.

    Example:
        >>> wtaflow.plan("SiT-XL/2", recipe="sit").steps
        50040
    """
    overrides = TrainConfig.from_options(options).recipe_overrides
    expects_images = True
    if isinstance(init, Architecture):
        recipe = recipe or "pretrain"
        init = create(init, ["any"])
    if preset := find_preset(init):
        family = preset.family.replace("repa", "sit")
        config = preset.config
        conditioner = None
    else:
        initial_model = ensure_model_loaded(init)
        family = initial_model.backbone.family
        config = initial_model.backbone.config
        conditioner = initial_model.conditioner
        require(family in BACKBONES, "The cost of a wrapped model cannot be counted without running it.")
        expects_images = initial_model.image_format is not None
    source = None if data is None else open_source(data, expects_images, False, World())
    images = source if isinstance(source, ImageDataset) else None
    examples = IMAGENET_IMAGE_COUNT if source is None else _count_examples(source)
    with torch.device("meta"):
        model = FlowModel(BACKBONES[family][0](config), Flow())
        new_classes = new_classes or (images is not None and should_drop_classes(model, images))
        resolved = resolve_recipe(recipe or get_default_recipe(model, new_classes, overrides), overrides)
        plain_macs = model.count_macs()
        if conditioner is not None:
            resolved = resolve_recipe(
                resolved, {"code_dim": conditioner.dim, "code_variant": conditioner.variant}
            )
        if resolved.candidates:
            model.add_codes(resolved.code_dim, resolved.code_variant)
    pretraining_examples = next(
        (entry.pretraining_examples for entry in PRESETS.values() if entry.config == config), None
    )
    steps = Schedule(resolved, examples).steps
    return Plan(resolved, examples, steps, plain_macs, model.count_macs(), pretraining_examples)


def _count_examples(source: ImageDataset | Examples | TensorSource) -> int:
    if isinstance(source, ImageDataset):
        return len(source)
    size = (source if isinstance(source, Examples) else open_tensors(source)).size
    if size is None:
        raise WtaflowError("plan requires data with a finite size; got an endless stream of examples.")
    return size
