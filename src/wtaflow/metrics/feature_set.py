"""A set of features, with its cached statistics, covariance factor and neighbour radii."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from wtaflow.errors import WtaflowError, require

BLOCK_SIZE = 1024
"""Distances are computed in square tiles of this size, never as a full matrix."""
MIN_CACHED_NEIGHBOURS = 5
"""One pass finds the radii for every k up to this, which covers precision and recall, and density."""


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Return a tensor without gradient that shares the memory of `values` where it can."""
    return (
        values.detach()
        if isinstance(values, Tensor)
        else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    )


@dataclass(frozen=True)
class Moments:
    """A count, a mean and a scatter matrix in float64, which add without catastrophic cancellation."""

    count: int
    mean: Tensor
    scatter: Tensor

    @classmethod
    def from_features(cls, features: Tensor) -> "Moments":
        """Return the moments of features [N, D], on the CPU."""
        blocks = features.cpu().split(4 * BLOCK_SIZE)
        mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / max(len(features), 1)
        scatter = mean.new_zeros(len(mean), len(mean))
        for block in blocks:
            centred = block.double() - mean
            scatter.addmm_(centred.T, centred)
        return cls(len(features), mean, scatter)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        delta = other.mean - self.mean
        weight = other.count / max(count, 1)
        between = self.count * weight * torch.outer(delta, delta)
        return Moments(count, self.mean + weight * delta, self.scatter + other.scatter + between)

    def to_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean [D] and the unbiased covariance [D, D]."""
        return self.mean, self.scatter / (self.count - 1)


class FeatureSet:
    """Features, their mean and covariance, or both, with a cache of derived values.

    Pass one as `real` to compare many sets with it: its covariance factor and radii are computed once.

    Args:
        features: One row for each example, [N, D]. Precision, recall, density and coverage need them.
        statistics: A mean [D] and a covariance [D, D]. By default, those of `features`.

    Raises:
        WtaflowError: If neither is given, a shape is wrong, or a value is not finite.

    Example:
        >>> real = FeatureSet(torch.randn(1000, 64))
        >>> distances = [frechet_distance(real, scale * torch.randn(500, 64)) for scale in (1, 2)]
    """

    def __init__(
        self,
        features: Tensor | np.ndarray | None = None,
        statistics: tuple[Tensor | np.ndarray, Tensor | np.ndarray] | None = None,
    ) -> None:
        require(features is not None or statistics is not None, "Pass features, statistics or both.")
        self.optional_features = None if features is None else as_tensor(features)
        self._nearest: Tensor | None = None
        if self.optional_features is not None:
            shape = tuple(self.optional_features.shape)
            require(
                len(shape) == 2 and shape[0] > 1, f"features must have shape [N, D] with N ≥ 2; got {shape}."
            )
            require(
                all(block.isfinite().all() for block in self.optional_features.split(BLOCK_SIZE)),
                "Some features are not finite.",
            )
        if statistics is not None:
            mean, covariance = (as_tensor(values).double().cpu() for values in statistics)
            require(
                mean.ndim == 1
                and covariance.shape == 2 * mean.shape
                and (covariance + mean).isfinite().all(),
                "statistics must be a finite mean [D] and covariance [D, D].",
            )
            self.statistics = mean, covariance

    @property
    def features(self) -> Tensor:
        """The features [N, D]. Raises a WtaflowError if the set has only statistics."""
        if self.optional_features is None:
            raise WtaflowError(
                "Precision and recall compare single images' features, and this reference has only their "
                "mean and covariance. Add real images to it."
            )
        return self.optional_features

    @property
    def dimensions(self) -> int:
        """D, the number of features of one example."""
        return len(self.statistics[0]) if self.optional_features is None else self.optional_features.shape[1]

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean [D] and the covariance [D, D], in float64 on the CPU."""
        return Moments.from_features(self.features).to_statistics()

    @cached_property
    def factor(self) -> Tensor:
        """F [D, D] with FFᵀ = Σ. Not Cholesky's, because covariances of features are often singular."""
        values, vectors = torch.linalg.eigh(self.statistics[1])
        return (vectors * values.clamp(min=0).sqrt()).contiguous()

    def get_squared_radii(self, k: int) -> Tensor:
        """Return the squared distance [N] from each point to its k-th nearest other point in the set.

        Raises:
            WtaflowError: Unless 0 < k < N.
        """
        count = len(self.features)
        require(0 < k < count, f"k must satisfy 0 < k < sample count; got k={k} with {count} samples.")
        if self._nearest is None or self._nearest.shape[1] <= k:
            nearest = torch.full(
                (count, max(k, MIN_CACHED_NEIGHBOURS) + 1), math.inf, device=self.features.device
            )
            for rows, columns, tile in iterate_distance_tiles(self.features, self.features, upper_half=True):
                # Distance is symmetric, so an off-diagonal tile also gives its transpose.
                tiles = [(rows, tile)] if rows == columns else [(rows, tile), (columns, tile.T)]
                for points, distances in tiles:
                    candidates = torch.cat([nearest[points], distances], dim=1)
                    nearest[points] = candidates.topk(nearest.shape[1], largest=False).values
            self._nearest = nearest
        return self._nearest[:, k]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the features and every derived value, as named tensors for a cache."""
        state = {"mean": self.statistics[0], "covariance": self.statistics[1], "factor": self.factor}
        if self.optional_features is not None:
            self.get_squared_radii(1)
        return state | {
            name: values
            for name, values in (("features", self.optional_features), ("nearest", self._nearest))
            if values is not None
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], device: torch.device) -> "FeatureSet":
        """Rebuild a set from what `state` returned, with its features on `device`."""
        # Rounding depends on memory alignment, so copy the tensors for results identical to a new set's.
        state = {name: values.clone() for name, values in state.items()}
        features, nearest = (
            state[name].to(device) if name in state else None for name in ("features", "nearest")
        )
        restored = cls(features, (state["mean"], state["covariance"]))
        restored.factor, restored._nearest = state["factor"], nearest
        return restored


Features = FeatureSet | Tensor | np.ndarray


def to_feature_sets(real: Features, generated: Features) -> tuple[FeatureSet, FeatureSet]:
    """Return both as a `FeatureSet`, or raise a WtaflowError if their dimensions differ."""
    real = real if isinstance(real, FeatureSet) else FeatureSet(real)
    generated = generated if isinstance(generated, FeatureSet) else FeatureSet(generated)
    require(
        real.dimensions == generated.dimensions,
        f"Real features have {real.dimensions} dimensions, generated {generated.dimensions}.",
    )
    return real, generated


def iterate_distance_tiles(
    queries: Tensor, points: Tensor, upper_half: bool = False
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (rows, columns, tile): the squared distances from queries [M, D] to points [N, D], in float32.

    With `upper_half`, the tiles below the diagonal are skipped.
    """
    # Shifting by one of the points avoids cancellation with a large mean, and keeps integers exact.
    origin = points[0].float()
    shifted = points.float() - origin
    norms = torch.cat([block.square().sum(1) for block in shifted.split(BLOCK_SIZE)])
    for row_start in range(0, len(queries), BLOCK_SIZE):
        rows = slice(row_start, row_start + BLOCK_SIZE)
        block = queries[rows].to(origin) - origin
        block_norms = block.square().sum(1, keepdim=True)
        for column_start in range(row_start if upper_half else 0, len(points), BLOCK_SIZE):
            columns = slice(column_start, column_start + BLOCK_SIZE)
            with torch.autocast(block.device.type, enabled=False):
                tile = torch.addmm(norms[columns], block, shifted[columns].T, alpha=-2)
            yield rows, columns, tile.add_(block_norms).clamp_(min=0)
