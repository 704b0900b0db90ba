"""How a job runs on its machine."""

from dataclasses import dataclass
from typing import Literal

from wtaflow.config.base import Settings, declare_option
from wtaflow.config.limits import MAX_BATCH_SIZE, MAX_SAMPLES

Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Settings):
    """How a job runs. These change its speed, and its result by rounding only."""

    device: str = declare_option(
        "auto", "cuda, mps, cpu or the like. auto takes the first of those that exists."
    )
    precision: Precision = declare_option(
        "auto", "auto is bfloat16 where the hardware is fast at it, for all but small models."
    )
    compile: bool | None = declare_option(
        None, "Compile the blocks. Unset: if the job is long enough to amortise it."
    )
    micro_batch_size: int | None = declare_option(
        None,
        "Examples on the device at once. Unset: chosen from the model's size.",
        min=1,
        max=MAX_BATCH_SIZE,
    )
    quiet: bool = declare_option(False, "Show no progress bar.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # Python callers may give a torch.device.
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class TrainingRuntimeConfig(RuntimeConfig):
    """How training runs. These change its speed, and its result by rounding only."""

    chunk_size: int | None = declare_option(
        None, "Candidate-example pairs scored at once. Unset: chosen from the model's size.", min=1
    )
    activation_checkpointing: bool = declare_option(
        False, "Recompute each block in the backward pass, to save memory."
    )
    fsdp: bool = declare_option(
        False, "Under torchrun, shard the model with FSDP2 instead of replicating it."
    )
    checkpoint_every: int = declare_option(1000, "Steps between checkpoints.", min=1)
    keep_checkpoints: int = declare_option(2, "How many of the newest checkpoints stay on disk.", min=1)
    log_every: int = declare_option(50, "Steps between lines of log.jsonl.", min=1)
    tensorboard: bool = declare_option(False, "Also write TensorBoard logs.")
    preview_every: int = declare_option(0, "Steps between sample grids of the EMA. 0 is never.", min=0)
    evaluate_every: int = declare_option(
        0, "Steps between evaluations against the reference. 0 is never.", min=0
    )
    evaluate_count: int = declare_option(1000, "Samples in each evaluation.", min=4, max=MAX_SAMPLES)
