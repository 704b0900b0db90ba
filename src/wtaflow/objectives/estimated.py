"""The base of quantized and screened selection: rank by an estimate, audit it, and fall back if it fails."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from wtaflow.config import SelectionConfig
from wtaflow.core.model import FlowModel
from wtaflow.errors import require
from wtaflow.objectives.exact import ExactStrategy
from wtaflow.objectives.strategy import SelectionResult
from wtaflow.objectives.targets import Targets, gather_columns, score_candidates, select_best_codes
from wtaflow.runtime.distributed import World

MIN_AUDITED_EXAMPLES = 64
"""An estimate is not trusted until this many examples have been audited."""
AUDIT_WINDOW = 256
"""The decay constant of the sums, in audited examples."""


@dataclass
class Audit:
    """Running sums that compare an estimate's shortlist with the exact winners.

    Attributes:
        step_count: The number of finished steps, audited or not.
        example_count: The number of audited examples.
        estimated_gain: The decaying sum of an example's mean loss minus its shortlist's minimum loss.
        exact_gain: The decaying sum of an example's mean loss minus its minimum loss.
    """

    step_count: float = 0.0
    example_count: float = 0.0
    estimated_gain: float = 0.0
    exact_gain: float = 0.0

    @property
    def gain_kept(self) -> float | None:
        """The fraction of the exact winners' gain that the estimate keeps: 1 is exact, and 0 is chance."""
        return self.estimated_gain / self.exact_gain if self.exact_gain > 0 else None

    def has_gain(self, min_gain: float) -> bool:
        """Return whether enough examples have been audited, and `gain_kept` is at least `min_gain`."""
        gain = self.gain_kept
        return self.example_count >= MIN_AUDITED_EXAMPLES and gain is not None and gain >= min_gain

    def is_due(self, interval: int) -> bool:
        """Return whether the next step must be audited, with one audit every `interval` steps."""
        return self.step_count % interval == 0 or self.example_count < MIN_AUDITED_EXAMPLES

    def record_losses(self, unranked: Tensor, shortlisted: Tensor) -> None:
        """Add the exact losses of B examples' `unranked` codes [B, n] and `shortlisted` codes [B, m]."""
        mean = unranked.mean(1)
        decay = math.exp(-len(unranked) / AUDIT_WINDOW)
        self.example_count += len(unranked)
        self.estimated_gain = decay * self.estimated_gain + float((mean - shortlisted.amin(1)).sum())
        self.exact_gain = decay * self.exact_gain + float((mean - unranked.amin(1)).sum())


class EstimatedStrategy(ExactStrategy):
    """Selects by `estimate_scores` while audits find it accurate enough, and otherwise by exact scores."""

    supports_sharding = False
    default_min_gain: ClassVar[float]

    def __init__(self, config: SelectionConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.audit = Audit()
        self._audit_rows: list[Tensor] = []
        """For each audited microbatch of this step, [B, n, 1 + width]: codes' exact losses and features."""

    @abstractmethod
    def estimate_scores(
        self, model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int
    ) -> tuple[Tensor, Tensor]:
        """Return scores [B, K] that approximate the losses' ranking, and features [B, K, width] to fit."""

    def fit_estimator(self, features: Tensor, losses: Tensor) -> None:
        """Improve the estimate from audited codes' `features` [B, n, width] and exact `losses` [B, n]."""

    def count_audit_candidates(self, candidates: int) -> int:
        """Return how many of an example's codes an audit scores exactly, in addition to the shortlist."""
        return candidates

    @property
    def is_trusted(self) -> bool:
        """Whether winners now come from the estimate, and not from exact scoring."""
        min_gain = self.config.min_gain
        return self.audit.has_gain(self.default_min_gain if min_gain is None else min_gain)

    @property
    def is_auditing(self) -> bool:
        """Whether the current step compares the estimate with exact scoring."""
        return self.audit.is_due(self.config.audit_every)

    def begin_step(self, model: FlowModel, candidates: int) -> None:
        super().begin_step(model, candidates)
        check_shortlist(self.config.shortlist, candidates)
        self._audit_rows = []

    def select_codes(
        self, model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int
    ) -> SelectionResult:
        if not (self.is_trusted or self.is_auditing):
            return super().select_codes(model, targets, codes, chunk_size)
        estimates, features = self.estimate_scores(model, targets, codes, chunk_size)
        columns = estimates.nan_to_num(nan=torch.inf).topk(self.config.shortlist, largest=False).indices
        audit_count = self.count_audit_candidates(codes.shape[1])
        if self.is_auditing:
            unranked = torch.arange(audit_count, device=codes.device).expand(len(codes), -1)
            columns = torch.cat([unranked, columns], dim=1)
        codes = gather_columns(codes, columns)
        if codes.shape[1] == 1:
            return SelectionResult(targets, codes[:, 0])
        scores = score_candidates(model, targets, codes, chunk_size)
        if not self.is_auditing:
            return SelectionResult(targets, select_best_codes(codes, scores))
        self._audit_rows.append(torch.cat([scores[..., None], gather_columns(features, columns)], dim=-1))
        return SelectionResult(targets, select_best_codes(codes, scores), scores[:, :audit_count])

    def end_step(self, world: World, batch_size: int) -> None:
        super().end_step(world, batch_size)
        self.audit.step_count += 1
        if not self._audit_rows:
            return
        rows = world.all_gather_rows(torch.cat(self._audit_rows))[
            :batch_size
        ]  # The last shards may be padded.
        rows = rows[rows.isfinite().flatten(1).all(1)]
        if len(rows):
            losses = rows[..., 0]
            self.audit.record_losses(*losses.cpu().double().tensor_split([-self.config.shortlist], dim=1))
            self.fit_estimator(rows[..., 1:], losses)

    def get_metrics(self) -> dict[str, float]:
        gain = self.audit.gain_kept
        return {} if gain is None else {"gain_kept": gain, "fell_back": int(not self.is_trusted)}

    def state_dict(self) -> dict[str, Tensor]:
        return {"tally": torch.tensor(astuple(self.audit), dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.audit = Audit(*state["tally"].tolist())


def check_shortlist(shortlist: int, candidates: int) -> None:
    """Raise `WtaflowError` if several `candidates` compete, but fewer than `shortlist`."""
    require(
        not 1 < candidates < shortlist,
        f"A shortlist of {shortlist} needs at least as many candidates; got candidates={candidates}.",
    )
