"""Split the counts of spots among expression profiles, by Poisson maximum likelihood."""

import numpy as np

N_ITERATIONS = 100


def deconvolve_spots(
    spot_counts: np.ndarray, profiles: np.ndarray, *, fit_gene_efficiencies: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `spot_counts ~ Poisson(state_counts @ profiles)` by multiplicative updates.

    Parameters
    ----------
    spot_counts
        Shape (n_spots, n_genes).
    profiles
        The gene probabilities of each state. Shape (n_states, n_genes).
    fit_gene_efficiencies
        Whether to rescale each gene of `profiles` to the spots' platform.

    Returns
    -------
    state_counts
        The number of transcripts from each state in each spot. Shape (n_spots, n_states).
    profiles
        The profiles after any rescaling.
    """
    state_counts = np.tile(spot_counts.sum(axis=1, keepdims=True) / len(profiles), len(profiles))
    for _ in range(N_ITERATIONS):
        state_counts = np.maximum(state_counts * ((spot_counts / (state_counts @ profiles + 1e-9)) @ profiles.T), 1e-6)
        if fit_gene_efficiencies:
            profiles = profiles * (spot_counts.sum(axis=0) + 0.1) / (state_counts.sum(axis=0) @ profiles + 0.1)
            profiles /= profiles.sum(axis=1, keepdims=True)
    return state_counts, profiles
