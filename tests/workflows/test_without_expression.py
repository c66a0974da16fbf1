"""Every registered task and every tab, on a dataset that has coordinates and cell types but no genes."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.framework.elements import EmptyState
from nichelens.dashboard.framework.registry import load_pages
from nichelens.data.export.h5ad import write_h5ad
from nichelens.data.runtime.errors import NoExpressionError
from nichelens.models.api import Workspace
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.running import run
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import render_url

# A task or tab that is not listed here must work. Those that are listed must give the one message on expression.
EXPRESSION_TASKS = {
    *("annotate", "annotate-report", "denoise", "denoise-report", "impute", "integrate", "integration-report"),
    *("locate", "locate-report", "clusters", "subclusters", "umap", "selection-umap", "niche-embedding"),
    *("differential", "markers", "enrichment", "lvm-de", "pseudotime", "gene-modules", "dot-plot", "niche-abundance"),
    *("ligand-receptor", "ligand-receptor-local", "compare-expression", "compare-ligand-receptor", "compare-milo"),
    "cell-graph",
    "export-pseudobulk",
    "distance-genes",
}
EXPRESSION_TABS = {
    "train": {"denoise", "map", "locate", "reuse", "annotate", "impute", "integrate"},
    "annotate": {"symbols"},
    "niches": {"abundance", "modules"},
    "regions": {"genes"},
    "genes": {"markers", "de", "enrichment", "signals", "pseudotime"},
    "compare": {"expression", "ligand-receptor", "milo"},
}
TASK_ARGUMENTS = {
    "agreement": {"other": "reference"},
    "annotate": {"reference": "reference"},
    "dot-plot": {"genes": ("Gene0",)},
    "impute": {"reference": "reference"},
    "compare-distances": {"target": "Type 0"},
    "compare-domains": {"column": "cellType"},
    "compare-within": {"region": "Stripe", "band": "Outer margin"},
    "distances": {"region": "Stripe"},
    "distance-genes": {"target": "Type 0"},
    "find-regions": {"values": "Type 0"},
    "compare-neighbourhood": {"cell_type": "Type 0"},
}
DERIVED_TASKS = {"changed-genes"}  # their input is the result of a task that is refused
ERROR_TITLES = ("Nothing to show yet", "This dataset has no expression")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Six donors with three stripes of cell types. The last three donors have lost most cells of Type 2."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 300, (1800, 2)), columns=["x_um", "y_um"]).assign(case=np.arange(1800) // 300)
    table = table.assign(
        imageID="image " + table["case"].astype(str),
        stage=np.where(table["case"] < 3, "healthy", "ill"),
        cellType="Type " + (table["x_um"] // 100).astype(int).astype(str),
    )
    table = table[(table["stage"] == "healthy") | (table["x_um"] < 220)]
    workspace = Workspace(tmp_path_factory.mktemp("library"), quiet=True)
    workspace.add(table, "cells", replicate="case", condition="stage").find_region("Type 0", name="Stripe")
    workspace.library.add_dataset(simulate_striped_tissue(300, n_types=3), "reference")
    return workspace


@pytest.mark.parametrize("name", sorted(get_task_classes().keys() - DERIVED_TASKS))
def test_task_works_or_says_that_it_needs_expression(workspace, name):
    task, dataset = get_task_classes()[name](**TASK_ARGUMENTS.get(name, {})), workspace.library.dataset("cells")
    if name in EXPRESSION_TASKS:
        with pytest.raises(NoExpressionError, match=r"cells was imported without it\. What works"):
            run(task, dataset)
    else:
        assert "expression" not in run(task, dataset, replace_current=False).metadata.methods


@pytest.mark.parametrize(
    ("page", "tab"), [(page.name, tab.name) for page in load_pages().values() for tab in page.tabs if tab.name != "add"]
)
def test_tab_works_or_says_that_it_needs_expression(workspace, page, tab):
    output = render_url(workspace.library, page, tab=tab, dataset="cells")
    errors = [state.text for state in output.find_elements(EmptyState) if state.title in ERROR_TITLES]
    if tab in EXPRESSION_TABS.get(page, ()):
        assert len(errors) == 1
        assert "What works" in errors[0]
    else:
        assert errors == []
        assert all(figure.plot().data for name, figure in output.figures.items() if name not in output.maps)


def test_explore_shows_only_the_tissue_and_describes_a_selection(workspace):
    dataset = workspace.library.dataset("cells")
    selection = dataset.create_selection(np.arange(dataset.n_cells) < 100).fingerprint
    output = render_url(workspace.library, "explore", dataset="cells", selection=selection, colour="share")
    assert (list(output.figures), output.empty_state_text) == (["tissue"], "")


def test_overview_finds_the_lost_type_without_notes_on_expression(workspace):
    result = run(get_task_classes()["compare-overview"](), workspace.library.dataset("cells"))
    findings = result.table("tests").query("kind == 'composition'").set_index("label")
    assert findings.loc["Type 2", "effect"] < -1
    assert findings.loc["Type 2", "q_value"] < 0.05
    assert not any("left out" in note for note in result.notes)


def test_export_has_no_variables_and_imports_again(workspace, tmp_path):
    write_h5ad(workspace.library.dataset("cells"), tmp_path / "cells.h5ad")
    original, exported = workspace.library.dataset("cells"), ad.read_h5ad(tmp_path / "cells.h5ad")
    assert exported.shape == (original.n_cells, 0)
    copy = Workspace(tmp_path / "library", quiet=True).add(tmp_path / "cells.h5ad", "copy").library.dataset("copy")
    assert (copy.has_expression, copy.roles) == (False, original.roles)
    np.testing.assert_array_equal(copy.layout().positions, original.layout().positions)
