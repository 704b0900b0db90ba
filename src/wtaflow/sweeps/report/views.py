"""Groups a report's rows by measurement setup, with a unique title for each setup."""

from collections.abc import Iterable
from dataclasses import dataclass

from wtaflow.sweeps.frontier import MeasurementSetup, Series, group_rows, list_guide_kinds
from wtaflow.sweeps.rows import CONFIRMED, Row

GRID = "grid"
SEARCH = "search"
STAGE_TITLES = {GRID: "λ × γ grid", CONFIRMED: "Confirmed on fresh noise", SEARCH: "Search"}
"""The title of each stage, in display order."""


@dataclass(frozen=True)
class SetupView:
    """The rows of one measurement setup.

    Attributes:
        stage: A key of `STAGE_TITLES`.
        title: The stage and the setup, with the details that distinguish it from similar setups.
    """

    setup: MeasurementSetup
    series: list[Series]
    stage: str
    title: str

    @property
    def rows(self) -> list[Row]:
        """The rows of every series."""
        return [row for series in self.series for row in series.rows]

    @property
    def chart_title(self) -> str:
        """The title, with the kinds of guide that the rows used."""
        return ", ".join([self.title, *list_guide_kinds(self.rows)])


def build_views(rows: Iterable[Row]) -> list[SetupView]:
    """Return a view of each measurement setup among the rows, with full grids first."""
    groups = group_rows(rows)
    views = []
    for setup, group in groups.items():
        stages = {row.stage if row.stage in STAGE_TITLES else GRID for series in group for row in series.rows}
        stage = next(stage for stage in STAGE_TITLES if stage in stages)
        views.append(SetupView(setup, group, stage, f"{STAGE_TITLES[stage]}: {_format_title(setup, groups)}"))
    return sorted(views, key=lambda view: list(STAGE_TITLES).index(view.stage))


def _format_title(setup: MeasurementSetup, setups: Iterable[MeasurementSetup]) -> str:
    similar = [other.list_details() for other in setups if other.format_title() == setup.format_title()]
    differences = [detail for detail in setup.list_details() if not all(detail in other for other in similar)]
    return ", ".join([setup.format_title(), *differences])
