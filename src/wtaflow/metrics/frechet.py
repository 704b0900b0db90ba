"""Fréchet distance, its sampling error, and FD_r6."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from wtaflow.errors import require
from wtaflow.metrics.feature_set import BLOCK_SIZE, Features, to_feature_sets

Value = TypeVar("Value", float, Tensor)

IMAGENET_NORMALISERS = {
    "inception": 1.68,
    "convnext": 56.87,
    "dinov2": 14.19,
    "mae": 0.04,
    "siglip": 0.60,
    "clip": 5.60,
}
"""a_j of Eq. 14: the distance of ImageNet-256's validation images from its training images."""


class FrechetPair:
    """Real and generated features, whose distance and sampling error share one product FᵀΣ_g F.

    F is the real set's factor, FFᵀ = Σ_r. The product is symmetric and has the eigenvalues of Σ_r Σ_g.
    """

    def __init__(self, real: Features, generated: Features) -> None:
        self.real, self.generated = to_feature_sets(real, generated)
        self._product = _transform_covariance(self.real.factor, self.generated.statistics[1])

    def compute_distance(self) -> float:
        """Return ‖μ_r − μ_g‖² + tr Σ_r + tr Σ_g − 2 tr (Σ_r Σ_g)^½."""
        (mean_r, covariance_r), (mean_g, covariance_g) = self.real.statistics, self.generated.statistics
        root_trace = torch.linalg.eigvalsh(self._product).clamp(min=0).sqrt().sum()
        return float(
            (mean_r - mean_g).square().sum() + covariance_r.trace() + covariance_g.trace() - 2 * root_trace
        )

    def compute_influences(self) -> Tensor:
        """Return each generated sample's first-order influence on the distance [N].

        The distance's standard error is that of their mean.
        """
        real = self.real
        mean = self.generated.statistics[0]
        values, vectors = torch.linalg.eigh(self._product)
        is_nonzero = values > 1e-12 * values[-1].abs()
        # The gradient in Σ_g is I − WWᵀ, and in μ_g it is 2(μ_g − μ_r).
        w = real.factor @ (vectors[:, is_nonzero] * values[is_nonzero] ** -0.25)
        mean_gradient = 2 * (mean - real.statistics[0])
        blocks = (block.cpu().double() - mean for block in self.generated.features.split(BLOCK_SIZE))
        return torch.cat([d @ mean_gradient + d.square().sum(1) - (d @ w).square().sum(1) for d in blocks])


def frechet_distance(real: Features, generated: Features) -> float:
    """Return the Fréchet distance between Gaussians fitted to two sets of features. Lower is better.

    It is ‖μ_r − μ_g‖² + tr Σ_r + tr Σ_g − 2 tr (Σ_r Σ_g)^½, in float64. In Inception's features it is FID.

    Args:
        real: Features [N, D] of real examples, as a tensor, an array or a `FeatureSet`.
        generated: Features [M, D] of samples, in any of those forms.

    Raises:
        WtaflowError: If the dimensions differ, a set has fewer than two rows, or a value is not finite.

    Example:
        >>> distance = frechet_distance(real=torch.randn(1000, 64), generated=torch.randn(500, 64))
    """
    return FrechetPair(real, generated).compute_distance()


def fd_r6(distances: Mapping[str, Value], normalisers: Mapping[str, float] = IMAGENET_NORMALISERS) -> Value:
    """Return FD_r6 (Eq. 14): the mean, over feature spaces, of the Fréchet distance over its normaliser.

    Args:
        distances: The raw distance in each space, by the space's name.
        normalisers: The distance of held-out real images in each space. The defaults, for inception,
            convnext, dinov2, mae, siglip and clip, hold for ImageNet-256 only.

    Raises:
        WtaflowError: If the two do not name the same spaces.

    Example:
        >>> fd_r6({"inception": 3.0, "dinov2": 50.0}, {"inception": 1.5, "dinov2": 12.5})
        3.0
    """
    require(
        distances.keys() == normalisers.keys(),
        f"FD_r6 needs exactly the spaces {', '.join(normalisers)}; got {', '.join(distances)}.",
    )
    total: Any = sum(distances[space] / normalisers[space] for space in normalisers)
    return total / len(normalisers)


def _transform_covariance(factor: Tensor, covariance: Tensor) -> Tensor:
    """Return the lower triangle of FᵀΣF, which is all that the symmetric eigensolvers read."""
    product = covariance @ factor
    result = torch.zeros_like(factor)
    width = BLOCK_SIZE // 4
    for start in range(0, len(factor), width):
        result[start:, start : start + width] = factor[:, start:].T @ product[:, start : start + width]
    return result
