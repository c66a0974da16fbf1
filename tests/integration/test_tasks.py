"""When tasks integrate batches, how a dataset stores that choice, and what stays as it was."""

import copy

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import adjusted_rand_score

from nichelens.dashboard.cli import main
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.api import Atlas
from nichelens.models.running import is_up_to_date, run
from nichelens.models.tasks.clusters import Clusters, Subclusters
from nichelens.models.tasks.compare_abundance import CompareMilo
from nichelens.models.tasks.integrate import Integrate, IntegrationReport
from nichelens.models.tasks.pseudotime import Pseudotime
from nichelens.models.tasks.similarity import IntegratedTask
from nichelens.models.tasks.umap import Umap
from tests.integration.conftest import store_earlier_umap


def change_roles(library, dataset, **roles):
    return library.update_dataset(
        dataset, lambda latest: latest.with_manifest(roles=copy.replace(latest.roles, **roles))
    )


def test_default_clusters_follow_types_and_response_instead_of_libraries(dataset, libraries):
    truth = 2 * libraries.types + libraries.is_responding
    integrated, raw = (run(Clusters(resolution=0.5, integrate=value), dataset) for value in (None, False))
    assert adjusted_rand_score(truth, integrated.columns[0].groups.codes) > 0.95
    assert adjusted_rand_score(truth, raw.columns[0].groups.codes) < 0.6
    assert "batches (library) were integrated" in integrated.metadata.methods
    assert "keeping differences by group" in integrated.metadata.methods
    assert "integrated" not in raw.metadata.methods


def test_key_without_integration_omits_its_options(dataset):
    parameters = {"source": "expression", "selection": None, "seed": 0}
    expected_key = compute_digest(["umap", 1, dataset.id, parameters], [f"raw-{dataset.id}", "all"])
    assert expected_key in Umap(integrate=False).list_valid_keys(dataset)
    assert expected_key not in Umap().list_valid_keys(dataset)
    assert Umap().compute_key(dataset) == Umap(integrate=True, batch="library").compute_key(dataset)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"section": None}, "no section or replicate column"),
        ({"section": "group"}, "confounded"),
        ({"section": "cell_type"}, "holds the cell types"),
    ],
)
def test_infeasible_integration_is_off_by_default_and_refused_on_request(library, dataset, roles, message):
    dataset = change_roles(library, dataset, **roles)
    assert Umap().resolve_defaults(dataset).integrate is False
    for task in Umap(integrate=True), Integrate(), IntegrationReport():
        with pytest.raises(NichelensError, match=message):
            run(task, dataset)


def test_confounded_conditions_can_be_merged_on_request(library, dataset):
    task = Umap(keep_conditions=False).resolve_defaults(change_roles(library, dataset, section="group"))
    assert (task.integrate, task.batch) == (True, "group")


def test_replicate_is_the_batch_if_the_section_cannot_be(library, dataset):
    assert (
        Umap().resolve_defaults(change_roles(library, dataset, section="group", replicate="library")).batch == "library"
    )


@pytest.mark.parametrize(
    ("batch", "message"), [("absent", "no column 'absent'"), ("number", "holds numbers"), ("barcode", "900 values")]
)
def test_invalid_batch_column_is_refused(dataset, batch, message):
    numbers = pd.Series(np.arange(dataset.n_cells))
    dataset = dataset.with_columns({"number": numbers, "barcode": numbers.astype("category")})
    with pytest.raises(NichelensError, match=message):
        Umap(batch=batch).resolve_defaults(dataset)


def test_spatial_dataset_is_integrated_only_on_request(library, libraries):
    positions = np.random.default_rng(0).random((len(libraries.types), 2))
    dataset = library.add_dataset(libraries.to_imported_dataset(positions), "tissue")
    assert [Umap(batch=batch).resolve_defaults(dataset).integrate for batch in (None, "library")] == [False, True]


