"""Tests of importing AnnData and loom files of different versions, layouts and origins."""

import tracemalloc

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.data.core.gene_matching import match_genes
from nichelens.data.editing.columns import change_roles
from nichelens.data.readers.common import limits
from nichelens.data.runtime.errors import NichelensError
from tests.readers.builders import (
    CELL_IDS,
    CELL_TYPES,
    CONTROL_COUNTS,
    COUNTS,
    GENE_IDS,
    GENES,
    N_CELLS,
    SHUFFLED_ROWS,
    SPOT_GRID,
    SPOT_XY,
    XY,
    assert_matches_tissue,
    build_anndata,
    build_cosmx_tables,
    gzip_file,
    import_anndata,
    join_notes,
    read_paths,
    write_anndata,
    write_loom,
)

LOG_VALUES = np.log1p(COUNTS / COUNTS.sum(axis=1, keepdims=True) * 1e4)
SCALED_VALUES = (LOG_VALUES - LOG_VALUES.mean(axis=0)) / LOG_VALUES.std(axis=0)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_dense_sparse_and_zarr_storage_import_identically(tmp_path, storage):
    adata = build_anndata(storage(COUNTS), cell_type=CELL_TYPES)
    adata.write_zarr(tmp_path / "tissue.zarr")
    for path in tmp_path / "tissue.zarr", gzip_file(write_anndata(adata, tmp_path)), write_anndata(adata, tmp_path):
        imported = read_paths(path)
        assert_matches_tissue(imported)
        assert list(imported.cell_ids) == CELL_IDS
        assert list(imported.columns[imported.roles.label]) == CELL_TYPES


def test_spatialdata_regions_become_sections(tmp_path):
    adata = build_anndata(region=["left", "right"] * 12)
    adata.uns["spatialdata_attrs"] = {"region_key": "region"}
    adata.write_zarr(tmp_path / "run.zarr/tables/table")
    (tmp_path / "run.zarr/images/dapi").mkdir(parents=True)
    imported = read_paths(tmp_path / "run.zarr")
    assert_matches_tissue(imported)
    assert list(imported.columns[imported.roles.section][:2]) == ["left", "right"]


def test_count_matrix_is_selected_by_values_not_by_name(tmp_path):
    adata = build_anndata(SCALED_VALUES)
    adata.layers["counts"], adata.layers["other"] = LOG_VALUES, sparse.csr_matrix(COUNTS)
    with h5py.File(write_anndata(adata, tmp_path), "r+") as file:
        file.move("layers/other", "layers/before/qc")
    imported = read_paths(tmp_path / "tissue.h5ad")
    assert_matches_tissue(imported)
    assert "read from layers/before/qc" in join_notes(imported)


@pytest.mark.parametrize("subset_values", [LOG_VALUES, COUNTS])
def test_raw_is_read_with_its_larger_gene_list(tmp_path, subset_values):
    adata = build_anndata(subset_values[:, :3], GENES[:3])
    adata.raw = build_anndata()
    imported = import_anndata(adata, tmp_path)
    assert_matches_tissue(imported)
    assert "read from raw" in join_notes(imported)
    np.testing.assert_allclose(
        read_paths(tmp_path / "tissue.h5ad", matrix="X").values.toarray(), subset_values[:, :3], rtol=1e-6
    )


def test_log_values_are_preferred_to_scaled_values_without_counts(tmp_path):
    adata = build_anndata(SCALED_VALUES)
    adata.raw = build_anndata(LOG_VALUES)
    path = write_anndata(adata, tmp_path)
    imported = read_paths(path)
    assert not imported.is_counts
    assert "The value scale is ln(1 + x)" in join_notes(imported)
    assert not read_paths(path, matrix="X").is_counts
    with pytest.raises(NichelensError, match="negative values"):
        read_paths(path, matrix="X", values="counts")


