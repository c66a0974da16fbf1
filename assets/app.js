// The render loop: send the URL to the server, and apply the component updates that it returns.
// The scripts in this directory share one global scope, and Dash loads them in alphabetical order.

// The polling interval grows with the time since the last user input, so that long jobs cause few requests.
const MIN_POLL_INTERVAL_MS = 120;
const MAX_POLL_INTERVAL_MS = 700;
const POLL_BACKOFF_FACTOR = 0.1;
const HEALTH_CHECK_DELAY_MS = { afterRequest: 8000, whileOnline: 4000, whileOffline: 1000 };
const RESIZE_DEBOUNCE_MS = 200;

const pageState = {
  digests: {}, // component id -> property name -> hash of the value that the server last sent
  controlValues: {}, // query parameter -> last committed value of its control
  persistentParameters: [], // query parameters that are kept from page to page
  renderedUrl: undefined,
  changesSinceRequest: {}, // query parameter -> the values that `changeUrl` set after the last render request
  requestSerial: 0,
  requestedAt: 0, // time of the last render request that the user caused
  navigationCount: 0,
  pendingActionCount: 0,
  hasUnrenderedSettings: false,
  isUpdating: false,
  isOffline: false,
  isButtonPressed: false,
  deferredResponse: null,
};
let renderTimer = null;
let resizeTimer = null;

function setTheme(theme) {
  document.documentElement.dataset.bsTheme = theme;
  document.documentElement.dataset.agThemeMode = theme;
}

function getTheme() {
  return document.documentElement.dataset.bsTheme;
}

function showBusyIndicator() {
  document.body.dataset.busy = "";
}

/** Return the URL and the screen, which every render request and action includes. */
function buildRequest() {
  commitViewports();
  return {
    url: location.pathname + location.search,
    screen: { width: innerWidth, height: innerHeight, pixelRatio: devicePixelRatio, theme: getTheme() },
  };
}

/** Ask the server to render the current URL. A background request shows no busy indicator. */
function requestRender({ isBackground = false } = {}) {
  clearTimeout(renderTimer);
  if (!isBackground) {
    showBusyIndicator();
    pageState.requestedAt = Date.now();
  }
  const data = { ...buildRequest(), digests: pageState.digests, serial: ++pageState.requestSerial };
  pageState.changesSinceRequest = {};
  document.dispatchEvent(new Event("nichelens:requested"));
  dash_clientside.set_props("request", { data });
  renderTimer = setTimeout(checkServerHealth, HEALTH_CHECK_DELAY_MS.afterRequest);
}

/** Poll the health endpoint while a render request is unanswered, and repeat the request after an outage. */
async function checkServerHealth() {
  try {
    await fetch("healthz");
  } catch {
    if (!pageState.isOffline) {
      showToast("The server is not answering. Jobs go on; this page resumes when it is back.", { isError: true });
    }
    pageState.isOffline = true;
    renderTimer = setTimeout(checkServerHealth, HEALTH_CHECK_DELAY_MS.whileOffline);
    return;
  }
  if (pageState.isOffline) {
    pageState.isOffline = false;
    requestRender();
  } else {
    renderTimer = setTimeout(checkServerHealth, HEALTH_CHECK_DELAY_MS.whileOnline);
  }
}

/** Apply a render response. Only the latest one is applied, so `pageState.digests` always describes the page. */
function applyRenderResponse(response) {
  if (response.serial !== pageState.requestSerial) return;
  // A button that is moved or replaced between the press and the release would receive no click.
  if (pageState.isButtonPressed) {
    pageState.deferredResponse = response;
    return;
  }
  if (commitSettings({ includeDrafts: false })) return;
  clearTimeout(renderTimer);
  pageState.digests = response.digests;
  pageState.controlValues = response.values;
  pageState.persistentParameters = response.persistent;
  pageState.hasUnrenderedSettings = false;
  history.replaceState(history.state, "", withQueryChanges(response.url, pageState.changesSinceRequest));
  document.title = response.title;
  updateComponents(response.updates);
  pageState.renderedUrl = location.href;
  document.dispatchEvent(new Event("nichelens:rendered"));
  document.body.toggleAttribute("data-waiting", response.poll);
  document.body.toggleAttribute("data-busy", pageState.pendingActionCount > 0);
  if (response.poll) schedulePoll();
}

function updateComponents(updates) {
  restoreDrafts(updates);
  preserveFocus();
  pageState.isUpdating = true;
  for (const [id, props] of updates) dash_clientside.set_props(id, props);
  // Dash loses the path of a control that moves between two replaced subtrees, until the root is updated.
  if (updates.filter(([, props]) => "children" in props).length > 1) dash_clientside.set_props("root", {});
  pageState.isUpdating = false;
}

function schedulePoll() {
  const elapsedMs = Date.now() - pageState.requestedAt;
  const intervalMs = Math.min(MAX_POLL_INTERVAL_MS, MIN_POLL_INTERVAL_MS + POLL_BACKOFF_FACTOR * elapsedMs);
  renderTimer = setTimeout(() => requestRender({ isBackground: true }), intervalMs);
}

function applyDeferredResponse() {
  const response = pageState.deferredResponse;
  pageState.isButtonPressed = false;
  pageState.deferredResponse = null;
  if (response) applyRenderResponse(response);
}

setTheme(localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));

// The interface for the scripts and clientside callbacks of single pages.
window.nichelens = { runAction, postAction, handleActionResponse, showToast };

window.dash_clientside = Object.assign(window.dash_clientside ?? {}, {
  nichelens: {
    handleResponse: (response) => (response ? applyRenderResponse(response) : requestRender()),
    handleSettingChange: () => void commitSettings({ includeDrafts: false }),
  },
});

document.addEventListener("pointerdown", (event) => {
  pageState.isButtonPressed = !event.button && Boolean(event.target.closest("button, a, summary, .form-check"));
});
for (const eventType of ["pointerup", "pointercancel", "contextmenu"]) {
  // The timeout lets the click event fire first.
  document.addEventListener(eventType, () => setTimeout(applyDeferredResponse));
}

addEventListener("resize", () => {
  clearTimeout(resizeTimer);
  resizeTimer = setTimeout(() => requestRender({ isBackground: true }), RESIZE_DEBOUNCE_MS);
});

document.addEventListener("click", (event) => {
  if (!event.target.closest("[data-theme-toggle]")) return;
  localStorage.theme = getTheme() === "dark" ? "light" : "dark";
  setTheme(localStorage.theme);
  requestRender();
});
