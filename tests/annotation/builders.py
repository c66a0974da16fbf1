"""Simulate one set of cell types on two platforms, with known labels."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tests.builders import build_imported_dataset

N_GENES, N_TYPES = 120, 6
TYPE_NAMES = np.array(["L2/3 <b>", "Astro", "Oligo", "Micro", "Endo", "Ependymal"])


def sample_profiles(seed=0, n_types=N_TYPES):
    """Return the expression (n_types, N_GENES) of one tissue, in which each type has about 12 upregulated genes."""
    rng = np.random.default_rng(seed)
    return rng.lognormal(0, 0.5, N_GENES) * np.where(rng.random((n_types, N_GENES)) < 0.1, 10, 1)


def simulate_counts(profiles, codes, depth, seed, efficiency_std=0.0):
    rng = np.random.default_rng(seed)
    rates = profiles * rng.lognormal(0, efficiency_std, N_GENES)
    return rng.poisson(depth * rates[codes] / rates.sum(axis=1).mean() * rng.lognormal(0, 0.3, (len(codes), 1)))


def add_cells(library, name, type_sizes, *, profiles=None, depth=150, seed=0, efficiency_std=0.0, spatial=False):
    """Add cells whose cell type column is `truth`. `type_sizes` has the number of cells of each type."""
    profiles, rng = sample_profiles() if profiles is None else profiles, np.random.default_rng(seed)
    codes = rng.permutation(np.repeat(np.arange(len(type_sizes)), type_sizes))
    names = TYPE_NAMES if len(profiles) == N_TYPES else np.arange(len(profiles)).astype(str)
    positions = rng.uniform(0, 100, (len(codes), 2)) + 60 * codes[:, None] * [1, 0] if spatial else None
    counts, columns = (
        simulate_counts(profiles, codes, depth, seed, efficiency_std),
        {"truth": pd.Categorical(names[codes])},
    )
    return library.add_dataset(build_imported_dataset(counts, positions, columns, label="truth"), name)


def add_reference(library, type_sizes=(100,) * N_TYPES, name="reference", **options):
    return add_cells(library, name, type_sizes, **options)


def add_query(library, type_sizes=(400, 150, 80, 40, 30, 0), name="query", **options):
    defaults = {"depth": 80, "seed": 1, "efficiency_std": 0.5, "spatial": True}
    return add_cells(library, name, type_sizes, **defaults | options)


def add_spots(library, n_spots=200, cells_per_spot=8):
    """Add spots in two sections, and return them with the fraction of each spot's transcripts from each type."""
    rng = np.random.default_rng(2)
    mixtures = rng.dirichlet([0.6, 0.6, 0.3, 0.3, 0.3, 1e-3], n_spots)
    codes = np.concatenate([rng.choice(N_TYPES, cells_per_spot, p=mixture) for mixture in mixtures])
    counts = simulate_counts(sample_profiles(), codes, 100, 2, 0.4).reshape(n_spots, cells_per_spot, N_GENES)
    type_counts = np.einsum("sc,sct->st", counts.sum(axis=2), np.eye(N_TYPES)[codes.reshape(n_spots, -1)])
    columns = {"sample": pd.Categorical(np.resize(["all", "other"], n_spots))}
    imported = build_imported_dataset(counts.sum(axis=1), rng.uniform(0, 999, (n_spots, 2)), columns, section="sample")
    spots = library.add_dataset(replace(imported, observation_type="spots"), "spots")
    return spots, pd.DataFrame(type_counts / type_counts.sum(axis=1, keepdims=True), columns=TYPE_NAMES)


def read_cells(dataset):
    """Return the latest columns of `dataset`, with labels as objects so that they can be compared."""
    columns = dataset.library.dataset(dataset.id).columns
    table = pd.DataFrame({name: column.series for name, column in columns.items()})
    return table.astype(dict.fromkeys(table.select_dtypes("category"), object))
