"""Encode groups and values of cells as indices into a small colour palette."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from plotly.colors import sample_colorscale, unlabel_rgb

from nichelens.dashboard.maps.rarity import find_enlarged_groups, is_rare_mask, rank_groups
from nichelens.dashboard.style import DIVERGING_COLORMAP, SEQUENTIAL_COLORMAP
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.core.palette import MAX_COLOURS, MISSING_COLOUR, assign_colours, convert_to_oklab, parse_hex_colour
from nichelens.data.runtime.formatting import format_number
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory_cache import MemoryCache

MISSING_INDEX = MAX_COLOURS + 1  # palette index of cells that are unlabelled or not measured
MAX_LEGEND_ENTRIES = 120  # in a file
N_BLEND_LEVELS = 11  # for each of two values; 11 x 11 colours fit below MISSING_INDEX
BLEND_CORNER_COLOURS = "#59616b", "#f2419a", "#1fc767", "#f5e04a"  # neither, first, second, both
MAX_QUANTILE_SAMPLE_SIZE, MIN_NONZERO_SAMPLE_SIZE = 200_000, 1000
MAX_CACHED_CELLS, MAX_CACHED_ENCODINGS = 40_000_000, 16  # an encoding retains 6 bytes for each cell


@dataclass(frozen=True)
class LegendEntry:
    name: str
    colour: str
    n_cells: int | None = None
    is_rare: bool = False


@dataclass(frozen=True, eq=False)
class ColourEncoding:
    """The colour of each cell, and the legend or colour bar that explains it.

    Attributes
    ----------
    title
        Name of the encoded variable.
    palette_indices
        One uint8 index into `palette` per cell, or `MISSING_INDEX`.
    palette
        Hex colours.
    format_value
        Returns the value of the cell with a given index, as text for the hover tooltip.
    tabulate_values
        Returns the values of the cells with given indices, by column name, for the source data of a figure.
    legend_entries
        The categories. Empty for a continuous variable.
    limits
        The values at the two ends of a continuous palette. None for categories.
    rare_mask
        The cells of rare groups, or those in the upper half of a continuous palette if they are rare. None if there
        are none.
    """

    title: str
    palette_indices: np.ndarray
    palette: tuple[str, ...]
    format_value: Callable[[int], str]
    tabulate_values: Callable[[np.ndarray], dict[str, np.ndarray]]
    legend_entries: tuple[LegendEntry, ...] = ()
    limits: tuple[float, float] | None = None
    rare_mask: np.ndarray | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the colour of each cell."""
        return compute_digest(self.palette_indices, self.palette)

    @property
    def legend_key(self) -> tuple[tuple[str, str], ...]:
        """The names and colours in the legend. Maps with equal keys can share one legend."""
        return tuple((entry.name, entry.colour) for entry in self.legend_entries)

    def select_legend_entries(self, max_count: int) -> list[LegendEntry]:
        """Return up to `max_count` entries in their order: those of the largest groups and of rare ones."""
        sizes = np.array([entry.n_cells or 0 for entry in self.legend_entries], int)
        return [self.legend_entries[index] for index in np.sort(rank_groups(sizes, max_count)[:max_count])]

    def restrict_to_cells(self, mask: np.ndarray) -> ColourEncoding:
        """Return a copy in which the cells outside `mask` have `MISSING_COLOUR`."""
        return replace(self, palette_indices=np.where(mask, self.palette_indices, np.uint8(MISSING_INDEX)))


