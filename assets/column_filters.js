// The popup behind the filter button of a table's column. It only writes the URL: the server parses and applies filters.
// `components/column_filters.py` puts the column's kind, choices and current filters into the column's `context`.

const NUMBER_OPERATORS = { "<": "<", "<=": "≤", ">": ">", ">=": "≥", "=": "=", "!=": "≠" };
const TEXT_OPERATORS = {
  contains: "Contains",
  "=": "Is exactly",
  "starts with": "Starts with",
  "does not contain": "Does not contain",
  "!=": "Is not",
};
const MIN_SEARCHABLE_CHOICES = 12;

function quoteFilterText(text) {
  return /^[\w.+%-]+$/.test(text) ? text : `"${text.replaceAll('"', '""')}"`;
}

function createCheckbox(label, checked) {
  const input = createHtmlElement("input", { type: "checkbox", className: "form-check-input", checked });
  return { input, label: createParentElement("label", { title: label }, input, label) };
}

/** Return a line with a choice among `operators`, an input and a unit. */
function createConditionLine(operators, operator, inputProperties, unit = "") {
  const options = Object.entries(operators).map(([value, label]) => new Option(label, value, false, value === operator));
  const select = createParentElement("select", { className: "form-select form-select-sm", ariaLabel: "Operator" }, ...options);
  const input = createHtmlElement("input", { className: "form-control form-control-sm", ariaLabel: "Value", ...inputProperties });
  return { select, input, line: createParentElement("div", { className: "condition" }, select, input, unit) };
}

// Each of these returns the popup's `elements`, and `readFilters`, which returns the filters that they describe.
const FILTER_FORM_BUILDERS = {
  number({ operand, filters, isPercentage, isSigned, defaultOperator, example }) {
    const unit = isPercentage ? "%" : "";
    const secondOperator = (filters[0]?.operator ?? defaultOperator).startsWith("<") ? ">" : "<";
    const lines = Array.from({ length: Math.max(2, filters.length) }, (_, index) => {
      const { operator = index ? secondOperator : defaultOperator, values = [] } = filters[index] ?? {};
      const properties = { type: "number", step: "any", value: values[0] ?? "", placeholder: index ? "" : example };
      return createConditionLine(NUMBER_OPERATORS, operator, properties, unit);
    });
    const absolute = createCheckbox("Absolute value", filters.some(({ isAbsolute }) => isAbsolute));
    absolute.label.hidden = !isSigned && !absolute.input.checked;
    const getOperand = () => (absolute.input.checked ? `abs(${operand})` : operand);
    return {
      elements: [...lines.map(({ line }) => line), absolute.label],
      readFilters: () =>
        lines.filter(({ input }) => input.value).map(({ select, input }) => `${getOperand()} ${select.value} ${input.value}${unit}`),
    };
  },

  text({ operand, filters }) {
    const { operator = "contains", values = [] } = filters[0] ?? {};
    const value = values.map((text) => (text.includes(",") ? `"${text}"` : text)).join(", ");
    const properties = { value, placeholder: "Separate several with commas" };
    const { select, input, line } = createConditionLine(TEXT_OPERATORS, operator, properties);
    line.classList.add("vertical");
    const readFilters = () => {
      const texts = [...input.value.matchAll(/"([^"]+)"|[^,\s][^,]*/g)].map(([text, quotedText]) => quotedText ?? text.trim());
      return texts.length ? [`${operand} ${select.value} ${texts.map(quoteFilterText).join(", ")}`] : [];
    };
    return { elements: [line], readFilters };
  },

  category({ operand, choices, checkedChoices }) {
    const boxes = choices.toSorted(new Intl.Collator("en", { numeric: true }).compare).map((choice) => ({ choice, ...createCheckbox(choice || "(empty)", checkedChoices.includes(choice)) }));
    const all = createCheckbox("All", false);
    const list = createParentElement("div", { className: "choices" }, ...boxes.map(({ label }) => label));
    const listVisibleBoxes = () => boxes.filter(({ label }) => !label.hidden);
    const updateAllCheckbox = () => {
      const checkedStates = listVisibleBoxes().map(({ input }) => input.checked);
      all.input.checked = !checkedStates.includes(false);
      all.input.setCustomValidity(checkedStates.includes(true) ? "" : "Choose at least one value.");
    };
    list.onchange = updateAllCheckbox;
    all.input.onchange = () => {
      for (const { input } of listVisibleBoxes()) input.checked = all.input.checked;
      updateAllCheckbox();
    };
    const search = createHtmlElement("input", { type: "search", className: "form-control form-control-sm", placeholder: "Find" });
    search.hidden = boxes.length < MIN_SEARCHABLE_CHOICES;
    search.oninput = () => {
      for (const { choice, label } of boxes) label.hidden = !choice.toLowerCase().includes(search.value.toLowerCase());
      updateAllCheckbox();
    };
    updateAllCheckbox();
    const readFilters = () => {
      // As in a spreadsheet, the choices that the search hides are left out.
      const groups = Object.groupBy(boxes, ({ input, label }) => (input.checked && !label.hidden ? "included" : "excluded"));
      const { included = [], excluded = [] } = groups;
      if (!excluded.length) return [];
      const [operator, listed] = included.length <= excluded.length ? ["=", included] : ["!=", excluded];
      return [`${operand} ${operator} ${listed.map(({ choice }) => quoteFilterText(choice)).join(", ")}`];
    };
    return { elements: [search, all.label, list], readFilters };
  },
};

/** An AG Grid filter component that passes every row. */
class ColumnFilter {
  init({ api, column }) {
    api.setGridOption("popupParent", document.body); // a short grid would clip the popup
    this.column = column;
    this.form = createHtmlElement("form", { className: "column-filter" });
    this.#fillForm(); // the grid measures the popup before `afterGuiAttached`
  }

  afterGuiAttached({ hidePopup } = {}) {
    this.hidePopup = hidePopup;
    this.#fillForm();
    this.form.querySelector("input:not([hidden])").focus({ preventScroll: true });
  }

  #fillForm() {
    const { context, headerName } = this.column.getColDef();
    const { elements, readFilters } = FILTER_FORM_BUILDERS[context.kind](context);
    const applyFilters = (filters) => {
      this.hidePopup?.();
      navigate({ [context.parameter]: [...context.otherFilters, ...filters] });
    };
    const buttons = [
      createHtmlElement("button", { type: "submit", className: "btn btn-sm btn-primary", textContent: "Apply" }),
      createHtmlElement("button", { type: "button", className: "btn btn-sm btn-quiet", textContent: "Clear", onclick: () => applyFilters([]) }),
    ];
    this.form.onsubmit = (event) => {
      event.preventDefault();
      applyFilters(readFilters());
    };
    const title = createHtmlElement("strong", { textContent: headerName });
    this.form.replaceChildren(title, ...elements, createParentElement("div", { className: "inline" }, ...buttons));
  }

  getGui() {
    return this.form;
  }

  isFilterActive() {
    return false;
  }

  doesFilterPass() {
    return true;
  }

  getModel() {
    return null;
  }

  setModel() {}
}
