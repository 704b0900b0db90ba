"""The timesteps and noise levels that diffusers' schedulers select for a number of sampling steps."""

from typing import Literal

import numpy as np

Spacing = Literal["leading", "trailing", "linspace"]
Grid = Literal["ddpm", "ddim", "euler", "dpm"]


def get_timesteps(grid: Grid, spacing: Spacing, count: int, steps: int, offset: int) -> np.ndarray:
    """Return `steps` of `count` timesteps, the noisiest first. Only the "euler" grid has fractional ones."""
    if spacing == "trailing":
        return np.arange(count, 0, -count / steps)[:steps].round() - 1
    point_count = steps + 1 if grid == "dpm" else steps  # DPM-Solver does not evaluate its last point.
    if spacing == "leading":
        ascending = np.arange(point_count, dtype=float) * (count // point_count) + offset
    else:
        ascending = np.linspace(0, count - 1, point_count)
    return (ascending if grid == "euler" else ascending.round())[::-1][:steps]


def get_karras_sigmas(
    sigma_max: float, sigma_min: float, steps: int, rho: float = 7.0, *, endpoint: bool = True
) -> np.ndarray:
    """Return `steps` decreasing noise levels, evenly spaced in σ^(1/ρ) (Karras et al., 2022, Eq. 5)."""
    return np.linspace(sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps, endpoint=endpoint) ** rho