def test_selection_within_one_library_is_not_integrated(dataset, libraries):
    selections = (dataset.create_selection(mask).fingerprint for mask in (libraries.batches == 0, libraries.types == 0))
    tasks = [Subclusters(selection=selection, integrate=True).resolve_defaults(dataset) for selection in selections]
    assert [task.integrate for task in tasks] == [False, True]


def test_pseudotime_protects_its_root_column(library, dataset):
    dataset = change_roles(library, dataset, condition=None)
    assert not Pseudotime(root_column="library", root="L0").resolve_defaults(dataset).integrate
    task = Pseudotime(cell_type="Type 0", root_column="group", root="control").resolve_defaults(dataset)
    cell_indices, points = task.compute_representation(dataset)
    assert abs(np.corrcoef(points[:, 0], dataset.get_column("group").groups.codes[cell_indices])[0, 1]) > 0.85
    assert "keeping differences by group" in task.describe_methods(dataset)


def test_milo_does_not_integrate():
    assert not issubclass(CompareMilo, IntegratedTask)


def test_notes_name_missing_batches_and_missing_condition_role(library, dataset):
    column = dataset.get_column("library").series
    expected = run(IntegrationReport(), change_roles(library, dataset, label=None)).table("batches").iloc[-1]
    dataset = library.update_dataset(dataset, lambda latest: latest.with_column("library", column.mask(column == "L5")))
    result = run(IntegrationReport(), change_roles(library, dataset, label=None))
    assert result.notes[0].startswith("150 cells have no value in 'library'")
    actual = result.table("batches").set_index("batch").loc["(missing)"]
    assert actual["batch_mixing_after"] == pytest.approx(expected["batch_mixing_after"], abs=0.05)
    assert actual["batch_mixing_after"] > actual["batch_mixing_before"] + 0.5
    assert np.isnan(result.table().set_index("measure").loc["label_agreement", "after"])
    assert "no condition role" in run(Clusters(), change_roles(library, dataset, condition=None)).notes[0]


def test_assigning_conditions_invalidates_integrated_clusters(library, dataset):
    run(Clusters(), change_roles(library, dataset, condition=None))
    assert change_roles(library, dataset, label=None).get_current_result(Clusters.name)
    assert change_roles(library, dataset, condition="group").get_current_result(Clusters.name) is None


def test_umap_of_earlier_version_keeps_integration_off(library, dataset):
    dataset = store_earlier_umap(dataset)
    earlier_umap = dataset.get_current_result(Umap.name)
    assert run(Umap(), dataset, replace_current=False).key == earlier_umap.key
    assert is_up_to_date(earlier_umap, dataset)
    run(Integrate(), dataset)
    assert library.dataset(dataset.id).get_current_result(Umap.name).parameters["integrate"]
    assert is_up_to_date(earlier_umap, library.dataset(dataset.id))


def test_command_stores_choice_that_outlasts_edits(library, dataset):
    run(Clusters(resolution=0.4), dataset)
    arguments = ["integrate", dataset.name, "--no-integrate", "--library", str(library.directory)]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    dataset = change_roles(library, dataset, condition=None)
    parameters = dataset.get_current_result(Clusters.name).parameters
    assert (parameters["integrate"], parameters["resolution"]) == (False, 0.4)
    assert Umap().resolve_defaults(dataset).integrate is False


def test_python_call_integrates_reports_and_exports(library, dataset):
    atlas = Atlas(library, dataset.id, quiet=True)
    atlas.integrate(batch="library")
    mixing = atlas.analyze("integration-report").set_index("measure").loc["batch_mixing"]
    assert mixing["before"] < 0.2 < 0.9 < mixing["after"]
    separation = atlas.analyze("integration-report", table="labels").set_index("label")["condition_separation_after"]
    assert separation.drop("Type 0").max() < 0.15 < 0.9 < separation["Type 0"]
    adata = atlas.to_anndata()
    np.testing.assert_array_equal(adata.obsm["X_umap"], run(Umap(integrate=True), atlas.dataset).array("xy"))
    assert (dataset.sparse_layer().by_cell != adata.X).nnz == 0
