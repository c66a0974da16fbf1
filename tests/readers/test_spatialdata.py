"""Tests of importing SpatialData stores in the layouts that spatialdata-io and ProSeg write."""

import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
import zarr

from nichelens.data.editing.joining import plan_join
from nichelens.data.readers.tables.cell_tables import match_cells
from nichelens.data.runtime.errors import NichelensError
from tests.readers.builders import (
    N_CELLS,
    SHUFFLED_ROWS,
    XY,
    assert_matches_tissue,
    build_anndata,
    join_notes,
    read_paths,
)

AXES = [{"name": name, "type": "space", "unit": "unit"} for name in "xy"]
SYSTEMS = {"input": {"name": "xy", "axes": AXES}, "output": {"name": "global", "axes": AXES}}
INSTANCE_IDS = np.arange(N_CELLS) + 100


def write_table(store, adata, region_key="region", instance_key="instance"):
    adata.uns["spatialdata_attrs"] = {"region_key": region_key, "instance_key": instance_key}
    adata.write_zarr(store / "tables/table")
    return store


def write_shapes(store, name, centres, ids, transformation=None, *, is_ragged=False):
    group = zarr.open_group(store / "shapes" / name, mode="w")
    group.attrs["coordinateTransformations"] = [SYSTEMS | (transformation or {"type": "identity"})]
    squares = shapely.box(*(centres - 2).T, *(centres + 2).T)
    if is_ragged:
        geometry_type, group["coords"], offsets = shapely.to_ragged_array(squares)
        group["Index"], group["offset0"], group["offset1"] = ids, *offsets
        group.attrs["spatialdata_attrs"] = {"geos": {"type": int(geometry_type)}}
    else:
        pd.DataFrame({"geometry": shapely.to_wkb(squares)}, ids).to_parquet(store / "shapes" / name / "shapes.parquet")


@pytest.fixture
def store(tmp_path):
    return write_table(tmp_path / "run.zarr", build_anndata(spatial=False, region="cells", instance=INSTANCE_IDS))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_shapes_are_matched_by_instance_id(store, is_ragged):
    write_shapes(store, "cells", XY[SHUFFLED_ROWS], INSTANCE_IDS[SHUFFLED_ROWS], is_ragged=is_ragged)
    write_shapes(store, "nuclei", XY + 9, INSTANCE_IDS)
    assert_matches_tissue(read_paths(store), unit=None)


def test_cell_without_shape_has_no_coordinates(store):
    write_shapes(store, "cells", XY[1:], INSTANCE_IDS[1:])
    imported = read_paths(store)
    assert_matches_tissue(imported, np.vstack([[np.nan, np.nan], XY[1:]]), unit=None)
    assert "1 of 24 cells has no coordinates" in join_notes(imported)


