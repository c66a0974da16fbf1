"""Tests of the imaging readers on the variants, incomplete copies and damaged files of each vendor's output."""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely
import tifffile
import zarr
from PIL import Image
from scipy import ndimage

from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.images.bitmaps import open_array
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.imaging import label_outlines, table_streams
from nichelens.data.readers.imaging.discovery import find_imaging_sources
from nichelens.data.readers.imaging.outline_tables import build_outline_batch
from nichelens.data.readers.imaging.source_cells import compute_outline_centroids
from nichelens.data.readers.imaging.standalone import read_alignment_matrix
from nichelens.data.runtime.errors import NichelensError
from tests.imaging import spatialdata_builders
from tests.imaging import vendor_builders as builders
from tests.imaging.vendor_builders import CELL_COUNT, COUNTS, GENES, XENIUM_PIXEL_UM
from tests.readers.builders import gzip_file, join_notes, make_directory, read_paths, write_anndata

SLIDE, OTHER_SLIDE = builders.plant_slide(0), builders.plant_slide(1)
MATRIX = np.array([[0.5, -1.25, 1000.5], [1.25, 0.5, -2e-3], [0, 0, 1]])


def find_source(path, permitted_directories=None):
    (source,) = find_imaging_sources(path, ImportOptions(), permitted_directories)
    return source


def read_transcripts(source):
    return pd.concat(
        pd.DataFrame(
            {
                "x": batch.x,
                "y": batch.y,
                "gene": batch.genes.to_pylist(),
                "cell": batch.cell_ids and batch.cell_ids.to_pylist(),
            }
        )
        for batch in source.transcripts.read_batches()
    ).reset_index(drop=True)


def read_rings(outlines):
    return [
        (cell_id, ring.tolist())
        for batch in outlines.read_batches()
        for cell_id, ring in zip(batch.cell_ids.to_pylist(), np.split(batch.vertices, batch.offsets[1:-1]), strict=True)
    ]


def assert_counts_match(source, imported):
    """Assert that the transcripts have the dataset's ids and sum to its counts."""
    table = read_transcripts(source)
    counts = pd.crosstab(table["cell"], table["gene"]).loc[list(imported.cell_ids), GENES]
    np.testing.assert_array_equal(counts, COUNTS)


@pytest.mark.parametrize(
    ("ids", "unassigned_id"),
    [(range(1, CELL_COUNT + 1), -1), ([b"cell%d-1" % index for index in range(CELL_COUNT)], b"UNASSIGNED")],
)
def test_xenium_ids_and_quality_filter_agree_with_count_matrix(tmp_path, ids, unassigned_id):
    builders.write_xenium(tmp_path, SLIDE, ids=list(ids), unassigned_id=unassigned_id)
    source, imported = find_source(tmp_path), read_paths(tmp_path)
    assert_counts_match(source, imported)
    assert read_transcripts(source)["cell"].isna().sum() == 1
    assert [cell_id for cell_id, _ in read_rings(source.outlines[0])] == list(imported.cell_ids)
    np.testing.assert_array_equal(source.read_cells().positions, imported.positions)


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "encoding": "utf-8-sig"}])
def test_text_tables_give_same_result_as_parquet(tmp_path, options):
    source = find_source(builders.write_xenium(tmp_path, SLIDE))
    expected_rings, expected_transcripts = read_rings(source.outlines[0]), read_transcripts(source)
    for name in "transcripts", "cell_boundaries":
        pd.read_parquet(tmp_path / f"{name}.parquet").rename(columns=str.upper).to_csv(
            tmp_path / f"{name}.csv.gz", index=False, **options
        )
        (tmp_path / f"{name}.parquet").unlink()
    gzip_file(tmp_path / "nucleus_boundaries.parquet")
    source = find_source(tmp_path)
    assert read_rings(source.outlines[0]) == expected_rings
    assert len(read_rings(source.outlines[1])) == CELL_COUNT
    pd.testing.assert_frame_equal(read_transcripts(source), expected_transcripts)


