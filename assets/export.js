// The export menu of a figure, and its dialog for size and titles. The server lays out and writes every file.

const PREVIEW_DELAY_MS = 300;
const EXPORT_FORMAT_LABELS = {
  pdf: "PDF",
  svg: "SVG",
  png: "PNG, print resolution",
  csv: "Source data (CSV)",
  dialog: "Size and titles…",
};
const EXPORT_DIALOG_HTML = `
<form method="dialog">
  <header><h2>Export the figure</h2><button class="btn btn-sm btn-quiet" formnovalidate>Close</button></header>
  <div class="export-settings">
    <div class="inline">
      <button type="button" class="btn btn-sm btn-quiet" data-width="89" title="One journal column">89 mm</button>
      <button type="button" class="btn btn-sm btn-quiet" data-width="183" title="Two journal columns">183 mm</button>
    </div>
    <fieldset name="settings">
      <label class="control"><span>Width (mm)</span><input name="width_mm" type="number" step="any" placeholder="Automatic"></label>
      <label class="control"><span>Height (mm)</span><input name="height_mm" type="number" step="any" placeholder="Automatic"></label>
      <label class="control"><span>Font size (pt)</span><input name="font_size_pt" type="number" step="any" placeholder="7"></label>
      <label class="control"><span>Resolution (dpi)</span><input name="dpi" type="number" placeholder="600"></label>
      <label class="control"><span>Background</span>
        <select name="theme" class="form-select form-select-sm"><option value="light">Light<option value="dark">Dark</select>
      </label>
    </fieldset>
    <fieldset name="titles">
      <label class="control"><span>Title</span><input name="title"></label>
      <label class="control"><span>X axis</span><input name="x_title"></label>
      <label class="control"><span>Y axis</span><input name="y_title"></label>
      <label class="control"><span>Legend</span><input name="legend_title"></label>
    </fieldset>
  </div>
  <figure><img alt="Preview of the exported figure" hidden><figcaption role="status"></figcaption></figure>
  <footer>
    <label class="control"><span>Link for the command line and Python</span><input name="link" readonly></label>
    <button type="button" class="btn btn-sm btn-primary" value="pdf">PDF</button>
    <button type="button" class="btn btn-sm btn-quiet" value="svg">SVG</button>
    <button type="button" class="btn btn-sm btn-quiet" value="png">PNG</button>
    <button type="button" class="btn btn-sm btn-quiet" value="csv">Source data</button>
  </footer>
</form>`;

// The size and style that were last set in a dialog, by field name. The next dialog starts with them.
let latestExportSettings = {};

/** Save the file in the response of an export action, and show its notes or its error. */
async function saveExportedFile(request) {
  const response = await showBusyUntilSettled(request);
  if (response.data) {
    const blob = await (await fetch(`data:application/octet-stream;base64,${response.data.content}`)).blob();
    downloadFile(response.data.name, URL.createObjectURL(blob));
  }
  handleActionResponse({ error: response.error, message: response.message });
  return response;
}

/** Return the axis ranges and the camera that the user has set. A map has no `plot`, and its viewport is in the URL. */
function readPlotView(plot) {
  if (pageState.hasUnrenderedSettings || !plot) return {};
  const { eye, up, center } = plot.layout.scene?.camera ?? {};
  const ranges = getZoomedAxes(plot).map((name) => [name, plot.layout[name].range]);
  return { camera: { eye, up, center }, ranges: Object.fromEntries(ranges) };
}

function readExportSettings(form) {
  const inputs = [...form.elements.settings.elements].filter((input) => input.value);
  return Object.fromEntries(inputs.map((input) => [input.name, input.type === "number" ? +input.value : input.value]));
}

/** Return the titles that the user has edited. `defaultValue` holds the server's text. */
function readEditedTitles(form) {
  const inputs = [...form.elements.titles.elements].filter((input) => input.value !== input.defaultValue);
  return Object.fromEntries(inputs.map((input) => [input.name, input.value]));
}

/** Show the dialog. `requestExport(options)` resolves to the server's response for the figure. */
function openExportDialog(requestExport) {
  const dialog = createHtmlElement("dialog", { className: "export-dialog", innerHTML: EXPORT_DIALOG_HTML });
  const [form, image, caption] = ["form", "img", "figcaption"].map((selector) => dialog.querySelector(selector));
  const requestFormat = (format) =>
    requestExport({ format, settings: (latestExportSettings = readExportSettings(form)), titles: readEditedTitles(form) });
  let previewTimer = null;

  function showStatus(text, isError) {
    caption.textContent = text;
    caption.classList.toggle("text-danger", isError);
  }

  function schedulePreview(delayMs = PREVIEW_DELAY_MS) {
    clearTimeout(previewTimer);
    dialog.ariaBusy = "true";
    const timer = (previewTimer = setTimeout(async () => {
      const { data, error } = await requestFormat("preview");
      if (timer !== previewTimer) return;
      dialog.ariaBusy = "false";
      image.hidden = !data;
      showStatus(error ?? [`${data.size}.`, ...data.notes].join(" "), Boolean(error));
      if (!data) return;
      image.src = data.image;
      form.elements.link.value = data.link;
      for (const input of form.elements.titles.elements) input.defaultValue = data.titles[input.name];
    }, delayMs));
  }

  for (const input of form.querySelectorAll("input")) input.className = "form-control form-control-sm";
  for (const [name, value] of Object.entries(latestExportSettings)) form.elements[name].value = value;
  form.addEventListener("input", () => schedulePreview());
  form.addEventListener("keydown", (event) => event.key === "Enter" && event.target.matches("input") && event.preventDefault());
  form.addEventListener("click", async ({ target }) => {
    if (target.dataset.width) {
      form.elements.width_mm.value = target.dataset.width;
      schedulePreview(0);
    } else if (target.matches("footer button") && form.reportValidity()) {
      const { error } = await saveExportedFile(requestFormat(target.value));
      if (error) showStatus(error, true); // the dialog covers the page's message
    }
  });
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  schedulePreview(0);
}

function exportFigure(plot, { name, format }) {
  if (reportInvalidSetting()) return;
  commitSettings();
  const [view, snapshot] = [readPlotView(plot), takeSnapshot()];
  const requestExport = (options) =>
    postActionUntilReady("export-figure", { name, ...view, ...options }, snapshot, "Export figure");
  if (format === "dialog") openExportDialog(requestExport);
  else saveExportedFile(requestExport({ format }));
}

function showExportMenu(button) {
  const [panel, name] = [button.closest(".panel"), button.dataset.export];
  const items = Object.entries(EXPORT_FORMAT_LABELS).map(([format, textContent]) => {
    const onclick = () => {
      menu.hidePopover();
      exportFigure(panel.querySelector(".js-plotly-plot"), { name, format });
    };
    return createHtmlElement("button", { type: "button", className: "dropdown-item", textContent, onclick });
  });
  const onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    items.at((items.indexOf(event.target) + step) % items.length).focus();
  };
  const menu = createParentElement("div", { className: "dropdown-menu show", onkeydown }, ...items);
  showPopup(menu, button);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-export]");
  if (!button || button.popoverTargetElement?.matches(":popover-open")) return; // the default action closes an open menu
  event.preventDefault();
  showExportMenu(button);
});
