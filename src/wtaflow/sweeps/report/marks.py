"""A chart as fully styled lines, markers and labels, which a backend draws without further decisions.

Positions are in data coordinates, and sizes are in CSS pixels.
"""

from dataclasses import dataclass, field

from wtaflow.sweeps.report.styles import Dash, Style
from wtaflow.sweeps.rows import Row

LABEL_FONT_SIZE = 12
LABEL_OFFSET = 7
"""The horizontal and vertical distance from a label's position to the nearest corner of its text."""
MARKER_EDGE_WIDTH = 1.5
MAX_AUTO_TICKS = 6

Position = tuple[float, float]


@dataclass(frozen=True)
class Lines:
    """Polylines of one style."""

    paths: list[list[Position]]
    color: str
    width: float
    opacity: float = 1.0
    dash: Dash = "solid"


@dataclass(frozen=True)
class Markers:
    """Markers of one style. `is_hollow` has a flag for each position."""

    positions: list[Position]
    is_hollow: list[bool]
    color: str
    symbol: str
    size: float
    opacity: float = 1.0


@dataclass(frozen=True)
class Label:
    """Text that is offset diagonally from a position.

    Attributes:
        direction: The signs of the offset in x and y. (1, -1) is to the lower right.
        min_plot_size: The width and height of the smallest plot area in which the label is visible.
    """

    position: Position
    text: str
    color: str
    direction: tuple[int, int]
    min_plot_size: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Axis:
    """An axis. `ticks` maps values to tick labels; if it is empty, the ticks are automatic."""

    title: str
    limits: tuple[float, float]
    is_log: bool = False
    ticks: dict[float, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Chart:
    """One plot area, in drawing order. `row_positions` locates the rows that a user can select."""

    title: str
    x_axis: Axis
    y_axis: Axis
    lines: list[Lines]
    markers: list[Markers]
    labels: list[Label]
    legend: dict[str, Style]
    row_positions: dict[Row, Position]
