"""The record that describes a map. Pages, hover, lasso, exports and `nichelens render` all read it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

import numpy as np

from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.maps.facet_arrangement import FacetSpec, align_facet_grid, build_facet_grid
from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.dashboard.maps.layers import CellLayer, Layer, RareCellLayer
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups

MIN_DENSE_CELLS = 10_000  # with fewer on a map, each cell has a visible disc


@dataclass(frozen=True, eq=False)
class MapSpec:
    """What a map shows, independent of its size and of the output format.

    Attributes
    ----------
    title
        Title of the map.
    facets
        The cell positions, and how their sections are arranged.
    layers
        What is drawn, from bottom to top.
    dataset
        The dataset whose cells the positions belong to. None for other points, which have no labels to show on hover
        and cannot be selected.
    unit
        Unit of the positions. None omits the scale bar.
    embedding_name
        The name of the embedding that the positions are in, such as "UMAP". It labels the axes of an exported map.
    is_predicted
        Whether a model predicted the positions.
    align_to
        A map whose plane this one uses if their facets correspond, so that both can be zoomed together.
    viewport
        The visible part of the plane. None shows all facets.
    is_measured
        Whether the positions are the measured layout of `dataset`, to which its attachments are registered.
    background_colour
        The hex colour behind all layers. None is that of the page or the paper.
    notes
        Sentences about layers that were requested but cannot be drawn.
    """

    title: str
    facets: FacetSpec
    layers: Sequence[Layer]
    _: KW_ONLY
    dataset: Dataset | None = None
    unit: str | None = None
    embedding_name: str | None = None
    is_predicted: bool = False
    align_to: MapSpec | None = None
    viewport: Viewport | None = None
    is_measured: bool = False
    background_colour: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def from_layout(
        cls,
        title: str,
        dataset: Dataset,
        layers: Sequence[Layer],
        *,
        layout: LayoutKind | None = None,
        section: str | None = None,
        split: Groups | None = None,
        align_to: MapSpec | None = None,
        use_point_estimates: bool = False,
    ) -> MapSpec:
        """Describe a map of the cells in tissue, with the saved orientation of each section.

        `layout` defaults to the measured positions, else the predicted ones. A `section` that is None or unknown
        gives all sections. `split` divides them into rows of facets. `use_point_estimates` has an effect only on a
        layout that is a posterior sample.
        """
        cell_layout = dataset.layout(layout)
        sections = cell_layout.facets
        key, positions = cell_layout.fingerprint, cell_layout.positions
        if use_point_estimates and cell_layout.point_estimates is not None:
            key, positions = f"{key}-estimates", cell_layout.point_estimates
            sections = cell_layout.point_estimate_facets or sections
        facets = FacetSpec(
            key,
            positions,
            sections,
            section_index=sections.names.index(section) if section in sections.names else None,
            split=split,
            y_down=cell_layout.y_down,
            orientation=dataset.manifest.orientations.get(cell_layout.kind, {}),
        )
        return cls(
            title,
            facets,
            layers,
            dataset=dataset,
            unit=cell_layout.unit,
            is_predicted=cell_layout.kind == "predicted",
            align_to=align_to,
            is_measured=cell_layout.kind == "measured",
        )

    @classmethod
    def from_embedding(
        cls,
        title: str,
        dataset: Dataset,
        layers: Sequence[Layer],
        *,
        key: str,
        positions: np.ndarray,
        split: Groups | None = None,
        name: str = "UMAP",
    ) -> MapSpec:
        """Describe a map of the cells at `positions` in an embedding such as a UMAP. `key` is their fingerprint."""
        facets = FacetSpec(key, positions, Groups.from_single_group(dataset.n_cells), split=split)
        return cls(title, facets, layers, dataset=dataset, embedding_name=name)

    @cached_property
    def grid(self) -> FacetGrid:
        grid = build_facet_grid(self.facets)
        return align_facet_grid(grid, self.align_to.grid) if self.align_to else grid

    @property
    def visible_viewport(self) -> Viewport:
        return self.viewport or self.grid.viewport

    @property
    def encoding(self) -> ColourEncoding | None:
        """The encoding of the first cell layer, which the legend and the hover tooltip describe."""
        return next((layer.encoding for layer in self.layers if isinstance(layer, CellLayer)), None)

    def enlarge_rare_cells(self) -> MapSpec | None:
        """Return a copy with markers on a small highlight, else on the rare cells of the encoding.

        None means that there are no such cells, or that the map is sparse enough to show them at their true size.
        """
        cell_layer = next((layer for layer in self.layers if isinstance(layer, CellLayer)), None)
        if cell_layer is None or len(self.grid.x) < MIN_DENSE_CELLS:
            return None
        highlight, rare_mask = cell_layer.highlight, cell_layer.encoding.rare_mask
        if highlight is not None and rare_mask is not None:
            rare_mask = rare_mask & highlight
        for mask in highlight, rare_mask:
            if mask is not None and len((layer := RareCellLayer(cell_layer.encoding, mask)).find_cells(self.grid)):
                return replace(self, layers=[*self.layers, layer])
        return None

    def with_aspect(self, aspect: float) -> MapSpec:
        """Return a copy whose facets are arranged to fill an area with this ratio of width to height."""
        align_to = self.align_to and self.align_to.with_aspect(aspect)
        return replace(self, facets=replace(self.facets, aspect=aspect), align_to=align_to)
