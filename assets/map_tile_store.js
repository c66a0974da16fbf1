// Requests for tiles, and the cache of decoded tiles that all maps share. A tile is named by its path below _tiles/.

const MAX_TILE_CACHE_BYTES = 128 * 2 ** 20; // an evicted tile is read again from the browser's HTTP cache
const TILE_ENTRY_BYTES = 2 ** 12; // bounds the number of empty tiles
const MAX_TILE_REQUESTS = 5; // a browser opens six connections, and one must remain for pages and actions
const MAX_EMPTY_TILE_PX = 16;
const TILE_RETRY_DELAY_MS = { minimum: 500, maximum: 4000 };
const KEY_RENEWAL_TIMEOUT_MS = 10000;
const RETRYABLE_TILE_STATUSES = [401, 429]; // after 401, session.js reloads the page
const EXPIRED_KEY_STATUS = 410;

class TileStore {
  /** Whether the last request found the server unreachable. */
  isOffline = false;
  #tiles = new Map(); // path -> { bitmap, error, byteCount }, least recently used first; an empty tile has no bitmap
  #byteCount = 0;
  #requests = new Map(); // path -> AbortController
  #requiredPaths = new Set(); // in the order in which they are requested
  #listeners = new Map(); // listener -> the lists of paths that it requires, by priority
  #retryTimer = null; // no request starts while it runs
  #retryDelayMs = TILE_RETRY_DELAY_MS.minimum;
  #renewalTimer = null; // likewise, while a render registers the keys again
  #areKeysRenewed = false; // by a render, with no tile loaded since

  constructor() {
    document.addEventListener("nichelens:rendered", () => this.#handleRendered());
  }

  /** Return a loaded or failed tile, or undefined. */
  getTile(path) {
    const tile = this.#tiles.get(path);
    if (tile) {
      this.#tiles.delete(path);
      this.#tiles.set(path, tile);
    }
    return tile;
  }

  /**
   * Replace the tiles that `listener` requires. They are loaded and never evicted, and other requests are aborted.
   * `listener(isComplete)` is called when one of them arrives, or when the state of the store changes.
   */
  requireTiles(listener, visiblePaths, overviewPaths) {
    if (visiblePaths.length || overviewPaths.length) this.#listeners.set(listener, [visiblePaths, overviewPaths]);
    else this.#listeners.delete(listener);
    const pathLists = [...this.#listeners.values()];
    this.#requiredPaths = new Set([0, 1].flatMap((priority) => pathLists.flatMap((lists) => lists[priority])));
    for (const [path, controller] of this.#requests) {
      if (this.#requiredPaths.has(path)) continue;
      controller.abort();
      this.#requests.delete(path);
    }
    this.#startRequests();
  }

  get byteCount() {
    return this.#byteCount;
  }

  #startRequests() {
    if (this.#retryTimer || this.#renewalTimer) return;
    for (const path of this.#requiredPaths) {
      if (this.#requests.size >= MAX_TILE_REQUESTS) return;
      if (!this.#tiles.has(path) && !this.#requests.has(path)) this.#loadTile(path);
    }
  }

  async #loadTile(path) {
    const controller = new AbortController();
    this.#requests.set(path, controller);
    const tile = await fetchTile(path, controller.signal);
    if (controller.signal.aborted) return tile.bitmap?.close();
    this.#requests.delete(path);
    if (this.isOffline !== Boolean(tile.isOffline)) {
      this.isOffline = !this.isOffline;
      this.#notifyAll();
    }
    if (tile.isOffline || RETRYABLE_TILE_STATUSES.includes(tile.status)) this.#pauseRequests();
    else if (tile.status === EXPIRED_KEY_STATUS) this.#handleExpiredKey();
    else this.#storeTile(path, tile);
    this.#startRequests();
  }

  #storeTile(path, { bitmap, error }) {
    const byteCount = TILE_ENTRY_BYTES + (bitmap ? 4 * bitmap.width * bitmap.height : 0);
    this.#tiles.set(path, { bitmap, error, byteCount });
    this.#byteCount += byteCount;
    for (const cachedPath of this.#tiles.keys()) {
      if (this.#byteCount <= MAX_TILE_CACHE_BYTES) break;
      if (!this.#requiredPaths.has(cachedPath)) this.#evictTile(cachedPath);
    }
    this.#retryDelayMs = TILE_RETRY_DELAY_MS.minimum;
    this.#areKeysRenewed = false;
    for (const [listener, pathLists] of this.#listeners) {
      const paths = pathLists.find((list) => list.includes(path));
      if (paths) listener(paths.every((requiredPath) => this.#tiles.has(requiredPath)));
    }
  }

  #evictTile(path) {
    const { bitmap, byteCount } = this.#tiles.get(path);
    bitmap?.close();
    this.#tiles.delete(path);
    this.#byteCount -= byteCount;
  }

  /** Start no request for a time that doubles with each consecutive failure. */
  #pauseRequests() {
    if (this.#retryTimer) return;
    this.#retryTimer = setTimeout(() => {
      this.#retryTimer = null;
      this.#startRequests();
    }, this.#retryDelayMs);
    this.#retryDelayMs = Math.min(2 * this.#retryDelayMs, TILE_RETRY_DELAY_MS.maximum);
  }

  /** Rendering the page registers its layers again. If that did not help, the next attempt is delayed. */
  #handleExpiredKey() {
    if (this.#renewalTimer || this.#retryTimer) return;
    if (this.#areKeysRenewed) {
      this.#areKeysRenewed = false;
      return this.#pauseRequests();
    }
    this.#areKeysRenewed = true;
    this.#renewalTimer = setTimeout(() => this.#handleRendered(), KEY_RENEWAL_TIMEOUT_MS);
    requestRender({ isBackground: true });
  }

  /** Resume, and request failed tiles again: an attachment may have been repaired. A poll for a job is too frequent. */
  #handleRendered() {
    clearTimeout(this.#renewalTimer);
    this.#renewalTimer = null;
    if (!("waiting" in document.body.dataset)) {
      for (const [path, { error }] of this.#tiles) if (error) this.#evictTile(path);
    }
    this.#startRequests();
  }

  #notifyAll() {
    for (const listener of this.#listeners.keys()) listener(true);
  }
}

/** Resolve to { bitmap }, to {} for an empty tile, to { status, error }, or to { isOffline: true }. */
async function fetchTile(path, signal) {
  let response, content;
  try {
    response = await fetch(`_tiles/${path}`, { signal });
    content = await response.blob();
  } catch {
    return { isOffline: true };
  }
  try {
    if (!response.ok) return { status: response.status, error: JSON.parse(await content.text()).error };
    const bitmap = await createImageBitmap(content);
    if (bitmap.width > MAX_EMPTY_TILE_PX) return { bitmap };
    bitmap.close();
    return {};
  } catch {
    return { status: response.status, error: `A part of the map could not be read (HTTP ${response.status}).` };
  }
}

const tileStore = new TileStore();
