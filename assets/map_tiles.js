// Draws the raster layers of a map from tiles. dashboard/maps/tiles.py defines their levels, columns and rows.

const MIN_HIGH_DENSITY_PIXEL_RATIO = 1.2; // from this `devicePixelRatio` on, tiles have two pixels per CSS pixel
const LEVEL_ROUNDING = 0.3; // of a level; up to this much, a tile is enlarged instead of the next level being reduced
const MAX_SUBSTITUTE_OCTAVES = 3; // finer tiles than this would be too many to draw
const MAX_PREVIOUS_SOURCES = 2;
const STRETCH_RANGE = [0.7, 4.1]; // of the picture during a zoom; a smaller one would leave too wide a border empty
const MAX_REDRAWN_BOXES = 24; // more are drawn as one
const MAX_SHIFT_ERROR_PIXELS = 0.02;

function getTilePath(source, level, column, row) {
  return `${source.path}/${level}/${column}/${row}`;
}

/**
 * A canvas with tile layers. Where a tile is missing, it shows one of another level or of the layer's previous key.
 * A "source" is a key and a pixel ratio of a layer. Its `levels` maps those requested to their `ViewTile`, or to null.
 */
class TileCanvas {
  element = createHtmlElement("canvas", { width: 0, height: 0 });
  #scene = null;
  #layers = []; // { name, opacity, sources }, with the current source first
  #picture = null; // what the canvas holds: { origin, unitsPerPixel, unfinishedBoxes, isSmooth }, or null if nothing is reusable

