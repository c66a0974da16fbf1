// Reserves the margins that the axis labels of a plot need. Otherwise plotly draws all data, measures the labels, and
// draws all data again. Its automatic margins remain on, so an estimate that is too small costs only that time.

const NUMERIC_TICK_SAMPLE = "−0.25";
const AXIS_LINE_HEIGHT = 1.3; // in multiples of the font size
const AXIS_PADDING_PX = 12;
const MIN_SIDE_MARGIN_PX = 24; // half of a tick label at the end of a horizontal axis

const textMeasurer = document.createElement("canvas").getContext("2d");

/** Return the pixels that the labels and the title of an axis take, perpendicular to it. `defaults` is the template. */
function estimateAxisDepth(axis, isVertical, defaults) {
  const fontSize = axis.tickfont?.size ?? defaults.font.size;
  textMeasurer.font = `${fontSize}px ${defaults.font.family}`;
  const labels = Array.isArray(axis.ticktext) ? axis.ticktext : [NUMERIC_TICK_SAMPLE];
  const widths = labels.map((label) => textMeasurer.measureText(String(label).replaceAll(/<[^>]*>/g, "")).width);
  const angle = ((Number(axis.tickangle) || 0) * Math.PI) / 180 + (isVertical ? Math.PI / 2 : 0);
  const labelDepth = Math.max(0, ...widths) * Math.abs(Math.sin(angle)) + AXIS_LINE_HEIGHT * fontSize * Math.abs(Math.cos(angle));
  const titleLineCount = axis.title?.text?.split("<br>").length ?? 0;
  const titleHeight = titleLineCount * AXIS_LINE_HEIGHT * (axis.title?.font?.size ?? 1.2 * defaults.font.size);
  const titleDepth = titleLineCount ? titleHeight + defaults.xaxis.title.standoff : 0;
  return Math.ceil((axis.showticklabels === false ? 0 : labelDepth + (axis.ticklabelstandoff ?? 0)) + titleDepth + AXIS_PADDING_PX);
}

/** Widen the margins of a figure's layout in place. */
function reserveAxisMargins(layout) {
  const defaults = layout.template?.layout;
  const axes = Object.entries(layout).filter(([name, axis]) => /^[xy]axis\d*$/.test(name) && axis.visible !== false);
  if (!defaults?.font || !axes.length) return;
  const margin = { ...defaults.margin, ...layout.margin };
  for (const [name, axis] of axes) {
    // plotly's search for labels beyond the figure takes quadratic time, and would hide names silently.
    if (Array.isArray(axis.ticktext)) axis.ticklabeloverflow ??= "allow";
    const isVertical = name.startsWith("y");
    const anchorAxis = layout[`${isVertical ? "x" : "y"}axis${axis.anchor?.slice(1) ?? ""}`];
    const side = (axis.side ?? (isVertical ? "left" : "bottom"))[0];
    const [start, end] = anchorAxis?.domain ?? [0, 1];
    const isAtEdge = "lb".includes(side) ? start < 0.01 : end > 0.99;
    if (axis.automargin === false || !isAtEdge) continue;
    margin[side] = Math.max(margin[side], estimateAxisDepth(axis, isVertical, defaults));
  }
  layout.margin = { ...margin, r: Math.max(margin.r, MIN_SIDE_MARGIN_PX) };
}
