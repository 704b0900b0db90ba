"""sweep.csv, frontiers, and a report's text and figures. `test_page.py` tests its page in a browser."""

import random
import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.transforms import Bbox
from PIL import Image
from sweep_fixtures import UNSAFE_NAMES, replace_metric, write_improve_outputs

import wtaflow
from wtaflow import WtaflowError
from wtaflow.sweeps.frontier import compute_pareto_frontier, find_best_points, group_rows
from wtaflow.sweeps.report.contents import ReportContents
from wtaflow.sweeps.report.layout import Curve, Point, build_chart, fit_x_axis, fit_y_axis
from wtaflow.sweeps.report.matplotlib_backend import draw_figure, save_figure
from wtaflow.sweeps.report.styles import Style
from wtaflow.sweeps.reporting import REPORT_FILES, get_report_outputs
from wtaflow.sweeps.rows import Row, read_rows, write_rows

BASELINE = Row("pretrained", 0.0, 0.0, 4, 1000, 20.5, 0.75, 0.5)
ROWS = [
    BASELINE,
    replace(BASELINE, model="ours", code_scale=-0.5, fd=12.25, recall=0.625),
    replace(BASELINE, model="ours", guidance=1.5, fd=8.5, recall=0.25),
]
VALID_CSV = """model,code_scale,guidance,steps,count,fd,precision,recall
pretrained,0,0,4,1000,20.5,0.75,0.5
ours,-0.5,0,4,1000,12.25,0.75,0.625
ours,0,1.5,4,1000,8.5,0.75,0.25
"""


@pytest.fixture
def read_csv_text(tmp_path):
    def read_text(text):
        (tmp_path / "sweep.csv").write_text(text, encoding="utf-8", newline="")
        return read_rows(tmp_path / "sweep.csv")

    return read_text


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_pareto_frontier_equals_nondominated_points(points):
    frontier = compute_pareto_frontier(replace(BASELINE, fd=fd, recall=recall) for fd, recall in points)
    nondominated = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)}
    assert [(row.fd, row.recall) for row in frontier] == sorted(nondominated)


def test_group_rows_separates_measurement_setups():
    others = [
        replace(BASELINE, **change)
        for change in ({"steps": 8}, {"count": 50}, {"space": "x"}, {"reference": "y"})
    ]
    others += [replace(BASELINE, metric="misses", metric_id=name) for name in ("m1", "m2")]
    assert len(group_rows(ROWS + others)) == 7


def test_best_rows_match_table_1_criteria():
    (group,) = group_rows(ROWS).values()
    ours = {
        answer.question: answer.row.fd for answer in find_best_points(group) if answer.row.model == "ours"
    }
    assert ours == {"overall": 8.5, "recall ≥ 0.500": 12.25, "unguided": 12.25}
    at_floor = [
        (answer.row.recall, answer.is_below_min_recall)
        for answer in find_best_points(group, 0.6)
        if "0.600" in answer.question
    ]
    assert at_floor == [(0.5, True), (0.625, False)]


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t"),
        "My sweep,,\n\n" + VALID_CSV + ",,,,,,,\n\n",
        VALID_CSV.replace("model,code_scale", "Model, Code Scale").replace("fd", "FD"),
        VALID_CSV.replace("0.75", "75%").replace("1000", '"1,000"'),
    ],
)
def test_read_rows_accepts_spreadsheet_formats(read_csv_text, text):
    assert read_csv_text(text) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("12.25", "#N/A"), "line 3: fd is '#N/A'"),
        (VALID_CSV.replace("12.25", '"12,250"'), "decimals or thousands"),
        (VALID_CSV.replace("12.25", "12,25"), "line 3 has 9 cells"),
        (VALID_CSV.replace("0.625", "62.5"), "0 to 1"),
        (VALID_CSV.replace("recall", "coverage"), "no column recall"),
        (VALID_CSV.splitlines()[0], "no rows"),
        ("", "no header"),
    ],
)
def test_read_rows_rejects_malformed_csv(read_csv_text, text, message):
    with pytest.raises(WtaflowError, match=message):
        read_csv_text(text)


