// Conversions between the plane of a map and its pixels.
// A "viewport" is [left, right, bottom, top] in plane coordinates, as in the URL.

function clamp(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

function formatCoordinates(coordinates) {
  return coordinates.map((coordinate) => Number(coordinate.toPrecision(7))).join();
}

function buildViewport([centreX, centreY], width, height) {
  return [centreX - width / 2, centreX + width / 2, centreY - height / 2, centreY + height / 2];
}

/** Return the largest of 1, 2 or 5 times a power of ten that does not exceed `maximum`. */
function floorToRoundNumber(maximum) {
  const powerOfTen = 10 ** Math.floor(Math.log10(maximum));
  return ([5, 2].find((factor) => factor * powerOfTen <= maximum) ?? 1) * powerOfTen;
}

/** An area of `width` x `height` CSS pixels into which a viewport just fits, centred and with equal scales. */
class MapFrame {
  constructor([left, right, bottom, top], width, height) {
    this.width = width;
    this.height = height;
    this.unitsPerPx = Math.max((right - left) / width, (top - bottom) / height);
    this.centre = [(left + right) / 2, (bottom + top) / 2];
    this.viewport = buildViewport(this.centre, width * this.unitsPerPx, height * this.unitsPerPx);
    [this.left, this.right, this.bottom, this.top] = this.viewport;
  }

  toPixel([x, y]) {
    return [(x - this.left) / this.unitsPerPx, (this.top - y) / this.unitsPerPx];
  }

  toPlane([xPx, yPx]) {
    return [this.left + xPx * this.unitsPerPx, this.top - yPx * this.unitsPerPx];
  }

  /** Return the pixels [x0, y0, x1, y1] of the top left and bottom right corners of a viewport. */
  toPixelBox([left, right, bottom, top]) {
    return [...this.toPixel([left, top]), ...this.toPixel([right, bottom])];
  }
}

const MAX_CANVAS_PIXEL_RATIO = 2;

/** Return the pixels per CSS pixel, the width and the height of a canvas that fills `frame`. */
function getCanvasSize(frame) {
  const pixelRatio = Math.min(devicePixelRatio, MAX_CANVAS_PIXEL_RATIO);
  return [pixelRatio, Math.round(frame.width * pixelRatio), Math.round(frame.height * pixelRatio)];
}

/** Give a canvas the size of `frame`, and return its cleared context. */
function prepareCanvas(canvas, frame) {
  const [pixelRatio, width, height] = getCanvasSize(frame);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  Object.assign(canvas.style, { width: `${width / pixelRatio}px`, height: `${height / pixelRatio}px` });
  const context = canvas.getContext("2d");
  context.reset();
  return context;
}

/** Free the pixels of a canvas now, instead of at a garbage collection. */
function releaseCanvas(canvas) {
  Object.assign(canvas, { width: 0, height: 0 });
}
