"""The colour of each group of a column. Every figure, map and export takes its colours from here.

A group has the colour that the user chose (`Manifest.colours`), else its automatic one. Colours are in no fingerprint,
so a change of colour invalidates no result.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.palette import (
    MISSING_COLOUR,
    assign_colours,
    get_categorical_palette,
    iter_unused_colours,
    parse_hex_colour,
)
from nichelens.data.core.results import Result

# The groups that these tasks find are mixtures of cell types, and are coloured like their dominant type. The export
# needs these colours without the tasks' code, so this module reads their results by stored key.
MIXTURE_TASKS = ("niches", "subpopulations", "cellular-neighbourhoods")
MIN_DOMINANT_FRACTION = 0.1
# The groups of this task are ordered bands of distance, which get colours along a ramp from near to far.
BAND_TASK, BAND_RAMP = "distances", ("#a3262a", "#f08a24", "#3b82c4", "#c2d8ec")


def get_column_colours(dataset: Dataset, name: str | None = None) -> dict[str, str]:
    """Return the hex colour of each group of a categorical column, by default of the cell types."""
    dataset.get_labels(name)  # raises if there is no such categorical column
    name = name or dataset.label_column or ""
    return apply_chosen_colours(dataset, name, get_automatic_colours(dataset, name))


def get_result_colours(dataset: Dataset, result: Result) -> dict[str, str]:
    """Return the colours of the first categorical column of `result`, which need not be a current result."""
    dataset = dataset.with_results({result.task: result.key})
    column = next(column for column in result.columns if column.kind == "category")
    return get_column_colours(dataset, find_result_column(dataset, column))


def find_result_column(dataset: Dataset, column: Column) -> str:
    """Return the name in `dataset.columns` of a column of a current result, which may have a suffix."""
    return next(name for name, candidate in dataset.columns.items() if candidate.fingerprint == column.fingerprint)


def get_chosen_colours(dataset: Dataset, name: str) -> Mapping[str, str]:
    """Return the colours that the user chose for groups of the column `name`."""
    return dataset.manifest.colours.get(get_colour_key(dataset, name), {})


def get_colour_key(dataset: Dataset, name: str) -> str:
    """Return a column's key in `Manifest.colours`. It lacks the suffix that `Dataset.columns` may have added."""
    entry = dataset.column_entries.get(name)
    return entry.name if entry else f"computed:{name.removesuffix('_computed')}"


def get_automatic_colours(dataset: Dataset, name: str) -> dict[str, str]:
    """Return the colours that the groups of the column `name` have where the user chose none."""
    task = dataset.get_column(name).source_task
    if task in MIXTURE_TASKS and (result := dataset.get_current_result(task)):
        return _match_mixture_colours(result, _list_type_colours(dataset, result))
    if task == BAND_TASK:
        return _get_band_colours(dataset.get_column(name).series.cat.categories.tolist())
    return _get_palette_colours(dataset, name)


def apply_chosen_colours(dataset: Dataset, name: str | None, colours: dict[str, str]) -> dict[str, str]:
    """Return `colours`, with the user's choices for the column `name`, by default the cell types, taking precedence."""
    chosen_colours = get_chosen_colours(dataset, name or dataset.label_column or "")
    return {group: chosen_colours.get(group, colour) for group, colour in colours.items()}


def _get_band_colours(names: list[str]) -> dict[str, str]:
    ramp, steps = np.array(list(map(parse_hex_colour, BAND_RAMP))), np.linspace(0, len(BAND_RAMP) - 1, len(names))
    colours = np.column_stack([np.interp(steps, range(len(ramp)), channel) for channel in ramp.T]).round()
    return {name: "#" + bytes(map(int, colour)).hex() for name, colour in zip(names, colours, strict=True)}


def _get_palette_colours(dataset: Dataset, name: str) -> dict[str, str]:
    """Use the colours that an edited column inherited, and give any other group the first unused colour."""
    entry = dataset.column_entries.get(name)
    # Groups that the filter excludes take part, so that the others keep their colours.
    column = (dataset.unfiltered if entry else dataset).get_column(name)
    if entry and (inherited := entry.colours):
        unused_colours = iter_unused_colours(inherited.values())
        colours = {group: inherited.get(group) or next(unused_colours) for group in column.labels.names}
    else:
        colours = assign_colours(column.labels.names)
    colours |= dict.fromkeys(column.missing_names, MISSING_COLOUR)
    passing_names = set(dataset.get_column(name).groups.names)
    return {group: colour for group, colour in colours.items() if group in passing_names}


@lru_cache(maxsize=32)
def _read_mixtures(result: Result) -> tuple[Sequence[str], np.ndarray]:
    """Return the names of the groups that one of `MIXTURE_TASKS` found, and their groups x types fractions."""
    if result.task == "niches":
        return result.info["factors"], result.array("weights").mean(axis=1)
    is_table = result.has_item("composition")
    fractions = result.table("composition")["share"].to_numpy() if is_table else result.array("surroundings")
    names = result.columns[0].groups.names
    return names, fractions.reshape(len(names), -1)


def _list_type_colours(dataset: Dataset, result: Result) -> tuple[str, ...]:
    """Return the colour of each cell type of which the groups of `result` are mixtures."""
    type_count, column = _read_mixtures(result)[1].shape[1], dataset.columns.get(result.info.get("label") or "")
    if column is None or column.kind != "category" or len(column.labels) != type_count:  # a link to an earlier result
        return tuple(assign_colours(list(map(str, range(type_count)))).values())
    colours = apply_chosen_colours(dataset, column.name, _get_palette_colours(dataset, column.name))
    return tuple(colours[name] for name in column.labels.names)


@lru_cache(maxsize=32)
def _match_mixture_colours(result: Result, type_colours: tuple[str, ...]) -> dict[str, str]:
    """Give each mixture the colour of a cell type that is frequent in it, else an unused colour."""
    from scipy.optimize import linear_sum_assignment

    names, fractions = _read_mixtures(result)
    matched_colours: dict[int, str] = {}
    for mixture_index, type_index in zip(*linear_sum_assignment(fractions**2, maximize=True), strict=True):
        colour = type_colours[type_index]
        if fractions[mixture_index, type_index] >= MIN_DOMINANT_FRACTION and colour not in matched_colours.values():
            matched_colours[mixture_index] = colour
    # Colours that no cell type has come first.
    candidates = sorted(get_categorical_palette(), key=lambda colour: colour in type_colours)
    free_colours = (colour for colour in candidates if colour not in matched_colours.values())
    return {name: matched_colours.get(index) or next(free_colours) for index, name in enumerate(names)}
