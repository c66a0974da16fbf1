"""A panel and a dissociated reference whose unmeasured genes have known rates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.imported_dataset import ImportedDataset
from tests.builders import build_imported_dataset

N_TYPES, GENES_PER_TYPE = 5, 10  # the reference lacks the last type
PANEL_GENES = [f"Panel{index}" for index in range(N_TYPES * GENES_PER_TYPE + 10)]
MARKER_GENES = [f"Marker{index}" for index in range(N_TYPES - 1)]
TARGET_GENES = [*MARKER_GENES, "Gradient", "Weak", "Constant", "Silent"]


@dataclass(frozen=True)
class SimulatedPair:
    query: ImportedDataset
    reference: ImportedDataset
    type_codes: np.ndarray  # of the query's cells
    target_rates: np.ndarray  # of TARGET_GENES in the query's cells
    target_counts: np.ndarray  # what the panel would have measured


def compute_rates(type_codes, gradient):
    """Return the rates of PANEL_GENES, of which the last ten follow `gradient`, and those of TARGET_GENES."""
    is_type = type_codes[:, None] == np.arange(N_TYPES)
    marker_rates = 0.2 + np.repeat(is_type, GENES_PER_TYPE, axis=1) * np.tile(np.linspace(1, 9, 10), N_TYPES)
    gradient_rates = 0.3 + 4 * np.abs(gradient[:, None] - np.arange(10) % 2)
    constant = np.ones(len(gradient))
    other_rates = [0.2 + 6 * gradient, 0.2 + 0.3 * is_type[:, 0], 2 * constant, 0 * constant]
    return np.hstack([marker_rates, gradient_rates]), np.column_stack([0.1 + 6 * is_type[:, :-1], *other_rates])


def simulate_pair(n_cells=1000, seed=0, *, spatial=True):
    """Return intermixed types along a vertical gradient, with gene efficiencies that differ from the reference's."""
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, 400, (n_cells, 2))
    type_codes = rng.choice(N_TYPES, n_cells, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    panel_rates, target_rates = compute_rates(type_codes, positions[:, 1] / 400)
    counts = rng.poisson(panel_rates * rng.lognormal(0, 0.4, len(PANEL_GENES)))
    counts[0] = 0
    columns = {
        "sample": [f"s{index}" for index in np.arange(n_cells) % 4],
        "group": np.where(np.arange(n_cells) % 2, "treated", "control"),
        "cell_type": [f"Type {code}" for code in type_codes],
    }
    columns = {name: pd.Categorical(values) for name, values in columns.items()}
    query = build_imported_dataset(
        counts,
        positions if spatial else None,
        columns,
        PANEL_GENES,
        replicate="sample",
        condition="group",
        label="cell_type",
    )
    reference_rates = np.hstack(compute_rates(rng.integers(N_TYPES - 1, size=800), rng.random(800)))
    reference = build_imported_dataset(rng.poisson(reference_rates), genes=PANEL_GENES + TARGET_GENES)
    reference.genes["id"] = [f"ID{index:03}" for index in range(len(reference.genes))]
    return SimulatedPair(query, reference, type_codes, target_rates, rng.poisson(target_rates))
