"""A sweep with a sample budget: divide the budget, search, and confirm the best points on fresh noise."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from wtaflow.config import GridConfig, SamplingConfig
from wtaflow.errors import require
from wtaflow.sweeps.frontier import compute_pareto_frontier, select_best_row
from wtaflow.sweeps.named_model import NamedModel
from wtaflow.sweeps.result_store import ResultStore
from wtaflow.sweeps.rows import CONFIRMED, PRETRAINED, Row
from wtaflow.sweeps.search import Axis, find_best_point

MAX_CONFIRMATIONS = 3
"""For each model: its best point, its best at the recall floor, and one more if that misses the floor."""
MIN_EVALUATIONS = 4
SCAN_SIZES = {"guidance": 3, "code_scale": 5}
"""As in the paper, the search first scans γ at λ = 0, and then λ at the best γ."""


def allocate_evaluations(models: Sequence[NamedModel], grid: GridConfig) -> list[int]:
    """Return the number of points that each model's search may measure, or [] without a budget.

    Raises:
        WtaflowError: If `grid.budget` is too small for the searches and their confirmations.
    """
    if grid.budget is None:
        return []
    weights = [3 if model.measured.model.code_dim else 1 for model in models]  # Two axes, or one.
    reserved = MAX_CONFIRMATIONS * len(models) * grid.count
    min_budget = reserved + MIN_EVALUATIONS * sum(weights) // min(weights) * grid.effective_search_count
    require(
        grid.budget >= min_budget,
        f"budget={grid.budget:,} is too small for this search. It needs {min_budget:,} samples.",
    )
    evaluation_count = (grid.budget - reserved) // grid.effective_search_count
    return [evaluation_count * weight // sum(weights) for weight in weights]


def search_grid_points(
    measure: Callable[[SamplingConfig], Row],
    points: Sequence[SamplingConfig],
    min_recall: float,
    max_evaluations: int,
) -> list[Row]:
    """Search a λ × γ grid of `points`, and return the rows that `measure` gave."""
    rows = []

    def measure_and_record(point: SamplingConfig) -> Row:
        rows.append(measure(point))
        return rows[-1]

    axes = {}
    for name, scan_size in SCAN_SIZES.items():
        values = sorted({getattr(point, name) for point in points})
        axes[name] = Axis(values, [values[round(i)] for i in np.linspace(0, len(values) - 1, scan_size)])
    start = min(points, key=lambda point: (abs(point.code_scale), point.code_scale, point.guidance))
    find_best_point(measure_and_record, axes, start, min_recall=min_recall, max_evaluations=max_evaluations)
    return rows


def search_and_confirm(
    models: Sequence[NamedModel],
    evaluation_counts: Sequence[int],
    grid: GridConfig,
    steps: int,
    store: ResultStore,
) -> None:
    """Search each model's grid, and measure its best points again on fresh noise. The rows go to `store`."""
    points = {model.name: model.list_points(grid, steps) for model in models}

    def measure_point(model: NamedModel, point: SamplingConfig) -> Row:
        return store.measure_point(model, point, grid.effective_search_count, "search")

    def confirm_row(model: NamedModel, row: Row) -> Row:
        point = replace(
            points[model.name][0], code_scale=row.code_scale, guidance=row.guidance, seed=grid.seed + 1
        )
        return store.measure_point(model, point, grid.count, CONFIRMED)

    # Recall rises as the count falls. One point, measured at both counts, converts the floor between them.
    first_model = models[0]
    anchor = measure_point(
        first_model, min(points[first_model.name], key=lambda point: abs(point.code_scale))
    )
    confirmed_anchor = confirm_row(first_model, anchor)
    min_recall = grid.min_recall
    if min_recall is None and first_model.name == PRETRAINED and not anchor.guidance:
        min_recall = confirmed_anchor.recall
    search_min_recall = 0.0 if min_recall is None else min_recall + anchor.recall - confirmed_anchor.recall

    for model, evaluation_count in zip(models, evaluation_counts, strict=True):
        rows = search_grid_points(
            partial(measure_point, model), points[model.name], search_min_recall, evaluation_count
        )
        confirmed = confirm_row(model, select_best_row(rows))
        if min_recall is None or confirmed.recall >= min_recall:
            continue
        chosen = select_best_row(rows, search_min_recall)
        if confirm_row(model, chosen).recall < min_recall and model is not first_model:
            higher_recall_rows = (row for row in compute_pareto_frontier(rows) if row.recall > chosen.recall)
            confirm_row(model, next(higher_recall_rows, chosen))
