"""Compares the models at each number of network calls, for the top of a report."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from wtaflow.config.sampling import SolverName
from wtaflow.sampling.solvers import find_solver
from wtaflow.sweeps.frontier import MeasurementSetup, select_best_row
from wtaflow.sweeps.report.formatting import format_calls, format_error, get_metric_name
from wtaflow.sweeps.rows import CONFIRMED, Row
from wtaflow.sweeps.verdict import VARIANT_NAMES, Findings, Result, Verdict


@dataclass(frozen=True)
class Comparison:
    """A verdict, with its summary sentence and its rows.

    Attributes:
        rows: Each model's row, by its name in the verdict. A row that was deleted from sweep.csv is absent.
        setup: The rows' measurement setup, without steps and solver.
    """

    verdict: Verdict
    summary: str
    rows: dict[str, Row]
    setup: MeasurementSetup


def count_network_calls(row: Row) -> int:
    """Return the network calls for one of the row's samples. Without a known solver, it is one per step."""
    return (
        find_solver(row.solver).count_evaluations(row.steps)
        if row.solver in get_args(SolverName)
        else row.steps
    )


def match_verdicts_to_rows(findings: Findings, rows: Sequence[Row]) -> list[Comparison]:
    """Return the verdicts of verdict.json, each with its rows."""
    rows_by_id = {row.preview_id: row for row in rows if row.preview_id}
    default_row = next((row for row in reversed(rows) if row.stage == CONFIRMED), rows[0])
    comparisons = []
    for verdict in findings.verdicts:
        ids = {name: result.preview_id for name, result in verdict.results.items()}
        verdict_rows = {name: rows_by_id[row_id] for name, row_id in ids.items() if row_id in rows_by_id}
        setup = _get_shared_setup(next(iter(verdict_rows.values()), default_row))
        comparisons.append(Comparison(verdict, verdict.sentence(findings.metric), verdict_rows, setup))
    return comparisons


def compare_rows(rows: Sequence[Row]) -> list[Comparison]:
    """Compare each model's best point at each number of calls, in ascending order of calls.

    Only rows that differ in nothing but the model and its sampling settings are compared. Of several such
    groups, the one with the highest `_get_group_priority` is used.
    """
    groups: dict[int, dict[MeasurementSetup, list[Row]]] = {}
    for row in rows:
        groups.setdefault(count_network_calls(row), {}).setdefault(_get_shared_setup(row), []).append(row)
    return [
        _compare_group(calls, max(groups[calls].values(), key=_get_group_priority))
        for calls in sorted(groups)
    ]


def select_comparable(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the largest subset whose scores can share an axis. Only their seeds may differ."""
    setups = [replace(comparison.setup, seed=0) for comparison in comparisons]
    most_common = Counter(setups).most_common(1)[0][0]
    return [comparison for comparison, setup in zip(comparisons, setups, strict=True) if setup == most_common]


def _get_shared_setup(row: Row) -> MeasurementSetup:
    return replace(MeasurementSetup.from_row(row), steps=0, solver="")


def _get_group_priority(rows: list[Row]) -> tuple[int, ...]:
    model_count = len({(row.model, row.weights) for row in rows})
    return model_count > 1, rows[0].stage == CONFIRMED, rows[0].count, model_count, len(rows)


def _compare_group(calls: int, rows: list[Row]) -> Comparison:
    best = _select_best_rows(rows)
    has_errors = all(math.isfinite(row.score_error) for row in best.values())
    results = {
        name: Result(row.score, row.score_error if has_errors else 0, {}) for name, row in best.items()
    }
    verdict = Verdict(calls, results)
    winner = best[verdict.best]
    prefix = f"At {format_calls(calls)}"
    score = f"{get_metric_name(winner.metric)} {winner.score:.3g}"
    if len(best) == 1:
        measured = f"{score} {format_error(winner.score_error)}".strip()
        summary = f"{prefix}, only the {verdict.best} model was measured: {measured} at its best point."
    elif has_errors:
        summary = verdict.sentence(winner.metric)
    else:
        others = ", ".join(f"{name} {row.score:.3g}" for name, row in best.items() if row is not winner)
        summary = (
            f"{prefix}, the {verdict.best} model scores lowest: {score}, against {others}, "
            "but without standard errors the gap may be noise."
        )
    return Comparison(verdict, summary, best, _get_shared_setup(winner))


def _select_best_rows(rows: list[Row]) -> dict[str, Row]:
    """Return each model's best row by name, with the simplest model first, because it wins a tie."""

    def get_complexity_rank(row: Row) -> int:
        return VARIANT_NAMES.index(row.model) if row.model in VARIANT_NAMES else len(VARIANT_NAMES)

    rows_by_model: dict[tuple[str, str], list[Row]] = {}
    for row in sorted(rows, key=get_complexity_rank):
        rows_by_model.setdefault((row.model, row.weights), []).append(row)
    name_counts = Counter(name for name, _ in rows_by_model)
    return {
        name if name_counts[name] == 1 else f"{name} · {weights[:6]}": select_best_row(model_rows)
        for (name, weights), model_rows in rows_by_model.items()
    }
