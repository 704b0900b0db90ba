"""The toy's target (Eq. 15): two compact modes with a gap between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wtaflow.runtime.randomness import PerExampleRng

MODE_CENTER = 0.75
HALF_WIDTH = 0.6
MINOR_MODE_WEIGHT = 0.25
SAMPLING_STEPS = 4


class ToyExamples:
    """An endless stream of the toy's points, as `Examples` for the trainer."""

    size: int | None = None

    def compute_fingerprint(self) -> str:
        return "toy"

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Do nothing, because the examples are generated on demand."""

    def load_batch(self, draws: PerExampleRng) -> tuple[Tensor, None]:
        beta = draws.uniform("toy position", 5).median(dim=1, keepdim=True).values  # Beta(3, 3), exactly
        center = torch.where(draws.uniform("toy mode", 1) < MINOR_MODE_WEIGHT, -MODE_CENTER, MODE_CENTER)
        return center + HALF_WIDTH * (2 * beta - 1), None


def compute_density(x: Tensor) -> Tensor:
    """Return the probability density of the toy's target at each of `x`."""

    def compute_kernel(s: Tensor) -> Tensor:
        return 15 / (16 * HALF_WIDTH) * (1 - (s / HALF_WIDTH) ** 2).clamp(min=0) ** 2

    return MINOR_MODE_WEIGHT * compute_kernel(x + MODE_CENTER) + (1 - MINOR_MODE_WEIGHT) * compute_kernel(
        x - MODE_CENTER
    )


def compute_toy_metrics(samples: Tensor, target_samples: Tensor) -> dict[str, float]:
    """Return the fractions of `samples` off the support and in the minor mode, and Wasserstein-1."""
    in_minor, in_major = ((samples - center).abs() <= HALF_WIDTH for center in (-MODE_CENTER, MODE_CENTER))
    return {
        "off_support": (~in_minor & ~in_major).double().mean().item(),
        "minor_mode": in_minor.double().mean().item(),
        "wasserstein": (samples.sort().values - target_samples.sort().values).abs().mean().item(),
    }
