"""Find the reference section in which each cell of a pair-distance layout is displayed."""

from collections import Counter

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.remap.model.prediction import Prediction
from nichelens.models.remap.output import PairingSummary


def build_reference_sections(
    predictions: list[Prediction], pairings: list[PairingSummary], pairing_codes: np.ndarray
) -> Groups | None:
    """Return the section of each cell, or None if no prediction arranges sections side by side.

    A pairing with one coordinate system is one section. Cells whose entry of `pairing_codes` is -1 have none.
    """
    codes, name_pairs = np.full(len(pairing_codes), -1, np.int32), list[tuple[str, str]]()
    for index, (prediction, pairing) in enumerate(zip(predictions, pairings, strict=True)):
        cell_mask = pairing_codes == index
        codes[cell_mask] = len(name_pairs)
        if prediction.layout_system_indices is not None:
            codes[cell_mask] += prediction.layout_system_indices
            name_pairs += [(pairing.name, name) for name in pairing.coordinate_system_names]
        else:
            name_pairs.append((pairing.name, pairing.name))
    if len(name_pairs) == len(pairings):
        return None
    name_counts = Counter(name for _, name in name_pairs)
    names = [name if name_counts[name] == 1 else f"{pairing_name}: {name}" for pairing_name, name in name_pairs]
    used_codes, codes[codes >= 0] = np.unique(codes[codes >= 0], return_inverse=True)
    return Groups(codes, tuple(names[code] for code in used_codes))
