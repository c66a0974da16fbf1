// Changes to the URL, and the query parameters that each tab keeps while another tab is open.

// Query parameters that all tabs of a page share, besides those that persist between pages.
const PAGE_WIDE_PARAMETERS = ["showing", "slide", "controls", "cell-filter"];
const MAX_SAVED_RESULT_KEYS = 30;

/** Return an object that maps each tab of the page to the query parameters that it shares with other tabs. */
function getSharedParametersByTab() {
  return JSON.parse(document.getElementById("root").dataset.tabs ?? "{}");
}

function getTabName(query) {
  const tabNames = Object.keys(getSharedParametersByTab());
  return tabNames.includes(query.get("tab")) ? query.get("tab") : tabNames[0];
}

/** Return a string that identifies the page and the tab of a URL. */
function getTabPath(href = location.href) {
  const url = new URL(href, location);
  return `${url.pathname}#${url.searchParams.get("tab") ?? getTabName(url.searchParams)}`;
}

/** Convert the value of a control to the list of strings that the URL stores. A single space means no choice. */
function toQueryStrings(value) {
  if (Array.isArray(value) && value.length) return value.map(String);
  return [value === " " ? "" : String(value ?? "")];
}

/** Move the current tab's parameters into `savedState`, and return the [name, value] pairs of `nextTab`. */
function switchTab(query, nextTab, savedState) {
  const sharedParameters = getSharedParametersByTab();
  const currentTab = getTabName(query);
  const isPageWide = (name) => pageState.persistentParameters.includes(name) || PAGE_WIDE_PARAMETERS.includes(name);
  const isShared = (tab, name) => sharedParameters[tab]?.includes(name);
  const tabEntries = [...query].filter(([name]) => name !== "tab" && name !== "results" && !isPageWide(name));

  savedState.shared = [
    ...(savedState.shared ?? []).filter(([name]) => !isShared(currentTab, name)),
    ...tabEntries.filter(([name]) => isShared(currentTab, name)),
  ];
  savedState.byTab = { ...savedState.byTab, [currentTab]: tabEntries.filter(([name]) => !isShared(currentTab, name)) };
  // A saved parameter may name a column of a result that the current tab does not use. The last key of a task wins.
  const currentKeys = query.getAll("results");
  const earlierKeys = (savedState.results ?? []).filter((key) => !currentKeys.includes(key));
  savedState.results = [...earlierKeys, ...currentKeys].slice(-MAX_SAVED_RESULT_KEYS);

  return [
    ...[...query].filter(([name]) => isPageWide(name)),
    ...savedState.results.map((key) => ["results", key]),
    ...savedState.shared.filter(([name]) => isShared(nextTab, name)),
    ...(savedState.byTab[nextTab] ?? []),
  ];
}

/**
 * Change the query parameters and render the new URL.
 *
 * `changes` maps names to lists of strings; an empty list removes the parameter. The parameters of the page's other
 * tabs are stored in `history.state`, so they survive a reload and the back button.
 */
function navigate(changes = {}, { page = null, replaceHistory = false } = {}) {
  commitViewports();
  commitSettings();
  const query = new URLSearchParams(location.search);
  const isNewDataset = "dataset" in changes && changes.dataset[0] !== query.get("dataset");
  const savedState = isNewDataset || page ? {} : { ...history.state };
  if ("results" in changes) savedState.results = [];
  const nextTab = getTabName("tab" in changes ? new URLSearchParams({ tab: changes.tab[0] }) : query);

  let entries = [...query];
  if (isNewDataset) entries = entries.filter(([name]) => name === "tab" && !page);
  else if (page) entries = entries.filter(([name]) => pageState.persistentParameters.includes(name));
  else if (nextTab !== getTabName(query)) entries = switchTab(query, nextTab, savedState);

  const url = new URL(page ?? location.pathname, location);
  for (const [name, value] of entries) {
    if (!(name in changes)) url.searchParams.append(name, value);
  }
  for (const [name, values] of Object.entries(changes)) {
    for (const value of values) url.searchParams.append(name, value);
  }
  history[replaceHistory ? "replaceState" : "pushState"](savedState, "", url);
  pageState.navigationCount++;
  requestRender();
}

/** Return `href` with the `changes` of `navigate`. Commas and colons stay unescaped, as the server writes them. */
function withQueryChanges(href, changes) {
  const url = new URL(href, location);
  for (const [name, values] of Object.entries(changes)) {
    url.searchParams.delete(name);
    for (const value of values) url.searchParams.append(name, value);
  }
  url.search = url.search.replaceAll("%2C", ",").replaceAll("%3A", ":");
  return url;
}

/** Change query parameters on which nothing that the server renders depends. No request is made. */
function changeUrl(changes, { replaceHistory = false } = {}) {
  Object.assign(pageState.changesSinceRequest, changes);
  history[replaceHistory ? "replaceState" : "pushState"](history.state, "", withQueryChanges(location.href, changes));
}

/** Return whether the URL still names the tab and the dataset that the page shows. */
function isShowingTabOfUrl() {
  const [renderedDataset, dataset] = [pageState.renderedUrl, location.href].map((href) => new URL(href, location).searchParams.get("dataset"));
  return getTabPath(pageState.renderedUrl) === getTabPath() && renderedDataset === dataset;
}

addEventListener("popstate", () => {
  discardPendingViewports();
  pageState.navigationCount++;
  requestRender();
});
