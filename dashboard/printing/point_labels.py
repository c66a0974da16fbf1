"""Place the labels of points so that they overlap neither each other nor, where possible, any marker."""

from dataclasses import dataclass

import numpy as np

from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import MIN_LINE_WIDTH_PT, Box, Drawing
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.style import MUTED_COLOUR

DIRECTIONS = (1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, -1), (1, 1), (-1, 1)
DISTANCES_EM = 0.15, 0.9, 1.8, 3, 4.5  # from the marker; all but the first get a leader line
MAX_PLACED_LABELS = 200


@dataclass(frozen=True, eq=False)
class PointLabel:
    """The text of a marker of `radius` at `point`. `direction` is its preferred side; (0, 0) is on the marker."""

    text: Text
    point: np.ndarray
    radius: float
    direction: tuple[int, int]


def draw_point_labels(labels: list[PointLabel], box: Box, points: np.ndarray, radii: np.ndarray) -> Drawing:
    """Draw labels in order of priority within `box`, around the markers at n x 2 `points`."""
    drawing, occupied_boxes, omitted_count = Drawing(), list[Box](), 0
    for label in labels:
        if label.direction == (0, 0):
            text = label.text.shrink(2 * label.radius) if label.radius else label.text
            drawing.add_drawing(text.draw(label.point[0], label.point[1], "center", "middle"))
        elif len(occupied_boxes) < MAX_PLACED_LABELS and (
            position := _find_position(label, box, points, radii, occupied_boxes)
        ):
            label_box, has_leader = position
            occupied_boxes.append(label_box)
            drawing.add_drawing(label.text.draw(label_box.left, label_box.top))
            if has_leader:
                end = np.clip(label.point, label_box[:2], label_box[2:])
                start = label.point + (end - label.point) * label.radius / np.hypot(*(end - label.point))
                drawing.add_line([start, end], parse_colour(MUTED_COLOUR), MIN_LINE_WIDTH_PT)
        else:
            omitted_count += 1
    if omitted_count:
        drawing.notes.append("Some labels of points were omitted.")
    return drawing


def _find_position(
    label: PointLabel, box: Box, points: np.ndarray, radii: np.ndarray, occupied_boxes: list[Box]
) -> tuple[Box, bool] | None:
    """Return the nearest free box that covers the fewest markers, and whether it needs a leader line."""
    half_size = np.array([label.text.width, label.text.height]) / 2
    best, min_covered_count = None, np.inf
    for distance_em in DISTANCES_EM:
        for direction in dict.fromkeys([label.direction, *DIRECTIONS]):
            distance = (label.radius + distance_em * label.text.size) / np.hypot(*direction)
            centre = label.point + np.multiply(direction, half_size + distance)
            candidate = Box(*(centre - half_size), *(centre + half_size))
            if box.unite(candidate) != box or any(candidate.intersect(other) for other in occupied_boxes):
                continue
            ink_size = half_size - [0, 0.15 * label.text.size]
            covered_count = (np.abs(points - centre) < ink_size + radii[:, None]).all(axis=1).sum()
            if distance_em == DISTANCES_EM[0]:  # without a leader line, a label beside another marker is ambiguous
                gaps = np.hypot(*np.maximum(np.abs(points - centre) - half_size, 0).T) - radii
                covered_count += 0.5 * ((gaps < 0.3 * label.text.size).sum() > 1)
            if covered_count < min_covered_count:
                best, min_covered_count = (candidate, distance_em > DISTANCES_EM[0]), covered_count
            if not covered_count:
                return best
    return best