def test_fractional_values_are_rounded_only_if_declared_counts(tmp_path):
    path = write_anndata(build_anndata(COUNTS + 0.2), tmp_path)
    assert not read_paths(path).is_counts
    imported = read_paths(path, values="counts")
    assert imported.is_counts
    assert np.isin(imported.values.toarray() - COUNTS, [0, 1]).all()


def test_duplicate_symbols_get_id_suffix_and_keep_case(tmp_path, library):
    adata = build_anndata(genes=GENE_IDS)
    adata.var["feature_name"] = ["CD99", "CD99", *GENES[2:]]
    dataset = library.add_dataset(import_anndata(adata, tmp_path), "tissue")
    assert list(dataset.genes["name"]) == [f"CD99 ({GENE_IDS[0]})", f"CD99 ({GENE_IDS[1]})", *GENES[2:]]
    assert dataset.get_gene_index(GENE_IDS[1]) == 1


def test_genes_indexed_by_id_match_genes_indexed_by_symbol(tmp_path):
    id_indexed = build_anndata(genes=GENE_IDS)
    id_indexed.var["feature_name"], id_indexed.var["feature_type"] = GENES, "protein_coding"
    first, second = import_anndata(id_indexed, tmp_path / "by_id"), import_anndata(build_anndata(), tmp_path)
    assert len(match_genes(first.genes, second.genes)) == len(GENES)


def test_cells_without_coordinates_or_label_are_imported_but_not_grouped(tmp_path, library):
    adata = build_anndata(cell_type=pd.Categorical([None, *CELL_TYPES[1:]]))
    adata.obsm["spatial"][[1, 2], [0, 1]] = np.nan, np.inf
    imported = import_anndata(adata, tmp_path)
    dataset = library.add_dataset(imported, "tissue")
    assert "2 of 24 cells have no coordinates" in join_notes(imported)
    assert dataset.get_labels().codes[0] == -1
    assert dataset.get_column("cell_type").groups.sizes.sum() == N_CELLS - 1
    assert not {1, 2} & {int(cell) for block in dataset.layout().iter_neighbours(3) for cell in block.indices.ravel()}


@pytest.mark.parametrize("key", ["spatial", "X_spatial", "coordinates"])
@pytest.mark.parametrize("as_table", [False, True])
def test_coordinates_are_read_from_standard_obsm_keys(tmp_path, key, as_table):
    adata = build_anndata(spatial=False)
    adata.obsm[key] = pd.DataFrame({"y": XY[:, 1], "x": XY[:, 0]}, CELL_IDS) if as_table else XY
    assert_matches_tissue(import_anndata(adata, tmp_path), unit=None)


def test_coordinates_are_read_from_detected_or_selected_columns(tmp_path):
    path = write_anndata(
        build_anndata(spatial=False, center_x=XY[:, 0], center_y=XY[:, 1], u=XY[:, 1], v=XY[:, 0]), tmp_path
    )
    assert_matches_tissue(read_paths(path), unit=None)
    assert_matches_tissue(read_paths(path, xy=("u", "v"), um_per_unit=2), XY[:, ::-1] * 2)
    assert_matches_tissue(read_paths(path, positions="none"), positions=None)


def test_coordinates_are_joined_from_partial_cell_table(tmp_path):
    cell_table = pd.DataFrame({"cell_label": CELL_IDS, "x": XY[:, 0], "y": XY[:, 1]})
    cell_table = cell_table.iloc[SHUFFLED_ROWS].query("cell_label != 'cell3'")
    cell_table.loc[98], cell_table.loc[99] = ["unmatched1", 1, 1], ["unmatched2", 1, 1]
    cell_table.to_csv(tmp_path / "cells.csv", index=False)
    imported = import_anndata(build_anndata(spatial=False), tmp_path, cells=tmp_path / "cells.csv")
    assert_matches_tissue(imported, np.where(np.arange(N_CELLS)[:, None] == 3, np.nan, XY), unit=None)
    assert "1 of 24 cells has no row" in join_notes(imported)
    assert "2 of the 25 rows" in join_notes(imported)


