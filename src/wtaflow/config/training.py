"""The settings of training."""

from dataclasses import dataclass
from typing import Literal, cast

from wtaflow.config.base import Settings, declare_option
from wtaflow.config.limits import (
    MAX_BATCH_SIZE,
    MAX_CODE_VALUES,
    MAX_CODES,
    MAX_EPOCHS,
    MAX_IMAGE_SIZE,
    MAX_POOL_SIZE,
    MAX_SEED,
    MAX_STUDENT_STEPS,
    MAX_TRAINING_STEPS,
    MAX_WIDTH,
)
from wtaflow.errors import require

SelectionName = Literal["balanced", "exact", "quantized", "screened"]
"""The selection strategies. Each is a module of that name in `wtaflow.objectives`."""
UNSUPPORTED_DISTILL_SETTINGS = frozenset(
    [
        "selection",
        "pool",
        "shortlist",
        "audit_every",
        "min_gain",
        "candidates",
        "code_dim",
        "code_variant",
        "label_dropout",
        "epochs",
        "warmup_epochs",
        "resample_codes",
        "sde_diffusion",
        "sde_last_step",
        "label_policy",
    ]
)
"""A student trains on an endless stream of its teacher's own pairs, so these settings do not apply to it."""
DEFAULT_CANDIDATES = {"balanced": 1, "screened": 64}
"""The default number of candidates, for the selections where it is not the paper's 8."""