  constructor() {
    this.element.addEventListener("contextrestored", () => (this.#picture = null));
  }

  releaseCanvas() {
    this.#picture = null;
    releaseCanvas(this.element);
  }

  setLayers(scene, tileLayers) {
    this.#picture = null;
    const previousLayers = scene.plane === this.#scene?.plane ? this.#layers : [];
    this.#scene = scene;
    this.#layers = tileLayers.map((layer) => ({
      ...layer,
      sources: previousLayers.find(({ name }) => name === layer.name)?.sources ?? [],
    }));
  }

  /** Return the paths of the tiles that cover `frame`, from its centre outwards. */
  listTilePaths(frame) {
    this.#updateSources();
    const level = this.#getLevel(frame);
    const side = this.#getTileSide(level);
    const [centreColumn, centreRow] = [frame.centre[0] / side - 0.5, -frame.centre[1] / side - 0.5];
    const getDistance = ([column, row]) => Math.hypot(column - centreColumn, row - centreRow);
    const indices = [];
    for (let row = Math.floor(-frame.top / side); row * side < -frame.bottom; row++) {
      for (let column = Math.floor(frame.left / side); column * side < frame.right; column++) indices.push([column, row]);
    }
    indices.sort((first, second) => getDistance(first) - getDistance(second));
    const visibleBox = [frame.left, -frame.top, frame.right, -frame.bottom].map((edge) => (edge / side) * this.#scene.tileSizePx);
    const sources = this.#layers.map((layer) => layer.sources[0]);
    const viewTiles = sources.map((source) => this.#updateViewTile(source, level, visibleBox, indices));
    const squarePaths = indices.flatMap(([column, row]) => {
      const box = intersectBoxes([column, row, column + 1, row + 1].map((index) => index * this.#scene.tileSizePx), visibleBox);
      return sources.filter((_, index) => !viewTiles[index]?.containsBox(box)).map((source) => getTilePath(source, level, column, row));
    });
    return [...viewTiles.filter((tile) => tile?.getOverlap(visibleBox)).map((tile) => tile.path), ...squarePaths];
  }

  /** Return the view tile of a source at `level`, if any. A new one is made when most of the view has no tiles. */
  #updateViewTile(source, level, visibleBox, indices) {
    let viewTile = source.levels.get(level) ?? null;
    const loadedCount = indices.filter(([column, row]) => tileStore.getTile(getTilePath(source, level, column, row))).length;
    if (loadedCount < indices.length / 3 && !(viewTile?.getOverlap(visibleBox) >= MIN_VIEW_TILE_OVERLAP)) {
      const candidate = new ViewTile(source, level, visibleBox);
      viewTile = candidate.isWithinLimits ? candidate : null;
    }
    source.levels.set(level, viewTile);
    return viewTile;
  }

  /** Let the tiles that another canvas requests for the same layers substitute for missing ones. */
  addSubstitutes(otherCanvas) {
    for (const { sources: [source] } of this.#layers) {
      const otherSource = otherCanvas.#layers.find(({ sources }) => sources[0]?.path === source.path)?.sources[0];
      for (const [level, viewTile] of otherSource?.levels ?? []) if (!source.levels.has(level)) source.levels.set(level, viewTile);
    }
  }

  /**
   * Draw all layers. Returns whether no tile is missing, and the messages of the tiles that failed.
   * After `isZooming`, the caller must draw once more, because the picture may be stretched or lack interpolation.
   */
  drawLayers(frame, { isZooming = false } = {}) {
    this.#updateSources();
    if (isZooming && this.#transformPicture(frame)) return { isComplete: false, errors: [] };
    this.element.style.transform = "";
    const level = this.#getLevel(frame);
    const { context, boxes, origin, unitsPerPixel, isReused } = this.#prepareBoxes(frame);
    const isSmooth = isReused || !isZooming; // without a GPU, interpolation takes longer than a frame
    context.imageSmoothingEnabled = isSmooth;
    const [errors, unfinishedBoxes, incompleteLayers] = [new Set(), [], new Set()];
    for (const box of boxes) {
      const target = { context, origin, unitsPerPixel, errors, unfinishedBoxes: [] };
      context.clearRect(box[0], box[1], box[2] - box[0], box[3] - box[1]);
      for (const layer of this.#layers) if (!this.#drawLayer(target, box, layer, level)) incompleteLayers.add(layer);
      if (target.unfinishedBoxes.length) unfinishedBoxes.push(getBoundingBox(target.unfinishedBoxes));
    }
    for (const layer of this.#layers) if (!incompleteLayers.has(layer)) layer.sources.length = 1;
    this.#picture = { origin, unitsPerPixel, unfinishedBoxes, isSmooth };
    return { isComplete: !incompleteLayers.size, errors: [...errors] };
  }

  /** Let the compositor stretch the picture to `frame`, which costs no drawing. Returns whether that suffices. */
  #transformPicture(frame) {
    if (!this.#picture) return false;
    const [[pixelRatio], { origin, unitsPerPixel }] = [getCanvasSize(frame), this.#picture];
    const scale = (unitsPerPixel * pixelRatio) / frame.unitsPerPx;
    if (scale < STRETCH_RANGE[0] || scale > STRETCH_RANGE[1]) return false;
    const [xPx, yPx] = frame.toPixel([-origin[0] * unitsPerPixel, origin[1] * unitsPerPixel]);
    this.element.style.transform = `translate(${xPx}px, ${yPx}px) scale(${scale})`;
    return true;
  }

  /**
   * Return the context and the boxes that must be drawn, each [x0, y0, x1, y1] in canvas pixels. After a pan by whole
   * pixels the picture is shifted, so these are only the uncovered edges and the parts whose tiles were missing.
   */
  #prepareBoxes(frame) {
    const [pixelRatio, width, height] = getCanvasSize(frame);
    const [unitsPerPixel, picture] = [frame.unitsPerPx / pixelRatio, this.#picture];
    const origin = [-frame.left / unitsPerPixel, frame.top / unitsPerPixel];
    const shift = origin.map((pixel, axis) => pixel - (picture?.origin[axis] ?? 0));
    const [dx, dy] = shift.map(Math.round);
    const isReused =
      Boolean(picture?.isSmooth) &&
      this.element.width === width &&
      this.element.height === height &&
      Math.abs(picture.unitsPerPixel / unitsPerPixel - 1) < 1e-9 &&
      Math.hypot(shift[0] - dx, shift[1] - dy) < MAX_SHIFT_ERROR_PIXELS;
    if (!isReused) return { context: prepareCanvas(this.element, frame), boxes: [[0, 0, width, height]], origin, unitsPerPixel, isReused };

    const context = this.element.getContext("2d");
    if (dx || dy) {
      Object.assign(context, { globalAlpha: 1, globalCompositeOperation: "copy" }).drawImage(this.element, dx, dy);
      context.globalCompositeOperation = "source-over";
    }
    const edges = [[0, 0, dx, height], [width + dx, 0, width, height], [0, 0, width, dy], [0, height + dy, width, height]];
    const boxes = [...edges, ...picture.unfinishedBoxes.map(([x0, y0, x1, y1]) => [x0 + dx, y0 + dy, x1 + dx, y1 + dy])]
      .map(([x0, y0, x1, y1]) => [Math.max(x0, 0), Math.max(y0, 0), Math.min(x1, width), Math.min(y1, height)])
      .filter(([x0, y0, x1, y1]) => x0 < x1 && y0 < y1);
    const shiftedOrigin = [picture.origin[0] + dx, picture.origin[1] + dy];
    return { context, boxes: boxes.length > MAX_REDRAWN_BOXES ? [getBoundingBox(boxes)] : boxes, origin: shiftedOrigin, unitsPerPixel, isReused };
  }

  /** Draw one layer within `box`, with substitutes for its missing tiles. Returns whether it needed none. */
  #drawLayer(target, box, layer, level) {
    target.context.globalAlpha = layer.opacity;
    let gaps = this.#drawTiles(target, box, layer.sources[0], level);
    if (!gaps.length) return true;
    target.unfinishedBoxes.push(...gaps);
    // During an outage the previous colours would stay, beside a legend that no longer describes them.
    if (tileStore.isOffline) layer.sources.length = 1;
    for (const [source, substituteLevel] of this.#listSubstitutes(layer, level)) {
      gaps = gaps.flatMap((gap) => this.#drawTiles(target, gap, source, substituteLevel));
    }
    return false;
  }

  #updateSources() {
    const pixelRatio = devicePixelRatio >= MIN_HIGH_DENSITY_PIXEL_RATIO ? 2 : 1;
    for (const layer of this.#layers) {
      const path = `${layer.key}/${pixelRatio}`;
      if (layer.sources[0]?.path === path) continue;
      this.#picture = null;
      const source = layer.sources.find((other) => other.path === path) ?? { path, pixelRatio, levels: new Map() };
      // The oldest sources are retained, because the first of them was complete.
      layer.sources = [source, ...layer.sources.filter((other) => other !== source).slice(-MAX_PREVIOUS_SOURCES)];
    }
  }

  #getLevel(frame) {
    return Math.ceil(-this.#scene.levelsPerOctave * Math.log2(frame.unitsPerPx) - LEVEL_ROUNDING) + 0; // never -0
  }

  #getTileSide(level) {
    return this.#scene.tileSizePx * 2 ** (-level / this.#scene.levelsPerOctave);
  }

  /** Return [source, level] pairs, from the most to the least similar to the current source at `level`. */
  #listSubstitutes({ sources }, level) {
    const maxLevel = level + MAX_SUBSTITUTE_OCTAVES * this.#scene.levelsPerOctave;
    return sources
      .flatMap((source) => [...source.levels.keys()].map((sourceLevel) => [source, sourceLevel]))
      .filter(([source, sourceLevel]) => sourceLevel <= maxLevel && (source !== sources[0] || sourceLevel !== level))
      .sort(([, first], [, second]) => Math.abs(first - level) - Math.abs(second - level));
  }

  /** Draw the loaded tiles within `box`, and return the boxes that they do not cover. */
  #drawTiles(target, box, source, level) {
    const scale = this.#getTileSide(level) / this.#scene.tileSizePx / target.unitsPerPixel;
    const boxes = source.levels.get(level)?.drawPart(target, box, scale) ?? [box];
    return boxes.flatMap((remainingBox) => this.#drawSquareTiles(target, remainingBox, source, level));
  }

  /** Edges are whole pixels, so that translucent tiles neither overlap nor leave a seam. */
  #drawSquareTiles({ context, origin, unitsPerPixel, errors, unfinishedBoxes }, box, source, level) {
    const sidePixels = this.#getTileSide(level) / unitsPerPixel;
    const gaps = [];
    let hasTiles = false;
    for (const row of splitIntoTiles(box[1], box[3], origin[1], sidePixels)) {
      for (const column of splitIntoTiles(box[0], box[2], origin[0], sidePixels)) {
        const tile = tileStore.getTile(getTilePath(source, level, column.index, row.index));
        hasTiles ||= Boolean(tile);
        const tileBox = [column.start, row.start, column.start + column.length, row.start + row.length];
        if (!tile) gaps.push(tileBox);
        else if (tile.error) {
          errors.add(tile.error);
          unfinishedBoxes.push(tileBox);
        } else if (tile.bitmap) {
          const sourceBox = [column.offset, row.offset, column.fraction, row.fraction].map((part) => part * tile.bitmap.width);
          context.drawImage(tile.bitmap, ...sourceBox, column.start, row.start, column.length, row.length);
        }
      }
    }
    return hasTiles ? gaps : [box];
  }
}

function getBoundingBox(boxes) {
  return [Math.min, Math.min, Math.max, Math.max].map((select, index) => select(...boxes.map((box) => box[index])));
}

/**
 * Split the pixels from `start` to `end` of one axis among tiles of `sidePixels`, of which tile 0 begins at `origin`.
 * `offset` and `fraction` locate each part within its tile, as fractions of the tile's side.
 */
function splitIntoTiles(start, end, origin, sidePixels) {
  const getEdge = (index) => Math.round(origin + index * sidePixels);
  const parts = [];
  for (let index = Math.floor((start - origin) / sidePixels); getEdge(index) < end; index++) {
    const [tileStart, tileEnd] = [getEdge(index), getEdge(index + 1)];
    const partStart = Math.max(start, tileStart);
    const length = Math.min(end, tileEnd) - partStart;
    const tileLength = tileEnd - tileStart;
    if (length > 0) parts.push({ index, start: partStart, length, offset: (partStart - tileStart) / tileLength, fraction: length / tileLength });
  }
  return parts;
}
