"""Whether the faster defaults change FD and recall: bfloat16 and compilation, on the embedded model.

Sampling and training are varied apart, on the same noise. Several seeds show how much training itself varies.
"""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import tyro
from timing import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import wtaflow
from wtaflow.runtime.precision import has_native_bfloat16

ATEN = torch.ops.aten
MATMUL_OPS = (ATEN.mm.default, ATEN.addmm.default, ATEN.bmm.default)
VARIANTS = {
    "float32, eager": {"precision": "fp32", "compile": False},
    "float32, compiled": {"precision": "fp32", "compile": True},
    "bfloat16, eager": {"precision": "bf16", "compile": False},
}


class EmulatedBfloat16Matmul(TorchDispatchMode):
    """As bfloat16 hardware does: sums in float32, rounded once. PyTorch's emulation is far slower."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in MATMUL_OPS and args[0].dtype == torch.bfloat16:
            return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def get_matmul_context(variant: str) -> AbstractContextManager[Any]:
    is_emulated = VARIANTS[variant]["precision"] == "bf16" and not has_native_bfloat16(DEVICE)
    return EmulatedBfloat16Matmul() if is_emulated else nullcontext()


def train_variant(variant: str, steps: int, seed: int) -> wtaflow.FlowModel:
    with tempfile.TemporaryDirectory() as directory, get_matmul_context(variant):
        options = {"steps": steps, "batch_size": 16, "seed": seed, "selection": "exact", "quiet": True}
        return wtaflow.train("demo", "demo", directory, **options, **VARIANTS[variant])


def evaluate_variant(model: wtaflow.FlowModel, variant: str, count: int) -> str:
    point = {"guide": "demo-guide", "steps": 4, "code_scale": 0.5, "guidance": 2, "count": count}
    with get_matmul_context(variant):
        scores = wtaflow.evaluate(model, "demo-reference", quiet=True, **point, **VARIANTS[variant])
    errors = scores.more["fd_error"], scores.more["recall_error"]
    return f"FD {scores.fd:.2f} ± {errors[0]:.2f}, recall {scores.recall:.3f} ± {errors[1]:.3f}"


def main(steps: int = 300, count: int = 2000) -> None:
    plain, compiled, low = VARIANTS
    model = train_variant(plain, steps, 0)
    for variant in VARIANTS:
        print(f"Sampled in {variant}: {evaluate_variant(model, variant, count)}", flush=True)
    for variant, seed in ((low, 0), (plain, 1), (low, 1), (plain, 2), (low, 2), (compiled, 0)):
        scores = evaluate_variant(train_variant(variant, steps, seed), plain, count)
        print(f"Trained in {variant}, seed {seed}: {scores}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
