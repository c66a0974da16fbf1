"""Compute what an import would produce, without storing it. This runs in a worker process of `PreviewPool`."""

import copy
import importlib
import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.columns import Column, ColumnKind, infer_column_kind
from nichelens.data.core.groups import Groups
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.core.missing_labels import MissingLabels
from nichelens.data.readers.common.field_roles import FieldRole
from nichelens.data.readers.common.genes import CONTROL_COUNTS_COLUMN
from nichelens.data.readers.common.import_options import ChoiceRequiredError, ImportOptions
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.readers.pipeline.importer import finalize_dataset, read_raw_dataset
from nichelens.data.readers.pipeline.study import Study, resolve_study
from nichelens.data.readers.pipeline.summary import QcSample, build_qc_sample, summarize_import
from nichelens.data.runtime.errors import format_error
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.filesystem import path_exists
from nichelens.models.ingestion.imaging_preview import ImagingPreview, preview_imaging

CACHE_TTL_S = 600  # how long a worker holds an unused raw dataset in memory
N_EDGE_FIELDS = 500  # the number of expression columns that a preview lists at each end of a wide table
# `finalize_dataset` applies these import options, so changing one does not require reading the files again.
POST_READ_OPTIONS = (
    "absent_genes",
    "measured_genes",
    "split_sections",
    "replicate",
    "condition",
    "label",
    "y_down",
    "registered",
    "categorical",
    "numeric",
    "missing_label",
    "real_label",
)

# At most one entry: cache key -> (time of last use, raw dataset).
_raw_dataset_cache: dict[str, tuple[float, RawDataset]] = {}


@dataclass(frozen=True, eq=False)
class ImportPreview:
    """A summary of the dataset that an import would produce, or the reason why it would fail.

    Attributes
    ----------
    error_message
        Why the import would fail, or None. If it is set, only `option_choices` may be set too.
    option_choices
        The possible values of each import option that has several. After an error, it holds the option to set.
    name
        A suggested dataset name.
    summary, notes
        The import's summary table and its messages.
    column_kinds, roles
        The kind of each metadata column, and the column that has each role.
    um_per_unit
        The scale of the positions that the reader detected, before any override. None if it is unknown.
    is_registered
        Whether all sections share one coordinate system.
    qc_sample
        The cells for the thumbnail and the QC plots.
    field_roles
        For a plain table, how each column and row was interpreted.
    zero_filled_genes
        The genes that are zero in every cell of some samples and expressed in others.
    imaging
        The images, outlines and transcripts beside the files.
    """

    error_message: str | None = None
    option_choices: dict[str, list[str]] = field(default_factory=dict)
    name: str = ""
    summary: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    column_kinds: dict[str, ColumnKind] = field(default_factory=dict)
    roles: Roles = field(default_factory=Roles)
    um_per_unit: float | None = None
    is_registered: bool = False
    qc_sample: QcSample | None = None
    field_roles: tuple[FieldRole, ...] = ()
    zero_filled_genes: tuple[str, ...] = ()
    imaging: ImagingPreview = field(default_factory=ImagingPreview)


def compute_preview(paths: list[Path], options: ImportOptions, permitted_directories: list[Path]) -> ImportPreview:
    """Read `paths` as an import would, and return the preview. An error is returned in the preview, not raised."""
    try:
        study = resolve_study(paths, options, permitted_directories)
        raw_dataset = _read_raw_dataset_cached(study, options)
        imported = finalize_dataset(raw_dataset, options)
    except ChoiceRequiredError as error:
        return ImportPreview(error.problem, {error.option_name: error.alternatives})
    except Exception as error:
        return ImportPreview(format_error(error))
    return ImportPreview(
        option_choices=raw_dataset.option_choices,
        name=study.members[0].name if len(study.members) == 1 else Path(os.path.commonpath(study.files)).name,
        summary=summarize_import(imported),
        notes=imported.notes,
        column_kinds={str(name): infer_column_kind(values) for name, values in imported.columns.items()},
        roles=imported.roles,
        um_per_unit=raw_dataset.position_scale.um_per_unit,
        is_registered=imported.is_registered,
        qc_sample=_sample_cells(imported),
        field_roles=_truncate_field_roles(raw_dataset.field_roles),
        zero_filled_genes=imported.zero_filled_genes,
        imaging=preview_imaging(imported, permitted_directories),
    )


def get_modification_times(paths: Sequence[Path]) -> list[tuple[str, int]]:
    """Return each path with its modification time in nanoseconds (0 if it is missing), for use in a cache key."""
    return [(str(path), path.stat().st_mtime_ns if path_exists(path) else 0) for path in paths]


def initialize_worker() -> None:
    """Start the worker's watchdog thread, and import anndata before the first preview needs it."""
    threading.Thread(target=_run_watchdog, daemon=True).start()
    importlib.import_module("nichelens.data.readers.formats.h5ad")


def _run_watchdog() -> None:
    """Clear the cache when it expires, and exit the process when the server has ended."""
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive():
        parent.join(CACHE_TTL_S / 10)
        if any(time.time() - used_at > CACHE_TTL_S for used_at, _ in list(_raw_dataset_cache.values())):
            _raw_dataset_cache.clear()
    os._exit(0)


def _read_raw_dataset_cached(study: Study, options: ImportOptions) -> RawDataset:
    """Return the cached raw dataset if only post-read options have changed, or else read the files."""
    post_read_names = list(POST_READ_OPTIONS)
    if len(study.members) == 1:
        post_read_names += ["um_per_unit"] if options.table_paths else ["um_per_unit", "section"]
    read_options = copy.replace(options, **{name: getattr(ImportOptions(), name) for name in post_read_names})
    key = compute_digest(
        get_modification_times([*study.files, *read_options.table_paths]),
        [member.name for member in study.members],
        read_options.to_dict(),
    )
    if (cache_entry := _raw_dataset_cache.get(key)) is None:
        _raw_dataset_cache.clear()  # frees the previous dataset's memory before the next is read
    raw_dataset = cache_entry[1] if cache_entry else read_raw_dataset(study, read_options, Progress())
    _raw_dataset_cache[key] = time.time(), raw_dataset
    return raw_dataset


def _truncate_field_roles(field_roles: tuple[FieldRole, ...]) -> tuple[FieldRole, ...]:
    """Drop the fields with the default role, except the first and last `N_EDGE_FIELDS`."""
    default_indices = [index for index, field_role in enumerate(field_roles) if not field_role.reason]
    omitted_indices = set(default_indices[N_EDGE_FIELDS:-N_EDGE_FIELDS])
    return tuple(field_role for index, field_role in enumerate(field_roles) if index not in omitted_indices)


def _sample_cells(imported: ImportedDataset) -> QcSample:
    def get_groups(name: str | None, missing_labels: MissingLabels | None = None) -> Groups | None:
        return (
            Column(name, "category", "", None, lambda: imported.columns[name], missing_labels).labels if name else None
        )

    missing_labels = MissingLabels(tuple(imported.missing_labels.items()), is_cell_type=True)
    controls = imported.columns.get(CONTROL_COUNTS_COLUMN)
    return build_qc_sample(
        imported.values,
        control_counts=None if controls is None else pd.to_numeric(controls, errors="coerce").to_numpy(np.float32),
        sections=get_groups(imported.roles.section) or Groups.from_single_group(len(imported.cell_ids)),
        labels=get_groups(imported.roles.label, missing_labels),
        positions=imported.positions,
        y_down=imported.y_down,
        is_counts=imported.is_counts,
    )
