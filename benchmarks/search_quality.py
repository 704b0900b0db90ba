"""Replay two algorithms for the sampler search on a measured λ × γ grid, and compare their regret.

Usage: python benchmarks/search_quality.py runs/demo/runs/post-trained

The grid is cached in `out`, so only the first call generates samples. Regret is the relative excess of the
FD at the point that a search returns over the best FD on the grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import tyro
from scipy.interpolate import RegularGridInterpolator

import wtaflow
from wtaflow.config import SamplingConfig
from wtaflow.sweeps import search
from wtaflow.sweeps.budgeted_sweep import search_grid_points
from wtaflow.sweeps.frontier import compute_pareto_frontier, select_best_row
from wtaflow.sweeps.rows import PRETRAINED, Row
from wtaflow.sweeps.search import Axis, Measurement, find_best_point, select_best_point
from wtaflow.sweeps.sweeping import SEARCH_RANGES

CODE_SCALES = [index / 2 for index in range(-5, 6)]
GUIDANCES = [index / 4 for index in range(13)]
CODE_SCALE_RANGES = ((-2.5, 2.5), (-1.5, 2.0), (-1.0, 1.5), (0.0, 2.5))
MAX_GUIDANCES = (2.0, 2.5, 3.0)
"""Each pair of a λ range and a maximum γ is one problem for the search."""
RECALL_QUANTILES = (0.25, 0.5, 0.75)
"""Each problem has a recall floor at each of these quantiles of its Pareto frontier."""
EVALUATION_LIMITS = (12, 18, 30)
IMPROVE_AXES = {"guidance": Axis((0.0, 0.5, 1.0, 1.5, 2.0, 3.0)), "code_scale": Axis((0.0, 0.5, 1.0, 1.5))}
START_TIMES = (0.0, 0.01, 0.02, 0.04, 0.07, 0.11, 0.16, 0.22, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0)
NUGGET = 1e-4  # Points share their noise, so the measured surface is nearly smooth.
UCB_BETA = 1.5

Surface = dict[SamplingConfig, Row]
Outcome = tuple[int, float, float, float]
"""The evaluation count, the overall regret, the regret at the recall floor, and the shortfall from it."""


def propose_by_gaussian_process(
    results: Mapping[SamplingConfig, Measurement], axes: Mapping[str, Axis], min_recall: float
) -> SamplingConfig | None:
    """Return the point with the best confidence bound, or None if no bound improves on the best point."""
    best = select_best_point(results, min_recall)
    grid = list(product(*(axis.values for axis in axes.values())))
    measured = [tuple(getattr(point, name) for name in axes) for point in results]
    candidates = sorted(set(grid) - set(measured))
    if not candidates:
        return None
    span = np.maximum(np.ptp(grid, axis=0), 1e-9)
    inputs = np.array(measured) / span
    queries = np.array(candidates) / span
    log_score, log_score_std = predict_values(
        inputs, np.log([row.score for row in results.values()]), queries
    )
    recall, recall_std = predict_values(inputs, np.array([row.recall for row in results.values()]), queries)
    if results[best].recall < min_recall:
        gains = recall + UCB_BETA * recall_std - results[best].recall
    else:
        gains = np.log(results[best].score) - (log_score - UCB_BETA * log_score_std)
        gains[recall + recall_std / 2 < min_recall] = -np.inf
    return (
        replace(best, **dict(zip(axes, candidates[gains.argmax()], strict=True))) if gains.max() > 0 else None
    )


def predict_values(
    inputs: np.ndarray, values: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gaussian process's mean and deviation, with the most likely Matérn 5/2 length scales."""
    centered = values - values.mean()

    def compute_kernel(first: np.ndarray, second: np.ndarray, lengths: tuple[float, ...]) -> np.ndarray:
        r = np.sqrt(5) * np.linalg.norm((first[:, None] - second[None]) / lengths, axis=-1)
        return (1 + r + r**2 / 3) * np.exp(-r)

    def fit_variance(lengths: tuple[float, ...]) -> tuple[float, float, np.ndarray, tuple[float, ...]]:
        gram = compute_kernel(inputs, inputs, lengths) + NUGGET * np.eye(len(inputs))
        variance = max(centered @ np.linalg.solve(gram, centered) / len(inputs), 1e-12)
        return len(inputs) * np.log(variance) + np.linalg.slogdet(gram)[1], variance, gram, lengths

    fits = map(fit_variance, product(LENGTH_SCALES, repeat=inputs.shape[1]))
    _, variance, gram, lengths = min(fits, key=lambda fit: fit[0])
    cross = compute_kernel(inputs, queries, lengths)
    weights = np.linalg.solve(gram, cross)
    return values.mean() + centered @ weights, np.sqrt(variance * np.maximum(1 - (weights * cross).sum(0), 0))


