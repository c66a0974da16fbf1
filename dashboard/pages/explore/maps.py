"""The maps that the Explore page can show: tissue, reference tissue, embeddings and a 3D view."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.region_controls import build_selected_layers
from nichelens.dashboard.figures.point_cloud import MAX_POINTS, plot_point_cloud
from nichelens.dashboard.framework.cards import DragMode, FigureCard, FigureSpec, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, EmptyState
from nichelens.dashboard.maps.layers import CellLayer, Layer, LineLayer
from nichelens.dashboard.maps.rarity import is_rare_mask
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.explore.colours import EncodedVariable
from nichelens.dashboard.pages.explore.inspected_cell import (
    CENTRE_PARAMETER,
    INSPECT_ACTION,
    InspectedCell,
    zoom_to_cell,
)
from nichelens.dashboard.pages.explore.sections import ESTIMATES_PARAMETER, fade_other_sections
from nichelens.dashboard.pages.explore.sources import create_focus_task, get_source_suffix
from nichelens.dashboard.pages.explore.tile_probabilities import PICK_CELL_ACTION, build_probability_layers
from nichelens.dashboard.style import MUTED_COLOUR
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.framework.task import Task
from nichelens.models.stats.sampling import subsample_indices
from nichelens.models.tasks.latent_niches import NicheEmbedding
from nichelens.models.tasks.umap import SelectionUmap, Umap, UmapOutput

FIRST_MAP_NAME = "tissue"
SECOND_MAP_NAME = "beside"
FRAME_MARGIN_FRACTION = 0.015
EMBEDDING_PREFIX = "embedding:"  # marks an imported embedding among the kinds of second map


def list_second_maps(context: RequestContext, layout_kind: LayoutKind | None) -> dict[str, str]:
    """Return the label of each kind of second map that the dataset supports."""
    dataset, choices = context.dataset, {"umap": "UMAP"} if context.dataset.has_expression else {"none": "Nothing"}
    if context.url_state.get_text("focus") and dataset.has_expression:
        choices["focus"] = "UMAP of the selection"
    if dataset.get_current_result("denoise"):
        if context.url_state.get_text("beside") == "resolvi":  # links may name the UMAP of the latent space this way
            choices["resolvi"] = "resolVI UMAP"
        is_raw = context.controls.values.get("layer") == "raw"
        choices |= {"niche": "Niche embedding", "raw": "Corrected expression" if is_raw else "Raw expression"}
    choices |= {EMBEDDING_PREFIX + name: name for name in dataset.manifest.embedding_names}
    if dataset.layout_kinds:
        layout = dataset.layout(layout_kind)
        choices["tissue"] = "The tissue again"
        if len(dataset.layout_kinds) > 1:
            choices["other"] = "Measured positions" if layout_kind else "Predicted positions"
        if layout.kind == "predicted" and find_reference(dataset):
            choices["reference"] = "The reference tissue"
        if layout.point_estimates is not None:
            choices["estimates"] = "Point estimates"
        if layout.positions.shape[1] == 3:
            choices["3d"] = "3D view"
    return choices | {"none": "Nothing"}


def find_reference(dataset: Dataset) -> Dataset | None:
    """Return the spatial dataset onto which `dataset` was mapped, if the library holds exactly one such dataset."""
    if (fit := dataset.get_layout_result()) is None:
        return None
    # A pin may show a fit that is older than the reference's cell filter.
    candidates = (other.with_filter_of(fit) for other in dataset.library.list_datasets() if other.is_spatial)
    references = [
        candidate
        for candidate in candidates
        if candidate.layout("measured").fingerprint in fit.metadata.input_fingerprints
    ]
    return references[0] if len(references) == 1 else None


def _describe_positions(layout: Layout, section: str | None, use_point_estimates: bool) -> str:
    """Return the subject of a map's title."""
    if layout.has_sections_side_by_side and use_point_estimates:
        return "Distance embedding"
    if layout.neighbour_table is None or layout.has_sections_side_by_side:
        return f"{section or 'Tissue'}{', point estimates' if use_point_estimates else ''}"
    return section or "Embedding of predicted distances"


