// The inset that shows the whole map and the rectangle of the viewport while a map is zoomed in.

const MAX_OVERVIEW_SIDE_PX = 150;
const MIN_OVERVIEW_SIDE_PX = 30;
const MAX_OVERVIEW_FRACTION = 0.28; // of the width and of the height of the map
const MIN_OVERVIEW_ZOOM = 1.5; // relative to the scale at which the whole map fits
const MIN_OVERVIEW_RECTANGLE_PX = 5;

class MapOverview {
  element = createHtmlElement("div", { className: "map-overview", hidden: true, title: "Overview. Click or drag to move the map." });
  /** The frame of the inset, or null while it is hidden. */
  frame = null;
  tiles = new TileCanvas();
  #rectangle = createHtmlElement("div", { className: "map-overview-rectangle" });
  #extent = null;

  /** `centreMap(point)` is called with the plane position under the pointer while the inset is pressed. */
  constructor(centreMap) {
    this.element.append(this.tiles.element, this.#rectangle);
    const handlePointer = (event) => {
      if (!this.frame) return;
      const { left, top } = this.tiles.element.getBoundingClientRect();
      const pixel = [clamp(event.clientX - left, 0, this.frame.width), clamp(event.clientY - top, 0, this.frame.height)];
      centreMap(this.frame.toPlane(pixel));
    };
    this.element.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      this.element.setPointerCapture(event.pointerId);
      handlePointer(event);
    });
    this.element.addEventListener("pointermove", (event) => this.element.hasPointerCapture(event.pointerId) && handlePointer(event));
  }

  setScene(scene) {
    const overviewLayers = scene.tileLayers.filter((layer) => layer.isInOverview);
    this.tiles.setLayers(scene, overviewLayers.length ? overviewLayers : scene.tileLayers);
    this.#extent = scene.extent;
    this.element.style.background = scene.background ?? "";
  }

  /** Show or hide the inset for a map with `mapFrame`, draw it, and return the paths of its tiles. */
  drawInset(mapFrame) {
    const zoom = new MapFrame(this.#extent, mapFrame.width, mapFrame.height).unitsPerPx / mapFrame.unitsPerPx;
    this.element.hidden = zoom < MIN_OVERVIEW_ZOOM;
    this.frame = this.element.hidden ? null : this.#buildFrame(mapFrame);
    if (!this.frame) return [];
    const paths = this.tiles.listTilePaths(this.frame);
    this.element.dataset.state = this.tiles.drawLayers(this.frame).isComplete ? "sharp" : "loading";
    const [x0, y0, x1, y1] = this.frame.toPixelBox(mapFrame.viewport);
    const [width, height] = [x1 - x0, y1 - y0].map((sidePx) => Math.max(sidePx, MIN_OVERVIEW_RECTANGLE_PX));
    const box = { left: (x0 + x1 - width) / 2, top: (y0 + y1 - height) / 2, width, height };
    for (const [property, valuePx] of Object.entries(box)) this.#rectangle.style[property] = `${valuePx}px`;
    return paths;
  }

  #buildFrame(mapFrame) {
    const [left, right, bottom, top] = this.#extent;
    const maxSidesPx = [mapFrame.width, mapFrame.height].map((sidePx) => Math.min(MAX_OVERVIEW_FRACTION * sidePx, MAX_OVERVIEW_SIDE_PX));
    const { unitsPerPx } = new MapFrame(this.#extent, ...maxSidesPx);
    const sidesPx = [right - left, top - bottom].map((side) => Math.max(Math.round(side / unitsPerPx), MIN_OVERVIEW_SIDE_PX));
    return new MapFrame(this.#extent, ...sidesPx);
  }
}
