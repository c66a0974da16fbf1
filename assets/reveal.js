// Scroll to what a click changed: the figure of a table row or of a point, the link of an export, or a new tab.

const MIN_VISIBLE_FRACTION = 0.6;

// Id of a clicked card -> ids of the cards that its last click changed.
const changedCardIds = new Map();

/** Return the ids of the cards with a new title, else of those with a new figure, which may be only a highlight. */
function findChangedCards(previousDigests) {
  // The view of a map differs after a pan, which is not the effect of the click.
  const serializeDigests = (digests) => JSON.stringify({ ...digests, "data-view": undefined });
  const changedIds = Object.keys(pageState.digests)
    .filter((key) => serializeDigests(pageState.digests[key]) !== serializeDigests(previousDigests[key]))
    .map((key) => JSON.parse(key));
  const names = changedIds.filter((id) => id.type === "graph" || id.type === "map").map((id) => id.name);
  const retitledNames = names.filter((name) => changedIds.includes(`${name}-title`));
  return (retitledNames.length ? retitledNames : names).map((name) => `${name}-panel`);
}

function isMostlyVisible(element) {
  const bounds = element.getBoundingClientRect();
  const viewport = document.getElementById("body").getBoundingClientRect();
  const visibleHeight = Math.min(bounds.bottom, viewport.bottom) - Math.max(bounds.top, viewport.top);
  return visibleHeight >= MIN_VISIBLE_FRACTION * Math.min(bounds.height, viewport.height);
}

function revealChangedCards(clickedCardId) {
  const cardIds = (changedCardIds.get(clickedCardId) ?? []).filter((id) => id !== clickedCardId);
  const cards = cardIds.map((id) => document.getElementById(id)).filter(Boolean);
  if (!cards.some(isMostlyVisible)) cards[0]?.scrollIntoView({ block: "nearest" });
}

/** Apply the URL `changes` of a click on `element`. Null repeats only the scrolling of the last click on its card. */
function navigateAndReveal(changes, element) {
  const clickedCardId = element.closest(".panel")?.id;
  if (!changes) return revealChangedCards(clickedCardId);
  const previousDigests = pageState.digests;
  navigate(changes);
  const { navigationCount } = pageState;
  const handleRendered = () => {
    if (pageState.navigationCount !== navigationCount) return;
    const cardIds = findChangedCards(previousDigests);
    if (cardIds.length) changedCardIds.set(clickedCardId, cardIds);
    requestAnimationFrame(() => revealChangedCards(clickedCardId));
  };
  document.addEventListener("nichelens:rendered", handleRendered, { once: true });
}

// The body is one scroll container for all pages, so it would keep its position when its content is replaced.
let renderedView = {};

/** Scroll to the top of the body after a change of tab or dataset, and to the link of a newly requested export. */
document.addEventListener("nichelens:rendered", () => {
  const query = new URLSearchParams(location.search);
  const view = { tabPath: `${location.pathname}#${query.get("tab")}`, dataset: query.get("dataset"), export: query.get("export") };
  const isNewTab = view.tabPath !== renderedView.tabPath || view.dataset !== renderedView.dataset;
  if (isNewTab || (view.export && view.export !== renderedView.export)) {
    document.getElementById("body")?.scrollTo({ top: 0, behavior: isNewTab ? "instant" : "auto" });
  }
  renderedView = view;
});
