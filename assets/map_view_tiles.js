// A view tile covers exactly the visible area of one layer. After a zoom or a change of colours it replaces about nine
// square tiles, which would have more than twice as many pixels. Later pans add square tiles around it.

const VIEW_TILE_MARGIN_PX = 3; // around the visible area; it absorbs the rounding of edges to canvas pixels
const [MAX_VIEW_TILE_PIXELS, MAX_VIEW_TILE_SIDE_PX] = [2 ** 22, 2 ** 14]; // as in dashboard/maps/tiles.py
const MIN_VIEW_TILE_OVERLAP = 0.25; // of the visible area; with less, a view tile may be replaced

/** Its `box` is [x0, y0, x1, y1] in the CSS pixels of its level, counted right and down from the plane's origin. */
class ViewTile {
  constructor(source, level, visibleBox) {
    this.box = visibleBox.map((edge, index) => Math.round(edge) + (index < 2 ? -VIEW_TILE_MARGIN_PX : VIEW_TILE_MARGIN_PX));
    const [x0, y0, x1, y1] = this.box;
    this.path = `${source.path}/${level}/${x0},${x1 - x0}/${y0},${y1 - y0}`;
    const hasValidSides = [x1 - x0, y1 - y0].every((side) => side > MAX_EMPTY_TILE_PX && side <= MAX_VIEW_TILE_SIDE_PX);
    this.isWithinLimits = hasValidSides && getBoxArea(this.box) * source.pixelRatio ** 2 <= MAX_VIEW_TILE_PIXELS;
  }

  getOverlap(visibleBox) {
    return getBoxArea(intersectBoxes(this.box, visibleBox)) / getBoxArea(visibleBox);
  }

  containsBox(box) {
    const margin = VIEW_TILE_MARGIN_PX - 1;
    return box.every((edge, index) => (index < 2 ? edge >= this.box[index] + margin : edge <= this.box[index] - margin));
  }

  /** Draw the part within `box`, at `scale` canvas pixels for each of its own, and return the boxes that remain. */
  drawPart({ context, origin, errors, unfinishedBoxes }, box, scale) {
    const tile = tileStore.getTile(this.path);
    const edges = this.box.map((edge, index) => Math.round(origin[index % 2] + edge * scale));
    const part = intersectBoxes(edges, box);
    if (!tile || !getBoxArea(part)) return [box];
    const [x0, y0, x1, y1] = part;
    if (tile.error) {
      errors.add(tile.error);
      unfinishedBoxes.push(part);
    } else if (tile.bitmap) {
      const [xFactor, yFactor] = [tile.bitmap.width / (edges[2] - edges[0]), tile.bitmap.height / (edges[3] - edges[1])];
      const sourceBox = [(x0 - edges[0]) * xFactor, (y0 - edges[1]) * yFactor, (x1 - x0) * xFactor, (y1 - y0) * yFactor];
      context.drawImage(tile.bitmap, ...sourceBox, x0, y0, x1 - x0, y1 - y0);
    }
    const [left, top, right, bottom] = box;
    return [[left, top, right, y0], [left, y1, right, bottom], [left, y0, x0, y1], [x1, y0, right, y1]].filter(getBoxArea);
  }
}

function intersectBoxes(first, second) {
  return first.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, second[index]));
}

function getBoxArea([x0, y0, x1, y1]) {
  return Math.max(x1 - x0, 0) * Math.max(y1 - y0, 0);
}
