"""Add to the admixture model the populations that are too rare for the sample of cells on which it was fitted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.analysis.embedding.rare_populations import RarePopulations, find_rare_populations
from nichelens.models.resolvi.admixture import AdmixtureModel, add_states
from nichelens.models.resolvi.cell_typing import CellTypeClassifier, TypeCandidates
from nichelens.models.resolvi.exposure import TypeExposure
from nichelens.models.resolvi.training_data import OWN_MARKER, TrainingData
from nichelens.models.stats.sampling import subsample_indices

MAX_PROFILE_CELLS = 200  # per population


def prepare_rare_search(
    data: TrainingData, classifier: CellTypeClassifier, host_counts: sparse.csr_array, seed: int
) -> Callable[[], RarePopulations]:
    """Return the search of all cells of `classifier`, which reads only host memory, such as the raw `host_counts`."""
    cell_indices = classifier.cell_indices
    return partial(
        find_rare_populations,
        host_counts,
        cell_indices,
        data.n_measured_genes[data.section_codes[cell_indices[0]]] > 0,
        np.asarray(classifier.features),
        value_scale="counts",
        seed=seed,
        batch_codes=data.design.batch_indices[cell_indices],
    )


class RareStates:
    """Give a state to each rare population that `model` does not explain.

    Cells with the same heavy contamination also form a population. Their neighbours explain them, so they get no state.

    Parameters
    ----------
    model, exposure
        The fitted model of one gene panel, and the exposure of its cells.
    populations, cell_indices
        The result of the search, and the searched cells.
    seed
        The seed of all random sampling.

    Attributes
    ----------
    model
        The model with one more metacell and state per unexplained population. It fits other cells as before.
    marker_indices
        The marker genes of every population that was found, with or without a state.
    """

    def __init__(
        self,
        model: AdmixtureModel,
        exposure: TypeExposure,
        populations: RarePopulations,
        cell_indices: np.ndarray,
        seed: int,
    ) -> None:
        self.model, self.marker_indices = model, populations.marker_indices
        self._members_by_metacell: dict[int, np.ndarray] = {}
        self._markers_by_state: dict[int, np.ndarray] = {}
        if not self.marker_indices:
            return
        members = [cell_indices[rows] for rows in build_groups_from_codes(populations.codes).iter_members()]
        samples = [subsample_indices(cells, MAX_PROFILE_CELLS, seed) for cells in members]
        cells = exposure.select_cells(np.concatenate(samples)).select_first_candidates()
        codes = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples])
        types = np.array([np.bincount(exposure.candidates.types[sample, 0]).argmax() for sample in samples])
        model, states = add_states(model, cells, codes, types, seed)
        for metacell, population in enumerate(np.flatnonzero(states >= 0), len(model.metacell_states)):
            self._members_by_metacell[metacell] = members[population]
            self._markers_by_state[states[population]] = self.marker_indices[population]
        self.model = replace(model, metacell_states=np.append(model.metacell_states, states[states >= 0]))

    def assign_cells(self, candidates: TypeCandidates) -> np.ndarray:
        """Make the metacell of its population the only candidate of each member, in place, and return the members."""
        for metacell, cell_indices in self._members_by_metacell.items():
            candidates.metacells[cell_indices] = metacell
        return np.concatenate([np.empty(0, np.intp), *self._members_by_metacell.values()])

    def classify_genes(self) -> np.ndarray:
        """Return `model.classify_genes()`, in which the markers of a population are own markers of its state."""
        gene_roles = self.model.classify_genes()
        for state, marker_indices in self._markers_by_state.items():
            gene_roles[state, marker_indices] = OWN_MARKER
        return gene_roles
