"""Score whether rare populations retain their identity through spatial mapping."""

import numpy as np
from scipy.spatial import KDTree

from benchmarks.rare_populations import LABEL_COLUMN, score_island
from nichelens.models.api import Atlas
from nichelens.models.remap.model.sites import arrange_side_by_side
from nichelens.models.remap.output import NOVELTY_COLUMN, LocateOutput

N_NICHE_NEIGHBOURS = 10  # a position is in the niche if a member is among this many nearest reference cells
N_PREDICTED_NEIGHBOURS = 15


def measure(tissue: Atlas, cells: Atlas, population_names: list[str]) -> dict[str, dict[str, float]]:
    """Map `cells` to the unstitched sections of `tissue`, and return four scores for each population."""
    output = LocateOutput.from_result(cells.run("locate", reference=[tissue.dataset.name]))
    reference, query = tissue.dataset, cells.dataset
    tree = KDTree(arrange_side_by_side(reference.layout("measured").positions, reference.coordinate_systems))
    scores: dict[str, dict[str, float]] = {}
    for name in population_names:
        in_reference, in_query = (
            (labels := dataset.get_labels(LABEL_COLUMN)).codes == labels.names.index(name)
            for dataset in (reference, query)
        )
        niche_rows = tree.query(output.positions[in_query], N_NICHE_NEIGHBOURS)[1]
        population_scores = {
            "Displayed in its niche": in_reference[niche_rows].any(axis=1).mean(),
            "Purity of the point estimates' neighbours": score_island(output.mean_positions, in_query),
            "Pairs that are predicted neighbours": _score_neighbour_table(output, in_query),
            "Not flagged as unlike the reference": 1 - output.cell_table[NOVELTY_COLUMN][in_query].mean(),
        }
        for title, score in population_scores.items():
            scores.setdefault(title, {})[name] = float(score)
    return scores


def _score_neighbour_table(output: LocateOutput, is_member: np.ndarray) -> float:
    """Return the fraction of the pairs of members of one specimen that are among each other's nearest neighbours."""
    assert output.neighbour_indices is not None
    specimen_sizes = np.bincount(output.coordinate_system_codes[is_member])
    n_pairs = specimen_sizes @ np.minimum(specimen_sizes - 1, N_PREDICTED_NEIGHBOURS)
    return is_member[output.neighbour_indices[0][is_member, :N_PREDICTED_NEIGHBOURS]].sum() / n_pairs
