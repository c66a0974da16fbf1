// Upload files in chunks, so that neither the browser nor the server holds a whole file in memory.
// The server side is dashboard/pages/datasets/transfers.py. A "file entry" is a pair of a relative path and a File.
{
  const CHUNK_BYTES = 8 * 2 ** 20;
  const MAX_ATTEMPTS = 6; // per chunk, with exponential backoff
  const BASE_RETRY_DELAY_MS = 500;
  const DATA_TARGET = "path";
  const ATTACH_TARGET = "attach"; // every other target takes one file
  const MAX_UNASKED_TISSUE_BYTES = 1e9; // above this, the user may prefer to upload only the cells

  const READABLE_SUFFIX_PATTERN = /\.(h5ad|h5mu|h5|loom|mtx|gef|gem|csv|tsv|txt|xlsx|parquet|json|geojson)(\.gz)?$/i;
  const IMAGE_SUFFIX_PATTERN = /\.(tiff?|btf|png|jpe?g|xenium)$/i;
  const TISSUE_FILE_PATTERN = /transcripts|transcript-metadata|boundaries|tx_file|polygons|(^|\/)images\//i;
  const TISSUE_ZARR_GROUP_PATTERN = /\.zarr\/(images|labels|points)\//;
  const ALIGNMENT_ARCHIVE_PATTERN = /alignment[^/]*\.zip$/i;
  const UNUSED_FILE_PATTERN = /molecule_info|feature_slice|(^|\/)(\.|analysis\/|aux_outputs\/)/i; // also hidden files

  let abortController = null; // set while an upload is running

  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const formatMegabytes = (byteCount) => Math.round(byteCount / 1e6).toLocaleString("en");
  const showError = (message) => nichelens.showToast(message, { isError: true });

  const sumBytes = (fileEntries) => fileEntries.reduce((sum, [, file]) => sum + file.size, 0);

  /** Return "cells", "tissue" (images, outlines and transcripts) or "unused" for a file among `allPaths`. */
  const classifyFile = (path, allPaths) => {
    if (!path.includes("/")) return "cells"; // the user picked this very file
    if (path.includes(".zarr/")) return TISSUE_ZARR_GROUP_PATTERN.test(path) ? "tissue" : "cells";
    const pathBelowRoot = path.slice(path.indexOf("/") + 1);
    if (UNUSED_FILE_PATTERN.test(pathBelowRoot)) return "unused";
    if (ALIGNMENT_ARCHIVE_PATTERN.test(path)) return "tissue";
    if (IMAGE_SUFFIX_PATTERN.test(path)) {
      // Xenium's z-stack is its largest file, and is read only if there is no focus image.
      const stem = path.match(/^(.*morphology)\.ome\.tif$/)?.[1];
      return stem && allPaths.values().some((other) => other.startsWith(`${stem}_focus`)) ? "unused" : "tissue";
    }
    if (!READABLE_SUFFIX_PATTERN.test(path)) return "unused";
    if (!TISSUE_FILE_PATTERN.test(pathBelowRoot)) return "cells";
    const parquetPath = path.replace(/\.csv(\.gz)?$/i, ".parquet");
    return parquetPath !== path && allPaths.has(parquetPath) ? "unused" : "tissue";
  };

  /** Return the entries to upload. For an import, ask whether a large amount of tissue data is among them. */
  const selectFiles = (target, pickedEntries) => {
    const allPaths = new Set(pickedEntries.map(([path]) => path));
    const { cells = [], tissue = [] } = Object.groupBy(pickedEntries, ([path]) => classifyFile(path, allPaths));
    const question =
      `Also upload ${formatMegabytes(sumBytes(tissue))} MB of images, outlines and transcripts? ` +
      "If you cancel, only the cells are uploaded. The rest can be attached later, on the Images tab.";
    const isOptional = target === DATA_TARGET && cells.length && sumBytes(tissue) > MAX_UNASKED_TISSUE_BYTES;
    return !isOptional || confirm(question) ? [...cells, ...tissue] : cells;
  };

  /** Send one chunk, and retry after a network error. Resolve to {} on success, or else to {error} or {message}. */
  const sendChunk = async (query, body, signal) => {
    for (let attempt = 1; ; attempt++) {
      try {
        const response = await fetch(`_upload?${new URLSearchParams(query)}`, { method: "POST", body, signal });
        if (response.ok) return await response.json();
        return { error: `The server refused the upload (${response.status} ${response.statusText}).` };
      } catch {
        if (signal.aborted) return { message: "The upload was cancelled." };
        if (attempt === MAX_ATTEMPTS) return { error: "The upload failed. Check the connection, then try again." };
        await new Promise((resolve) => setTimeout(resolve, BASE_RETRY_DELAY_MS * 2 ** attempt));
      }
    }
  };

  /** Send all files in order. Resolve to the response of the first chunk that fails, or to null. */
  const sendFiles = async (uploadId, fileEntries, reportProgress, signal) => {
    let sentBytes = 0;
    for (const [path, file] of fileEntries) {
      // An empty file still needs one request.
      for (let offset = 0; offset === 0 || offset < file.size; offset += CHUNK_BYTES) {
        const chunk = file.slice(offset, offset + CHUNK_BYTES);
        reportProgress(file.name, sentBytes);
        const response = await sendChunk({ upload_id: uploadId, name: path, offset }, chunk, signal);
        if (response.error || response.message) return response;
        sentBytes += chunk.size;
      }
    }
    return null;
  };

  /** Show a progress bar with a Cancel button. Return its element and a function that updates it. */
  const showProgressBox = (totalBytes, onCancel) => {
    const label = createElement("span");
    const bar = createElement("progress", { max: totalBytes || 1, value: 0 });
    const cancelButton = createElement("button", { className: "btn btn-sm btn-quiet", textContent: "Cancel upload" });
    cancelButton.onclick = onCancel;
    const element = createElement("div", { className: "upload-progress", role: "status" });
    element.append(label, bar, cancelButton);
    document.body.append(element);
    const reportProgress = (fileName, sentBytes) => {
      label.textContent = `${formatMegabytes(sentBytes)} of ${formatMegabytes(totalBytes)} MB · ${fileName}`;
      bar.value = sentBytes;
    };
    return { element, reportProgress };
  };

  /** Upload the readable files, then write their path on the server to the query parameter `target`. */
  const uploadFiles = async (target, pickedEntries) => {
    if (abortController) return showError("Wait for the running upload, or cancel it.");
    const fileEntries = selectFiles(target, pickedEntries);
    if (!fileEntries.length) return showError("There is no count matrix, cell table or image among these files.");
    const acceptsSeveral = target === DATA_TARGET || target === ATTACH_TARGET;
    if (!acceptsSeveral && fileEntries.length > 1) return showError("Upload only one table.");

    const totalBytes = sumBytes(fileEntries);
    const startUrl = location.href;
    abortController = new AbortController(); // before the first await, so that a concurrent call is refused
    const beginResponse = await nichelens.postAction("begin-upload", { size: totalBytes });
    if (beginResponse.error) {
      abortController = null;
      return nichelens.handleActionResponse(beginResponse);
    }
    const uploadId = beginResponse.data;

    const progressBox = showProgressBox(totalBytes, () => abortController.abort());
    const failure = await sendFiles(uploadId, fileEntries, progressBox.reportProgress, abortController.signal);
    const response = failure
      ? await nichelens.postAction("abort-upload", uploadId)
      : await nichelens.postAction("end-upload", { upload_id: uploadId, target });
    progressBox.element.remove();
    abortController = null;

    // Return to the page on which the upload began, if the user has left it.
    const redirect = response.error || startUrl === location.href ? null : startUrl;
    nichelens.handleActionResponse(failure ?? { ...response, redirect });
  };

  /** Resolve to the file entries of a dropped FileSystemEntry, recursively. */
  const listDroppedFiles = async (entry) => {
    if (entry.isFile) {
      const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
      return [[entry.fullPath.slice(1), file]];
    }
    const reader = entry.createReader();
    const batches = [];
    while (true) {
      // readEntries returns the children in batches, and an empty batch at the end.
      const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
      if (!children.length) return batches.flat(2);
      batches.push(await Promise.all(children.map(listDroppedFiles)));
    }
  };

  const handlePickerClick = (event) => {
    const inputKind = event.target.closest("[data-pick]")?.dataset.pick;
    if (!inputKind) return;
    const target = event.target.closest("[data-upload]").dataset.upload;
    const input = createElement("input", {
      type: "file",
      multiple: inputKind === "files",
      webkitdirectory: inputKind === "directory",
    });
    input.onchange = () => uploadFiles(target, [...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
    input.click();
  };

  const handleDragEvent = async (event) => {
    const dropZone = document.querySelector("[data-upload]");
    if (!dropZone || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dropZone.classList.toggle("dragging", event.type === "dragover");
    if (event.type !== "drop") return;
    // The items are only valid until the first await.
    const items = [...event.dataTransfer.items]
      .map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }))
      .filter(({ file }) => file);
    const fileLists = items.map(({ entry, file }) => (entry ? listDroppedFiles(entry) : [[file.name, file]]));
    uploadFiles(dropZone.dataset.upload, (await Promise.all(fileLists)).flat());
  };

  document.addEventListener("click", handlePickerClick);
  for (const eventType of ["dragover", "dragleave", "drop"]) document.addEventListener(eventType, handleDragEvent);
  addEventListener("beforeunload", (event) => abortController && event.preventDefault());
}
