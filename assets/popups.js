// A menu or a small form below a button. Escape or a click on the button or elsewhere removes it.

const POPUP_MARGIN_PX = 6; // to the edges of the window

/** Show `popup` below `button`, with their right edges aligned, and focus its first control. */
function showPopup(popup, button) {
  popup.popover = "auto";
  popup.classList.add("anchored-popup");
  popup.addEventListener("toggle", ({ newState }) => newState === "closed" && popup.remove());
  button.after(popup);
  button.popoverTargetElement = popup;
  popup.showPopover({ source: button });
  const { right, bottom } = button.getBoundingClientRect();
  popup.style.left = `${Math.max(POPUP_MARGIN_PX, Math.min(right, innerWidth - POPUP_MARGIN_PX) - popup.offsetWidth)}px`;
  popup.style.top = `${Math.max(POPUP_MARGIN_PX, Math.min(bottom + 2, innerHeight - POPUP_MARGIN_PX - popup.offsetHeight))}px`;
  popup.querySelector("input:not([hidden]), button").focus({ preventScroll: true });
}