_ENCODINGS = MemoryCache[ColourEncoding](
    MAX_CACHED_CELLS, lambda encoding: max(len(encoding.palette_indices), MAX_CACHED_CELLS // MAX_CACHED_ENCODINGS)
)


def encode_groups(
    title: str, groups: Groups, colours: Mapping[str, str] | None = None, missing_label: str = MISSING_GROUP_NAME
) -> ColourEncoding:
    """Give each group one colour. Recent encodings are cached by the identity of `groups`.

    Parameters
    ----------
    title
        Name of the variable.
    groups
        The group of each cell.
    colours
        Hex colour by group name. Defaults to the categorical palette.
    missing_label
        The legend's name for cells that are in no group.
    """
    colours = colours or assign_colours(groups.names)
    key = title, groups, tuple(colours[name] for name in groups.names), missing_label
    return _ENCODINGS.get_or_create(key, lambda: _encode_groups(title, groups, colours, missing_label))


def _encode_groups(title: str, groups: Groups, colours: Mapping[str, str], missing_label: str) -> ColourEncoding:
    palette, index_by_colour = _index_colours(tuple(dict.fromkeys(colours[name] for name in groups.names)))
    # The last entries serve the code -1.
    index_by_code = np.array([*(index_by_colour[colours[name]] for name in groups.names), MISSING_INDEX], np.uint8)
    name_by_code = (*groups.names, missing_label)
    is_rare_by_code = np.zeros(len(name_by_code), bool)
    is_rare_by_code[find_enlarged_groups(groups.sizes, len(groups.codes))] = True
    entries = [
        LegendEntry(name, colours[name], int(size), bool(is_rare))
        for name, size, is_rare in zip(groups.names, groups.sizes, is_rare_by_code[:-1], strict=True)
    ]
    if n_missing := int(len(groups.codes) - groups.sizes.sum()):
        entries.append(LegendEntry(missing_label, MISSING_COLOUR, n_missing))
    return ColourEncoding(
        title,
        index_by_code.take(groups.codes),
        palette,
        lambda cell: name_by_code[groups.codes[cell]],
        lambda cells: {title: np.array(name_by_code, object)[groups.codes[cells]]},
        tuple(entries),
        rare_mask=is_rare_by_code.take(groups.codes) if is_rare_by_code.any() else None,
    )


def _index_colours(colours: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return a palette that fits below `MISSING_INDEX`, and the index of each colour or of the one nearest to it."""
    palette, indices = colours[:MISSING_INDEX], list(range(len(colours)))
    if len(colours) > len(palette):
        lab = convert_to_oklab(np.array([parse_hex_colour(colour) for colour in colours]))
        indices = np.linalg.norm(lab[:, None] - lab[: len(palette)], axis=2).argmin(axis=1).tolist()
    return palette, dict(zip(colours, indices, strict=True))


def encode_values(
    title: str,
    values: np.ndarray,
    *,
    diverging: bool = False,
    limits: tuple[float, float] | None = None,
    colormap: str | None = None,
) -> ColourEncoding:
    """Map a continuous variable onto a colormap. The encoding of a read-only array is cached by its identity.

    Parameters
    ----------
    title
        Name and unit of the variable.
    values
        One value per cell. NaN gets `MISSING_COLOUR`.
    diverging
        Whether the default limits and colormap are centred on zero.
    limits
        The values at the two ends of the colormap. Defaults to `compute_default_limits`.
    colormap
        Name of a plotly colour scale.
    """
    encode = partial(_encode_values, title, values, diverging, limits, colormap)
    key = title, id(values), diverging, limits, colormap  # the encoding references `values`, so the id stays unique
    return encode() if values.flags.writeable else _ENCODINGS.get_or_create(key, encode)


def _encode_values(
    title: str, values: np.ndarray, diverging: bool, limits: tuple[float, float] | None, colormap: str | None
) -> ColourEncoding:
    low, high = limits or compute_default_limits(values, diverging=diverging)
    palette_indices = _quantize_values(values, low, high, MAX_COLOURS)
    is_high = palette_indices >= MAX_COLOURS // 2
    palette_indices[np.isnan(values)] = MISSING_INDEX
    palette = _sample_colormap(colormap or (DIVERGING_COLORMAP if diverging else SEQUENTIAL_COLORMAP))
    return ColourEncoding(
        title,
        palette_indices,
        palette,
        lambda cell: _format_number(values[cell]),
        lambda cells: {title: values[cells]},
        limits=(low, high),
        rare_mask=is_high if is_rare_mask(is_high) else None,
    )


def encode_blend(
    title: str,
    names: tuple[str, str],
    values: tuple[np.ndarray, np.ndarray],
    reference_values: tuple[np.ndarray, np.ndarray] | None = None,
) -> ColourEncoding:
    """Map two continuous variables onto a bivariate colormap.

    Parameters
    ----------
    title
        Name of the pair.
    names
        The legend's names for the two variables.
    values
        Two arrays with one value per cell.
    reference_values
        The arrays from which the limits of the two variables are computed. Defaults to `values`.
    """
    first_values, second_values = values
    first_levels, second_levels = (
        _quantize_values(variable, *compute_default_limits(reference), N_BLEND_LEVELS)
        for variable, reference in zip(values, reference_values or values, strict=True)
    )
    palette_indices = first_levels * np.uint8(N_BLEND_LEVELS) + second_levels
    palette_indices[np.isnan(first_values) | np.isnan(second_values)] = MISSING_INDEX
    entries = tuple(map(LegendEntry, ("Neither", *names, "Both"), BLEND_CORNER_COLOURS, strict=True))

    def format_value(cell: int) -> str:
        return f"{_format_number(first_values[cell])}, {_format_number(second_values[cell])}"

    def tabulate_values(cells: np.ndarray) -> dict[str, np.ndarray]:
        return {name: variable[cells] for name, variable in zip(names, values, strict=True)}

    return ColourEncoding(title, palette_indices, _build_blend_palette(), format_value, tabulate_values, entries)


def compute_default_limits(values: np.ndarray, *, diverging: bool = False) -> tuple[float, float]:
    """Return the 1st and 99th percentiles, or limits that are symmetric about zero if `diverging`.

    The lower limit is zero if that is the minimum.
    """
    sample = _sample_finite_values(values)
    if len(values) > MAX_QUANTILE_SAMPLE_SIZE and np.count_nonzero(sample) < MIN_NONZERO_SAMPLE_SIZE:
        sample = np.append(sample[sample == 0], _sample_finite_values(values[np.abs(values) > 0]))  # a rare gene
    if not len(sample):
        return 0.0, 1.0
    low = 0.0 if diverging or sample.min() == 0 else float(np.quantile(sample, 0.01))
    # Values at the lower limit are excluded: for a rare gene, the 99th percentile of all cells may still be zero.
    magnitudes = np.abs(sample[sample != 0]) if diverging else sample[sample > low]
    high = float(np.quantile(magnitudes, 0.99)) if len(magnitudes) else low + 1
    return (-high if diverging else low), high


def _sample_finite_values(values: np.ndarray) -> np.ndarray:
    sample = values[:: len(values) // MAX_QUANTILE_SAMPLE_SIZE + 1]
    return sample[np.isfinite(sample)]


def _quantize_values(values: np.ndarray, low: float, high: float, n_levels: int) -> np.ndarray:
    """NaN gets the lowest level. The operations are in place, because allocation dominates at millions of cells."""
    scaled = values - float(low)
    scaled *= (n_levels - 1) / ((high - low) or 1)
    scaled += 0.5
    return np.fmin(np.fmax(scaled, 0, out=scaled), n_levels - 1, out=scaled).astype(np.uint8)


def _format_number(value: float) -> str:
    if np.isnan(value):
        return "not measured"
    return format_number(value)


@cache
def _sample_colormap(colormap: str) -> tuple[str, ...]:
    colours = sample_colorscale(colormap, MAX_COLOURS)
    return tuple("#" + bytes(map(round, unlabel_rgb(colour))).hex() for colour in colours)


@cache
def _build_blend_palette() -> tuple[str, ...]:
    """Interpolate bilinearly between the four corner colours."""
    corners = np.array([parse_hex_colour(colour) for colour in BLEND_CORNER_COLOURS])
    u, v = np.array(np.divmod(np.arange(N_BLEND_LEVELS**2), N_BLEND_LEVELS)) / (N_BLEND_LEVELS - 1)
    blended_rgb = np.stack([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v], axis=1) @ corners
    return tuple("#" + bytes(rgb).hex() for rgb in blended_rgb.round().astype(int).tolist())
