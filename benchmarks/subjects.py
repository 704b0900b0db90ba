"""Random models and data of real sizes, and the time of the trainer's steps on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from timing import measure_seconds
from torch import Tensor

from wtaflow import Flow, FlowModel, Recipe
from wtaflow.backbones.sit import SIZES, SiTConfig
from wtaflow.config import TrainingRuntimeConfig
from wtaflow.core.backbone import Backbone
from wtaflow.data.examples import Examples
from wtaflow.objectives.estimated import MIN_AUDITED_EXAMPLES
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.training.trainer import Trainer

SHAPES = {f"{name}/2": SiTConfig(**size) for name, size in SIZES.items()} | {
    "odd": SiTConfig(depth=7, width=320, num_heads=5, input_size=24, patch_size=3),
    "tiny": SiTConfig(depth=1, width=32, num_heads=2, input_size=4, num_classes=10),
}
"""Nothing was tuned on `odd`, and `tiny` is only for smoke tests."""
STEPS_PER_POOL = 8


@dataclass
class CachedLatents:
    backbone: Backbone
    size: int | None = None

    def compute_fingerprint(self) -> str:
        return "random"

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """There is nothing to read."""

    def load_batch(self, rng: PerExampleRng) -> tuple[Tensor, Tensor]:
        return rng.normal("data", *self.backbone.shape), self.get_conditions(rng)

    def get_conditions(self, rng: PerExampleRng) -> Tensor:
        return (self.backbone.num_classes * rng.uniform("label")).long()


@torch.no_grad()
def create_random_model(backbone: Backbone) -> FlowModel:
    """Return a model with no zero weights, so that its candidates differ."""
    model = FlowModel(backbone, Flow()).add_codes()
    for weight in model.parameters():
        if not weight.any():
            weight.normal_(std=0.02)
    return model.eval()


def _measure_balanced_step_time(
    model: FlowModel, examples: Examples, recipe: Recipe, runtime: TrainingRuntimeConfig
) -> float:
    """Average over one pool and its matching. benchmarks/matching.py times the matching of larger pools."""
    recipe = replace(recipe, pool=STEPS_PER_POOL * recipe.batch_size)
    trainer = Trainer(model, examples, recipe, runtime, World())
    trainer.train_step()  # Compiles. The steps that follow include the start of exactly one more pool.
    return measure_seconds(lambda: [trainer.train_step() for _ in range(STEPS_PER_POOL)]) / STEPS_PER_POOL


def measure_step_time(
    model: FlowModel, recipe: Recipe, repeats: int, examples: Examples | None = None, **runtime: Any
) -> float:
    """Return the mean step time of a long run whose estimates are trusted, including the audits."""
    recipe = replace(recipe, min_gain=-1e9)  # Random weights say nothing about the gain kept.
    examples = examples or CachedLatents(model.backbone)
    if recipe.selection == "balanced":
        return _measure_balanced_step_time(model, examples, recipe, TrainingRuntimeConfig(**runtime))
    trainer = Trainer(model, examples, recipe, TrainingRuntimeConfig(**runtime), World())

    def measure_steps(steps_since_audit: int, count: int) -> float:
        def run_steps() -> None:
            for _ in range(count):
                tally = torch.tensor([steps_since_audit, MIN_AUDITED_EXAMPLES, 1.0, 1.0])
                trainer.strategy.load_state_dict({"tally": tally})
                trainer.train_step()

        return measure_seconds(run_steps) / count

    measure_steps(1, 1)  # Compiles
    unaudited_seconds = measure_steps(1, repeats)
    if recipe.selection == "exact":
        return unaudited_seconds
    measure_steps(0, 1)
    return unaudited_seconds + (measure_steps(0, 1) - unaudited_seconds) / recipe.audit_every
