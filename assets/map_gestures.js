// The pointer, the wheel and the keyboard on a map: panning, zooming, clicks, and the start of a lasso, box or line.

const MAX_CLICK_MOVEMENT_PX = 4;
const DOUBLE_CLICK_DELAY_MS = 280; // a click waits this long for a second one
const WHEEL_PX_PER_UNIT = [1, 33, 400]; // by `deltaMode`: pixels, lines and pages
const WHEEL_PX_PER_LEVEL = { scroll: 100, pinch: 35 };
const MIN_WHEEL_NOTCH_PX = 90; // a trackpad sends smaller deltas
const MAX_WHEEL_LEVELS = 6; // of one event
const KEY_PAN_FRACTION = 0.15; // of the map's side
const KEY_PAN_DIRECTIONS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const KEY_ZOOM_LEVELS = { "+": 1, "=": 1, "-": -1, _: -1 };

let isSpacePressed = false;

class MapGestures {
  #viewer;
  #pointers = new Map(); // id -> pixel of each pressed pointer
  #pressPixel = null;
  #hasMoved = false;
  #drawing = null;
  #clickTimer = null;
  #pressListeners = null; // AbortController

  constructor(viewer) {
    this.#viewer = viewer;
    const { surface } = viewer;
    surface.addEventListener("pointerdown", (event) => this.#handlePress(event));
    surface.addEventListener("mousedown", (event) => this.#handleMouseDown(event));
    surface.addEventListener("click", (event) => this.#handleClick(event));
    surface.addEventListener("keydown", (event) => this.#handleKey(event));
    surface.addEventListener("contextmenu", (event) => event.preventDefault()); // the right button pans
    surface.parentElement.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
  }

  /** Abandon the current gesture. */
  cancelGesture() {
    this.#pressListeners?.abort();
    this.#pointers.clear();
    this.#setDrawing(null);
    this.#viewer.surface.classList.remove("is-panning");
  }

  /** Show the outline that is being drawn, in the current frame of the map. */
  updateDrawing() {
    this.#drawing?.showOutline();
  }

  #setDrawing(drawing) {
    this.#drawing?.removeOutline();
    this.#drawing = drawing;
  }

  #handlePress(event) {
    const pixel = this.#viewer.getEventPixel(event);
    if (event.isPrimary) {
      this.cancelGesture();
      // On the window, because a render may move the map to a new container, which would end a pointer capture.
      const options = { signal: (this.#pressListeners = new AbortController()).signal };
      addEventListener("pointermove", (moveEvent) => this.#handleMove(moveEvent), options);
      addEventListener("pointerup", (releaseEvent) => this.#handleRelease(releaseEvent), options);
      addEventListener("pointercancel", () => this.cancelGesture(), options);
      addEventListener("keydown", (keyEvent) => this.#handleEscape(keyEvent), { ...options, capture: true });
    }
    this.#pointers.set(event.pointerId, pixel);
    [this.#pressPixel, this.#hasMoved] = [pixel, !event.isPrimary];
    const isDrawing = event.isPrimary && !event.button && !isSpacePressed && this.#viewer.view.dragMode !== "pan";
    this.#setDrawing(isDrawing ? new MapDrawing(this.#viewer, pixel) : null);
  }

  #handleMouseDown(event) {
    if (event.detail > 1) clearTimeout(this.#clickTimer);
    // The middle button would start to scroll the page. On a slide, the arrow keys must keep changing slides.
    if (event.button === 1 || isShowingSlide()) event.preventDefault();
  }

  #handleMove(event) {
    const previousPixel = this.#pointers.get(event.pointerId);
    if (!previousPixel) return;
    const pixel = this.#viewer.getEventPixel(event);
    this.#hasMoved ||= getPixelDistance(pixel, this.#pressPixel) >= MAX_CLICK_MOVEMENT_PX;
    if (!this.#hasMoved) return;
    this.#pointers.set(event.pointerId, pixel);
    if (this.#drawing) return this.#drawing.addPixel(pixel);
    this.#viewer.surface.classList.add("is-panning");
    // Two fingers pan by the movement of their midpoint, and zoom around it.
    const [, otherPixel] = [...this.#pointers].find(([id]) => id !== event.pointerId) ?? [];
    const deltaPx = pixel.map((coordinate, axis) => (coordinate - previousPixel[axis]) / (otherPixel ? 2 : 1));
    panMaps(this.#viewer, deltaPx);
    if (!otherPixel) return;
    const [distancePx, previousDistancePx] = [pixel, previousPixel].map((end) => Math.max(getPixelDistance(end, otherPixel), 1));
    const anchorPx = pixel.map((coordinate, axis) => (coordinate + otherPixel[axis]) / 2);
    zoomMaps(this.#viewer, this.#viewer.scene.levelsPerOctave * Math.log2(distancePx / previousDistancePx), { anchorPx });
  }

  #handleRelease(event) {
    if (!this.#pointers.delete(event.pointerId) || this.#pointers.size) return;
    const drawing = this.#hasMoved ? this.#drawing : null;
    if (drawing) this.#drawing = null; // it removes its own outline
    this.cancelGesture();
    commitViewports();
    drawing?.submitShape();
  }

  #handleEscape(event) {
    if (event.key !== "Escape" || !this.#drawing) return;
    event.stopPropagation();
    this.#hasMoved = true;
    this.cancelGesture();
  }

  #handleClick(event) {
    if (this.#hasMoved) return;
    if (event.detail > 1) return resetMaps(this.#viewer);
    const { clickAction } = this.#viewer.view;
    if (!clickAction) return;
    const [position, { plane }] = [this.#viewer.describePointer(this.#viewer.getEventPixel(event)), this.#viewer.scene];
    const tabPath = getTabPath();
    const sendClick = () => getTabPath() === tabPath && this.#viewer.scene.plane === plane && runAction(clickAction, position);
    this.#clickTimer = setTimeout(sendClick, DOUBLE_CLICK_DELAY_MS);
  }

  #handleWheel(event) {
    event.preventDefault();
    const [deltaXPx, deltaYPx] = [event.deltaX, event.deltaY].map((delta) => delta * WHEEL_PX_PER_UNIT[event.deltaMode]);
    if (Math.abs(deltaXPx) > Math.abs(deltaYPx)) return panMaps(this.#viewer, [-deltaXPx, 0]);
    const isStep = Math.abs(deltaYPx) >= MIN_WHEEL_NOTCH_PX;
    // Browsers report a pinch on a trackpad as a wheel event with the control key.
    const levelCount = -deltaYPx / WHEEL_PX_PER_LEVEL[event.ctrlKey && !isStep ? "pinch" : "scroll"];
    const anchorPx = event.target === this.#viewer.surface ? this.#viewer.getEventPixel(event) : null;
    zoomMaps(this.#viewer, clamp(levelCount, -MAX_WHEEL_LEVELS, MAX_WHEEL_LEVELS), { anchorPx, isStep });
  }

  #handleKey(event) {
    const [viewer, { key }] = [this.#viewer, event];
    const { width, height } = viewer.frame;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key in KEY_PAN_DIRECTIONS) {
      const deltaPx = KEY_PAN_DIRECTIONS[key].map((sign) => Math.round(sign * KEY_PAN_FRACTION * Math.min(width, height)));
      panMaps(viewer, deltaPx, { isAnimated: true });
    } else if (key in KEY_ZOOM_LEVELS) zoomMaps(viewer, KEY_ZOOM_LEVELS[key], { isStep: true });
    else if (key === "0" || key === "Home") resetMaps(viewer);
    else if (key === "Enter" && viewer.view.clickAction) runAction(viewer.view.clickAction, viewer.describePointer([width / 2, height / 2]));
    else return;
    event.preventDefault();
    event.stopPropagation();
  }
}

function getPixelDistance([x0, y0], [x1, y1]) {
  return Math.hypot(x1 - x0, y1 - y0);
}

function setSpacePressed(isPressed) {
  isSpacePressed = isPressed;
  for (const viewer of mapViewers.values()) viewer.surface.classList.toggle("can-pan", isPressed);
}

// While the pointer is on a map, the space bar turns a drag into a pan, instead of scrolling or pressing a button.
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("textarea, input:not([type=radio], [type=checkbox])");
  if (event.key !== " " || isTyping || !document.querySelector(".map-surface:hover:not([data-drag-mode=pan])")) return;
  event.preventDefault();
  setSpacePressed(true);
});
document.addEventListener("keyup", (event) => {
  if (event.key !== " " || !isSpacePressed) return;
  event.preventDefault();
  setSpacePressed(false);
});
addEventListener("blur", () => setSpacePressed(false));
