"""Detecting divergence, from the loss on fixed training examples and from skipped steps."""

import logging
import math

import torch
from torch import Tensor

from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.errors import DivergedError, require
from wtaflow.objectives.batch import BatchLoader
from wtaflow.objectives.loss import WinnerTakeAllLoss
from wtaflow.objectives.targets import MAX_AUDIT_CANDIDATES
from wtaflow.runtime.sharding import gather_full_tensor
from wtaflow.training.parallel import reshard_weights
from wtaflow.training.step_result import StepResult
from wtaflow.training.trained_weights import TrainedWeights

log = logging.getLogger(__name__)

MAX_LOSS_RATIO = 1.25
"""Weights have diverged when their loss is more than this many times the run's initial loss."""
MAX_UNTRAINED_LOSS_RATIO = 2.0
"""The same, for a model that starts no better than a prediction of zero."""
LOSS_TOLERANCE = 0.01
"""This fraction of the targets' mean square is added to the threshold: the initial loss may be near zero."""
MIN_EXAMPLES = 4
MAX_EXAMPLES = 64
MAX_CHECK_MACS = 1e9
"""The check uses more examples than one batch only while a pass over them costs less than this."""
MAX_CONSECUTIVE_SKIPS = 10
MAX_RECOVERY_STEPS = 200
"""A loss may spike and recover, so a run fails only if it is still too high after this many steps."""


class DivergenceDetector:
    """Compares a run's weights with their values at construction, which must be the initial ones.

    The loss is that of the first examples of the data order, each at a fixed time and with the best of a
    few fixed candidates. Every process must make the same calls.

    Raises:
        WtaflowError: If the loss is not finite before training.
    """

    def __init__(
        self,
        run: RunDirectory,
        loss: WinnerTakeAllLoss,
        weights: TrainedWeights,
        loader: BatchLoader,
        micro_batch_size: int,
    ) -> None:
        self._run = run
        self._loss = loss
        self._weights = weights
        self._loader = loader
        self._micro_batch_size = micro_batch_size
        self._consecutive_skips = 0
        self._first_diverged_step: int | None = None

        affordable_count = int(MAX_CHECK_MACS // loss.profile.macs)
        self._example_count = min(max(loader.recipe.batch_size, affordable_count, MIN_EXAMPLES), MAX_EXAMPLES)
        losses = self._compute_example_losses()
        self._is_valid = losses.isfinite().all(dim=1)  # A non-finite example says nothing about the weights.
        require(self._is_valid.any(), "The loss is not finite before training. Check the data and the model.")
        self._initial_loss, zero_loss = losses[self._is_valid].mean(dim=0).tolist()
        max_ratio = MAX_LOSS_RATIO if self._initial_loss < 0.9 * zero_loss else MAX_UNTRAINED_LOSS_RATIO
        self._threshold = max_ratio * self._initial_loss + LOSS_TOLERANCE * zero_loss

    @property
    def has_too_many_skips(self) -> bool:
        """Whether so many consecutive steps were skipped that the run must end."""
        return self._consecutive_skips >= min(MAX_CONSECUTIVE_SKIPS, self._weights.schedule.steps)

    def record_step(self, result: StepResult) -> None:
        """Count a step if it was skipped."""
        self._consecutive_skips = self._consecutive_skips + 1 if result.was_skipped else 0
        if result.was_skipped:
            log.warning("Step %d was skipped: its loss or gradient is not finite.", result.step)

    def check_skipped_steps(self, step: int) -> None:
        """Raise `DivergedError` if `has_too_many_skips`."""
        if self.has_too_many_skips:
            cause = f"the loss or gradient was not finite in {self._consecutive_skips} consecutive steps"
            raise self._create_error(step, f"{cause}. Check the data.")

    def check_weights(self, step: int) -> bool:
        """Return whether the weights after `step` may be saved, so that pruning never leaves only bad ones.

        Raises:
            DivergedError: If they have diverged and the run cannot recover.
        """
        loss = self._compute_max_loss()
        if loss <= self._threshold:
            self._first_diverged_step = None
            return True
        self._first_diverged_step = self._first_diverged_step or step
        deadline = min(self._first_diverged_step + MAX_RECOVERY_STEPS, self._weights.schedule.steps)
        if math.isinf(loss) or step >= deadline or self.has_too_many_skips:
            raise self._create_error(step, f"{self._describe_loss(loss)}. {self._describe_learning_rate()}")
        log.warning("No checkpoint is saved after step %d: %s.", step, self._describe_loss(loss))
        return False

    def check_finished_run(self) -> None:
        """Raise `WtaflowError` if the restored weights have diverged."""
        loss = self._compute_max_loss()
        require(
            loss <= self._threshold,
            f"{self._run.path} holds diverged weights: {self._describe_loss(loss)}. "
            f"{self._describe_learning_rate()}",
        )

    def _compute_max_loss(self) -> float:
        """Return the higher of the online weights' loss and their EMA's, or infinity if not finite."""
        online_loss = self._compute_mean_loss()
        with self._weights.use_ema():
            return max(online_loss, self._compute_mean_loss())

    @torch.no_grad()
    def _compute_mean_loss(self) -> float:
        norm = gather_full_tensor(torch.nn.utils.get_total_norm(list(self._weights.online.values())))
        loss = float(self._compute_example_losses()[self._is_valid, 0].mean())
        return loss if math.isfinite(loss + float(norm)) else math.inf

    @torch.no_grad()
    def _compute_example_losses(self) -> Tensor:
        """Return [count, 2] on every process's CPU: each example's loss, and the loss of predicting zero."""
        loader = self._loader
        rows = []
        for rng in loader.split_microbatches(range(self._example_count), self._micro_batch_size):
            batch = loader.load_batch(rng, min(loader.recipe.candidates, MAX_AUDIT_CANDIDATES))
            zero_losses = batch.compute_targets(loader.model.flow).compute_errors(
                loader.model, torch.zeros_like(batch.data)
            )
            with self._loss.evaluation_mode():
                losses = self._loss.compute_validation_losses(batch)
            rows.append(torch.stack([losses, zero_losses], dim=1))
        reshard_weights(self._loss)  # The shards may now be swapped with the EMA.
        return loader.world.all_gather_rows(torch.cat(rows).cpu())[: self._example_count]

    def _describe_loss(self, loss: float) -> str:
        subject = f"the loss on {self._example_count} fixed examples"
        if not math.isfinite(loss):
            return f"{subject} is not finite"
        return f"{subject} has risen from {self._initial_loss:.3g} to {loss:.3g}, above {self._threshold:.3g}"

    def _describe_learning_rate(self) -> str:
        recipe = self._loader.recipe
        rates = f"{recipe.learning_rate:g}"
        if recipe.candidates:
            rates += f", and {recipe.learning_rate * recipe.code_rate_factor:g} for the codes"
        return (
            f"The likely cause is the learning rate, {rates}. "
            "Start a new run with a lower learning_rate, or with clip_norm."
        )

    def _create_error(self, step: int, reason: str) -> DivergedError:
        saved_steps = self._run.list_saved_steps()
        last_good = self._run.get_checkpoint_path(saved_steps[-1]) if saved_steps else self._run.pretrained
        location = f" The last good weights are in {last_good}." if last_good.exists() else ""
        return DivergedError(f"Training diverged by step {step}: {reason}{location}")
