// The table of groups on the Annotate page: its boxes choose groups, and its swatches set colours.

// The URL is read at the click, so that quick clicks add up even if the page has not been rendered in between.
document.addEventListener("click", ({ target }) => {
  const name = target.closest("[data-choose-group]")?.dataset.chooseGroup;
  if (name === undefined) return;
  const chosenNames = new Set(new URLSearchParams(location.search).getAll("chosen").filter(Boolean));
  if (!chosenNames.delete(name)) chosenNames.add(name);
  navigate({ chosen: [...chosenNames] });
});

// A colour input fires "change" once, when its picker closes.
document.addEventListener("change", ({ target }) => {
  const request = target.closest("[data-colour-request]")?.dataset.colourRequest;
  if (request) runAction("choose-colour", { ...JSON.parse(request), colour: target.value });
});