@dataclass(frozen=True, kw_only=True)
class SelectionConfig(Settings):
    """How the winner is chosen."""

    selection: SelectionName = declare_option(
        "exact",
        "balanced shares the candidates among a pool of examples, and keeps the mode weights. exact is the "
        "paper's best of K codes, which gives rare modes more weight. quantized scores those in 8 bits, and "
        "screened ranks them from one gradient.",
    )
    pool: int | None = declare_option(
        None,
        "How many examples share their candidates in balanced competition, rounded up to whole steps. "
        "Unset: 256 for each class, up to 65,536.",
        min=1,
        max=MAX_POOL_SIZE,
    )
    shortlist: int = declare_option(
        1, "Score this many of the best-ranked codes exactly. 1 takes the first.", min=1, max=MAX_CODES
    )
    audit_every: int = declare_option(32, "Steps between audits against exact scoring.", min=1)
    min_gain: float | None = declare_option(
        None,
        "Score exactly while audits find less of the exact winner's gain than this. "
        "Unset: 0.99 for quantized, and 0.7 for screened.",
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(SelectionConfig):
    """What defines a training experiment. A setting that is not given comes from the named recipe."""

    steps: int | None = declare_option(None, "Length in steps.", min=1, max=MAX_TRAINING_STEPS)
    epochs: float | None = declare_option(
        None, "Length in passes over the data, instead of steps.", min=0, max=MAX_EPOCHS
    )
    batch_size: int = declare_option(256, "Examples in a step.", min=1, max=MAX_BATCH_SIZE)
    candidates: int = declare_option(
        cast(int, None),
        "K, the codes that compete. 1 is the capacity control; 0 is plain flow matching. "
        "Unset: 8, or 64 for screened selection. In balanced competition, 0 assigns noise alone.",
        min=0,
        max=MAX_CODES,
    )
    code_dim: int = declare_option(
        8, "Dimension of the code, for a model that has none yet.", min=1, max=MAX_WIDTH
    )
    code_variant: Literal["standard", "patch-tokens"] = declare_option(
        "standard", "patch-tokens is JiT's variant in Table 2."
    )
    optimizer: Literal["adamw", "gmuon"] = declare_option(
        "adamw", "gmuon takes the hidden matrices, and leaves AdamW the rest."
    )
    learning_rate: float = declare_option(1e-4, "The peak learning rate.", min=0)
    code_rate_factor: float = declare_option(1.0, "The code pathway learns this many times faster.", min=0)
    warmup_steps: int = declare_option(0, "Steps over which the learning rate rises from zero.", min=0)
    warmup_epochs: float = declare_option(0.0, "The same, in epochs.", min=0, max=MAX_EPOCHS)
    code_warmup_steps: int | None = declare_option(None, "The code pathway's own warm-up.", min=0)
    cooldown: float = declare_option(
        0.0, "Final fraction of the run, over which the learning rate falls linearly.", min=0, max=1
    )
    final_rate_factor: float = declare_option(
        0.0, "The final learning rate, as a fraction of the peak.", min=0, max=1
    )
    rate_changes: tuple[tuple[int, float], ...] = declare_option(
        (), "Pairs of a step count and the learning rate's factor from then on.", min=0, max=1e38
    )
    betas: tuple[float, float] = declare_option(
        (0.9, 0.999), "AdamW's moment coefficients.", min=0, max=0.999999
    )
    weight_decay: float = declare_option(0.0, "Decoupled weight decay.", min=0)
    clip_norm: float = declare_option(0.0, "Limit on the gradient norm. 0 is none.", min=0)
    ema_decay: float = declare_option(
        0.9999, "Decay of the weight average. 0 keeps the last weights.", min=0, max=1
    )
    ema_ramp: bool = declare_option(
        True, "Lower the decay so that the average spans the last tenth of the run."
    )
    label_dropout: float = declare_option(
        0.1, "Fraction of examples trained on the null label.", min=0, max=1
    )
    times: Literal["native", "uniform", "few-step"] = declare_option(
        "native",
        "uniform replaces a logit-normal distribution of times. "
        "few-step, for distillation, trains mostly at the times that student_steps Euler steps visit.",
    )
    student_steps: int = declare_option(
        2,
        "With few-step times, the sampling steps that the model is meant for.",
        min=1,
        max=MAX_STUDENT_STEPS,
    )
    seed: int = declare_option(
        0, "Seeds the data order, noise, times, codes and new weights.", min=0, max=MAX_SEED
    )

    def __post_init__(self) -> None:
        if self.candidates is None:
            object.__setattr__(self, "candidates", DEFAULT_CANDIDATES.get(self.selection, 8))
        super().__post_init__()
        require((self.steps is None) != (self.epochs is None), "Set either steps or epochs, not both.")
        require(self.epochs != 0, "epochs must be above 0.")
        code_values = self.batch_size * self.candidates * self.code_dim
        require(
            code_values <= MAX_CODE_VALUES,
            f"batch_size × candidates × code_dim must be at most {MAX_CODE_VALUES:,}, not {code_values:,}.",
        )


@dataclass(frozen=True, kw_only=True)
class AdapterConfig(Settings):
    """What post-training adds to a text-to-image pipeline."""

    trains: Literal["codes", "lora", "all", None] = declare_option(
        None,
        "The codes alone, with a LoRA, or with all the weights. Unset: lora, or codes if it is distilled.",
    )
    sites: Literal["time", "modulation"] = declare_option(
        "time", "Add the code to the time embedding, or to every block's modulation as the paper does."
    )
    lora_rank: int = declare_option(16, "Rank of the LoRA on the attention layers.", min=1, max=MAX_WIDTH)
    image_size: int | None = declare_option(
        None,
        "Images are scaled to about the area of a square with this side. Unset: the pipeline's own.",
        min=1,
        max=MAX_IMAGE_SIZE,
    )
    crop: Literal["buckets", "square", None] = declare_option(
        None,
        "buckets keeps each image near its own aspect ratio. Unset: buckets, but square for balanced "
        "selection and for a run that began with square crops.",
    )
    quantize: Literal["float8", "nf4", None] = declare_option(
        None, "Keep the frozen weights in 8 bits, or in 4 with bitsandbytes, to save memory."
    )
    offload: bool = declare_option(
        False, "Keep the frozen blocks in the host's memory, and fetch each layer for use."
    )