def test_rings_are_split_by_label_and_joined_across_batches(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rings = [(f"cell{index // 3}", rng.random((rng.integers(3, 40), 2)).tolist()) for index in range(60)]
    rows = [(cell_id, *vertex, label) for label, (cell_id, ring) in enumerate(rings) for vertex in ring]
    table = pd.DataFrame(rows, columns=["cell_id", "vertex_x", "vertex_y", "label_id"])
    table.to_csv(tmp_path / "nucleus_boundaries.csv", index=False)
    monkeypatch.setattr(table_streams, "CSV_BLOCK_BYTES", 500)  # shorter than the longest rings
    (outlines,) = find_source(tmp_path).outlines
    assert outlines.is_nucleus
    assert read_rings(outlines) == rings


def test_outline_centroids_agree_with_shapely():
    rng = np.random.default_rng(1)
    hulls = shapely.convex_hull(shapely.multipoints(rng.random((40, 7, 2)) * 9 + np.arange(40)[:, None, None] * 1e4))
    hulls[::3] = shapely.reverse(hulls[::3])
    cells = shapely.multipolygons(hulls.reshape(20, 2))
    centroids = compute_outline_centroids([build_outline_batch(pa.array(map(str, range(20))), cells)])
    expected = shapely.get_coordinates(shapely.centroid(cells))[list(map(int, centroids.ids.to_pylist()))]
    np.testing.assert_allclose(centroids.positions, expected, atol=1e-6, rtol=0)


def test_label_outlines_do_not_depend_on_windows(monkeypatch):
    labels = ndimage.label(SLIDE.pixels > 20)[0].astype(np.uint32) * 100_000_001
    (reader,) = open_array(labels, "", has_channel_names=False).readers
    monkeypatch.setattr(label_outlines, "WINDOW_SIDE_PX", 48)
    monkeypatch.setattr(label_outlines, "MARGIN_PX", 16)
    batches = list(label_outlines.iter_label_outlines(reader))
    assert sum(len(batch.cell_ids) for batch in batches) == CELL_COUNT
    cells = compute_outline_centroids(batches)
    expected = ndimage.center_of_mass(
        labels > 0, labels // 100_000_001, [int(label) // 100_000_001 for label in cells.ids.to_pylist()]
    )
    np.testing.assert_allclose(cells.positions, np.array(expected)[:, ::-1] + 0.5, atol=0.3)


def test_damaged_parts_cost_nothing_else(tmp_path):
    builders.write_xenium(tmp_path, SLIDE)
    tifffile.imwrite(tmp_path / "morphology_mip.ome.tif", SLIDE.pixels)
    builders.write_rotated_image(tmp_path, SLIDE)[1].unlink()
    for name in "morphology_focus.ome.tif", "transcripts.parquet":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:60])
    source = find_source(tmp_path)
    assert [image.parts[0].pixels.name for image in source.images] == ["morphology_mip.ome.tif"]
    assert (len(source.outlines), source.transcripts) == (2, None)
    for problem, name in zip(
        source.problems, ["morphology_focus", "imagealignment.csv", "transcripts.parquet"], strict=True
    ):
        assert name in problem


def test_truncated_text_table_raises_while_it_is_read(tmp_path):
    path = builders.write_merscope(tmp_path, SLIDE) / "detected_transcripts.csv"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(NichelensError, match=r"detected_transcripts\.csv cannot be read"):
        read_transcripts(find_source(tmp_path))


def test_link_out_of_permitted_directories_is_listed_and_not_opened(tmp_path):
    directory = builders.write_xenium(tmp_path / "run", SLIDE)
    (tmp_path / "private.json").write_text('{"pixel_size": "confidential"}')
    (directory / "experiment.xenium").unlink()
    (directory / "experiment.xenium").symlink_to(tmp_path / "private.json")
    assert directory / "experiment.xenium" in find_source(directory).paths
    (problem,) = find_source(directory, [directory]).problems
    assert "outside the directories" in problem
    assert "confidential" not in problem


def test_samples_in_one_directory_keep_their_own_files(tmp_path):
    builders.write_xenium(tmp_path, SLIDE, "GSM1_a_")
    builders.write_xenium(tmp_path, OTHER_SLIDE, "GSM2_b_")
    (tmp_path / "GSM2_b_morphology_focus.ome.tif").rename(tmp_path / "morphology_focus.ome.tif")
    first, second = find_imaging_sources(tmp_path, ImportOptions(part="all"))
    assert (first.slide_name, len(first.images), second.slide_name, len(second.images)) == ("GSM1_a", 1, "GSM2_b", 0)
    assert all(path.name.startswith("GSM2_b_") for path in second.paths)
    assert find_source(tmp_path / "GSM1_a_transcripts.parquet").paths == first.paths


