"""The task that runs several comparisons between conditions and ranks their findings in one table."""

import importlib
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.outputs import info_field
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory import get_memory_limit_bytes
from nichelens.data.runtime.parallel import N_THREADS, parallel_map
from nichelens.data.runtime.progress import Progress, ProgressUpdate
from nichelens.models.analysis.comparison.overview import rank_findings
from nichelens.models.analysis.comparison.result import Comparison
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.running import get_cached_result, run
from nichelens.models.stats.design import NO_P_VALUES_PREFIX
from nichelens.models.tasks.common.comparison import OUTLIER_NOTE_PREFIX, DesignTask
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput, read_replicate_values, read_tests
from nichelens.models.tasks.compare_abundance import CompareComposition
from nichelens.models.tasks.compare_expression import CompareExpression, ExpressionComparisonOutput
from nichelens.models.tasks.compare_ligand_receptor import CompareLigandReceptor
from nichelens.models.tasks.compare_spatial import CompareColocalization, CompareNiches

SUBTASK_CLASSES: list[type[DesignTask]] = [
    CompareComposition,
    CompareExpression,
    CompareColocalization,
    CompareNiches,
    CompareLigandReceptor,
]
# Within these limits, two subtasks run at a time, so that the serial steps of one leave no core idle.
MIN_CONCURRENT_CELLS = 100_000
MAX_CONCURRENT_BYTES = 2_000_000_000


@dataclass(frozen=True, kw_only=True)
class OverviewOutput(ComparisonOutput):
    """The output of `CompareOverview`. Its `test_table` has one row per finding, as `rank_findings` returns them.

    Attributes
    ----------
    result_keys
        The key of each subtask's result, by the value of the column `kind`.
    is_scaled
        Whether the expression values are scaled, so that their effects are differences instead of log2 fold changes.
    """

    result_keys: dict[str, str] = info_field("parts")
    is_scaled: bool = info_field("is_scaled", default=False)


