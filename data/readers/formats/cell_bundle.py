"""Reader for the Matrix Market directories that Nichelens exports."""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.layers import GenePanels
from nichelens.data.readers.common.files import open_text, translate_parse_errors
from nichelens.data.readers.common.import_options import NO_MATRIX, ImportOptions
from nichelens.data.readers.common.raw_dataset import EXPORT_FORMAT, RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.formats.export_info import apply_export_info
from nichelens.data.readers.formats.tenx import read_matrix_market
from nichelens.data.readers.tables import bundle_tables
from nichelens.data.runtime.errors import NichelensError

# The table that each key of the reader's `files` stands for.
TABLE_FILES = {
    "metadata": bundle_tables.METADATA_FILE,
    "coordinates": bundle_tables.COORDINATES_FILE,
    "embeddings": bundle_tables.EMBEDDINGS_FILE,
    "genes": bundle_tables.GENE_FILE,
    "panels": bundle_tables.PANEL_FILE,
    "cell_panels": bundle_tables.CELL_PANEL_FILE,
}


def read_cell_bundle(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read an export whose `files["counts"]` is the metadata table. It has no "matrix" if it has no expression."""
    schema = bundle_tables.read_schema(files["schema"])
    paths = files | {"metadata": files["counts"]}
    if missing_names := [name for key, name in TABLE_FILES.items() if key not in paths and name in set(schema["file"])]:
        raise NichelensError(f"This Nichelens export is incomplete: {missing_names[0]} is missing.")
    tables = {
        key: bundle_tables.read_typed_table(paths[key], name, schema)
        for key, name in TABLE_FILES.items()
        if key in paths
    }
    cell_ids = _read_cell_ids(tables, paths)
    with (
        translate_parse_errors(files["description"].name, "a Nichelens export"),
        open_text(files["description"]) as file,
    ):
        export_info = json.load(file)
        values, features, panels = sparse.csr_array((len(cell_ids), 0), dtype=np.float32), build_feature_table([]), None
        if "genes" in tables and options.matrix != NO_MATRIX:
            if "matrix" not in files:
                raise NichelensError("This Nichelens export is incomplete: matrix.mtx.gz is missing.")
            values = read_matrix_market(files["matrix"]).T.tocsr()
            features, panels = (
                build_feature_table(tables["genes"]["symbol"], tables["genes"]["id"]),
                _read_panels(tables),
            )
        columns, embeddings = tables["metadata"].iloc[:, 1:], _read_embeddings(tables)
        dataset = RawDataset(EXPORT_FORMAT, values, features, cell_ids, columns, embeddings=embeddings)
        return apply_export_info(dataset, export_info, panels)


def _read_cell_ids(tables: dict[str, pd.DataFrame], paths: dict[str, Path]) -> pd.Index:
    """Return the ids of the metadata. The tables correspond by row, so raise if one was sorted or subset since."""
    cell_ids = build_id_index(tables["metadata"].iloc[:, 0])
    other_ids = {key: tables[key].iloc[:, 0] for key in ("coordinates", "embeddings", "cell_panels") if key in tables}
    is_aligned = {paths[key].name: cell_ids.equals(build_id_index(ids)) for key, ids in other_ids.items()}
    if "barcodes" in paths:
        with translate_parse_errors(paths["barcodes"].name, "a list of barcodes"), open_text(paths["barcodes"]) as file:
            barcodes = file.read().split("\n")[:-1]
        is_aligned[paths["barcodes"].name] = barcodes == bundle_tables.to_barcodes(cell_ids).tolist()
    for name in (name for name, is_equal in is_aligned.items() if not is_equal):
        raise NichelensError(
            f"{paths['metadata'].name} and {name} do not list the same cells in the same order. Add the export as it "
            "was written, and then join your table to the dataset."
        )
    return cell_ids


def _read_embeddings(tables: dict[str, pd.DataFrame]) -> dict[str, np.ndarray]:
    """Return the coordinates as "spatial", and group the columns `NAME_1`, `NAME_2`, ... of the embeddings."""
    arrays = {"spatial": tables["coordinates"].iloc[:, 1:].to_numpy(np.float64)} if "coordinates" in tables else {}
    column_names = defaultdict(list)
    for column in tables["embeddings"].columns[1:] if "embeddings" in tables else ():
        column_names[re.sub(r"_\d+$", "", column)].append(column)
    embeddings = {name: tables["embeddings"][names].to_numpy(np.float32) for name, names in column_names.items()}
    return {name: array for name, array in embeddings.items() if array.shape[1] > 1} | arrays


def _read_panels(tables: dict[str, pd.DataFrame]) -> GenePanels | None:
    if "panels" not in tables:
        return None
    is_measured = tables["panels"].iloc[:, 1:].to_numpy(bool).T
    return GenePanels(is_measured, tables["cell_panels"]["panel"].to_numpy(np.int32) - 1)
