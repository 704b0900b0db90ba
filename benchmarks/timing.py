"""What the benchmarks share: clocks, peak memory, a fresh process, and the machine's matrix-product peak."""

import gc
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.precision import allow_tf32

T = TypeVar("T")
DEVICE = choose_device()


def measure_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median."""

    def read_clock() -> float:
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def measure_once() -> float:
        start = read_clock()
        work()
        return read_clock() - start

    return statistics.median(measure_once() for _ in range(repeats))


def get_peak_memory_gib() -> float:
    """Of the card's tensors or, on a CPU, of the whole process."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_in_subprocess(work: Callable[..., T], *arguments: Any) -> T:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def run_isolated(work: Callable[..., T], *arguments: Any) -> T:
    """Return `work(*arguments)`, with its own peak memory. A GPU's can be reset, which saves a process."""
    if DEVICE.type != "cuda":
        return run_in_subprocess(work, *arguments)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return work(*arguments)


def measure_matmul_flops(dtype: torch.dtype) -> float:
    """In FLOP/s: the best of several large products. On CUDA, float32 means TF32."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    square = torch.randn(side, side, device=DEVICE).to(dtype)
    with allow_tf32(DEVICE):
        return 2 * side**3 / min(measure_seconds(lambda: square @ square.T) for _ in range(8))
