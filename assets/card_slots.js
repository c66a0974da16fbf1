// Draws a plot or a table in each slot, from the JSON in its attribute `data-content`. Slots in the window come first.
// The others follow when they are scrolled into it, or one by one after a delay, so that keyboard focus and text search
// reach them too. Dash renders only the empty slot.

const OFFSCREEN_MOUNT_DELAY_MS = 600;
const MIN_SCRIPT_RETRY_DELAY_MS = 500;
const MAX_SCRIPT_RETRY_DELAY_MS = 8000;
// By the `type` in the id of a slot. A view has `setContent`, which may be asynchronous, and `dispose`.
const SLOT_VIEW_FACTORIES = { graph: (slot) => new PlotView(slot), table: (slot) => new TableView(slot) };

const slotElements = document.getElementsByClassName("card-slot");
const mountedSlots = new Map(); // slot -> { view, content, isDrawn }
const scriptRequests = new Map(); // URL -> promise
const slotObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) drawSlot(target);
});
let offscreenMountTimer = null;

/** Resolve when the library at `src` is loaded. */
function loadScript(src) {
  if (!scriptRequests.has(src)) scriptRequests.set(src, new Promise((resolve) => requestScript(src, resolve)));
  return scriptRequests.get(src);
}

/** Request `src` until it loads, so that the cards appear after an outage of the server. */
function requestScript(src, onload, retryDelayMs = MIN_SCRIPT_RETRY_DELAY_MS) {
  const onerror = ({ target }) => {
    target.remove();
    setTimeout(requestScript, retryDelayMs, src, onload, Math.min(2 * retryDelayMs, MAX_SCRIPT_RETRY_DELAY_MS));
  };
  document.head.append(createHtmlElement("script", { src, onload, onerror }));
}

async function drawSlot(slot) {
  if (!slot?.isConnected) return;
  if (!mountedSlots.has(slot)) mountedSlots.set(slot, { view: SLOT_VIEW_FACTORIES[JSON.parse(slot.id).type](slot) });
  const [state, { content }] = [mountedSlots.get(slot), slot.dataset];
  if (state.content === content) return;
  Object.assign(state, { content, isDrawn: false });
  await state.view.setContent(JSON.parse(content));
  if (state.content === content) state.isDrawn = true;
}

function listEmptySlots() {
  return [...slotElements].filter((slot) => !mountedSlots.has(slot));
}

/** Dispose of the views of removed slots, update those of the others, and observe the empty slots. */
function updateSlots() {
  for (const [slot, { view }] of mountedSlots) {
    if (slot.isConnected) {
      drawSlot(slot);
    } else {
      view.dispose();
      mountedSlots.delete(slot);
    }
  }
  slotObserver.disconnect();
  for (const slot of listEmptySlots()) slotObserver.observe(slot);
  scheduleOffscreenMount();
}

function scheduleOffscreenMount() {
  clearTimeout(offscreenMountTimer);
  if (!listEmptySlots().length) return;
  offscreenMountTimer = setTimeout(() => {
    if (!document.body.matches("[data-busy]")) drawSlot(listEmptySlots()[0]);
    scheduleOffscreenMount();
  }, OFFSCREEN_MOUNT_DELAY_MS);
}

/** Return whether the plots and tables in the window are drawn. With `mountAll`, this mounts and checks all of them. */
function areCardsDrawn({ mountAll = false } = {}) {
  if (mountAll) for (const slot of listEmptySlots()) drawSlot(slot);
  const isDrawn = (slot) => mountedSlots.get(slot)?.isDrawn && Boolean(slot.querySelector(".main-svg, .ag-header-cell"));
  const isOffscreen = (slot) => {
    const { top, bottom } = slot.getBoundingClientRect();
    return !mountAll && (top >= innerHeight || bottom <= 0);
  };
  const sentSlotCount = Object.values(pageState.digests).filter((digests) => "data-content" in digests).length;
  return slotElements.length === sentSlotCount && [...slotElements].every((slot) => isDrawn(slot) || isOffscreen(slot));
}

Object.assign(window.nichelens, { areCardsDrawn });

// Drawing mutates the content of a slot, which needs no update.
new MutationObserver((records) => {
  if (records.some(({ type, target }) => type === "attributes" || !target.closest(".card-slot"))) updateSlots();
}).observe(document.getElementById("react-entry-point"), { subtree: true, childList: true, attributeFilter: ["data-content"] });
