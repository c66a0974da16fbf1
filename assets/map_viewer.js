// One map: its elements, its viewport, and when it is drawn. `data-state` on its element is "loading" until the
// picture is final, then "sharp", or "hidden" while the map is scrolled out of the window.

const ZOOM_ANIMATION_MS = 130;
const GESTURE_SETTLE_MS = 60; // the tiles of a new level are requested when the zoom has rested this long
const TILE_REDRAW_DELAY_MS = 150; // tiles that arrive within this time are drawn together
const POINTER_RADIUS_PX = 8; // within which a hover or a click finds a cell
const BUTTON_ZOOM_LEVELS = 2;
const MAP_OFFLINE_MESSAGE = "The server is not answering. The map resumes when it is back.";
const MAP_KEYBOARD_HINT = "Arrow keys pan, plus and minus zoom, and 0 shows all.";

class MapViewer {
  element = createHtmlElement("div", { className: "map-viewer" });
  surface = createHtmlElement("div", { className: "map-surface", role: "application" });
  /** The JSON attributes `data-scene` and `data-view` of the container, from dashboard/components/graphs.py. */
  scene = null;
  view = null;
  /** Where the map is, or will be at the end of an animation. Null until the map has a size. */
  frame = null;

  #tiles = new TileCanvas();
  #shapes = new ShapeCanvas();
  #titles = new FacetTitles();
  #scaleBar = new ScaleBar();
  #messages = new MapMessages();
  #colourBar = createHtmlElement("div", { className: "map-colour-bar", hidden: true });
  #overview = new MapOverview((centre) => moveMaps(this, centre, this.frame.unitsPerPx));
  #zoomButtons = [this.#createZoomButton("Zoom in", "plus-lg", 1), this.#createZoomButton("Zoom out", "dash-lg", -1)];
  #gestures;
  #observers;
  #attributes = {};
  #viewport = null;
  #sizePx = null;
  #isVisible = true;
  #hasFocus = false; // stays true when Dash removes the container, which takes the focus
  #animation = null; // { viewport, startTime }
  #movedAt = -Infinity;
  #zoomedAt = -Infinity;
  #frameRequest = null;
  #redrawTimer = null;
  #handleTile = (isComplete) => this.requestDraw(isComplete ? 0 : TILE_REDRAW_DELAY_MS);

