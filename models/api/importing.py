"""Import an AnnData object or files for `Workspace.add`, without duplicating a dataset that is already stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import anndata as ad
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.editing.filtering import restore_exported_filter
from nichelens.data.export.anndata_copy import write_anndata_copy
from nichelens.data.library import Library
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.readers.pipeline.importer import READ_PROGRESS_FRACTION, read_dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import create_scratch_directory
from nichelens.data.store.parquet import write_parquet
from nichelens.models.ingestion.attaching import attach_imported_sources
from nichelens.models.jobs.attach_options import AttachOptions

type ImportSource = ad.AnnData | pd.DataFrame | str | Path | Sequence[str | Path]


def import_dataset(
    library: Library,
    source: ImportSource,
    name: str,
    description: str,
    options: ImportOptions,
    attach_options: AttachOptions,
    progress: Progress,
) -> Dataset:
    """Add `source` to `library`. If a dataset called `name` was added from the same content, return it instead."""
    with _open_as_paths(source, library) as paths:
        read_progress = progress.start_stage("Reading", 0, READ_PROGRESS_FRACTION)
        imported = read_dataset(paths, options, read_progress, scratch_directory=library.scratch_directory)
        dataset, imported_sources = (
            _store_once(library, imported, name, description, options, progress),
            imported.sources,
        )
        del imported  # frees the matrix
        # Running a notebook again completes an interrupted import, but must not revert the user's edits.
        if not any(change.path[0] == "attachments" for record in dataset.manifest.history for change in record.changes):
            dataset, failures = attach_imported_sources(dataset, imported_sources, attach_options, progress)
            for failure in failures:
                progress.log_message(WARNING_PREFIX + failure)
    return dataset


def _store_once(
    library: Library, imported: ImportedDataset, name: str, description: str, options: ImportOptions, progress: Progress
) -> Dataset:
    content_digest = _compute_content_digest(imported)
    for dataset in library.list_datasets():
        is_same_content = dataset.name == name.strip() and (
            dataset.manifest.content_digest == content_digest or _has_undetected_convention(dataset, imported, options)
        )
        if is_same_content and _matches_editable_options(dataset, imported, options):
            return dataset
    progress.start_stage("Storing", READ_PROGRESS_FRACTION, 1)
    dataset = restore_exported_filter(library.add_dataset(imported, name, description))
    for note in imported.notes:
        progress.log_message(note)
    return library.update_dataset(dataset, lambda latest: latest.with_manifest(content_digest=content_digest))


@contextmanager
def _open_as_paths(source: ImportSource, library: Library) -> Iterator[Sequence[str | Path]]:
    """Yield the paths to read. An object goes through a temporary file, so the same readers handle it."""
    if isinstance(source, ad.AnnData):
        with create_scratch_directory(library.directory) as directory:
            write_anndata_copy(source, directory / "AnnData.h5ad")
            yield [directory / "AnnData.h5ad"]
        return
    if isinstance(source, pd.DataFrame):
        with create_scratch_directory(library.directory) as directory:
            _write_parquet(source, directory / "DataFrame.parquet")
            yield [directory / "DataFrame.parquet"]
        return
    paths = [source] if isinstance(source, str | Path) else source
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | Path) for path in paths):
        raise NichelensError(
            f"data must be one AnnData or DataFrame, a path or a list of paths, not a {type(source).__name__}."
        )
    yield paths


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    """Write `table` with text as its column names and in its columns of arbitrary objects, which Parquet requires."""
    table = table.rename(columns=str)
    if len(duplicates := table.columns[table.columns.duplicated()]):
        raise NichelensError(f"The DataFrame has two columns named {duplicates[0]!r}. Rename one.")
    if table.index.nlevels > 1 or table.index.name in table.columns:
        table = table.reset_index(drop=any(name in table.columns for name in table.index.names))
    dtypes = {name: "string" for name, dtype in table.dtypes.items() if pd.api.types.is_object_dtype(dtype)}
    dense_columns = {
        str(name): values.sparse.to_dense()
        for name, values in table.items()
        if isinstance(values.dtype, pd.SparseDtype)
    }
    write_parquet(path, table.assign(**dense_columns).astype(dtypes))


def _matches_editable_options(dataset: Dataset, imported: ImportedDataset, options: ImportOptions) -> bool:
    """Return whether `dataset` agrees with the options that the content digest omits because they can be edited."""
    has_missing_labels = imported.missing_labels.items() <= dataset.manifest.missing_labels.items()
    return has_missing_labels and (options.values is None or dataset.scale == imported.scale)


def _has_undetected_convention(dataset: Dataset, imported: ImportedDataset, options: ImportOptions) -> bool:
    """Return whether `dataset` is `imported` as version 0.7.0 stored it, which detected neither y down nor a unit."""
    if options.y_down is not None or dataset.manifest.y_down or not imported.y_down:
        return False
    units = {imported.unit, None if options.um_per_unit is None else imported.unit}
    digests = [_compute_content_digest(replace(imported, y_down=False, unit=unit)) for unit in units]
    return dataset.manifest.content_digest in digests


def _compute_content_digest(imported: ImportedDataset) -> str:
    """Return a hash of the values, metadata and positions. It is stored, so the order of its parts is fixed."""
    values = imported.values
    arrays = [values.data, values.indices, values.indptr, imported.positions, *imported.embeddings.values()]
    if imported.gene_panel_masks is not None:
        arrays += [imported.gene_panel_masks, imported.cell_panel_indices]
    tables = imported.genes, imported.cell_ids, *(column for _, column in imported.columns.items())
    row_hashes = [pd.util.hash_pandas_object(table, index=False).to_numpy() for table in tables]
    settings = [
        list(imported.columns),
        imported.roles.to_dict(),
        imported.is_counts,
        imported.is_registered,
        imported.unit,
    ]
    return compute_digest(*arrays, *row_hashes, settings, imported.y_down)
