// Draws the markers of large scatter traces as a few SVG paths. plotly takes 0.1 ms to create and style each marker as an
// element. It still holds all points, so ranges, legends, hover and clicks are unaffected.

const MIN_BATCHED_MARKERS = 150;
const BATCHED_MARKER_PROPERTIES = ["color", "colorscale", "cmin", "cmax", "colorbar", "size", "opacity", "symbol", "line"];
const OVERLAP_PATH_COUNT = 16; // for each style; translucent markers darken each other only if their paths differ

const colourParser = document.createElement("canvas").getContext("2d");

/** Return whether a trace consists of many circles without outlines. Its arrays may be in plotly's base64 form. */
function canBatchMarkers({ type = "scatter", mode, x, marker, error_x, error_y }) {
  const pointCount = x?.bdata ? (0.75 * x.bdata.length) / Number(x.dtype.slice(1)) : x?.length;
  if (type !== "scatter" || mode !== "markers" || error_x || error_y || !marker) return false;
  return (
    pointCount >= MIN_BATCHED_MARKERS &&
    Object.keys(marker).every((name) => BATCHED_MARKER_PROPERTIES.includes(name)) &&
    !marker.line?.color &&
    [marker.symbol ?? "circle"].flat().every((symbol) => symbol === "circle" || symbol === "circle-open")
  );
}

/** Return `trace`, or a copy of which plotly draws one marker, and `drawBatchedMarkers` all. */
function deferMarkers(trace) {
  return canBatchMarkers(trace) ? { ...trace, marker: { ...trace.marker, maxdisplayed: 1 } } : trace;
}

/** Return the red, green, blue and alpha of a CSS colour. A canvas normalizes it to #rrggbb or to rgba(). */
function parseColour(colour) {
  colourParser.fillStyle = colour;
  const text = colourParser.fillStyle;
  return text.startsWith("#") ? [...text.match(/\w\w/g).map((hex) => parseInt(hex, 16)), 1] : text.match(/[\d.]+/g).map(Number);
}

/** Return a function from a number to the CSS colour that the colour scale of `marker` gives it. */
function createColourScale({ colorscale, cmin, cmax }) {
  const stops = colorscale.map(([position, colour]) => ({ position, channels: parseColour(colour) }));
  return (value) => {
    const position = Math.min(Math.max((value - cmin) / (cmax - cmin) || 0, 0), 1);
    const index = Math.max(1, stops.findIndex((stop) => stop.position >= position));
    const [lower, upper] = [stops[index - 1], stops[index]];
    const weight = (position - lower.position) / (upper.position - lower.position) || 0;
    const [red, green, blue, alpha] = lower.channels.map((start, channel) => start + weight * (upper.channels[channel] - start));
    return `rgba(${Math.round(red)},${Math.round(green)},${Math.round(blue)},${alpha.toFixed(2)})`;
  };
}

/** Return the paths for `points`, which is plotly's `calcdata` of one trace. */
function createMarkerPaths(points, xAxis, yAxis) {
  const { marker } = points[0].trace;
  const getScaledColour = marker.colorscale && createColourScale(marker);
  const circlesByStyle = new Map();
  for (const { x, y, mc = marker.color, ms = marker.size, mo = marker.opacity, mx = marker.symbol, mlw = marker.line.width } of points) {
    const [xPx, yPx, radius] = [xAxis.c2p(x), yAxis.c2p(y), ms / 2];
    if (!(xPx > -xAxis._length && xPx < 2 * xAxis._length && yPx > -yAxis._length && yPx < 2 * yAxis._length)) continue; // beyond any drag
    const colour = typeof mc === "number" ? getScaledColour(mc) : mc;
    const style =
      mx === "circle-open"
        ? `fill:none;stroke:${colour};stroke-opacity:${mo};stroke-width:${mlw || 1}px`
        : `fill:${colour};fill-opacity:${mo}`;
    if (!circlesByStyle.has(style)) circlesByStyle.set(style, []);
    circlesByStyle.get(style).push(`M${xPx} ${yPx}m${radius} 0a${radius} ${radius} 0 1 0 0 .01z`);
  }
  return [...circlesByStyle].flatMap(([style, circles]) =>
    Object.values(Object.groupBy(circles, (_, index) => index % OVERLAP_PATH_COUNT)).map((group) => {
      const path = document.createElementNS(SVG_NAMESPACE, "path");
      path.setAttribute("d", group.join(""));
      path.setAttribute("style", style);
      return path;
    }),
  );
}

/** Draw the markers that `deferMarkers` withheld into the groups of their traces, which plotly clips and drags. */
function drawBatchedMarkers(plot) {
  for (const group of plot.querySelectorAll(".batched-markers")) group.remove();
  for (const points of plot.calcdata) {
    const { trace, node3 } = points[0];
    if (trace.visible !== true || trace.marker?.maxdisplayed !== 1 || !node3) continue;
    const [xAxis, yAxis] = [trace.xaxis, trace.yaxis].map((id) => plot._fullLayout[`${id[0]}axis${id.slice(1)}`]);
    const group = document.createElementNS(SVG_NAMESPACE, "g");
    group.classList.add("batched-markers");
    group.append(...createMarkerPaths(points, xAxis, yAxis));
    node3.node().prepend(group);
  }
}
