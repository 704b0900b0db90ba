"""Matrix products in 8 bits, and the benchmark that rejects a slow kernel."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Kernel = Literal["float8", "int8"]

ALIGNMENT = 16
"""CUDA's 8-bit kernels take only multiples of this, and more rows than this."""
MIN_SPEEDUP = 1.25
"""A kernel must beat the unquantized product by this factor to amortize quantizing its inputs."""
BENCHMARK_SIZES = {"cpu": 384, "cuda": 4096}
BENCHMARK_REPEATS = 7


class EightBitLinear:
    """A linear layer's product in 8 bits, with one scale for each token and one for each output.

    Args:
        weight: [outputs, inputs]. It is quantized here, once.
        kernel: Which number format to multiply in.
    """

    def __init__(self, weight: Tensor, kernel: Kernel) -> None:
        self.kernel = kernel
        self.weight, scales = _quantize_rows(weight.detach(), kernel, -len(weight) % ALIGNMENT)
        self.scales = scales[: len(weight), 0]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return float32 [..., outputs] for `x` of [..., inputs]."""
        rows = x.reshape(-1, x.shape[-1])
        values, scales = _quantize_rows(rows, self.kernel, max(0, 2 * ALIGNMENT - len(rows)))
        sums = multiply_matrices(values, self.weight)[: len(rows), : len(self.scales)] * scales[: len(rows)]
        output = sums * self.scales if bias is None else torch.addcmul(bias, sums, self.scales)
        return output.view(*x.shape[:-1], -1)


def multiply_matrices(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows` [n, k] times the transpose of `weight` [m, k]. Both are row-major, in one 8-bit type."""
    # These are the operators that torchao calls. Its int8 wrapper waits for the GPU, and PyTorch 2.11
    # cannot compile the public `F.scaled_mm`.
    if rows.dtype == torch.int8:
        return torch._int_mm(rows, weight.T)
    one = torch.ones((), device=rows.device)  # The compiler fuses the real scales into what follows.
    return torch._scaled_mm(rows, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


@cache
def select_kernel(device: torch.device, baseline_dtype: torch.dtype) -> Kernel | None:
    """Return the device's 8-bit kernel if it beats `baseline_dtype` in a brief benchmark, or None.

    An instruction set does not settle this: libraries fall back to very slow reference kernels silently.
    """
    if device.type not in BENCHMARK_SIZES:
        return None
    has_float8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    kernel: Kernel = "float8" if has_float8 else "int8"
    return kernel if measure_speedup(kernel, device, baseline_dtype) >= MIN_SPEEDUP else None


def measure_speedup(kernel: Kernel, device: torch.device, baseline_dtype: torch.dtype) -> float:
    """Return the kernel's speedup over a product in `baseline_dtype`, from the best of a few runs."""
    size = BENCHMARK_SIZES[device.type]
    matrix = torch.arange(size * size, device=device).sin().view(size, size).to(baseline_dtype)
    quantized, _ = _quantize_rows(matrix, kernel, 0)

    def time_product(product: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        product()[0, 0].item()  # Waits for the device.
        return time.perf_counter() - start

    baseline_time = kernel_time = math.inf
    with torch.autocast(device.type, enabled=False):
        for repeat in range(BENCHMARK_REPEATS):
            baseline_time = min(baseline_time, time_product(lambda: matrix @ matrix.T))
            kernel_time = min(kernel_time, time_product(lambda: multiply_matrices(quantized, quantized)))
            if repeat and kernel_time > 4 * baseline_time:  # A reference kernel is too slow to keep timing.
                break
    return baseline_time / kernel_time


def _quantize_rows(rows: Tensor, kernel: Kernel, padding_rows: int) -> tuple[Tensor, Tensor]:
    """Return the 8-bit values, row-major and padded with zeros, and the scale [n, 1] of each row."""
    dtype, max_value = (torch.float8_e4m3fn, 448) if kernel == "float8" else (torch.int8, 127)
    padding = (0, -rows.shape[1] % ALIGNMENT, 0, padding_rows)
    rows = (F.pad(rows, padding) if any(padding) else rows).float()
    scales = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / max_value
    scaled = rows * scales.reciprocal()
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype).contiguous(), scales
