"""The settings of `improve`."""

from dataclasses import dataclass

from wtaflow.config.base import Settings, declare_option
from wtaflow.config.limits import (
    MAX_BATCH_SIZE,
    MAX_MINUTES,
    MAX_SAMPLES,
    MAX_SEED,
    MAX_SOLVER_STEPS,
)
from wtaflow.config.training import SelectionName
from wtaflow.errors import require

MAX_VERDICTS = 12


@dataclass(frozen=True, kw_only=True)
class ComparisonConfig(Settings):
    """How long the job takes, and what it compares."""

    minutes: float | None = declare_option(
        None,
        "The time for the whole job. Unset: 2, or more if the model needs it on this machine.",
        min=0.01,
        max=MAX_MINUTES,
    )
    calls: tuple[int, ...] = declare_option(
        (2, 4, 8),
        "The numbers of network calls for a sample. Each gets a verdict.",
        min=1,
        max=MAX_SOLVER_STEPS,
    )
    selection: SelectionName | None = declare_option(
        None, "The post-trained model's objective. exact is the paper's. Unset: as train chooses."
    )
    batch_size: int | None = declare_option(
        None,
        "Examples in a step. Unset: chosen from the model's size and the time.",
        min=1,
        max=MAX_BATCH_SIZE,
    )
    learning_rate: float | None = declare_option(
        None,
        "For the continued and post-trained models. Unset: chosen for each by a short trial.",
        min=1e-12,
    )
    seed: int = declare_option(
        0, "Seeds the held-out split, the training and the noise.", min=0, max=MAX_SEED - 2
    )
    trial_steps: int | None = declare_option(
        None, "Steps of each learning-rate trial. Unset: planned.", min=4
    )
    continued_steps: int | None = declare_option(
        None, "Training steps of the continued model. Unset: planned.", min=1
    )
    post_trained_steps: int | None = declare_option(
        None, "Training steps of the post-trained model. Unset: planned.", min=1
    )
    distilled_steps: int | None = declare_option(
        None, "Training steps of the distilled model. Unset: planned.", min=1
    )
    search_samples: int | None = declare_option(
        None, "Samples at each point of the sampler search. Unset: planned.", min=8, max=MAX_SAMPLES
    )
    confirmation_samples: int | None = declare_option(
        None, "Samples in each confirmation. Unset: planned.", min=8, max=MAX_SAMPLES
    )
    synthetic_samples: int | None = declare_option(
        None,
        "Without data, the generated samples that replace it. Unset: planned.",
        min=128,
        max=MAX_SAMPLES,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "calls", tuple(sorted(set(self.calls))))
        require(1 <= len(self.calls) <= MAX_VERDICTS, f"calls takes from 1 to {MAX_VERDICTS} numbers.")
