"""Imputed genes in commands, Python and exports, and their exclusion from every analysis."""

import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.dashboard.commands.render import _build_encoding
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import CompareExpression, Differential, LigandReceptor, Markers, Workspace
from nichelens.models.running import run
from nichelens.models.tasks.export import EXPORT_FILE_NAME, Export
from tests.forms.helpers import render_url
from tests.imputation.simulation import PANEL_GENES, TARGET_GENES


def invoke_command(tissue, *arguments):
    return CliRunner().invoke(main, ["--library", str(tissue.library.directory), *map(str, arguments)])


@pytest.fixture
def atlas(tissue):
    return Workspace(tissue.library.directory, quiet=True)["Tissue"]


def test_command_and_python_share_one_result(tissue, atlas):
    key = tissue.get_current_result("impute").key
    assert key in invoke_command(tissue, "impute", "Tissue", "--reference", "Reference").output
    assert atlas.impute("Reference").key == key
    assert atlas.impute("Reference").table()["name"].tolist() == TARGET_GENES


def test_export_has_the_requested_genes_beside_unchanged_counts(tissue, atlas, tmp_path):
    path = tmp_path / "out.h5ad"
    assert invoke_command(tissue, "export", "Tissue", path, "--imputed-genes", "gradient, Marker1,id060").exit_code == 0
    adata = ad.read_h5ad(path)
    table = adata.obsm["imputed_expression"]
    assert table.columns.tolist() == ["gradient", "Marker1", "id060"]
    np.testing.assert_allclose(table, atlas.get_imputed_expression(["Gradient", "Marker1", "Marker0"]), atol=1e-5)
    assert adata.var_names.tolist() == PANEL_GENES
    assert "imputed_expression" not in atlas.to_anndata().obsm


def test_export_of_a_selection_has_its_cells(tissue, atlas):
    mask = np.arange(tissue.n_cells) % 7 == 1
    result = run(Export(selection=atlas.select(mask), imputed_genes=("Weak",)), tissue)
    table = ad.read_h5ad(result.directory / EXPORT_FILE_NAME).obsm["imputed_expression"]
    np.testing.assert_allclose(table, atlas.get_imputed_expression("Weak")[mask], atol=1e-5)


@pytest.mark.parametrize(
    ("dataset_name", "gene", "message"),
    [
        ("Tissue", "Panel3", "It was measured"),
        ("Tissue", "Actb", "did not measure it"),
        ("Reference", "Weak", "no imputed genes"),
    ],
)
def test_export_names_the_gene_that_is_not_imputed(tissue, tmp_path, dataset_name, gene, message):
    result = invoke_command(tissue, "export", dataset_name, tmp_path / "out.h5ad", "--imputed-genes", gene)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "out.h5ad").exists()


def test_values_outlive_the_reference(tissue, atlas):
    expected = atlas.get_imputed_expression(TARGET_GENES)
    shutil.rmtree(tissue.library.dataset("Reference").directory)
    pd.testing.assert_frame_equal(atlas.get_imputed_expression(TARGET_GENES), expected)
    assert "Reference" in str(render_url(tissue.library, "train", dataset=tissue.id, tab="impute").root)


def test_export_and_render_repeat_the_caveats(tissue, tmp_path):
    caveat = "their imputed values are extrapolated"
    assert caveat in invoke_command(tissue, "export", "Tissue", tmp_path / "a.h5ad", "--imputed-genes", "Weak").output
    assert caveat in ad.read_h5ad(tmp_path / "a.h5ad").uns["nichelens"]
    assert caveat in invoke_command(tissue, "render", "Tissue", tmp_path / "a.png", "--colour", "Weak").output


def test_render_marks_an_imputed_gene(tissue, tmp_path):
    assert invoke_command(tissue, "render", "Tissue", tmp_path / "map.png", "--colour", "gradient").exit_code == 0
    assert _build_encoding(tissue, "gradient").title.startswith("Gradient (imputed, expected r 0.")


@pytest.mark.parametrize(
    "task",
    [Markers(), Differential(group=("Type 0",)), CompareExpression(groups=("control", "treated"))],
    ids=lambda task: task.name,
)
def test_analyses_do_not_change_with_imputation(tissue, library, pair, task):
    expected = run(task, library.add_dataset(pair.query, "Tissue")).table()
    assert set(expected["gene"]) <= set(PANEL_GENES)
    pd.testing.assert_frame_equal(run(task, tissue).table(), expected)


def test_ligand_receptor_pairs_with_an_imputed_gene_are_not_tested(tissue):
    pairs = pd.DataFrame({"ligand": ["Panel9", "Marker0", "Panel9"], "receptor": ["Panel19", "Panel19", "Marker1"]})
    ResourceStore(tissue.library).add_pairs("pairs", pairs)
    assert run(LigandReceptor(), tissue).table()[["ligand", "receptor"]].to_numpy().tolist() == [["Panel9", "Panel19"]]


def test_no_layer_or_gene_index_holds_an_imputed_gene(tissue):
    """Every analysis reads expression through these, including scores, ligand-receptor tests and plug-ins."""
    assert tissue.layer_names == ["raw"]
    assert tissue.sparse_layer().by_cell.shape[1] == len(tissue.genes) == len(PANEL_GENES)
    column_names = [column.name for column in tissue.get_current_result("impute").columns]
    assert column_names == ["imputation_unlike_reference", "imputation_agreement"]
    with pytest.raises(NichelensError, match="'gradient' is imputed"):
        tissue.get_gene_index("gradient")
