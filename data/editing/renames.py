"""Maps the former names of groups and columns to their current ones, so that pins and links survive renames.

`Manifest.renames` holds one `RenameRecord` for each edited column. Records are append-only: they outlive an
undo and the deletion of the column, because a pin may hold any name that a group ever had.
"""

from collections.abc import Collection, Mapping, Sequence

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.manifest import RenameRecord


def record_renames(dataset: Dataset, source: str, target: str, new_names: Mapping[str, str]) -> Dataset:
    """Return an unsaved snapshot which records that groups of the column `source` have `new_names` in `target`."""
    record = dataset.manifest.renames.get(target, RenameRecord(source_column=source, name_pairs=()))
    name_pairs = (*(pair for pair in record.name_pairs if pair not in new_names.items()), *new_names.items())
    updated_record = RenameRecord(source_column=record.source_column, name_pairs=name_pairs)
    return dataset.with_manifest(renames={**dataset.manifest.renames, target: updated_record})


def find_current_name(dataset: Dataset, name: str, available: Collection[str]) -> str | None:
    """Return the current name, among `available`, of the group or column once called `name`, or None."""
    if name in available:
        return name
    records = dataset.manifest.renames
    if name in records and records[name].source_column in available:
        return records[name].source_column
    # Columns can share group names, such as cluster numbers, so the column most similar to `available` comes first.
    available_names = set(available)
    for column in sorted(records, key=lambda column: -_compute_jaccard_index(dataset, column, available_names)):
        if (current_name := _search_rename_graph(records[column].name_pairs, name, available_names)) is not None:
            return current_name
    return None


def _compute_jaccard_index(dataset: Dataset, column: str, available_names: set[str]) -> float:
    """Return the similarity of `available_names` to the groups of an edited column, or its source if it is deleted."""
    name = column if column in dataset.columns else dataset.manifest.renames[column].source_column
    if name not in dataset.columns or dataset.get_column(name).kind != "category":
        return 0
    group_names = set(dataset.get_column(name).groups.names)
    return len(group_names & available_names) / max(1, len(group_names | available_names))


def _search_rename_graph(pairs: Sequence[tuple[str, str]], name: str, available_names: set[str]) -> str | None:
    """Search breadth-first along the renames, then also against them, which finds names that an undo restored."""
    for edges in pairs, [*((new, old) for old, new in pairs), *pairs]:
        visited_names = [name]
        for node in visited_names:
            for old_name, new_name in reversed(edges):
                if old_name == node and new_name not in visited_names:
                    if new_name in available_names:
                        return new_name
                    visited_names.append(new_name)
    return None