def _build_facet_frames(positions: np.ndarray) -> list[LineLayer]:
    """Return a frame for each facet of an embedding, whose islands can be further apart than its facets are."""
    if not len(positions := positions[np.isfinite(positions).all(axis=1)]):
        return []
    lower, upper = (np.array([reduce(axis) for axis in positions.T]) for reduce in (np.min, np.max))
    margin = FRAME_MARGIN_FRACTION * (upper - lower)
    corners = np.where([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]], upper + margin, lower - margin)
    return [LineLayer(corners, 0, colour=MUTED_COLOUR, width_px=0.75)]


@dataclass(frozen=True, eq=False, kw_only=True)
class MapPair:
    """The settings that the two maps share. `second_kind` is a key of `list_second_maps`."""

    context: RequestContext
    second_kind: str
    umap_task: Umap
    layout_kind: LayoutKind | None
    section: str | None
    split: Groups | None
    highlight: np.ndarray | None
    point_size: float
    drag_mode: DragMode
    cell: InspectedCell | None
    height: int

    @property
    def shows_point_estimates(self) -> bool:
        return bool(self.context.controls.values.get(ESTIMATES_PARAMETER))

    def render_first_map(self, encoded: EncodedVariable) -> MapCard | EmptyState:
        if not self.context.dataset.layout_kinds:
            button = Button("Map them with REMAP", variant="primary", page="train", changes={"tab": "locate"})
            return EmptyState("No positions yet", "These cells are dissociated.", button, icon="geo-alt")
        return self._render_tissue(FIRST_MAP_NAME, encoded, self.layout_kind)

    def render_second_map(self, label: str, encoded: EncodedVariable) -> FigureCard:
        match self.second_kind:
            case "raw" | "tissue":
                return self._render_tissue(SECOND_MAP_NAME, encoded, self.layout_kind)
            case "estimates":
                return self._render_tissue(SECOND_MAP_NAME, encoded, self.layout_kind, use_point_estimates=True)
            case "other":
                return self._render_tissue(SECOND_MAP_NAME, encoded, None if self.layout_kind else "predicted")
            case "reference":
                return self._render_reference(encoded)
            case "3d":
                return self._render_point_cloud(encoded)
            case _:
                return self._render_embedding(label, encoded)

    def _build_cell_layer(self, encoded: EncodedVariable) -> CellLayer:
        return CellLayer(encoded.encoding, self.highlight, self.point_size)

    def _render_card(
        self,
        name: str,
        spec: MapSpec,
        encoded: EncodedVariable,
        *,
        zoom_group: str | None = None,
        click_action: str | None = None,
    ) -> MapCard:
        is_selectable = encoded.dataset.id == self.context.dataset.id
        if click_action is None and spec.dataset and spec.dataset.id == self.context.dataset.id:
            click_action, spec = INSPECT_ACTION, self.cell.mark_on_map(spec) if self.cell else spec
        card = render_map(
            self.context,
            name,
            spec,
            width_fraction=1 if self.second_kind == "none" else 0.5,
            height=self.height,
            zoom_group=zoom_group,
            drag_mode=self.drag_mode if is_selectable else "pan",
            click_action=click_action,
            show_legend=False,
            tools=[] if encoded.variable.layer == "raw" else [Badge("Denoised", "model")],
        )
        is_centred = name == FIRST_MAP_NAME and self.context.url_state.get_flag(CENTRE_PARAMETER)
        return zoom_to_cell(card, self.cell) if is_centred else card

    def _get_shared_plane(self) -> MapSpec | None:
        """Return the map on whose plane both maps are drawn, if they show different positions in one tissue."""
        dataset = self.context.dataset
        if "predicted" in dataset.layout_kinds and dataset.layout("predicted").has_sections_side_by_side:
            return None  # its sections have the reference's names, but other origins
        if self.second_kind == "other":
            return MapSpec.from_layout("", dataset, [], layout="measured", section=self.section, split=self.split)
        if self.second_kind == "reference" and (reference := find_reference(dataset)):
            return MapSpec.from_layout("", reference, [], layout="measured", section=self.section)
        if self.second_kind == "estimates":
            return MapSpec.from_layout("", dataset, [], layout=self.layout_kind, section=self.section, split=self.split)
        return None

    def _render_tissue(
        self, name: str, encoded: EncodedVariable, layout_kind: LayoutKind | None, *, use_point_estimates: bool = False
    ) -> MapCard:
        layout = self.context.dataset.layout(layout_kind)
        is_predicted = layout.kind == "predicted"
        use_point_estimates = layout.point_estimates is not None and (use_point_estimates or self.shows_point_estimates)
        subject = _describe_positions(layout, self.section, use_point_estimates)
        spec = MapSpec.from_layout(
            f"{subject}: {encoded.variable.map_title}",
            self.context.dataset,
            [
                self._build_cell_layer(encoded),
                *([] if is_predicted else build_selected_layers(self.context, self.section)),
            ],
            layout=layout_kind,
            section=self.section,
            split=self.split,
            align_to=self._get_shared_plane(),
            use_point_estimates=use_point_estimates,
        )
        if is_predicted:
            spec = replace(spec, layers=[*spec.layers, *build_probability_layers(self.context, spec.facets.positions)])
        click_action = PICK_CELL_ACTION if is_predicted else None
        zoom_group = name if use_point_estimates and layout.has_sections_side_by_side else FIRST_MAP_NAME
        return self._render_card(name, spec, encoded, zoom_group=zoom_group, click_action=click_action)

    def _render_reference(self, encoded: EncodedVariable) -> MapCard:
        title, layer = f"Reference: {encoded.variable.map_title}", CellLayer(encoded.encoding, None, self.point_size)
        spec = MapSpec.from_layout(title, encoded.dataset, [layer], section=self.section)
        return self._render_card(SECOND_MAP_NAME, spec, encoded, zoom_group=FIRST_MAP_NAME)

    def _render_embedding(self, label: str, encoded: EncodedVariable) -> MapCard:
        dataset, kind = self.context.dataset, self.second_kind
        if kind.startswith(EMBEDDING_PREFIX):
            key = f"{dataset.id}-{dataset.filter_fingerprint}-{kind}"
            positions = dataset.get_embedding(kind.removeprefix(EMBEDDING_PREFIX))
        else:
            result = self.context.results.get_or_compute(self._create_embedding_task())
            key, positions = result.key, UmapOutput.from_result(result).coordinates
            label += get_source_suffix(result, dataset) if kind in ("umap", "focus") else ""
        name = kind.removeprefix(EMBEDDING_PREFIX) if kind.startswith(EMBEDDING_PREFIX) else "UMAP"
        highlight, section_suffix = fade_other_sections(dataset, self.layout_kind, self.section, self.highlight)
        title = f"{label}{section_suffix}: {encoded.variable.map_title}"
        layers: list[Layer] = [CellLayer(encoded.encoding, highlight, self.point_size)]
        if self.split:
            layers += _build_facet_frames(positions[self.split.codes >= 0, :2])
        spec = MapSpec.from_embedding(
            title, self.context.dataset, layers, key=key, positions=positions, split=self.split, name=name
        )
        return self._render_card(SECOND_MAP_NAME, spec, encoded)

    def _create_embedding_task(self) -> Task:
        match self.second_kind:
            case "focus":
                return create_focus_task(self.context, SelectionUmap)
            case "niche":
                return NicheEmbedding()
            case _:
                return self.umap_task

    def _render_point_cloud(self, encoded: EncodedVariable) -> FigureSpec:
        layout, section = self.context.dataset.layout(self.layout_kind), self.section
        is_visible = np.isfinite(layout.positions).all(axis=1)
        # Sections with separate coordinate systems cannot be shown in one space.
        if section or layout.kind == "predicted" or len(layout.coordinate_systems) > 1:
            section = section or layout.facets.names[0]
            is_visible &= layout.facets.codes == layout.facets.names.index(section)
        if not is_visible.any():
            raise NichelensError("None of these cells has a position in three dimensions.")
        cell_indices = subsample_indices(np.flatnonzero(is_visible), MAX_POINTS, seed=0)
        small_highlight = self.highlight if self.highlight is not None and is_rare_mask(self.highlight) else None
        for mask in encoded.encoding.rare_mask, small_highlight:  # a sample would lose these cells
            if mask is not None:
                cell_indices = np.union1d(cell_indices, np.flatnonzero(mask & is_visible))
        scope = f" of {section}" if section and len(layout.facets) > 1 else ""
        title = (
            f"3D, {format_count(len(cell_indices), 'cell')}{scope} at {layout.kind} positions: "
            f"{encoded.variable.map_title}"
        )
        positions = layout.point_estimates if self.shows_point_estimates else None
        positions = layout.positions if positions is None else positions
        plot = partial(plot_point_cloud, positions, self._build_cell_layer(encoded), cell_indices, layout.unit)
        return FigureSpec("depth", title, plot, height=self.height, plotly_config={"scrollZoom": True})
