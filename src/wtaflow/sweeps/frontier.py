"""Group comparable rows, and find their best points and their Pareto frontier of score and recall."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

from wtaflow.sweeps.rows import CONFIRMED, FD, PRETRAINED, Row
from wtaflow.sweeps.search import compute_cost


@dataclass(frozen=True)
class MeasurementSetup:
    """A measurement setup: all that affects the score and recall besides the model.

    Rows of different setups never share a frontier.
    """

    steps: int
    count: int
    solver: str
    space: str
    space_weights: str
    reference: str
    numerics: str
    labels: str
    seed: int
    metric: str
    metric_id: str

    @classmethod
    def from_row(cls, row: Row) -> "MeasurementSetup":
        """Return the setup in which the row was measured."""
        return cls(*(getattr(row, field.name) for field in fields(cls)))

    def format_title(self) -> str:
        """Return a heading such as "50 Euler steps, 1,000 samples, seed 0"."""
        return f"{format_steps(self.steps, self.solver)}, {self.count:,} samples, seed {self.seed}"

    def list_details(self) -> list[str]:
        """Return the fields that the title omits, as phrases such as "features dinov2"."""
        descriptions = {
            "ranked by": "" if self.metric == FD else f"{self.metric} {self.metric_id}".strip(),
            "features": f"{self.space} {self.space_weights}".strip(),
            "reference": self.reference,
            "numerics": self.numerics,
            "labels": self.labels,
        }
        return [f"{name} {value}" for name, value in descriptions.items() if value]


@dataclass(frozen=True)
class Series:
    """The points of one model's weights, with one guide and sampler."""

    label: str
    rows: list[Row]

    @property
    def is_baseline(self) -> bool:
        """Whether these are the pretrained model's points."""
        return self.rows[0].model == PRETRAINED


@dataclass(frozen=True)
class BestPoint:
    """One series' best row under a criterion, such as "overall" or "unguided"."""

    question: str
    series: Series
    row: Row
    is_below_min_recall: bool = False
    """Whether no point reached the recall floor, so that this is the closest (the dagger in Table 1)."""


def format_steps(steps: int, solver: str) -> str:
    """Return a phrase such as "50 Euler steps"."""
    name = {"sde": "SDE", "multistep": "multistep"}.get(solver, solver.capitalize())
    return " ".join(f"{steps} {name} {'step' if steps == 1 else 'steps'}".split())


def list_guide_kinds(rows: Iterable[Row]) -> list[str]:
    """Return the kinds of guide that the guided rows used: "CFG", "AutoGuidance" or "internal"."""
    guides = (row.guide for row in rows if row.guidance and row.guide)
    return sorted({guide.partition(" ")[0].replace("cfg", "CFG") for guide in guides})


def select_best_row(rows: Iterable[Row], recall: float = 0.0) -> Row:
    """Return the row of lowest score at this recall or more or, if none reaches it, of highest recall."""
    return min(rows, key=lambda row: compute_cost(row, recall))


def compute_pareto_frontier(
    rows: Iterable[Row], quality: Literal["score", "precision"] = "score"
) -> list[Row]:
    """Return the rows that are not dominated in recall and `quality`, in order of increasing recall."""

    def get_cost(row: Row) -> float:
        return row.score if quality == "score" else -row.precision

    frontier: list[Row] = []
    for row in sorted(rows, key=lambda row: (-row.recall, get_cost(row))):
        if not frontier or get_cost(row) < get_cost(frontier[-1]):
            frontier.append(row)
    return frontier[::-1]


def group_rows(rows: Iterable[Row]) -> dict[MeasurementSetup, list[Series]]:
    """Return the distinct rows by setup and then by series, with the baseline first."""
    groups: dict[MeasurementSetup, dict[tuple[str, ...], list[Row]]] = {}
    for row in sorted(dict.fromkeys(rows), key=lambda row: (row.steps, row.model != PRETRAINED)):
        group = groups.setdefault(MeasurementSetup.from_row(row), {})
        group.setdefault((row.model, row.guide, row.sampler, row.weights), []).append(row)
    return {setup: _label_series(list(group.values())) for setup, group in groups.items()}


def get_recall_floor(group: list[Series], min_recall: float | None = None) -> float | None:
    """Return `min_recall` or, by default, the unguided pretrained model's recall, if that was measured."""
    unguided = (row for series in group if series.is_baseline for row in series.rows if not row.guidance)
    return next((row.recall for row in unguided), None) if min_recall is None else min_recall


def find_best_points(group: list[Series], min_recall: float | None = None) -> list[BestPoint]:
    """Return each series' best row overall, at a recall floor, and without guidance, as in Table 1.

    The floor is `min_recall` or, by default, the unguided pretrained model's recall.
    """
    rows = [row for series in group for row in series.rows]
    best_points = [BestPoint("overall", series, select_best_row(series.rows)) for series in group]
    if (floor := get_recall_floor(group, min_recall)) is not None:
        for series in group:
            row = select_best_row(series.rows, floor)
            best_points.append(BestPoint(f"recall ≥ {floor:.3f}", series, row, row.recall < floor))
    if any(row.guidance for row in rows) and all(row.stage != CONFIRMED for row in rows):
        for series in group:
            if unguided := [row for row in series.rows if not row.guidance]:
                best_points.append(BestPoint("unguided", series, select_best_row(unguided)))
    return best_points


def _label_series(groups: list[list[Row]]) -> list[Series]:
    """Label each series. A label names the guide only if the setup has several kinds of guide."""

    def format_label(rows: list[Row]) -> str:
        return (
            f"{rows[0].model} ({kinds[0]})"
            if is_mixed and (kinds := list_guide_kinds(rows))
            else rows[0].model
        )

    def format_suffix(row: Row) -> str:
        return " ".join(f"· {row.weights[:6]} {row.guide.partition(' ')[2][:6]} {row.sampler}".split())

    is_mixed = len(list_guide_kinds(row for rows in groups for row in rows)) > 1
    labels = [format_label(rows) for rows in groups]
    label_counts = Counter(labels)
    return [
        Series(label if label_counts[label] == 1 else f"{label} {format_suffix(rows[0])}", rows)
        for label, rows in zip(labels, groups, strict=True)
    ]