def test_csv_round_trips_unsafe_names_and_extra_columns(tmp_path):
    rows = [replace(ROWS[1], model=name, more={"note": name, "density": 0.5}) for name in UNSAFE_NAMES]
    write_rows(tmp_path / "sweep.csv", rows)
    assert [(row, row.more) for row in read_rows(tmp_path / "sweep.csv")] == [(row, row.more) for row in rows]
    assert not re.search("[\n,]=", (tmp_path / "sweep.csv").read_text())
    assert {row.get_preview_path(tmp_path).parent for row in rows} == {tmp_path / "samples"}


def test_report_merges_sweeps_into_self_contained_page(tmp_path):
    write_rows(tmp_path / "first/sweep.csv", ROWS)
    write_rows(tmp_path / "second/sweep.csv", [BASELINE, replace(ROWS[1], fd=7.77)])
    sweeps = [tmp_path / "first", tmp_path / "second"]
    page = wtaflow.report(sweeps, tmp_path / "both").read_text(encoding="utf-8")
    assert "12.25" in page and "7.77" in page
    assert "ours · second" in page and str(sweeps[1]) not in page and "pretrained ·" not in page
    markup = re.sub(r"(?s)<script>.*?</script>", "", page)
    assert set(re.findall(r'(?:src|href)="(#|\w*)', markup)) == {"data", "#"}
    assert Image.open(tmp_path / "both/frontier.png").width > 500
    assert (tmp_path / "both/trajectories.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(WtaflowError, match="already exists"):
        wtaflow.report(sweeps, tmp_path / "both")


def add_fd_error(row, error=0.5, **changes):
    return replace(row, more={"fd_error": error}, **changes)


def get_summaries(rows):
    return [comparison.summary for comparison in ReportContents(rows).comparisons]


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (
            [add_fd_error(row) for row in ROWS],
            "At 4 calls, the ours model is best: FD 8.5 ± 0.5, against pretrained 20.5.",
        ),
        (
            [add_fd_error(ROWS[1], fd=19.5), add_fd_error(BASELINE)],
            "At 4 calls, nothing helped, so keep the pretrained model: FD 20.5 ± 0.5, "
            "against ours 19.5 (a tie).",
        ),
        (
            ROWS,
            "At 4 calls, the ours model scores lowest: FD 8.5, against pretrained 20.5, "
            "but without standard errors the gap may be noise.",
        ),
        (
            [add_fd_error(BASELINE, steps=1)],
            "At 1 call, only the pretrained model was measured: FD 20.5 ± 0.5 at its best point.",
        ),
    ],
)
def test_summary_states_verdict_for_plain_sweep(rows, sentence):
    assert get_summaries(rows) == [sentence]


def test_comparison_groups_solvers_by_network_calls():
    rows = [add_fd_error(BASELINE, solver="euler", steps=7), add_fd_error(ROWS[1], solver="heun", steps=4)]
    assert get_summaries(rows) == [
        "At 7 calls, the ours model is best: FD 12.2 ± 0.5, against pretrained 20.5."
    ]


@pytest.mark.parametrize("change", [{"count": 9000}, {"space": "other"}, {"reference": "other"}, {"seed": 1}])
def test_comparison_excludes_rows_of_other_setups(change):
    rows = [add_fd_error(row) for row in ROWS]
    assert get_summaries([add_fd_error(ROWS[1], fd=1.0, **change), *rows]) == get_summaries(rows)


def test_comparison_prefers_confirmed_rows():
    searched = [add_fd_error(row, stage="search") for row in ROWS]
    confirmed = [add_fd_error(row, stage="confirmed", seed=1, fd=20.0) for row in ROWS[:2]]
    assert "nothing helped" in get_summaries(searched + confirmed)[0]


def test_calls_chart_omits_other_sample_counts():
    rows = [replace(BASELINE, steps=steps, count=count) for steps, count in ((2, 50), (4, 1000), (8, 1000))]
    contents = ReportContents(rows)
    assert len(contents.comparisons) == 3 and list(contents.calls_chart.x_axis.ticks.values()) == ["4", "8"]


@pytest.mark.parametrize(("lowest", "is_log"), [(0.1, True), (0.0, False), (-0.02, False)])
def test_score_axis_is_logarithmic_only_for_positive_scores(lowest, is_log):
    rows = [
        replace_metric(row, "energy distance", value) for row, value in zip(ROWS, (3, lowest, 2), strict=True)
    ]
    contents = ReportContents(rows)
    assert contents.comparisons[0].rows["ours"] == rows[1] and compute_pareto_frontier(rows) == [rows[1]]
    for (chart,) in (contents.get_figure_panels()[name] for name in ("calls", "frontier", "trajectories")):
        assert (
            chart.y_axis.is_log == is_log
            and chart.y_axis.limits[0] < lowest
            and "energy distance" in chart.y_axis.title
        )


