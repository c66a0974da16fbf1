"""Detection of a file's format from its content, for files with uninformative or misleading names."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from nichelens.data.readers.common.files import detect_container, open_hdf5, open_text, translate_parse_errors
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.detection.format_specs import (
    ANNDATA,
    GEM_COUNT_COLUMNS,
    GEM_GENE_COLUMNS,
    LOOM,
    MUDATA,
    STEREOSEQ,
    TENX_H5,
    FileFormat,
)
from nichelens.data.readers.inference.column_plan import plan_columns
from nichelens.data.readers.inference.expression_presence import (
    MIN_EXPRESSION_COLUMNS,
    has_position_columns,
    has_vendor_columns,
    lacks_expression,
)
from nichelens.data.readers.inference.phenotypes import list_label_names
from nichelens.data.readers.inference.table_sample import TableSample
from nichelens.data.readers.tables.table_reader import N_HEAD_ROWS
from nichelens.data.readers.tables.wide_table import read_table_head
from nichelens.data.runtime.errors import NichelensError

TableKind = Literal["counts", "molecules", "vendor metadata", "labelled vendor metadata", "cell types", "metadata"]
# The format that each top-level HDF5 key implies.
HDF5_FORMATS = {
    "mod": MUDATA,
    "obs": ANNDATA,
    "row_attrs": LOOM,
    "geneExp": STEREOSEQ,
    "cellBin": STEREOSEQ,
    "matrix": TENX_H5,
}


def detect_format(path: Path) -> FileFormat | None:
    """Return the format of an HDF5 file or a GEM table. Return None for any other file, or an unreadable one."""
    with suppress(NichelensError), translate_parse_errors(path.name, "data"):
        container = detect_container(path)
        if container == "hdf5":
            with open_hdf5(path, "HDF5") as file:
                return next((file_format for key, file_format in HDF5_FORMATS.items() if key in file), None)
        if container == "text" and _has_gem_header(path):
            return STEREOSEQ
    return None


def _has_gem_header(path: Path) -> bool:
    with open_text(path) as file:
        lines = islice(iter(lambda: file.readline(1000), ""), N_HEAD_ROWS)
        names = re.split(r"[\s,;\"]+", next((line for line in lines if not line.startswith("#")), ""))
    return all(find_column(names, *aliases) for aliases in (GEM_GENE_COLUMNS, GEM_COUNT_COLUMNS, ["x"], ["y"]))


def has_columns(path: Path, names: Iterable[str]) -> bool:
    """Return whether `path` is a table with all the columns in `names`."""
    with suppress(NichelensError):
        header = read_table_head(path).header
        return all(find_column(header, name) for name in names)
    return False


def has_coordinates(path: Path) -> bool:
    """Return whether a table has x and y columns, which vendors' count matrices do not."""
    with suppress(NichelensError):
        head = read_table_head(path)
        return bool(TableSample(head.header, head.rows).coordinate_columns)
    return False


def detect_table_kind(path: Path) -> TableKind | None:
    """Classify a table from its first rows, or return None if the file cannot be read as a table."""
    try:
        head = read_table_head(path)
    except NichelensError:
        return None
    sample = TableSample(head.header, head.rows)
    if sample.is_long_format:
        return "molecules" if sample.coordinate_columns else "metadata"
    options = ImportOptions(genes_in="columns")
    plan = plan_columns(sample, path.name, options, None)
    n_expression_columns = len(head.header) - len(plan.assignments)
    # A vendor's cell table has a few stain intensities, which resemble expression.
    if has_vendor_columns(head.header) and n_expression_columns < 2 * len(plan.assignments):
        return "labelled vendor metadata" if list_label_names(head.header) else "vendor metadata"
    if has_position_columns(sample, options) and lacks_expression(sample, plan):
        return "cell types"
    return "counts" if n_expression_columns >= MIN_EXPRESSION_COLUMNS else "metadata"