def test_integer_column_types_are_inferred_and_overridable(tmp_path):
    codes = np.array([10, 2, 1] * 8, np.int32)
    path = write_anndata(build_anndata(seurat_clusters=codes, day=codes, n_counts=codes), tmp_path)
    columns = read_paths(path).columns
    assert list(columns["seurat_clusters"].cat.categories) == list(columns["day"].cat.categories) == [1, 2, 10]
    assert columns["n_counts"].dtype == np.int32
    overridden_columns = read_paths(path, numeric=("day",), categorical=("n_counts",)).columns
    assert list(overridden_columns["day"]) == list(codes)
    assert (overridden_columns["day"].dtype, overridden_columns["n_counts"].dtype) == (float, "category")


def test_column_names_with_slash_or_reserved_name_are_imported(tmp_path, library):
    path = write_anndata(build_anndata(name=CELL_TYPES, value=range(N_CELLS), score=XY[:, 0]), tmp_path)
    with h5py.File(path, "r+") as file:
        file.move("obs/score", "obs/T/NK")
        file["obs"].attrs["column-order"] = ["name", "value", "T/NK"]
    dataset = library.add_dataset(read_paths(path), "tissue")
    assert list(dataset.get_column("name").series) == CELL_TYPES
    assert list(dataset.get_column("T/NK").series) == list(XY[:, 0])


def test_legacy_byte_categories_are_decoded(tmp_path):
    path = write_anndata(build_anndata(), tmp_path)
    with h5py.File(path, "r+") as file:
        obs = file["obs"]
        obs["__categories/condition"] = np.array([b"disease", "contrôle".encode()])
        obs["condition"] = np.arange(N_CELLS, dtype=np.int8) % 2
        obs["condition"].attrs["categories"] = obs["__categories/condition"].ref
        obs.attrs.update({"column-order": ["condition"], "encoding-version": "0.1.0"})
    imported = read_paths(path)
    assert list(imported.columns["condition"][:2]) == ["disease", "contrôle"]
    assert imported.roles.condition is None


def test_file_older_than_anndata_0_7_is_imported(tmp_path):
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X"] = COUNTS.astype(np.float32)
        file["obs"] = np.rec.fromarrays(
            [np.array(CELL_IDS, "S"), np.arange(N_CELLS, dtype="i1") % 2], names="index,louvain"
        )
        file["var"] = np.rec.fromarrays([np.array(GENES, "S")], names="index")
        file["uns/louvain_categories"] = np.array([b"T", b"B"])
    for path in tmp_path / "old.h5ad", None:
        imported = read_paths(path or gzip_file(tmp_path / "old.h5ad"))
        assert_matches_tissue(imported, positions=None)
        assert list(imported.columns["louvain"][:2]) == ["T", "B"]


def test_nullable_string_index_is_imported(tmp_path):
    path = write_anndata(build_anndata(), tmp_path)
    with h5py.File(path, "r+") as file, ad.settings.override(allow_write_nullable_strings=True):
        for key, names in ("obs", CELL_IDS), ("var", GENES):
            del file[key]["_index"]
            ad.io.write_elem(file[key], "_index", pd.array(names, "string"))
        assert "mask" in file["obs/_index"]
    imported = read_paths(path)
    assert_matches_tissue(imported)
    assert list(imported.cell_ids) == CELL_IDS


def test_unreadable_optional_elements_are_skipped(tmp_path):
    path = write_anndata(build_anndata(cell_type=CELL_TYPES, odd=CELL_TYPES), tmp_path)
    with h5py.File(path, "r+") as file:
        file["obs/odd"].attrs["encoding-type"] = "from-the-future"
        file.create_group("uns/log1p").attrs["encoding-type"] = "from-the-future"
    imported = read_paths(path)
    assert_matches_tissue(imported)
    assert list(imported.columns) == ["cell_type"]
    assert "'odd' cannot be read" in join_notes(imported)


