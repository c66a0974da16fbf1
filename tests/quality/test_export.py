"""The export of a filtered dataset has every imported cell."""

from dataclasses import dataclass, replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.outputs import array_field, table_field
from nichelens.data.core.standard_outputs import LayersOutput
from nichelens.data.export.h5ad import to_anndata, write_h5ad
from nichelens.data.runtime.progress import Progress
from nichelens.models.api import Workspace
from nichelens.models.ingestion.import_job import run_import
from nichelens.models.jobs.records import ImportArguments
from tests.builders import store_current_result
from tests.quality.builders import apply_filter, simulate_study


@dataclass(frozen=True, kw_only=True)
class FitOutput(LayersOutput):
    latent: np.ndarray = array_field("latent")
    cell_table: pd.DataFrame = table_field("cells")


@pytest.fixture
def denoised(study):
    """A filtered study with a fit that halves every count, and whose per-cell values are the cell's total."""
    dataset = apply_filter(study, ("sample", "s0"), min_counts=55, reason="pilot")
    raw, n_cells = dataset.sparse_layer(), dataset.n_cells
    output = FitOutput(
        corrected_values=raw.by_cell.data / 2,
        corrected_values_by_gene=raw.by_gene.data / 2,
        decoder_hidden=np.log(raw.cell_totals)[:, None],
        gene_weights=np.ones((25, 1), np.float32),
        gene_offsets=np.zeros((1, 25), np.float32),
        batch_codes=np.zeros(n_cells, int),
        log_normalizer=np.zeros(n_cells, np.float32),
        latent=raw.cell_totals[:, None],
        cell_table=pd.DataFrame({"total": raw.cell_totals.astype(int), "is_high": raw.cell_totals > 60}),
    )
    return store_current_result(dataset, "denoise", output, filter_fingerprints={study.id: dataset.filter_fingerprint})


def test_excluded_cells_have_raw_counts_and_no_results(study, denoised, tmp_path):
    write_h5ad(denoised, tmp_path / "study.h5ad")
    adata, counts = ad.read_h5ad(tmp_path / "study.h5ad"), study.sparse_layer().by_cell.toarray()
    is_low = counts.sum(axis=1) < 55
    is_passing = ~is_low & (study.get_column("sample").series != "s0").to_numpy()
    expected_totals = np.where(is_passing, counts.sum(axis=1), np.nan)
    assert adata.obs_names.tolist() == study.cell_ids.tolist()
    assert adata.obs["qc_pass"].dtype == bool
    np.testing.assert_array_equal(adata.obs["qc_pass"], is_passing)
    np.testing.assert_array_equal(adata.obs["qc_reason"] == "excluded with fewer than 55 counts (pilot)", is_low)
    np.testing.assert_array_equal(adata.obs["is_high"].isna(), ~is_passing)
    np.testing.assert_array_equal(adata.X.toarray(), counts)
    np.testing.assert_array_equal(adata.obsm["spatial"], study.layout().positions)
    np.testing.assert_array_equal(adata.layers["resolvi_corrected"].toarray(), counts / (1 + is_passing[:, None]))
    for values in adata.obs["total"], adata.obsm["X_resolvi"][:, 0], adata.layers["resolvi_generated"][:, 3]:
        np.testing.assert_allclose(values, expected_totals, rtol=1e-5)
    assert adata.obs["cell_type"].notna().all()
    assert "(pilot)" in adata.uns["nichelens"]


def test_selection_exports_its_passing_cells(denoised, tmp_path):
    write_h5ad(denoised, tmp_path / "cells.h5ad", cells=np.array([5, 300]))
    adata = ad.read_h5ad(tmp_path / "cells.h5ad")
    assert adata.obs_names.tolist() == denoised.cell_ids[[5, 300]].tolist()
    assert adata.obs["qc_pass"].all()
    np.testing.assert_array_equal(adata.obsm["X_resolvi"][:, 0], adata.X.toarray().sum(axis=1))


def test_import_of_an_export_excludes_the_same_cells(denoised, library, run_command, tmp_path):
    write_h5ad(denoised, tmp_path / "study.h5ad")
    assert "cells that a filter had excluded" in run_command("add", tmp_path / "study.h5ad", "--name", "Copy")
    assert library.dataset("Copy").cell_ids.equals(denoised.cell_ids)
    Workspace(library.directory, quiet=True)["Study"].export_mtx(tmp_path / "bundle")
    arguments = ImportArguments(
        paths=[str(tmp_path / "bundle")], dataset_name="R", permitted_directories=[str(tmp_path)]
    )
    assert run_import(library, arguments, Progress()).cell_ids.equals(denoised.cell_ids)
    write_h5ad(denoised, tmp_path / "passing.h5ad", cells=np.arange(100))
    paths = [tmp_path / "study.h5ad", tmp_path / "passing.h5ad"]
    assert Workspace(library.directory, quiet=True).add(paths, "Both").dataset.n_cells == denoised.n_cells + 100


def test_users_qc_pass_column_is_retained(library, run_command, tmp_path):
    imported = simulate_study(40)
    dataset = library.add_dataset(replace(imported, columns=imported.columns.assign(qc_pass=False)), "Study")
    obs = to_anndata(dataset).obs
    assert obs["qc_pass"].all()
    assert not obs["qc_pass_imported"].any()
    write_h5ad(dataset, tmp_path / "study.h5ad")
    run_command("add", tmp_path / "study.h5ad", "--name", "Copy")
    assert list(library.dataset("Copy").columns) == list(dataset.columns)
