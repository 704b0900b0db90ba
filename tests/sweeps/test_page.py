"""The report's page in Chromium, on a desktop and on a phone."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from sweep_fixtures import UNSAFE_NAMES, build_row, replace_metric, write_improve_outputs, write_previews

import wtaflow
from wtaflow.sweeps.frontier import select_best_row
from wtaflow.sweeps.report.formatting import format_number
from wtaflow.sweeps.report.templates import encode_thumbnail
from wtaflow.sweeps.rows import read_rows, write_rows

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

SCREENS = {
    "desktop": {"viewport": {"width": 1366, "height": 768}},
    "phone": {"viewport": {"width": 390, "height": 760}, "is_mobile": True, "has_touch": True},
}
CHROMIUM_FLAGS = "--disable-gpu --disable-software-rasterizer --disable-quic --disable-background-networking"
GET_BOXES_SCRIPT = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split())


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    """Skip the PNG and PDF figures, which are slow and which `test_report.py` covers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wtaflow.sweeps.reporting.save_figure", lambda *_: None)
        yield


@contextmanager
def open_page(browser, path, screen):
    """Yield the page, then assert that it made no request and logged no error."""
    events = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **SCREENS[screen]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: events.append(error))
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#calls-plot .point")
        yield page
    assert events == [path.as_uri()]


@pytest.fixture(scope="module")
def improve_report(browser, tmp_path_factory):
    """A directory like the demo's, with two grid points about two pixels apart."""
    directory = tmp_path_factory.mktemp("improved")
    rows, findings = write_improve_outputs(directory)
    rows.append(replace(rows[-6], model="neighbour", fd=rows[-6].fd * 1.015, preview_id="p1"))
    write_rows(directory / "sweep.csv", rows)
    write_previews(directory, rows)
    return wtaflow.report(directory), rows, findings


@pytest.fixture(scope="module", params=SCREENS)
def shared_page(request, browser, improve_report):
    with open_page(browser, improve_report[0], request.param) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """Loading takes longer than most tests, so they share a page, and each starts at its first chart."""
    shared_page.keyboard.press("Escape")
    shared_page.select_option("#setup", "0")
    return shared_page


@pytest.fixture
def rows(improve_report):
    return improve_report[1]


def is_phone(page):
    return page.viewport_size["width"] == 390


def get_marker_centers(page, plot, trace):
    """Return the screen coordinates of the markers in one of the traces that have markers."""
    markers = page.locator(f"{plot} .scatterlayer .trace:has(.point)").nth(trace).locator(".point")
    return markers.evaluate_all(
        "markers => markers.map(marker => marker.getScreenCTM()).map(({ e, f }) => [e, f])"
    )


def click_marker(page, plot, trace, index):
    page.locator(plot).evaluate("plot => plot.scrollIntoView()")
    (page.touchscreen.tap if is_phone(page) else page.mouse.click)(
        *get_marker_centers(page, plot, trace)[index]
    )


def expect_selected(page, rows, row):
    """Assert that the row's preview is fully visible and not covered."""
    image = page.locator("#selected img")
    expect(image).to_have_js_property("naturalWidth", 100 + rows.index(row))
    expect(image).to_be_in_viewport(ratio=1)
    image.hover(trial=True)


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_page_opens_with_verdicts_and_shipped_model(page, improve_report):
    _, _, findings = improve_report
    expect(page.locator(".verdicts li")).to_have_text(
        [verdict.sentence("fd") for verdict in findings.verdicts]
    )
    expect(page.locator(".ship")).to_contain_text("Ship model")
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator(".ship")).to_be_in_viewport()
    expect(page.locator("#training")).to_contain_text("29.5")
    text = page.locator("main").inner_text()
    for term, definition in {"FD": "Fréchet distance (", "λ": "code scale ", "γ": "Guidance "}.items():
        assert text[: text.index(term)].endswith(definition)


def test_cards_show_model_samples_side_by_side(page, improve_report):
    _, rows, findings = improve_report
    indices = {row.preview_id: index for index, row in enumerate(rows)}
    for verdict in findings.verdicts:
        page.get_by_role("radio", name=f"{verdict.calls} calls").check()
        images = page.locator(".card img:visible")
        widths = [100 + indices[result.preview_id] for result in verdict.results.values()]
        assert images.evaluate_all("images => images.map(image => image.naturalWidth)") == widths
        assert len({box["y"] for box in images.evaluate_all(GET_BOXES_SCRIPT)}) == (
            2 if is_phone(page) else 1
        )
        expect(page.locator(".card:visible", has_text="best")).to_contain_text(verdict.best)