def test_merscope_resegmentation_shares_mosaics_but_not_cell_ids(tmp_path):
    builders.write_merscope(tmp_path, SLIDE)
    assert_counts_match(find_source(tmp_path), read_paths(tmp_path))
    for name in "cell_by_gene.csv", "cell_metadata.csv":
        shutil.copy(tmp_path / name, tmp_path / f"cellpose_{name}")
    source = find_source(tmp_path / "cellpose_cell_by_gene.csv")
    assert (len(source.images), source.outlines) == (1, ())
    assert read_transcripts(source)["cell"].isna().all()
    pd.read_parquet(tmp_path / "cell_boundaries.parquet")[2:].to_parquet(tmp_path / "cellpose_micron_space.parquet")
    assert len(read_rings(find_source(tmp_path / "cellpose_cell_by_gene.csv").outlines[0])) == CELL_COUNT


def test_merscope_mosaic_is_scaled_to_manifest_and_needs_transform(tmp_path):
    images = builders.write_merscope(tmp_path, SLIDE) / "images"
    transform = find_source(tmp_path).images[0].transform
    (images / "manifest.json").write_text(json.dumps({"mosaic_width_pixels": 384, "mosaic_height_pixels": 256}))
    np.testing.assert_allclose(find_source(images).images[0].transform, transform @ np.diag([2, 2, 1]))
    (images / "micron_to_mosaic_pixel_transform.csv").unlink()
    source = find_source(tmp_path)
    assert source.images == ()
    assert "micron_to_mosaic_pixel_transform.csv" in source.problems[0]


@pytest.mark.parametrize("columns", [("x_global_px", "y_global_px"), ("X_mm", "Y_mm")])
def test_cosmx_field_without_cells_is_placed_by_calibrated_positions_file(tmp_path, columns):
    (expected,) = find_source(builders.write_cosmx(tmp_path, SLIDE)).images
    assert expected.parts[0].channel_names == ("B", "DAPI")
    cell_path = tmp_path / "S1_metadata_file.csv.gz"
    pd.read_csv(cell_path).query("fov != 4").to_csv(cell_path, index=False)
    source = find_source(tmp_path)
    assert (len(source.images[0].parts), len(source.problems)) == (3, 1)
    positions = np.array([[0, 0], [96, 0], [0, -64], [96, -64]]) + 777
    positions = positions if columns[0] == "x_global_px" else positions[:, ::-1] * 0.00012028
    pd.DataFrame(positions, range(1, 5), columns).to_csv(tmp_path / "S1_fov_positions_file.csv", index_label="FOV")
    (image,) = find_source(tmp_path).images
    assert [part.offset_px for part in image.parts] == [part.offset_px for part in expected.parts]


def test_cropped_cosmx_image_is_not_placed(tmp_path):
    path = builders.write_cosmx(tmp_path, SLIDE, "early") / "CellComposite/CellComposite_F002.jpg"
    Image.fromarray(SLIDE.rgb_pixels[:30, :40]).save(path)
    source = find_source(tmp_path)
    assert source.images == ()
    assert "cropped or scaled" in source.problems[0]
    assert_counts_match(source, read_paths(tmp_path))


def test_visium_full_resolution_image_must_have_texture_of_preview(tmp_path):
    noise = ndimage.gaussian_filter(np.random.default_rng(2).random((512, 768)), 4)
    original = np.dstack([np.interp(noise, (noise.min(), noise.max()), (100, 255)).astype(np.uint8)] * 3)
    directory = builders.write_visium(tmp_path / "outs", SLIDE, factor=0.25)
    Image.fromarray(original).reduce(4).save(directory / "spatial/tissue_hires_image.png")
    tifffile.imwrite(directory / "spatial/cytassist_image.tiff", original[::-1], photometric="rgb")
    (image,) = find_source(tmp_path).images
    assert (image.name, image.parts[0].pixels.name, image.transform[0, 0]) == ("H&E", "tissue_hires_image.png", 4)
    tifffile.imwrite(tmp_path / "scan.btf", original, photometric="rgb", tile=(128, 128))
    (image,) = find_source(tmp_path).images
    assert (image.parts[0].pixels.name, image.transform[0, 0]) == ("scan.btf", 1)


