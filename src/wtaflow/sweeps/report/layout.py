"""Converts curves of data points to marks: sizes, opacities, error bars, labels and axis limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wtaflow.sweeps.report.label_placement import place_labels
from wtaflow.sweeps.report.marks import Axis, Chart, Label, Lines, Markers, Position
from wtaflow.sweeps.report.styles import ERROR_CAP, Style
from wtaflow.sweeps.rows import Row

AXIS_MARGIN = 0.08
"""The padding at each end of an axis, as a fraction of the data range."""
MIN_LOG_RATIO = 4
"""Scores that differ by more than this factor get a log axis, or outliers would flatten the rest."""


@dataclass(frozen=True)
class Point:
    """A data point, with the row that it represents. An unknown standard error is NaN."""

    x: float
    y: float
    row: Row | None
    x_error: float = math.nan
    y_error: float = math.nan
    label: str = ""
    is_hollow: bool = False

    @property
    def position(self) -> Position:
        """The coordinates (x, y)."""
        return self.x, self.y

    @property
    def error_bars(self) -> list[list[Position]]:
        """The two ends of each known error bar."""
        offsets = [(dx, dy) for dx, dy in ((self.x_error, 0), (0, self.y_error)) if math.isfinite(dx + dy)]
        return [[(self.x - dx, self.y - dy), (self.x + dx, self.y + dy)] for dx, dy in offsets]


@dataclass(frozen=True)
class Curve:
    """Paths of connected points in one style. A background curve is thin and translucent."""

    style: Style
    paths: list[list[Point]]
    is_background: bool = False

    @property
    def points(self) -> list[Point]:
        """The points of every path."""
        return [point for path in self.paths for point in path]


def build_chart(
    title: str,
    x_axis: Axis,
    y_axis: Axis,
    curves: Sequence[Curve],
    legend: dict[str, Style],
    label_direction: tuple[int, int] = (1, -1),
) -> Chart:
    """Return the marks that draw `curves`. The labels of later curves have priority."""
    lines, markers, caps, foreground_paths = [], [], [], []
    labels: list[Label] = []
    for curve in curves:
        style = curve.style
        width, size, opacity = (1, 7, 0.45) if curve.is_background else (2.25, 9, 1.0)
        paths = [[point.position for point in path] for path in curve.paths]
        lines.append(Lines(paths, style.color, width, opacity, style.dash or "solid"))
        positions = [point.position for point in curve.points]
        is_hollow = [point.is_hollow for point in curve.points]
        markers.append(Markers(positions, is_hollow, style.color, style.symbol or "circle", size, opacity))
        if bars := [bar for point in curve.points for bar in point.error_bars]:
            lines.append(Lines(bars, style.color, width=1.25))
            if all(math.isnan(point.x_error) for point in curve.points):
                # Without caps, a marker would hide a short vertical bar.
                ends = [end for bar in bars for end in bar]
                caps.append(Markers(ends, [False] * len(ends), style.color, ERROR_CAP, size=12))
        if not curve.is_background:
            foreground_paths += paths
        labeled = [point for point in curve.points if point.label]
        labels[:0] = [Label(point.position, point.label, style.color, label_direction) for point in labeled]
    points = [point for curve in curves for point in curve.points]
    obstacles = [box for point in points for box in ([point.position] * 2, *point.error_bars)]
    labels = place_labels(labels, (x_axis, y_axis), obstacles, foreground_paths)
    row_positions = {point.row: point.position for point in points if point.row}
    return Chart(title, x_axis, y_axis, lines, markers + caps, labels, legend, row_positions)


def fit_x_axis(title: str, curves: Sequence[Curve]) -> Axis:
    """Return a linear axis that spans the curves' points and error bars."""
    return Axis(title, _pad_limits(*_get_data_range(curves, dimension=0)))


def fit_y_axis(title: str, curves: Sequence[Curve], allow_log: bool = False) -> Axis:
    """Return an axis that spans the curves' points and error bars, on a log scale if they vary widely."""
    low, high = _get_data_range(curves, dimension=1)
    if allow_log and 0 < MIN_LOG_RATIO * low < high:
        low, high = _pad_limits(math.log10(low), math.log10(high))
        return Axis(title, (10**low, 10**high), is_log=True, ticks=_build_log_ticks(low, high))
    return Axis(title, _pad_limits(low, high))


def _get_data_range(curves: Sequence[Curve], dimension: int) -> tuple[float, float]:
    points = [point for curve in curves for point in curve.points]
    values = [point.position[dimension] for point in points]
    values += [end[dimension] for point in points for bar in point.error_bars for end in bar]
    return min(values), max(values)


def _pad_limits(low: float, high: float) -> tuple[float, float]:
    padding = AXIS_MARGIN * (high - low or abs(high) or 1)
    return low - padding, high + padding


def _build_log_ticks(low: float, high: float) -> dict[float, str]:
    """Return round values from 10^low to 10^high, with fewer in each decade as the span grows."""
    span = high - low
    multiples = (1, 2, 3, 5, 7) if span < 1.5 else (1, 2, 5) if span < 3 else (1,)
    powers = range(math.floor(low), math.ceil(high), math.ceil(span / 8))
    ticks = (multiple * 10.0**power for power in powers for multiple in multiples)
    return {tick: f"{tick:g}" for tick in ticks if low <= math.log10(tick) <= high}
