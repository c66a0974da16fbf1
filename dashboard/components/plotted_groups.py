"""The choice of the groups that a figure shows when it has no room for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.maps.rarity import rank_groups
from nichelens.data.runtime.formatting import format_count

PAGE_PARAMETER = "plotted"
MAX_UNPAGED_GROUPS = 60
GROUPS_PER_PAGE = 36  # a dot plot then has room for one gene of each on a screen of 1366 px
MAX_DEFAULT_MATRIX_TYPES = 40  # with more, the names on the axes are unreadable


@dataclass(frozen=True, eq=False)
class PlottedGroups:
    """The ascending indices of the groups to plot, and a sentence that says which they are, or "" if they are all."""

    indices: np.ndarray
    note: str = ""


def add_plotted_groups_control(
    context: RequestContext, sizes: np.ndarray, *, noun: str = "types", required: int | None = None
) -> PlottedGroups:
    """Add a choice among pages of groups, if they are many. The first has the largest and the rare ones.

    Parameters
    ----------
    sizes
        The number of cells in each group.
    noun
        The plural by which the texts name the groups.
    required
        The index of a group that is plotted on every page, such as the selected one.
    """
    if len(sizes) <= MAX_UNPAGED_GROUPS:
        return PlottedGroups(np.arange(len(sizes)))
    pages = np.split(rank_groups(sizes, GROUPS_PER_PAGE), range(GROUPS_PER_PAGE, len(sizes), GROUPS_PER_PAGE))
    descriptions = [describe_leading_groups(sizes, pages[0])]
    descriptions += [f"{len(page)} with {_format_range(sizes[page])} cells" for page in pages[1:]]
    choices = {str(number): text.capitalize() for number, text in enumerate(descriptions, 1)}
    page_index = (
        int(context.controls.add_select(PAGE_PARAMETER, f"{noun.capitalize()} shown", choices, allow_radio=False)) - 1
    )
    indices, note = pages[page_index], f"Of {len(sizes):,} {noun}, {descriptions[page_index]} are shown"
    if required is not None and required not in indices:
        indices, note = np.append(indices, required), f"{note}, and the selected one"
    return PlottedGroups(np.sort(indices), f"{note}.")


def add_matrix_types_control(context: RequestContext, sizes: np.ndarray, required: Sequence[int]) -> PlottedGroups:
    """Add a choice between all cell types and the largest and rare ones, if they are too many for a labelled matrix.

    `sizes` has the number of cells of each type. Empty types are never plotted, and the `required` ones always.
    """
    present = np.flatnonzero(sizes)
    if len(present) <= MAX_DEFAULT_MATRIX_TYPES:
        return PlottedGroups(present)
    leading = rank_groups(sizes, MAX_DEFAULT_MATRIX_TYPES)[:MAX_DEFAULT_MATRIX_TYPES]
    description = describe_leading_groups(sizes, leading)
    choices = {"commonest": description.capitalize(), "all": f"All {len(present):,}"}
    if context.controls.add_select("types", "Cell types", choices, allow_radio=False) == "all":
        return PlottedGroups(present)
    indices = np.intersect1d(present, [*leading, *required])
    suffix = ", and the selected pair" if len(indices) > len(leading) else ""
    return PlottedGroups(indices, f"Of {format_count(len(present), 'type')}, {description} are shown{suffix}.")


def describe_leading_groups(sizes: np.ndarray, indices: np.ndarray) -> str:
    """Describe the first groups of `rank_groups`, as in "the 57 largest and 3 rarest"."""
    rare_count = np.count_nonzero(sizes[indices] < np.delete(sizes, indices).max(initial=0))
    return f"the {len(indices) - rare_count} largest" + (f" and {rare_count} rarest" if rare_count else "")


def _format_range(sizes: np.ndarray) -> str:
    return " to ".join(f"{size:,}" for size in dict.fromkeys([sizes.min(), sizes.max()]))
