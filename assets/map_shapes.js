// Draws the vector layers of a map: markers, polylines and arrows. dashboard/figures/map_scene.py defines the shapes.

const MAX_LIVE_POINTS = 2000; // with more, a moving map transforms the last drawing instead of repeating it
const MIN_SEGMENT_PX = 0.7; // shorter segments are merged
const CULLING_MARGIN_PX = 20;
const ARROWHEAD_PX = { length: 14, halfWidth: 5 };
const MARKER_LABEL_FONT = "bold 13px sans-serif";

function decodePoints(base64Text) {
  return new Float32Array(Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0)).buffer);
}

class ShapeCanvas {
  element = createHtmlElement("canvas", { width: 0, height: 0 });
  #shapes = [];
  #pointCount = 0;
  #drawnFrame = null;
  #drawnPixelRatio = 0;

  setShapes(shapes) {
    this.#shapes = shapes.map((shape) => ({ ...shape, points: decodePoints(shape.points) }));
    this.#pointCount = this.#shapes.reduce((count, { points }) => count + points.length / 2, 0);
    this.releaseCanvas();
  }

  releaseCanvas() {
    this.#drawnFrame = null;
    releaseCanvas(this.element);
  }

  /** Show the shapes in `frame`. Returns false if it only transformed an earlier drawing, which `isMoving` permits. */
  drawShapes(frame, isMoving) {
    const drawnFrame = this.#drawnPixelRatio === devicePixelRatio ? this.#drawnFrame : null;
    if (!this.#shapes.length) return true;
    const isCurrent = drawnFrame?.width === frame.width && String(drawnFrame.viewport) === String(frame.viewport);
    if (drawnFrame && !isCurrent && isMoving && this.#pointCount > MAX_LIVE_POINTS) {
      const [xPx, yPx] = frame.toPixel([drawnFrame.left, drawnFrame.top]);
      this.element.style.transform = `translate(${xPx}px, ${yPx}px) scale(${drawnFrame.unitsPerPx / frame.unitsPerPx})`;
      return false;
    }
    this.element.style.transform = "";
    if (isCurrent) return true;
    const [context, [pixelRatio]] = [prepareCanvas(this.element, frame), getCanvasSize(frame)];
    context.scale(pixelRatio, pixelRatio);
    for (const shape of this.#shapes) (shape.kind === "line" ? drawPolyline : drawMarkers)(context, frame, shape);
    [this.#drawnFrame, this.#drawnPixelRatio] = [frame, devicePixelRatio];
    return true;
  }
}

/** Return a bit for each edge of `frame` that a pixel lies beyond. A segment whose ends share a bit is invisible. */
function getOutcode(frame, xPx, yPx) {
  const margin = CULLING_MARGIN_PX;
  return (xPx < -margin) | ((xPx > frame.width + margin) << 1) | ((yPx < -margin) << 2) | ((yPx > frame.height + margin) << 3);
}

function drawPolyline(context, frame, { points, colour, widthPx, isDotted, hasArrows }) {
  const [line, arrowheads] = [new Path2D(), new Path2D()];
  let [previous, isConnected] = [null, false];
  for (let index = 0; index < points.length; index += 2) {
    const pixel = frame.toPixel([points[index], points[index + 1]]);
    if (Number.isNaN(pixel[0] + pixel[1])) {
      [previous, isConnected] = [null, false];
      continue;
    }
    const isLast = !Number.isFinite(points[index + 2]);
    if (!previous || getOutcode(frame, ...previous) & getOutcode(frame, ...pixel)) isConnected = false;
    else if (!isLast && Math.hypot(pixel[0] - previous[0], pixel[1] - previous[1]) < MIN_SEGMENT_PX) continue;
    else {
      if (!isConnected) line.moveTo(...previous);
      line.lineTo(...pixel);
      isConnected = true;
      if (hasArrows) addArrowhead(arrowheads, previous, pixel);
    }
    previous = pixel;
  }
  Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: widthPx, lineJoin: "round" });
  context.setLineDash(isDotted ? [Math.max(widthPx, 3)] : []);
  context.stroke(line);
  context.fill(arrowheads);
}

function addArrowhead(path, [startX, startY], [tipX, tipY]) {
  const angle = Math.atan2(tipY - startY, tipX - startX);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  const { length, halfWidth } = ARROWHEAD_PX;
  path.moveTo(tipX, tipY);
  for (const offset of [halfWidth, -halfWidth]) path.lineTo(tipX - length * cos - offset * sin, tipY - length * sin + offset * cos);
  path.closePath();
}

function drawMarkers(context, frame, { kind, points, colour, sizePx, outlineColour, labels }) {
  const getValue = (values, index) => (Array.isArray(values) ? values[index] : values);
  context.setLineDash([]);
  for (let index = 0; index < points.length / 2; index++) {
    const [xPx, yPx] = frame.toPixel([points[2 * index], points[2 * index + 1]]);
    if (getOutcode(frame, xPx, yPx)) continue;
    const radiusPx = Math.max(getValue(sizePx, index) / 2, 0);
    context.beginPath();
    if (kind === "x") traceCross(context, xPx, yPx, radiusPx);
    else context.arc(xPx, yPx, radiusPx, 0, 2 * Math.PI);
    context.fillStyle = getValue(colour, index);
    context.fill();
    if (outlineColour) Object.assign(context, { strokeStyle: outlineColour, lineWidth: 1 }).stroke();
    if (labels?.[index]) drawMarkerLabel(context, labels[index], xPx + radiusPx + 1, yPx - radiusPx);
  }
}

/** White on a dark halo is legible over any image and in both themes. */
function drawMarkerLabel(context, text, xPx, yPx) {
  Object.assign(context, { font: MARKER_LABEL_FONT, fillStyle: "#fff", strokeStyle: "#14181d", lineWidth: 3.5, lineJoin: "round" });
  context.strokeText(text, xPx, yPx);
  context.fillText(text, xPx, yPx);
}

/** Add the outline of a diagonal cross to the path, as four arms of three corners each. */
function traceCross(context, xPx, yPx, radiusPx) {
  let arm = [[0.5, 0], [1, 0.5], [0.5, 1]];
  for (let armIndex = 0; armIndex < 4; armIndex++) {
    for (const [x, y] of arm) context.lineTo(xPx + x * radiusPx, yPx + y * radiusPx);
    arm = arm.map(([x, y]) => [-y, x]);
  }
  context.closePath();
}
