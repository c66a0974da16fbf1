"""Tests of importing, joining, editing and deleting datasets through the command line."""

import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.editing.trash import list_trash
from nichelens.data.export.h5ad import write_h5ad
from nichelens.models.running import get_cached_result, run
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.locate import Locate
from tests.builders import simulate_striped_tissue
from tests.readers import builders
from tests.readers.builders import (
    CELL_IDS,
    CELL_TYPES,
    GENES,
    N_CELLS,
    SHUFFLED_ROWS,
    XY,
    build_anndata,
    read_paths,
    write_anndata,
)
from tests.server.fixture_library import LIBRARIES_DIRECTORY


@pytest.fixture
def run_cli(library):
    """A function that runs a `nichelens` command on `library`, checks its exit status and returns its output."""

    def invoke_command(*arguments, fails=False):
        command_line = [*map(str, arguments), "--library", str(library.directory)]
        result = CliRunner().invoke(main, command_line, catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return invoke_command


def test_add_prints_summary_and_applies_options(tmp_path, library, run_cli):
    directory = builders.write_merscope(tmp_path / "region_0")
    output = run_cli("add", directory, "--name", "liver", "--dry-run")
    assert all(text in output for text in ("MERSCOPE", "24 cells × 6 genes", "Removed 2 control features"))
    assert library.list_datasets() == []
    run_cli("add", directory, "--name", "liver", "--um-per-unit", 2, "--y-up")
    layout = library.dataset("liver").layout()
    np.testing.assert_allclose(layout.positions, XY * 2)
    assert not layout.y_down
    assert "already has a dataset" in run_cli("add", directory, "--name", "Liver", fails=True)


WRITERS = {
    "h5ad": lambda directory: write_anndata(build_anndata(), directory),
    "xenium": builders.write_xenium,
    "merscope": builders.write_merscope,
    "cosmx": lambda directory: builders.write_cosmx(directory, *builders.build_cosmx_tables()),
    "visium": lambda directory: builders.write_visium(directory, "tissue_positions.parquet", microns_per_pixel=0.5),
    "proseg": builders.write_proseg,
    "10x": builders.write_tenx_directory,
    "loom": lambda directory: builders.write_loom(directory / "a.loom", {"Gene": GENES}, {"CellID": CELL_IDS}),
    "gef": lambda directory: builders.write_cell_gef(directory / "a.cellbin.gef"),
    "gem": lambda directory: builders.gzip_file(
        builders.write_gem(directory / "a.gem", builders.build_molecule_table())
    ),
    "count table": builders.write_count_table,
}


def truncate_content(content, suffix):
    """Return about half of `content`. A CSV file is cut in the middle of a row."""
    length = len(content) // 2
    if suffix == ".csv":
        length = content.index(b",", content.index(b"\n", length)) + 2
    return content[:length]


@pytest.mark.parametrize("format_name", WRITERS)
def test_add_rejects_corrupt_files_and_leaves_library_unchanged(tmp_path, library, run_cli, format_name):
    directory = builders.make_directory(tmp_path / "input")
    WRITERS[format_name](directory)
    run_cli("add", directory, "--name", "intact")
    library_files = sorted(library.directory.rglob("*"))
    error_page = b"<html>\n<body>Not found</body>\n</html>\n"
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        for corrupt_content in truncate_content(content, path.suffix), b"", error_page, bytes(range(256)):
            path.write_bytes(corrupt_content)
            output = run_cli("add", directory, "--name", "corrupt", fails=True)
            assert path.name in output or "from one run" in output
        path.write_bytes(content)
    assert sorted(library.directory.rglob("*")) == library_files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.rds", "R object"),
        ("a.tar.gz", "Extract it"),
        ("a.png", "not in a supported format"),
        ("transcripts.parquet", "single molecules"),
    ],
)
def test_add_explains_unsupported_file_types(tmp_path, run_cli, name, message):
    (tmp_path / name).write_bytes(b"1")
    assert message in run_cli("add", tmp_path / name, "--name", "a", fails=True)


def test_join_adds_cell_table_and_sample_table(tmp_path, library, run_cli):
    run_cli("add", write_anndata(build_anndata(sample=["a", "b"] * 12), tmp_path), "--name", "t")
    labels = pd.DataFrame({"Cell ID": CELL_IDS, "Type": CELL_TYPES, "score": XY[:, 0]})
    labels = labels.iloc[SHUFFLED_ROWS].drop(index=5)
    labels.to_csv(tmp_path / "labels.csv", sep=";", decimal=",")
    (tmp_path / "design.tsv").write_text("Section\tmouse\tgenotype\nB\t2\tKO\nA\t1\tWT\n")
    assert "1 of 24 cells has no row" in run_cli("join", "t", tmp_path / "labels.csv", "--label", "type")
    run_cli("join", "t", tmp_path / "design.tsv", "--replicate", "mouse", "--condition", "genotype")
    dataset, has_row = library.dataset("t"), np.arange(N_CELLS) != 5
    assert list(dataset.get_column(dataset.roles.label).series[has_row]) == list(np.array(CELL_TYPES)[has_row])
    np.testing.assert_array_equal(dataset.get_column("score").series, np.where(has_row, XY[:, 0], np.nan))
    assert list(dataset.get_column(dataset.roles.condition).series[:2]) == ["WT", "KO"]
    assert dataset.replicates.names == ("1", "2")
    assert "has no new or changed column for t" in run_cli("join", "t", tmp_path / "labels.csv", fails=True)
    labels.assign(Type="other").to_csv(tmp_path / "labels.csv")
    assert "has 'Type' already. Use --replace" in run_cli("join", "t", tmp_path / "labels.csv", fails=True)


