"""The settings of sampling."""

from dataclasses import dataclass
from typing import Literal

from wtaflow.config.base import Settings, declare_option, validate_value
from wtaflow.config.limits import (
    MAX_CODES,
    MAX_SAMPLES,
    MAX_SEED,
    MAX_SOLVER_STEPS,
    MAX_SWEEP_POINTS,
)
from wtaflow.errors import require

SolverName = Literal["euler", "multistep", "heun", "sde", "dpm", "plms"]
"""The solvers. Each is a module of that name in `wtaflow.sampling.solvers`."""
POINT_SETTINGS = ("steps", "solver", "code_scale", "guidance")
"""The settings that are recorded for every operating point, even at their defaults."""


@dataclass(frozen=True, kw_only=True)
class SolverConfig(Settings):
    """The solver's settings, which all the points of a sweep share."""

    solver: SolverName = declare_option(
        "euler",
        "euler is the paper's. multistep is second order at one network call a step, and heun at two. "
        "sde is SiT's stochastic sampler. dpm is DPM-Solver++ and plms is PNDM's, the defaults of models "
        "with those schedulers.",
    )
    resample_codes: bool = declare_option(False, "Draw a new code at every step, not one for the trajectory.")
    guide_shares_code: bool = declare_option(False, "Give a guiding model the same code and λ, not λ = 0.")
    guidance_window: tuple[float, float] = declare_option(
        (0.0, 1.0), "Guide only between these times. 0 is noise.", min=0, max=1
    )
    window_rule: Literal["closed", "open", "step-start"] = declare_option(
        "closed",
        "closed includes the ends; open is JiT's rule; step-start, REPA's, tests where a step starts.",
    )
    internal_guidance: float = declare_option(
        0.0, "γ of an early head's guidance, in addition to another guide's."
    )
    internal_window: tuple[float, float] = declare_option((0.0, 0.9), "Its window.", min=0, max=1)
    time_shift: float | None = declare_option(
        None, "Shift of the time grid; 1 is uniform. Unset: the model's.", min=1e-3
    )
    first_time: float | None = declare_option(
        None,
        "Start a diffusion model at this time, with trailing steps. 0 is noise. Unset: the model's own.",
        min=0,
        max=0.9,
    )
    guided_channels: int | None = declare_option(
        None, "Guide only this many leading channels. SiT's own code guides 3. Unset: all.", min=1
    )
    sde_diffusion: float = declare_option(1.0, "The SDE's diffusion norm.", min=0)
    sde_last_step: float = declare_option(0.04, "Size of the SDE's last, noiseless step.", min=0, max=0.5)
    label_policy: Literal["balanced", "random"] = declare_option(
        "balanced", "balanced cycles through the classes; SiT draws them at random."
    )
    seed: int = declare_option(0, "Seeds each sample's noise and code.", min=0, max=MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("guidance_window", "internal_window"):
            start, end = getattr(self, name)
            require(start <= end, f"{name} starts at {start}, after its end at {end}.")


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(SolverConfig):
    """One operating point."""

    steps: int = declare_option(50, "Sampling steps.", min=1, max=MAX_SOLVER_STEPS)
    code_scale: float = declare_option(1.0, "λ, of either sign. 0 is the base model; training uses 1.")
    guidance: float = declare_option(0.0, "γ. 0 is off; the usual CFG scale is 1 + γ.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.solver != "sde" or self.steps > 1, "solver='sde' needs at least 2 steps.")


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(SolverConfig):
    """How the teacher generates the samples that a distilled model trains on."""

    solver: SolverName = declare_option("multistep", "The teacher's solver.")
    teacher_steps: int = declare_option(8, "The teacher's sampling steps.", min=1, max=MAX_SOLVER_STEPS)
    code_scale: float = declare_option(1.0, "The teacher's λ. The student has it built in.")
    guidance: float = declare_option(0.0, "The teacher's γ. The student needs no guide.")

    def to_sampling_config(self) -> SamplingConfig:
        """Return the teacher's operating point."""
        shared = {name: value for name, value in vars(self).items() if name != "teacher_steps"}
        return SamplingConfig(steps=self.teacher_steps, **shared)


@dataclass(frozen=True, kw_only=True)
class GridConfig(SolverConfig):
    """The operating points of a sweep: every combination of steps, λ and γ."""

    steps: tuple[int, ...] = declare_option(
        (50,), "Sampling steps. Each number gets its own frontier.", min=1, max=MAX_SOLVER_STEPS
    )
    code_scales: tuple[float, ...] = declare_option((-1.0, -0.5, 0.0, 0.5, 1.0), "The values of λ.")
    guidances: tuple[float, ...] = declare_option((0.0, 0.5, 1.0, 1.5), "The values of γ.")
    count: int = declare_option(
        1000, "Samples at each point. The paper's curves use 10,000.", min=4, max=MAX_SAMPLES
    )
    budget: int | None = declare_option(
        None,
        "Search instead of measuring every point, with this many samples for each number of steps.",
        min=1,
    )
    search_count: int | None = declare_option(
        None,
        "Samples at each point of a search. Unset: a fifth of count, but at least 1,000.",
        min=4,
        max=MAX_SAMPLES,
    )
    min_recall: float | None = declare_option(
        None,
        "Also find the best point at this recall or more. Unset: the unguided baseline's.",
        min=0,
        max=1,
    )

    @property
    def effective_search_count(self) -> int:
        """How many samples each point of a search gets."""
        return self.search_count or min(self.count, max(1000, self.count // 5))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("steps", "code_scales", "guidances"):
            require(getattr(self, name), f"{name} needs at least one value.")
            object.__setattr__(self, name, tuple(dict.fromkeys(getattr(self, name))))
        point_count = len(self.steps) * len(self.code_scales) * len(self.guidances)
        require(
            point_count <= MAX_SWEEP_POINTS,
            f"A sweep has at most {MAX_SWEEP_POINTS:,} points, not {point_count:,}.",
        )


@dataclass(frozen=True, kw_only=True)
class SignatureConfig(SolverConfig):
    """The size of the code-signature test. The defaults are the paper's."""

    steps: int = declare_option(50, "Sampling steps.", min=1, max=MAX_SOLVER_STEPS)
    codes: int = declare_option(64, "Codes to tell apart.", min=2, max=MAX_CODES)
    signature_classes: int = declare_option(
        128, "Classes at most. Half give the signatures, and half test them.", min=2
    )
    noises: int = declare_option(4, "Noises for each class.", min=1, max=MAX_CODES)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_value("codes × noises", self.codes * self.noises, int, max=MAX_CODES)
