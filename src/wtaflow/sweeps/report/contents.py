"""The comparisons and charts of a report, computed once for both its page and its figures."""

from collections.abc import Sequence

from wtaflow.errors import require
from wtaflow.sweeps.report.charts import CALLS_CHART_NAME, CHART_KINDS, build_calls_chart
from wtaflow.sweeps.report.comparisons import compare_rows, match_verdicts_to_rows, select_comparable
from wtaflow.sweeps.report.marks import Chart
from wtaflow.sweeps.report.styles import Palette
from wtaflow.sweeps.report.views import GRID, SEARCH, build_views
from wtaflow.sweeps.rows import Row
from wtaflow.sweeps.verdict import Findings

MAX_SETUPS = 40


class ReportContents:
    """The contents of a report on `rows`, and on the `findings` of verdict.json if there is one.

    Attributes:
        views: One for each measurement setup.
        comparisons: One for each number of network calls, in ascending order.
        plotted_comparisons: The comparisons that share the axis of `calls_chart`.
        setup_charts: The charts of each kind, by the index of their view.

    Raises:
        WtaflowError: If the rows have more than `MAX_SETUPS` measurement setups.
    """

    def __init__(self, rows: Sequence[Row], findings: Findings | None = None) -> None:
        self.findings = findings
        self.views = build_views(rows)
        require(
            len(self.views) <= MAX_SETUPS,
            f"A report shows at most {MAX_SETUPS} measurement setups; got {len(self.views)}.",
        )
        self.comparisons = match_verdicts_to_rows(findings, rows) if findings else compare_rows(rows)
        self.plotted_comparisons = select_comparable(self.comparisons)
        self.palette = Palette(self.views)
        self.calls_chart = build_calls_chart(self.plotted_comparisons, self.palette)
        self.setup_charts = {
            name: {
                index: chart
                for index, view in enumerate(self.views)
                if (chart := kind.build(view, self.palette))
            }
            for name, kind in CHART_KINDS.items()
        }

    def get_figure_panels(self) -> dict[str, list[Chart]]:
        """Return the panels of each figure, by file stem.

        `improve` measures a dozen setups, too many for one figure. So its figures show only its full grids
        or, if it has none, its searches. The confirmed points are in the calls figure.
        """
        stages = {view.stage for view in self.views}
        if self.findings:
            stages = (stages & {GRID}) or (stages & {SEARCH}) or stages
        figures = {CALLS_CHART_NAME: [self.calls_chart]}
        for name, charts in self.setup_charts.items():
            if panels := [chart for index, chart in charts.items() if self.views[index].stage in stages]:
                figures[name] = panels
        return figures
