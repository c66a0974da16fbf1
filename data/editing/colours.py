"""Edits of the colours that the user chose for the groups of a column."""

import re
from collections.abc import Mapping

from PIL import ImageColor

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_chosen_colours, get_colour_key
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit, get_displayed_snapshot
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import pluralize


def choose_colours(
    dataset: Dataset, column: str, colours: Mapping[str, str | None], *, review: ReviewCallback | None = None
) -> Dataset:
    """Store colours for some groups of any categorical column, and return the stored snapshot.

    `colours` has a text for `parse_colour` by group name. None restores a group's automatic colour.
    """
    hex_colours = {str(name): None if text is None else parse_colour(text) for name, text in colours.items()}

    def propose_colours(latest: Dataset) -> Proposal:
        displayed = get_displayed_snapshot(latest, dataset)
        displayed.get_labels(column)  # raises if the column is missing or not categorical
        group_names = displayed.unfiltered.get_column(column).groups.names
        if unknown_names := [name for name, colour in hex_colours.items() if colour and name not in group_names]:
            raise NichelensError(
                f"The column {column!r} has no group {format_choices(unknown_names)}. It has "
                f"{format_choices(group_names)}."
            )
        merged = {
            name: colour for name, colour in {**get_chosen_colours(displayed, column), **hex_colours}.items() if colour
        }
        verb = "Changed" if any(hex_colours.values()) else "Reset"
        subject = f"{pluralize(len(hex_colours), 'colour')} of {format_choices(hex_colours)}"
        summary = f"{verb} the {subject} in the column {column!r}."
        all_colours = replace_chosen_colours(displayed, column, merged).manifest.colours
        return Proposal(latest.with_manifest(colours=all_colours), summary)

    return commit_edit(dataset, propose_colours, review)


def replace_chosen_colours(dataset: Dataset, column: str, colours: Mapping[str, str]) -> Dataset:
    """Return an unsaved snapshot in which `column` has exactly these chosen hex colours."""
    all_colours = {**dataset.manifest.colours, get_colour_key(dataset, column): colours}
    return dataset.with_manifest(colours={key: chosen for key, chosen in all_colours.items() if chosen})


def parse_colour(text: str) -> str:
    """Return "#rrggbb" for a hex code with or without "#", a CSS colour name or "rgb(31, 119, 180)"."""
    specifier = str(text).strip()
    try:
        rgb = ImageColor.getrgb(f"#{specifier}" if re.fullmatch(r"[0-9a-fA-F]{6}", specifier) else specifier)
        return "#" + bytes(rgb[:3]).hex()
    except ValueError:
        raise NichelensError(
            f"{text!r} is not a colour. Use a hex code such as #1f77b4, or a name such as teal."
        ) from None