def test_join_matches_cosmx_cells_by_fov_and_id(tmp_path, library, run_cli):
    counts, cells = builders.build_cosmx_tables()
    run_cli("add", builders.write_cosmx(tmp_path / "slide", counts, cells), "--name", "t")
    cells.assign(kind=CELL_TYPES).iloc[SHUFFLED_ROWS].to_csv(tmp_path / "labels.csv", index=False)
    assert "Added 'kind' to 24 cells" in run_cli("join", "t", tmp_path / "labels.csv")
    assert list(library.dataset("t").get_column("kind").series) == CELL_TYPES


def test_join_does_not_match_integer_ids_by_row_number(tmp_path, library, run_cli):
    run_cli("add", builders.write_xenium(tmp_path / "x", ids=list(range(1, N_CELLS + 1))), "--name", "t")
    table = pd.DataFrame(
        {"cell_id": SHUFFLED_ROWS + 1, "kind": np.array(CELL_TYPES)[SHUFFLED_ROWS]}, index=range(1, N_CELLS + 1)
    )
    table.to_csv(tmp_path / "labels.csv")
    run_cli("join", "t", tmp_path / "labels.csv")
    assert list(library.dataset("t").get_column("kind").series) == CELL_TYPES


@pytest.mark.parametrize("change", ["column", "role"])
def test_changed_labels_invalidate_dependent_results(tmp_path, library, run_cli, change):
    dataset = library.add_dataset(simulate_striped_tissue(300), "t")
    initial_result = run(Colocalization(), dataset)
    run_cli("edit", "t", "--name", "renamed", "--description", "Stripes")
    assert library.dataset("renamed").get_current_result("colocalization").key == initial_result.key
    column = "cell_type" if change == "column" else "other"
    pd.DataFrame({"cell_id": dataset.cell_ids, column: ["odd", "even"] * 150}).to_csv(tmp_path / "new.csv", index=False)
    run_cli("join", "renamed", tmp_path / "new.csv", "--replace", "--label", column)
    dataset = library.dataset("renamed")
    assert dataset.get_current_result("colocalization") is None
    assert get_cached_result(Colocalization(), dataset) is None
    assert set(run(Colocalization(), dataset).table()["a"]) == {"odd", "even"}


def test_deleted_dataset_can_be_restored_until_purged(library, run_cli):
    result = run(Colocalization(), library.add_dataset(simulate_striped_tissue(300), "t"))
    assert "The trash has no dataset" in run_cli("delete", "t", "--for-good", fails=True)
    run_cli("delete", "t")
    assert library.list_datasets() == []
    library.add_dataset(simulate_striped_tissue(50), "T")
    assert "Restored t (2)" in run_cli("restore", "t")
    assert library.dataset("t (2)").get_current_result("colocalization").key == result.key
    run_cli("delete", "t (2)")
    run_cli("delete", "t (2)", "--for-good")
    assert (list_trash(library), library.get_result(result.key)) == ([], None)
    assert [dataset.name for dataset in library.list_datasets()] == ["T"]


def test_joined_sample_table_is_normalized_like_sample_sheet(tmp_path, library, run_cli):
    run_cli("add", write_anndata(build_anndata(sample=list("abcd") * 6), tmp_path), "--name", "t")
    (tmp_path / "design.csv").write_text("sample,diet,weight\na,chow,21.5\nb,Chow,<20\nc,Chow,22.5\nd,Fat,30\n")
    assert "with '<20' as missing" in run_cli("join", "t", tmp_path / "design.csv", "--condition", "diet")
    dataset = library.dataset("t")
    assert dataset.conditions.names == ("Chow", "Fat")
    np.testing.assert_array_equal(dataset.get_column("weight").series[:4], [21.5, np.nan, 22.5, 30])


def test_rescaling_reference_invalidates_mapped_datasets(tmp_path, library, run_cli):
    shutil.unpack_archive(LIBRARIES_DIRECTORY / "format-1.zip", tmp_path)
    run(Colocalization(), library.dataset("Cells"))
    run(Locate(model_of="Cells"), library.add_dataset(simulate_striped_tissue(50, spatial=False), "More cells"))
    output = run_cli("edit", "Tissue", "--position-scale", 0.5)
    for name in "Cells", "More cells":
        assert f"(of {name})" in output
        assert not {"locate", "colocalization"} & set(library.dataset(name).manifest.current_results)


def test_rescaling_coordinates_invalidates_spatial_results(tmp_path, library, run_cli):
    initial_layout = library.add_dataset(simulate_striped_tissue(300), "t").layout()
    run(Colocalization(), library.dataset("t"))
    assert "Dropped: Colocalization" in run_cli("edit", "t", "--position-scale", 0.5)
    run_cli("edit", "t", "--position-scale", 0.5)
    write_h5ad(library.dataset("t"), tmp_path / "out.h5ad")
    np.testing.assert_array_equal(read_paths(tmp_path / "out.h5ad").positions, initial_layout.positions / 2)
    run_cli("edit", "t", "--position-scale", 0)
    assert library.dataset("t").layout().unit is None
    run_cli("edit", "t", "--position-scale", 1)
    assert library.dataset("t").layout().fingerprint == initial_layout.fingerprint
