"""The map from which the gallery and the cell inspector cut their crops."""

import numpy as np

from nichelens.dashboard.components.maps import FULL_WIDTH_ASPECT
from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import PlacementReader, TissueStyle, apply_tissue_style
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.placement import Placement

DEFAULT_CROP_SPACINGS = 3.5  # the side of a crop, in distances between neighbouring cells
DOT_SIZE = 2.0  # dots have a maximum radius that suits a whole map


def build_crop_map(
    dataset: Dataset, encoding: ColourEncoding, style: TissueStyle
) -> tuple[MapSpec, tuple[Placement, ...]]:
    """Return a map of all sections with the layers of `style`, and the placements of the cell outlines.

    Its aspect is that of the default tissue map, so the two share one cached grid.
    """
    spec = MapSpec.from_layout("", dataset, [CellLayer(encoding, point_size=DOT_SIZE)], layout="measured")
    spec = apply_tissue_style(spec.with_aspect(round(FULL_WIDTH_ASPECT / 2, 2)), style)
    return spec, PlacementReader(dataset).list_placements("cell outlines")


def format_type_name(dataset: Dataset, name: str) -> str:
    """Return the name of a cell type. A mere number gets the name of its column, as in "cluster 3"."""
    return f"{dataset.label_column} {name}" if name.isdecimal() else name


def compute_default_crop_size(spec: MapSpec) -> float:
    """Return the side of a crop that shows a cell with its direct neighbours, to two significant digits."""
    return float(np.format_float_positional(DEFAULT_CROP_SPACINGS * spec.grid.cell_spacing, 2, fractional=False))
