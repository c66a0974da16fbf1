"""Simulate dissociated libraries with known batch effects, and the same cells without them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from tests.builders import build_imported_dataset

N_RESPONSE_GENES = 25
# The type frequencies of each library. A type that a library lacks has a close relative in it.
COMPOSITIONS = {
    "uneven": np.random.default_rng(1).dirichlet([0.3] * 8, 6),
    "type in one library": np.array([[1] * 8] + [[0] + [1] * 7] * 5),
    "sorted library": np.array([[1] + [0] * 7] + [[0] + [1] * 7] * 5),
    "half of the types shared": np.array([[1, 0, 1, 0, 1, 1, 1, 0], [0, 1, 0, 1, 1, 1, 0, 1]]),
}


@dataclass(frozen=True)
class Libraries:
    """`counts` has the batch effects. `clean_counts` holds the same cells, sampled without them."""

    counts: sparse.csr_array
    clean_counts: sparse.csr_array
    types: np.ndarray
    batches: np.ndarray
    conditions: np.ndarray
    is_responding: np.ndarray

    def to_imported_dataset(self, positions=None, **roles):
        columns = {
            "library": pd.Categorical([f"L{code}" for code in self.batches]),
            "group": pd.Categorical(np.array(["control", "treated"])[self.conditions]),
            "cell_type": pd.Categorical([f"Type {code}" for code in self.types]),
        }
        default_roles = {"section": "library", "condition": "group", "label": "cell_type"}
        return build_imported_dataset(self.counts, positions, columns, **default_roles | roles)


def simulate_libraries(
    sizes=(500,) * 6,
    *,
    design="nested",
    efficiency_std=0.4,
    fold_change=3.0,
    responding="type",
    composition=None,
    n_types=8,
    n_genes=300,
    depth=1000,
    seed=0,
):
    """Return libraries whose genes have log-normal efficiencies, and in which some cells respond to a treatment.

    Types 2t and 2t + 1 are related. `design` is "nested" (odd libraries are treated), "crossed" (half of each library
    is) or "single" (one condition). `responding` is "type" (treated cells of type 0), "all" (all treated cells) or
    "library" (type 0 of library 0). `composition` holds the type frequencies, with shape (n_libraries, n_types).
    """
    rng = np.random.default_rng(seed)

    def sample_programs(n_programs, fraction):
        return (rng.random((n_programs, n_genes)) < fraction) * rng.normal(0, 1.5, (n_programs, n_genes))

    families = np.repeat(sample_programs(-(-n_types // 2), 0.3), 2, axis=0)[:n_types]
    log_profiles = rng.normal(0, 1, n_genes) + families + sample_programs(n_types, 0.06)
    composition = np.ones((len(sizes), n_types)) if composition is None else np.asarray(composition, float)
    batches = np.repeat(np.arange(len(sizes)), sizes)
    types = np.concatenate(
        [rng.choice(n_types, size, p=row / row.sum()) for size, row in zip(sizes, composition, strict=True)]
    )
    conditions = {"nested": batches % 2, "crossed": rng.integers(2, size=len(types)), "single": 0 * batches}[design]
    is_responding = {
        "type": (conditions == 1) & (types == 0),
        "all": conditions == 1,
        "library": (batches == 0) & (types == 0),
    }[responding]
    response = np.zeros(n_genes)
    response[rng.choice(n_genes, N_RESPONSE_GENES, replace=False)] = np.log(fold_change)
    gradient = rng.normal(0, 0.5, (len(types), 1)) * sample_programs(1, 0.05)  # varies within every type
    rates = np.exp(log_profiles[types] + gradient + is_responding[:, None] * response)
    rates *= depth * rng.lognormal(0, 0.3, (len(types), 1)) / rates.sum(axis=1, keepdims=True)
    rates *= rng.gamma(8, 1 / 8, rates.shape)
    efficiencies = np.exp(rng.normal(size=(len(sizes), n_genes)) * np.reshape(efficiency_std, (-1, 1)))
    counts, clean_counts = (
        sparse.csr_array(rng.poisson(values).astype(np.float32)) for values in (rates * efficiencies[batches], rates)
    )
    return Libraries(counts, clean_counts, types, batches, conditions, is_responding)
