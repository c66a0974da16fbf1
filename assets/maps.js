// Mounts a `MapViewer` in each map container. A viewer outlives its container, which Dash may replace at any render.

const MAP_DISPOSAL_DELAY_MS = 500; // Dash may remove a container and add its replacement in separate steps

const mapViewers = new Map(); // by the name of the map
const mapContainers = document.getElementsByClassName("map-container");
let mapDisposalTimer = null;

function mountMaps() {
  for (const container of mapContainers) {
    const { name } = JSON.parse(container.id);
    if (!mapViewers.has(name)) mapViewers.set(name, new MapViewer(name));
    mapViewers.get(name).updateFromContainer(container);
  }
  if (mapViewers.size > mapContainers.length) mapDisposalTimer ??= setTimeout(disposeRemovedMaps, MAP_DISPOSAL_DELAY_MS);
}

function disposeRemovedMaps() {
  mapDisposalTimer = null;
  for (const [name, viewer] of mapViewers) {
    if (viewer.element.isConnected) continue;
    viewer.dispose();
    mapViewers.delete(name);
  }
}

/** Return a copy of what a map shows, for tests and benchmarks. `viewport` is all of its visible area. */
function describeMap(name) {
  const { scene, view, frame, element } = mapViewers.get(name);
  const shapes = JSON.parse(element.parentElement.dataset.shapes).map((shape) => ({ ...shape, points: [...decodePoints(shape.points)] }));
  return structuredClone({ scene, view, shapes, viewport: frame.viewport, unitsPerPx: frame.unitsPerPx });
}

/** Convert plane coordinates of a map to the client coordinates of a pointer event. */
function toClientPosition(name, x, y) {
  const { surface, frame } = mapViewers.get(name);
  const [{ left, top }, [xPx, yPx]] = [surface.getBoundingClientRect(), frame.toPixel([x, y])];
  return [left + xPx, top + yPx];
}

/** Return whether every map has its final picture and overview, or is scrolled out of the window, and its viewport in the URL. */
function areMapsSettled() {
  const settledSelector = "[data-state=hidden], [data-state=sharp]:not(:has(.map-overview[data-state=loading]:not([hidden])))";
  const isSettled = (container) => container.firstElementChild?.matches(settledSelector);
  return !pendingViewports.size && [...mapContainers].every(isSettled);
}

Object.assign(window.nichelens, { describeMap, toClientPosition, areMapsSettled });

new MutationObserver(mountMaps).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["data-scene", "data-shapes", "data-view"],
});

// A render changes the URL too, and a move to another screen changes the pixel ratio.
document.addEventListener("nichelens:rendered", () => requestAnimationFrame(() => isShowingTabOfUrl() && applyViewportsOfUrl()));
addEventListener("resize", () => mapViewers.forEach((viewer) => viewer.requestDraw()));