def test_visium_preview_gets_its_own_factor_if_renamed_or_gzipped(tmp_path):
    path = builders.write_visium(tmp_path, SLIDE, factor=0.125) / "spatial/tissue_hires_image.png"
    (path.parent / "scalefactors_json.json").write_text('{"tissue_hires_scalef": 1.25, "tissue_lowres_scalef": 0.375}')
    Image.fromarray(SLIDE.rgb_pixels).resize((600, 400)).save(path)
    gzip_file(path)
    (image,) = find_source(tmp_path).images
    assert (image.parts[0].pixels.shape, image.transform[0, 0]) == ((400, 600, 3), pytest.approx(1 / 0.375))


def test_anndata_image_is_not_given_to_cells_of_unknown_library(tmp_path):
    adata = builders.build_anndata([SLIDE, OTHER_SLIDE])
    source = find_source(write_anndata(adata[CELL_COUNT:].copy(), tmp_path))
    assert source.slide_name == "slide2"
    np.testing.assert_allclose(
        transform_points(source.images[0].transform, OTHER_SLIDE.centres), source.read_cells().positions
    )
    del adata.uns["spatial"]["slide2"]
    adata.obs["library_id"] = np.repeat(["a", "b"], CELL_COUNT)
    source = find_source(write_anndata(adata, tmp_path))
    assert source.images == ()
    assert "library_id" in source.problems[0]


def test_spatialdata_image_of_several_regions_is_one_source_and_needs_no_table(tmp_path):
    store = spatialdata_builders.write_spatialdata(tmp_path / "tissue.zarr", [SLIDE, OTHER_SLIDE], uses_labels=True)
    shutil.rmtree(store / "images/morphology-s2")
    (store / "images/morphology-s1").rename(store / "images/overview")
    shared, *own = find_imaging_sources(store, ImportOptions())
    assert ([image.name for image in shared.images], len(shared.read_cells().ids)) == (["overview"], 2 * CELL_COUNT)
    assert [(source.images, len(source.outlines), bool(source.transcripts)) for source in own] == [((), 1, True)] * 2
    for name in "tables", "labels/cell_labels-s2", "points/transcripts-s2":
        shutil.rmtree(store / name)
    source = find_source(store)
    image_pixels = transform_points(np.linalg.inv(source.images[0].transform), source.read_cells().positions)
    order = np.argsort(source.read_cells().ids.to_pylist())
    np.testing.assert_allclose(image_pixels[order], SLIDE.centres[:, ::-1] + (3, 10), atol=0.3)


@pytest.mark.parametrize(
    ("write", "kept_name"),
    [
        (builders.write_xenium, "morphology_focus.ome.tif"),
        (builders.write_merscope, "images"),
        (builders.write_visium, "spatial"),
    ],
)
def test_directory_with_only_images_is_found(tmp_path, write, kept_name):
    (expected,) = find_source(write(tmp_path / "complete", SLIDE)).images
    (tmp_path / "complete" / kept_name).rename(make_directory(tmp_path / "images-only") / kept_name)
    (image,) = find_source(tmp_path / "images-only").images
    np.testing.assert_array_equal(image.transform, expected.transform)


def test_spatialdata_ignores_ids_of_another_segmentation_and_counts_without_gene_names(tmp_path):
    store = spatialdata_builders.write_spatialdata(tmp_path / "tissue.zarr", [SLIDE])
    shutil.rmtree(store / "tables/table/var")
    imported = read_paths(store)
    np.testing.assert_array_equal(
        pd.DataFrame(imported.values.toarray(), columns=imported.genes["name"])[GENES], COUNTS
    )
    root, ids = zarr.open_group(store), spatialdata_builders.INSTANCE_IDS[::-1]
    spatialdata_builders.write_points(root, store, "transcripts-s1", SLIDE, "system1", ids)
    polygons = shapely.polygons(SLIDE.get_rings() * spatialdata_builders.PIXEL_UM)
    spatialdata_builders.write_shapes(root, store, "cell_boundaries-s1", polygons, "system1", ids)
    source = find_source(store)
    assert read_transcripts(source)["cell"].isna().all()
    with pytest.raises(NichelensError, match="not those of the table's cells"):
        read_rings(source.outlines[0])
    assert "without expression" in join_notes(read_paths(store))


