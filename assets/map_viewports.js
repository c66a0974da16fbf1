// Moves linked maps together, and keeps their viewports in the URL. dashboard/components/zoom.py reads them there.

const VIEWPORT_COMMIT_DELAY_MS = 100;
const MAX_ZOOM_OUT = 4; // relative to the scale at which the whole map fits
const PAN_MARGIN_FRACTION = 0.1; // of the map's extent; the centre of the viewport stays within this margin
const RELATIVE_SIDE_RANGE = [1e-5, 1e3]; // of a viewport in the URL, as in dashboard/components/zoom.py

// Zoom parameter -> { viewport, plane } of a movement that is not yet in the URL. A null viewport is the default one.
const pendingViewports = new Map();
let viewportCommitTimer = null;

/** Return the maps that move with `viewer`, including itself. */
function getLinkedViewers({ view, scene }) {
  return [...mapViewers.values()].filter(
    (other) => other.view.zoomParameter === view.zoomParameter && other.scene.plane === scene.plane && other.frame && other.element.isConnected,
  );
}

/** Return the smallest and largest plane units per pixel to which the user can zoom. */
function getZoomLimits({ scene, frame }) {
  const { unitsPerPx } = new MapFrame(scene.extent, frame.width, frame.height);
  return [Math.min(scene.minUnitsPerPx, unitsPerPx / MAX_ZOOM_OUT), unitsPerPx * MAX_ZOOM_OUT];
}

/** Return the viewport that the URL, or a movement that it does not yet have, gives a map. */
function resolveViewport({ view, scene }) {
  if (!view.zoomParameter) return view.viewport;
  const pending = pendingViewports.get(view.zoomParameter);
  if (pending?.plane === scene.plane) return pending.viewport ?? view.defaultViewport;
  const query = new URLSearchParams(location.search);
  const [text, plane] = [view.zoomParameter, `${view.zoomParameter}-of`].map((name) => query.getAll(name).at(-1) || null);
  // The server validates a link, and converts a viewport that was stored before a flip or a rotation.
  if (text === view.zoomQuery[0] && plane === view.zoomQuery[1]) return view.viewport;
  const viewport = text?.split(",").map(Number) ?? [];
  return plane === scene.plane && isValidViewport(viewport, scene.extent) ? viewport : view.defaultViewport;
}

/** The back button may return to a URL that was typed, before the server has validated it again. */
function isValidViewport(viewport, extent) {
  const [left, right, bottom, top] = viewport;
  const [minimum, maximum] = RELATIVE_SIDE_RANGE.map((factor) => factor * (extent[1] - extent[0]));
  return viewport.length === 4 && Math.min(right - left, top - bottom) > minimum && viewport.every((value) => Math.abs(value) < maximum);
}

/** Move a map and its linked maps to a centre and a scale, as far as their limits allow. */
function moveMaps(viewer, centre, unitsPerPx, { isAnimated = false } = {}) {
  const [left, right, bottom, top] = viewer.scene.extent;
  const limitedCentre = [[left, right], [bottom, top]].map(([lower, upper], axis) => {
    const [margin, current] = [PAN_MARGIN_FRACTION * (upper - lower), viewer.frame.centre[axis]];
    return clamp(centre[axis], Math.min(lower - margin, current), Math.max(upper + margin, current));
  });
  // The part that all linked maps show. A larger viewport would change the scale of a map with another aspect ratio.
  const frames = getLinkedViewers(viewer).map((linkedViewer) => linkedViewer.frame);
  const scale = unitsPerPx / viewer.frame.unitsPerPx;
  const width = scale * Math.min(...frames.map((frame) => frame.right - frame.left));
  const height = scale * Math.min(...frames.map((frame) => frame.top - frame.bottom));
  setLinkedViewport(viewer, buildViewport(limitedCentre, width, height), isAnimated);
}

/** Move the picture by a distance in pixels. */
function panMaps(viewer, [deltaXPx, deltaYPx], options) {
  const { frame } = viewer;
  moveMaps(viewer, frame.toPlane([frame.width / 2 - deltaXPx, frame.height / 2 - deltaYPx]), frame.unitsPerPx, options);
}

/**
 * Zoom in by a number of tile levels, or out if it is negative, so that the plane stays fixed at `anchorPx`.
 * A step (`isStep`) is animated, and ends on a whole level, whose tiles are drawn without resampling.
 */
function zoomMaps(viewer, levelCount, { anchorPx = null, isStep = false } = {}) {
  const { frame, scene } = viewer;
  const level = -scene.levelsPerOctave * Math.log2(frame.unitsPerPx) + levelCount;
  const [minimum, maximum] = getZoomLimits(viewer);
  const requestedUnitsPerPx = 2 ** (-(isStep ? Math.round(level) : level) / scene.levelsPerOctave);
  const unitsPerPx = clamp(requestedUnitsPerPx, Math.min(minimum, frame.unitsPerPx), Math.max(maximum, frame.unitsPerPx));
  const anchor = anchorPx ? frame.toPlane(anchorPx) : frame.centre;
  const centre = anchor.map((coordinate, axis) => coordinate + ((frame.centre[axis] - coordinate) * unitsPerPx) / frame.unitsPerPx);
  moveMaps(viewer, centre, unitsPerPx, { isAnimated: isStep });
}

function resetMaps(viewer) {
  commitViewports();
  setLinkedViewport(viewer, null, false);
  commitViewports();
}

function setLinkedViewport(viewer, viewport, isAnimated) {
  // The maps of a tab that is being left must not write into the URL of the next tab.
  if (isShowingTabOfUrl()) pendingViewports.set(viewer.view.zoomParameter, { viewport, plane: viewer.scene.plane });
  for (const linkedViewer of getLinkedViewers(viewer)) {
    linkedViewer.setViewport(viewport ?? linkedViewer.view.defaultViewport, { isAnimated, isGesture: Boolean(viewport) });
  }
  clearTimeout(viewportCommitTimer);
  viewportCommitTimer = setTimeout(commitViewports, VIEWPORT_COMMIT_DELAY_MS);
}

/** Write the pending viewports into the URL. Everything that reads the URL for the server calls this first. */
function commitViewports() {
  if (!pendingViewports.size) return;
  for (const [parameter, { viewport, plane }] of pendingViewports) {
    const isZoomed = new URLSearchParams(location.search).has(parameter);
    const changes = { [parameter]: viewport ? [formatCoordinates(viewport)] : [], [`${parameter}-of`]: viewport ? [plane] : [] };
    // Consecutive movements make one history entry, and a reset makes another.
    if (viewport || isZoomed) changeUrl(changes, { replaceHistory: Boolean(viewport) && isZoomed });
  }
  pendingViewports.clear();
  applyViewportsOfUrl();
}

function discardPendingViewports() {
  pendingViewports.clear();
}

function applyViewportsOfUrl() {
  for (const viewer of mapViewers.values()) viewer.setViewport(resolveViewport(viewer));
}

// The reset button and the back button take effect before the server answers.
document.addEventListener("nichelens:requested", () => isShowingTabOfUrl() && applyViewportsOfUrl());
