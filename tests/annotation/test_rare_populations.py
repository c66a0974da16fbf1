"""Tests that thirty distinct cells retain their identity through label transfer and imputation."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.standard_outputs import IMPUTATION_NOVELTY_COLUMN
from nichelens.data.library import Library
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment import datasets, states
from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.novelty import flag_novel_cells
from nichelens.models.annotation.pipeline import DatasetLayer, annotate_dataset
from nichelens.models.imputation import pipeline, validation
from tests.builders import build_imported_dataset

N_CELLS, N_RARE_CELLS, N_PANEL_GENES, N_TYPES = 8000, 30, 80, 4
PANEL_MARKERS, HIDDEN_MARKER = np.arange(8), N_PANEL_GENES


def simulate_cells(n_genes, seed, efficiency_std, *, n_cells=N_CELLS, n_rare_cells=N_RARE_CELLS, marker_rate=5):
    """Return the counts and the types. The first cells are of type 0, with additional markers."""
    profile_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    profiles = np.where(profile_rng.random((N_TYPES, N_PANEL_GENES + 10)) < 0.2, 6, 0.5)
    profiles[:, [*PANEL_MARKERS, HIDDEN_MARKER]] = 0.1
    codes = np.append(np.zeros(n_rare_cells, int), rng.integers(N_TYPES, size=n_cells - n_rare_cells))
    rates = profiles[codes]
    rates[:n_rare_cells, [*PANEL_MARKERS, HIDDEN_MARKER]] = marker_rate
    labels = np.where(np.arange(n_cells) < n_rare_cells, "rare", codes.astype(str))
    return rng.poisson(rates[:, :n_genes] * rng.lognormal(0, efficiency_std, n_genes)), labels


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("library"))
    counts, labels = simulate_cells(N_PANEL_GENES + 10, 1, 0)
    columns = {"all": pd.Categorical(labels), "common": pd.Categorical(pd.Series(labels).mask(labels == "rare"))}
    reference = library.add_dataset(build_imported_dataset(counts, columns=columns), "reference")
    return reference, library.add_dataset(build_imported_dataset(simulate_cells(N_PANEL_GENES, 2, 0.3)[0]), "query")


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Sample as few of the rare cells as the defaults do of 30 in a million."""
    monkeypatch.setattr(states, "MAX_SAMPLE_CELLS", 400)
    monkeypatch.setattr(pipeline, "MAX_TRAINING_CELLS", 400)
    monkeypatch.setattr(validation, "MAX_VALIDATION_CELLS", 400)
    monkeypatch.setattr(validation, "MAX_SAMPLE_CELLS", 400)


def predict_labels(pair, column_name):
    reference, query = (DatasetLayer(dataset, "raw") for dataset in pair)
    options = {"deconvolve": False, "min_probability": 0, "assign_all": False, "seed": 0, "progress": Progress()}
    return annotate_dataset(query, reference, column_name, **options).cell_table["predicted_label"]


def test_rare_cells_and_no_others_get_the_rare_label(pair):
    is_labelled = predict_labels(pair, "all") == "rare"
    assert is_labelled[:N_RARE_CELLS].sum() >= 28
    assert is_labelled[N_RARE_CELLS:].sum() <= 2


def test_weak_rare_type_is_not_outnumbered_by_false_positives(library, monkeypatch):
    """The type is common in the reference, and too weak in the query to be detected as a population."""
    monkeypatch.undo()  # 400 cells give too few states for the classifier to find weak markers
    counts, labels = simulate_cells(N_PANEL_GENES, 1, 0, n_cells=1500, n_rare_cells=300, marker_rate=1)
    reference = library.add_dataset(build_imported_dataset(counts, columns={"all": pd.Categorical(labels)}), "common")
    counts, _ = simulate_cells(N_PANEL_GENES, 2, 0.7, n_cells=20_000, marker_rate=1)
    query = library.add_dataset(build_imported_dataset(counts), "rare")
    is_labelled = predict_labels((reference, query), "all") == "rare"
    assert is_labelled[:N_RARE_CELLS].sum() >= 26
    assert is_labelled[N_RARE_CELLS:].sum() <= 3


def test_rare_cells_are_unassigned_if_the_reference_lacks_their_type(pair):
    is_unassigned = predict_labels(pair, "common").isna()
    assert is_unassigned[:N_RARE_CELLS].sum() >= 28
    assert is_unassigned[N_RARE_CELLS:].sum() <= 2


def test_imputed_marker_follows_the_rare_type(pair):
    output = pipeline.impute_genes(pair[1], pair[0], layer="raw", seed=0, progress=Progress())
    values = output.cell_factors @ output.gene_loadings[0] + output.gene_means[0]
    assert values[:N_RARE_CELLS].mean() == pytest.approx(np.log1p(5 * 0.75), abs=0.3)
    assert values[N_RARE_CELLS:].max() < 0.7
    assert not output.cell_table[IMPUTATION_NOVELTY_COLUMN][:N_RARE_CELLS].any()


@pytest.mark.parametrize("is_present", [False, True])
def test_population_is_novel_only_if_no_reference_cells_have_its_markers(pair, is_present):
    rng, reference_cells = np.random.default_rng(0), np.arange(N_RARE_CELLS - 15 * is_present, N_CELLS)
    reference, query = datasets.load_dataset_pair(*pair, rng, reference_cells=reference_cells, find_populations=False)
    _, aligned_query = align_cells(reference, query.with_rare_populations(), rng)
    assert flag_novel_cells(aligned_query)[:N_RARE_CELLS].mean() > 0.9  # no state of the reference has the markers
    is_novel = flag_novel_cells(aligned_query, reference=reference)[:N_RARE_CELLS]
    assert is_novel.mean() == pytest.approx(0 if is_present else 1, abs=0.1)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_markers_of_rare_cells_are_among_the_selected_genes(pair, monkeypatch, is_labelled):
    monkeypatch.setattr(datasets, "MAX_GENES", 20)
    labels = pair[0].get_labels("all") if is_labelled else None
    options = {"reference_labels": labels, "find_populations": not is_labelled}
    _, query = datasets.load_dataset_pair(*pair, np.random.default_rng(0), **options)
    assert set(PANEL_MARKERS) <= set(query.expression.gene_indices)
    assert query.expression.n_genes <= 20 + 12
