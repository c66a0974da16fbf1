"""Tables and AnnData files that have coordinates and cell types, but no expression."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Workspace
from tests.readers.builders import import_anndata, join_notes, read_paths

N_CELLS = 60
_rng = np.random.default_rng(0)
X, Y = _rng.integers(20, 900, (2, N_CELLS)) + 0.5
IMAGES = np.repeat(["tumor", "core 2"], N_CELLS // 2)
IDS = np.arange(N_CELLS) % (N_CELLS // 2) + 1
IS_T, IS_TUMOUR = _rng.permutation(N_CELLS) % 3 == np.array([[0], [1]])
TYPES = np.select([IS_T, IS_TUMOUR], ["CD8+", "CK+"], "Negative")
AREAS = _rng.uniform(20, 90, N_CELLS).round(2)
SPICYR = pd.DataFrame(
    {"imageID": IMAGES, "cellID": IDS, "x": X, "y": Y, "cellType": TYPES}
    | {"HbA1c": np.where(IMAGES == "tumor", 5.4, 9.1), "Cpeptide": np.where(IMAGES == "tumor", 3, 7)}
)
QUPATH = pd.DataFrame(
    {"Image": IMAGES, "Object ID": [f"6f{index:04x}-a1" for index in range(N_CELLS)], "Object type": "Cell"}
    | {"Name": None, "Classification": TYPES, "Parent": "Annotation", "ROI": "Polygon"}
    | {"Centroid X µm": X, "Centroid Y µm": Y, "Nucleus: Area": AREAS, "Nucleus/Cell area ratio": AREAS / 100}
)
HALO = pd.DataFrame(
    {"Image Location": [f"D:\\scans\\{name}.qptiff" for name in IMAGES], "Analysis Region": "Layer 1", "Object Id": IDS}
    | {"XMin": X - 4.5, "XMax": X + 4.5, "YMin": Y - 3.5, "YMax": Y + 3.5, "DAPI Positive Classification": 1}
    | {"CD8 Positive Classification": IS_T * 1, "CD8 Positive Nucleus Classification": IS_T * 1}
    | {"CK Positive Classification": IS_TUMOUR * 1, "Cell Area (µm²)": AREAS}
)
INFORM = pd.DataFrame(
    {"Path": "C:\\scans", "Sample Name": IMAGES, "Tissue Category": "Stroma", "Cell ID": IDS, "Total Cells": "#N/A"}
    | {"Cell X Position": X, "Cell Y Position": Y, "Nucleus Area (square microns)": AREAS, "Lab ID": None}
    | {"TMA Sector": 0, "Confidence": "85.30%", "inForm 2.6.0": None}
)
HISTOCAT = pd.DataFrame(
    {"ImageId": np.where(IMAGES == "tumor", 1523901234, 2984571203), "CellId": IDS, "Area": AREAS, "X_position": X}
    | {"Y_position": Y, "Percent_Touching": AREAS, "neighbour_4_CellId1": IDS[::-1], "neighbour_4_CellId2": IDS // 2}
    | {"Phenograph4712": pd.factorize(TYPES)[0] + 1}
)
# The table, and its expected label column and unit.
LAYOUTS = {
    "spicyR": (SPICYR, "cellType", None),
    "QuPath": (QUPATH, "Classification", "µm"),
    "HALO markers": (HALO, "phenotype", None),
    "HALO phenotypes": (HALO.assign(**{"CD8+": IS_T * 1, "CK+": IS_TUMOUR * 1}), "phenotype", None),
    "inForm": (INFORM.assign(Phenotype=TYPES), "Phenotype", "µm"),
    "inForm schemes": (
        INFORM.assign(
            **{"Phenotype-CD8": np.where(IS_T, "CD8+", "other"), "Phenotype-CK": np.where(IS_TUMOUR, "CK+", "CK-")}
        ),
        "phenotype",
        "µm",
    ),
    "histoCAT": (HISTOCAT, "Phenograph4712", None),
}
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "txt": lambda table, path: table.to_csv(path, index=False, sep="\t", decimal=","),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


def assert_matches_cells(imported, label):
    assert imported.values.shape == (N_CELLS, 0)
    assert imported.cell_ids.is_unique
    np.testing.assert_allclose(imported.positions, np.column_stack([X, Y]))
    assert imported.roles.label == label
    labels = imported.columns[label]
    assert labels.tolist() == (pd.factorize(TYPES)[0] + 1 if label.startswith("Phenograph") else TYPES).tolist()
    assert pd.factorize(imported.columns[imported.roles.section])[0].tolist() == pd.factorize(IMAGES)[0].tolist()


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_of_image_analysis_software_has_its_cells_and_no_genes(tmp_path, layout, suffix):
    table, label, unit = LAYOUTS[layout]
    WRITERS[suffix](table, path := tmp_path / f"measurements.{suffix}")
    imported = read_paths(path)
    assert_matches_cells(imported, label)
    assert imported.unit == unit
    assert "Check" not in join_notes(imported)


def test_directory_with_one_table_per_image_is_one_study(tmp_path):
    for index, (_, table) in enumerate(QUPATH.groupby("Image", sort=False)):
        table.to_csv(tmp_path / f"image{index}_cells.csv", index=False)
    assert_matches_cells(read_paths(tmp_path, part="all"), "Classification")


def test_table_of_types_does_not_compete_with_a_count_table(tmp_path):
    SPICYR.to_csv(tmp_path / "types.csv", index=False)
    SPICYR.assign(CD3E=_rng.poisson(3, N_CELLS), KRT8=_rng.poisson(3, N_CELLS)).drop(
        columns=["HbA1c", "Cpeptide"]
    ).to_csv(tmp_path / "genes.csv", index=False)
    assert read_paths(tmp_path).genes["name"].tolist() == ["CD3E", "KRT8"]
    with pytest.raises(NichelensError, match="expression values for 'genes' but not for 'types'"):
        read_paths(tmp_path / "genes.csv", tmp_path / "types.csv")
    assert_matches_cells(read_paths(tmp_path / "genes.csv", matrix="none"), "cellType")


def test_qupath_annotations_are_not_cells(tmp_path):
    pd.concat([QUPATH[:1].assign(**{"Object type": "Annotation", "Object ID": "a"}), QUPATH]).to_csv(
        tmp_path / "all.csv", index=False
    )
    assert_matches_cells(read_paths(tmp_path / "all.csv"), "Classification")


def test_rows_of_units_and_totals_are_not_cells_and_spellings_are_unified(tmp_path):
    table = SPICYR.assign(cellType=[TYPES[0].swapcase(), f"{TYPES[1]}.", *TYPES[2:]])
    total_row = table.select_dtypes("number").sum().to_frame().T.assign(imageID="Total")
    pd.concat([table[:0], pd.DataFrame({"x": ["-"], "y": "-"}), table, total_row]).to_csv(
        tmp_path / "a.csv", index=False
    )
    imported = read_paths(tmp_path / "a.csv")
    assert_matches_cells(imported, "cellType")
    assert "Check: the column 'cellType' of a.csv is read with" in join_notes(imported)


def test_coordinates_with_unknown_names_can_be_selected(tmp_path):
    SPICYR.rename(columns={"x": "east", "y": "north"}).to_csv(tmp_path / "table.csv", index=False)
    assert_matches_cells(read_paths(tmp_path / "table.csv", xy=("east", "north")), "cellType")


def test_instrument_table_needs_cell_types_and_its_directory_needs_the_matrix(tmp_path):
    table = SPICYR.rename(columns={"x": "x_centroid", "y": "y_centroid"}).assign(transcript_counts=IDS + 9)
    table.drop(columns="cellType").to_csv(tmp_path / "renamed.csv", index=False)
    table.to_csv(tmp_path / "cells.csv", index=False)
    assert_matches_cells(read_paths(tmp_path / "cells.csv"), "cellType")
    for path in tmp_path, tmp_path / "renamed.csv":
        with pytest.raises(NichelensError, match=r"count matrix .*is missing"):
            read_paths(path)


def test_table_of_outlines_is_refused(tmp_path):
    SPICYR.assign(cellID=np.arange(N_CELLS) // 6).to_csv(tmp_path / "polygons.csv", index=False)
    with pytest.raises(NichelensError, match="several rows for each of the cells"):
        read_paths(tmp_path / "polygons.csv")


@pytest.mark.parametrize("matrix", [None, np.zeros((N_CELLS, 0))])
def test_anndata_without_variables(tmp_path, matrix):
    obs = SPICYR.drop(columns=["x", "y"]).rename(index=str)
    assert_matches_cells(import_anndata(ad.AnnData(matrix, obs, obsm={"spatial": np.c_[X, Y]}), tmp_path), "cellType")
    with pytest.raises(NichelensError, match="no expression values, and no coordinates"):
        import_anndata(ad.AnnData(matrix, obs), tmp_path)


def test_data_frame_keeps_its_index_and_category_order(tmp_path):
    order = ["Negative", "CK+", "CD8+"]
    table = SPICYR.drop(columns="cellID").assign(cellType=pd.Categorical(TYPES, order), note=[1, "a"] * (N_CELLS // 2))
    table.index = [f"cell{index}" for index in range(N_CELLS)]
    workspace = Workspace(tmp_path, quiet=True)
    workspace.add(table, "cells")
    dataset = workspace.library.dataset("cells")
    assert dataset.cell_ids.tolist() == table.index.tolist()
    assert list(dataset.get_labels().names) == order
