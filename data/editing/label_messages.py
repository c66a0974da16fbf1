"""The summaries and warnings that describe an edit of labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count

MAX_LISTED_LABELS = 8  # the number of labels that one sentence names


def describe_renames(groups: Groups, renames: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return the summary of `renames`, and a warning for each merge."""
    sized_names = {
        name: f"{name!r} ({format_count(size, 'cell')})" for name, size in zip(groups.names, groups.sizes, strict=True)
    }
    old_names_by_new: dict[str, list[str]] = {}
    for old_name, new_name in renames.items():
        old_names_by_new.setdefault(new_name, []).append(old_name)
    phrases, warnings = [], []
    for new_name, old_names in old_names_by_new.items():
        is_existing = new_name in sized_names and new_name not in renames
        if is_existing or len(old_names) > 1:
            phrases.append(f"merged {format_labels(old_names)} into {new_name!r}")
            destination = sized_names[new_name] if is_existing else repr(new_name)
            *leading_names, last_name = (sized_names[name] for name in old_names)
            sources = " and ".join(filter(None, (", ".join(leading_names), last_name)))
            warnings.append(f"This merges {sources} into {destination}.")
        else:
            phrases.append(f"renamed {old_names[0]!r} to {new_name!r}")
    if len(renames) > MAX_LISTED_LABELS:
        return f"Renamed {format_count(len(renames), 'group')} to {format_labels(list(old_names_by_new))}", warnings
    summary = ", ".join(phrases)
    return summary[0].upper() + summary[1:], warnings


def list_overlap_warnings(groups: Groups, label: str, mask: np.ndarray) -> list[str]:
    """Return a warning about the cells in `mask` that lose another label than `label`."""
    overlap_counts, sizes = count_cells(groups, mask), dict(zip(groups.names, groups.sizes, strict=True))
    affected_labels = [name for name in sizes if overlap_counts[name] and name not in (label, MISSING_GROUP_NAME)]
    affected_labels.sort(key=lambda name: -overlap_counts[name])
    phrases = [
        f"{overlap_counts[name]:,} of the {format_count(sizes[name], 'cell')} of {name!r}"
        for name in affected_labels[:MAX_LISTED_LABELS]
    ]
    if omitted_labels := affected_labels[MAX_LISTED_LABELS:]:
        phrases.append(
            f"{format_count(sum(map(overlap_counts.__getitem__, omitted_labels)), 'cell')} of further labels"
        )
    return [f"This relabels {', '.join(phrases)}."] if phrases else []


def list_merge_warnings(groups: Groups, labels: Sequence[str], mask: np.ndarray, subject: str) -> list[str]:
    """Return a warning for each of `labels` that cells outside `mask` have already."""
    outside_counts = count_cells(groups, ~mask)
    return [
        f"This merges {subject} with the {format_count(outside_counts[label], 'cell')} already called {label!r}."
        for label in labels
        if outside_counts.get(label)
    ]


def count_cells(groups: Groups, mask: np.ndarray) -> dict[str, int]:
    return dict(zip(groups.names, Groups(groups.codes[mask], groups.names).sizes.tolist(), strict=True))


def format_labels(names: Sequence[str]) -> str:
    return (
        f"{format_choices(names[:-1])} and {names[-1]!r}"
        if 1 < len(names) <= MAX_LISTED_LABELS
        else format_choices(names)
    )