def test_empty_cells_are_imported_and_reported(tmp_path):
    imported = import_anndata(build_anndata(COUNTS * (np.arange(N_CELLS) > 2)[:, None]), tmp_path)
    assert len(imported.cell_ids) == N_CELLS
    assert "3 of 24 cells have no counts" in join_notes(imported)


def test_only_section_and_label_roles_are_inferred(tmp_path):
    path = write_anndata(
        build_anndata(Sample=["a", "b"] * 12, cell_type=CELL_TYPES, replicate=CELL_TYPES, condition=CELL_TYPES),
        tmp_path,
    )
    roles = read_paths(path).roles
    assert (roles.section, roles.replicate, roles.condition, roles.label) == ("Sample", None, None, "cell_type")
    assert read_paths(path, section="", label="").roles == type(roles)()
    with pytest.raises(NichelensError, match=r"no column 'mouse' to use as the replicate.*'Sample'"):
        read_paths(path, replicate="mouse")


def test_squidpy_cosmx_uses_global_coordinates_and_drops_controls(tmp_path):
    adata = build_anndata(np.hstack([COUNTS, CONTROL_COUNTS]), [*GENES, "NegPrb3", "SystemControl12"], spatial=False)
    adata.obsm["spatial"], adata.obsm["spatial_fov"] = XY % 50, XY / 0.120281
    imported = import_anndata(adata, tmp_path)
    assert_matches_tissue(imported)
    assert list(imported.columns["control_counts"]) == list(CONTROL_COUNTS.sum(axis=1))
    assert len(read_paths(tmp_path / "tissue.h5ad", keep_controls=True).genes) == len(GENES) + 2


def test_scanpy_visium_scale_is_computed_from_array_indices(tmp_path):
    adata = build_anndata(spatial=False, array_row=SPOT_GRID[:, 0], array_col=SPOT_GRID[:, 1])
    adata.obsm["spatial"] = SPOT_XY * 3
    imported = import_anndata(adata, tmp_path)
    assert_matches_tissue(imported, SPOT_XY)
    assert (imported.y_down, imported.observation_type) == (True, "spots")


def test_nan_values_are_imported_as_unmeasured(tmp_path, library):
    values = COUNTS.astype(float)
    values[:10, 4] = np.nan
    dataset = library.add_dataset(import_anndata(build_anndata(values), tmp_path), "tissue")
    assert dataset.is_counts
    np.testing.assert_array_equal(dataset.get_layer().get_gene_values(4), values[:, 4])


def test_dense_matrix_is_read_without_allocating_dense_size(tmp_path):
    path, shape = tmp_path / "wide.h5ad", (3000, 30_000)
    ad.AnnData(sparse.csr_matrix(shape)).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        del file["X"]
        file.create_dataset("X", shape, np.float32, chunks=(50, 3000))[7, 29_000] = 5
    tracemalloc.start()
    values = read_paths(path).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values.nnz, values[7, 29_000]) == (1, 5)
    assert peak < shape[0] * shape[1] * 4 / 5


@pytest.mark.parametrize(
    ("shape", "quantity"), [((limits.MAX_CELLS + 1, 6), "cells"), ((24, limits.MAX_GENES + 1), "genes")]
)
def test_oversized_matrix_is_rejected_from_header(tmp_path, shape, quantity):
    path = write_anndata(build_anndata(), tmp_path)
    with h5py.File(path, "r+") as file:
        del file["X"]
        file.create_dataset("X", shape, np.float32, chunks=(8, 4))
    with pytest.raises(NichelensError, match=f"{max(shape):,} {quantity}, and the limit"):
        read_paths(path)


