"""Tests that commands which write files protect imported files and the library, and check the suffix."""

import anndata as ad
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.editing.trash import move_to_trash
from tests.quality.builders import apply_filter
from tests.readers import builders
from tests.readers.builders import CELL_IDS, CELL_TYPES, build_anndata, read_paths, write_anndata


@pytest.fixture
def source_path(tmp_path, library):
    path = write_anndata(build_anndata(cell_type=CELL_TYPES), tmp_path)
    library.add_dataset(read_paths(path), "t")
    return path


def run_command(library, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--library", str(library.directory)], catch_exceptions=False)


def assert_rejected(library, arguments, protected_path, message):
    content = protected_path.read_bytes() if protected_path.exists() else None
    result = run_command(library, *arguments)
    assert (result.exit_code, message in " ".join(result.output.split())) == (1, True), result.output
    assert (protected_path.read_bytes() if protected_path.exists() else None) == content


def test_export_replaces_file_only_with_overwrite(tmp_path, library, source_path):
    output_path = tmp_path / "out.h5ad"
    output_path.write_text("earlier")
    assert_rejected(library, ["export", "t", output_path], output_path, "--overwrite")
    for _ in range(2):
        assert run_command(library, "export", "t", output_path, "--overwrite").exit_code == 0
    assert list(ad.read_h5ad(output_path).obs_names) == CELL_IDS


@pytest.mark.parametrize("name", ["out.rds", "out.csv", "out.h5", "out.zarr", "out.h5ad.gz", "out"])
def test_export_rejects_other_suffixes(tmp_path, library, source_path, name):
    assert_rejected(library, ["export", "t", tmp_path / name, "--overwrite"], tmp_path / name, "is a .h5ad file")


@pytest.mark.parametrize("link_type", ["direct", "symlink", "hard link", "linked directory"])
def test_export_never_overwrites_source_file(tmp_path, library, source_path, link_type):
    (tmp_path / "symlink.h5ad").symlink_to(source_path)
    (tmp_path / "hard.h5ad").hardlink_to(source_path)
    (tmp_path / "alias").symlink_to(tmp_path)
    names = {"symlink": "symlink.h5ad", "hard link": "hard.h5ad", "linked directory": f"alias/{source_path.name}"}
    output_path = tmp_path / names.get(link_type, source_path.name)
    assert_rejected(library, ["export", "t", output_path, "--overwrite"], source_path, "t was imported from it")


def test_export_protects_source_of_trashed_dataset(tmp_path, library, source_path):
    other_source = write_anndata(build_anndata(), tmp_path, "other.h5ad")
    move_to_trash(library.add_dataset(read_paths(other_source), "other"))
    assert_rejected(library, ["export", "t", other_source, "--overwrite"], other_source, "other was imported from it")


@pytest.mark.parametrize("is_filtered", [False, True])
def test_export_recognizes_moved_source_by_cell_ids(tmp_path, library, source_path, is_filtered):
    if is_filtered:
        apply_filter(library.dataset("t"), ("cell_type", CELL_TYPES[0]))
    moved_path = source_path.rename(tmp_path / "moved.h5ad")
    assert_rejected(library, ["export", "t", moved_path, "--overwrite"], moved_path, "may be the imported file")


def test_output_inside_library_is_rejected(tmp_path, library, source_path):
    (tmp_path / "alias").symlink_to(library.dataset("t").directory)
    output_path = tmp_path / "alias/out.h5ad"
    assert_rejected(library, ["export", "t", output_path, "--overwrite"], output_path, "inside the library")
    output_path = library.directory / "out.csv"
    assert_rejected(library, ["analyze", "markers", "t", "--out", output_path], output_path, "inside the library")


def test_analyze_replaces_existing_output(tmp_path, library, source_path):
    (tmp_path / "out.csv").write_text("earlier")
    assert run_command(library, "analyze", "markers", "t", "--out", tmp_path / "out.csv").exit_code == 0
    assert "log2_fold_change" in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("name", ["counts.csv", "cells.csv"])
def test_analyze_never_overwrites_imported_table(tmp_path, library, name):
    directory = builders.write_count_table(tmp_path / "run")
    library.add_dataset(read_paths(directory), "t")
    assert_rejected(library, ["analyze", "markers", "t", "--out", directory / name], directory / name, "imported from")


@pytest.mark.parametrize("name", ["out.xlsx", "out.tsv", "out.h5ad", "out.csv.gz"])
def test_analyze_rejects_other_suffixes(tmp_path, library, source_path, name):
    assert_rejected(library, ["analyze", "markers", "t", "--out", tmp_path / name], tmp_path / name, "is a .csv file")
