"""The metrics of one training step, summed over its microbatches and processes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from wtaflow.runtime.devices import start_copy_to_host
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng


@dataclass(frozen=True)
class StepResult:
    """The result of one training step, which is the same on every process.

    Attributes:
        step: The step's number, from 1.
        metrics: The loss and any diagnostics, as means over the global batch.
        was_skipped: Whether the loss or the gradient was not finite, so that the weights did not change.
        should_stop: Whether any process had received a stop signal.
    """

    step: int
    metrics: dict[str, float]
    was_skipped: bool
    should_stop: bool


PendingStepResult = Callable[[], StepResult]
"""Waits until the device has finished a step, and for no later work."""


class MetricAccumulator:
    """Sums the metrics of the step that trains on the examples at `indices`, without a device sync."""

    def __init__(self, indices: range, world: World) -> None:
        self._indices = indices
        self._world = world
        self._sums: dict[str, Tensor] = {}

    def count_valid_rows(self, rng: PerExampleRng) -> int:
        """Return how many rows of a microbatch are in the global batch. The others pad the shard."""
        return min(rng.count, max(0, self._indices.stop - rng.start))

    def add_microbatch(self, rng: PerExampleRng, metrics: Mapping[str, Tensor]) -> None:
        """Add a microbatch's `metrics`, each with a row for each example."""
        for name, values in metrics.items():
            term = values.detach()[: self.count_valid_rows(rng)].sum() / len(self._indices)
            self._sums[name] = self._sums[name] + term if name in self._sums else term

    def reduce_metrics(
        self, step: int, gradient_norm: Tensor, should_stop: bool
    ) -> tuple[Tensor, PendingStepResult]:
        """Sum over the processes, so that all agree. Return whether to skip the step, and its result."""
        stop_flag = torch.full((), float(should_stop), device=self._sums["loss"].device)
        loss_and_norm = self._sums["loss"] + gradient_norm
        sums = self._world.all_reduce_sum(torch.stack([*self._sums.values(), loss_and_norm, stop_flag]))
        wait_for_sums = start_copy_to_host(sums)

        def wait_for_result() -> StepResult:
            *means, checked_sum, stop_count = wait_for_sums().tolist()
            metrics = dict(zip(self._sums, means, strict=True))
            return StepResult(step, metrics, not math.isfinite(checked_sum), stop_count > 0)

        return ~sums[-2].isfinite(), wait_for_result
