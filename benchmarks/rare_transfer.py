"""Score whether rare populations retain their identity through label transfer."""

import numpy as np

from benchmarks.rare_populations import LABEL_COLUMN
from nichelens.models.api import Atlas


def measure(tissue: Atlas, cells: Atlas, population_names: list[str]) -> dict[str, dict[str, float]]:
    """Return, for each population, the F1 score of its label after a transfer from `cells` to `tissue`."""
    tissue.annotate(cells)
    table = tissue.cells()
    true_labels, predicted_labels = table[LABEL_COLUMN].to_numpy(object), table["predicted_label"].to_numpy(object)
    scores = {name: compute_f1_score(predicted_labels == name, true_labels == name) for name in population_names}
    return {"Label transfer, F1": scores}


def compute_f1_score(is_predicted: np.ndarray, is_member: np.ndarray) -> float:
    return float(2 * (is_predicted & is_member).sum() / (is_predicted.sum() + is_member.sum()))