def test_report_omits_rows_with_non_finite_score(tmp_path, caplog):
    rows = [
        replace_metric(row, "misses", float(value))
        for row, value in zip(ROWS, ("inf", 2, "nan"), strict=True)
    ]
    write_rows(tmp_path / "sweep.csv", rows)
    assert "only the ours model was measured" in wtaflow.report(tmp_path).read_text(encoding="utf-8")
    assert "omits 2 of the rows" in caplog.text
    write_rows(tmp_path / "sweep.csv", rows[:1])
    with pytest.raises(WtaflowError, match="No row has a finite score"):
        wtaflow.report(tmp_path)


@pytest.mark.parametrize(("with_grid", "stages"), [(True, ["λ × γ grid"]), (False, ["Search"] * 6)])
def test_improve_figures_show_grids_or_else_searches(tmp_path, with_grid, stages):
    panels = ReportContents(*write_improve_outputs(tmp_path, with_grid)).get_figure_panels()["frontier"]
    assert [panel.title.partition(":")[0] for panel in panels] == stages


def test_report_keeps_verdict_when_its_rows_are_deleted(tmp_path):
    rows, findings = write_improve_outputs(tmp_path)
    write_rows(tmp_path / "sweep.csv", [row for row in rows if row.stage == "grid"])
    assert findings.shipped.sentence("fd").partition(": ")[2] in wtaflow.report(tmp_path).read_text("utf-8")
    assert set(get_report_outputs(tmp_path).list_files()) == set(REPORT_FILES)


def test_labels_do_not_overlap_labels_or_points():
    rows = [replace(BASELINE, guidance=index / 4, fd=20 + index**2, recall=index / 50) for index in range(40)]
    (axes,) = draw_figure(ReportContents(rows).get_figure_panels()["frontier"]).axes
    boxes = [text.get_window_extent() for text in axes.texts]
    points = axes.transData.transform([(row.recall, row.fd) for row in rows])
    assert 5 < len(boxes) < len(rows) and not any(box.count_contains(points) for box in boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


@pytest.mark.parametrize("allow_log", [False, True])
def test_larger_panel_shows_more_labels_without_covering_error_bars(allow_log):
    rng = random.Random(0)
    points = [
        Point(rng.random(), 10 ** rng.random(), None, x_error=0.01, y_error=0.1, label=f"point {index}")
        for index in range(40)
    ]
    curves = [Curve(Style("black"), [[point] for point in points])]
    chart = build_chart(
        "", fit_x_axis("x", curves), fit_y_axis("y", curves, allow_log), curves, {"a": Style("black")}
    )
    label_counts = []
    for panel_count in (2, 1):
        axes = draw_figure([chart] * panel_count).axes[0]
        boxes = [text.get_window_extent() for text in axes.texts]
        bars = [Bbox(axes.transData.transform(bar)) for point in points for bar in point.error_bars]
        assert not any(box.count_overlaps(bars) for box in boxes)
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
        label_counts.append(len(boxes))
    assert 5 < label_counts[0] < label_counts[1]


def test_save_figure_does_not_parse_names_as_math(tmp_path):
    rows = [replace_metric(replace(BASELINE, model=name), r"$\frac{$", 1.0) for name in UNSAFE_NAMES]
    save_figure(ReportContents(rows).get_figure_panels()["calls"], get_report_outputs(tmp_path), "calls")
    assert Image.open(tmp_path / "calls.png").width > 500


def test_view_titles_include_distinguishing_details():
    rows = [replace(BASELINE, solver="euler", space=space, numerics="fp32") for space in ("a", "b")]
    assert [view.title for view in ReportContents(rows).views] == [
        f"λ × γ grid: 4 Euler steps, 1,000 samples, seed 0, features {space}" for space in ("a", "b")
    ]


def test_report_renders_version_1_table(tmp_path):
    page = wtaflow.report(Path(__file__).parents[1] / "data/version-1/sweep.csv", tmp_path).read_text("utf-8")
    assert "FD 84.5 ± 12, against post-trained 75.8 (a tie)." in page and "<button data-copy>" not in page
