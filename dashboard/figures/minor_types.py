"""Pool the minor cell types of a stacked bar chart, whose segments would be too thin and too many to tell apart."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nichelens.dashboard.maps.rarity import rank_groups
from nichelens.data.core.palette import MISSING_COLOUR

MAX_STACKED_TYPES = 60


def pool_minor_types(
    fractions: pd.DataFrame, colours: Mapping[str, str], sizes: np.ndarray | None = None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return bars x types `fractions` with at most `MAX_STACKED_TYPES` named columns, and the colour of each column.

    The types with the highest fraction in any bar are retained in their order, or, if `sizes` has the number of cells
    of each, the largest and the rare ones. The others are summed into a last column, "240 other types".
    """
    if (type_count := fractions.shape[1]) <= MAX_STACKED_TYPES + 1:
        return fractions, {name: colours[name] for name in fractions}
    peaks = fractions.max().fillna(0).to_numpy()
    ranking = np.argsort(-peaks, kind="stable") if sizes is None else rank_groups(sizes, MAX_STACKED_TYPES)
    names = fractions.columns[np.sort(ranking[:MAX_STACKED_TYPES])]
    pooled_name = f"{type_count - MAX_STACKED_TYPES:,} other types"
    pooled = fractions[names].assign(**{pooled_name: fractions.drop(columns=names).sum(axis=1, min_count=1)})
    return pooled, {name: colours[name] for name in names} | {pooled_name: MISSING_COLOUR}
