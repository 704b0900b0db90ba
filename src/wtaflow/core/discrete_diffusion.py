"""A diffusion model with a table of timesteps, as in DDPM, DiT and Stable Diffusion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, get_args

import numpy as np
import torch
from torch import Tensor

from wtaflow.core.diffusion import Diffusion
from wtaflow.core.flow import Prediction
from wtaflow.core.timestep_grids import Grid, Spacing, get_karras_sigmas, get_timesteps
from wtaflow.errors import require
from wtaflow.runtime.devices import copy_to_device

GUESS_TIME = 0.11
"""Here α is 0.12. DDPM's CIFAR-10 prediction correlates with its sample by 0.9, and by 0.1 at t = 0.006."""
MIN_ALPHA_CUMPROD = 2**-24
"""With zero terminal SNR, the schedulers that work in sigmas end here, so that sigma is finite."""


@dataclass(frozen=True, kw_only=True)
class DiscreteDiffusion(Diffusion):
    """The flow of a network that takes x = √ᾱ·data + √(1 − ᾱ)·noise and the timestep whose level is ᾱ.

    `wtaflow.wrap` builds one from a diffusers scheduler. Training draws every timestep equally often, and
    its loss is the mean squared error of the network's own output. Timesteps reach the network as floats.

    Raises:
        WtaflowError: If the levels do not decrease, or a noise predictor has a timestep of pure noise.

    Example:
        >>> betas = torch.linspace(1e-4, 0.02, 1000)
        >>> wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=(1 - betas).cumprod(0))
    """

    kind: str = field(default="discrete", init=False, repr=False)
    prediction: Prediction = field()
    """What the network returns: the "noise", "v" or the clean "data"."""
    alphas_cumprod: Sequence[float] = field(repr=False)
    """ᾱ at each timestep. It falls from almost 1, and with zero terminal SNR it ends at 0."""
    spacing: Spacing = "leading"
    """Which timesteps sampling visits, as `timestep_spacing` in diffusers' DDIM."""
    steps_offset: int = 0
    """What "leading" adds to each of its timesteps."""
    first_timestep: int | None = None
    """Sampling uses no timestep above this one. None allows all."""
    ends_clean: bool = True
    """Whether sampling ends on the data, and not at timestep 0. This is DDIM's `set_alpha_to_one`."""
    grid: Grid = "ddpm"
    """The diffusers scheduler whose interpretation of `spacing` applies: "ddpm", "ddim", "euler" or "dpm"."""
    karras_sigmas: bool = False
    """Space the noise levels as Karras et al. (2022) do. This is diffusers' `use_karras_sigmas`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # In NumPy, because a tensor has no values while a sampler is being exported.
        values = self.alphas_cumprod
        levels = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)
        object.__setattr__(self, "alphas_cumprod", tuple(levels.flatten().tolist()))
        require(
            levels.size > 1 and ((levels >= 0) & (levels < 1)).all() and (np.diff(self._times) < 0).all(),
            "alphas_cumprod must fall from each timestep to the next, from below 1 to no less than 0.",
        )
        require(
            self.prediction != "noise" or self.alphas_cumprod[-1] > 0,
            "With zero terminal SNR the last timestep is pure noise, where predicting the noise says nothing "
            "of the data. Such a model must predict v or the data.",
        )
        spacings = get_args(Spacing)
        count = len(self.alphas_cumprod)
        require(self.spacing in spacings, f"spacing must be one of {spacings}, not {self.spacing!r}.")
        require(self.grid in get_args(Grid), f"grid must be one of {get_args(Grid)}, not {self.grid!r}.")
        require(
            self.alphas_cumprod[-1] > 0 or not (self.karras_sigmas or self.grid == "euler"),
            "karras_sigmas and grid='euler' need a finite sigma, so alphas_cumprod must end above 0.",
        )
        require(self.steps_offset >= 0, f"steps_offset must be at least 0, not {self.steps_offset}.")
        require(
            self.first_timestep is None or self.first_timestep in range(count),
            f"first_timestep must be from 0 to {count - 1}, not {self.first_timestep}.",
        )

    @cached_property
    def _times(self) -> np.ndarray:
        """wtaflow's time at each timestep, in float32 as the networks see it."""
        levels = np.array(self.alphas_cumprod)
        alpha, sigma = np.sqrt(levels), np.sqrt(1 - levels)
        return (alpha / (alpha + sigma)).astype(np.float32)

    @property
    def guess_time(self) -> float:
        return self.find_nearest_time(GUESS_TIME)

    def find_nearest_time(self, t: float) -> float:
        return float(self._times[self._find_nearest_timestep(t)])

    def compute_training_times(self, uniform: Tensor) -> Tensor:
        times = self._get_times_tensor(uniform.device)
        return times[((1 - uniform) * len(times)).long().clamp(max=len(times) - 1)]

    @property
    def max_steps(self) -> int:
        # DPM-Solver's grid has one more point than steps, unless it is trailing.
        has_extra_point = self.grid == "dpm" and self.spacing != "trailing"
        return self._timestep_count - has_extra_point - self.steps_offset * (self.spacing == "leading")

    def timesteps(self, steps: int) -> list[int]:
        """Return the grid's timesteps for `steps` steps, rounded to integers, the noisiest first."""
        return [self._find_nearest_timestep(t) for t in self.get_sampling_times(steps)[:-1]]

    def get_sampling_times(self, steps: int) -> list[float]:
        require(
            steps <= self.max_steps,
            f"This model has timesteps for at most {self.max_steps} steps, not {steps}.",
        )
        timesteps = get_timesteps(self.grid, self.spacing, self._timestep_count, steps, self.steps_offset)
        require(
            timesteps[0] < self._timestep_count,
            f"steps_offset moves the first of {steps} steps past the last timestep.",
        )
        if self.grid != "euler" and not self.karras_sigmas:
            times = self._times[timesteps.astype(int)]
        else:
            levels = np.array(self.alphas_cumprod)
            all_sigmas = np.sqrt((1 - levels) / levels)
            sigmas = np.interp(timesteps, np.arange(len(levels)), all_sigmas)
            if self.karras_sigmas:
                limits = all_sigmas[::-1] if self.grid == "dpm" else sigmas
                sigmas = get_karras_sigmas(limits[0], limits[-1], steps)
            times = (1 / (1 + sigmas)).astype(np.float32)
        return [*times.tolist(), self._final_time]

    def get_target_times(self, steps: int) -> list[float]:
        """Return the time that each of `steps` first-order steps integrates to.

        That is the next time of the grid, except in diffusers' DDIM, which subtracts a constant stride.
        """
        if self.grid != "ddim":
            return self.get_sampling_times(steps)[1:]
        stride = self._timestep_count // steps
        targets = [self._find_nearest_timestep(t) - stride for t in self.get_sampling_times(steps)[:-1]]
        return [self._times.item(target) if target >= 0 else self._final_time for target in targets]

    def compute_initial_state(self, noise: Tensor, t: float) -> Tensor:
        # diffusers' Euler scheduler then starts from σ·noise, and not from √(σ² + 1)·noise.
        omits_data_variance = self.grid == "euler" and self.spacing != "leading"
        return (1 - t) * noise if omits_data_variance else super().compute_initial_state(noise, t)

    def to_sample(self, last_state: Tensor) -> Tensor:
        if self.ends_clean:
            return self._clamp_sample(last_state)
        t = self._final_time
        return last_state / (t if self.grid == "euler" else math.hypot(t, 1 - t))

    def to_network_time(self, t: Tensor) -> Tensor:
        # The count of the timesteps that `t` has passed. It is exact at each, and linear between two.
        levels = self._to_level(self._get_times_tensor(t.device))
        level = self._to_level(t)
        timestep = ((levels[:-1] - level[:, None]) / (levels[:-1] - levels[1:])).clamp(0, 1).sum(1)
        return timestep.round() if self.grid == "dpm" else timestep

    def replace_start_time(self, t: float) -> Self:
        return replace(
            self,
            grid="ddpm",
            spacing="trailing",
            karras_sigmas=False,
            first_timestep=self._find_nearest_timestep(t),
            ends_clean=True,
        )

    @property
    def _timestep_count(self) -> int:
        """The number of timesteps that sampling may use."""
        return len(self._times) if self.first_timestep is None else self.first_timestep + 1

    @property
    def _final_time(self) -> float:
        return 1.0 if self.ends_clean else self._times.item(0)

    def _is_grid_suitable(self, steps: int) -> bool:
        # Leading spacing skips the noisiest timesteps, and spends its last step on timestep 0.
        if self.timesteps(steps)[0] < self._timestep_count - 1:
            return False
        is_start_chosen = self.first_timestep is not None and self.grid != "dpm"  # Not lambda_min_clipped
        return is_start_chosen or super()._is_grid_suitable(steps)

    def _get_few_step_start(self, steps: int, value_count: int) -> float:
        earliest = self._times.item(self._timestep_count - 1)
        return max(earliest, super()._get_few_step_start(steps, value_count))

    def _to_level(self, t: Tensor) -> Tensor:
        """The function of `t` in which the scheduler interpolates between timesteps."""
        if self.karras_sigmas:
            return ((1 - t) / t).log()
        return (1 - t) / t if self.grid == "euler" else t

    def _find_nearest_timestep(self, t: float) -> int:
        return int(np.abs(self._times - t).argmin())

    def _get_times_tensor(self, device: torch.device) -> Tensor:
        return copy_to_device(torch.tensor(self._times, device="cpu"), device)
