"""The definition of each chart: which rows it plots, on which axes, and in which styles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from wtaflow.sweeps.frontier import Series, compute_pareto_frontier
from wtaflow.sweeps.report.comparisons import Comparison
from wtaflow.sweeps.report.formatting import format_point_label, format_score_title
from wtaflow.sweeps.report.layout import Curve, Point, build_chart, fit_x_axis, fit_y_axis
from wtaflow.sweeps.report.marks import Axis, Chart
from wtaflow.sweeps.report.styles import UNGUIDED_STYLE, Palette, Style
from wtaflow.sweeps.report.views import SetupView
from wtaflow.sweeps.rows import Row

CALLS_CHART_NAME = "calls"
RECALL_TITLE = "Recall (higher is better)"
MAX_DODGE = 0.05
"""The horizontal offset between models at one number of calls, so that tied markers do not overlap."""


def build_calls_chart(comparisons: Sequence[Comparison], palette: Palette) -> Chart:
    """Return each model's score against the number of network calls."""
    names = list(dict.fromkeys(name for each in comparisons for name in each.verdict.results))
    models = {name: row.model for each in comparisons for name, row in each.rows.items()}
    legend = {name: palette.get_model_style(models.get(name, name)) for name in names}
    curves = []
    for model_index, name in enumerate(names):
        offset = (model_index - (len(names) - 1) / 2) * min(MAX_DODGE, 0.6 / len(names))
        points = [
            Point(index + offset, result.score, each.rows.get(name), y_error=result.error or math.nan)
            for index, each in enumerate(comparisons)
            if (result := each.verdict.results.get(name))
        ]
        curves.append(Curve(legend[name], [points]))
    ticks = {float(index): str(each.verdict.calls) for index, each in enumerate(comparisons)}
    x_axis = Axis("Network calls for each sample", (-0.4, len(comparisons) - 0.6), ticks=ticks)
    y_axis = fit_y_axis(format_score_title(comparisons[0].setup), curves, allow_log=True)
    return build_chart("Each model at its best settings", x_axis, y_axis, curves, legend)


def build_frontier_chart(view: SetupView, palette: Palette) -> Chart:
    """Return the score against recall, with each series' Pareto frontier in bold."""
    curves, legend = _build_frontier_curves(view, palette, "score")
    y_axis = fit_y_axis(format_score_title(view.setup), curves, allow_log=True)
    return build_chart(view.chart_title, fit_x_axis(RECALL_TITLE, curves), y_axis, curves, legend)


def build_precision_recall_chart(view: SetupView, palette: Palette) -> Chart:
    """Return precision against recall, with each series' Pareto frontier in bold."""
    curves, legend = _build_frontier_curves(view, palette, "precision")
    x_axis = fit_x_axis(RECALL_TITLE, curves)
    y_axis = fit_y_axis("Precision (higher is better)", curves)
    return build_chart(view.chart_title, x_axis, y_axis, curves, legend, label_direction=(1, 1))


def build_trajectories_chart(view: SetupView, palette: Palette) -> Chart:
    """Return the trajectory of the score and recall as γ increases, at each λ."""
    curves, legend = _build_guidance_curves(view, palette, "recall", "score")
    y_axis = fit_y_axis(format_score_title(view.setup), curves, allow_log=True)
    return build_chart(view.chart_title, fit_x_axis(RECALL_TITLE, curves), y_axis, curves, legend)


def build_diversity_chart(view: SetupView, palette: Palette) -> Chart | None:
    """Return within-class diversity against γ at each λ, or None if it was not measured."""
    has_dreamsim = all("dreamsim" in row.more for row in view.rows)
    column, distance = ("dreamsim", "DreamSim") if has_dreamsim else ("diversity", "cosine")
    curves, legend = _build_guidance_curves(view, palette, "guidance", column)
    if not any(curve.points for curve in curves):
        return None
    y_axis = fit_y_axis(f"Within-class {distance} distance", curves)
    return build_chart(view.chart_title, fit_x_axis("Guidance γ", curves), y_axis, curves, legend)


