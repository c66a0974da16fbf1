"""Attaching beside what a library already has: earlier versions, earlier attachments and changed files."""

import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.imaging import parts
from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.placement import list_placements
from nichelens.data.imaging.transcripts.store import open_transcripts
from nichelens.data.readers.formats import anndata_positions
from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Workspace
from nichelens.models.ingestion import imaging_preview
from tests.imaging.attachment_builders import PIXEL_UM, draw_cells, read_pixels_under_cells, write_slide
from tests.readers.builders import GENES, N_CELLS, XY, build_anndata
from tests.server.clients import run_command


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "a")


@pytest.fixture
def add(library):
    return partial(Workspace(library.directory, quiet=True).add, name="Study")


def read_transcripts(dataset):
    """Return the gene and the cell of each transcript."""
    [placement] = list_placements(dataset, "transcripts")
    return open_transcripts(placement.directory).query((-np.inf, -np.inf, np.inf, np.inf))[2:]


def test_first_attachment_raises_the_format_and_a_filter_does_not_lower_it(library, add, slide):
    atlas = add(slide, skip="all")
    assert json.loads(library.paths.marker.read_text()) == {"format": 1}
    atlas.attach(slide, skip=["images", "transcripts"])
    atlas.remove_attachment("Cell outlines")
    assert run_command(library, "filter Study --min-counts 9").exit_code == 0
    assert json.loads(library.paths.marker.read_text()) == {"format": 3}


def test_notebook_finds_the_dataset_that_was_added_before_y_down_was_detected(add, monkeypatch):
    adata = build_anndata()
    adata.uns["spatial"] = {"a": {"images": {"hires": draw_cells(200)}, "scalefactors": {"tissue_hires_scalef": 2}}}
    with monkeypatch.context() as patch:
        patch.setattr(anndata_positions, "_has_images", lambda root: False)
        earlier_dataset = add(adata, skip="all").dataset
    assert add(adata, skip="all").dataset.manifest == earlier_dataset.manifest
    with pytest.raises(NichelensError, match="already has a dataset"):
        add(adata, y_down=True)


def test_undo_does_not_give_cells_two_sets_of_transcripts(add, slide):
    atlas = add(slide, skip=["images", "outlines"])
    atlas.remove_attachment("Transcripts")
    pd.read_parquet(slide / "transcripts.parquet")[:5].to_parquet(slide / "transcripts.parquet")
    atlas.attach(slide, skip=["images", "outlines"])
    with pytest.raises(NichelensError, match="attached twice"):
        atlas.undo()


def test_attaching_to_one_section_takes_nothing_from_another(add, slide, tmp_path):
    adata = build_anndata()
    adata.obs["side"] = np.where(XY[:, 0] < np.median(XY[:, 0]), "left", "right")
    atlas, path = add(adata, section="side"), tmp_path / "stain.tif"
    atlas.attach(slide, skip=["images", "transcripts"])
    with pytest.raises(NichelensError, match="'right' also uses"):
        atlas.attach(slide, section="left", skip=["images", "transcripts"])
    tifffile.imwrite(path, draw_cells(55))
    atlas.attach(path, section=["left", "right"], pixel_size=PIXEL_UM)
    atlas.attach(path, section="left", pixel_size=1.1 * PIXEL_UM)
    assert set(read_pixels_under_cells(atlas.dataset, "stain")) == {55}


def test_file_that_was_edited_outside_the_hashed_blocks_is_stored_again(add, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "HASHED_BLOCK_BYTES", 1)
    atlas, path = add(slide, skip="all"), tmp_path / "stain.tif"
    for brightness in 55, 77:
        tifffile.imwrite(path, draw_cells(brightness))
        os.utime(path, (path.stat().st_mtime + brightness,) * 2)
        assert len(atlas.attach(path, pixel_size=PIXEL_UM)) == 1
        assert set(read_pixels_under_cells(atlas.dataset, "stain")) == {brightness}


def test_transcripts_get_their_cells_from_all_outlines_that_come_later(add, slide):
    pd.read_parquet(slide / "transcripts.parquet").drop(columns="cell_id").to_parquet(slide / "transcripts.parquet")
    adata = build_anndata()
    adata.obs["field"] = np.where(XY[:, 0] < np.median(XY[:, 0]), "left", "right")
    atlas = add(adata, section="field")
    atlas.attach(slide, skip=["images", "outlines"])
    assert set(read_transcripts(atlas.dataset)[1]) == {-1}
    for section in "left", "right":
        atlas.attach(slide, section=section, skip=["images", "transcripts"])
    atlas.attach(slide, skip=["images", "outlines"])
    assert sorted(read_transcripts(atlas.dataset)[1]) == list(range(N_CELLS))


