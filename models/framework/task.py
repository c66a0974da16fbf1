"""The base class of all model fits and analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Literal, Protocol, Self

from nichelens.data.core.dataset import Catalog, Dataset
from nichelens.data.core.layers import Layer
from nichelens.data.core.outputs import Output
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import Option, list_options

# Where the dashboard runs a task. "request" is the web process, for a second or two of NumPy, SciPy or scikit-learn.
# Analyses and fits are jobs in separate queues, so that an analysis never waits for a fit.
QueueName = Literal["request", "analysis", "fit"]

# `nichelens NAME`, `nichelens analyze NAME`, or no command.
CommandGroup = Literal["main", "analyze"] | None


class TaskInput(Protocol):
    """A layer, layout, column, selection, result or grouping of cells."""

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the values do."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """An immutable record of parameters that can compute a result from a dataset.

    A subclass is a frozen, keyword-only dataclass whose fields are declared with `option` and whose docstring is its
    help text. It implements `get_inputs`, `run` and `describe_methods`. The command, the form, the validation of the
    parameters and the cache key all derive from it.

    Attributes
    ----------
    name
        The identifier on the command line and in the library.
    title
        The heading on pages.
    version
        Part of the cache key. Increment it when stored results should be computed again.
    valid_earlier_versions
        The earlier versions whose results have the same output fields and no bug, newest first. Pages and pins keep
        showing such a stored result, and only a command or a Python call replaces it.
    command
        The command group that offers the task.
    provides
        What a result adds to its dataset. It is not inherited by a subclass that has its own `name`.
    implied_parameters
        Options that were added after results had been stored, with the values that reproduce those results. While
        they all have these values, they are left out of the key.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    version: ClassVar[int] = 1
    valid_earlier_versions: ClassVar[tuple[int, ...]] = ()
    command: ClassVar[CommandGroup] = "analyze"
    provides: ClassVar[Provides] = Provides()
    implied_parameters: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and "provides" not in vars(cls):
            cls.provides = Provides()

    def __post_init__(self) -> None:
        for option in self.list_options():
            object.__setattr__(self, option.name, option.validate_value(getattr(self, option.name)))

    # Methods that a subclass implements or overrides

    def get_inputs(self, dataset: Dataset) -> Sequence[TaskInput | None]:
        """Return everything that `run` reads and that can change. An omitted input leads to stale cached results."""
        raise NotImplementedError

    def run(self, dataset: Dataset, progress: Progress) -> Output:
        """Compute the output. Import slow libraries here, because the web process imports every task's module."""
        raise NotImplementedError

    def describe_methods(self, dataset: Dataset) -> str:
        """Return a sentence or two for the methods section of a paper, with the actual parameter values."""
        raise NotImplementedError

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise NichelensError if the task cannot run. This must be quick, and precedes `get_dependencies`."""

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        """Return the tasks whose results are required and still missing, each with the dataset to run it on."""
        return []

    def get_follow_up_tasks(self, dataset: Dataset) -> list[Task]:
        """Return the tasks whose results replace the dataset's current ones when a user makes this task's current."""
        return []

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        """Return where the dashboard runs the task."""
        return "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Return the peak memory of a process that runs the task, without mapped files, within a factor of two.

        A task that cannot fit is refused. The default covers the interpreter, its imports and a few arrays by cell.
        """
        return 100_000_000 + 100 * dataset.n_cells

    @classmethod
    def from_arguments(cls, dataset: Dataset, **arguments: Any) -> Task:
        """Build the task for a command or a Python call. Pages never call this, so an override may read user paths."""
        return cls(**arguments)

    # Parameters

    @classmethod
    def from_stored_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Return the task that computed a result with these `parameters`."""
        return cls(**{**cls.implied_parameters, **parameters})

    @classmethod
    def list_options(cls) -> tuple[Option, ...]:
        """Return the description of each parameter."""
        task_class: type = cls
        return list_options(task_class)

    @property
    def parameters(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def result_parameters(self) -> dict[str, Any]:
        """The parameters that define the result, and that are stored with it."""
        parameters = self.parameters
        return {option.name: parameters[option.name] for option in self.list_options() if option.defines_result}

    def derive_task[TaskT: Task](self, task_class: type[TaskT], **changes: Any) -> TaskT:
        """Return a `task_class` with the parameters that it has in common with this task, updated by `changes`."""
        names = {option.name for option in task_class.list_options()}
        return task_class(**{name: value for name, value in self.parameters.items() if name in names} | changes)

    @classmethod
    def get_dataset_references(cls, parameters: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the names or ids of the other datasets in `parameters`, by option name, without validating them."""
        return {
            option.name: [value] if isinstance(value, str) else list(value)
            for option in cls.list_options()
            if option.refers_to == "dataset" and (value := parameters.get(option.name))
        }

    def resolve_defaults(self, dataset: Dataset) -> Self:
        """Return the task with a value for each unset option whose default depends on whether `dataset` is denoised.

        The key, the stored parameters and the methods text are all those of the returned task.
        """
        unset_defaults = {
            option.name: option.dataset_defaults
            for option in self.list_options()
            if option.dataset_defaults and getattr(self, option.name) is None
        }
        if not unset_defaults:
            return self
        is_denoised = dataset.get_layers_result() is not None
        changes = {name: values.denoised if is_denoised else values.raw for name, values in unset_defaults.items()}
        return replace(self, **changes)

    def resolve_datasets(self, library: Catalog) -> Self:
        """Return the task with other datasets named by id, so that renaming one while the task runs has no effect."""
        changes: dict[str, Any] = {
            option_name: ids[0] if isinstance(getattr(self, option_name), str) else ids
            for option_name, ids in self._get_dataset_ids(library).items()
        }
        return replace(self, **changes)

    def list_other_datasets(self, dataset: Dataset) -> list[Dataset]:
        """Return the latest snapshot of each dataset that the parameters name, except `dataset` itself."""
        dataset_ids = chain.from_iterable(self._get_dataset_ids(dataset.library).values())
        return [dataset.library.dataset(dataset_id) for dataset_id in dataset_ids if dataset_id != dataset.id]

    def _get_dataset_ids(self, library: Catalog) -> dict[str, list[str]]:
        references = self.get_dataset_references(self.parameters)
        return {option_name: [library.dataset(name).id for name in names] for option_name, names in references.items()}

    # Cache key

    def get_identity(self, dataset: Dataset) -> list[Any]:
        """Return the task's name, version, dataset, parameters and cell filter, with all datasets named by id."""
        parameters = self.result_parameters | self._get_dataset_ids(dataset.library)
        if all(parameters[name] == value for name, value in self.implied_parameters.items()):
            parameters = {name: value for name, value in parameters.items() if name not in self.implied_parameters}
        return [self.name, self.version, dataset.id, parameters, *filter(None, [dataset.filter_fingerprint])]

    def list_input_fingerprints(self, dataset: Dataset) -> list[str]:
        inputs = self.get_inputs(dataset)
        fingerprints = ["none" if task_input is None else task_input.fingerprint for task_input in inputs]
        # A task that reads a layer may write the names of its genes, or match them between datasets. It need not
        # declare them as an input.
        if any(isinstance(item, Layer) for item in inputs):
            other_datasets = self.list_other_datasets(dataset)
            sources = [dataset, *other_datasets] if other_datasets or self.provides.follows_gene_names else []
            fingerprints += filter(None, (source.manifest.gene_table for source in sources))
        return fingerprints

    def compute_key(self, dataset: Dataset) -> str:
        """Return the key of the result. It is defined only when `get_dependencies` is empty."""
        return self.list_valid_keys(dataset)[0]

    def list_valid_keys(self, dataset: Dataset) -> list[str]:
        """Return the key of the result, followed by its keys in `valid_earlier_versions`."""
        task = self.resolve_defaults(dataset)
        (name, version, *identity), fingerprints = task.get_identity(dataset), task.list_input_fingerprints(dataset)
        versions = version, *self.valid_earlier_versions
        return [compute_digest([name, valid_version, *identity], fingerprints) for valid_version in versions]
