"""Builds report.html: one file with its charts, samples, script and Plotly.

The templates read only the dictionaries, lists, strings and numbers that this module builds.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from wtaflow.data.preprocessing import open_image
from wtaflow.sweeps.frontier import (
    compute_pareto_frontier,
    find_best_points,
    format_steps,
    get_recall_floor,
    list_guide_kinds,
)
from wtaflow.sweeps.report import formatting
from wtaflow.sweeps.report.charts import CALLS_CHART_NAME, CHART_KINDS, RECALL_TITLE
from wtaflow.sweeps.report.comparisons import Comparison, count_network_calls
from wtaflow.sweeps.report.contents import ReportContents
from wtaflow.sweeps.report.marks import Chart
from wtaflow.sweeps.report.plotly_backend import Json, build_figure
from wtaflow.sweeps.report.templates import encode_thumbnail, render_template
from wtaflow.sweeps.report.views import GRID, SetupView
from wtaflow.sweeps.rows import CONFIRMED, FD, Row
from wtaflow.sweeps.verdict import Findings

TABLE_HEADINGS = {"overall": "Best at any recall", "unguided": "Best without guidance"}


def render_page(contents: ReportContents, preview_paths: Mapping[Row, Path], min_recall: float | None) -> str:
    """Return the page's HTML.

    Args:
        contents: The comparisons and charts.
        preview_paths: Every row, with the path of its sample grid, which need not exist.
        min_recall: The initial recall floor. By default it is the unguided pretrained model's recall.
    """
    from plotly.offline import get_plotlyjs  # Imported here, so that benchmarks run without Plotly.

    points = {row: _describe_point(row, index) for index, row in enumerate(preview_paths)}
    thumbnails = {
        index: encode_thumbnail(open_image(path))
        for index, path in enumerate(preview_paths.values())
        if path.is_file()
    }
    charts = {CALLS_CHART_NAME: contents.calls_chart}
    for kind, kind_charts in contents.setup_charts.items():
        charts |= {f"{kind}-{index}": chart for index, chart in kind_charts.items()}
    findings = contents.findings
    default_calls = (findings.shipped if findings else contents.plotted_comparisons[-1].verdict).calls

    def get_view_priority(view: SetupView) -> tuple[int, ...]:
        has_default_calls = count_network_calls(view.rows[0]) == default_calls
        return view.stage == GRID, has_default_calls, len(view.series) > 1, len(view.rows)

    return render_template(
        "page.html.jinja",
        points=list(points.values()),
        thumbnails=thumbnails,
        figures={name: _describe_figure(chart, points) for name, chart in charts.items()},
        charts={name: _describe_chart(chart) for name, chart in charts.items()},
        chart_kinds={name: (kind.title, kind.caption) for name, kind in CHART_KINDS.items()},
        comparisons=[_describe_comparison(each, contents, points) for each in contents.comparisons],
        default_calls=default_calls,
        setups=[_describe_setup(view, points, min_recall) for view in contents.views],
        default_setup_index=contents.views.index(max(contents.views, key=get_view_priority)),
        findings=findings and _describe_findings(findings),
        objectives=list(dict.fromkeys((row.model, row.objective) for row in points if row.objective)),
        metric_definitions={
            formatting.get_full_metric_name(row.metric): formatting.get_metric_definition(row.metric)
            for row in points
        },
        plotly_script=get_plotlyjs(),
    )


def _describe_point(row: Row, index: int) -> Json:
    def format_column(name: str) -> tuple[str, str]:
        return formatting.format_number(row.get_number(name)), formatting.format_error(
            row.get_number(f"{name}_error")
        )

    details = [("samples", (f"{row.count:,}", ""))]
    if row.metric != FD:
        details.append((formatting.get_full_metric_name(FD), format_column(FD)))
    for name, value in row.more.items():
        if not name.endswith("_error") and name != "metric_value":
            details.append((name, (value, "") if isinstance(value, str) else format_column(name)))
    return {
        "index": index,
        "model": row.model,
        "code_scale": row.code_scale,
        "guidance": row.guidance,
        "seed": row.seed,
        "command": row.command,
        "label": formatting.format_point_label(row),
        "sampler": ", ".join([format_steps(row.steps, row.solver), *list_guide_kinds([row])]),
        "metric": formatting.get_metric_name(row.metric),
        "score": (formatting.format_number(row.score), formatting.format_error(row.score_error)),
        "precision": format_column("precision"),
        "recall": format_column("recall"),
        "exact_recall": row.recall,
        "details": details,
    }


def _describe_chart(chart: Chart) -> Json:
    return {"title": chart.title, "legend": {text: asdict(style) for text, style in chart.legend.items()}}


def _describe_figure(chart: Chart, points: Mapping[Row, Json]) -> Json:
    """Return what page.js needs to draw the chart, with its selectable points from left to right."""
    positions = sorted(chart.row_positions.items(), key=lambda item: item[1])
    tooltips = {position: formatting.format_tooltip(row) for row, position in reversed(positions)}
    return build_figure(chart, tooltips) | {
        "points": [{"index": points[row]["index"], "x": x, "y": y} for row, (x, y) in positions],
        "minLabelPlotSizes": [label.min_plot_size for label in chart.labels],
        "hasRecallAxis": chart.x_axis.title == RECALL_TITLE,
    }


def _describe_comparison(
    comparison: Comparison, contents: ReportContents, points: Mapping[Row, Json]
) -> Json:
    conclusion, colon, scores = comparison.summary.partition(": ")
    return {
        "calls": comparison.verdict.calls,
        "title": formatting.format_calls(comparison.verdict.calls),
        "conclusion": conclusion + colon,
        "scores": scores,
        "best": comparison.verdict.best,
        "metric": formatting.get_full_metric_name(comparison.setup.metric),
        "setup": formatting.format_setup(comparison.setup),
        "is_plotted": comparison in contents.plotted_comparisons,
        "is_confirmed": all(row.stage == CONFIRMED for row in comparison.rows.values()),
        "cards": [
            (name, points[row], asdict(contents.palette.get_model_style(row.model)))
            for name, row in comparison.rows.items()
        ],
    }


def _describe_setup(view: SetupView, points: Mapping[Row, Json], min_recall: float | None) -> Json:
    floor = get_recall_floor(view.series, min_recall)
    best_points: dict[str, list[tuple[str, Json]]] = {}
    for answer in find_best_points(view.series):
        if heading := TABLE_HEADINGS.get(answer.question):
            best_points.setdefault(heading, []).append((answer.series.label, points[answer.row]))
    return {
        "title": view.title,
        "description": formatting.format_setup(view.setup),
        "metric": formatting.get_metric_name(view.setup.metric),
        "point_count": len(view.rows),
        "floor": floor or 0,
        "is_baseline_floor": min_recall is None and floor is not None,
        "best_points": best_points,
        "series": [
            {
                "label": series.label,
                "points": [points[row] for row in series.rows],
                "frontier": [points[row] for row in compute_pareto_frontier(series.rows)],
            }
            for series in view.series
        ],
    }


def _describe_findings(findings: Findings) -> Json:
    shipped = findings.shipped
    return {
        "notes": findings.notes,
        "best": shipped.best,
        "calls": formatting.format_calls(shipped.calls),
        "has_most_calls": shipped == findings.verdicts[-1],
        "directories": {
            formatting.format_calls(verdict.calls): findings.get_model_directory_name(verdict)
            for verdict in findings.verdicts
        },
        "training": [
            (name, run.seconds, run.updates, run.learning_rate) for name, run in findings.training.items()
        ],
    }
