"""`best_setting`: a sweep's best point, as arguments for sampling."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.config import validate_value
from wtaflow.core.model import FlowModel
from wtaflow.errors import require
from wtaflow.evaluation.model_evaluator import compute_guide_id, compute_weights_id
from wtaflow.migrations.sweep_fingerprints import map_weights_fingerprints, replace_fingerprints
from wtaflow.sampling.guidance import SELF_GUIDES, Guide
from wtaflow.sampling.protocols import resolve_guide
from wtaflow.sweeps.frontier import MeasurementSetup, select_best_row
from wtaflow.sweeps.rows import CONFIRMED, FD, Row, find_table_path, read_rows

log = logging.getLogger(__name__)


def best_setting(
    sweep: str | Path,
    model: ModelSource,
    *,
    min_recall: float = 0.0,
    steps: int | None = None,
    guide: ModelSource | None = None,
) -> dict[str, Any]:
    """Return the model's point of lowest score in a sweep, as keyword arguments for `sample` or `generate`.

    If the sweep has several setups for these steps, it takes confirmed points, then the most samples.

    Args:
        sweep: A sweep's directory, or its CSV file.
        model: A model, or anything that `load` takes. Only rows of its weights count.
        min_recall: Consider only points with this recall or more.
        steps: Consider only points with this many sampling steps. Required if the sweep has several.
        guide: Consider only points with this guide or none. A point that was measured with a guiding
            model needs that model here.

    Raises:
        WtaflowError: If no row qualifies, `steps` is ambiguous, or the best point needs a guiding
            model and none is given.

    Example:
        >>> setting = wtaflow.best_setting("runs/sweep", "runs/mine", min_recall=0.6)
        >>> wtaflow.generate("runs/mine", "best.png", **setting)
    """
    min_recall = validate_value("min_recall", min_recall, float, 0, 1)
    steps = validate_value("steps", steps, int | None)
    model = ensure_model_loaded(model)
    guide = model.sampling.get("guide") if guide is None else guide
    rows = _read_matching_rows(sweep, model, None if guide is None else resolve_guide(guide), steps)
    best = _select_row(rows, min_recall)
    require(
        best.recall >= min_recall,
        f"No point in {sweep} reaches a recall of {min_recall:g}. The highest is {best.recall:.3f}.",
    )
    needs_model = bool(best.guidance) and best.guide not in SELF_GUIDES
    require(guide is not None or not needs_model, "The best point uses AutoGuidance. Give the sweep's guide.")
    log.info(
        "λ = %g, γ = %g, %d steps: %s %.3g at recall %.3f.",
        best.code_scale,
        best.guidance,
        best.steps,
        "FD" if best.metric == FD else best.metric,
        best.score,
        best.recall,
    )
    return {
        "code_scale": best.code_scale,
        "guidance": best.guidance,
        "steps": best.steps,
        "solver": best.solver,
        "guide": best.guide if best.guide in SELF_GUIDES else guide,
        **json.loads(best.sampler or "{}"),
    }


def _read_matching_rows(
    sweep: str | Path, model: FlowModel, guide: Guide | None, steps: int | None
) -> list[Row]:
    replacements = map_weights_fingerprints([model, guide])
    rows = [replace_fingerprints(row, replacements) for row in read_rows(find_table_path(sweep))]
    weights = compute_weights_id(model)
    rows = [row for row in rows if row.weights == weights]
    require(rows, f"{sweep} has no rows for these weights. Sweep this model first.")
    rows = [row for row in rows if steps in (None, row.steps)]
    require(rows, f"{sweep} has no rows at {steps} steps for this model.")
    step_counts = sorted({row.steps for row in rows})
    require(
        len(step_counts) == 1,
        f"{sweep} measured this model at {', '.join(map(str, step_counts))} steps. Set steps to one.",
    )
    if guide is None:
        return rows
    name = compute_guide_id(guide)
    require(any(row.guide == name for row in rows), f"{sweep} was measured with another guide.")
    return [row for row in rows if row.guide == name or not row.guidance]


def _select_row(rows: list[Row], min_recall: float) -> Row:
    """Return the best row of the first setup that reaches `min_recall`, or else the highest recall."""
    groups: dict[MeasurementSetup, list[Row]] = {}
    for row in rows:  # Solvers compete like other settings.
        groups.setdefault(replace(MeasurementSetup.from_row(row), solver=""), []).append(row)
    ranked = sorted(
        groups.values(), key=lambda group: (group[0].stage == CONFIRMED, group[0].count), reverse=True
    )
    # Recall depends on the sample count, so min_recall never applies to rows of another count.
    candidates = [
        select_best_row(group, min_recall) for group in ranked if group[0].count == ranked[0][0].count
    ]
    return max(candidates, key=lambda row: min(row.recall, min_recall))
