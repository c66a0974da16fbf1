"""Tissues whose planted domains differ only in their mix of cell types."""

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from tests.builders import build_imported_dataset

N_TYPES, N_GENES = 5, 30


def assign_layers(positions, section_codes):
    return np.searchsorted([0.2, 0.65], positions[:, 0])


def assign_lesion(positions, section_codes):
    """Return two layers, and a round lesion that only section 1 has."""
    is_lesion = (np.hypot(*(positions[:, :2] - 0.5).T) < 0.3) & (section_codes == 1)
    return np.where(is_lesion, 2, positions[:, 0] > 0.5)


def simulate_domains(assign=assign_layers, *, n_cells=1500, n_sections=2, batch_sd=0.0, n_axes=2, seed=0, **roles):
    """Return a tissue in which 70% of the cells of domain d have type d. Type t has the markers 4t to 4t + 3.

    The column `truth` holds the domains. `batch_sd` is the standard deviation of each section's log gene efficiencies.
    """
    rng = np.random.default_rng(seed)
    positions, section_codes = rng.random((n_cells, n_axes)), np.arange(n_cells) % n_sections
    domain_codes = assign(positions, section_codes)
    type_codes = np.where(rng.random(n_cells) < 0.7, domain_codes, rng.integers(N_TYPES, size=n_cells))
    rates = np.where(np.arange(N_GENES) // 4 == type_codes[:, None], 10.0, 1.0)
    rates *= np.exp(batch_sd * rng.standard_normal((n_sections, N_GENES)))[section_codes]
    columns = {
        "sample": pd.Categorical([f"s{code}" for code in section_codes]),
        "cell_type": pd.Categorical([f"Type {code}" for code in type_codes]),
        "truth": pd.Categorical([f"d{code}" for code in domain_codes]),
    }
    return build_imported_dataset(rng.poisson(rates), 500 * positions, columns, section="sample", **roles)


def score_domains(result, dataset, mask=slice(None)):
    """Return the adjusted Rand index of the result's domains with the planted ones."""
    codes = result.get_column("spatial_domain").groups.codes
    return adjusted_rand_score(dataset.get_labels("truth").codes[mask], codes[mask])