def interpolate_surface(surface: Surface) -> Surface:
    """Return the surface on the finer grid that `sweep --budget` searches by default, by cubic splines."""
    values = np.array([(row.fd, row.recall) for row in surface.values()])
    spline = RegularGridInterpolator(
        (CODE_SCALES, GUIDANCES), values.reshape(len(CODE_SCALES), len(GUIDANCES), 2), method="cubic"
    )
    grid = list(product(SEARCH_RANGES["code_scales"], SEARCH_RANGES["guidances"]))
    return {
        SamplingConfig(code_scale=code_scale, guidance=guidance): Row(
            "", code_scale, guidance, 0, 0, fd, 0, recall
        )
        for (code_scale, guidance), (fd, recall) in zip(grid, spline(grid).tolist(), strict=True)
    }


def compute_regret(found: Row, surface: Surface, min_recall: float) -> float:
    """Return the relative excess FD of `found`, or NaN if it misses `min_recall`."""
    return (
        found.fd / select_best_row(surface.values(), min_recall).fd - 1
        if found.recall >= min_recall
        else np.nan
    )


def replay_sweep(surface: Surface, max_evaluations: int) -> list[Outcome]:
    """Replay the search of `sweep --budget` for each range and recall floor."""
    outcomes = []
    for (low, high), max_guidance in product(CODE_SCALE_RANGES, MAX_GUIDANCES):
        subset = {
            point: row
            for point, row in surface.items()
            if low <= point.code_scale <= high and point.guidance <= max_guidance
        }
        recalls = [row.recall for row in compute_pareto_frontier(subset.values())]
        for min_recall in np.quantile(recalls, RECALL_QUANTILES):
            rows = search_grid_points(subset.__getitem__, list(subset), min_recall, max_evaluations)
            regrets = [
                compute_regret(select_best_row(rows, floor), subset, floor) for floor in (0, min_recall)
            ]
            outcomes.append(
                (len(rows), *regrets, max(min_recall - select_best_row(rows, min_recall).recall, 0))
            )
    return outcomes


def replay_improve(surface: Surface, start_times: Sequence[float] = ()) -> list[Outcome]:
    """Replay the search of `improve`, which has short axes, no recall floor and no limit.

    The start-time axis is synthetic: FD is multiplied by a parabola with its minimum at each value in turn.
    """
    axes = ({"first_time": Axis(start_times, start_times[1:-3])} if start_times else {}) | IMPROVE_AXES
    start = SamplingConfig(guidance=0.5, first_time=start_times[1] if start_times else None)
    outcomes = []
    for best_index in range(max(len(start_times), 1)):
        factors = {time: 1 + ((index - best_index) / 7) ** 2 for index, time in enumerate(start_times)}
        subset = {
            replace(point, first_time=time): replace(row, fd=row.fd * factor)
            for point, row in surface.items()
            if all(getattr(point, name) in axis.values for name, axis in IMPROVE_AXES.items())
            for time, factor in (factors or {None: 1.0}).items()
        }
        measure = Mock(side_effect=subset.__getitem__)
        regret = compute_regret(subset[find_best_point(measure, axes, start)], subset, 0)
        outcomes.append((measure.call_count, regret, regret, 0.0))
    return outcomes


def main(run: str, /, out: Path = Path("runs/search"), steps: int = 2, count: int = 250) -> None:
    surfaces = []
    for guide in ("cfg", "demo-guide"):
        grid = {"code_scales": CODE_SCALES, "guidances": GUIDANCES, "steps": steps, "count": count}
        rows = wtaflow.sweep(run, "demo-reference", out, guide=guide, **grid)
        rows = [row for row in rows if row.model != PRETRAINED]
        surfaces.append(
            {SamplingConfig(code_scale=row.code_scale, guidance=row.guidance): row for row in rows}
        )

    jobs = {
        "improve": (replay_improve, surfaces),
        "improve, start times": (partial(replay_improve, start_times=START_TIMES), surfaces),
    }
    grids = {"11 × 13": surfaces, "21 × 61": [interpolate_surface(surface) for surface in surfaces]}
    for grid_name, limit in product(grids, EVALUATION_LIMITS):
        jobs[f"sweep, {grid_name}, limit {limit}"] = (
            partial(replay_sweep, max_evaluations=limit),
            grids[grid_name],
        )
    algorithms = {"coordinate descent": search.propose_point, "Gaussian process": propose_by_gaussian_process}
    print("| Job | Algorithm | Evaluations | Regret | Regret at the floor | Floor missed | Largest miss |")
    for job, name in product(jobs, algorithms):
        replay, job_surfaces = jobs[job]
        with patch.object(search, "propose_point", algorithms[name]):
            counts, overall, at_floor, shortfalls = np.concatenate(
                [replay(surface) for surface in job_surfaces]
            ).T
        print(
            f"| {job} | {name} | {counts.mean():.1f} | {overall.mean():.1%} | {np.nanmean(at_floor):.1%} | "
            f"{np.isnan(at_floor).sum()} of {len(at_floor)} | {shortfalls.max():.3f} |"
        )


if __name__ == "__main__":
    tyro.cli(main)
