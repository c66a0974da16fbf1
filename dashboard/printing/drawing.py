"""The display list from which every file is written. Lengths are in points, and y grows downwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.path import Path
from numpy.typing import ArrayLike
from PIL import Image

from nichelens.dashboard.printing.colours import Colour, parse_colour
from nichelens.dashboard.printing.fonts import Font
from nichelens.dashboard.style import BACKGROUND_COLOURS, MUTED_COLOUR, TEXT_COLOURS, Theme
from nichelens.data.figure_layouts import FONT_SIZE_RANGE_PT

POINTS_PER_INCH = 72
POINTS_PER_MM = POINTS_PER_INCH / 25.4
MIN_FONT_SIZE_PT = FONT_SIZE_RANGE_PT[0]
MIN_LINE_WIDTH_PT = 0.25  # thinner lines vanish in print
SCREEN_FONT_SIZE_PX = 12
PRINTED_GREY = "#5d6772"

type HorizontalAnchor = Literal["left", "center", "right"]
type VerticalAnchor = Literal["top", "middle", "bottom"]

ANCHOR_FRACTIONS = {"left": 0.0, "center": 0.5, "right": 1.0, "top": 0.0, "middle": 0.5, "bottom": 1.0}


@dataclass(frozen=True)
class PrintStyle:
    """The font size and theme of a drawing. Markers and lines keep the proportion to text that they have on screen."""

    font_size: float
    theme: Theme = "light"

    @property
    def points_per_px(self) -> float:
        return self.font_size / SCREEN_FONT_SIZE_PX

    @property
    def text_colour(self) -> Colour:
        return parse_colour(TEXT_COLOURS[self.theme])

    @property
    def background_colour(self) -> Colour:
        return parse_colour(BACKGROUND_COLOURS[self.theme])

    @property
    def axis_line_width(self) -> float:
        return self.font_size / 14

    def parse_text_colour(self, colour: str | None) -> Colour:
        """Return the colour of a text. The grey of secondary text is darkened, as it is too faint on paper."""
        if colour is None:
            return self.text_colour
        return parse_colour(PRINTED_GREY if colour == MUTED_COLOUR and self.theme == "light" else colour)

    def convert_line_width(self, width_px: float) -> float:
        return max(width_px * self.points_per_px, MIN_LINE_WIDTH_PT) if width_px else 0


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_points(cls, points: ArrayLike, padding: ArrayLike = 0) -> Box:
        """Return the bounds of n x 2 points, each grown by `padding`, which is a number or n x 1."""
        lower, upper = np.subtract(points, padding), np.add(points, padding)
        return cls(*np.nanmin(lower, axis=0).tolist(), *np.nanmax(upper, axis=0).tolist())

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def corners(self) -> list[tuple[float, float]]:
        return [(self.left, self.top), (self.right, self.top), (self.right, self.bottom), (self.left, self.bottom)]

    def translate(self, dx: float, dy: float) -> Box:
        return Box(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def pad(self, padding: float) -> Box:
        return Box(self.left - padding, self.top - padding, self.right + padding, self.bottom + padding)

    def unite(self, other: Box) -> Box:
        return Box(
            min(self.left, other.left),
            min(self.top, other.top),
            max(self.right, other.right),
            max(self.bottom, other.bottom),
        )

    def intersect(self, other: Box) -> Box | None:
        box = Box(
            max(self.left, other.left),
            max(self.top, other.top),
            min(self.right, other.right),
            min(self.bottom, other.bottom),
        )
        return box if box.width >= 0 and box.height >= 0 else None

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        return ((points >= self[:2]) & (points <= self[2:])).all(axis=1)


@dataclass(frozen=True, eq=False)
class Shape:
    """A filled or stroked path. `dashes` are lengths relative to the line width."""

    path: Path
    _: KW_ONLY
    fill: Colour | None = None
    stroke: Colour | None = None
    line_width: float = 0
    dashes: Sequence[float] | None = None


@dataclass(frozen=True, eq=False)
class Markers:
    """Symbols at n x 2 `points`. `paths` have a diameter of 1 and y upwards; there is one for all, or one for each."""

    points: np.ndarray
    paths: Sequence[Path]
    diameters: np.ndarray
    fills: np.ndarray
    strokes: np.ndarray
    line_widths: np.ndarray


@dataclass(frozen=True)
class TextRun:
    """Text in one font, whose baseline starts at `x`, `y`. `angle` is in degrees, anticlockwise."""

    text: str
    x: float
    y: float
    angle: float
    font: Font
    size: float
    colour: Colour


@dataclass(frozen=True, eq=False)
class Raster:
    """An RGBA image that fills `box`. `render` receives the minimum dpi, and is called only when a file is written."""

    box: Box
    render: Callable[[float], Image.Image]


type Item = Shape | Markers | TextRun | Raster


class PlacedItem(NamedTuple):
    item: Item
    dx: float
    dy: float
    clip: Box | None


@dataclass(eq=False)
class Drawing:
    """Items from bottom to top.

    Attributes
    ----------
    extent
        The bounds of the items, or None if there are none.
    notes
        What was shortened or omitted for lack of space.
    """

    items: list[PlacedItem] = field(default_factory=list)
    extent: Box | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def bounds(self) -> Box:
        return self.extent or Box(0, 0, 0, 0)

    def include_box(self, box: Box | None) -> None:
        if box:
            self.extent = self.extent.unite(box) if self.extent else box

    def add_item(self, item: Item, box: Box | None) -> None:
        self.items.append(PlacedItem(item, 0, 0, None))
        self.include_box(box)

    def add_drawing(self, other: Drawing, dx: float = 0, dy: float = 0, *, clip: Box | None = None) -> None:
        """Add the items and notes of `other`, translated. Items that have no clip box yet get `clip`."""
        self.items += [
            PlacedItem(item, item_dx + dx, item_dy + dy, item_clip.translate(dx, dy) if item_clip else clip)
            for item, item_dx, item_dy, item_clip in other.items
        ]
        self.notes += other.notes
        if other.extent:
            box = other.extent.translate(dx, dy)
            self.include_box(box.intersect(clip) if clip else box)

    def add_aligned(
        self,
        other: Drawing,
        x: float,
        y: float,
        horizontal: HorizontalAnchor = "left",
        vertical: VerticalAnchor = "top",
    ) -> Box:
        """Add `other` so that the given point of its bounds lies at `x`, `y`. Return its new bounds."""
        box = other.bounds
        dx = x - box.left - ANCHOR_FRACTIONS[horizontal] * box.width
        dy = y - box.top - ANCHOR_FRACTIONS[vertical] * box.height
        self.add_drawing(other, dx, dy)
        return box.translate(dx, dy)

    def add_line(self, points: ArrayLike, colour: Colour, width: float, dashes: Sequence[float] | None = None) -> None:
        """Add a polyline through n x 2 points. A point with NaN interrupts it."""
        if width and (parts := split_at_gaps(np.asarray(points, float))):
            path = Path.make_compound_path(*map(Path, parts))
            shape = Shape(path, stroke=colour, line_width=width, dashes=dashes)
            self.add_item(shape, Box.from_points(path.vertices, width / 2))

    def add_polygons(self, polygons: Sequence[ArrayLike] | np.ndarray, fill: Colour) -> None:
        """Add filled polygons of n x 2 points as one shape."""
        if len(polygons):
            path = Path.make_compound_path(*map(build_closed_path, polygons))
            self.add_item(Shape(path, fill=fill), Box.from_points(path.vertices))

    def iter_texts(self) -> Iterator[TextRun]:
        return (placed.item for placed in self.items if isinstance(placed.item, TextRun))


@dataclass(frozen=True)
class Page:
    """A drawing on a background whose top left corner is the origin."""

    drawing: Drawing
    width: float
    height: float
    background_colour: Colour


def build_closed_path(vertices: ArrayLike) -> Path:
    vertices = np.asarray(vertices, float)
    return Path(np.concatenate([vertices, vertices[:1]]), closed=True)


def split_at_gaps(points: np.ndarray) -> list[np.ndarray]:
    """Return the runs of at least two finite points."""
    parts = np.split(points, np.flatnonzero(~np.isfinite(points).all(axis=1)))
    return [part for part in (parts[0], *(part[1:] for part in parts[1:])) if len(part) > 1]
