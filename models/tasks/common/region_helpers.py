"""Helpers that the tasks on regions and on distances have in common."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import Region, get_region_planes, read_region
from nichelens.models.analysis.regions.distances import locate_cells
from nichelens.models.analysis.regions.tissue import Tissue

MAX_REQUEST_CELLS = 300_000  # larger datasets run as a background job
PROJECTION_NOTE = "The positions have three dimensions. Regions are outlines in x and y, and extend through z."


def list_projection_notes(dataset: Dataset) -> list[str]:
    """Return the note on 3D positions, unless they are stacked sections that are each flat."""
    positions, planes = dataset.layout("measured").positions, get_region_planes(dataset)
    if positions.shape[1] < 3:
        return []
    return [PROJECTION_NOTE] if pd.Series(positions[:, 2]).groupby(planes.codes).std().max() > 1e-6 else []


def get_region_mask(dataset: Dataset, name: str) -> np.ndarray:
    """Return the mask of the cells inside the region `name`. It is shared, because recent ones are cached."""
    return _compute_region_mask(Tissue.from_dataset(dataset), read_region(dataset, name))


def get_layout_fields(dataset: Dataset, label: str | None) -> dict[str, Any]:
    """Return the fields of a `LayoutTaskOutput` on measured positions."""
    return {"layout_kind": "measured", "unit": dataset.manifest.unit, "label_column": label or dataset.label_column}


@lru_cache(maxsize=16)
def _compute_region_mask(tissue: Tissue, region: Region) -> np.ndarray:
    return locate_cells(tissue, region.outlines) >= 0
