"""Short in-memory training runs, which measure the step time and compare learning rates."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from wtaflow.config import Recipe
from wtaflow.data.examples import Examples
from wtaflow.jobs.job_context import JobContext
from wtaflow.sweeps.verdict import SIGNIFICANCE_Z_SCORE
from wtaflow.training.job import set_objective
from wtaflow.training.trainer import Trainer
from wtaflow.wrappers.model_utils import copy_for_training

LEARNING_RATE_FACTOR = 4
MAX_LEARNING_RATE_CHANGES = 3
"""How many times the default learning rate may be multiplied or divided by `LEARNING_RATE_FACTOR`."""
MIN_RELATIVE_GAINS = {1: 0.002, -1: 0.05}
"""The fraction by which a higher (1) or lower (-1) learning rate must reduce the loss. A new optimizer's
first steps disturb a trained model, so a short trial is biased towards lower learning rates."""


@dataclass(frozen=True)
class Trial:
    """The result of a trial: the loss of each step in its second half, and the mean duration of a step."""

    losses: np.ndarray
    step_seconds: float

    def is_better_than(self, other: "Trial", min_relative_gain: float) -> bool:
        """Return whether the paired losses are lower significantly, and by at least `min_relative_gain`."""
        if not np.isfinite([*self.losses, *other.losses]).all():
            return bool(np.isfinite(self.losses).all())
        gains = other.losses - self.losses
        threshold = SIGNIFICANCE_Z_SCORE * gains.std(ddof=1) / np.sqrt(len(gains))
        return bool(gains.mean() > max(threshold, min_relative_gain * other.losses.mean()))


def run_trial(context: JobContext, examples: Examples, recipe: Recipe) -> Trial:
    """Train a copy of the initial model in memory. Trials with one seed share their data and noise."""
    model = copy_for_training(context.initial_model)
    set_objective(model, recipe)
    trainer = Trainer(model, examples, recipe, replace(context.runtime, compile=False), context.world)
    steps = trainer.schedule.steps
    start_time = time.monotonic()
    pending = [trainer.train_step() for _ in range(steps)]
    losses = np.array([outcome().metrics["loss"] for outcome in pending[steps // 2 :]])
    return Trial(losses, context.world.run_on_main(lambda: (time.monotonic() - start_time) / steps))


def search_learning_rate(run_trial_at: Callable[[float], Trial], default: float) -> float:
    """Raise or lower the learning rate from `default` while that clearly reduces the loss, and return it."""
    exponent = 0
    trials = {exponent: run_trial_at(default)}
    for direction in (1, -1):
        while abs(neighbor := exponent + direction) <= MAX_LEARNING_RATE_CHANGES and neighbor not in trials:
            trials[neighbor] = run_trial_at(default * LEARNING_RATE_FACTOR**neighbor)
            has_diverged = direction < 0 and not np.isfinite(trials[exponent].losses).all()
            is_better = trials[neighbor].is_better_than(trials[exponent], MIN_RELATIVE_GAINS[direction])
            if not has_diverged and not is_better:
                break
            exponent = neighbor
    return default * LEARNING_RATE_FACTOR**exponent
