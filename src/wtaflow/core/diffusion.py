"""What all diffusion models share: any Gaussian path is a straight one, rescaled.

A diffusion's state x = α·data + σ·noise is the straight flow's x_t = x ÷ (α + σ) at t = α ÷ (α + σ). An Euler
step of that flow is a DDIM step.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

from torch import Tensor

from wtaflow.core.flow import Flow, Prediction, broadcast_per_example
from wtaflow.errors import require

MAX_ERROR_AMPLIFICATION = 30
"""A noise predictor's velocity has 1 ÷ t times the error of its output. Up to this, it counts as accurate."""
MAX_FEW_STEPS = 2
"""Up to this many steps, a scheduler's grid is replaced if it starts at an unsuitable time."""
START_SIGNAL_NORM = 6.0
MAX_START_TIME = 0.4
"""Both are fitted to the best one-step start times: 0.11 for DDPM's CIFAR-10, 0.4 for 16-value policies."""


@dataclass(frozen=True, kw_only=True)
class Diffusion(Flow):
    """The base of `DiscreteDiffusion` and `EDM`, which add the noise levels."""

    predictions: ClassVar[tuple[Prediction, ...]] = ("noise", "v", "data")
    shared_fields: ClassVar[tuple[str, ...]] = ("prediction", "solver")
    """The fields of `Flow` that apply. The others describe a straight path, and must keep their defaults."""

    clip_range: float | None = None
    """Sampling clamps the predicted data to ± this value: diffusers' `clip_sample_range`. None is off."""
    threshold_quantile: float | None = None
    """Dynamic thresholding (Saharia et al., 2022): clamp each predicted example to this quantile of its
    magnitudes, limited to [1, `threshold_max`], and divide by that bound. It replaces `clip_range`."""
    threshold_max: float = 1.0
    """diffusers' `sample_max_value`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(Flow):
            require(
                field.name in self.shared_fields or getattr(self, field.name) == field.default,
                f"A diffusion model's noise levels decide its times, so it takes no {field.name}.",
            )
        require(
            self.clip_range is None or self.clip_range > 0,
            f"clip_range must be above 0 or None, not {self.clip_range}.",
        )
        require(
            self.threshold_quantile is None or (0 <= self.threshold_quantile <= 1 and self.threshold_max > 0),
            "threshold_quantile must be from 0 to 1 and threshold_max above 0; got "
            f"threshold_quantile={self.threshold_quantile}, threshold_max={self.threshold_max}.",
        )

    @property
    def data_std(self) -> float:
        """The standard deviation of the data that the network's scaling assumes."""
        return 1.0

    @property
    def first_accurate_time(self) -> float:
        return 1 / MAX_ERROR_AMPLIFICATION if self.prediction == "noise" else 0.0

    @property
    def clips_data(self) -> bool:
        return self.clip_range is not None or self.threshold_quantile is not None

    def clip_data(self, data: Tensor) -> Tensor:
        if self.threshold_quantile is None:
            return data if self.clip_range is None else data.clamp(-self.clip_range, self.clip_range)
        # Not `torch.quantile`, which has a size limit and no ONNX form.
        magnitudes = data.flatten(1).abs().sort(dim=1).values
        rank = self.threshold_quantile * (magnitudes.shape[1] - 1)
        below, above = magnitudes[:, math.floor(rank)], magnitudes[:, math.ceil(rank)]
        quantile = below + rank % 1 * (above - below)
        bound = broadcast_per_example(quantile.clamp(1.0, float(self.threshold_max)), data)
        return (data / bound).clamp(-1.0, 1.0)

    def adjust_for_steps(self, steps: int, value_count: int) -> Self:
        if steps > MAX_FEW_STEPS or self._is_grid_suitable(steps):
            return self
        return self.replace_start_time(self._get_few_step_start(steps, value_count))

    def interpolate(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return noise + broadcast_per_example(t, data) * (data - noise), data - noise

    def to_network_state(self, x_t: Tensor, t: Tensor) -> Tensor:
        return x_t / broadcast_per_example(self._compute_state_std(t), x_t)

    def to_velocity(self, output: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        t = broadcast_per_example(t, x_t)
        if self.prediction == "noise":
            return (x_t - output) / t
        if self.prediction == "data":
            return (output - x_t) / (1 - t)
        # v = α·noise − σ·data (Salimans and Ho, 2022). EDM's raw output is its negative.
        v = output if self.prediction == "v" else -output
        s = self.data_std
        deviation = self._compute_state_std(t)
        return ((s**2 * t - (1 - t)) * x_t / deviation - s * v) / deviation

    def to_output(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        t = broadcast_per_example(t, x_t)
        if self.prediction == "noise":
            return x_t - t * velocity
        if self.prediction == "data":
            return x_t + (1 - t) * velocity
        s = self.data_std
        deviation = self._compute_state_std(t)
        v = ((s**2 * t - (1 - t)) * x_t / deviation - deviation * velocity) / s
        return v if self.prediction == "v" else -v

    def compute_loss_weights(self, t: Tensor) -> Tensor:
        # These undo the factor on the output in `to_velocity`, which for noise reaches the hundreds.
        if self.prediction == "noise":
            return t.square()
        return (1 - t).square() if self.prediction == "data" else self._compute_v_loss_weights(t)

    def compute_distillation_weights(self, t: Tensor) -> Tensor:
        # The first step decides most of a sample, and the noise's own loss would almost ignore it.
        if self.prediction == "noise":
            return (t / self.guess_time).clamp(max=1).square()
        return self.compute_loss_weights(t)

    def build_student_flow(self) -> Self:
        # In one step, a noise predictor would have to reproduce its input to within t times the data.
        prediction = "data" if self.prediction == "noise" else self.prediction
        return replace(self.replace_start_time(self.guess_time), prediction=prediction, solver="euler")

    def compute_paired_noise(self, noise: Tensor, sample: Tensor) -> Tensor:
        first = self.get_sampling_times(1)[0]
        return (self.compute_initial_state(noise, first) - first * sample) / (1 - first)

    def _is_grid_suitable(self, steps: int) -> bool:
        return self.get_sampling_times(steps)[0] >= self.first_accurate_time

    def _get_few_step_start(self, steps: int, value_count: int) -> float:
        """Pure noise or, for a noise predictor, a later time at which its error is amplified less.

        A later start omits the data term of the initial state. That omission grows with √value_count.
        """
        if self.prediction != "noise":
            return 0.0
        signal_to_noise = START_SIGNAL_NORM / (steps * math.sqrt(value_count))
        return min(max(signal_to_noise / (1 + signal_to_noise), self.first_accurate_time), MAX_START_TIME)

    def _clamp_sample(self, sample: Tensor) -> Tensor:
        """Remove what rounding or the SDE's last step leaves outside the range of `clip_data`."""
        bound = self.clip_range if self.threshold_quantile is None else 1.0
        return sample if bound is None else sample.clamp(-bound, bound)

    def _compute_v_loss_weights(self, t: Tensor) -> Tensor:
        return (self._compute_state_std(t) / self.data_std).square()

    def _compute_state_std(self, t: Tensor) -> Tensor:
        """The standard deviation of x_t."""
        return ((self.data_std * t).square() + (1 - t).square()).sqrt()
