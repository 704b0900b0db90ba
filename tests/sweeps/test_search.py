"""The search for sampler settings."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from wtaflow.config import SamplingConfig
from wtaflow.sweeps.budgeted_sweep import search_grid_points
from wtaflow.sweeps.frontier import select_best_row
from wtaflow.sweeps.rows import Row
from wtaflow.sweeps.search import Axis, find_best_point

GUIDANCES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
SCANNED_START_TIMES = (0.01, 0.02, 0.04, 0.07, 0.11, 0.16, 0.22, 0.3, 0.4, 0.5, 0.6)
START_TIMES = (0.0, *SCANNED_START_TIMES, 0.7, 0.8, 0.9)


def find_lowest_score(compute_score, axes, start):
    return find_best_point(lambda point: SimpleNamespace(score=compute_score(point), recall=1), axes, start)


@pytest.mark.parametrize("seed", range(8))
def test_search_finds_best_points_of_smooth_grid_in_a_quarter_of_its_size(seed):
    best_scale, best_guidance = np.random.default_rng(seed).uniform((-1, 0.5), (1, 1.5))
    grid = product(np.linspace(-2, 2, 11).tolist(), np.linspace(0, 2, 9).tolist())
    points = [SamplingConfig(code_scale=code_scale, guidance=guidance) for code_scale, guidance in grid]

    def measure_point(point):
        fd = 10 + 4 * (point.code_scale - best_scale) ** 2 + 6 * (point.guidance - best_guidance) ** 2
        recall = 0.5 + 0.05 * point.code_scale**2 - 0.08 * point.guidance
        return Row("model", point.code_scale, point.guidance, 4, 100, fd, 0.8, recall)

    rows = search_grid_points(measure_point, points, min_recall=0.5, max_evaluations=25)
    assert len(set(rows)) == len(rows) <= 25
    for min_recall in (0, 0.5):
        assert select_best_row(rows, min_recall).recall >= min_recall
        assert (
            select_best_row(rows, min_recall).fd
            <= 1.05 * select_best_row(map(measure_point, points), min_recall).fd
        )


@pytest.mark.parametrize("expected", START_TIMES)
def test_search_continues_past_worse_start_times(expected):
    def compute_score(point):
        if point.first_time is None:
            return 0.45
        is_narrow = expected in SCANNED_START_TIMES
        return float(point.first_time != expected) if is_narrow else abs(point.first_time - expected)

    axes = {"first_time": Axis(START_TIMES, (None, *SCANNED_START_TIMES)), "guidance": Axis((0.0,))}
    assert find_lowest_score(compute_score, axes, SamplingConfig()).first_time == expected


@pytest.mark.parametrize("expected", GUIDANCES)
def test_search_reaches_every_guidance_and_solver(expected):
    def compute_score(point):
        return abs(point.guidance - expected) + (point.solver != "euler")

    axes = {"guidance": Axis(GUIDANCES), "solver": Axis(scanned=("euler", "multistep"))}
    best = find_lowest_score(compute_score, axes, SamplingConfig(guidance=0.5, solver="multistep"))
    assert (best.guidance, best.solver) == (expected, "euler")


@pytest.mark.parametrize(("min_recall", "expected"), [(0.0, 4.0), (0.65, 1.5), (0.9, 0.0)])
def test_search_returns_best_point_at_recall_floor_or_highest_recall(min_recall, expected):
    def measure_point(point):
        return SimpleNamespace(score=5 - point.guidance, recall=0.82 - point.guidance / 10)

    axes = {"guidance": Axis(GUIDANCES)}
    assert (
        find_best_point(measure_point, axes, SamplingConfig(guidance=0.5), min_recall=min_recall).guidance
        == expected
    )
