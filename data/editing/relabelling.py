"""The one transformation behind every edit of labels: rename some groups, then assign some cells to groups.

Imported and computed columns are never modified. Their first edit creates an editable copy, and later ones change it.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_automatic_colours, get_chosen_colours
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups, select_groups
from nichelens.data.core.palette import MISSING_COLOUR, iter_unused_colours
from nichelens.data.core.results import Result
from nichelens.data.editing.colours import replace_chosen_colours
from nichelens.data.editing.renames import record_renames


@dataclass(frozen=True, kw_only=True)
class Relabelling:
    """A change to the groups of one column. The name `MISSING_GROUP_NAME` removes the label of a group's cells.

    Attributes
    ----------
    renames
        The new name of some groups. They apply simultaneously, and also to the cells that a filter excludes. Groups
        that get the same name are merged.
    assignments
        The new group of some cells. The code -1 leaves a cell as it is, and several codes may have the same name.
    insert_after
        The group after which the new groups of `assignments` are listed. By default they come last.
    methods
        Sentences that describe the change in a methods section.
    """

    renames: Mapping[str, str] = field(default_factory=dict)
    assignments: Groups | None = None
    insert_after: str | None = None
    methods: tuple[str, ...] = ()


def apply_relabelling(latest: Dataset, displayed: Dataset, source: str, target: str, change: Relabelling) -> Dataset:
    """Return an unsaved snapshot of `latest` in which the editable column `target` holds the changed labels.

    Parameters
    ----------
    displayed
        `latest` with the results and the cell filter that the user saw. `change.assignments` has its cells.
    source
        The column from which `target` starts if it does not exist yet. If neither exists, no cell has a label.
    """
    base = target if target in displayed.columns else source
    groups, automatic_colours, chosen_colours = Groups(np.full(latest.manifest.n_cells, -1), ()), {}, {}
    if column := displayed.unfiltered.columns.get(base):
        groups, chosen_colours = column.groups, dict(get_chosen_colours(displayed, base))
        automatic_colours = _get_inheritable_colours(displayed, base)
    origins = _find_origins(groups, change.renames)
    colours = {name: automatic_colours[origin] for name, origin in origins.items() if origin in automatic_colours}
    names = list(origins)
    codes = _translate_codes(groups.codes, [change.renames.get(name, name) for name in groups.names], names)
    if assignments := change.assignments:
        for name, colour in zip(assignments.names, iter_new_colours(displayed, base), strict=False):
            colours.setdefault(name, colour)
        new_names = [name for name in dict.fromkeys(assignments.names) if name not in origins]
        index = names.index(change.insert_after) + 1 if change.insert_after in names else len(names)
        previous_names, names = names, [*names[:index], *new_names, *names[index:]]
        assigned_codes = _translate_codes(assignments.codes, list(assignments.names), names)
        if displayed.pass_mask:
            assigned_codes = displayed.pass_mask.expand_array(assigned_codes, -1)
        codes = np.where(assigned_codes >= 0, assigned_codes, _translate_codes(codes, previous_names, names))
    is_ordered = column is not None and getattr(column.series.dtype, "ordered", False)
    changed = Groups(codes, tuple(names))
    used_names = [name for name, size in zip(names, changed.sizes, strict=True) if size and name != MISSING_GROUP_NAME]
    values = pd.Categorical.from_codes(select_groups(changed, used_names).codes, pd.Index(used_names), is_ordered)
    edited = latest.with_editable_column(
        target,
        pd.Series(values),
        colours={name: colours[name] for name in values.categories if name in colours},
        source_fingerprint=get_source_fingerprint(displayed, base),
    )
    methods = tuple(dict.fromkeys([*list_label_methods(displayed, base), *change.methods]))
    edited = record_origin(edited, target, get_provenance(displayed, base), methods)
    inherited_choices = {name: chosen_colours.get(origins.get(name, "")) for name in values.categories}
    edited = replace_chosen_colours(edited, target, {name: c for name, c in inherited_choices.items() if c})
    return record_renames(edited, source, target, change.renames) if change.renames or base != target else edited


def iter_new_colours(dataset: Dataset, column: str) -> Iterator[str]:
    """Yield the colours that new groups of `column` get, in order. The column need not exist."""
    if column not in dataset.columns:
        return iter_unused_colours(())
    colours = _get_inheritable_colours(dataset, column).values(), get_chosen_colours(dataset, column).values()
    return iter_unused_colours(chain(*colours))


def get_column_title(dataset: Dataset, column: str) -> str:
    """Return the name of `column` in figures, which replaces the generated name of edited cell types."""
    is_generated = dataset.is_editable(column) and re.search(r"_renamed(_\d+)?$", column)
    return "cell type" if is_generated and column == dataset.roles.label else column


def find_target_column(dataset: Dataset, column: str) -> str:
    """Return the column that an edit of `column` changes: itself if it is editable, else its existing or new copy."""
    if dataset.is_editable(column):
        return column
    base_name, source_groups = f"{column}_renamed", dataset.get_column(column).groups
    for name in dataset.column_entries:
        if dataset.is_editable(name) and name.startswith(base_name):
            source_fingerprint = get_source_fingerprint(dataset, name)
            if source_fingerprint == get_source_fingerprint(dataset, column):
                return name
            # Version 0.2.0 recorded no source, but a copy can be recognized: renames and merges never split a group.
            if source_fingerprint is None and name == base_name:
                codes = pd.DataFrame({"source": source_groups.codes, "target": dataset.get_column(name).groups.codes})
                if codes.drop_duplicates()["source"].is_unique:
                    return name
    return next(name for name in iter_candidate_names(base_name) if name not in dataset.columns)


def iter_candidate_names(base_name: str) -> Iterator[str]:
    """Yield `base_name`, and then `base_name` with the suffixes _2, _3 and so on."""
    return chain([base_name], (f"{base_name}_{number}" for number in count(2)))


def get_source_fingerprint(dataset: Dataset, column: str) -> str | None:
    """Return the fingerprint of the imported or computed groups that `column` holds or started from, if any."""
    entry = dataset.column_entries.get(column)
    if entry and entry.is_editable:
        return entry.source_fingerprint if isinstance(entry.source_fingerprint, str) else None
    # An imported column has the same fingerprint under every filter, so that it has only one copy.
    source = (dataset.unfiltered if entry else dataset).columns.get(column)
    return source.groups.fingerprint if source else None


def get_provenance(dataset: Dataset, column: str) -> str | None:
    """Return how a model produced the labels from which `column` started, or None if no model did."""
    return entry.provenance if (entry := dataset.column_entries.get(column)) else None


def list_label_methods(dataset: Dataset, column: str) -> tuple[str, ...]:
    """Return the sentences on how the labels of `column` were computed and edited. An imported column has none."""
    if entry := dataset.column_entries.get(column):
        return entry.methods
    task = dataset.columns[column].source_task if column in dataset.columns else None
    return list_result_methods(dataset, result) if (result := dataset.get_current_result(task or "")) else ()


def list_result_methods(dataset: Dataset, result: Result) -> tuple[str, ...]:
    """Return the methods texts of the denoising fit that `result` read, if any, and of `result` itself."""
    sources = filter(None, map(dataset.library.get_result, sorted(result.input_keys)))
    fits = [source for source in sources if source.provides.layer_prefix]
    return tuple(item.task_methods for item in (*fits, result))


def record_origin(dataset: Dataset, column: str, provenance: str | None, methods: tuple[str, ...] = ()) -> Dataset:
    """Return an unsaved snapshot in which the entry of the metadata column `column` has these attributes."""
    entry = copy.replace(dataset.column_entries[column], provenance=provenance, methods=methods)
    entries = dataset.column_entries | {column: entry}
    return dataset.with_manifest(columns=tuple(entries.values()))


def _get_inheritable_colours(dataset: Dataset, column: str) -> dict[str, str]:
    """Return the automatic colours of a column, also of its excluded groups, without the grey of "no label"."""
    colours = get_automatic_colours(dataset.unfiltered if column in dataset.column_entries else dataset, column)
    return {name: colour for name, colour in colours.items() if colour != MISSING_COLOUR}


def _find_origins(groups: Groups, renames: Mapping[str, str]) -> dict[str, str]:
    """Return, for each name after `renames` and in their order, the group whose position and colour it inherits.

    That is the group that has the name already, else the largest one that gets it.
    """
    sizes = dict(zip(groups.names, groups.sizes, strict=True))
    ranked_names = sorted(groups.names, key=lambda name: (name not in renames, sizes[name]))
    origins = {renames.get(name, name): name for name in ranked_names}
    return {renames.get(name, name): name for name in groups.names if origins[renames.get(name, name)] == name}


def _translate_codes(codes: np.ndarray, code_names: list[str], names: list[str]) -> np.ndarray:
    """Return the index in `names` of the name that `code_names` gives to each code. The code -1 is retained."""
    indices = {name: index for index, name in enumerate(names)}
    return np.array([*(indices[name] for name in code_names), -1], np.int32)[codes]
