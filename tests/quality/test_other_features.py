"""The cell filter together with edited labels, regions and mapped datasets."""

import numpy as np
import pytest

from nichelens.dashboard.pages.explore.maps import find_reference
from nichelens.data.core.standard_outputs import LayoutOutput
from nichelens.models.api import Atlas
from nichelens.models.tasks.common.methods_text import describe_analysis
from tests.builders import store_current_result
from tests.quality.builders import apply_filter, simulate_study
from tests.server.clients import post_action


@pytest.mark.parametrize("later_values", [[], [("sample", "s0")], [("sample", "s1")]])
def test_methods_describe_only_the_present_filter(study, library, later_values):
    apply_filter(study, ("sample", "s0"), reason="torn")
    atlas = Atlas(library, study.id, quiet=True)
    atlas.get_labels().split("Type 0")
    atlas.find_region("Type 1", name="Stripe")
    atlas.analyze("regions")
    apply_filter(study, *later_values, is_cleared=True, reason="folded" * len(later_values))
    atlas.analyze("regions")
    methods = describe_analysis(atlas.dataset, atlas.dataset.list_current_results())
    assert "Leiden" in methods
    assert "Outlines were derived" in methods
    assert "torn" not in methods
    assert methods.count("Quality control excluded") == len(later_values)


def test_earlier_mapping_finds_its_reference_after_that_was_filtered(study, library):
    query = library.add_dataset(simulate_study(40, spatial=False), "Query")
    output = LayoutOutput(
        positions=np.zeros((40, 2)),
        coordinate_system_codes=np.zeros(40, int),
        coordinate_system_names=("s0",),
        facet_codes=np.zeros(40, int),
        facet_names=("s0",),
        unit="µm",
        y_down=False,
    )
    mapped = store_current_result(query, "locate", output, input_fingerprints=[study.layout().fingerprint])
    apply_filter(study, ("sample", "s0"))
    assert find_reference(mapped).cell_ids.equals(study.cell_ids)


def test_second_click_on_a_group_clears_its_selection(study, client):
    apply_filter(study, ("sample", "s0"))
    group, url = ["cell_type", "Type 1"], "explore?dataset=Study"
    (selection,) = post_action(client, "select-group", group, url).json["changes"]["selection"]
    assert post_action(client, "select-group", group, f"{url}&selection={selection}").json["changes"]["selection"] == []


def test_listed_cells_that_are_excluded_are_not_reported_as_unknown(study, library, run_command, tmp_path):
    dataset = apply_filter(study, ("sample", "s0"))
    (tmp_path / "cells.csv").write_text("\n".join(["cell", *study.cell_ids[:100]]))
    assert "No cell matches" not in run_command("labels", "reassign", "Study", "New", "--cells", tmp_path / "cells.csv")
    labels = library.dataset("Study").get_labels()
    np.testing.assert_array_equal(labels.codes == labels.names.index("New"), dataset.pass_mask.indices < 100)