def test_role_column_above_category_limit_is_rejected(tmp_path):
    n_cells = limits.MAX_CATEGORIES + 1
    names = np.arange(n_cells).astype(str)
    path = write_anndata(
        ad.AnnData(np.ones((n_cells, 1)), pd.DataFrame({"cell_type": "t" + names.astype(object)}, names)), tmp_path
    )
    assert read_paths(path).roles.label is None
    with pytest.raises(NichelensError, match="20,001 distinct values"):
        read_paths(path, label="cell_type")


def test_out_of_range_indices_and_external_links_are_rejected(tmp_path):
    path = write_anndata(build_anndata(sparse.csr_matrix(COUNTS)), tmp_path)
    other_path = write_anndata(build_anndata(), tmp_path, "other.h5ad")
    with h5py.File(path, "r+") as file:
        file["X/indices"][3] = 10**6
    with pytest.raises(NichelensError, match="corrupt"):
        read_paths(path)
    with h5py.File(path, "r+") as file:
        del file["X"]
        file["X"] = h5py.ExternalLink(other_path, "X")
    with pytest.raises(NichelensError, match="in another file"):
        read_paths(path)


def test_largest_count_layer_is_selected_and_boolean_layer_ignored(tmp_path):
    adata = build_anndata(LOG_VALUES)
    adata.layers["detected"] = COUNTS > 0
    assert not import_anndata(adata, tmp_path).is_counts
    adata.layers["ambiguous"], adata.layers["matrix"], adata.layers["spliced"] = COUNTS // 3, COUNTS, COUNTS // 2
    assert_matches_tissue(import_anndata(adata, tmp_path))


def write_slides(tmp_path, positions, **columns):
    obs = pd.DataFrame(columns, index=np.arange(len(positions)).astype(str))
    counts = np.random.default_rng(0).poisson(3, (len(positions), 6))
    return write_anndata(ad.AnnData(counts, obs, obsm={"spatial": positions}), tmp_path)


def test_replicates_with_equal_section_names_get_separate_coordinate_systems(tmp_path, library):
    def import_system_names(path, name):
        return library.add_dataset(read_paths(path, replicate="mouse"), name).coordinate_systems.names

    positions, mice = np.random.default_rng(1).random((800, 2)), np.repeat(["m1", "m2"], 400)
    path = write_slides(tmp_path, positions, mouse=mice, slice=np.tile(np.repeat([1, 2], 200), 2))
    assert import_system_names(path, "a") == ("m1/1", "m1/2", "m2/1", "m2/2")
    assert "'mouse' overlap in space" in join_notes(read_paths(path))

    edited = change_roles(library.add_dataset(read_paths(path, split_sections=False), "later"), replicate="mouse")
    assert edited.coordinate_systems.names == ("m1/1", "m1/2", "m2/1", "m2/2")
    assert edited.get_labels("slice").names == ("1", "2")

    assert import_system_names(write_slides(tmp_path, positions, mouse=mice), "b") == ("m1", "m2")
    tiled_positions = positions + (mice == "m2")[:, None]
    assert import_system_names(write_slides(tmp_path, tiled_positions, mouse=mice, slice=1), "c") == ("1",)


def test_tiled_fields_of_view_are_not_split(tmp_path):
    fovs = np.repeat(np.arange(400), 30)
    positions = np.random.default_rng(1).random((len(fovs), 2)) + np.column_stack(divmod(fovs, 20))
    assert "overlap in space" not in join_notes(read_paths(write_slides(tmp_path, positions, fov=fovs)))


