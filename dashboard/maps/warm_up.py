"""Draw small windows when the server starts, so that numba has compiled or loaded its kernels before a page does."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec, build_facet_grid
from nichelens.dashboard.maps.layers import CellLayer, RasterLayer
from nichelens.dashboard.maps.rasterization import find_cell_at, rasterize_layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import TissueStyle, apply_tissue_style, list_image_names, pool_channels
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.imaging.placement import list_attachments
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError

PROBABILITY_KIND = "denoised transcripts"  # their colours need further kernels
WINDOW_SIZE_PX = 8
WINDOW_SIDES_SPACINGS = 0.1, 32  # the first shows shapes and points, and the second dots and densities


def warm_up_rasterizer(library: Library) -> None:
    """Draw discs, and each kind of attachment from the smallest dataset that has it.

    A kernel is compiled for the types of its arguments, so the attachments are read from real stores.
    """
    positions = np.eye(2)
    grid = build_facet_grid(FacetSpec("warm-up", positions, Groups.from_single_group(len(positions))))
    window = RasterWindow(grid.viewport, WINDOW_SIZE_PX, WINDOW_SIZE_PX)
    rasterize_layer(grid, CellLayer(encode_values("", positions[0])), window)

    drawn_kinds = set[str]()
    for dataset in sorted(library.list_datasets(), key=lambda dataset: dataset.manifest.n_cells):
        kinds = set[str](attachment.kind for attachment in list_attachments(dataset))
        with suppress(NichelensError):  # the dataset's own pages report a damaged file
            if "transcripts" in kinds and dataset.get_layers_result():
                kinds.add(PROBABILITY_KIND)
            if not kinds <= drawn_kinds:
                _draw_attachments(dataset, shows_probability=PROBABILITY_KIND in kinds)
                drawn_kinds |= kinds


def _draw_attachments(dataset: Dataset, *, shows_probability: bool) -> None:
    style = TissueStyle(cell_style="outlined", shows_all_transcripts=True, shows_probability=shows_probability)
    if image_names := list_image_names(dataset):
        channels = [pooled.get_default_style(is_alone=True) for pooled in pool_channels(dataset, image_names[0])]
        style = replace(style, image_name=image_names[0], channels=tuple(channels[:1]))
    cell_layer = CellLayer(encode_values("", np.zeros(dataset.n_cells, np.float32)))
    spec = apply_tissue_style(MapSpec.from_layout("", dataset, [cell_layer], layout="measured"), style)
    grid = spec.grid
    x, y = float(grid.x[0]), float(grid.y[0])
    for radius in np.multiply(WINDOW_SIDES_SPACINGS, grid.cell_spacing / 2).tolist():
        window = RasterWindow((x - radius, x + radius, y - radius, y + radius), WINDOW_SIZE_PX, WINDOW_SIZE_PX)
        for layer in spec.layers:
            assert isinstance(layer, RasterLayer)
            rasterize_layer(grid, layer, window)
    find_cell_at(spec, x, y, grid.cell_spacing)