@pytest.mark.parametrize(("ids", "message"), [(np.arange(N_CELLS), "No value of"), (INSTANCE_IDS // 2 * 2, "repeat")])
def test_mismatched_shape_ids_are_rejected(store, ids, message):
    write_shapes(store, "cells", XY, ids)
    with pytest.raises(NichelensError, match=message):
        read_paths(store)
    assert read_paths(store, positions="none").positions is None


def test_transformation_and_unit_are_applied(store):
    steps = [{"type": "scale", "scale": [2, 3]}, {"type": "affine", "affine": [[0, 1, 5], [1, 0, 7]]}]
    output = {"name": "global", "axes": [axis | {"unit": "micrometer"} for axis in AXES]}
    write_shapes(store, "cells", XY, INSTANCE_IDS, {"type": "sequence", "transformations": steps, "output": output})
    assert_matches_tissue(read_paths(store), (XY * [2, 3])[:, ::-1] + [5, 7])


@pytest.mark.parametrize(("offset", "section"), [(0, "section"), (500, None)])
def test_regions_become_sections_unless_tiled(tmp_path, offset, section):
    ids, is_second = np.arange(N_CELLS) % 12, np.arange(N_CELLS) >= 12
    store = write_table(
        tmp_path / "run.zarr", build_anndata(spatial=False, region=np.where(is_second, "b", "a"), instance=ids)
    )
    write_shapes(store, "a", XY[:12], ids[:12])
    write_shapes(store, "b", XY[12:], ids[12:], {"type": "translation", "translation": [offset, 0]})
    imported = read_paths(store)
    assert_matches_tissue(imported, XY + np.outer(is_second, [offset, 0]), unit=None)
    assert imported.roles.section == section


def test_real_xenium_shapes_match_table_coordinates_in_micrometres(shared_data, tmp_path):
    source, store = shared_data / "imaging/xenium_sp_subset.zarr", tmp_path / "run.zarr"
    shutil.copytree(source / "shapes", store / "shapes")
    table = zarr.open_group(source / "tables/table", mode="r", use_consolidated=False)
    obs = ad.io.read_elem(table["obs"])
    imported = read_paths(write_table(store, ad.AnnData(np.ones((len(obs), 2)), obs), instance_key="cell_id"))
    np.testing.assert_allclose(imported.positions, table["obsm/spatial"][:], atol=1)
    assert imported.unit == "µm"


@pytest.mark.parametrize(("fov_width_px", "pixel_um"), [(4256, 0.120281), (5472, 0.18)])
def test_cosmx_store_is_one_section_with_instrument_pixel_size(tmp_path, fov_width_px, pixel_um):
    fovs = np.arange(N_CELLS) // 12 + 1
    adata = build_anndata(spatial=False, fov=fovs, fov_labels=[f"{fov}_labels" for fov in fovs], cell_ID=INSTANCE_IDS)
    adata.obsm["spatial"], adata.obsm["global"] = XY, XY + np.outer(fovs, [fov_width_px, 0])
    store = write_table(tmp_path / "run.zarr", adata, "fov_labels", "cell_ID")
    imported = read_paths(store)
    assert_matches_tissue(imported, adata.obsm["global"] * pixel_um)
    assert imported.roles.section is None
    assert read_paths(store, positions="spatial").columns["section"].nunique() == 2


@pytest.mark.parametrize("unusable_ids", [[], [""], ["5", "5"]])
def test_proseg_store_is_joined_by_original_ids(tmp_path, unusable_ids):
    original_ids = [*unusable_ids, *SHUFFLED_ROWS[len(unusable_ids) :].astype(str)]
    adata = build_anndata(cell=np.arange(N_CELLS), original_cell_id=original_ids, region="cell_boundaries")
    adata.obs_names, adata.uns["proseg_run"] = np.arange(N_CELLS).astype(str), {"version": "3.0.0"}
    imported = read_paths(write_table(tmp_path / "proseg-output.zarr", adata, instance_key="cell"))
    rows, _ = match_cells(imported.cell_ids, None, None, pd.DataFrame({"cell_id": np.arange(N_CELLS)}))
    assert list(rows) == [
        -1 if original_ids.count(cell_id) > 1 or not cell_id else int(cell_id) for cell_id in original_ids
    ]


def test_table_keyed_by_proseg_row_numbers_is_joined_by_row_number(tmp_path, library):
    adata = build_anndata(
        cell=np.arange(N_CELLS), original_cell_id=(SHUFFLED_ROWS + 1).astype(str), region="cell_boundaries"
    )
    adata.obs_names = np.arange(N_CELLS).astype(str)
    dataset = library.add_dataset(
        read_paths(write_table(tmp_path / "proseg-output.zarr", adata, instance_key="cell")), "proseg"
    )
    join = plan_join(
        dataset, pd.DataFrame({"cell": np.arange(N_CELLS), "score": XY[:, 0]}).iloc[::-1].reset_index(drop=True)
    )
    np.testing.assert_array_equal(join.columns["score"], XY[:, 0])
