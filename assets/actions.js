// Requests to the server's actions, and the handling of their responses.

const TOAST_DURATION_MS = { message: 5000, error: 15000, undo: 30000 };
const ACTION_RETRY_DELAY_MS = 500;

// Action name -> promise of its latest request. Requests of one action reach the server in the order of their clicks.
const latestActionRequests = new Map();

/** Return the URL, screen and form fields as they are now. An action is sent with the snapshot taken at its click. */
function takeSnapshot() {
  return { ...buildRequest(), fields: readFields() };
}

/** Send one action request, and resolve to the server's response or to { error }. */
async function postAction(name, argument, snapshot = takeSnapshot()) {
  const body = JSON.stringify({ ...snapshot, argument });
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`_action/${name}`, { method: "POST", headers, body });
    return await response.json();
  } catch {
    return { error: "The server did not answer. Check that it is running, then try again." };
  }
}

/** Send an action, and send it again after each confirmation. Resolves to { declined: true } if the user refuses. */
async function postActionWithConfirmation(name, argument, snapshot) {
  let response = await postAction(name, argument, snapshot);
  while (response.confirm) {
    if (!confirm(response.confirm)) return { declined: true };
    const fields = { ...snapshot.fields, confirmed: response.confirm };
    response = await postAction(name, argument, { ...snapshot, fields });
  }
  return response;
}

/** Repeat an action whose response has no data while the page waits for a job. Resolves to { data } or { error }. */
async function postActionUntilReady(name, argument, snapshot, label) {
  const initialNavigationCount = pageState.navigationCount;
  for (let attempt = 0; ; attempt++) {
    const response = await postAction(name, argument, snapshot);
    if (response.error || response.data) return response;
    if (pageState.navigationCount !== initialNavigationCount) {
      return { error: `“${label}” was not run, because the page changed while it waited.` };
    }
    if (attempt === 0) showToast(`“${label}” will run when the page is ready.`);
    await new Promise((resolve) => setTimeout(resolve, ACTION_RETRY_DELAY_MS));
  }
}

/** Send an action, apply its response to the page, and resolve to that response. */
async function runAction(name, argument, snapshot = null) {
  if (!snapshot) commitSettings();
  snapshot ??= takeSnapshot();
  const previousRequest = Promise.resolve(latestActionRequests.get(name));
  const request = previousRequest.then(() => postActionWithConfirmation(name, argument, snapshot));
  latestActionRequests.set(name, request);
  const response = await showBusyUntilSettled(request);
  // Changes to the URL apply only to the tab on which the action began.
  const isSameTab = getTabPath(snapshot.url) === getTabPath();
  handleActionResponse(isSameTab ? response : { ...response, changes: {} });
  return response;
}

async function showBusyUntilSettled(promise) {
  pageState.pendingActionCount++;
  showBusyIndicator();
  try {
    return await promise;
  } finally {
    pageState.pendingActionCount--;
  }
}

/** Apply the JSON form of a Python `ActionResponse`, or show its `error`, then render the page again. */
function handleActionResponse(response) {
  const text = response.error || response.message;
  if (text) showToast(text, { isError: Boolean(response.error), undo: response.undo });
  if (response.download) {
    const [fileName, content] = response.download;
    downloadFile(fileName, URL.createObjectURL(new Blob([content])));
  }
  for (const [id, props] of Object.entries(response.props ?? {})) dash_clientside.set_props(id, props);
  for (const name of response.cleared_fields ?? []) dash_clientside.set_props({ type: "field", name }, { value: "" });
  if (response.redirect) {
    commitViewports();
    commitSettings();
    history.pushState(null, "", response.redirect);
    pageState.navigationCount++;
  }
  if (Object.keys(response.changes ?? {}).length) navigate(response.changes);
  else requestRender();
}

function createHtmlElement(tagName, properties) {
  return Object.assign(document.createElement(tagName), properties);
}

function createParentElement(tagName, properties, ...children) {
  const element = createHtmlElement(tagName, properties);
  element.append(...children);
  return element;
}

function downloadFile(fileName, url) {
  createHtmlElement("a", { download: fileName, href: url }).click();
}

/** Show a message that closes by itself. `undo` is the [name, argument] of the action behind an Undo button. */
function showToast(text, { isError = false, undo = null } = {}) {
  document.querySelector(".message")?.remove();
  const className = isError ? "message bad" : "message";
  const toast = createHtmlElement("div", { className, textContent: text, role: "alert" });
  toast.onclick = () => toast.remove();
  if (undo) {
    const onclick = () => runAction(...undo);
    toast.append(createHtmlElement("button", { className: "undo", textContent: "Undo", onclick }));
  }
  document.body.append(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS[undo ? "undo" : isError ? "error" : "message"]);
}
