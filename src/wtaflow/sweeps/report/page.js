// The report's interaction. Python has computed and rendered all content, and this script selects what is visible.
"use strict";

const query = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const { figures, thumbnails } = JSON.parse(query("#data").textContent);
const callsPlot = query("#calls-plot");
const setupPlot = query("#setup-plot");
const panel = query("#panel");
const ARROW_KEY_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

/** The figure that each plot shows. */
const plotFigures = new Map();
/** The selected point's index, and the plot, table or card list in which it was selected. */
let selection = { index: null, source: callsPlot };

// Charts

async function drawFigure(plot, name) {
  plotFigures.set(plot, figures[name]);
  const { data, layout } = structuredClone(figures[name]);
  const ring = { mode: "markers", marker: { symbol: "circle-open", size: 19, line: { width: 2 } }, hoverinfo: "skip" };
  // On a touch screen, a drag must scroll the page.
  layout.dragmode = matchMedia("(hover: none)").matches ? false : "zoom";
  layout.shapes = buildFloorLines(plot);
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset" };
  await Plotly.newPlot(plot, [...data, { ...ring, ...getRingPosition(plot) }], layout, config);
  plot.on("plotly_afterplot", () => updateLabelVisibility(plot));
  plot.on("plotly_relayout", () => updateTickMode(plot));
  updateLabelVisibility(plot);
}

/** A log axis has fixed ticks, and a zoomed range may contain none of them. */
function updateTickMode(plot) {
  const { tickvals, tickmode = "array" } = plot.layout.yaxis;
  const newMode = getZoom(plot, "yaxis") > 1.1 ? "auto" : "array";
  if (tickvals && newMode !== tickmode) Plotly.relayout(plot, { "yaxis.tickmode": newMode });
}

function getRingPosition(plot) {
  const points = plotFigures.get(plot).points.filter((point) => point.index === selection.index);
  return { x: points.map((point) => point.x), y: points.map((point) => point.y) };
}

function buildFloorLines(plot) {
  const x = getFloorInput().valueAsNumber;
  const line = { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { dash: "dash", width: 1 } };
  return plotFigures.get(plot).hasRecallAxis && x > 0 ? [line] : [];
}

/** Shows the labels that fit at the plot's current size and zoom. */
function updateLabelVisibility(plot) {
  const { width, height } = getPlotArea(plot);
  queryAll(".textpoint", plot).forEach((label, index) => {
    const [minWidth, minHeight] = plotFigures.get(plot).minLabelPlotSizes[index];
    const fits = width * getZoom(plot, "xaxis") >= minWidth && height * getZoom(plot, "yaxis") >= minHeight;
    label.style.visibility = fits ? "" : "hidden";
  });
}

function getZoom(plot, axis) {
  const getSpan = ({ range: [low, high] }) => high - low;
  return getSpan(plotFigures.get(plot).layout[axis]) / getSpan(plot.layout[axis]);
}

function getPlotArea(plot) {
  return query(".nsewdrag", plot).getBoundingClientRect();
}

function getScreenPositions(plot) {
  const area = getPlotArea(plot);
  const normalize = (value, { type, range: [low, high] }) => ((type === "log" ? Math.log10(value) : value) - low) / (high - low);
  return plotFigures.get(plot).points.map(({ index, x, y }) => ({
    index,
    x: area.left + area.width * normalize(x, plot.layout.xaxis),
    y: area.bottom - area.height * normalize(y, plot.layout.yaxis),
  }));
}

/** Plotly's click event reports the last hovered point, which lags behind a fast pointer. */
function selectNearestPoint(plot, { clientX, clientY }) {
  const getDistance = ({ x, y }) => Math.hypot(x - clientX, y - clientY);
  const [nearest] = getScreenPositions(plot).sort((a, b) => getDistance(a) - getDistance(b));
  if (nearest && getDistance(nearest) <= plot.layout.hoverdistance) selectPoint(nearest.index, plot);
}

// Selectors

function showMatchingElements(key, value) {
  for (const element of queryAll(`[data-${key}]`)) element.hidden = element.dataset[key] !== value;
  updateTabStops();
}

function showCalls() {
  showMatchingElements("calls", query("[name=calls]:checked").value);
}

function showSetup() {
  const setup = query("#setup").value;
  const kinds = queryAll("[name=kind]");
  for (const kind of kinds) kind.disabled = !(`${kind.value}-${setup}` in figures);
  const kind = kinds.find((input) => input.checked && !input.disabled) ?? kinds[0];
  kind.checked = true;
  showMatchingElements("setup", setup);
  showMatchingElements("kind", kind.value);
  showMatchingElements("chart", `${kind.value}-${setup}`);
  applyFloor();
  return drawFigure(setupPlot, `${kind.value}-${setup}`);
}

function getFloorInput() {
  return query("[data-setup]:not([hidden]) .floor input");
}

/** A frontier is sorted by ascending recall and score, so the first row that reaches the floor is the best. */
function applyFloor() {
  const floor = getFloorInput().valueAsNumber;
  const setup = getFloorInput().closest("[data-setup]");
  query("output", setup).value = floor.toFixed(3);
  for (const { rows } of queryAll(".at-floor", setup)) {
    // A range input keeps only 15 digits of its initial value.
    const best = [...rows].find((row) => Number(row.dataset.recall) >= floor - 1e-12);
    for (const row of rows) {
      row.hidden = row !== (best ?? rows[rows.length - 1]);
      row.classList.toggle("below-floor", !best);
    }
  }
  updateTabStops();
}

