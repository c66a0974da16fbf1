"""A dataset builds its layers, layout, labels and export from what a result provides, whatever the task's name."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.outputs import Output, array_field, table_field
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import CELL_TABLE, Provenance
from nichelens.data.core.standard_outputs import LayersOutput, LayoutOutput
from nichelens.data.editing.columns import add_column, change_roles
from nichelens.data.editing.settings import discard_current_fit
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.data.editing.trash import move_to_trash
from nichelens.data.export.h5ad import to_anndata
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import generate_id
from nichelens.models.tasks.cell_graph import CellGraph
from tests.builders import simulate_striped_tissue

N_CELLS = 40


@dataclass(frozen=True, kw_only=True)
class AnnotationOutput(Output):
    cells: pd.DataFrame = table_field(CELL_TABLE)
    embedding: np.ndarray = array_field("embedding")
    scores: np.ndarray = array_field("scores")


@pytest.fixture
def dataset(library):
    return library.add_dataset(simulate_striped_tissue(N_CELLS, spatial=False, labelled=False), "Cells")


def store_custom_result(dataset, output, provides, input_fingerprints=()):
    """Make `output` the current result of a task that Nichelens does not define, and return the new snapshot."""
    provenance = Provenance(
        task="custom", dataset_id=dataset.id, provides=provides, input_fingerprints=list(input_fingerprints)
    )
    return dataset.library.make_current(dataset, dataset.library.store_result(generate_id(), output, provenance))


def build_annotation_output():
    cells = pd.DataFrame({"custom_type": pd.Categorical(["A", "B"] * (N_CELLS // 2))})
    return AnnotationOutput(cells=cells, embedding=np.ones((N_CELLS, 2)), scores=np.zeros((N_CELLS, 3)))


def build_layers_output(dataset, retained_fraction):
    raw = dataset.sparse_layer()
    return LayersOutput(
        corrected_values=raw.by_cell.data * retained_fraction,
        corrected_values_by_gene=raw.by_gene.data * retained_fraction,
        decoder_hidden=np.zeros((N_CELLS, 1), np.float32),
        gene_weights=np.zeros((dataset.n_genes, 1), np.float32),
        gene_offsets=np.zeros((1, dataset.n_genes), np.float32),
        batch_codes=np.zeros(N_CELLS, np.int32),
        log_normalizer=np.full(N_CELLS, np.log(dataset.n_genes), np.float32),
    )


def test_graph_of_latent_space_depends_on_the_corrected_layer(dataset):
    keys = set()
    for retained_fraction in 0.25, 0.5:
        output = build_layers_output(dataset, retained_fraction)
        dataset = store_custom_result(dataset, output, Provides(layer_prefix="custom"))
        keys.add(CellGraph(source="resolvi").compute_key(dataset))
    assert len(keys) == 2


def test_layer_prefix_supplies_layers_and_their_export_keys(dataset):
    raw, output = dataset.sparse_layer(), build_layers_output(dataset, 0.25)
    with pytest.raises(NichelensError, match="has no corrected layer"):
        dataset.get_layer("corrected")

    denoised = store_custom_result(dataset, output, Provides(layer_prefix="custom"))

    assert denoised.layer_names == ["raw", "corrected", "generated"]
    layers = to_anndata(denoised).layers
    np.testing.assert_allclose(layers["custom_corrected"].toarray(), raw.by_cell.toarray() * 0.25)
    np.testing.assert_allclose(layers["custom_residual"].toarray(), raw.by_cell.toarray() * 0.75)
    np.testing.assert_allclose(layers["custom_generated"], 1 / dataset.n_genes, rtol=1e-6)


def test_has_layout_supplies_predicted_layout(dataset):
    positions, codes = np.random.default_rng(0).random((N_CELLS, 2)), np.zeros(N_CELLS, np.int32)
    output = LayoutOutput(
        positions=positions,
        coordinate_system_codes=codes,
        coordinate_system_names=("all",),
        facet_codes=codes,
        facet_names=("all",),
        unit=None,
        y_down=False,
    )
    assert dataset.layout_kinds == []

    mapped = store_custom_result(dataset, output, Provides(has_layout=True))

    assert mapped.layout_kinds == ["predicted"]
    np.testing.assert_array_equal(mapped.layout().positions, positions)


def test_export_contains_only_declared_embeddings(dataset):
    annotated = store_custom_result(dataset, build_annotation_output(), Provides(embeddings={"X_custom": "embedding"}))
    assert list(to_anndata(annotated).obsm) == ["X_custom"]


def test_provided_label_column_is_used_unless_a_column_has_the_label_role(dataset):
    assert dataset.label_column is None
    annotated = store_custom_result(dataset, build_annotation_output(), Provides(label_column="custom_type"))
    assert annotated.get_labels().names == ("A", "B")
    assert change_roles(annotated, label="cell_type").label_column == "cell_type"


def test_exported_cluster_column_is_the_fallback_label_column(dataset):
    clusters = pd.Series(["0", "1"] * (N_CELLS // 2), dtype="category")
    assert add_column(dataset, "marker_cluster", clusters).label_column == "marker_cluster"


def test_only_a_model_protects_its_reference_until_discarded(library, dataset):
    reference = library.add_dataset(simulate_striped_tissue(N_CELLS), "Reference")
    input_fingerprints = [reference.sparse_layer().fingerprint]
    analysed = store_custom_result(dataset, Output(), Provides(), input_fingerprints)
    with pytest.raises(NichelensError, match="no current fit of 'custom'"):
        discard_current_fit(analysed, "custom")

    store_custom_result(dataset, Output(), Provides(is_model=True), input_fingerprints)
    with pytest.raises(NichelensError, match="reference of a fit of 'Cells'"):
        move_to_trash(reference)

    commit_edit(dataset, lambda latest: Proposal(discard_current_fit(latest, "custom")))
    move_to_trash(reference)
    assert [remaining.name for remaining in library.list_datasets()] == ["Cells"]


def test_download_is_not_listed_among_current_results(dataset):
    exported = store_custom_result(dataset, Output(), Provides(is_download=True))
    assert exported.get_current_result("custom")
    assert exported.list_current_results() == []
