// Draws tables with AG Grid. The server filters, searches and sorts, so the grid and the CSV have the same rows.
// The grid is created directly, because its React wrapper renders each table several times.

const AG_GRID_URL = "assets/vendor/ag-grid-community.min.js";

// By the `type` of a column.
const NUMBER_FORMATTERS = {
  number: formatCellNumber,
  fraction: (value) => `${(100 * value).toFixed(value < 0.1 ? 1 : 0)}%`,
  "p-value": (value) => (value < 1e-300 ? "<1e-300" : value < 0.001 ? value.toExponential(1) : value.toPrecision(2)),
};

let retiredGrid = null; // AG Grid removes its style sheets with the last grid, and adding them restyles the whole page

function formatCellNumber(value) {
  const magnitude = Math.abs(value);
  const text = magnitude < 999.5 ? String(Number(magnitude.toPrecision(3))) : Math.round(magnitude).toLocaleString("en");
  return value < 0 ? `−${text}` : text;
}

/** Return the query parameters that a click on a row writes. `context.click` maps them to columns. */
function getRowChanges({ data, context }) {
  return Object.entries(context.click).map(([name, column]) => [name, toQueryStrings(data[column])]);
}

function isInUrl(changes) {
  const query = new URLSearchParams(location.search);
  return changes.every(([name, [text]]) => query.get(name) === text);
}

/** Write the values of a clicked row into the URL. The row stays highlighted as long as the URL holds them. */
function selectTableRow(gridEvent) {
  const changes = getRowChanges(gridEvent);
  if (!changes.length) return;
  navigateAndReveal(isInUrl(changes) ? null : Object.fromEntries(changes), gridEvent.event.target);
  document.addEventListener("nichelens:rendered", function updateHighlight() {
    const isDestroyed = gridEvent.api.isDestroyed();
    if (!isDestroyed && isInUrl(changes)) return;
    document.removeEventListener("nichelens:rendered", updateHighlight);
    if (!isDestroyed) gridEvent.node.setSelected(false);
  });
}

function handleSortChange({ api, source, context }) {
  if (source !== "uiColumnSorted") return;
  const sortedColumns = api.getColumnState().filter(({ sort }) => sort);
  sortedColumns.sort((first, second) => first.sortIndex - second.sortIndex);
  navigate({ [context.sortName]: sortedColumns.map(({ colId, sort }) => `${colId}:${sort}`) });
}

function buildGridOptions() {
  const defineNumberType = (format) => ({
    cellClass: "ag-right-aligned-cell",
    valueFormatter: ({ value }) => (value == null ? "" : format(value)),
  });
  return {
    // The grid must not sort by itself, because it has neither all rows nor all digits.
    defaultColDef: { flex: 1, wrapHeaderText: true, autoHeaderHeight: true, filter: ColumnFilter, comparator: () => 0 },
    columnTypes: Object.fromEntries(Object.entries(NUMBER_FORMATTERS).map(([type, format]) => [type, defineNumberType(format)])),
    rowHeight: 28,
    rowBuffer: 3,
    headerHeight: 32,
    animateRows: false,
    enableCellTextSelection: true,
    suppressDragLeaveHidesColumns: true,
    suppressFieldDotNotation: true,
    onRowClicked: selectTableRow,
    onCellKeyDown: (gridEvent) => ["Enter", " "].includes(gridEvent.event.key) && selectTableRow(gridEvent),
    onSortChanged: handleSortChange,
  };
}

/** The view of a slot whose content is the options of a grid, from dashboard/components/data_grid.py. */
class TableView {
  #element = createHtmlElement("div", { className: "h-100" });
  #api = null;
  #optionTexts = {}; // name -> the JSON of the value that the grid has

  constructor(slot) {
    slot.replaceChildren(this.#element);
  }

  async setContent(options) {
    if (!window.agGrid) await loadScript(AG_GRID_URL);
    if (!this.#element.isConnected) return;
    const optionTexts = Object.fromEntries(Object.entries(options).map(([name, value]) => [name, JSON.stringify(value)]));
    const changedOptions = Object.entries(options).filter(([name]) => optionTexts[name] !== this.#optionTexts[name]);
    this.#optionTexts = optionTexts;
    if (this.#api) this.#api.updateGridOptions(Object.fromEntries(changedOptions));
    else this.#api = agGrid.createGrid(this.#element, { ...buildGridOptions(), ...options });
  }

  dispose() {
    if (!this.#api) return;
    this.#api.hidePopupMenu();
    retiredGrid?.destroy();
    retiredGrid = this.#api;
  }
}
