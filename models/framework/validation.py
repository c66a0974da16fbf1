"""Check a task's class and its output against the contract, so that a faulty plug-in cannot corrupt a dataset."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import Field

from nichelens.data.core.outputs import Output, split_output
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.core.standard_outputs import LayersOutput, LayoutOutput
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.framework.task import Task

TASK_NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")  # a name is a command, a URL value and a stored key
# Commands, Python calls and page URLs use these names themselves.
RESERVED_OPTION_NAMES = {"dataset", "dataset_name", "help", "kind", "library", "out", "results", "tab", "table"}
RESERVED_OBSM_KEYS = {"gene_panel", "spatial"}  # the export writes these itself


def validate_task_class(task_class: object) -> type[Task]:
    """Return `task_class` if it is a valid subclass of Task. Raise TypeError otherwise."""
    if not (inspect.isclass(task_class) and issubclass(task_class, Task)):
        raise TypeError("it is not a subclass of Task")
    if not TASK_NAME_PATTERN.fullmatch(name := getattr(task_class, "name", "")) or not hasattr(task_class, "title"):
        raise TypeError(f"it needs a `title`, and a `name` of lowercase words and hyphens, not {name!r}")
    if not isinstance(task_class.version, int):
        raise TypeError(f"`version` must be an integer, not {task_class.version!r}")
    if any(isinstance(value, Field) for value in vars(task_class).values()):
        raise TypeError("it needs the decorator @dataclass(frozen=True, kw_only=True)")
    if reserved_names := sorted(RESERVED_OPTION_NAMES & {option.name for option in task_class.list_options()}):
        raise TypeError(f"it has an option with the reserved name {reserved_names[0]!r}")
    return task_class


def validate_output(task: Task, output: object, n_cells: int) -> None:
    """Raise NichelensError unless `output` fits a dataset of `n_cells` cells and supplies what `task` declares."""
    if problem := next(_iter_output_problems(output, task.provides, n_cells), None):
        raise NichelensError(f"The output of task {task.name!r} is invalid and was not stored: {problem}.")


def _iter_output_problems(output: object, provides: Provides, n_cells: int) -> Iterator[str]:
    if not isinstance(output, Output):
        yield f"`run` must return an Output, not a {type(output).__name__}"
        return
    if provides.layer_prefix and not isinstance(output, LayersOutput):
        yield "`provides.layer_prefix` requires a LayersOutput"
    if provides.has_layout and not isinstance(output, LayoutOutput):
        yield "`provides.has_layout` requires a LayoutOutput"
    parts = split_output(output)
    cell_table = parts.tables.get(CELL_TABLE)
    if cell_table is not None and len(cell_table) != n_cells:
        yield f"the table {CELL_TABLE!r} has {format_count(len(cell_table), 'row')} for {format_count(n_cells, 'cell')}"
    if provides.label_column and (cell_table is None or provides.label_column not in cell_table):
        yield f"the table {CELL_TABLE!r} lacks the label column {provides.label_column!r}"
    for obsm_key, array_key in provides.embeddings.items():
        if obsm_key in RESERVED_OBSM_KEYS:
            yield f"the embedding key {obsm_key!r} is reserved"
        elif array_key not in parts.arrays:
            yield f"it has no array {array_key!r} for the embedding {obsm_key!r}"
        elif (shape := parts.arrays[array_key].shape)[:1] != (n_cells,):
            yield f"the embedding {obsm_key!r} has shape {shape} for {format_count(n_cells, 'cell')}"