def test_chart_text_is_legible_and_does_not_overlap(page):
    for plot in ("#calls-plot", "#setup-plot"):
        boxes = page.locator(f"{plot} text:visible").evaluate_all(GET_BOXES_SCRIPT)
        assert len(boxes) > 6 and min(box["height"] for box in boxes) >= 12
        for a, b in combinations(boxes, 2):
            assert not (a["left"] < b["right"] and b["left"] < a["right"]) or not (
                a["top"] < b["bottom"] and b["top"] < a["bottom"]
            )
    assert page.locator("#setup-plot .textpoint text:visible").count() > 0


def test_tables_fit_viewport(page):
    page.locator("[data-setup]:visible summary").click()
    boxes = page.locator("td:visible").evaluate_all(GET_BOXES_SCRIPT)
    assert len(boxes) > 4 * 37 and all(0 <= box["left"] < box["right"] for box in boxes)
    assert max(box["right"] for box in boxes) <= page.viewport_size["width"]
    assert_fits_viewport(page)
    page.locator("[data-setup]:visible summary").click()


def test_click_selects_nearest_point_and_shows_samples(page, rows, improve_report):
    # The first traces hold each series' points, in the order of the rows.
    for trace, index, row in ((2, 10, rows[-7]), (3, 0, rows[-1]), (2, 10, rows[-7]), (0, 1, rows[85])):
        click_marker(page, "#setup-plot", trace, index)
        expect_selected(page, rows, row)
        assert get_marker_centers(page, "#setup-plot", -1) == [
            pytest.approx(get_marker_centers(page, "#setup-plot", trace)[index])
        ]
    expect(page.locator("#setup-plot")).to_be_in_viewport(ratio=0.99)
    click_marker(page, "#calls-plot", 1, 0)
    chosen = improve_report[2].verdicts[0].results["continued"].preview_id
    expect_selected(page, rows, next(row for row in rows if row.preview_id == chosen))


def test_drag_zooms_only_with_mouse(page, rows):
    assert page.evaluate("setupPlot.layout.dragmode") == (False if is_phone(page) else "zoom")
    if not is_phone(page):
        click_marker(page, "#setup-plot", 0, 1)
        hidden_labels = page.locator("#setup-plot .textpoint[style*=hidden]")
        hidden_count = hidden_labels.count()
        x, y = get_marker_centers(page, "#setup-plot", 3)[0]
        page.mouse.move(x - 20, y - 20)
        page.mouse.down()
        page.mouse.move(x + 40, y + 40)
        page.mouse.up()
        page.wait_for_function(
            "() => setupPlot.layout.xaxis.range[1] - setupPlot.layout.xaxis.range[0] < 0.1"
        )
        expect(page.locator("#setup-plot .ytick").nth(1)).to_be_attached()
        assert hidden_labels.count() < hidden_count
        expect_selected(page, rows, rows[85])
        # To Plotly, a press so soon after the drag's would be a double click, which resets the zoom.
        page.wait_for_timeout(page.evaluate("setupPlot._context.doubleClickDelay"))
        click_marker(page, "#setup-plot", 3, 0)
        expect_selected(page, rows, rows[-1])


def test_selectors_switch_setup_and_chart(page):
    expect(page.locator("#explorer h3:visible")).to_contain_text("λ × γ grid: 4 Euler steps")
    page.select_option("#setup", label="Search: 8 multistep steps, 300 samples, seed 0")
    charts = {
        "Diversity": "Within-class",
        "Precision and": "Precision",
        "Guidance at": "FD",
        "Frontier": "FD",
    }
    for chart, axis in charts.items():
        page.get_by_role("radio", name=chart).check()
        expect(page.locator("#setup-plot .ytitle")).to_contain_text(axis)
        expect(page.locator("#explorer h3:visible")).to_contain_text("Search: 8 multistep steps")


def test_recall_floor_slider_updates_best_rows(page, rows):
    grid = [row for row in rows if row.stage == "grid"]
    models = [[row for row in grid if row.model == name] for name in dict.fromkeys(row.model for row in grid)]
    slider = page.locator(".floor input:visible")
    best = page.locator(".at-floor tr:visible")
    assert float(slider.input_value()) == pytest.approx(grid[0].recall)
    for floor in (0.8, 0.6, grid[0].recall):
        slider.fill(f"{floor:.15g}")
        expected = [select_best_row(model_rows, floor) for model_rows in models]
        expect(best.locator("td:nth-child(2)")).to_contain_text(
            [format_number(row.score) for row in expected]
        )
        assert page.locator(".below-floor:visible").count() == sum(row.recall < floor for row in expected)
        assert page.evaluate("setupPlot.layout.shapes[0].x0") == pytest.approx(floor)


