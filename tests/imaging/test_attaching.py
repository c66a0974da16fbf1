"""Attaching through commands and Python: what is stored, what a failure costs, and what maintenance covers."""

import errno
import shutil
import stat
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tifffile

from nichelens.data.editing import attachments
from nichelens.data.editing.trash import move_to_trash, restore_from_trash
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.imaging.affine import build_affine, transform_points
from nichelens.data.imaging.placement import list_placements
from nichelens.data.imaging.transcripts.store import open_transcripts
from nichelens.data.library import Library
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.imaging.discovery import find_imaging_sources
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.api import Workspace
from nichelens.models.ingestion.attaching import attach_path
from nichelens.models.jobs.attach_options import AttachOptions
from nichelens.models.maintenance.retention import purge_dataset
from tests.imaging.attachment_builders import PIXEL_UM, draw_cells, read_pixels_under_cells, write_slide
from tests.readers.builders import N_CELLS, XY, build_anndata
from tests.server.clients import run_command

EVERYWHERE = -1e9, -1e9, 1e9, 1e9


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "a")


@pytest.fixture
def add(library):
    return partial(Workspace(library.directory, quiet=True).add, name="Study")


def run(library, arguments, exit_code=0):
    result = run_command(library, arguments)
    assert result.exit_code == exit_code, result.output
    return result.output


def list_kinds(library):
    return sorted(attachment.kind for attachment in library.dataset("Study").manifest.attachments)


def list_leftovers(library):
    """Return what the datasets' directory holds beyond the datasets and the attachments in their manifests."""
    datasets = library.list_datasets()
    expected = {dataset.directory for dataset in datasets}
    expected |= {dataset.paths.attachments / entry.id for dataset in datasets for entry in dataset.manifest.attachments}
    return {*library.paths.datasets.iterdir(), *library.paths.datasets.glob("*/attachments/*")} - expected


def test_add_gives_each_of_two_indistinguishable_slides_its_own_image(library, slide, tmp_path):
    other_slide = write_slide(tmp_path / "b", brightness=90)
    assert "Morphology of 2 slides: about" in run(library, f"add {slide} {other_slide} --name Study --dry-run")
    run(library, f"add {slide} {other_slide} --name Study --um-per-unit 3")
    run(library, "edit Study --position-scale 0.5")
    dataset = library.dataset("Study")
    assert read_pixels_under_cells(dataset).tolist() == [200] * N_CELLS + [90] * N_CELLS
    for placement in list_placements(dataset, "transcripts"):
        x, y, _, cells = open_transcripts(placement.directory).query(EVERYWHERE, None)
        positions = transform_points(placement.transform, np.column_stack([x, y]))
        np.testing.assert_allclose(positions, dataset.layout().positions[cells], atol=0.05)
        assert set(dataset.sections.codes[cells]) == placement.section_indices
    assert "Choose one of 'a', 'b'" in run(library, f"attach Study {other_slide}", exit_code=1)
    assert run(library, f"attach Study {other_slide} --section b").count("Already attached") == 3
    assert library.dataset("Study").manifest == dataset.manifest
    modes = {stat.S_IMODE(path.stat().st_mode) for path in dataset.paths.attachments.rglob("*")}
    assert modes == {0o600, 0o700}


def test_processed_anndata_gets_the_instrument_directory_and_keeps_its_results(add, slide):
    adata = build_anndata()[3:].copy()
    adata.obs_names += "-0"
    adata.obsm["spatial"] = (adata.obsm["spatial"] - 100) * [1, -1]
    atlas = add(adata)
    atlas.analyze("qc")
    results = atlas.dataset.manifest.current_results
    assert atlas.attach(slide, skip="transcripts")["name"].tolist() == ["Cell outlines", "Morphology"]
    assert set(read_pixels_under_cells(atlas.dataset)) == {200}
    assert atlas.dataset.manifest.current_results == results != {}
    assert atlas.to_anndata().n_obs == N_CELLS - 3


def test_transcripts_without_cell_ids_are_assigned_by_the_outlines(add, slide):
    pd.read_parquet(slide / "transcripts.parquet").drop(columns="cell_id").to_parquet(slide / "transcripts.parquet")
    [placement] = list_placements(add(slide).dataset, "transcripts")
    x, y, _, cells = open_transcripts(placement.directory).query(EVERYWHERE, None)
    assert cells.min() >= 0
    np.testing.assert_allclose(np.column_stack([x, y]), XY[cells], atol=2)


