"""The interface of a selection strategy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from wtaflow.config import SelectionConfig
from wtaflow.core.model import FlowModel
from wtaflow.objectives.batch import Batch, BatchLoader
from wtaflow.objectives.targets import MAX_AUDIT_CANDIDATES, Targets, score_candidates
from wtaflow.runtime.distributed import World


@dataclass(frozen=True)
class SelectionResult:
    """The winners of a batch of B examples.

    Attributes:
        targets: The noisy states and target velocities, which follow from the selected noise.
        code: [B, dim], each example's winning code, or None for plain flow matching.
        scores: [B, n], the exact losses of each example's first n codes, if they were computed.
    """

    targets: Targets
    code: Tensor | None
    scores: Tensor | None = None

    def compute_losses(self, model: FlowModel, wrapper: nn.Module | None = None) -> Tensor:
        """Return the winners' losses [B] (Eq. 5). `wrapper`, such as DDP, is called in place of `model`."""
        torch.clear_autocast_cache()  # Selection may have cached casts of the weights that carry no graph.
        return self.targets.compute_losses_at(model, model.compute_offsets(self.code), wrapper)


class Strategy(ABC):
    """Selects each example's noise and code.

    Each training step calls `plan_step`, `begin_step`, `select_winners` for each microbatch, and `end_step`,
    on every process. `wta_loss` cannot read ahead in the data, so it omits `plan_step`.

    Args:
        config: The selection's settings.
        seed: Initializes any weights that the strategy itself learns.
    """

    supports_sharding: ClassVar[bool] = True
    """Whether it works under FSDP2, where a weight is unsharded only inside its block's forward pass."""

    def __init__(self, config: SelectionConfig, seed: int) -> None:
        self.config = config
        self.seed = seed

    @abstractmethod
    def count_forward_passes(self, candidates: int) -> float:
        """Return the cost of selection for one example, in forward passes of the network."""

    @abstractmethod
    def describe_objective(self, candidates: int) -> str:
        """Return a short name of the objective, for the log and the report."""

    def plan_step(self, loader: BatchLoader, indices: range, chunk_size: int) -> None:
        """Read ahead in `loader`, to select for many steps at once. `indices` are the next step's."""

    def begin_step(self, model: FlowModel, candidates: int) -> None:
        """Prepare the state that the microbatches of one step share, in the current autocast."""

    @abstractmethod
    def select_winners(self, model: FlowModel, batch: Batch, chunk_size: int) -> SelectionResult:
        """Select for each example of `batch`, running at most `chunk_size` rows through `model` at once."""

    def end_step(self, world: World, batch_size: int) -> None:
        """Finish a step, in which the processes of `world` shared `batch_size` examples."""

    def compute_diagnostics(
        self, model: FlowModel, batch: Batch, winners: SelectionResult, chunk_size: int
    ) -> dict[str, Tensor]:
        """Return metrics [B] for the log, which show whether the candidates compete."""
        if batch.codes is None:
            return {}
        scores = winners.scores
        if scores is None:
            codes = batch.codes[:, :MAX_AUDIT_CANDIDATES]
            scores = score_candidates(model, winners.targets, codes, chunk_size)
        return {
            "winner_loss": winners.compute_losses(model),
            "mean_loss": scores.nanmean(dim=1),
            "spread": scores.std(dim=1, correction=0),
            "base_loss": winners.targets.compute_losses(model, None),
        }

    def compute_validation_losses(self, model: FlowModel, batch: Batch, chunk_size: int) -> Tensor:
        """Return each example's loss [B] with its best candidate, which only divergence increases."""
        targets = batch.compute_targets(model.flow)
        if batch.codes is None:
            return targets.compute_losses(model, None)
        return score_candidates(model, targets, batch.codes, chunk_size).amin(dim=1)

    def get_metrics(self) -> dict[str, float]:
        """Return the strategy's own metrics for the log."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state that a checkpoint needs for an exact resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state that `state_dict` returned."""