@pytest.mark.parametrize("raw_column_order", [None, "_index", ["features", "_index"]])
def test_seuratdisk_layout_gives_raw_counts_and_factor_levels(tmp_path, raw_column_order):
    adata = build_anndata(SCALED_VALUES[:, :3], GENES[:3], spatial=False)
    adata.raw = build_anndata(sparse.csr_matrix(COUNTS))
    with h5py.File(path := write_anndata(adata, tmp_path), "r+") as file:
        for key, names in ("obs", CELL_IDS), ("raw/var", GENES):
            del file[key]
            file[f"{key}/_index"], file[key].attrs["_index"] = np.array(names, "S"), "_index"
        file["raw/var/features"] = np.array(GENES, "S")
        if raw_column_order:
            file["raw/var"].attrs["column-order"] = raw_column_order
        # SeuratDisk stores no reference from a factor's codes to its levels. R's NA is the smallest int32.
        file["obs/cell_type"] = np.array([-(2**31), *np.arange(1, N_CELLS) % 2], np.int32)
        file["obs/__categories/cell_type"] = np.array([b"B", b"T"])
        file["obs"].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
        file["obs"].attrs["column-order"] = ["cell_type"]
    imported = read_paths(path)
    assert_matches_tissue(imported, positions=None)
    cell_types = imported.columns["cell_type"].cat.add_categories("missing").fillna("missing")
    assert list(cell_types[:3]) == ["missing", "T", "B"]


def test_controls_with_gene_feature_type_are_removed(tmp_path):
    adata = build_anndata(np.hstack([COUNTS, CONTROL_COUNTS]), [*GENES, "NegControlProbe_00042", "Blank-3"])
    adata.var["feature_types"] = "Gene Expression"
    imported = import_anndata(adata, tmp_path)
    assert_matches_tissue(imported)
    assert list(imported.columns["control_counts"]) == list(CONTROL_COUNTS.sum(axis=1))


@pytest.mark.parametrize(("fov_width_px", "pixel_um"), [(4256, 0.120281), (5472, 0.18)])
def test_cosmx_pixel_size_is_inferred_from_fov_spacing(tmp_path, fov_width_px, pixel_um):
    _, cells = build_cosmx_tables(pixel_um, fov_width_px)
    assert_matches_tissue(import_anndata(build_anndata(spatial=False, **cells.to_dict("list")), tmp_path))


def test_loom_default_embedding_is_not_used_as_coordinates(tmp_path):
    columns = {"CellID": CELL_IDS, "_X": XY[:, 1], "_Y": XY[:, 0]}
    loom_path = write_loom(tmp_path / "cells.loom", {"Gene": GENES}, columns)
    for path in loom_path, write_anndata(build_anndata(spatial=False, **columns), tmp_path):
        imported = read_paths(path)
        assert_matches_tissue(imported, positions=None)
        np.testing.assert_array_equal(imported.embeddings["X_embedding"], XY[:, ::-1])
    assert_matches_tissue(read_paths(loom_path, xy=("_Y", "_X")), unit=None)


def test_loom_xy_columns_are_coordinates_unless_equal_to_embedding(tmp_path):
    columns = {"CellID": CELL_IDS, "_X": -XY[:, 0], "_Y": -XY[:, 1], "X": XY[:, 0], "Y": XY[:, 1]}
    assert_matches_tissue(
        read_paths(write_loom(tmp_path / "a.loom", {"Gene": GENES}, columns | {"TSNE": -XY})), unit=None
    )
    assert_matches_tissue(
        read_paths(write_loom(tmp_path / "b.loom", {"Gene": GENES}, columns | {"TSNE": XY})), positions=None
    )


@pytest.mark.parametrize(
    ("categories", "is_ordered", "expected"),
    [
        (["1", "10", "2"], False, ["1", "2", "10"]),
        (["1", "10", "2"], True, ["1", "10", "2"]),
        (["2", "10", "1"], False, ["2", "10", "1"]),
        (["B", "a10", "a2"], False, ["B", "a10", "a2"]),
    ],
)
def test_only_cluster_numbers_sorted_as_text_are_reordered(tmp_path, categories, is_ordered, expected):
    labels = np.resize(categories, N_CELLS)
    adata = build_anndata(cluster=pd.Categorical(labels, categories, is_ordered))
    clusters = read_paths(write_anndata(adata, tmp_path)).columns["cluster"]
    assert (clusters.cat.categories.tolist(), clusters.tolist()) == (expected, labels.tolist())