def test_damaged_part_costs_nothing_else(library, slide):
    path = slide / "transcripts.parquet"
    content = path.read_bytes()
    path.write_bytes(content[:4] + bytes(400) + content[404:])
    assert "transcripts.parquet" in run(library, f"add {slide} --name Study")
    assert (list_kinds(library), list_leftovers(library)) == (["cell outlines", "image"], set())
    path.write_bytes(content)
    run(library, f"attach Study {slide}")
    assert list_kinds(library) == ["cell outlines", "image", "transcripts"]


@pytest.mark.parametrize("event", ["edit", "deletion", "interruption", "full disk", "full disk at the commit"])
def test_event_during_attaching_loses_nothing_and_leaves_nothing(library, add, slide, event, monkeypatch):
    dataset = add(slide, skip="all").dataset
    [source], is_pending = find_imaging_sources(slide, ImportOptions()), True

    def fail_to_store(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def read_batches():
        nonlocal is_pending
        if is_pending:
            is_pending = False
            match event:
                case "edit":
                    run(library, "filter Study --min-counts 9")
                case "deletion":
                    move_to_trash(dataset)
                case "interruption":
                    raise KeyboardInterrupt
                case "full disk":
                    fail_to_store()
                case _:
                    monkeypatch.setattr(Library, "store_dataset", fail_to_store)
        return source.transcripts.read_batches()

    hooked_source = replace(source, images=(), transcripts=replace(source.transcripts, read_batches=read_batches))
    if event == "edit":
        assert attachments.attach_source(dataset, hooked_source).n_cells < N_CELLS
    else:
        with pytest.raises((NichelensError, KeyboardInterrupt), match=r"deleted meanwhile|disk is full|^$"):
            attachments.attach_source(dataset, hooked_source)
    assert list_leftovers(library) == set()
    if event == "deletion":
        restore_from_trash(library, "Study")
    assert list_kinds(library) == ["cell outlines", "transcripts"][: 1 + (event == "edit")]


def test_free_space_is_checked_first(library, slide, monkeypatch):
    monkeypatch.setattr(attachments.shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * 10**6))
    assert run(library, f"add {slide} --name Study").count("only 5.0 MB free") == 3
    assert list_kinds(library) == []


def test_single_image_is_hidden_until_it_is_aligned(library, add, slide, tmp_path):
    atlas = add(slide, skip="all", um_per_unit=2)
    tifffile.imwrite(path := tmp_path / "stain.tif", draw_cells(77).T)  # a mirrored slide
    to_file = build_affine(PIXEL_UM)[:, [1, 0, 2]]
    assert atlas.attach(path, name="H&E")["is_aligned"].tolist() == [False]
    assert list_placements(atlas.dataset, "image") == []
    points = np.array([[0, 0], [300, 10], [20, 700], [400, 800]])
    tissue_points = 2 * transform_points(to_file, points)
    np.testing.assert_allclose(atlas.align_image("h&e", points, tissue_points), 0, atol=1e-9)
    assert set(read_pixels_under_cells(atlas.dataset, "H&E")) == {77}

    np.savetxt(tmp_path / "matrix.csv", to_file, delimiter=",")
    np.savetxt(tmp_path / "he_imagealignment.csv", build_affine(1 / 0.2125) @ to_file, delimiter=",")
    table = pd.DataFrame(np.hstack([points, tissue_points]), columns=["Image X", "image_y", "tissue_x", "tissue_y"])
    table.to_csv(tmp_path / "points.csv", sep=";", index=False)
    for option, name in ("matrix", "matrix"), ("matrix", "he_imagealignment"), ("landmarks", "points"):
        atlas.undo()
        assert list_placements(atlas.dataset, "image") == []
        run(library, f"attach Study {path} --{option} {tmp_path / name}.csv")
        assert set(read_pixels_under_cells(atlas.dataset, "H&E")) == {77}
    assert len(list(atlas.dataset.paths.attachments.iterdir())) == 1
    assert "no cell lies on the image" in run(library, f"attach Study {path} --pixel-size 0.001", exit_code=1)
    tifffile.imwrite(path := tmp_path / "upright.tif", draw_cells(55))
    atlas.attach(path, pixel_size=2 * PIXEL_UM)
    atlas.attach(shutil.copy(path, tmp_path / "copy.tif"), matrix=build_affine(PIXEL_UM))
    assert {*read_pixels_under_cells(atlas.dataset, "upright"), *read_pixels_under_cells(atlas.dataset, "copy")} == {55}


