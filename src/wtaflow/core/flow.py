"""How a network was trained, and the conversion between its conventions and wtaflow's.

Everywhere else t = 0 is noise, t = 1 is data, and a prediction is a velocity.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from wtaflow.config.limits import MAX_SOLVER_STEPS
from wtaflow.errors import WtaflowError, require

Times = TypeVar("Times", Tensor, np.ndarray)
Prediction = Literal["velocity", "data", "noise", "v", "raw"]

DIFFUSION_HINT = " For a diffusion model, give its scheduler as the flow, or a DiscreteDiffusion or an EDM."


@dataclass(frozen=True, kw_only=True)
class Flow:
    """How a network was trained: a straight path from noise to data (Eq. 1), in the network's conventions.

    The defaults are SiT's. The methods take and return wtaflow's time t, which is 0 at noise and 1 at data.
    A diffusion model's flow is one of the subclasses `DiscreteDiffusion` and `EDM`.

    Raises:
        WtaflowError: If `noise_at` or `prediction` is not one of its allowed values.

    Example:
        >>> wtaflow.Flow(noise_at=1, time_scale=1000)  # The convention of diffusers' flow models
    """

    predictions: ClassVar[tuple[Prediction, ...]] = ("velocity", "data")

    noise_at: Literal[0, 1] = 0
    """The network's own time at pure noise. With 1, its velocity points from data to noise."""
    time_scale: float = 1.0
    """The network's time runs over [0, time_scale]."""
    prediction: Prediction = "velocity"
    """What the network returns: the "velocity", or the clean "data"."""
    floor: float = 0.0
    """The minimum of 1 − t, where it divides a prediction of the data."""
    logit_normal: tuple[float, float] | None = None
    """Mean and standard deviation of logit(t) in training. None draws t uniformly."""
    first_training_time: float = 0.0
    """The distribution of training times is truncated below this, before the shift."""
    last_time: float = 1.0
    """Where the sampling grid ends, before the shift."""
    shift: float = 1.0
    """Above 1, moves training times and the sampling grid towards noise."""
    noise_scale: float = 1.0
    last_call_time: float | None = None
    """Stretch the shifted grid so that the last network evaluation is at this time: 1 − `shift_terminal`."""
    solver: str = "euler"
    """The default solver. Any other text names a scheduler's algorithm that wtaflow does not implement."""

    def __post_init__(self) -> None:
        require(self.noise_at in (0, 1), f"noise_at must be 0 or 1, not {self.noise_at!r}.")
        require(
            self.prediction in self.predictions,
            f"prediction must be {' or '.join(map(repr, self.predictions))}, not {self.prediction!r}."
            + (DIFFUSION_HINT if type(self) is Flow else ""),
        )
        if self.logit_normal is not None:  # JSON gives a list
            object.__setattr__(self, "logit_normal", tuple(self.logit_normal))

    @property
    def guess_time(self) -> float:
        """The time at which one forward pass on pure noise estimates the final sample."""
        return 0.0

    @property
    def first_accurate_time(self) -> float:
        """Before this time a velocity is accurate enough for its own step, but not for extrapolation."""
        return 0.0

    @property
    def max_steps(self) -> int:
        """The largest number of sampling steps."""
        return MAX_SOLVER_STEPS

    @property
    def clips_data(self) -> bool:
        """Whether `clip_data` changes anything."""
        return False

    def clip_data(self, data: Tensor) -> Tensor:
        """Return predicted `data` [B, ...] after the scheduler's clipping or thresholding."""
        return data

    def find_nearest_time(self, t: float) -> float:
        """Return the time nearest to `t` among those that the network was trained at."""
        return t

    def compute_training_times(self, uniform: Tensor) -> Tensor:
        """Return training times [B] from `uniform` random numbers [B] between 0 and 1."""
        first = self.first_training_time
        if self.logit_normal is None:
            return self._apply_shift(first + (1 - first) * uniform)
        mean, deviation = self.logit_normal
        cutoff = NormalDist(mean, deviation).cdf(math.log(first / (1 - first))) if first else 0.0
        normal = math.sqrt(2) * torch.erfinv(2 * (cutoff + (1 - cutoff) * uniform) - 1)
        return self._apply_shift(torch.sigmoid(mean + deviation * normal))

    def get_sampling_times(self, steps: int) -> list[float]:
        """Return the `steps` + 1 times of a sampling grid, rounded to float32 as the networks see them."""
        # In NumPy, because a tensor has no values while a sampler is being exported.
        times = self._apply_shift(np.linspace(0, self.last_time, steps + 1))
        if self.last_call_time is not None and steps > 1:
            times[:-1] *= self.last_call_time / times[-2]
        return times.astype(np.float32).tolist()

    def adjust_for_steps(self, steps: int, value_count: int) -> Self:
        """Return the flow that samples examples of `value_count` values in `steps` steps by default.

        It is this flow, unless a diffusion model's grid is unsuitable for so few steps.
        """
        return self

    def compute_initial_state(self, noise: Tensor, t: float) -> Tensor:
        """Return the initial state for unit Gaussian `noise`, if sampling starts at time `t`."""
        # A diffusion model starts after t = 0, with the deviation that data of unit variance would give.
        return self.noise_scale * math.hypot(t, 1 - t) * noise

    def to_sample(self, last_state: Tensor) -> Tensor:
        """Convert the state at the end of the sampling grid to a sample."""
        return last_state

    def interpolate(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the state x_t and the target velocity u_t (Eq. 1), both like `data` [B, ...].

        `noise` is unit Gaussian, and `t` is [B].
        """
        noise = self.noise_scale * noise
        alpha_t = broadcast_per_example(t, data)
        x_t = alpha_t * data + (1 - alpha_t) * noise
        u_t = data - noise if self.prediction == "velocity" else self._compute_velocity_to(data, x_t, t)
        return x_t, u_t

    def compute_loss_weights(self, t: Tensor) -> Tensor:
        """Return the factors [B] that convert a velocity's squared error to the network's own loss."""
        return torch.ones_like(t)

    def compute_distillation_weights(self, t: Tensor) -> Tensor:
        """Return the factors [B] that replace `compute_loss_weights` in distillation."""
        return self.compute_loss_weights(t)

    def replace_start_time(self, t: float) -> Self:
        """Return a diffusion model's flow whose sampling starts at time `t`, with no redundant last step."""
        raise WtaflowError("first_time is for diffusion models. A flow model starts at 0; try time_shift.")

    def build_student_flow(self) -> Self:
        """Return the flow of a student that is distilled for one or two steps. Both start at one time."""
        return self

    def compute_paired_noise(self, noise: Tensor, sample: Tensor) -> Tensor:
        """Return the noise whose straight path to `sample` passes through the initial state of `noise`."""
        return noise

    def to_network_state(self, x_t: Tensor, t: Tensor) -> Tensor:
        """Return the network's input for the states `x_t` at times `t`."""
        return x_t

    def to_network_time(self, t: Tensor) -> Tensor:
        """Return the network's time input for wtaflow's time `t`."""
        return self.time_scale * (1 - t if self.noise_at else t)

    def to_velocity(self, output: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        """Convert the network's `output` at the states `x_t` and times `t` to a velocity."""
        if self.prediction == "data":
            return self._compute_velocity_to(output, x_t, t)
        return -output if self.noise_at else output

    def to_output(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        """Return the network output that `to_velocity` converts to `velocity`."""
        if self.prediction == "data":
            return x_t + (1 - broadcast_per_example(t, x_t)).clamp(min=self.floor) * velocity
        return -velocity if self.noise_at else velocity

    def _compute_velocity_to(self, data: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return (data - x_t) / (1 - broadcast_per_example(t, x_t)).clamp(min=self.floor)

    def _apply_shift(self, t: Times) -> Times:
        return t / (self.shift - (self.shift - 1) * t)


def broadcast_per_example(t: Tensor, like: Tensor) -> Tensor:
    """Return `t` [B] with trailing axes that broadcast it to the batch `like`."""
    return t.view(-1, *[1] * (like.ndim - 1))
