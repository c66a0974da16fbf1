"""The messages with which pages and commands describe the consequences of an edit."""

from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.columns import list_design_notes
from nichelens.data.editing.transactions import AffectedResult, Edit
from nichelens.data.library import Library
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.stories import StoryStore
from nichelens.models.framework.registry import get_task_classes


def get_result_title(task: str) -> str:
    """Return how a sentence refers to the result of `task`, whose package may have been uninstalled."""
    title = getattr(get_task_classes().get(task), "title", task)
    return f"the {title} fit" if _is_model(task) else title


def build_confirmation_question(edit: Edit) -> str | None:
    """Return the question to ask before `edit` is stored, or None if it has no warnings and drops no results."""
    paragraphs = list(edit.warnings)
    if edit.dropped:
        paragraphs.append(f"This drops {_describe_results(edit.dropped)}.")
    if not paragraphs:
        return None
    return "\n\n".join([*paragraphs, "You can undo this at any time under Details on the Datasets page. Continue?"])


def list_outcome_notes(edit: Edit) -> list[str]:
    """Return the sentences that follow the summary after `edit` is stored."""
    before, after = edit.before, edit.after
    has_other_cells = before.filter_fingerprint != after.filter_fingerprint
    notes = [f"{after.name} now has {after.describe_cell_count()}."] if has_other_cells else []
    if has_other_cells or before.roles != after.roles:
        notes += list_design_notes(before, after)
    if edit.dropped:
        notes.append(f"Dropped: {_describe_results(edit.dropped)}.")
    if edit.restored:
        notes.append(f"Restored: {_describe_results(edit.restored)}.")
    return notes


def describe_dependent_pins(dataset: Dataset, column: str) -> list[str]:
    """Return a warning about the pins of `dataset` that name `column`, or that may show it as the cell types."""
    named_titles, other_count = [], 0
    for story in StoryStore(Library.from_dataset(dataset)).list_stories():
        for pin in story.pins:
            url_state = UrlState.from_url(pin.url)
            if url_state.get_text("dataset") == dataset.id:
                values = {value.removeprefix("column:") for values in url_state.query.values() for value in values}
                named_titles += [pin.title] if column in values else []
                other_count += column not in values and column == dataset.roles.label
    warnings = (
        [f"These pins name it, and will show something else: {format_choices(named_titles)}."] if named_titles else []
    )
    if other_count:
        warnings.append(
            f"Any cell types in {format_count(other_count, 'other pin' if named_titles else 'pin')} will change."
        )
    return warnings


def _is_model(task: str) -> bool:
    task_class = get_task_classes().get(task)
    return task_class is not None and task_class.provides.is_model


def _describe_results(results: list[AffectedResult]) -> str:
    """Return the titles of `results`, grouped by dataset, with the models first."""
    titles: dict[str, list[str]] = {}
    for dataset, task in sorted(results, key=lambda result: not _is_model(result.task)):
        titles.setdefault(dataset.id, []).append(get_result_title(task))
    names = {dataset.id: dataset.name for dataset, _ in results}
    return "; ".join(f"{', '.join(titles[dataset_id])} (of {name})" for dataset_id, name in names.items())
