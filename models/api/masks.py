"""Convert the masks of cells that Python calls receive to selections."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count


def select_cells(dataset: Dataset, mask: ArrayLike) -> str:
    """Store a selection and return its id. A Series is aligned by cell id, and anything else by position."""
    cell_ids = dataset.unfiltered.cell_ids
    if isinstance(mask, pd.Series) and mask.index.is_unique and mask.index.isin(cell_ids).all():
        mask = mask.reindex(cell_ids, fill_value=False)
    cell_mask = np.asarray(mask)
    if cell_mask.dtype != bool or cell_mask.shape not in ((dataset.n_cells,), cell_ids.shape):
        raise NichelensError(
            f"mask must be True or False for each of {format_count(dataset.n_cells, 'cell')}, "
            f"but it has dtype {cell_mask.dtype} and shape {cell_mask.shape}."
        )
    if not cell_mask.any():
        raise NichelensError("mask is False for every cell. A selection needs at least one cell.")
    return dataset.create_selection(cell_mask).fingerprint