def test_files_of_a_removed_attachment_stay_exactly_as_long_as_an_undo_needs_them(library, add, slide):
    atlas = add(slide)
    run(library, "attachments rename Study morphology DAPI")
    run(library, "attachments remove Study DAPI")
    assert add(slide).list_attachments()["kind"].tolist() == ["cell outlines", "transcripts"]
    assert "attachment" not in run(library, "clean --older-than 0")
    atlas.undo()
    assert set(read_pixels_under_cells(atlas.dataset, "DAPI")) == {200}
    run(library, "attachments remove Study DAPI --permanently")
    assert list_leftovers(library) == set()
    atlas.remove_attachment("Transcripts")
    library.update_dataset(atlas.dataset, lambda dataset: dataset.with_manifest(history=()))
    assert "1 attachment" in run(library, "clean --dry-run")
    assert len(list_leftovers(library)) == 1
    run(library, "clean")
    assert (list_kinds(library), list_leftovers(library)) == (["cell outlines"], set())


def test_check_reports_and_repairs_attachments_without_touching_the_dataset(library, add, slide):
    atlas = add(slide, link=True)
    image_path = slide / "morphology_focus.ome.tif"
    assert "linked" in run(library, "attachments list Study")
    with pytest.raises(NichelensError, match="imported from it"):
        resolve_output_path(library, image_path, [".tif"], overwrite=True)
    assert "is intact" in run(library, "check")
    [placement] = list_placements(atlas.dataset, "transcripts")
    path = max(placement.directory.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[::-1])
    image_path.rename(slide / "moved")
    output = run(library, "check", exit_code=1)
    assert "the transcripts of 'Study'" in output
    assert image_path.name in output
    run(library, "check --repair")
    assert list_kinds(library) == ["cell outlines"]
    assert "is intact" in run(library, "check")
    move_to_trash(atlas.dataset)
    purge_dataset(library, "Study")
    assert list(library.paths.quarantine.iterdir()) == []
    assert (slide / "moved").exists()


def test_moved_linked_image_is_relinked_under_its_new_name(add, slide, tmp_path):
    atlas = add(slide, link=True)
    atlas.rename_image("Morphology", "DAPI")
    moved_slide = slide.rename(tmp_path / "moved")
    assert atlas.list_attachments()["problem"].notna().sum() == 1
    assert atlas.attach(moved_slide, link=True)["problem"].isna().tolist() == [True] * 3
    assert set(read_pixels_under_cells(atlas.dataset, "DAPI")) == {200}


def test_files_outside_the_permitted_directories_are_not_attached(add, slide, tmp_path):
    dataset, private_slide = add(slide, skip="all").dataset, write_slide(tmp_path / "private")
    for name in "transcripts.parquet", "morphology_focus.ome.tif":
        (slide / name).unlink()
        (slide / name).symlink_to(private_slide / name)
    dataset, failures = attach_path(dataset, slide, AttachOptions(is_linked=True), Progress(), [slide])
    assert [attachment.kind for attachment in dataset.manifest.attachments] == ["cell outlines"]
    assert ["outside the directories" in failure for failure in failures] == [True, True]
    for path, options in (private_slide, AttachOptions()), (slide, AttachOptions(matrix=str(private_slide / "m.csv"))):
        with pytest.raises(NichelensError, match="outside the directories"):
            attach_path(dataset, path, options, Progress(), [slide])


def test_images_of_an_anndata_in_memory_are_copied(add):
    adata = build_anndata()
    image = np.repeat(draw_cells(200)[..., None], 3, axis=2)
    adata.uns["spatial"] = {
        "slide": {"images": {"hires": image}, "scalefactors": {"tissue_hires_scalef": 1 / PIXEL_UM}}
    }
    dataset = add(adata, link=True).dataset
    [attachment] = dataset.manifest.attachments
    assert (attachment.is_linked, attachment.source_path, attachment.files) == (False, "", ())
    assert set(read_pixels_under_cells(dataset, attachment.name)) == {200}
