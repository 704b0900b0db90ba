"""The energy score, which compares samples only with the real examples that have their conditions."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from wtaflow.errors import require

MAX_DISTANCES_PER_BLOCK = 2**22
RELATIVE_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Energy:
    """The result of `energy_score`.

    Attributes:
        score: Lower is better.
        terms: Each counted sample's contribution. The score is their mean.
        influences: Each counted sample's first-order influence on the score, for its standard error.
        groups: The group of each counted sample.
    """

    score: float
    terms: Tensor
    influences: Tensor
    groups: Tensor


def energy_score(
    real: Tensor,
    generated: Tensor,
    real_groups: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    exponent: float = 1.0,
) -> Energy:
    """Return E‖x − y‖ − ½ E‖x − x'‖ − ½ E‖y − y'‖, for samples x and real examples y of the same group.

    The true distribution of each group has the lowest expected score, so a model cannot gain by dropping a
    mode or by ignoring its conditions. Where a group has one real example, the last term is 0, and this is
    the energy score of forecasting. Where it has several, this is half the squared energy distance.

    Args:
        real: [N, dimensions].
        generated: [M, dimensions]. A sample counts if its group has a real example and another sample.
        real_groups: An integer [N] for each real example, which is equal for equal conditions.
        groups: The same [M] for the samples. Without groups, all examples are in one.
        exponent: The power of each distance, between 0 and 2. A low one gives fine detail more weight.

    Raises:
        WtaflowError: If no sample counts.

    Example:
        >>> wtaflow.metrics.energy_score(torch.randn(500, 2), torch.randn(500, 2) + 1).score
    """
    require(0 < exponent < 2, f"exponent must be strictly between 0 and 2; got {exponent}.")
    sum_distances = partial(_sum_group_distances, exponent=exponent)
    y, y_groups = _sort_by_group(real, real_groups)
    x, x_groups = _sort_by_group(generated, groups)
    is_counted = torch.isin(x_groups, y_groups) & (_count_group_members(x_groups, x_groups) > 1)
    require(is_counted.any(), "The energy score needs two or more samples for a real example's conditions.")
    x, x_groups = x[is_counted], x_groups[is_counted]
    is_needed = torch.isin(y_groups, x_groups)
    y, y_groups = y[is_needed], y_groups[is_needed]

    real_sizes = _count_group_members(x_groups, y_groups)
    to_real = sum_distances(x, x_groups, y, y_groups) / real_sizes
    to_samples = sum_distances(x, x_groups, x, x_groups) / (_count_group_members(x_groups, x_groups) - 1)
    group_starts = torch.searchsorted(y_groups, x_groups)
    prefix_sums = torch.nn.functional.pad(sum_distances(y, y_groups, y, y_groups).cumsum(0), (1, 0))
    pair_counts = (real_sizes * (real_sizes - 1)).clamp(min=1)
    among_real = (prefix_sums[group_starts + real_sizes] - prefix_sums[group_starts]) / pair_counts
    terms = to_real - (to_samples + among_real) / 2
    return Energy(float(terms.mean()), terms, to_real - to_samples, x_groups)


def _sort_by_group(rows: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the sorted rows and groups. The rows are float64, to limit cancellation in `cdist`."""
    rows = torch.as_tensor(rows).flatten(1).double().cpu()
    groups = torch.zeros(len(rows), dtype=torch.long) if groups is None else torch.as_tensor(groups).cpu()
    sorted_groups, order = groups.sort(stable=True)
    return rows[order], sorted_groups


def _count_group_members(groups: Tensor, among: Tensor) -> Tensor:
    """Return how often each of `groups` occurs in the sorted tensor `among`."""
    return torch.searchsorted(among, groups, right=True) - torch.searchsorted(among, groups)


def _sum_group_distances(
    rows: Tensor, groups: Tensor, others: Tensor, other_groups: Tensor, exponent: float
) -> Tensor:
    """Return each row's total distance to the `others` in its group. Both must be sorted by group."""
    block_size = min(256, max(1, MAX_DISTANCES_PER_BLOCK // len(others)))
    sums = []
    for block, block_groups in zip(rows.split(block_size), groups.split(block_size), strict=True):
        start = torch.searchsorted(other_groups, block_groups[0])
        columns = slice(start, torch.searchsorted(other_groups, block_groups[-1], right=True))
        distances = torch.cdist(block, others[columns])
        # A row's distance to itself is rounding error, which a low power would magnify.
        is_rounding_error = distances < RELATIVE_TOLERANCE * block.norm(dim=1, keepdim=True)
        distances = distances.masked_fill_(is_rounding_error, 0).pow_(exponent)
        if block_groups[0] != block_groups[-1]:
            distances *= block_groups[:, None] == other_groups[columns]
        sums.append(distances.sum(dim=1))
    return torch.cat(sums)
