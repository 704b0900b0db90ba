"""Balanced competition's matching at ImageNet's sizes, on synthetic data: its time and memory.

The network is a stub that costs nothing, so all that is timed is the matching. Its fraction is of a step
of the real network at this machine's peak throughput, which no real one reaches, so it is an upper bound.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import torch
import tyro
from subjects import CachedLatents
from timing import DEVICE, get_peak_memory_gib, measure_matmul_flops, measure_seconds, run_in_subprocess
from torch import Tensor, nn

import wtaflow
from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Offsets, Pathway, build_embedding_pathway
from wtaflow.objectives import matching
from wtaflow.objectives.batch import BatchLoader
from wtaflow.objectives.selector import create_strategy
from wtaflow.runtime.distributed import World
from wtaflow.runtime.precision import has_native_bfloat16

SHAPES = {"SiT-XL/2": (4, 32, 32), "RAE-XL": (768, 16, 16)}
EXAMPLES_PER_CLASS = 65_536 / 1000


@dataclass(frozen=True)
class Job:
    cases: tuple[tuple[str, int], ...] = (("SiT-XL/2", 65_536), ("RAE-XL", 2048), ("RAE-XL", 4096))
    """Pairs of a preset and a pool. A pool of 65,536 has 1,000 classes, and a smaller one as many fewer."""


class StubBackbone(Backbone):
    family = "stub"

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.num_classes = classes
        self.null_label = classes
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, offsets: Offsets) -> tuple[Tensor]:
        return (self.scale * x,)

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        return [build_embedding_pathway(dim, 8, {"nowhere": 8})]


@torch.no_grad()
def measure_pool(name: str, pool: int) -> tuple[float, float, float]:
    """Return the seconds for each example, in total and in the host's solver, and the peak memory."""
    model = wtaflow.FlowModel(StubBackbone(SHAPES[name], round(pool / EXAMPLES_PER_CLASS)), wtaflow.Flow())
    recipe = wtaflow.Recipe(steps=1, batch_size=1024, selection="balanced", pool=pool)
    loader = BatchLoader(model.add_codes().to(DEVICE), CachedLatents(model.backbone), recipe, World(), DEVICE)
    solve = matching._solve_assignment
    solver_seconds = []

    def solve_timed(*arguments: object) -> matching.Assignment:
        start = time.thread_time()
        assignment = solve(*arguments)
        solver_seconds.append(time.thread_time() - start)
        return assignment

    with mock.patch.object(matching, "_solve_assignment", solve_timed):
        elapsed = measure_seconds(lambda: create_strategy(recipe, 0).plan_step(loader, range(1024), 64))
    return elapsed / pool, sum(solver_seconds) / pool, get_peak_memory_gib()


def main(job: Job) -> None:
    peak = measure_matmul_flops(torch.bfloat16 if has_native_bfloat16(DEVICE) else torch.float32)
    print(f"| Latents | Pool | ms an example | Of which assigning | Share | Peak GiB |\n{'|---' * 6}|")
    for name, pool in job.cases:
        seconds_each, assigning, memory = run_in_subprocess(measure_pool, name, pool)
        training = 4 * 2 * wtaflow.plan(name).coded_macs / peak
        fraction = seconds_each / (seconds_each + training)
        times = f"{1e3 * seconds_each:.2f} | {1e3 * assigning:.3f} | {fraction:.3%}"
        print(f"| {name} | {pool:,} | {times} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Job))
