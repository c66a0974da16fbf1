"""Simulated tissues with known regions, and simulated studies of the distance to a target."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.models.analysis.comparison.design_builder import build_design
from nichelens.models.analysis.comparison.proximity import compare_proximity
from nichelens.models.analysis.regions.distances import compute_nearest_distances, count_nearby_targets
from tests.builders import build_imported_dataset

NEST_CENTRES, NEST_RADII = np.array([[150.0, 150.0], [390.0, 360.0]]), np.array([90.0, 60.0])
TYPE_NAMES = ("Target", "Follower", "A", "B", "C", "D")
SIDE = 550


def compute_true_distances(positions, radii=NEST_RADII):
    return (np.linalg.norm(positions[:, None] - NEST_CENTRES, axis=2) - radii).min(axis=1)


def simulate_nests(n_animals=1, n_cells=3000, seed=0, *, unit="µm", scale=1.0):
    """Return one section per animal, with two round tumour nests and 1% of scattered tumour cells.

    In the second half of the animals, the nests are 20% wider and T cells gather within 50 µm of them. Fibroblasts
    express Gene0 more near the nests, and Gene1 more far from them.
    """
    rng, animals = np.random.default_rng(seed), np.repeat(np.arange(n_animals), n_cells)
    positions, is_treated = rng.uniform(0, SIDE, (len(animals), 2)), animals >= n_animals // 2
    distances = compute_true_distances(positions, NEST_RADII * np.where(is_treated & (n_animals > 1), 1.2, 1)[:, None])
    types = rng.choice(
        ["Fibroblast", "Macrophage", "Mast", "Mural", "Tumour"], len(animals), p=[0.45, 0.2, 0.17, 0.17, 0.01]
    )
    types[rng.random(len(animals)) < np.where(is_treated & (distances < 50), 0.35, 0.08)] = "T cell"
    types[distances < 0] = "Tumour"
    rates, proximities = np.full((len(animals), 30), 2.0), 1 - distances.clip(0, 200) / 200
    rates[:, :2] *= np.where(types == "Fibroblast", 3**proximities, 1)[:, None] ** [1, -1]
    columns = {
        "sample": [f"s{animal}" for animal in animals],
        "animal": [f"a{animal}" for animal in animals],
        "group": np.where(is_treated, "treated", "control"),
        "cell_type": types,
        "zone": pd.Categorical(
            np.select([distances < 0, *(positions[:, 0] < [[200], [400]])], ["nest", "x", "y"], "z")
        ),
    }
    roles = {"section": "sample", "replicate": "animal", "condition": "group", "label": "cell_type"}
    return build_imported_dataset(rng.poisson(rates), positions * scale, columns, unit=unit, **roles)


@dataclass(frozen=True)
class Section:
    """The parameters of a simulated section with target cells, followers that they may attract, and four other types.

    Attributes
    ----------
    mechanism
        "none": no attraction. "recruited": a fraction `attraction` of the followers is placed beside a random target.
        "local": the odds of being a follower are multiplied by 1 + 10 `attraction` within 20 µm of a target.
        "shared": targets and a fraction `attraction` of the followers lie in the same islets.
    """

    mechanism: str = "none"
    attraction: float = 0.3
    target_count: float = 50
    follower_count: float = 150
    side: float = 450

    def simulate_cells(self, rng):
        """Return the positions and the type codes. Each count varies by about 20% between sections."""
        counts = (
            np.array([self.target_count, self.follower_count, 600, 400, 200, 100]) * rng.lognormal(0, 0.2, 6)
        ).astype(int)
        codes, positions = np.repeat(np.arange(6), counts), rng.uniform(0, self.side, (counts.sum(), 2))
        for code in 3, 4, 5:  # three types occur in patches, so their cells are not independent
            patches = rng.choice(rng.uniform(0, self.side, (12, 2)), counts[code])
            positions[codes == code] = (patches + rng.normal(0, 30, patches.shape)) % self.side
        attraction = self.attraction * rng.lognormal(0, 0.1)
        targets, moved = (
            np.flatnonzero(codes == 0),
            np.flatnonzero((codes == 1) & (rng.random(len(codes)) < attraction)),
        )
        if self.mechanism == "recruited":
            positions[moved] = positions[rng.choice(targets, len(moved))] + rng.normal(0, 6, (len(moved), 2))
        elif self.mechanism == "shared":
            islets, members = rng.uniform(40, self.side - 40, (5, 2)), np.append(targets, moved)
            positions[members] = rng.choice(islets, len(members)) + rng.normal(0, 18, (len(members), 2))
        elif self.mechanism == "local":
            is_near = KDTree(positions[targets]).query(positions)[0] < 20
            odds = counts[1] / counts[2:].sum() / 2 * np.where(is_near, 1 + 10 * attraction, 1)
            other_codes = rng.choice(np.arange(2, 6), len(codes), p=counts[2:] / counts[2:].sum())
            codes = np.where(codes == 0, 0, np.where(rng.random(len(codes)) < odds / (1 + odds), 1, other_codes))
        return positions, codes


def vary_section(mechanism, **changes):
    return Section(mechanism), replace(Section(mechanism), **changes)


# The sections of the two conditions. In these, no attraction changes.
NULL_SCENARIOS = {
    "No difference, no attraction": vary_section("none"),
    "No difference, recruited followers": vary_section("recruited"),
    "4 times the targets, no attraction": vary_section("none", target_count=200),
    "4 times the targets, recruited followers": vary_section("recruited", target_count=200),
    "4 times the targets, local attraction": vary_section("local", target_count=200),
    "A quarter of the targets, shared islets": vary_section("shared", target_count=12),
    "4 times the followers, recruited": vary_section("recruited", follower_count=600),
    "Twice the density, recruited followers": vary_section("recruited", side=320),
}
PLANTED_SCENARIOS = {
    "Recruitment": (Section(), Section("recruited")),
    "Local attraction": (Section(), Section("local")),
    "Recruitment, and 4 times the targets": (Section(), Section("recruited", target_count=200)),
    "Recruitment, and a quarter of the targets": (Section(), Section("recruited", target_count=12)),
}


def compare_simulated_study(sections, seed, n_animals=5):
    """Return the tests of the distance to the targets, by cell type, with `n_animals` in each of two conditions."""
    rng = np.random.default_rng(seed)
    positions, codes = zip(
        *(section.simulate_cells(rng) for section in sections for _ in range(n_animals)), strict=True
    )
    animal_codes = np.repeat(np.arange(2 * n_animals, dtype=np.int32), list(map(len, codes)))
    animals, labels = (
        Groups(animal_codes, tuple(f"a{i}" for i in range(2 * n_animals))),
        Groups(np.concatenate(codes), TYPE_NAMES),
    )
    layout, is_target = Layout("measured", np.vstack(positions), animals, animals, "µm", False, ""), labels.codes == 0
    comparison = compare_proximity(
        compute_nearest_distances(layout, is_target),
        labels,
        animals,
        build_design(animals, Groups(animal_codes // n_animals, ("control", "treated"))),
        is_target=is_target,
        max_radius=50,
        count_targets=partial(count_nearby_targets, layout, is_target),
    )
    return comparison.table.set_index("label")


def collect_p_values(sections, n_studies):
    """Return the p-values of `n_studies` simulated studies, with one column per cell type."""
    return pd.DataFrame([compare_simulated_study(sections, seed)["p_value"] for seed in range(n_studies)])


def shuffle_diabetes_donors(workspace, data_directory, n_shuffles):
    """Return the islet study, and the names of columns that each split its donors into two random groups of six."""
    table, rng = pd.read_parquet(data_directory / "imc_diabetes_cells.parquet"), np.random.default_rng(0)
    donor_codes = pd.factorize(table["case"])[0]
    columns = {f"shuffle{index}": rng.permutation(["A", "B"] * 6)[donor_codes] for index in range(n_shuffles)}
    atlas = workspace.add(table.assign(**columns), "islets", replicate="case", condition="stage")
    return atlas, list(columns)
