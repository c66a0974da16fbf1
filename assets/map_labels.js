// The texts of a map: facet titles, scale bar, colour bar and messages. They are HTML, so the theme styles them.

const MAX_SCALE_BAR_PX = 110;
const FACET_TITLE_PX = { height: 17, minWidth: 44, gap: 4, inset: 3 };
const FACET_TITLE_SUFFIX_LENGTH = 4; // stays visible, because section names often differ only in their suffix
const MAX_COLOUR_BAR_TICKS = 7;

class FacetTitles {
  element = createHtmlElement("div", { className: "map-titles" });
  #facets = [];
  #columnPitch = Infinity;

  setFacets(facets) {
    this.#facets = facets;
    const [firstX, secondX = Infinity] = [...new Set(facets.map(({ x }) => x))].sort((first, second) => first - second);
    this.#columnPitch = secondX - firstX;
    this.element.replaceChildren(...facets.map(({ title }) => createFacetTitle(title)));
  }

  /** Place each title above its facet. One that would leave the frame stays at its edge while the facet is visible. */
  placeTitles(frame) {
    const { height, minWidth, gap, inset } = FACET_TITLE_PX;
    const pitchPx = this.#columnPitch / frame.unitsPerPx;
    for (const [index, { x, y, bounds }] of this.#facets.entries()) {
      const title = this.element.children[index];
      const [centrePx, topPx] = frame.toPixel([x, y]);
      const [facetLeftPx, , facetRightPx, bottomPx] = frame.toPixelBox(bounds);
      const [leftPx, rightPx] = [Math.max(centrePx - pitchPx / 2, 0), Math.min(centrePx + pitchPx / 2, frame.width)];
      const isVisible = facetRightPx > 0 && facetLeftPx < frame.width && bottomPx > height && topPx - height < frame.height;
      title.hidden = !isVisible || rightPx - leftPx < minWidth;
      if (title.hidden) continue;
      const yPx = Math.max(topPx - height - 2, inset);
      // Symmetric about the visible part of the facet, and clear of the next column.
      const xPx = (Math.max(facetLeftPx, 0) + Math.min(facetRightPx, frame.width)) / 2;
      const widthPx = Math.max(2 * Math.min(xPx - leftPx, rightPx - xPx), minWidth) - gap;
      title.style.width = `${Math.round(widthPx)}px`;
      title.style.translate = `${Math.round(clamp(xPx - widthPx / 2, leftPx, rightPx - widthPx))}px ${Math.round(yPx)}px`;
    }
  }
}

function createFacetTitle(text) {
  const characters = [...text];
  const parts = [characters.slice(0, -FACET_TITLE_SUFFIX_LENGTH), characters.slice(-FACET_TITLE_SUFFIX_LENGTH)];
  const label = createHtmlElement("div", { className: "map-label" });
  label.append(...parts.map((part) => createHtmlElement("span", { textContent: part.join("") })));
  const title = createHtmlElement("div", { className: "map-title", hidden: true });
  title.append(label);
  return title;
}

function formatMapNumber(value) {
  const roundedValue = Number(value.toPrecision(6));
  const isTiny = roundedValue !== 0 && Math.abs(roundedValue) < 1e-4;
  return (isTiny ? roundedValue.toExponential() : roundedValue.toLocaleString("en", { maximumFractionDigits: 10 })).replace(/^-/, "−");
}

class ScaleBar {
  element = createHtmlElement("div", { className: "map-scale map-label", hidden: true });
  #bar = this.element.appendChild(createHtmlElement("i"));
  #text = this.element.appendChild(new Text());

  /** Show the longest bar of a round length. A map whose `unit` is null has none. */
  updateLength(frame, unit) {
    this.element.hidden = !unit;
    const length = floorToRoundNumber(MAX_SCALE_BAR_PX * frame.unitsPerPx);
    this.#bar.style.width = `${length / frame.unitsPerPx}px`;
    const text = unit === "µm" && length >= 1000 ? `${formatMapNumber(length / 1000)} mm` : `${formatMapNumber(length)} ${unit}`;
    if (this.#text.data !== text) this.#text.data = text;
  }
}

/** Return the multiples of a round step between two limits. */
function listTickValues([lower, upper]) {
  if (!(upper > lower)) return [lower];
  const minStep = (upper - lower) / (MAX_COLOUR_BAR_TICKS - 1);
  const powerOfTen = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].find((factor) => factor * powerOfTen >= minStep) * powerOfTen;
  const [firstIndex, lastIndex] = [Math.ceil(lower / step - 1e-9), Math.floor(upper / step + 1e-9)];
  return Array.from({ length: lastIndex - firstIndex + 1 }, (_, offset) => (firstIndex + offset) * step + 0);
}

/** Return the elements of a colour bar: its gradient, its ticks and its title. */
function createColourBarParts({ title, limits, colours }) {
  const gradient = createHtmlElement("i");
  gradient.style.background = `linear-gradient(to right, ${colours.join()})`;
  const ticks = createHtmlElement("div", { className: "map-ticks" });
  for (const value of listTickValues(limits)) {
    const tick = ticks.appendChild(createHtmlElement("span", { textContent: formatMapNumber(value) }));
    tick.style.left = `${(100 * (value - limits[0])) / (limits[1] - limits[0]) || 0}%`;
  }
  return [gradient, ticks, createHtmlElement("div", { className: "map-colour-title", textContent: title, title })];
}

class MapMessages {
  element = createHtmlElement("div", { className: "map-messages", role: "status" });
  #displayedText = "";

  showMessages(notes, errors) {
    const text = JSON.stringify([notes, errors]);
    if (text === this.#displayedText) return;
    this.#displayedText = text;
    this.element.replaceChildren(
      ...notes.map((textContent) => createHtmlElement("p", { className: "map-label", textContent })),
      ...errors.map((textContent) => createHtmlElement("p", { className: "map-label bad", textContent })),
    );
  }
}
