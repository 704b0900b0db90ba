"""Draws marks with Matplotlib, as PNG and PDF figures.

The layout is fixed in inches, because Matplotlib's layout engines render a figure several times.
"""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.sweeps.report import marks
from wtaflow.sweeps.report.formatting import truncate_text
from wtaflow.sweeps.report.styles import ERROR_CAP, SYMBOLS, Style

FIGURE_SUFFIXES = ("png", "pdf")
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A model's name may contain a $.
    "pdf.fonttype": 42,  # Conferences reject the default Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,
}
MARKERS = dict(zip(SYMBOLS, "osD^vP*", strict=True)) | {ERROR_CAP: "_"}
DPI = 130
POINTS_PER_PIXEL = 0.64
"""Converts the marks' CSS pixels to typographic points."""

# In inches.
SINGLE_PANEL_SIZE = (7.6, 5.2)
GRID_PANEL_SIZE = (5.6, 4.2)
PANEL_MARGINS = (0.9, 0.6, -0.2, -0.5)
"""The offsets of the axes' left, bottom, right and top edges from the panel's."""
LEGEND_LINE_HEIGHT = 0.21
LEGEND_CHARACTER_WIDTH = 0.075
LEGEND_HANDLE_WIDTH = 0.7


@mpl.rc_context(RC_PARAMS)
def save_figure(charts: Sequence[marks.Chart], outputs: OutputManifest, stem: str) -> None:
    """Write the charts as the panels of one figure, to `stem`.png and `stem`.pdf."""
    figure = draw_figure(charts)
    for suffix in FIGURE_SUFFIXES:
        with outputs.write_file(f"{stem}.{suffix}") as temporary_path:
            figure.savefig(temporary_path)


def draw_figure(charts: Sequence[marks.Chart]) -> Figure:
    """Return a figure with a panel for each chart, and a shared legend below them."""
    column_count = min(len(charts), 2)
    panel_width, panel_height = SINGLE_PANEL_SIZE if len(charts) == 1 else GRID_PANEL_SIZE
    legend = {text: style for chart in charts for text, style in chart.legend.items()}
    texts = [truncate_text(text) for text in legend]
    width = column_count * panel_width
    entry_width = LEGEND_HANDLE_WIDTH + LEGEND_CHARACTER_WIDTH * max(map(len, texts))
    legend_column_count = max(int(width / entry_width), 1)
    legend_height = LEGEND_LINE_HEIGHT * (math.ceil(len(legend) / legend_column_count) + 1)
    height = math.ceil(len(charts) / column_count) * panel_height + legend_height

    figure = Figure(figsize=(width, height), dpi=DPI)
    for index, chart in enumerate(charts):
        row, column = divmod(index, column_count)
        panel = Bbox.from_bounds(
            column * panel_width, height - (row + 1) * panel_height, panel_width, panel_height
        )
        area = Bbox.from_extents(*(panel.extents + PANEL_MARGINS))
        axes = figure.add_axes(area.transformed(figure.dpi_scale_trans - figure.transFigure).bounds)
        _draw_axes(axes, chart)
        _draw_marks(axes, chart)
    handles = [_build_legend_handle(style) for style in legend.values()]
    figure.legend(handles, texts, loc="lower center", ncols=legend_column_count, fontsize=9, frameon=False)
    return figure


def _draw_axes(axes: Axes, chart: marks.Chart) -> None:
    axes.set_title(textwrap.fill(chart.title, 60, max_lines=2, placeholder="…"), fontsize=10)
    axes.set(yscale="log" if chart.y_axis.is_log else "linear")
    axes.set(xlim=chart.x_axis.limits, ylim=chart.y_axis.limits)
    axes.minorticks_off()
    axes.grid(alpha=0.2)
    for mpl_axis, axis in ((axes.xaxis, chart.x_axis), (axes.yaxis, chart.y_axis)):
        mpl_axis.set_label_text(axis.title)
        if axis.ticks:
            mpl_axis.set_ticks(list(axis.ticks), list(axis.ticks.values()))
        else:
            mpl_axis.set_major_locator(MaxNLocator(marks.MAX_AUTO_TICKS, steps=(1, 2, 5, 10)))


def _draw_marks(axes: Axes, chart: marks.Chart) -> None:
    for lines in chart.lines:
        collection = LineCollection(lines.paths, colors=lines.color, linestyles=lines.dash)
        collection.set(linewidth=lines.width * POINTS_PER_PIXEL, alpha=lines.opacity)
        axes.add_collection(collection, autolim=False)
    for markers in chart.markers:
        x, y = zip(*markers.positions, strict=True)
        face_colors = ["white" if is_hollow else markers.color for is_hollow in markers.is_hollow]
        axes.scatter(
            x,
            y,
            s=(markers.size * POINTS_PER_PIXEL) ** 2,
            marker=MARKERS[markers.symbol],
            color=markers.color,
            alpha=markers.opacity,
            linewidths=marks.MARKER_EDGE_WIDTH * POINTS_PER_PIXEL,
            zorder=3,
        ).set_facecolor(face_colors)
    plot_size = np.array(axes.bbox.size) / DPI * 72 / POINTS_PER_PIXEL
    offset = marks.LABEL_OFFSET * POINTS_PER_PIXEL
    for label in chart.labels:
        if (plot_size >= label.min_plot_size).all():
            x_sign, y_sign = label.direction
            axes.annotate(
                label.text,
                label.position,
                xytext=(x_sign * offset, y_sign * offset),
                textcoords="offset points",
                horizontalalignment="left" if x_sign > 0 else "right",
                verticalalignment="bottom" if y_sign > 0 else "top",
                color=label.color,
                fontsize=marks.LABEL_FONT_SIZE * POINTS_PER_PIXEL,
            )


def _build_legend_handle(style: Style) -> Line2D:
    handle = Line2D([], [], color=style.color, linestyle=style.dash or "none")
    handle.set(marker=MARKERS[style.symbol] if style.symbol else "none")
    handle.set(markerfacecolor="white" if style.is_hollow else style.color)
    return handle
