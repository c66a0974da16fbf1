"""Cell types that a sequencing and an imaging platform measure differently."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix

N_TYPES = 8


@dataclass(frozen=True)
class TwoPlatforms:
    """The rates (N_TYPES, n_genes) on each platform. The imaging panel has the first `n_panel_genes` genes."""

    sequencing_rates: np.ndarray
    imaging_rates: np.ndarray

    @classmethod
    def simulate(cls, seed, n_panel_genes=60, n_other_genes=100):
        """Imaging has an efficiency and a background for each gene, and a deviation for each gene and type."""
        rng, n_genes = np.random.default_rng(seed), n_panel_genes + n_other_genes
        is_marker = np.arange(n_genes) % N_TYPES == np.arange(N_TYPES)[:, None]
        rates = rng.lognormal(-1.5, 0.6, (N_TYPES, n_genes)) * np.where(is_marker, 15, 1)
        panel_rates = rates[:, :n_panel_genes] * rng.lognormal(0, 0.4, (N_TYPES, n_panel_genes))
        backgrounds = rng.exponential(0.8, n_panel_genes)
        return cls(rates, panel_rates * rng.lognormal(0.5, 1, n_panel_genes) + backgrounds)

    @property
    def n_panel_genes(self):
        return self.imaging_rates.shape[1]


def sample_counts(rates, cell_types, rng):
    return rng.poisson(rates[cell_types] * rng.lognormal(0, 0.3, (len(cell_types), 1)))


def observe_counts(counts, n_shared_genes=None, batch_codes=None):
    """Return the `ObservedCells` whose first `n_shared_genes` columns are shared."""
    values = sparse.csr_array(counts.astype(np.float32))
    expression = ExpressionMatrix.from_sparse(values, gene_indices=np.arange(n_shared_genes or counts.shape[1]))
    batches = None if batch_codes is None else build_groups_from_codes(batch_codes)
    return ObservedCells.from_expression(expression, np.random.default_rng(0), batches)
