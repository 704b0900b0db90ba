"""Choosing and resolving a job's recipe, and a recipe's learning rate and EMA schedules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from wtaflow.backbones.transformer import ImageTransformer
from wtaflow.config import Recipe
from wtaflow.config.recipes import DISTILL, RECIPES, SIT
from wtaflow.config.training import DEFAULT_CANDIDATES
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, require
from wtaflow.wrappers.wrapped import WrappedBackbone

MAX_SMALL_MODEL_PARAMETERS = 10_000_000


def get_default_recipe(model: FlowModel, has_new_classes: bool, overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe that a call starts from if it names none, given its `overrides`.

    The paper's objective distorts mode weights, and its evidence covers large image models only, so only
    those get its recipe. Any other model gets balanced competition, unless the call names another selection,
    or else a number of candidates, which belongs to the paper's objective and its controls.
    """
    if _is_image_model(model) and not is_small_model(model):
        return get_paper_recipe(model)
    if overrides.get("selection", "exact" if "candidates" in overrides else "balanced") == "balanced":
        return _limit_learning_rate(RECIPES["balanced-finetune" if has_new_classes else "balanced"], model)
    return _limit_learning_rate(RECIPES["finetune" if has_new_classes else "small"], model)


def get_paper_recipe(model: FlowModel) -> Recipe:
    """Return the paper's recipe for the model's family, or SiT's, with an EMA that suits any run length."""
    return replace(RECIPES.get(model.backbone.family, SIT), ema_ramp=True)


def get_distillation_recipe(teacher: FlowModel) -> Recipe:
    """Return the recipe that `distill` starts from."""
    return _limit_learning_rate(DISTILL, teacher)


def is_small_model(model: FlowModel) -> bool:
    """Return whether the backbone has fewer than `MAX_SMALL_MODEL_PARAMETERS` parameters."""
    return sum(weight.numel() for weight in model.backbone.parameters()) < MAX_SMALL_MODEL_PARAMETERS


def _limit_learning_rate(recipe: Recipe, model: FlowModel) -> Recipe:
    """wtaflow's learning rates were tuned on small models, so a large model gets at most the paper's."""
    if is_small_model(model):
        return recipe
    return replace(recipe, learning_rate=min(recipe.learning_rate, SIT.learning_rate))


def _is_image_model(model: FlowModel) -> bool:
    """A built-in or diffusers image network counts even without a codec, as its samples are latents."""
    backbone = model.backbone
    if isinstance(backbone, WrappedBackbone) and backbone.config.network_spec:
        return True
    return model.image_format is not None or isinstance(backbone, ImageTransformer)


def resolve_recipe(recipe: str | Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Return `recipe`, or the recipe of that name, with `overrides` applied."""
    if isinstance(recipe, str):
        require(recipe in RECIPES, f"There is no recipe '{recipe}'. The recipes are {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
    # A length given in either unit replaces the recipe's.
    for unset in ({"steps": None, "epochs": None}, {"warmup_steps": 0, "warmup_epochs": 0}):
        if unset.keys() & overrides.keys():
            overrides = {**unset, **overrides}
    selection = overrides.get("selection", recipe.selection)
    if DEFAULT_CANDIDATES.get(selection) != DEFAULT_CANDIDATES.get(recipe.selection):
        overrides = {"candidates": None, **overrides}
    return replace(recipe, **overrides)


@dataclass(frozen=True)
class Schedule:
    """The schedules of `recipe` on a dataset of `example_count` examples. `step` counts from 0."""

    recipe: Recipe
    example_count: int | None

    @property
    def steps(self) -> int:
        """The run's length in steps."""
        return self.recipe.steps or max(1, self._count_steps(self.recipe.epochs or 0))

    @property
    def warmup_steps(self) -> int:
        """The number of steps over which the learning rate rises from zero."""
        return self.recipe.warmup_steps + self._count_steps(self.recipe.warmup_epochs)

    def get_learning_rate(self, step: int) -> float:
        """Return the backbone's learning rate."""
        return self._compute_learning_rate(step, self.warmup_steps)

    def get_code_learning_rate(self, step: int) -> float:
        """Return the code pathway's learning rate."""
        code_warmup = self.recipe.code_warmup_steps
        warmup = self.warmup_steps if code_warmup is None else code_warmup
        return self.recipe.code_rate_factor * self._compute_learning_rate(step, warmup)

    def get_ema_decay(self, step: int) -> float:
        """Return the EMA's decay.

        The ramp weights step n by about n⁸, so the average is a tenth of the run old at any checkpoint.
        It gives the initial weights no weight, and does not depend on the planned length.
        """
        recipe = self.recipe
        return min(recipe.ema_decay, step / (step + 9)) if recipe.ema_ramp else recipe.ema_decay

    def estimate_ema_progress(self) -> float:
        """Return the fraction of the weights' change that the final EMA has, if they change linearly."""
        decay = self.recipe.ema_decay
        steps = self.steps
        if self.recipe.ema_ramp:
            return 0.9 if decay else 1.0
        return 0.0 if decay == 1 else 1 - decay * (1 - decay**steps) / (steps * (1 - decay))

    def _compute_learning_rate(self, step: int, warmup_steps: int) -> float:
        recipe = self.recipe
        final = recipe.final_rate_factor
        warmup = min(1.0, (step + 1) / max(warmup_steps, 1))
        remaining = min(1.0, (self.steps - step) / max(recipe.cooldown * self.steps, 1))
        _, factor = max((change for change in recipe.rate_changes if change[0] <= step), default=(0, 1.0))
        return recipe.learning_rate * warmup * (final + (1 - final) * remaining) * factor

    def _count_steps(self, epochs: float) -> int:
        """An epoch has only full batches, as in the paper: 10 of ImageNet at 256 are 50,040 steps."""
        if not epochs:
            return 0
        if self.example_count is None:
            raise WtaflowError("An endless stream of examples has no epochs. Set steps in place of epochs.")
        return round(epochs * max(1, self.example_count // self.recipe.batch_size))
