"""The precision of a network's matrix products: bfloat16, TF32 or float32."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from wtaflow.config import Precision
from wtaflow.errors import require
from wtaflow.runtime.budgets import get_compute_budget


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 instructions. Emulating them is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return False


def get_autocast_context(
    device: torch.device, precision: Precision, macs_per_example: float = math.inf
) -> AbstractContextManager[object]:
    """Return the context in which a network runs at `precision`.

    "auto" keeps an autocast that the caller has entered. Otherwise it is bfloat16 where the device is fast
    at that and one example's forward pass, of `macs_per_example` multiply-accumulates, amortizes the casts.
    The batch size is ignored, so that a sample does not depend on its batch.
    """
    require(
        precision in ("auto", "fp32", "bf16"), f"precision must be auto, fp32 or bf16, not {precision!r}."
    )
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    is_faster = (
        has_native_bfloat16(device) and macs_per_example >= get_compute_budget(device).min_bfloat16_macs
    )
    if precision == "auto" and (torch.is_autocast_enabled(device.type) or not is_faster):
        return nullcontext()
    return torch.autocast(device.type, dtype=torch.bfloat16)


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which float32 layers multiply on this device, under the current autocast."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


@contextmanager
def allow_tf32(device: torch.device, is_allowed: bool = True) -> Iterator[None]:
    """Let CUDA's float32 matrix products use TF32, as the paper's training does, or forbid it."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision  # Reading `allow_tf32` raises once a program has set this.
    if device.type != "cuda" or (previous == "tf32") == is_allowed:
        yield
        return
    matmul.allow_tf32 = is_allowed  # This sets both flags. The compiler refuses them when they disagree.
    try:
        yield
    finally:
        matmul.allow_tf32 = not is_allowed
        matmul.fp32_precision = previous
