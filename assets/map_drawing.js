// A lasso, box or line that the user drags on a map. It has plane coordinates, so the map can zoom in the meantime.

const MIN_LASSO_STEP_PX = 2;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

class MapDrawing {
  #viewer;
  #mode;
  #points;
  #outline = document.createElementNS(SVG_NAMESPACE, "svg");

  constructor(viewer, startPixel) {
    [this.#viewer, this.#mode] = [viewer, viewer.view.dragMode];
    this.#points = [viewer.getDisplayedFrame().toPlane(startPixel)];
    this.#outline.classList.add("map-drawing", this.#mode);
    // A wide stroke below a narrow one is visible on any background.
    this.#outline.append(...[0, 1].map(() => document.createElementNS(SVG_NAMESPACE, "polygon")));
    viewer.surface.append(this.#outline);
  }

  addPixel(pixel) {
    const frame = this.#viewer.getDisplayedFrame();
    if (this.#mode !== "lasso") this.#points.length = 1;
    else if (getPixelDistance(pixel, frame.toPixel(this.#points.at(-1))) < MIN_LASSO_STEP_PX) return;
    this.#points.push(frame.toPlane(pixel));
    this.showOutline();
  }

  showOutline() {
    const frame = this.#viewer.getDisplayedFrame();
    const pixels = this.#listVertices().map((vertex) => frame.toPixel(vertex));
    for (const polygon of this.#outline.children) polygon.setAttribute("points", pixels.join(" "));
  }

  removeOutline() {
    this.#outline.remove();
  }

  /** Write a line into the URL, or send a polygon to the map's action. The outline stays until the server answers. */
  async submitShape() {
    const { name, view, scene } = this.#viewer;
    if (this.#mode === "drawline") navigate({ line: [formatCoordinates(this.#points.flat())], "line-of": [scene.plane] });
    else await runAction(view.lassoAction, { name, plane: scene.plane, polygon: this.#listVertices() });
    this.removeOutline();
  }

  #listVertices() {
    if (this.#mode !== "select") return this.#points;
    const [[x0, y0], [x1, y1]] = [this.#points[0], this.#points.at(-1)];
    return [[x0, y0], [x0, y1], [x1, y1], [x1, y0]];
  }
}