class ChartKind(NamedTuple):
    """A chart of one measurement setup, with its tab title and caption on the page."""

    build: Callable[[SetupView, Palette], Chart | None]
    title: str
    caption: str


CHART_KINDS = {
    "frontier": ChartKind(
        build_frontier_chart,
        "Frontier",
        "A bold line joins the points that no other of that model beats in both score and recall. "
        "Faint lines follow γ at a fixed λ. The best corner is the lower right.",
    ),
    "precision-recall": ChartKind(
        build_precision_recall_chart,
        "Precision and recall",
        "A bold line joins the points that no other of that model beats in both precision and recall. "
        "The best corner is the upper right.",
    ),
    "trajectories": ChartKind(
        build_trajectories_chart, "Guidance at each λ", "Each line keeps λ fixed, and follows γ as it rises."
    ),
    "diversity": ChartKind(
        build_diversity_chart,
        "Diversity",
        "The mean distance between the features of two samples of one class. "
        "Broken samples are diverse too, so look at them.",
    ),
}
"""The charts of one setup, by file stem."""


def _build_frontier_curves(
    view: SetupView, palette: Palette, quality: Literal["score", "precision"]
) -> tuple[list[Curve], dict[str, Style]]:
    """Return background curves through every row, each frontier with errors and labels, and the legend."""

    def build_frontier_point(row: Row) -> Point:
        point = _build_point(row, "recall", quality)
        x_error = row.get_number("recall_error")
        y_error = row.score_error if quality == "score" else row.get_number("precision_error")
        return replace(point, x_error=x_error, y_error=y_error, label=format_point_label(row))

    legend = {series.label: palette.get_series_style(series.label) for series in view.series}
    backgrounds, frontiers = [], []
    for series in view.series:
        style = legend[series.label]
        backgrounds.append(Curve(style, [*_build_paths(series, "recall", quality).values()], True))
        frontiers.append(
            Curve(style, [[*map(build_frontier_point, compute_pareto_frontier(series.rows, quality))]])
        )
    return backgrounds + frontiers, legend | _build_unguided_legend(view)


def _build_guidance_curves(
    view: SetupView, palette: Palette, x_column: str, y_column: str
) -> tuple[list[Curve], dict[str, Style]]:
    """Return a curve for each series and λ, and the legend. Color encodes λ, and dashes the series."""
    legend = {series.label: palette.get_dashed_style(series.label) for series in view.series}
    curves, colors = [], {}
    for series in view.series:
        for code_scale, path in _build_paths(series, x_column, y_column).items():
            style = legend[series.label]
            if not series.is_baseline:
                colors[code_scale] = palette.get_code_scale_color(code_scale)
                style = replace(style, color=colors[code_scale])
            curves.append(Curve(style, [path]))
    scale_legend = {f"λ = {scale:g}": Style(colors[scale], symbol=None) for scale in sorted(colors)}
    return curves, legend | _build_unguided_legend(view) | scale_legend


def _build_paths(series: Series, x_column: str, y_column: str) -> dict[float, list[Point]]:
    """Return the points at each λ, sorted by γ. Rows that lack `y_column` are skipped."""
    paths: dict[float, list[Point]] = {}
    for row in sorted(series.rows, key=lambda row: (row.code_scale, row.guidance)):
        point = _build_point(row, x_column, y_column)
        if math.isfinite(point.y):
            paths.setdefault(row.code_scale, []).append(point)
    return paths


def _build_point(row: Row, x_column: str, y_column: str) -> Point:
    y = (
        row.score if y_column == "score" else row.get_number(y_column)
    )  # A user may have added a "score" column.
    return Point(row.get_number(x_column), y, row, is_hollow=not row.guidance)


def _build_unguided_legend(view: SetupView) -> dict[str, Style]:
    return {} if all(row.guidance for row in view.rows) else {"hollow: no guidance": UNGUIDED_STYLE}
