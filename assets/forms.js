// Form handling: a button acts on the values that are displayed when it is clicked, and rendering loses no typed text.
// A "setting" is a control whose value is stored in the URL. A "field" is an input whose value is sent with actions.

const COMMIT_DELAY_MS = 250;
// Actions whose argument does not depend on any setting.
const SETTING_INDEPENDENT_ACTIONS = ["cancel-job"];
const TEXT_SETTING_SELECTOR = `input[id$='"type":"setting"}']:not([type=checkbox])`;
const FIELD_SELECTOR = `[id$='"type":"field"}']`;
const TEXT_INPUT_SELECTOR = `${TEXT_SETTING_SELECTOR}, ${FIELD_SELECTOR}`;

// Element id -> typed text that the server has not received: { text, digest, autosaveKey }.
const drafts = new Map();
// Autosave key of a form -> the request that saves its edits. It holds the version displayed at the first keystroke.
const unsavedForms = new Map();
// Field name -> the text that this browser tab last saved.
const savedFields = {};
let latestSave = Promise.resolve();
let commitTimer = null;
let focusObserver = null;

/** Return the DOM id that Dash gives to a component with a dictionary id. */
function getElementId({ name, type }) {
  return JSON.stringify({ name, type });
}

function readFields(parent = document) {
  const inputs = [...parent.querySelectorAll(FIELD_SELECTOR)];
  return Object.fromEntries(inputs.map((input) => [JSON.parse(input.id).name, input.value]));
}

/** Return the hashes of the properties that the server last sent for a control, if it is on the page. */
function getDigests(elementId) {
  const isMatch = (key) => key.startsWith("{") && JSON.stringify(JSON.parse(key)) === elementId;
  return pageState.digests[Object.keys(pageState.digests).find(isMatch)];
}

/** Write the drafts into the updates of a render response, so that they survive the replacement of their inputs. */
function restoreDrafts(updates) {
  for (const [elementId, { digest, autosaveKey }] of drafts) {
    const digests = getDigests(elementId);
    const isObsolete = JSON.parse(elementId).type === "setting" ? !digests : digests && digests.value !== digest;
    if (isObsolete && !autosaveKey) drafts.delete(elementId);
  }
  if (!drafts.size) return;
  for (const [id, props] of updates) restoreDraftsInSubtree(id, props);
}

function restoreDraftsInSubtree(id, props) {
  const draft = id?.type && drafts.get(getElementId(id));
  if (draft && "value" in props) props.value = draft.text;
  for (const child of [props.children].flat(Infinity)) {
    if (child?.props) restoreDraftsInSubtree(child.props.id, child.props);
  }
}

/** Give the focus back to the replacement of the focused control. Dash remounts a control when its siblings change. */
function preserveFocus() {
  const element = document.activeElement;
  focusObserver?.disconnect();
  if (!element.matches(`${TEXT_INPUT_SELECTOR}, select[id]`)) return;
  const { selectionStart, selectionEnd } = element;
  focusObserver = new MutationObserver((_, observer) => {
    const replacement = document.getElementById(element.id);
    if (element.isConnected || !replacement) return;
    observer.disconnect();
    if (document.activeElement !== document.body) return;
    replacement.focus({ preventScroll: true });
    if (selectionStart != null) replacement.setSelectionRange(selectionStart, selectionEnd);
  });
  focusObserver.observe(document.body, { childList: true, subtree: true });
}

/** Return the displayed value of a setting, or undefined if it has nothing to commit. */
function readSetting(name, includeDrafts) {
  const id = { name, type: "setting" };
  const element = document.getElementById(getElementId(id));
  if (element?.matches(TEXT_SETTING_SELECTOR)) {
    if (!includeDrafts || element.validity.badInput || !drafts.delete(element.id)) return undefined;
    dash_clientside.set_props(id, { value: element.value });
    return element.value;
  }
  const props = element && dash_component_api.getLayout(id)?.props;
  return props?.id?.name === name ? (props.value ?? "") : undefined;
}

