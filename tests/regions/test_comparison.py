"""Comparisons of domains, regions and distances by replicate: planted effects, and false positive rates."""

import numpy as np
import pandas as pd
import pytest
import shapely

from nichelens.models.api import CompareDistances, NichelensError
from nichelens.models.running import run
from tests.regions.studies import (
    NULL_SCENARIOS,
    PLANTED_SCENARIOS,
    collect_p_values,
    compare_simulated_study,
    shuffle_diabetes_donors,
    simulate_nests,
)


def list_significant(table, column):
    return table[table["q_value"] < 0.05][column].tolist()


def test_gathering_t_cells_are_nearer_and_enriched_in_the_margin(study):
    distances = study.analyze("compare-distances", region="Nests")
    assert list_significant(distances, "label") == ["T cell"]
    assert distances["effect"][0] > 10
    assert distances["median_distance_treated"][0] < distances["median_distance_control"][0] / 2
    for band, expected in ("Outer margin", ["T cell"]), ("Distant", []):
        assert list_significant(study.analyze("compare-within", region="Nests", band=band), "label") == expected


def test_larger_nests_are_found_as_a_region_and_as_a_domain(study):
    (row,) = study.analyze("compare-regions").itertuples()
    fractions = (study.cells()["zone"] == "nest").groupby(study.cells()["group"]).mean().to_numpy()
    assert (row.region, row.q_value < 0.01) == ("Nests", True)
    assert row.effect == pytest.approx(np.diff(np.log2(fractions / (1 - fractions)))[0], abs=0.08)
    assert study.analyze("compare-domains", column="zone")["domain"][0] == "nest"
    assert list_significant(study.analyze("compare-within", column="zone", domain="y"), "label") == ["T cell"]


def test_section_that_was_not_annotated_is_not_counted_as_empty(workspace):
    workspace.library.add_dataset(simulate_nests(6, 300), "study")
    study = workspace["study"]
    for section in "s3", "s4", "s5":
        study.import_regions(shapely.box(0, 0, 300, 300), name="Lesion", section=section)
    with pytest.raises(NichelensError, match="'control' has no section with an outline of 'Lesion'"):
        study.analyze("compare-regions")
    assert study.analyze("compare-regions", assume_absent=True)["q_value"][0] < 0.01
    with pytest.raises(NichelensError, match="'control' has no distance to Lesion"):
        study.analyze("compare-distances", region="Lesion")
    for section in "s0", "s1":
        study.import_regions(shapely.box(0, 0, 300, 300), name="Lesion", section=section)
    assert study.analyze("compare-regions")["n_replicates"].tolist() == [5]
    assert "Left out, with no distance to Lesion: 'a2'." in study.run("compare-distances", region="Lesion").notes


def test_false_positive_rate_without_a_difference():
    p_values = collect_p_values(NULL_SCENARIOS["No difference, recruited followers"], 40)
    assert 0.01 < (p_values < 0.05).mean(axis=None) < 0.09


@pytest.mark.parametrize("scenario", list(NULL_SCENARIOS)[2:])
def test_change_in_abundance_or_density_is_not_reported_as_attraction(scenario):
    p_values = collect_p_values(NULL_SCENARIOS[scenario], 6)
    assert (p_values["Follower"] < 0.05).sum() <= 1
    assert (p_values < 0.05).mean(axis=None) < 0.12


@pytest.mark.parametrize("scenario", ["Recruitment", "Local attraction", "Recruitment, and a quarter of the targets"])
def test_planted_attraction_is_found_in_that_type_only(scenario):
    table = compare_simulated_study(PLANTED_SCENARIOS[scenario], seed=0)
    assert (table.index[0], table["p_value"].iloc[0] < 0.05, table["effect"].iloc[0] > 0) == ("Follower", True, True)
    assert table["q_value"].iloc[1:].min() > 0.05


def test_change_that_abundance_explains_is_flagged_and_its_interval_includes_zero():
    row = compare_simulated_study(NULL_SCENARIOS["4 times the targets, local attraction"], seed=0).loc["Follower"]
    assert row["explained_by_abundance"]
    assert row["ci_low"] <= 0 <= row["ci_high"]


def test_shuffled_donors_give_about_five_percent(workspace, shared_data):
    atlas, columns = shuffle_diabetes_donors(workspace, shared_data, 6)
    tasks = [CompareDistances(target=("alpha",), condition=column, ignore_batches=True) for column in columns]
    p_values = pd.concat(run(task, atlas.dataset, replace_current=False).table() for task in tasks)["p_value"].dropna()
    assert len(p_values) > 60
    assert (p_values < 0.05).mean() < 0.12
