// The tooltip of the cell under the pointer, which the server finds among all cells.

const HOVER_DELAY_MS = 140;
const TOOLTIP_OFFSET_PX = 14;
const TOOLTIP_MARGIN_PX = 8; // minimum distance from the edge of the window

const hoverTooltip = createHtmlElement("dl", { className: "hover-tooltip", hidden: true });
let hoverTimer = null;

/** Show the [label, value] pairs of a cell beside the pointer. */
function showHoverTooltip(entries, { clientX, clientY }) {
  hoverTooltip.replaceChildren(
    ...entries.flatMap(([label, value]) => [
      createHtmlElement("dt", { textContent: label }),
      createHtmlElement("dd", { textContent: value }),
    ]),
  );
  hoverTooltip.hidden = false;
  document.body.append(hoverTooltip);
  const maxLeft = innerWidth - hoverTooltip.offsetWidth - TOOLTIP_MARGIN_PX;
  const maxTop = innerHeight - hoverTooltip.offsetHeight - TOOLTIP_MARGIN_PX;
  hoverTooltip.style.left = `${Math.min(clientX + TOOLTIP_OFFSET_PX, maxLeft)}px`;
  hoverTooltip.style.top = `${Math.min(clientY + TOOLTIP_OFFSET_PX, maxTop)}px`;
}

function hideHoverTooltip() {
  clearTimeout(hoverTimer);
  hoverTimer = null;
  hoverTooltip.hidden = true;
}

/** Ask for the cell under the pointer once it rests. */
function scheduleHover(viewer, event) {
  hideHoverTooltip();
  if (event.buttons) return;
  const timer = setTimeout(async () => {
    const { data: entries } = await postAction("hover", viewer.describePointer(viewer.getEventPixel(event)));
    if (entries && timer === hoverTimer) showHoverTooltip(entries, event);
  }, HOVER_DELAY_MS);
  hoverTimer = timer;
}