/** Write every changed setting into the URL. Returns whether any had changed. */
function commitSettings({ includeDrafts = true } = {}) {
  if (pageState.isUpdating) return false;
  const changes = {};
  for (const [name, committedValue] of Object.entries(pageState.controlValues)) {
    const value = readSetting(name, includeDrafts);
    if (value === undefined) continue;
    if (JSON.stringify(toQueryStrings(value)) === JSON.stringify(toQueryStrings(committedValue))) continue;
    pageState.controlValues[name] = value;
    // The server may fall back to the value that it sent before, as for a cleared input, and must then resend it.
    const digests = getDigests(getElementId({ name, type: "setting" }));
    if (digests) digests.value = "changed";
    // The controls of a tab that is being left must not write into the URL of the next tab.
    const isSameTab = getTabPath(pageState.renderedUrl) === getTabPath();
    if (isSameTab || pageState.persistentParameters.includes(name)) changes[name] = toQueryStrings(value);
  }
  const changedNames = Object.keys(changes);
  if (!changedNames.length) return false;
  // Consecutive keystrokes in a table's search box make one history entry.
  const query = new URLSearchParams(location.search);
  const replaceHistory = changedNames.every((name) => name.startsWith("search-") && query.has(name));
  pageState.hasUnrenderedSettings = true;
  pageState.isUpdating = true;
  navigate(changes, { replaceHistory });
  pageState.isUpdating = false;
  return true;
}

function scheduleCommit() {
  clearTimeout(commitTimer);
  showBusyIndicator();
  commitTimer = setTimeout(() => commitSettings() || requestRender(), COMMIT_DELAY_MS);
}

function commitTypedText(input) {
  clearTimeout(commitTimer);
  const wasBusy = "busy" in document.body.dataset;
  if (input.validity.badInput) reportInvalidSetting();
  if (!commitSettings() && wasBusy) requestRender();
}

/** Show an error for the first number input whose text is invalid. Returns whether there is one. */
function reportInvalidSetting() {
  const input = document.querySelector(`${TEXT_SETTING_SELECTOR}:invalid`);
  if (!input) return false;
  input.closest("details")?.setAttribute("open", "");
  const label = input.closest("label").firstChild.textContent;
  showToast(`${label} must be a ${input.step === "1" ? "whole " : ""}number.`, { isError: true });
  return true;
}

function recordFormEdit(form) {
  const autosaveKey = form.dataset.autosave;
  const edit = unsavedForms.get(autosaveKey) ?? JSON.parse(form.querySelector("[data-click]").dataset.click);
  unsavedForms.set(autosaveKey, { ...edit, fields: readFields(form), wasSent: false });
}

/** Save the edited autosave forms. An edit that fails stays in its form, and is sent again after the next change. */
function saveFormEdits() {
  for (const [autosaveKey, edit] of unsavedForms) {
    if (edit.wasSent) continue;
    edit.wasSent = true;
    latestSave = latestSave.then(() => sendFormEdit(autosaveKey, edit));
  }
  return latestSave;
}

async function sendFormEdit(autosaveKey, edit) {
  const snapshot = { ...buildRequest(), fields: { ...edit.fields, saved: savedFields } };
  const response = await runAction(edit.action, edit.argument, snapshot);
  if (response.error || response.declined) return;
  Object.assign(savedFields, edit.fields);
  if (unsavedForms.get(autosaveKey) !== edit) return;
  unsavedForms.delete(autosaveKey);
  for (const [elementId, draft] of drafts) {
    if (draft.autosaveKey === autosaveKey) drafts.delete(elementId);
  }
}

/**
 * Ask the server what a button does with settings that were changed after the button was rendered.
 * Resolves to { click, fields } or { error }.
 */
async function resolveClick(button, click, snapshot) {
  const label = button.getAttribute("aria-label") ?? button.textContent;
  const isSameKind = (other) =>
    click.action ? JSON.parse(other.dataset.click).action === click.action : other.getAttribute("aria-label") === label;
  const isUnique = [...document.querySelectorAll("[data-click]")].filter(isSameKind).length === 1;
  const argument = { click, label, is_unique: isUnique };
  const { data, error } = await postActionUntilReady("resolve-click", argument, snapshot, label);
  return data ?? { error };
}

