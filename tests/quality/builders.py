"""A study with planted quality problems, and the same cells imported without the excluded ones."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.data.core.manifest import Roles
from nichelens.data.editing.filtering import FilterChange, change_filter
from tests.builders import simulate_striped_tissue


def simulate_study(n_cells=960, *, spatial=True, seed=0):
    """Return eight sections, each of one animal, in two conditions."""
    imported = simulate_striped_tissue(n_cells, n_types=3, n_sections=8, seed=seed, spatial=spatial)
    section_codes = imported.columns["sample"].cat.codes.to_numpy()
    columns = imported.columns.assign(
        animal=pd.Categorical.from_codes(section_codes, [f"mouse {index}" for index in range(8)]),
        group=pd.Categorical.from_codes(section_codes // 4, ["control", "treated"]),
        cell_area=np.random.default_rng(seed).lognormal(4, 0.3, n_cells),
    )
    roles = Roles(section="sample", replicate="animal", condition="group", label="cell_type")
    return replace(imported, columns=columns, roles=roles)


def subset_imported(imported, mask):
    """Return what a reader would produce from a file that has only the cells in `mask`."""
    columns = imported.columns[mask].reset_index(drop=True)
    columns = columns.apply(
        lambda values: values.cat.remove_unused_categories() if values.dtype == "category" else values
    )
    return replace(
        imported,
        values=imported.values[mask],
        cell_ids=imported.cell_ids[mask],
        columns=columns,
        positions=None if imported.positions is None else imported.positions[mask],
    )


def apply_filter(dataset, *excluded_values, reason="", is_cleared=False, **thresholds):
    """Change the latest filter of `dataset`. `excluded_values` are (column, value) pairs."""
    thresholds = {name.replace("_", "-"): value for name, value in thresholds.items()}
    change = FilterChange(thresholds=thresholds, excluded_values=excluded_values, reason=reason, is_cleared=is_cleared)
    return change_filter(dataset.library.dataset(dataset.id), change)