// The selected point and the comparison

function loadThumbnails(root) {
  for (const image of queryAll("[data-thumbnail]", root)) image.src = thumbnails[image.dataset.thumbnail];
  return root;
}

function createCard(index) {
  return loadThumbnails(document.importNode(query(`#point-${index}`).content.firstElementChild, true));
}

function showSelection() {
  query("#selected").replaceChildren(createCard(selection.index));
  for (const button of queryAll("[data-point]")) button.ariaCurrent = Number(button.dataset.point) === selection.index;
  updateComparison();
  updateTabStops();
}

function selectPoint(index, source) {
  selection = { index, source };
  showSelection();
  for (const plot of plotFigures.keys()) {
    const { x, y } = getRingPosition(plot);
    Plotly.restyle(plot, { x: [x], y: [y] }, plot.data.length - 1);
  }
  panel.classList.add("open");
  panel.scrollTop = 0;
  // As a bottom sheet, the panel must not hide the selected element.
  if (getComputedStyle(panel).position === "fixed") (findButton(index, source) ?? source).scrollIntoView({ block: "nearest" });
}

function getVisibleButtons(group) {
  return queryAll("[data-point]", group).filter((button) => !button.closest("[hidden]"));
}

function findButton(index, group) {
  const buttons = getVisibleButtons(group).filter((button) => Number(button.dataset.point) === index);
  return buttons.find((button) => button === document.activeElement) ?? buttons[0];
}

/** Returns the item at `index + step`, wrapping around. If `index` is -1, returns the first or last item. */
function getCyclicItem(items, index, step) {
  return items.at(index < 0 ? Math.min(step, 0) : (index + step) % items.length);
}

function moveSelection(source, step) {
  const indices = plotFigures.get(source)?.points.map((point) => point.index) ?? getVisibleButtons(source).map((button) => Number(button.dataset.point));
  const uniqueIndices = [...new Set(indices)];
  if (uniqueIndices.length) selectPoint(getCyclicItem(uniqueIndices, uniqueIndices.indexOf(selection.index), step), source);
}

function findComparedCard(index) {
  return query(`#compared [data-index="${index}"]`);
}

function toggleComparison(button) {
  const { index } = button.closest(".point").dataset;
  if (findComparedCard(index)) findComparedCard(index).remove();
  else query("#compared").append(createCard(index));
  updateComparison();
}

function updateComparison() {
  const count = query("#compared").children.length;
  query("#compared-count").textContent = count ? ` (${count})` : "";
  for (const button of queryAll("[data-compare]")) {
    button.textContent = findComparedCard(button.closest(".point").dataset.index) ? "Remove" : "Add to comparison";
  }
}

async function copyCommand(button) {
  const command = query(".command", button.closest(".point"));
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard.
    command.style.display = "block";
    getSelection().selectAllChildren(command);
    button.textContent = "Selected: now copy it";
  }
}

// The keyboard

/** Makes each table or card list a single tab stop. The arrow keys move within it. */
function updateTabStops() {
  for (const group of queryAll("[data-focus-group]")) {
    const stop = findButton(selection.index, group) ?? getVisibleButtons(group)[0];
    for (const button of queryAll("[data-point]", group)) button.tabIndex = button === stop ? 0 : -1;
  }
}

function handleKeyDown(event) {
  const { target, key } = event;
  const group = target.closest("[data-focus-group]");
  if (key === "Escape") panel.classList.remove("open");
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (plotFigures.has(target) && key === "Enter") query(".actions button", panel).focus();
  else if (plotFigures.has(target) && key in ARROW_KEY_STEPS) moveSelection(target, ARROW_KEY_STEPS[key]);
  else if (group && key in ARROW_KEY_STEPS) {
    const next = getCyclicItem(getVisibleButtons(group), getVisibleButtons(group).indexOf(target), ARROW_KEY_STEPS[key]);
    next.focus();
    next.click();
  } else return;
  event.preventDefault();
}

function switchTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

// Event listeners

function delegateEvent(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest(selector);
    if (element) handler(element, event);
  });
}

delegateEvent("click", "[data-point]", (button) => selectPoint(Number(button.dataset.point), button.closest("[data-focus-group]")));
delegateEvent("click", "[data-step]", (button) => moveSelection(selection.source, Number(button.dataset.step)));
delegateEvent("click", "[data-compare]", toggleComparison);
delegateEvent("click", "[data-copy]", copyCommand);
delegateEvent("click", ".plot", selectNearestPoint);
delegateEvent("click", "#close, nav a", () => panel.classList.remove("open"));
delegateEvent("click", "#theme", switchTheme);
delegateEvent("change", "[name=calls]", showCalls);
delegateEvent("change", "[name=kind], #setup", showSetup);
delegateEvent("input", ".floor input", () => {
  applyFloor();
  Plotly.relayout(setupPlot, { shapes: buildFloorLines(setupPlot) });
});
document.addEventListener("keydown", handleKeyDown);

selection.index = Number((query("[data-default]") ?? query("[data-point]")).dataset.point);
loadThumbnails(document);
showSelection();
showCalls();
showSetup();
drawFigure(callsPlot, "calls");
