"""Translates marks to Plotly's JSON. The page's style sheet colors the axes."""

import html
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wtaflow.sweeps.report import marks

TRANSPARENT = "rgba(0,0,0,0)"
DASHES = {"solid": "solid", "dashed": "dash", "dotted": "dot"}
TEXT_POSITIONS = {(1, 1): "top right", (-1, 1): "top left", (1, -1): "bottom right", (-1, -1): "bottom left"}
LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 13},
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "paper_bgcolor": TRANSPARENT,
    "plot_bgcolor": TRANSPARENT,
    "showlegend": False,  # The page's HTML legend wraps on a narrow screen.
    "hovermode": "closest",
    "hoverdistance": 24,
    "hoverlabel": {"bgcolor": "#1c2128", "bordercolor": "#7d8590", "font": {"color": "white"}},
}

Json = dict[str, Any]


def build_figure(chart: marks.Chart, tooltips: Mapping[marks.Position, Sequence[str]]) -> Json:
    """Return Plotly's `data` and `layout`. `tooltips` has the lines of hover text for each position."""
    # A zero-width line, because among overlapping markers Plotly would pick the last and not the nearest.
    hover_trace = _split_coordinates(tooltips) | {
        "mode": "lines",
        "line": {"width": 0},
        "hovertext": ["<br>".join(map(_escape_text, lines)) for lines in tooltips.values()],
        "hoverinfo": "text",
    }
    traces = [*map(_convert_lines, chart.lines), *map(_convert_markers, chart.markers)]
    traces.append(_convert_labels(chart.labels))
    return {
        "data": [*(trace | {"hoverinfo": "skip"} for trace in traces), hover_trace],
        "layout": LAYOUT | {"xaxis": _convert_axis(chart.x_axis), "yaxis": _convert_axis(chart.y_axis)},
    }


def _convert_axis(axis: marks.Axis) -> Json:
    ticks = {"tickvals": list(axis.ticks), "ticktext": list(axis.ticks.values())} if axis.ticks else {}
    return ticks | {
        "title": {"text": _escape_text(axis.title), "standoff": 8, "font": {"size": 13}},
        "type": "log" if axis.is_log else "linear",
        "range": [math.log10(limit) if axis.is_log else limit for limit in axis.limits],
        "tickformat": "~g",
        "nticks": marks.MAX_AUTO_TICKS,
        "automargin": True,
        "zeroline": False,
    }


def _convert_lines(lines: marks.Lines) -> Json:
    gap = (None, None)
    return _split_coordinates([position for path in lines.paths for position in (*path, gap)]) | {
        "mode": "lines",
        "opacity": lines.opacity,
        "line": {"color": lines.color, "width": lines.width, "dash": DASHES[lines.dash]},
    }


def _convert_markers(markers: marks.Markers) -> Json:
    symbols = [f"{markers.symbol}-open" if is_hollow else markers.symbol for is_hollow in markers.is_hollow]
    edge = {"color": markers.color, "width": marks.MARKER_EDGE_WIDTH}
    return _split_coordinates(markers.positions) | {
        "mode": "markers",
        "opacity": markers.opacity,
        "marker": {"color": markers.color, "size": markers.size, "symbol": symbols, "line": edge},
    }


def _convert_labels(labels: Sequence[marks.Label]) -> Json:
    return _split_coordinates([label.position for label in labels]) | {
        "mode": "markers+text",
        # Plotly offsets text by 1 + size / 1.6 pixels from its marker.
        "marker": {"color": TRANSPARENT, "size": 1.6 * (marks.LABEL_OFFSET - 1)},
        "text": [_escape_text(label.text) for label in labels],
        "textposition": [TEXT_POSITIONS[label.direction] for label in labels],
        "textfont": {"color": [label.color for label in labels], "size": marks.LABEL_FONT_SIZE},
    }


def _split_coordinates(positions: Collection[tuple[float | None, float | None]]) -> Json:
    return {"x": [x for x, _ in positions], "y": [y for _, y in positions]}


def _escape_text(text: str) -> str:
    """Escape user-supplied text, because Plotly interprets some HTML tags, such as links."""
    return html.escape(text, quote=False)
