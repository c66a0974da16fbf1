"""The pseudobulk and Matrix Market exports, opened in R, in scanpy and by the importer."""

import json
import subprocess
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.core.standard_outputs import LayersOutput
from nichelens.data.export import matrix_market
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Workspace
from nichelens.models.tasks.common.comparison_outputs import VALUE_TABLE_KEY
from tests.builders import build_imported_dataset, store_current_result
from tests.forms.helpers import render_url
from tests.readers.builders import read_paths
from tests.server.clients import create_client
from tests.server.services import find_executable

# Names that R, a spreadsheet, a path or a CSV parser would change.
GENES = ["NA", "Aph1b/c", "007", 'say "x"', "β-Gal", "=SUM(A1)", "1-Mar"]
ANIMALS = ["007", "7", "NA", "a/b", 'Zoë "Z"', "1e3", "back\\", "'=1"]
TYPES = ["T/NK", "NA", 'it\'s, "odd"\nβ', "-1"]
CONDITIONS = ["+/+", "-/-"]
N_CELLS = 480
# Prints each value as hexadecimal UTF-8, one line per element, so that the test depends on no other R package.
R_PRELUDE = """
to_hex <- function(text) paste(charToRaw(text), collapse = "")
encode <- function(x) ifelse(is.na(x), "-", vapply(enc2utf8(as.character(x)), to_hex, ""))
emit <- function(name, x) cat(name, encode(x), "\\n")
directory <- commandArgs(TRUE)[1]
if (!dir.exists(directory)) { unzip(directory, exdir = tempdir()); directory <- tempdir() }
source(file.path(directory, "load.R"))
"""


