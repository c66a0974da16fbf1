// Draws plotly figures, and handles clicks on their points and the ranges to which the user zoomed.
// `dcc.Graph` is not used, because it lays out each figure a second time and updates Dash's store at every hover.

const PLOTLY_URL = "_dash-component-suites/plotly/package_data/plotly.min.js";

const zoomedRanges = new WeakMap(); // plot -> axis name -> the range that the user last set, as text

/** The view of a slot whose content is a `figure` and its `config`. */
class PlotView {
  #plot = createHtmlElement("div", { className: "h-100" });
  #hasListeners = false;

  constructor(slot) {
    slot.replaceChildren(this.#plot);
  }

  async setContent({ figure, config }) {
    const plot = this.#plot;
    if (!window.Plotly) await loadScript(PLOTLY_URL);
    if (!plot.isConnected) return;
    reserveAxisMargins(figure.layout);
    await Plotly.react(plot, figure.data.map(deferMarkers), { ...figure.layout, autosize: true }, config);
    if (this.#hasListeners || !plot.isConnected) return;
    this.#hasListeners = true;
    drawBatchedMarkers(plot);
    plot.on("plotly_afterplot", () => drawBatchedMarkers(plot));
    plot.on("plotly_click", ({ points }) => handlePointClick(plot, points[0]));
    plot.on("plotly_relayout", (layoutChanges) => recordZoom(plot, layoutChanges));
  }

  dispose() {
    window.Plotly?.purge(this.#plot);
  }
}

function handlePointClick(plot, point) {
  const parameterNames = plot.layout.meta?.click ?? [];
  if (!parameterNames.length) return;
  const values = point.customdata == null ? [point.x, point.y] : [point.customdata].flat();
  const changes = parameterNames.map((name, index) => [name, [String(values[index] ?? "")]]);
  navigateAndReveal(Object.fromEntries(changes), plot);
}

/** Return the names of the axes that still have the range to which the user zoomed or panned. */
function getZoomedAxes(plot) {
  const ranges = Object.entries(zoomedRanges.get(plot) ?? {});
  return ranges.filter(([name, range]) => String(plot.layout[name]?.range) === range).map(([name]) => name);
}

function recordZoom(plot, layoutChanges) {
  const names = Object.keys(layoutChanges).flatMap((key) => key.match(/^[xy]axis\d*(?=\.range\[)/) ?? []);
  const ranges = Object.fromEntries(names.map((name) => [name, String(plot.layout[name].range)]));
  zoomedRanges.set(plot, { ...zoomedRanges.get(plot), ...ranges });
}