def test_comparison_adds_and_removes_points(page):
    for index in (0, 1):
        click_marker(page, "#setup-plot", 1, index)
        expect(page.locator("#panel [data-compare]")).to_have_text("Add to comparison")
        page.locator("#panel [data-compare]").click()
    page.get_by_role("link", name="Compare (2)").click()
    first, second = page.locator("#compared img").all()
    for image in (first, second):
        expect(image).to_be_in_viewport(ratio=1)
    assert first.get_attribute("src") != second.get_attribute("src")
    for _ in range(2):
        page.locator("#compared").get_by_role("button", name="Remove").first.click()
    expect(page.locator("#compared img")).to_have_count(0)


def test_keyboard_reaches_all_controls(page, rows):
    page.locator("nav a").first.focus()
    stops = []
    while not page.evaluate("document.activeElement.closest('#panel, body:not(:has(:focus))')"):
        stops.append(page.evaluate("document.activeElement.id"))
        page.keyboard.press("Tab")
        assert len(stops) <= 14
    assert {"calls-plot", "setup", "setup-plot"} <= set(stops)

    page.locator("#calls-plot").focus()
    reached = set()
    for _ in range(12):
        page.keyboard.press("ArrowRight")
        reached.add(rows[int(page.locator("#selected .point").get_attribute("data-index"))])
    assert reached == {row for row in rows if row.stage == "confirmed"}
    page.keyboard.press("Enter")
    expect(page.locator("#panel [data-copy]")).to_be_focused()

    buttons = page.locator(".best-points button:visible")
    buttons.first.focus()
    page.keyboard.press("ArrowDown")
    expect(buttons.nth(1)).to_be_focused()
    expect_selected(page, rows, rows[int(buttons.nth(1).get_attribute("data-point"))])


def test_theme_follows_system_and_toggle(page):
    def get_red_channel(selector, style):
        color = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{style}")
        return int(color.removeprefix("rgb(").split(",")[0])

    def is_dark():
        background = get_red_channel("body", "backgroundColor")
        tick = get_red_channel(".xtick text", "fill")
        assert abs(background - tick) > 120
        return background < 50

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.locator("#theme").click()
    assert not is_dark()


def test_page_escapes_unsafe_names(browser, tmp_path):
    metric = "<b>$x$</b></script><!--"
    row = build_row("post-trained", 0.5, 1.0, 4, "euler", "grid")
    rows = [
        replace_metric(
            replace(row, model=name, command=name, recall=index / 10, more={name: name}), metric, index
        )
        for index, name in enumerate(UNSAFE_NAMES)
    ]
    write_rows(tmp_path / "sweep.csv", rows)
    with open_page(browser, wtaflow.report(tmp_path), "desktop") as page:
        expect(page.locator(".ytitle")).to_have_text([f"{metric} (lower is better)"] * 2)
        for index, name in enumerate(UNSAFE_NAMES):
            click_marker(page, "#setup-plot", index, 0)
            expect(page.locator("#selected :is(h3, .command)")).to_have_text([name, name])
            page.mouse.move(*get_marker_centers(page, "#setup-plot", index)[0])
            expect(page.locator("#setup-plot .hovertext")).to_contain_text(name[:20])
        assert page.title() == "wtaflow report" and page.locator("img, .plot a").count() == 0
        page.set_viewport_size(SCREENS["phone"]["viewport"])
        page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_copied_command_reproduces_selected_samples(
    browser, run_cli, small_model, image_directory, tmp_path, monkeypatch
):
    small_model.save(tmp_path / "my model")
    grid = "--count 20 --steps 2 --code-scales 0 --guidances 0 1.5 --seed 3 --space fashion"
    run_cli(f"sweep 'my model' --reference {image_directory.name} --out 'my sweep' {grid}")
    row = read_rows(tmp_path / "my sweep/sweep.csv")[1]
    with open_page(browser, tmp_path / "my sweep/report.html", "phone") as page:
        click_marker(page, "#setup-plot", 0, 1)
        page.get_by_role("button", name="Copy command").click()
        expect(page.locator("#panel [data-copy]")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        selected = page.locator("#selected img").get_attribute("src")
    assert command.startswith("wtaflow sample ")
    monkeypatch.chdir(tmp_path / "my sweep")
    run_cli(command.removeprefix("wtaflow "))
    (sample_path,) = (tmp_path / "my sweep").glob("*.png")
    assert np.array_equal(Image.open(sample_path), Image.open(row.get_preview_path(tmp_path / "my sweep")))
    assert encode_thumbnail(Image.open(sample_path)) == selected