@pytest.mark.parametrize(
    ("write", "removed_patterns"),
    [
        (builders.write_xenium, ["cells.parquet"]),
        (builders.write_xenium, ["*.h5"]),
        (builders.write_xenium, ["*.h5", "cell*", "nucleus*"]),
        (builders.write_merscope, ["cell_metadata.csv"]),
        (builders.write_merscope, ["cell_metadata.csv", "cell_by_gene.csv"]),
        (builders.write_cosmx, ["*exprMat*"]),
        (builders.write_cosmx, ["*exprMat*", "*metadata*", "*polygons*"]),
    ],
)
def test_incomplete_output_gives_dataset_of_complete_output(tmp_path, write, removed_patterns):
    expected = read_paths(write(tmp_path, SLIDE))
    for path in [path for pattern in removed_patterns for path in tmp_path.glob(pattern)]:
        path.unlink(missing_ok=True)
    imported = read_paths(tmp_path)
    rows = pd.Index(imported.cell_ids).get_indexer(expected.cell_ids)
    counts = pd.DataFrame(imported.values.toarray(), columns=imported.genes["name"])
    np.testing.assert_array_equal(counts[GENES].iloc[rows], COUNTS)
    np.testing.assert_allclose(imported.positions[rows], expected.positions, atol=0.01 * XENIUM_PIXEL_UM)
    assert imported.y_down == expected.y_down
    assert "here is no c" in join_notes(imported)
    assert len(find_source(tmp_path).images) == 1


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,1000.5\n1.25,0.5,-2e-3\n0,0,1\n",
        "\ufeff0.5, -1.25, 1000.5\r\n\r\n1.25, 0.5, -0.002\r\n,,\r\n",
        "Alignment of run 7\na;b;c\n0,5;-1,25;1000,5\n1,25;0,5;-0,002\n0;0;1",
        '"0,5","-1,25","1000,5"\n"1,25","0,5","-0,002"\n0,0,1',
        "# pixels to pixels\n5.0e-01\t-1.25e+00\t1.0005e+03\n1.25  .5  \N{MINUS SIGN}0.002",
        "0.5,(1.25),1000.5\n1.25,0.5,(0.002)",
        "[[0.5, -1.25, 1000.5], [1.25, 0.5, -0.002], [0, 0, 1]]",
        ",0,1,2\n0,0.5,-1.25,1000.5\n1,1.25,0.5,-0.002\n2,0,0,1\n",
        '"","V1","V2","V3"\n"1",0.5,-1.25,1000.5\n"2",1.25,0.5,-0.002\n',
    ],
)
def test_alignment_matrix_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "matrix.csv").write_text(text, newline="")
    np.testing.assert_array_equal(read_alignment_matrix(tmp_path / "matrix.csv"), MATRIX)


def test_explorer_archive_places_image_beside_it(tmp_path):
    builders.write_xenium(tmp_path, SLIDE)
    image_path, matrix_path = builders.write_rotated_image(make_directory(tmp_path / "scan"), SLIDE)
    image_path.rename(tmp_path / "scan.ome.tif")
    with zipfile.ZipFile(tmp_path / "scan_alignment_files.zip", "w") as archive:
        archive.write(matrix_path, "scan_alignment_files/matrix.csv")
        archive.writestr("scan_alignment_files/keypoints.csv", "fixedX,fixedY,alignmentX,alignmentY")
    image = find_source(tmp_path).images[1]
    np.testing.assert_allclose(image.transform[:2], XENIUM_PIXEL_UM * np.loadtxt(matrix_path, delimiter=",")[:2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 rows"),
        ("1,0\n0,1", "2 or 3 rows of 3"),
        ("1,0,0\n0,1,0\n5,7,1", "transpose"),
        ("1,2,0\n2,4,0", "not invertible"),
        ("1,0,5\nnan,1,7\n0,0,1", "'nan,1,7'"),
        ("1,NA,5\n0,1,7\n0,0,1", "first row"),
        ("1 0 5 0 1 7", "one line"),
        ("1,0,0\n" * 20_000, "too large"),
    ],
    ids=range(8),
)
def test_invalid_alignment_matrix_names_cause(tmp_path, text, message):
    (tmp_path / "matrix.csv").write_text(text)
    with pytest.raises(NichelensError, match=message):
        read_alignment_matrix(tmp_path / "matrix.csv")
