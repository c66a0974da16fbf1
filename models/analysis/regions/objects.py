"""Tabulate the separate objects of a region, such as its tumour nests, with their size and composition."""

import numpy as np
import pandas as pd
import shapely

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes, compute_contingency_table
from nichelens.data.core.regions import Outlines
from nichelens.models.analysis.regions.distances import locate_cells
from nichelens.models.analysis.regions.tissue import Tissue

FRACTION_PREFIX = "fraction_"  # of the columns that hold an object's composition


def measure_objects(dataset: Dataset, outlines: Outlines, labels: Groups | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Measure each polygon of `outlines`.

    Returns
    -------
    table
        One row per polygon, in the order of `outlines`. `object` numbers them from 1 by decreasing area. The
        replicate and the condition are those of one of the object's cells.
    object_indices
        Each cell's row in the table, or -1.
    """
    polygons = np.concatenate([np.empty(0, object), *outlines.values()])
    object_indices, areas = locate_cells(Tissue.from_dataset(dataset), outlines), shapely.area(polygons)
    table = pd.DataFrame(
        {
            "object": np.argsort(np.argsort(-areas, kind="stable")) + 1,
            "section": pd.array([name for name, plane_polygons in outlines.items() for _ in plane_polygons], "str"),
        }
    )
    for role, groups in ("replicate", dataset.replicates), ("condition", dataset.conditions):
        if groups is not None:
            codes = np.full(len(polygons) + 1, -1)
            codes[object_indices] = groups.codes
            table[role] = pd.Categorical.from_codes(codes[:-1], list(groups.names))
    centres = shapely.get_coordinates(shapely.centroid(polygons))
    table = table.assign(x=centres[:, 0], y=centres[:, 1], area=areas, perimeter=shapely.length(polygons))
    table["n_cells"] = np.bincount(object_indices + 1, minlength=len(polygons) + 1)[1:]
    if labels and len(polygons):
        counts = compute_contingency_table(build_groups_from_codes(object_indices, len(polygons)), labels)
        totals = counts.sum(axis=1, keepdims=True)
        fractions = counts / np.where(totals > 0, totals, np.nan)
        table = table.join(pd.DataFrame(fractions, columns=list(labels.names)).add_prefix(FRACTION_PREFIX))
    return table, object_indices