  constructor(name) {
    this.name = this.element.dataset.name = name;
    const stage = createHtmlElement("div", { className: "map-stage" });
    const tools = createHtmlElement("div", { className: "map-tools" });
    const footer = createHtmlElement("div", { className: "map-footer" });
    tools.append(...this.#zoomButtons, createHtmlElement("i", { className: "map-spinner", ariaHidden: "true" }));
    footer.append(this.#messages.element, this.#scaleBar.element);
    this.surface.append(this.#tiles.element, this.#shapes.element);
    stage.append(this.surface, this.#titles.element, footer, this.#overview.element, tools);
    this.element.append(stage, this.#colourBar);

    this.#gestures = new MapGestures(this);
    this.surface.addEventListener("pointermove", (event) => scheduleHover(this, event));
    this.surface.addEventListener("pointerleave", hideHoverTooltip);
    this.surface.addEventListener("focus", () => (this.#hasFocus = true));
    this.surface.addEventListener("blur", () => queueMicrotask(() => (this.#hasFocus = !this.element.isConnected)));
    this.#observers = [
      new ResizeObserver((entries) => this.#handleResize(entries.at(-1).contentRect)),
      new IntersectionObserver((entries) => {
        this.#isVisible = entries.at(-1).isIntersecting;
        this.requestDraw();
      }),
    ];
    for (const observer of this.#observers) observer.observe(this.surface);
  }

  /** Move into `container`, and apply those of its attributes that changed. */
  updateFromContainer(container) {
    if (this.element.parentElement !== container) {
      container.replaceChildren(this.element);
      if (this.#hasFocus && document.activeElement === document.body) this.surface.focus({ preventScroll: true });
    }
    const [{ scene, shapes, view }, previous] = [container.dataset, this.#attributes];
    if (scene === previous.scene && shapes === previous.shapes && view === previous.view) return;
    this.#attributes = { scene, shapes, view };
    this.view = JSON.parse(view);
    if (scene !== previous.scene) this.#setScene(JSON.parse(scene));
    if (shapes !== previous.shapes) this.#shapes.setShapes(JSON.parse(shapes));
    const isStatic = !this.view.zoomParameter;
    this.element.classList.toggle("is-static", isStatic);
    this.surface.dataset.dragMode = this.view.dragMode ?? "none";
    this.surface.tabIndex = isStatic ? -1 : 0;
    this.surface.role = isStatic ? "img" : "application";
    this.surface.ariaLabel = isStatic ? this.scene.title : `${this.scene.title}. ${MAP_KEYBOARD_HINT}`;
    this.setViewport(resolveViewport(this));
    this.requestDraw();
  }

  #setScene(scene) {
    if (scene.plane !== this.scene?.plane) this.#gestures.cancelGesture();
    hideHoverTooltip();
    this.scene = scene;
    this.#tiles.setLayers(scene, scene.tileLayers);
    this.#overview.setScene(scene);
    this.#titles.setFacets(scene.facets);
    this.#colourBar.hidden = !scene.colourBar;
    this.#colourBar.replaceChildren(...(scene.colourBar ? createColourBarParts(scene.colourBar) : []));
    this.surface.style.background = scene.background ?? "";
  }

  /** Show `viewport`. During a gesture, work that the next movement would make obsolete is postponed. */
  setViewport(viewport, { isAnimated = false, isGesture = false } = {}) {
    // The URL returns a viewport rounded, which must not interrupt an animation.
    if (!isGesture && this.#viewport && formatCoordinates(viewport) === formatCoordinates(this.#viewport)) return;
    const [now, previousFrame] = [performance.now(), this.frame];
    const isMotionReduced = matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.#animation = isAnimated && !isMotionReduced ? { viewport: this.getDisplayedFrame().viewport, startTime: now } : null;
    this.#viewport = viewport;
    this.frame = this.#sizePx && new MapFrame(viewport, ...this.#sizePx);
    if (isGesture) {
      this.#movedAt = now;
      if (Math.abs(this.frame.unitsPerPx / previousFrame.unitsPerPx - 1) > 1e-6) this.#zoomedAt = now;
    }
    hideHoverTooltip();
    this.requestDraw();
  }

  getDisplayedFrame() {
    // One frame ahead, so that the first drawing after an event already differs.
    const progress = this.#animation ? (performance.now() - this.#animation.startTime + 16) / ZOOM_ANIMATION_MS : 1;
    if (progress >= 1) return this.frame;
    const weight = 1 - (1 - progress) ** 2;
    const viewport = this.#animation.viewport.map((start, index) => start + weight * (this.frame.viewport[index] - start));
    return new MapFrame(viewport, ...this.#sizePx);
  }

  getEventPixel({ clientX, clientY }) {
    const { left, top } = this.surface.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  /** Return the argument of the hover action and of click actions. */
  describePointer(pixel) {
    const frame = this.getDisplayedFrame();
    const [x, y] = frame.toPlane(pixel);
    return { name: this.name, plane: this.scene.plane, x, y, max_distance: POINTER_RADIUS_PX * frame.unitsPerPx };
  }

  /** Draw in the next animation frame, or in the first one after `delayMs`. */
  requestDraw(delayMs = 0) {
    if (delayMs > 0) {
      this.#redrawTimer ??= setTimeout(() => this.requestDraw(), delayMs);
      return;
    }
    this.#setState("loading");
    this.#frameRequest ??= requestAnimationFrame(() => this.#drawMap());
  }

  /** Stop all activity, and free the canvases and the tiles. */
  dispose() {
    for (const observer of this.#observers) observer.disconnect();
    this.#gestures.cancelGesture();
    hideHoverTooltip();
    this.#isVisible = false;
    this.#drawMap();
    this.element.remove();
  }

  #handleResize({ width, height }) {
    if (width < 1 || height < 1) return;
    this.#sizePx = [width, height];
    this.frame = new MapFrame(this.#viewport, width, height);
    this.#drawMap(); // before the browser paints the new size
  }

  #drawMap() {
    cancelAnimationFrame(this.#frameRequest);
    clearTimeout(this.#redrawTimer);
    this.#frameRequest = this.#redrawTimer = null;
    if (!this.#isVisible) {
      tileStore.requireTiles(this.#handleTile, [], []);
      this.#tiles.releaseCanvas();
      this.#shapes.releaseCanvas();
      return this.#setState("hidden");
    }
    if (!this.frame) return;
    const [now, frame] = [performance.now(), this.getDisplayedFrame()];
    const [isAnimating, isZooming] = [frame !== this.frame, now - this.#zoomedAt < GESTURE_SETTLE_MS];
    const isMoving = isAnimating || now - this.#movedAt < GESTURE_SETTLE_MS;
    const visiblePaths = isZooming ? [] : this.#tiles.listTilePaths(this.frame);
    const { isComplete, errors } = this.#tiles.drawLayers(frame, { isZooming: isZooming || isAnimating });
    const overviewPaths = this.view.zoomParameter ? this.#overview.drawInset(frame) : [];
    if (this.#overview.frame) this.#tiles.addSubstitutes(this.#overview.tiles);
    tileStore.requireTiles(this.#handleTile, visiblePaths, isZooming ? [] : overviewPaths);
    const areShapesCurrent = this.#shapes.drawShapes(frame, isMoving);
    this.#updateOverlays(frame, tileStore.isOffline && !isComplete ? [...errors, MAP_OFFLINE_MESSAGE] : errors);

    const isFinal = isComplete && areShapesCurrent && !isAnimating && !isZooming;
    if (isAnimating) this.requestDraw();
    else if (isZooming || !areShapesCurrent) this.requestDraw(Math.max(1, (isZooming ? this.#zoomedAt : this.#movedAt) + GESTURE_SETTLE_MS - now));
    this.#setState(isFinal ? "sharp" : "loading");
    this.element.classList.toggle("is-waiting", !isComplete);
  }

  #updateOverlays(frame, errors) {
    this.#titles.placeTitles(frame);
    this.#scaleBar.updateLength(frame, this.scene.unit);
    this.#messages.showMessages(this.scene.notes, errors);
    this.#gestures.updateDrawing();
    const [minimum, maximum] = getZoomLimits(this);
    // Not `disabled`, which would take the focus from a button that reaches its limit.
    this.#zoomButtons[0].ariaDisabled = this.frame.unitsPerPx < 1.001 * minimum;
    this.#zoomButtons[1].ariaDisabled = this.frame.unitsPerPx > 0.999 * maximum;
  }

  #setState(state) {
    if (this.element.dataset.state !== state) this.element.dataset.state = state;
  }

  #createZoomButton(label, icon, direction) {
    const onclick = () => zoomMaps(this, direction * BUTTON_ZOOM_LEVELS, { isStep: true });
    return createHtmlElement("button", { type: "button", className: `bi bi-${icon}`, title: label, ariaLabel: label, onclick });
  }
}
