"""Translate the group, column and image names in a pin or a link to their current names."""

import re
from collections.abc import Collection, Iterator

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.editing.renames import find_current_name


def find_renamed_value(dataset: Dataset, value: str, choices: Collection[str]) -> str | None:
    """Return the member of `choices` to which `value` was renamed, or None.

    `value` names a group, column or image, or is built from such names, such as "to:Acute" or "Gfap in Astro".
    """
    if (current_name := find_current_name(dataset, value, choices)) is not None:
        return current_name
    for attachment in dataset.manifest.attachments:
        if value in attachment.former_names and attachment.name in choices:
            return attachment.name
    for column, record in dataset.manifest.renames.items():
        current_column = find_current_name(dataset, column, dataset.columns)
        if current_column is None or dataset.get_column(current_column).kind != "category":
            continue
        group_names = dataset.get_column(current_column).groups.names
        # Current names map to themselves, so that "T cell" is not replaced within "CD4 T cell".
        known_names = {*group_names, *(name for pair in record.name_pairs for name in pair)}
        replacements = {
            name: find_current_name(dataset, name, group_names) or name for name in known_names if name in value
        }
        if (candidate := _replace_names(value, replacements | {column: current_column})) in choices:
            return candidate
    return None


def iter_group_versions(dataset: Dataset, groups: Groups | None) -> Iterator[Groups | None]:
    """Yield `groups`, then the same groups under each set of names that they had before a rename."""
    yield groups
    if groups is None:
        return
    for record in dataset.manifest.renames.values():
        names = groups.names
        for old_name, new_name in reversed(record.name_pairs):
            if new_name in names and old_name not in names:
                names = tuple(old_name if name == new_name else name for name in names)
                yield Groups(groups.codes, names)


def _replace_names(text: str, replacements: dict[str, str]) -> str:
    """Replace whole names only, preferring the longest match."""
    alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{alternatives})(?!\w)", lambda match: replacements[match[0]], text)
