"""The paper's selection: every candidate is scored, and the lowest loss wins (Eq. 4)."""

from torch import Tensor

from wtaflow.config import SelectionConfig
from wtaflow.core.model import FlowModel
from wtaflow.objectives.batch import Batch
from wtaflow.objectives.strategy import SelectionResult, Strategy
from wtaflow.objectives.targets import Targets, score_candidates, select_best_codes
from wtaflow.runtime import linears
from wtaflow.runtime.distributed import World
from wtaflow.runtime.modules import use_eval_mode


class ExactStrategy(Strategy):
    """Scores all K codes of an example on the same noise and time, at training precision."""

    def __init__(self, config: SelectionConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.frozen_weights: dict[str, Tensor] = {}
        """The linear layers' weights, detached and cast once for the current step."""

    def count_forward_passes(self, candidates: int) -> float:
        return candidates if candidates > 1 else 0  # Unlike in the paper, a single code is not scored.

    def describe_objective(self, candidates: int) -> str:
        return f"the paper's objective, K = {candidates}" if candidates else "plain flow matching"

    def begin_step(self, model: FlowModel, candidates: int) -> None:
        self.frozen_weights = linears.freeze_linear_weights(model) if candidates > 1 else {}

    def select_winners(self, model: FlowModel, batch: Batch, chunk_size: int) -> SelectionResult:
        targets = batch.compute_targets(model.flow)
        if batch.codes is None or batch.codes.shape[1] == 1:
            return SelectionResult(targets, None if batch.codes is None else batch.codes[:, 0])
        with use_eval_mode(model), linears.substitute_weights(model, self.frozen_weights):
            return self.select_codes(model, targets, batch.codes, chunk_size)

    def select_codes(
        self, model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int
    ) -> SelectionResult:
        """Select among `codes` [B, K, dim], where K is at least 2. `model` is frozen and in eval mode."""
        scores = score_candidates(model, targets, codes, chunk_size)
        return SelectionResult(targets, select_best_codes(codes, scores), scores)

    def end_step(self, world: World, batch_size: int) -> None:
        self.frozen_weights = {}


STRATEGY = ExactStrategy
