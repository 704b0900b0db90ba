"""Scoring the K candidates of each example, and selecting the winner (Eq. 4 and 5)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from wtaflow.core.conditioning import Conditions, Offsets, map_conditions
from wtaflow.core.model import FlowModel

MAX_AUDIT_CANDIDATES = 8
"""Audits, the log and the divergence check score at most this many codes of an example, the paper's K."""


@dataclass(frozen=True)
class Targets:
    """The regression problem that all of an example's candidates share.

    Attributes:
        x_t: [B, ...], the noisy states.
        t: [B], their times.
        labels: Their conditions.
        u_t: [B, ...], the target velocities.
        loss_weights: [B], the factors on the squared errors, or None for no weighting.
    """

    x_t: Tensor
    t: Tensor
    labels: Conditions
    u_t: Tensor
    loss_weights: Tensor | None = None

    def __getitem__(self, rows: slice) -> "Targets":
        labels = map_conditions(lambda values: values[rows], self.labels)
        loss_weights = None if self.loss_weights is None else self.loss_weights[rows]
        return Targets(self.x_t[rows], self.t[rows], labels, self.u_t[rows], loss_weights)

    def compute_losses(self, model: FlowModel, code: Tensor | None) -> Tensor:
        """Return the mean squared error [B] at `code` [B, dim], in float32 and summed over the heads.

        Padded elements are excluded, and an example that is all padding has a loss of 0.
        """
        return self.compute_losses_at(model, model.compute_offsets(code))

    def compute_losses_at(
        self, model: FlowModel, offsets: Offsets, wrapper: nn.Module | None = None
    ) -> Tensor:
        """Return the losses [B·n] at `offsets`, which have n rows for each example.

        `wrapper`, such as the model's DDP, is called in place of `model`.
        """
        velocities = (model if wrapper is None else wrapper)(self.x_t, self.t, self.labels, offsets)
        main_loss, *early_losses = (self.compute_errors(model, v) for v in velocities)
        return sum(early_losses, main_loss)

    def compute_errors(self, model: FlowModel, v: Tensor) -> Tensor:
        """Return the weighted squared errors [B·n] of velocities `v`, which have n rows for each example."""
        target = self.u_t.flatten(1)[:, None]
        residuals = v.reshape(len(target), -1, target.shape[-1]) - target
        if (padding := model.backbone.get_padding_mask(self.labels, self.u_t)) is None:
            errors = residuals.square().mean(-1)
        else:
            padding = padding.expand_as(self.u_t).flatten(1)[:, None]
            errors = residuals.masked_fill(padding, 0).square().sum(-1) / (~padding).sum(-1).clamp(min=1)
        if self.loss_weights is not None:
            errors = self.loss_weights.to(errors).view(-1, 1) * errors
        return errors.flatten()


@torch.no_grad()
def score_candidates(model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int) -> Tensor:
    """Return the losses [B, K] of `codes` [B, K, dim], from `chunk_size` code-example pairs at a time."""
    batch_size, candidates, _ = codes.shape
    scores = codes.new_empty(batch_size, candidates, dtype=torch.float32)
    for rows in split_evenly(batch_size, max(1, chunk_size // candidates)):
        for columns in split_evenly(candidates, chunk_size):
            chunk = codes[rows, columns]
            scores[rows, columns] = (
                targets[rows].compute_losses(model, chunk.flatten(0, 1)).view(chunk.shape[:2])
            )
    return scores


def compute_split_size(count: int, max_size: int) -> int:
    """Return the size that splits `count` into the fewest, most equal parts: each new size recompiles."""
    return math.ceil(count / math.ceil(count / max_size))


def split_evenly(count: int, max_size: int) -> list[slice]:
    """Return slices of `compute_split_size` that cover range(count)."""
    size = compute_split_size(count, max_size)
    return [slice(start, start + size) for start in range(0, count, size)]


def select_best_codes(codes: Tensor, scores: Tensor) -> Tensor:
    """Return each example's code [B, dim] with the lowest of `scores` [B, K]. A NaN score never wins."""
    return gather_columns(codes, scores.nan_to_num(nan=torch.inf).argmin(dim=1, keepdim=True))[:, 0]


def gather_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Return [B, n, width]: the `columns` [B, n] of each example's `values` [B, K, width]."""
    return values.take_along_dim(columns[..., None], dim=1)
