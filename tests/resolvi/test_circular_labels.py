"""The denoising QC report omits label agreement if the labels are not independent of the embeddings."""

import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.commands.tasks import build_task_command
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.library import Library
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.denoise_report import DenoiseReport
from tests.browser import run_server
from tests.resolvi.simulation import get_latent


@pytest.fixture
def library(denoised_dataset, tmp_path):
    """Return a copy of the shared fit's library, with a label column "imported" that matches no clustering exactly."""
    library = Library(shutil.copytree(denoised_dataset.library.directory, tmp_path / "copy"))
    labels = denoised_dataset.get_column("cell_type").series
    add_column(library.dataset("tissue"), "imported", labels.mask(labels.index < 100, "A"))
    return library


def run_clustering(library, source):
    run(Clusters(source=source), library.dataset("tissue"))
    return library.dataset("tissue")


def rename_first_group(dataset, column):
    return rename_groups(dataset, column, {dataset.get_labels(column).names[0]: "Renamed"})


def assert_label_agreement_omitted(dataset, column, reason):
    result = run(DenoiseReport(types=column), dataset)
    assert result.table().set_index("measure").loc["label_agreement"].isna().all()
    assert result.table("embeddings")["label_agreement"].isna().all()
    assert any("circular" in note and reason in note for note in result.notes)


def assert_label_agreement_reported(dataset, column):
    result = run(DenoiseReport(types=column), dataset)
    assert (result.table().set_index("measure").loc["label_agreement"] > 0.5).all()
    assert not any("circular" in note for note in result.notes)


def test_imported_labels_and_their_renamed_copy_are_not_circular(library):
    assert_label_agreement_reported(run_clustering(library, "resolvi"), "imported")
    assert_label_agreement_reported(*rename_first_group(library.dataset("tissue"), "imported"))


@pytest.mark.parametrize(("source", "reason"), [("resolvi", "latent space"), ("expression", "principal components")])
def test_clusters_are_circular(library, source, reason):
    assert_label_agreement_omitted(run_clustering(library, source), "marker_cluster", reason)


def test_renamed_clusters_stay_circular_after_clustering_again(library):
    dataset, column = rename_first_group(run_clustering(library, "resolvi"), "marker_cluster")
    assert_label_agreement_omitted(dataset, column, "copy of clusters of resolVI's latent space")
    assert_label_agreement_omitted(run_clustering(library, "expression"), column, "made in Nichelens")


def test_imported_copy_of_merged_clusters_is_circular(library):
    dataset = run_clustering(library, "resolvi")
    merged_clusters = pd.Series(pd.Categorical((dataset.get_labels("marker_cluster").codes // 2).astype(str)))
    assert_label_agreement_omitted(add_column(dataset, "annotation", merged_clusters), "annotation", "copy of clusters")


def test_manually_assigned_labels_are_circular(library):
    dataset = library.dataset("tissue")
    first_dimension = get_latent(dataset)[:, 0]
    is_high = first_dimension > np.median(first_dimension)
    for label, cell_mask in ("High", is_high), ("Low", ~is_high):
        dataset = label_cells(dataset, "manual", label, cell_mask)
    assert_label_agreement_omitted(dataset, "manual", "made in Nichelens")


def test_command_prints_why_label_agreement_is_omitted(library):
    run_clustering(library, "resolvi")
    arguments = ["tissue", "--types", "marker_cluster", "--library", str(library.directory)]
    result = CliRunner().invoke(build_task_command(DenoiseReport), arguments)
    assert "Label agreement is left out because it would be circular" in result.stderr
    assert "label_agreement,,\n" in result.stdout


def test_page_shows_the_reason_instead_of_the_score(library, visit):
    run(DenoiseReport(types="marker_cluster"), run_clustering(library, "resolvi"))
    with run_server(library) as url:
        session = visit(url).open_page("train", dataset="tissue", types="marker_cluster")
        card_text = session.get_text(".statistic:has-text('Label agreement')")
    assert "Circular: the labels in 'marker_cluster' are clusters of resolVI's latent space" in card_text
    assert "%" not in card_text
