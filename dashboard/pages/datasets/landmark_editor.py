"""The view of the Images tab that aligns an image by clicked landmarks. The points are stored in the URL."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from dash import html

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, Container, EmptyState, Inline, Node, Notice, Row
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import QueryValue, UrlState
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.layers import CellLayer, ChannelStyle, ImageLayer, Layer, MarkerLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.datasets.file_picker import render_selected_file
from nichelens.dashboard.shell.actions import PointerPosition, get_map_spec, require_same_plane
from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.manifest import SectionOrientation
from nichelens.data.editing.attachment_edits import propose_aligning_image
from nichelens.data.editing.transactions import ReviewCallback, commit_edit
from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.images.store import open_image
from nichelens.data.imaging.landmarks import MAX_LANDMARKS, MIN_LANDMARKS, LandmarkFit, fit_landmarks
from nichelens.data.imaging.placement import Placement, list_placements, place_attachment
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_number

ALIGN_PARAMETER, CLICK_ACTION = "align", "add-landmark"
IMAGE_MAP, TISSUE_MAP = "landmarks-image", "landmarks-tissue"
POINT_PARAMETERS = {IMAGE_MAP: "image-points", TISSUE_MAP: "tissue-points"}
MIRROR_PARAMETER, ROTATION_PARAMETER = "image-mirror", "image-rotation"
RESET_LANDMARKS: dict[str, QueryValue] = dict.fromkeys(
    (ALIGN_PARAMETER, MIRROR_PARAMETER, ROTATION_PARAMETER, *POINT_PARAMETERS.values())
)
LANDMARK_COLOUR, PREDICTION_COLOUR = "#ffd400", "#00e5ff"
TOOLBAR_HEIGHT_PX = 56
ROTATIONS = {str(degrees): f"{degrees}°" for degrees in (0, 90, 180, 270)}
OVERLAY_OPACITIES = {"0": "Off", "0.5": "Half", "1": "Full"}


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The n x 2 points on both sides, in pixels and in the measured layout. One side may have one more point."""

    image_points: np.ndarray
    tissue_points: np.ndarray

    @classmethod
    def from_url(cls, url_state: UrlState) -> Landmarks:
        lists = [url_state.get_numbers(name)[: 2 * MAX_LANDMARKS] for name in POINT_PARAMETERS.values()]
        count = min(len(numbers) // 2 for numbers in lists) + 1
        return cls(*(np.reshape(numbers[: len(numbers) // 2 * 2], (-1, 2))[:count] for numbers in lists))

    @property
    def pair_count(self) -> int:
        return min(len(self.image_points), len(self.tissue_points))

    @property
    def url_changes(self) -> dict[str, QueryValue]:
        texts = (
            ",".join(f"{value:.8g}" for value in points.flat) for points in (self.image_points, self.tissue_points)
        )
        return {name: text or None for name, text in zip(POINT_PARAMETERS.values(), texts, strict=True)}

    def with_point(self, map_name: str, point: np.ndarray) -> Landmarks:
        """Add a point on one side. It replaces a point of that side that has no partner yet."""
        if map_name == IMAGE_MAP:
            return replace(self, image_points=np.vstack([self.image_points[: self.pair_count], point]))
        return replace(self, tissue_points=np.vstack([self.tissue_points[: self.pair_count], point]))

    def without_landmark(self, index: int) -> Landmarks:
        sides = self.image_points, self.tissue_points
        return Landmarks(*(points[np.arange(len(points)) != index] for points in sides))

    def fit_transform(self) -> LandmarkFit:
        return fit_landmarks(self.image_points[: self.pair_count], self.tissue_points[: self.pair_count])


def render_landmark_editor(context: RequestContext, dataset: Dataset, attachment: Attachment) -> Node:
    placement, landmarks = place_attachment(dataset, attachment), Landmarks.from_url(context.url_state)
    if not placement.section_indices:
        back_button = Button("Back", changes=RESET_LANDMARKS)
        return EmptyState(
            "No cells to align to", "The filter excludes every cell of this image's section.", back_button
        )
    fit, status = _fit_and_describe(landmarks, dataset.manifest.unit)
    image_spec = _build_image_spec(context, placement, landmarks)
    tissue_spec = _build_tissue_spec(context, dataset, placement, landmarks, fit)
    _add_landmark_list(context, landmarks, fit, dataset.manifest.unit)
    render_side = partial(
        render_map,
        context,
        height=context.screen.get_body_height() - TOOLBAR_HEIGHT_PX,
        click_action=CLICK_ACTION,
        show_legend=False,
    )
    maps = [render_side(IMAGE_MAP, image_spec), render_side(TISSUE_MAP, tissue_spec)]
    return [_render_toolbar(landmarks, fit, status), Row(maps)]


@register_action(CLICK_ACTION, changes_library=False)
def add_landmark(context: RequestContext, pointer: PointerPosition) -> ActionResponse:
    spec = get_map_spec(context, pointer["name"])
    require_same_plane(spec, pointer.get("plane"))
    [facet] = spec.grid.facets
    point = facet.to_section(np.array([[pointer["x"], pointer["y"]]], float))
    changes = Landmarks.from_url(context.url_state).with_point(pointer["name"], point).url_changes
    parameter = POINT_PARAMETERS[pointer["name"]]  # only this side, because a click on the other may be under way
    return ActionResponse(changes={parameter: changes[parameter]})


@edit_action("save-alignment")
def save_alignment(context: RequestContext, argument: None, review: ReviewCallback) -> ActionResponse:
    transform = Landmarks.from_url(context.url_state).fit_transform().transform
    attachment_id = context.url_state.get_text(ALIGN_PARAMETER) or ""
    propose = partial(propose_aligning_image, attachment_id=attachment_id, transform=transform)
    commit_edit(context.library.dataset(context.dataset.id), propose, review)
    return ActionResponse(changes=RESET_LANDMARKS)


def _fit_and_describe(landmarks: Landmarks, unit: str | None) -> tuple[LandmarkFit | None, Node]:
    """Return the fit if there is one, and a line that says what to do next or how good the fit is."""
    fit, number = None, landmarks.pair_count + 1
    if number > MIN_LANDMARKS:
        try:
            fit = landmarks.fit_transform()
        except NichelensError as error:
            return None, Notice(str(error), variant="warning")
    if len(landmarks.image_points) != len(landmarks.tissue_points):
        side = "tissue" if len(landmarks.image_points) == number else "image"
        return fit, html.Span(f"Now click landmark {number} on the {side}.")
    if fit:
        return fit, html.Span(fit.describe(unit))
    return None, html.Span(
        f"Click a landmark on the image, then the same spot on the tissue. Choose at least {MIN_LANDMARKS} that lie "
        "far apart. Scroll to zoom."
    )


def _render_toolbar(landmarks: Landmarks, fit: LandmarkFit | None, status: Node) -> Node:
    point_count = max(len(landmarks.image_points), len(landmarks.tissue_points))
    buttons = [
        Button(
            "Undo a point",
            icon="arrow-counterclockwise",
            disabled=not point_count,
            disabled_reason="There is no landmark yet.",
            changes=landmarks.without_landmark(point_count - 1).url_changes,
        ),
        Button("Cancel", changes=RESET_LANDMARKS),
        Button(
            "Save the alignment",
            variant="primary",
            disabled=fit is None,
            disabled_reason=f"An alignment needs {format_count(MIN_LANDMARKS, 'landmark')} that are not on one line.",
            action="save-alignment",
        ),
    ]
    status_line = Container(status, id="landmark-status", attributes={"role": "status"})
    return Container([status_line, Inline(buttons)], css_class="landmark-toolbar", id="landmark-toolbar")


def _add_landmark_list(
    context: RequestContext, landmarks: Landmarks, fit: LandmarkFit | None, unit: str | None
) -> None:
    if landmarks.pair_count:
        context.controls.add_heading("Landmarks")
    for index in range(landmarks.pair_count):
        label = f"Landmark {index + 1}"
        if fit and landmarks.pair_count > MIN_LANDMARKS:
            label += f": {format_number(round(fit.residuals[index], 6), 2)} {unit or 'units'} off"
        changes = landmarks.without_landmark(index).url_changes
        context.controls.add_element(render_selected_file(label, f"Remove landmark {index + 1}", changes))


def _build_image_spec(context: RequestContext, placement: Placement, landmarks: Landmarks) -> MapSpec:
    """Add the controls of the image side, and describe it in its own pixels, as a map whose points are its corners."""
    controls, help_text = context.controls, "Only changes how the image is displayed, to make it look like the tissue."
    controls.add_heading("Image")
    orientation = SectionOrientation(
        is_flipped=controls.add_switch(MIRROR_PARAMETER, "Mirror", help=help_text),
        rotation_degrees=int(controls.add_select(ROTATION_PARAMETER, "Rotation", ROTATIONS, help=help_text)),
    )
    image = open_image(placement.directory)
    corners = np.array([[0, 0], [image.width, 0], [0, image.height], [image.width, image.height]], float)
    sections = Groups.from_single_group(len(corners))
    facets = FacetSpec(
        placement.attachment.id, corners, sections, y_down=True, orientation={sections.names[0]: orientation}
    )
    image_layer = _build_image_layer(replace(placement, transform=np.eye(3), section_indices=frozenset([0])))
    return MapSpec(
        placement.attachment.name, facets, [image_layer, _build_markers(landmarks.image_points, 0)], unit="px"
    )


def _build_tissue_spec(
    context: RequestContext, dataset: Dataset, placement: Placement, landmarks: Landmarks, fit: LandmarkFit | None
) -> MapSpec:
    """Add the controls of the tissue side, and describe it: a reference image, the overlay, cells and landmarks."""
    controls, section_names = (
        context.controls,
        [dataset.sections.names[index] for index in sorted(placement.section_indices)],
    )
    controls.add_heading("Tissue")
    section = controls.add_select("section", "Section", section_names) if section_names[1:] else section_names[0]
    section_index = dataset.sections.names.index(section)
    references = {
        other.attachment.id: other
        for other in list_placements(dataset, "image")
        if section_index in other.section_indices and other.attachment.id != placement.attachment.id
    }
    choices = {"cells": "Cells"} | {key: other.attachment.name for key, other in references.items()}
    reference = references.get(controls.add_select("align-to", "Shows", choices)) if references else None
    help_text = "The image on top of the tissue, with the alignment of the landmarks, or else with its saved one."
    opacity = float(
        controls.add_select("overlay", "Overlay", OVERLAY_OPACITIES, "0.5" if reference else "1", help=help_text)
    )
    has_overlay = opacity > 0 and (fit is not None or placement.attachment.is_aligned)
    overlay = _build_image_layer(replace(placement, transform=fit.transform) if fit else placement)
    layers: list[Layer] = [_build_image_layer(reference)] if reference else []
    layers.append(replace(overlay, opacity=opacity * has_overlay))
    if reference is None:
        column = dataset.label_column
        groups = dataset.get_labels() if column else Groups.from_single_group(dataset.n_cells, "Cells")
        encoding = encode_groups(column or "Cells", groups, get_column_colours(dataset) if column else None)
        layers.append(CellLayer(encoding, is_over_image=has_overlay))
    if fit:  # where the fit puts each point of the image
        predicted_points = transform_points(fit.transform, landmarks.image_points)
        layers.append(MarkerLayer(predicted_points, section_index, colour=PREDICTION_COLOUR, size_px=9, symbol="x"))
    layers.append(_build_markers(landmarks.tissue_points, section_index))
    title = f"Tissue of {section}" if len(dataset.sections) > 1 else "Tissue"
    return MapSpec.from_layout(title, dataset, layers, layout="measured", section=section)


def _build_image_layer(placement: Placement) -> ImageLayer:
    channels = open_image(placement.directory).channels
    return ImageLayer(
        (placement,), tuple(ChannelStyle(entry.name, entry.colour) for entry in channels if entry.is_default)
    )


def _build_markers(points: np.ndarray, section_index: int) -> MarkerLayer:
    labels = tuple(str(number) for number in range(1, len(points) + 1))
    return MarkerLayer(
        points, section_index, colour=LANDMARK_COLOUR, size_px=8, outline_colour="#000000", labels=labels
    )
