"""The colors and symbols of a report's charts, which are legible on white and dark backgrounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from matplotlib.colors import LinearSegmentedColormap, to_hex

from wtaflow.sweeps.report.views import SetupView
from wtaflow.sweeps.rows import PRETRAINED
from wtaflow.sweeps.verdict import CONTINUED, DISTILLED, POST_TRAINED

GRAY = "#7d8590"
MODEL_COLORS = {PRETRAINED: GRAY, POST_TRAINED: "#2f7de1", CONTINUED: "#1a9a64", DISTILLED: "#c94fa8"}
EXTRA_COLORS = ("#d97706", "#8b63e6", "#0e9bb0", "#d9483f", "#9a8a12")
CODE_SCALE_COLORMAP = LinearSegmentedColormap.from_list(
    "code scales", ("#8b63e6", "#2f7de1", "#1a9a64", "#d98a06", "#d9483f")
)
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "star")
ERROR_CAP = "line-ew"
Dash = Literal["dotted", "solid", "dashed"]


@dataclass(frozen=True)
class Style:
    """The style of a curve. A legend entry may have no `symbol`, or no line (`dash` is None)."""

    color: str
    symbol: str | None = SYMBOLS[0]
    dash: Dash | None = "solid"
    is_hollow: bool = False


UNGUIDED_STYLE = Style(GRAY, dash=None, is_hollow=True)


class Palette:
    """The style of each model, series and code scale, which is the same in every chart of a report."""

    def __init__(self, views: Sequence[SetupView]) -> None:
        self._models = {series.label: series.rows[0].model for view in views for series in view.series}
        self._labels = list(self._models)
        names = dict.fromkeys(self._models.values())
        self._colors = {
            name: MODEL_COLORS.get(name, EXTRA_COLORS[index % len(EXTRA_COLORS)])
            for index, name in enumerate(sorted(names, key=MODEL_COLORS.__contains__))
        }
        self._code_scales = sorted({row.code_scale for view in views for row in view.rows})

    def get_model_style(self, name: str) -> Style:
        """Return the style of a model's first series."""
        labels = [label for label, model in self._models.items() if model == name]
        return self.get_series_style(labels[0]) if labels else Style(MODEL_COLORS.get(name, GRAY))

    def get_series_style(self, label: str) -> Style:
        """Return the series' own symbol in its model's color."""
        return Style(self._colors[self._models[label]], SYMBOLS[self._labels.index(label) % len(SYMBOLS)])

    def get_dashed_style(self, label: str) -> Style:
        """Return the series' own symbol and dash pattern in gray, for a chart whose colors encode λ."""
        dashes = get_args(Dash)
        dash = dashes[self._labels.index(label) % len(dashes)]
        return replace(self.get_series_style(label), color=GRAY, dash=dash)

    def get_code_scale_color(self, code_scale: float) -> str:
        """Return the color of a code scale, from violet for the lowest to red for the highest."""
        fraction = self._code_scales.index(code_scale) / max(len(self._code_scales) - 1, 1)
        return to_hex(CODE_SCALE_COLORMAP(fraction))