def test_symbol_of_two_genes_costs_only_its_own_transcripts(library, add, slide):
    imported = add(slide, skip="all").dataset
    genes = imported.genes.assign(name=[f"id{index}" for index in range(len(GENES))], symbol=[*GENES[:-1], GENES[1]])
    library.add_dataset(replace(read_dataset([slide]), genes=genes), "By id")
    table = pd.read_parquet(slide / "transcripts.parquet")
    table.assign(feature_name=[GENES[1], *table["feature_name"][1:]]).to_parquet(slide / "transcripts.parquet")
    atlas = Workspace(library.directory, quiet=True)["By id"]
    atlas.attach(slide, skip=["images", "outlines"])
    assert read_transcripts(atlas.dataset)[0].tolist() == [0] * (N_CELLS - 1)


def test_merscope_transcripts_are_assigned_within_their_own_plane(add, tmp_path):
    """Two cells lie above each other at each position."""
    ids, planes, positions = np.arange(N_CELLS * 2) + 100, np.repeat([0, 1], N_CELLS), np.vstack([XY, XY])
    squares = shapely.to_wkb(shapely.box(*(positions - 2).T, *(positions + 2).T))
    pd.DataFrame({"EntityID": ids, "ZIndex": planes, "Geometry": squares}).to_parquet(
        tmp_path / "cell_boundaries.parquet"
    )
    pd.DataFrame({"cell": ids, GENES[0]: 1 - planes, GENES[1]: planes}).to_csv(
        tmp_path / "cell_by_gene.csv", index=False
    )
    table = pd.DataFrame(positions, columns=["global_x", "global_y"])
    table.assign(global_z=planes, gene=np.take(GENES, planes)).to_csv(tmp_path / "detected_transcripts.csv")
    genes, cells = read_transcripts(add(tmp_path / "cell_by_gene.csv").dataset)
    assert sorted(cells) == list(range(len(ids)))
    np.testing.assert_array_equal(genes, planes[cells])


def test_real_merscope_transcripts_without_cell_ids_reproduce_the_count_matrix(add, shared_data):
    dataset = add(shared_data / "imaging/merscope_vpt", skip="images").dataset
    (genes, cells), counts = read_transcripts(dataset), np.zeros((dataset.n_cells, len(dataset.genes)))
    np.add.at(counts, (cells[cells >= 0], genes[cells >= 0]), 1)
    np.testing.assert_array_equal(counts, dataset.sparse_layer().by_cell.toarray())


def test_pixel_size_prevents_reading_a_matrix_as_explorers(add, tmp_path):
    """The cells lie in the corner of the image that it would cover under Explorer's reading."""
    pixels = np.pad(draw_cells(55), ((0, 1550), (0, 3040)))
    tifffile.imwrite(path := tmp_path / "stain.ome.tif", pixels, metadata={"PhysicalSizeX": PIXEL_UM})
    np.savetxt(tmp_path / "matrix.csv", build_affine(PIXEL_UM), delimiter=",")
    atlas = add(build_anndata())
    atlas.attach(path, matrix=tmp_path / "matrix.csv")
    assert set(read_pixels_under_cells(atlas.dataset, "stain")) == {55}


def test_preview_extrapolates_the_size_of_further_slides(slide, tmp_path, monkeypatch):
    monkeypatch.setattr(imaging_preview, "MAX_ESTIMATED_IMAGES", 1)
    single, double = (
        imaging_preview.preview_imaging(read_dataset(paths)).parts[0]
        for paths in ([slide], [slide, write_slide(tmp_path / "b")])
    )
    assert (double.group, double.copied_bytes) == ("images", pytest.approx(2 * single.copied_bytes, rel=0.01))


def test_alignment_and_cell_table_are_protected_from_overwriting(library, add, slide, tmp_path):
    atlas = add(build_anndata())
    atlas.attach(slide, skip=["images", "transcripts"])
    np.savetxt(matrix_path := tmp_path / "matrix.csv", build_affine(PIXEL_UM), delimiter=",")
    atlas.attach(slide / "morphology_focus.ome.tif", matrix=matrix_path)
    for path in matrix_path, next(slide.glob("cells.*")):
        with pytest.raises(NichelensError, match="imported from it"):
            resolve_output_path(library, path, [path.suffix], overwrite=True)


def test_unreadable_linked_file_is_a_problem_that_maps_report_without_its_directory(add, slide):
    atlas, path = add(slide, link=True, skip=["outlines", "transcripts"]), slide / "morphology_focus.ome.tif"
    path.unlink()
    path.symlink_to(path)  # ELOOP, which unlike a missing permission also applies to root
    assert "cannot be read" in atlas.list_attachments()["problem"][0]
    with pytest.raises(NichelensError, match=path.name) as error:
        read_pixels_under_cells(atlas.dataset)
    assert str(slide) not in str(error.value)
