// Keyboard and full-screen handling for the slides of a story, and the export of its handout and figures.

const KEYBOARD_INPUT_SELECTOR = "input, textarea, select, .ag-root, .anchored-popup, .dash-dropdown-wrapper";

function isShowingSlide() {
  return new URLSearchParams(location.search).has("showing");
}

/** Click the button whose `data-key` is the pressed key. */
function handleShortcutKey(event) {
  if (event.target.closest(KEYBOARD_INPUT_SELECTOR) || event.altKey || event.metaKey) return;
  const buttons = [...document.querySelectorAll("[data-key]")];
  buttons.find((button) => button.dataset.key === event.key)?.click();
}

/** Close each open popup after a click outside it, or on any button. */
function closePopups(clickTarget) {
  for (const popup of document.querySelectorAll(".popup[open]")) {
    if (!popup.contains(clickTarget) || clickTarget.closest("[data-click]")) popup.open = false;
  }
}

/** Download a story's handout, or the journal figure that the page shows, in the format that the button's value names. */
async function exportStory(button) {
  commitSettings();
  const query = new URLSearchParams(location.search);
  const request = pageState.hasUnrenderedSettings
    ? { story: query.get("story"), figure: query.get("figure") }
    : { story: button.dataset.story, figure: button.dataset.figure };
  await saveFormEdits();
  const action = "figure" in button.dataset ? "download-story-figure" : "story-handout";
  await saveExportedFile(postAction(action, { ...request, format: button.value }));
}

document.addEventListener("keydown", handleShortcutKey);

// A choice in a form of the journal figure is saved at once, so that the preview follows it.
document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-autosave] select")) saveFormEdits();
});

document.addEventListener("nichelens:rendered", () => {
  if (document.fullscreenElement && !isShowingSlide()) document.exitFullscreen();
});

// In full-screen mode the browser consumes the Escape key, so leaving that mode also leaves the story.
document.addEventListener("fullscreenchange", () => {
  if (!document.fullscreenElement && isShowingSlide()) document.querySelector("[data-key=Escape]")?.click();
});

document.addEventListener("click", ({ target }) => {
  // If the browser refuses full-screen mode, the slides are shown in the window.
  if (target.closest("[data-full-screen]")) document.documentElement.requestFullscreen?.().catch(() => {});
  closePopups(target);
  const exportButton = target.closest("[data-story]");
  if (exportButton) exportStory(exportButton);
});
