"""A diffusion model with continuous noise levels σ, as in EDM (Karras et al., 2022, Table 1)."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self, get_args

import numpy as np
from torch import Tensor

from wtaflow.core.diffusion import Diffusion
from wtaflow.core.flow import Prediction, broadcast_per_example
from wtaflow.core.timestep_grids import get_karras_sigmas
from wtaflow.errors import require

Spacing = Literal["karras", "exponential", "trailing"]

GUESS_SIGMA = 16
"""In standard deviations of the data. It matches the SNR of `DiscreteDiffusion.guess_time` on images."""


@dataclass(frozen=True, kw_only=True)
class EDM(Diffusion):
    """The flow of a network that takes x = data + σ·noise and σ. The defaults are those of EDM's paper.

    Its time is t = 1 ÷ (1 + σ). A denoiser trains with EDM's loss weighting, and any other network on the
    mean squared error of its own output.

    Raises:
        WtaflowError: If a noise level is out of range, or a name is unknown.

    Example:
        >>> wtaflow.EDM(prediction="data", sigma_data=0.5)  # A denoiser D(x, σ)
        >>> wtaflow.EDM(prediction="raw", scales_inputs=True)  # The network F inside one
    """

    predictions: ClassVar[tuple[Prediction, ...]] = (*Diffusion.predictions, "raw")
    shared_fields: ClassVar[tuple[str, ...]] = (*Diffusion.shared_fields, "logit_normal")

    kind: str = field(default="edm", init=False, repr=False)
    prediction: Prediction = "data"
    """What the network returns: the clean "data", the "noise", "v", or the "raw" F that c_out multiplies."""
    scales_inputs: bool = False
    """Give the network c_in·x and ln(σ) ÷ 4 in place of x and σ, as diffusers' EDM schedulers do."""
    sigma_data: float = 0.5
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0
    spacing: Spacing = "karras"
    """Sampling's σ are uniform in σ^(1/ρ) or in ln σ. "trailing" is "karras" with no step at `sigma_min`."""
    ends_clean: bool = True
    """Whether sampling ends on the data, and not at `sigma_min`."""
    logit_normal: tuple[float, float] | None = (1.2, 1.2)
    """The mean and standard deviation of −ln σ in training: EDM's −P_mean and P_std."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.sigma_min < self.sigma_max < np.inf and self.sigma_data > 0 and self.rho > 0,
            "sigma_min, sigma_data and rho must be above 0, and sigma_max finite and above sigma_min.",
        )
        spacings = get_args(Spacing)
        require(self.spacing in spacings, f"spacing must be one of {spacings}, not {self.spacing!r}.")

    @property
    def data_std(self) -> float:
        return self.sigma_data

    @property
    def guess_time(self) -> float:
        return 1 / (1 + min(GUESS_SIGMA * self.sigma_data, self.sigma_max))

    def get_sampling_times(self, steps: int) -> list[float]:
        if self.spacing == "exponential":
            sigmas = np.geomspace(self.sigma_max, self.sigma_min, steps)
        else:
            sigmas = get_karras_sigmas(
                self.sigma_max, self.sigma_min, steps, self.rho, endpoint=self.spacing == "karras"
            )
        sigmas = np.append(sigmas, 0 if self.ends_clean else self.sigma_min)
        return (1 / (1 + sigmas)).astype(np.float32).tolist()

    def to_sample(self, last_state: Tensor) -> Tensor:
        return (
            self._clamp_sample(last_state) if self.ends_clean else last_state / self.get_sampling_times(1)[-1]
        )

    def to_network_state(self, x_t: Tensor, t: Tensor) -> Tensor:
        return super().to_network_state(x_t, t) if self.scales_inputs else x_t / broadcast_per_example(t, x_t)

    def to_network_time(self, t: Tensor) -> Tensor:
        sigma = (1 - t) / t
        return sigma.log() / 4 if self.scales_inputs else sigma

    def compute_loss_weights(self, t: Tensor) -> Tensor:
        # EDM's λ(σ) gives a denoiser the loss of the raw network inside it.
        return (
            self._compute_v_loss_weights(t) if self.prediction == "data" else super().compute_loss_weights(t)
        )

    def replace_start_time(self, t: float) -> Self:
        sigma = min((1 - t) / t, self.sigma_max) if t else self.sigma_max
        return replace(self, spacing="trailing", sigma_max=sigma, ends_clean=True)
