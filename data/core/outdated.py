"""Warnings for stored results and datasets that a bug of an earlier version may have affected.

An outdated result stays readable. Requesting it again recomputes it, because the fix changed its task's version or the
fingerprint of an input.
"""

from collections.abc import Iterator

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.known_bugs import AFFECTED_VERSIONS, IMPORT_BUGS, find_task_bug, find_task_version_bug
from nichelens.data.core.layout_verdicts import list_verdict_notes
from nichelens.data.core.results import Result


def get_outdated_note(result: Result, dataset: Dataset) -> str | None:
    """Return why `result`, which belongs to `dataset`, may be wrong, or None if no known bug affects it."""
    version = result.metadata.package_versions.get("nichelens")
    bug = find_task_version_bug(result)
    if not bug and version in AFFECTED_VERSIONS:
        bug = find_task_bug(result) or next(_iter_input_bugs(result, dataset), None)
    if bug:
        return f"It was computed by Nichelens {version}, {bug}. Run it again."
    for source in filter(None, map(dataset.library.get_result, sorted(result.input_keys))):
        if source.metadata.dataset_id == dataset.id and get_outdated_note(source, dataset):
            return f"It was computed from an outdated result of {source.task}. Run that again first."
    return None


def list_result_messages(result: Result, dataset: Dataset) -> list[str]:
    """Return what a command prints with `result`: the verdict of its layout, its notes, and why it is outdated."""
    messages = [*list_verdict_notes([result], dataset), *result.notes, get_outdated_note(result, dataset)]
    return list(dict.fromkeys(filter(None, messages)))


def list_outdated_notes(dataset: Dataset) -> dict[str, str]:
    """Return the note of each current result that may be wrong, by task name."""
    results = dataset.list_current_results()
    return {result.task: note for result in results if (note := get_outdated_note(result, dataset))}


def list_outdated_warnings(dataset: Dataset) -> list[str]:
    """Return the notes of `list_outdated_notes` as messages that name their task."""
    return [f"{task} is outdated. {note}" for task, note in list_outdated_notes(dataset).items()]


def get_import_note(dataset: Dataset) -> str | None:
    """Return what an earlier version may have misread in the dataset's files, or None."""
    manifest = dataset.manifest
    bugs = [bug for format_name, bug in IMPORT_BUGS.items() if format_name in manifest.source_format]
    if not bugs or manifest.source_paths is not None:  # only the affected versions recorded no source paths
        return None
    return (
        f"This dataset was added by Nichelens 0.2.0 or earlier, which could {'; or '.join(bugs)}. "
        "To check, run `nichelens add --dry-run` on its files, and add it again if the summary differs."
    )


def _iter_input_bugs(result: Result, dataset: Dataset) -> Iterator[str]:
    """Yield how the affected versions misinterpreted the inputs of `result`, whatever its task."""
    input_fingerprints = result.metadata.input_fingerprints
    if dataset.scale not in ("counts", "scaled") and f"raw-{dataset.id}" in input_fingerprints:
        yield "which guessed the scale of values that are not counts"
    for name in filter(None, (dataset.roles.label, result.parameters.get("label"))):
        column = dataset.columns.get(name)
        if not column or column.kind != "category":
            continue
        if column.missing_names and column.groups.fingerprint in input_fingerprints:
            yield f"which took {column.missing_names[0]!r} for a cell type"