def run_r(script, path):
    """Run `script` on the export at `path`, and return the values that it emits, as text or None by name."""
    command = [find_executable("Rscript"), "--vanilla", "--default-packages=utils,stats,methods", "-", path]
    process = subprocess.run(command, input="options(warn = 2)\n" + R_PRELUDE + script, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = (line.split() for line in process.stdout.splitlines())
    return {name: [None if text == "-" else bytes.fromhex(text).decode() for text in texts] for name, *texts in rows}


def to_numbers(texts, shape):
    return np.array([np.nan if text is None else float(text) for text in texts]).reshape(shape, order="F")


def run_command(study, *arguments):
    return CliRunner().invoke(main, ["--library", str(study.workspace.library.directory), *map(str, arguments)])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Eight animals. The filter excludes the last and some cells, and the panel of the first lacks the last gene."""
    rng = np.random.default_rng(0)
    animal_codes = np.arange(N_CELLS) % len(ANIMALS)
    counts = rng.poisson(2, (N_CELLS, len(GENES)))
    counts[animal_codes == 0, -1] = 0
    counts[8:20] = 0
    cells = pd.DataFrame(
        {
            "animal": pd.Categorical.from_codes(animal_codes, ANIMALS),
            "genotype": pd.Categorical.from_codes(animal_codes % 2, CONDITIONS),
            "cell/type": pd.Categorical.from_codes(rng.integers(-1, len(TYPES), N_CELLS), TYPES),
            "age": animal_codes + 0.5,
            "n_cells": pd.Categorical(np.where(animal_codes < 4, "few", None)),
            "barcode": rng.integers(2**60, 2**61, N_CELLS),
            "area": rng.uniform(10, 20, N_CELLS),
        }
    )
    cell_ids = [
        "NA",
        "007",
        "1234567890123456789",
        'a,"b"#',
        "a__b__",
        "-x",
        *(f"c{index}" for index in range(6, N_CELLS)),
    ]
    positions, umap = rng.uniform(0, 500, (N_CELLS, 2)), rng.normal(size=(N_CELLS, 2)).astype(np.float32)
    roles = {"section": "animal", "replicate": "animal", "condition": "genotype", "label": "cell/type"}
    imported = replace(
        build_imported_dataset(counts, positions, cells, GENES, **roles),
        cell_ids=pd.Index(cell_ids),
        embeddings={"my/umap_2": umap},
        gene_panel_masks=np.array([[True] * len(GENES), [True] * (len(GENES) - 1) + [False]]),
        cell_panel_indices=(animal_codes == 0).astype(int),
        missing_labels={"NA": False, "-1": False},
    )
    workspace = Workspace(tmp_path_factory.mktemp("library"), quiet=True)
    workspace.library.add_dataset(imported, 'Study "1"); q()')
    study = SimpleNamespace(
        workspace=workspace, atlas=next(iter(workspace)), imported=imported, counts=counts, cells=cells
    )
    assert (
        run_command(study, "filter", study.atlas.id, "--min-counts", 1, "--exclude", f"animal={ANIMALS[-1]}").exit_code
        == 0
    )
    study.is_passing = (counts.sum(axis=1) > 0) & (animal_codes < len(ANIMALS) - 1)
    raw_layer, zeros = study.atlas.dataset.sparse_layer(), np.zeros((1, 1), np.float32)
    fit = LayersOutput(
        corrected_values=np.floor(raw_layer.by_cell.data / 2) * 1.5,
        corrected_values_by_gene=np.floor(raw_layer.by_gene.data / 2) * 1.5,
        **dict.fromkeys(("decoder_hidden", "gene_weights", "gene_offsets", "batch_codes", "log_normalizer"), zeros),
    )
    fingerprints = {study.atlas.id: study.atlas.dataset.filter_fingerprint}
    store_current_result(study.atlas.dataset, "denoise", fit, filter_fingerprints=fingerprints)
    study.corrected = np.where(study.is_passing[:, None], counts // 2 * 1.5, counts)
    study.atlas.run("compare-composition")
    return study


@pytest.fixture(scope="module")
def bundle(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "cells"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_market, "ENTRIES_PER_BLOCK", 300)
        study.atlas.export_mtx(path)
    return path


def sum_counts(study, animal, cell_type=None):
    is_summed = study.is_passing & (study.cells["animal"] == animal)
    is_summed &= cell_type is None or study.cells["cell/type"] == cell_type
    sums = study.counts[is_summed].sum(axis=0).astype(float)
    return np.append(sums[:-1], np.nan if animal == ANIMALS[0] else sums[-1]), is_summed.sum()


def test_r_reads_pseudobulk_sums_of_the_passing_cells_with_their_design(study, tmp_path):
    assert (
        run_command(study, "export-pseudobulk", study.atlas.id, tmp_path / "sums.zip", "--covariates", "area").exit_code
        == 0
    )
    values = run_r(
        """
        x <- read_pseudobulk(directory)
        stopifnot(is.integer(x$counts), identical(colnames(x$counts), rownames(x$design)),
                  identical(colnames(x$group_counts), x$group_design$sample), is.numeric(x$design$age))
        emit("genes", rownames(x$counts)); emit("counts", x$counts); emit("group_counts", x$group_counts)
        emit("columns", names(x$design)); emit("levels", levels(x$design$condition)); emit("methods", x$methods[1])
        for (name in names(x$design)) emit(name, x$design[[name]])
        for (name in names(x$group_design)) emit(paste0("group_", name), x$group_design[[name]])
        """,
        tmp_path / "sums.zip",
    )
    animals = values["replicate"]
    assert (values["genes"], values["levels"], sorted(animals)) == (GENES, CONDITIONS, sorted(ANIMALS[:-1]))
    assert values["columns"] == ["sample", "replicate", "condition", "n_cells", "age", "n_cells_imported", "area_mean"]
    assert values["condition"] == [CONDITIONS[ANIMALS.index(animal) % 2] for animal in animals]
    assert values["age"] == [str(ANIMALS.index(animal) + 0.5) for animal in animals]
    assert values["n_cells_imported"] == ["few" if ANIMALS.index(animal) < 4 else None for animal in animals]
    mean_areas = study.cells[study.is_passing].groupby("animal")["area"].mean()
    np.testing.assert_allclose(to_numbers(values["area_mean"], -1), mean_areas[animals])
    for prefix, samples in (
        ("", zip(animals)),
        ("group_", zip(values["group_replicate"], values["group_group"], strict=True)),
    ):
        sums, sizes = zip(*(sum_counts(study, *sample) for sample in samples), strict=True)
        np.testing.assert_array_equal(to_numbers(values[f"{prefix}counts"], (len(GENES), -1)), np.transpose(sums))
        assert values[f"{prefix}n_cells"] == list(map(str, sizes))
    assert len(sizes) == len(animals) * len(TYPES)
    assert values["group_has_enough_cells"] == [str(size >= 10).upper() for size in sizes]
    assert f"quality control excluded all of their cells: {ANIMALS[-1]!r}" in values["methods"][0]


def test_pseudobulk_sums_are_those_that_compare_tests(study):
    """Compare stores each tested sum divided by one size factor per sample."""
    mask = np.arange(study.is_passing.sum()) % 5 > 0
    tables = study.atlas.get_pseudobulk(order=CONDITIONS[::-1], selection=mask)
    result = study.atlas.run("compare-expression", groups=CONDITIONS[::-1], selection=mask)
    assert tables.design["condition"].cat.categories.tolist() == CONDITIONS[::-1]
    assert tables.design["n_cells"].tolist() == result.table("replicates")["n_cells"].tolist()
    tested = result.table(VALUE_TABLE_KEY).dropna()
    samples = tested["label"].astype(str) + " | " + tested["replicate"].astype(str)
    tested_design = tables.group_design[tables.group_design["group"].isin(tested["label"].unique().tolist())]
    assert set(samples) == set(tested_design.query("has_enough_cells").index)
    sums = [tables.group_counts.loc[gene, sample] for gene, sample in zip(tested["gene"], samples, strict=True)]
    assert (np.array(sums) / tested["value"]).groupby(samples).std().max() < 1e-4


def test_r_reads_the_passing_cells_and_completely_measured_genes(study, bundle):
    values = run_r(
        """
        x <- suppressMessages(read_cells(directory)); all <- read_cells(directory, all_cells = TRUE, all_genes = TRUE)
        stopifnot(identical(colnames(x$counts), rownames(x$metadata)),
                  identical(colnames(x$counts), rownames(x$coordinates)))
        emit("genes", rownames(x$counts)); emit("cells", colnames(x$counts)); emit("counts", as.matrix(x$counts))
        emit("types", x$metadata[["cell/type"]]); emit("levels", levels(x$metadata[["cell/type"]]))
        emit("colours", names(attr(x$metadata, "colours")[["cell/type"]])); emit("ids", x$metadata$barcode_imported)
        emit("xy", x$coordinates); emit("umap", x$embeddings[["my/umap_2"]])
        emit("tested", x$results[["compare-composition_tests"]]$label); emit("pass", all$metadata$qc_pass)
        emit("corrected", as.matrix(all$corrected)); emit("measured", all$gene_panels[7, all$cell_panels])
        """,
        bundle,
    )
    imported, is_passing = study.imported, study.is_passing
    assert (values["genes"], values["cells"]) == (GENES[:-1], imported.cell_ids[is_passing].tolist())
    np.testing.assert_array_equal(to_numbers(values["counts"], (len(GENES) - 1, -1)).T, study.counts[is_passing, :-1])
    np.testing.assert_array_equal(to_numbers(values["corrected"], (len(GENES), -1)).T, study.corrected)
    assert values["types"] == [None if pd.isna(name) else name for name in study.cells["cell/type"][is_passing]]
    assert values["levels"] == values["colours"] == TYPES
    assert sorted(values["tested"]) == sorted(TYPES)
    assert values["ids"] == study.cells["barcode"][is_passing].astype(str).tolist()
    assert values["pass"] == [str(flag).upper() for flag in is_passing]
    assert values["measured"] == [str(animal != ANIMALS[0]).upper() for animal in study.cells["animal"]]
    np.testing.assert_allclose(to_numbers(values["xy"], (-1, 2)), imported.positions[is_passing])
    np.testing.assert_allclose(to_numbers(values["umap"], (-1, 2)), imported.embeddings["my/umap_2"][is_passing], 1e-6)


def test_r_retains_the_genes_that_only_excluded_cells_lack(library, tmp_path):
    imported = replace(
        build_imported_dataset(np.array([[5, 1], [1, 0], [3, 3]])),
        gene_panel_masks=np.array([[True, True], [True, False]]),
        cell_panel_indices=np.array([0, 1, 0]),
    )
    library.add_dataset(imported, "Panels")
    atlas = Workspace(library.directory, quiet=True)["Panels"]
    atlas.filter(min_counts=2)
    atlas.export_mtx(tmp_path / "cells")
    script = """
        emit("passing", rownames(read_cells(directory)$counts))
        emit("all", rownames(suppressMessages(read_cells(directory, all_cells = TRUE))$counts))
    """
    assert run_r(script, tmp_path / "cells") == {"passing": ["Gene0", "Gene1"], "all": ["Gene0"]}


def test_scripts_and_spreadsheets_evaluate_no_name(bundle):
    assert "Study" not in (bundle / "load.R").read_text()
    assert '\n"\'=SUM(A1)",' in (bundle / "gene_info.csv").read_text()
    assert "Quality control excluded" in (bundle / "methods.txt").read_text()


def test_scanpy_reads_both_layers_without_the_partly_measured_gene(study, bundle):
    from scanpy.io import read_10x_mtx

    for path, expected in (bundle, study.counts), (bundle / "corrected", study.corrected):
        adata = read_10x_mtx(path)
        np.testing.assert_array_equal(adata.X.toarray(), expected[:, :-1])
        assert adata.obs_names[6:].tolist() == study.imported.cell_ids[6:].tolist()


@pytest.mark.parametrize("name", ["", "matrix.mtx.gz"])
def test_import_restores_the_dataset(study, bundle, name):
    copy, original = read_paths(bundle / name), study.imported
    np.testing.assert_array_equal(copy.values.toarray(), study.counts)
    np.testing.assert_array_equal(copy.positions, original.positions)
    np.testing.assert_array_equal(copy.embeddings["my/umap_2"], original.embeddings["my/umap_2"])
    np.testing.assert_array_equal(
        copy.gene_panel_masks[copy.cell_panel_indices], original.gene_panel_masks[original.cell_panel_indices]
    )
    assert (copy.genes["name"].tolist(), copy.cell_ids.tolist()) == (GENES, original.cell_ids.tolist())
    assert (copy.roles, copy.unit, copy.is_counts) == (original.roles, "µm", True)
    assert copy.columns["qc_pass"].tolist() == study.is_passing.tolist()
    pd.testing.assert_frame_equal(copy.columns[list(study.cells)].astype(str), study.cells.astype(str))


@pytest.mark.parametrize("seed", range(6))
def test_any_matrix_survives_the_export(library, tmp_path, monkeypatch, seed):
    """The matrices range from empty to dense, and the odd seeds have negative and very small values."""
    rng, is_counts = np.random.default_rng(seed), seed % 2 == 0
    shape = rng.integers(1, 40), rng.integers(1, 15)
    values = rng.integers(1, 2**24, shape) if is_counts else rng.normal(size=shape) * 10.0 ** rng.integers(-9, 9, shape)
    values = (values * (rng.random(shape) < seed / 5)).astype(np.float32)
    library.add_dataset(build_imported_dataset(values, is_counts=is_counts), "random")
    monkeypatch.setattr(matrix_market, "ENTRIES_PER_BLOCK", int(rng.integers(1, 30)))
    Workspace(library.directory, quiet=True)["random"].export_mtx(tmp_path / "cells")
    np.testing.assert_array_equal(read_paths(tmp_path / "cells").values.toarray(), values)


def test_import_refuses_metadata_that_was_sorted(study, tmp_path):
    study.atlas.export_mtx(path := tmp_path / "cells")
    table = pd.read_csv(path / "metadata.csv.gz", dtype=str, keep_default_na=False)
    table[::-1].to_csv(path / "metadata.csv.gz", index=False)
    with pytest.raises(NichelensError, match="same cells in the same order"):
        read_paths(path)


def test_cells_without_expression_open_in_r_and_import_again(tmp_path):
    table = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0) % 7, "cell_type": ["a", "b"] * 20})
    Workspace(tmp_path / "library", quiet=True).add(table, "types").export_mtx(tmp_path / "cells")
    values = run_r('x <- read_cells(directory); emit("types", x$metadata$cell_type)', tmp_path / "cells")
    assert values["types"] == read_paths(tmp_path / "cells").columns["cell_type"].tolist() == ["a", "b"] * 20


def test_only_an_earlier_export_is_replaced_and_only_on_request(study, tmp_path):
    study.atlas.export_mtx(path := tmp_path / "export")
    with pytest.raises(NichelensError, match="already exists"):
        study.atlas.export_pseudobulk(path)
    (path / "results" / "analysis.R").write_text("mine")
    with pytest.raises(NichelensError, match=r"no export wrote its 'results/analysis\.R'"):
        study.atlas.export_pseudobulk(path, overwrite=True)
    (path / "results" / "analysis.R").unlink()
    study.atlas.export_pseudobulk(path, overwrite=True)
    assert sorted(file.name for file in path.iterdir()) == sorted(
        json.loads((path / "nichelens.json").read_text())["files"]
    )
    for target, message in (
        (study.workspace.library.directory / "out", "inside the library"),
        (tmp_path / "out.csv", r"'out\.zip'"),
    ):
        with pytest.raises(NichelensError, match=message):
            study.atlas.export_mtx(target)
    assert list(tmp_path.iterdir()) == [path]


def test_source_of_a_dataset_is_never_replaced(study, tmp_path):
    study.atlas.export_mtx(path := tmp_path / "export")
    copy = Workspace(tmp_path / "library", quiet=True).add(path, "copy")
    with pytest.raises(NichelensError, match="copy was imported from it"):
        copy.export_mtx(path, overwrite=True)


@pytest.mark.parametrize("name", ["export", "export.zip"])
def test_failed_export_leaves_the_previous_one(study, tmp_path, monkeypatch, name):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    study.atlas.export_pseudobulk(tmp_path / name)
    previous_files = read_files()
    monkeypatch.setattr(matrix_market, "_format_fields", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        study.atlas.export_mtx(tmp_path / name, overwrite=True)
    assert read_files() == previous_files


def test_pseudobulk_needs_counts(tmp_path):
    workspace = Workspace(tmp_path, quiet=True)
    workspace.library.add_dataset(build_imported_dataset(np.full((20, 3), 0.5), is_counts=False), "log")
    with pytest.raises(NichelensError, match="need raw counts"):
        workspace["log"].get_pseudobulk()


@pytest.mark.parametrize(
    ("page", "query", "expected_name", "expected_text"),
    [
        ("datasets", {"tab": "details", "export": "mtx"}, "Study-1-q_mtx.zip", "whose qc_pass is false"),
        (
            "datasets",
            {"tab": "details", "export": "pseudobulk", "export-by": "n_cells"},
            "Study-1-q_pseudobulk_by-n-cells.zip",
            "have a 'n_cells'",
        ),
        (
            "compare",
            {"tab": "expression", "export": "pseudobulk", "reference": "-/-"},
            "Study-1-q_pseudobulk_+-+.zip",
            "conditions: -/- (n = 3), +/+ (n = 4)",
        ),
    ],
)
def test_pages_offer_a_download(study, tmp_path, page, query, expected_name, expected_text):
    library = study.workspace.library
    result = render_url(library, page, dataset=study.atlas.id, **query).context.results.used[-1]
    response = create_client(library).get(f"/_download/{result.key}")
    assert expected_name in response.headers["Content-Disposition"]
    (tmp_path / "download.zip").write_bytes(response.data)
    assert expected_text in zipfile.ZipFile(tmp_path / "download.zip").read("methods.txt").decode()
