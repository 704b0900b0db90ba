"""Compute and memory budgets by device type, which set batch sizes, compilation and bfloat16."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ComputeBudget:
    """Amounts of compute, in multiply-accumulates of forward passes.

    Decisions depend on operation counts and never on timings, so they are reproducible.
    """

    inference_batch_macs: float
    """The compute of one inference batch. On a CPU, it is small enough to use the cache well."""
    min_compile_macs: float
    """The minimum compute of a whole job that amortizes compilation."""
    min_bfloat16_macs: float
    """The minimum compute per example at which bfloat16 saves more than its casts cost."""


CPU_BUDGET = ComputeBudget(inference_batch_macs=2e9, min_compile_macs=3e13, min_bfloat16_macs=2e6)
CUDA_BUDGET = ComputeBudget(inference_batch_macs=8e12, min_compile_macs=1e16, min_bfloat16_macs=1e8)
DEFAULT_BUDGET = ComputeBudget(
    inference_batch_macs=5e11, min_compile_macs=math.inf, min_bfloat16_macs=math.inf
)
MAX_AUTO_BATCH_SIZE = 4096
HOST_ACTIVATION_BYTES = 2e9


def get_compute_budget(device: torch.device) -> ComputeBudget:
    """Return the compute budget of this device's type."""
    return {"cpu": CPU_BUDGET, "cuda": CUDA_BUDGET}.get(device.type, DEFAULT_BUDGET)


def get_total_memory(device: torch.device) -> float:
    """Return a GPU's total memory in bytes. For any other device, return infinity."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def get_activation_memory(device: torch.device, state_bytes: int) -> float:
    """Return how many bytes activations may use, beside `state_bytes` of weights and optimizer state.

    It depends on a GPU's total memory, not its free memory, so that a resumed run gets the same value.
    """
    if device.type != "cuda":
        return HOST_ACTIVATION_BYTES
    return 0.6 * (get_total_memory(device) - state_bytes)


def fit_batch_size(limit: float, per_example: int) -> int:
    """Return how many examples that cost `per_example` fit in `limit`, from 1 to `MAX_AUTO_BATCH_SIZE`."""
    return min(max(int(limit // max(per_example, 1)), 1), MAX_AUTO_BATCH_SIZE)