async function handleButtonClick(button) {
  let click = JSON.parse(button.dataset.click);
  const form = button.closest(".form-group");
  if (form?.dataset.autosave) {
    recordFormEdit(form);
    return saveFormEdits();
  }
  const usesSettings = !button.closest("nav") && !SETTING_INDEPENDENT_ACTIONS.includes(click.action);
  commitSettings();
  if (click.action && usesSettings && reportInvalidSetting()) return;
  const snapshot = takeSnapshot();
  const formFieldIds = [...(form?.querySelectorAll(FIELD_SELECTOR) ?? [])].map((input) => input.id);
  if (usesSettings && pageState.hasUnrenderedSettings) {
    const resolved = await showBusyUntilSettled(resolveClick(button, click, snapshot));
    if (resolved.error) return handleActionResponse(resolved);
    click = resolved.click;
    snapshot.fields = { ...resolved.fields, ...snapshot.fields };
  }
  if (unsavedForms.size) await saveFormEdits();
  if (click.confirm && !confirm(click.confirm)) return requestRender();
  if (click.url) return handleActionResponse({ redirect: click.url });
  if (!click.action) return navigate(click.changes, { page: click.page });
  const response = await runAction(click.action, click.argument, snapshot);
  if (response.error || response.declined) return;
  for (const elementId of formFieldIds) drafts.delete(elementId);
}

/** Fill the datalist of a gene input with completions of the text after its last comma. */
async function suggestGenes(input) {
  const text = input.value;
  const prefix = text.slice(0, text.lastIndexOf(",") + 1);
  const { data: genes } = await postAction("suggest-genes", { text: text.slice(prefix.length), scope: input.name });
  if (input.value !== text) return;
  input.list.replaceChildren(...(genes ?? []).map(([name, label]) => new Option(label, prefix + name)));
}

function handleTextInput({ target: input, inputType }) {
  if (!input.matches(TEXT_INPUT_SELECTOR)) return;
  const form = input.closest("[data-autosave]");
  drafts.set(input.id, { text: input.value, digest: getDigests(input.id)?.value, autosaveKey: form?.dataset.autosave });
  if (form) recordFormEdit(form);
  if (input.closest(".table-search")) scheduleCommit();
  if (input.getAttribute("list") !== "gene-suggestions") return;
  // A suggestion that is picked from the list takes effect at once.
  const isSuggestionPicked = !inputType || inputType === "insertReplacementText";
  if (!isSuggestionPicked) suggestGenes(input);
  else if (input.value) commitSettings();
}

document.addEventListener("input", handleTextInput, { capture: true });

// The arrows of a number input fire "change" at every step, while the input keeps the focus.
document.addEventListener("change", ({ target }) => {
  if (target.matches(TEXT_SETTING_SELECTOR) && drafts.has(target.id)) scheduleCommit();
});

document.addEventListener("focusout", ({ target }) => {
  if (target.matches(TEXT_SETTING_SELECTOR) && drafts.has(target.id)) commitTypedText(target);
  if (target.closest("[data-autosave]")) saveFormEdits();
});

document.addEventListener("keydown", ({ key, target }) => {
  if (key !== "Enter") return;
  if (target.matches(TEXT_SETTING_SELECTOR)) commitTypedText(target);
  if (target.matches(".form-group input")) target.closest(".form-group").querySelector("[data-click]")?.click();
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-click]");
  const opensNewTab = button?.href && (event.ctrlKey || event.metaKey || event.shiftKey);
  if (!button || opensNewTab) return;
  event.preventDefault();
  handleButtonClick(button);
});

addEventListener("popstate", saveFormEdits);
addEventListener("beforeunload", (event) => {
  if (!unsavedForms.size) return;
  saveFormEdits();
  event.preventDefault();
});
