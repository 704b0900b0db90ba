"""What bounds speed.py's results: each matrix product's throughput, and where a screened step's time goes."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import tyro
from speed import BenchmarkConfig
from subjects import SHAPES, create_random_model, measure_step_time
from timing import DEVICE, measure_seconds
from torch import nn
from torch.nn import functional as F

from wtaflow.backbones.sit import SiT
from wtaflow.objectives.screened import Screen
from wtaflow.runtime.eight_bit import EightBitLinear
from wtaflow.training.trainer import Trainer

ROWS = (256, 1024, 2048)


@torch.no_grad()
def benchmark_products(width: int) -> None:
    """Time the first layer of a block's MLP, in eager mode. The 8-bit rate includes rounding the inputs."""
    layer = nn.Linear(width, 4 * width, device=DEVICE)
    weight = layer.weight
    kinds = {
        "float32": (torch.float32, partial(F.linear, weight=weight, bias=layer.bias)),
        "bfloat16": (torch.bfloat16, partial(F.linear, weight=weight.bfloat16(), bias=layer.bias.bfloat16())),
        "int8": (torch.float32, partial(EightBitLinear(weight, "int8"), bias=layer.bias)),
    }
    print(f"| GFLOP/s | {' | '.join(f'{rows} rows' for rows in ROWS)} |\n{'|---' * (1 + len(ROWS))}|")
    for name, (dtype, product) in kinds.items():
        rates = []
        for rows in ROWS:
            elapsed = measure_seconds(
                partial(product, torch.randn(rows, width, device=DEVICE, dtype=dtype)), 5
            )
            rates.append(f"{2 * rows * layer.weight.numel() / elapsed / 1e9:,.0f}")
        print(f"| {name} | {' | '.join(rates)} |")


def profile_screened_step(job: BenchmarkConfig) -> None:
    """Report the median time of each part, so that neither compiling nor an audit counts."""
    times: dict[str, list[float]] = {}

    def patch_with_timer(owner: object, name: str) -> Any:
        method: Callable[..., Any] = getattr(owner, name)

        def run_timed(*arguments: Any, **keywords: Any) -> Any:
            results = []
            times.setdefault(name, []).append(
                measure_seconds(lambda: results.append(method(*arguments, **keywords)))
            )
            return results[0]

        return patch.object(owner, name, run_timed)

    with (
        patch_with_timer(Screen, "estimate_scores"),
        patch_with_timer(Trainer, "run_forward_backward"),
        patch_with_timer(Trainer, "train_step"),
    ):
        measure_step_time(
            create_random_model(SiT(SHAPES[job.shape])), job.build_recipe("screened, K = 64"), 7, compile=True
        )
    probe, winner, total = (
        statistics.median(times[name]) for name in ("estimate_scores", "run_forward_backward", "train_step")
    )
    parts = {"probe": probe, "winner's pass": winner, "optimizer, EMA and the rest": total - probe - winner}
    print("\nA screened step:", ", ".join(f"{name} {part / total:.0%}" for name, part in parts.items()))


if __name__ == "__main__":
    job = tyro.cli(BenchmarkConfig)
    benchmark_products(SHAPES[job.shape].width)
    profile_screened_step(job)