@dataclass(frozen=True)
class _SubtaskKey:
    """The key of a subtask's result, as a `TaskInput`. It is known before that result exists."""

    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class CompareOverview(DesignTask):
    """Rank the changes between conditions in composition, expression, colocalization, niches and communication."""

    name, title = "compare-overview", "Overview of changes"
    version = 3

    layout: LayoutKind | None = option(None, help="Which positions to use. By default measured, else predicted.")

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.layout:
            dataset.layout(self.layout)

    def list_subtasks(self, dataset: Dataset) -> list[DesignTask]:
        """Return the comparisons that can run on `dataset`, with this task's design and otherwise default options."""
        subtasks = []
        for task_class in SUBTASK_CLASSES:
            try:
                subtask = self.derive_task(task_class)
                subtask.validate_dataset(dataset)
            except NichelensError:
                continue
            subtasks.append(subtask)
        return subtasks

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        subtasks = self.list_subtasks(dataset)
        return [
            *(_SubtaskKey(subtask.compute_key(dataset)) for subtask in subtasks),
            *(task_input for subtask in subtasks for task_input in subtask.get_inputs(dataset)),
        ]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        is_fast = all(
            subtask.get_queue_name(dataset) == "request" or get_cached_result(subtask, dataset)
            for subtask in self.list_subtasks(dataset)
        )
        return "request" if is_fast and not self.get_dependencies(dataset) else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return self._estimate_schedule_bytes(dataset, self._schedule_subtasks(dataset))

    def describe_methods(self, dataset: Dataset) -> str:
        linear_model_text = self.describe_test_model(dataset)
        texts = [subtask.describe_methods(dataset) for subtask in self.list_subtasks(dataset)]
        # The subtasks that use the linear model are described first, followed by one description of that model.
        measure_texts = [
            text.removesuffix(linear_model_text).strip() for text in texts if text.endswith(linear_model_text)
        ]
        other_texts = [text for text in texts if not text.endswith(linear_model_text)]
        ranking_text = (
            "False discovery rates were then adjusted across the kinds of comparison, and findings (q < 0.05) were "
            "ranked by the confidence limit closest to zero."
        )
        return " ".join([*measure_texts, linear_model_text, *other_texts, ranking_text])

    def run(self, dataset: Dataset, progress: Progress) -> OverviewOutput:
        results, notes = self._run_subtasks(dataset, progress)
        if not results:
            raise NichelensError(" ".join(notes))
        findings = rank_findings(
            {kind: Comparison(read_tests(result), read_replicate_values(result)) for kind, result in results.items()}
        )
        return OverviewOutput(
            **self.build_comparison_fields(dataset, findings, list(dict.fromkeys(notes))),
            result_keys={kind: result.key for kind, result in results.items()},
            is_scaled="expression" in results
            and ExpressionComparisonOutput.from_result(results["expression"]).is_scaled,
        )

    def _schedule_subtasks(self, dataset: Dataset) -> list[list[DesignTask]]:
        """Split the subtasks into consecutive sequences, each of which runs in its own thread."""
        subtasks = self.list_subtasks(dataset)
        if N_THREADS > 1 and len(subtasks) > 2 and dataset.n_cells >= MIN_CONCURRENT_CELLS:
            sequences = [subtasks[:-1], subtasks[-1:]]  # the last is the slowest
            if self._estimate_schedule_bytes(dataset, sequences) <= min(MAX_CONCURRENT_BYTES, get_memory_limit_bytes()):
                return sequences
        return [subtasks]

    def _estimate_schedule_bytes(self, dataset: Dataset, sequences: list[list[DesignTask]]) -> int:
        """Add up the largest subtask of each sequence. What every comparison needs is counted once.

        A subtask that exceeds the memory limit does not count, because it is refused and left out of the overview.
        """
        shared_bytes = total_bytes = super().estimate_memory_bytes(dataset)
        limit_bytes = get_memory_limit_bytes()
        for sequence in sequences:
            estimates = [subtask.resolve_defaults(dataset).estimate_memory_bytes(dataset) for subtask in sequence]
            total_bytes += max([shared_bytes, *(size for size in estimates if size <= limit_bytes)]) - shared_bytes
        return total_bytes

    def _run_subtasks(self, dataset: Dataset, progress: Progress) -> tuple[dict[str, Result], list[str]]:
        """Return the result of each subtask that succeeds, by kind, and the subtasks' notes and error messages."""
        importlib.import_module("scipy.stats")  # two threads that import parts of SciPy can fail on its import locks
        sequences, design_notes = self._schedule_subtasks(dataset), self.get_design(dataset).notes
        outcomes = parallel_map(
            lambda context, sequence, stage: context.run(_run_sequence, sequence, dataset, stage),
            [copy_context() for _ in sequences],  # it holds the user whom the results record
            sequences,
            _split_progress(progress, len(sequences)),
        )
        results, notes = {}, []
        for subtask, outcome in chain.from_iterable(outcomes):
            if isinstance(outcome, NichelensError):
                notes.append(f"{subtask.title} is left out. {outcome}")
                continue
            results[subtask.name.removeprefix("compare-")] = outcome
            notes += [
                f"{subtask.title}. {note}" if note.startswith((NO_P_VALUES_PREFIX, OUTLIER_NOTE_PREFIX)) else note
                for note in outcome.notes
                if note not in design_notes
            ]
        return results, notes


def _run_sequence(
    subtasks: list[DesignTask], dataset: Dataset, progress: Progress
) -> list[tuple[DesignTask, Result | NichelensError]]:
    """Run `subtasks` in order, and return each with its result or its error."""
    outcomes: list[tuple[DesignTask, Result | NichelensError]] = []
    for index, subtask in enumerate(subtasks):
        stage = progress.start_stage(subtask.title, index / len(subtasks), (index + 1) / len(subtasks))
        try:
            outcomes.append((subtask, run(subtask, dataset, stage, replace_current=False)))
        except NichelensError as error:
            outcomes.append((subtask, error.with_traceback(None)))  # its frames would retain their arrays
    progress.report_fraction(1)
    return outcomes


def _split_progress(progress: Progress, n_threads: int) -> list[Progress]:
    """Return one reporter per thread. `progress` receives their mean fraction, and no stage if they are several."""
    if n_threads == 1:
        return [progress]
    fractions, add_fraction = [0.0] * n_threads, progress.create_counter(n_threads)

    def forward_update(index: int, update: ProgressUpdate) -> None:
        if update.note:
            progress.log_message(update.note)
        elif (increase := update.fraction - fractions[index]) > 0:
            fractions[index] = update.fraction
            add_fraction(increase)

    return [replace(progress, listener=partial(forward_update, index), start=0, span=1) for index in range(n_threads)]
