"""The metrics of k-nearest-neighbour balls: precision and recall, density and coverage."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wtaflow.metrics.feature_set import Features, iterate_distance_tiles, to_feature_sets


class PrecisionRecall(NamedTuple):
    """The fraction of samples that lie near real data, and of real data that lies near samples."""

    precision: float
    recall: float


class DensityCoverage(NamedTuple):
    """How densely the samples fill the real data's neighbourhoods, and the fraction that they reach."""

    density: float
    coverage: float


@dataclass(frozen=True)
class Overlap:
    """The results of one pass over the distances between two sets."""

    is_precise: Tensor
    """Whether each generated sample is inside some real example's ball."""
    exclusive_recalls: Tensor
    """For each generated sample, the fraction of real examples that only its ball contains."""
    recall: float
    density: float
    coverage: float

    @property
    def precision(self) -> float:
        """The fraction of the generated samples that lie inside some real example's ball."""
        return int(self.is_precise.sum()) / len(self.is_precise)


def compute_overlap(real: Features, generated: Features, k: int, density_k: int) -> Overlap:
    """Compare two sets in one pass: precision and recall at `k`, and density and coverage at `density_k`."""
    real, generated = to_feature_sets(real, generated)
    real_radii = real.get_squared_radii(k)
    density_radii = real.get_squared_radii(density_k)
    generated_radii = generated.get_squared_radii(k).to(real_radii.device)
    is_precise = torch.zeros_like(generated_radii, dtype=torch.bool)
    ball_counts, last_ball_index, density_counts = (
        torch.zeros_like(real_radii, dtype=torch.long) for _ in range(3)
    )
    for rows, columns, tile in iterate_distance_tiles(generated.features, real.features):
        is_precise[rows] |= (tile - real_radii[columns]).amin(dim=1) <= 0
        sample_indices, real_indices = (tile <= generated_radii[rows, None]).nonzero().T
        ball_counts[columns] += real_indices.bincount(minlength=tile.shape[1])
        last_ball_index[columns][real_indices] = rows.start + sample_indices
        density_counts[columns] += (tile < density_radii[columns]).count_nonzero(dim=0)
    exclusive_counts = last_ball_index[ball_counts == 1].bincount(minlength=len(is_precise))
    return Overlap(
        is_precise=is_precise.cpu(),
        exclusive_recalls=exclusive_counts.cpu() / len(ball_counts),
        recall=int(ball_counts.count_nonzero()) / len(ball_counts),
        density=int(density_counts.sum()) / (density_k * len(is_precise)),
        coverage=int(density_counts.count_nonzero()) / len(density_counts),
    )


def precision_recall(real: Features, generated: Features, k: int = 3) -> PrecisionRecall:
    """Return the samples' precision (quality) and recall (coverage), each 0 to 1, as ADM defines them.

    Each point has a closed ball that reaches its k-th nearest neighbour in the same set. Precision is the
    fraction of samples inside a real point's ball, and recall the fraction of real points inside a sample's.

    Args:
        real: Features [N, D] of real examples, as a tensor, an array or a `FeatureSet`.
        generated: Features [M, D] of samples, in any of those forms.
        k: Which neighbour sets a ball's radius.

    Raises:
        WtaflowError: If the dimensions differ, a value is not finite, or a set has k rows or fewer.

    Example:
        >>> precision, recall = precision_recall(real=torch.randn(1000, 8), generated=torch.randn(500, 8))
    """
    result = compute_overlap(real, generated, k, k)
    return PrecisionRecall(result.precision, result.recall)


def density_coverage(real: Features, generated: Features, k: int = 5) -> DensityCoverage:
    """Return the samples' density and coverage, which outliers affect less than precision and recall.

    Each real point has an open ball that reaches its k-th nearest real neighbour. Density is the mean
    number of balls that contain a sample, divided by k. Coverage is the fraction of non-empty balls.

    Args:
        real: Features [N, D] of real examples, as a tensor, an array or a `FeatureSet`.
        generated: Features [M, D] of samples, in any of those forms.
        k: Which neighbour sets a ball's radius.

    Raises:
        WtaflowError: If the dimensions differ, a value is not finite, or `real` has k rows or fewer.

    Example:
        >>> density, coverage = density_coverage(real=torch.randn(1000, 8), generated=torch.randn(500, 8))
    """
    result = compute_overlap(real, generated, 1, k)
    return DensityCoverage(result.density, result.coverage)
