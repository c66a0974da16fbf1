"""The base class of the tasks that write a file for download from the dashboard."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output
from nichelens.data.export.output_paths import resolve_bundle_path
from nichelens.data.library import Library
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory import check_memory
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.task import Task, TaskInput


@dataclass(frozen=True)
class _ManifestInput:
    """The task input that represents the dataset's settings and metadata columns."""

    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class ExportTask(Task):
    """A task whose result is one file, which depends on the whole state of the dataset.

    Attributes
    ----------
    file_name
        The name of the file in the result's directory.
    content_name
        What the name of the download says after that of the dataset, or "".
    """

    file_name: ClassVar[str]
    content_name: ClassVar[str] = ""

    def write_export(self, dataset: Dataset, target: Path, progress: Progress) -> list[str]:
        """Write the export to `target` atomically, and return notes for the user."""
        raise NotImplementedError

    def write_bundle(self, dataset: Dataset, path: Path, progress: Progress, *, overwrite: bool) -> list[str]:
        """Validate the task and a user's `path`, which is a directory or a .zip file, and call `write_export`."""
        target = resolve_bundle_path(Library.from_dataset(dataset), path, overwrite=overwrite)
        self.validate_dataset(dataset)
        check_memory(f"{self.title} of {dataset.name}", self.estimate_memory_bytes(dataset))
        return self.write_export(dataset, target, progress)

    def list_name_parts(self) -> list[str | None]:
        """Return the parts of the download's name that follow the name of the dataset."""
        return [self.content_name, "selection" if self.parameters.get("selection") else None]

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        manifest_dict = dataset.manifest.to_dict()
        del manifest_dict["current"]  # it lists this task's result too
        results = sorted(dataset.list_current_results(), key=lambda result: result.task)
        selection = dataset.get_selection(self.parameters.get("selection"))
        return [_ManifestInput(compute_digest(manifest_dict)), selection, *results]

    def describe_methods(self, dataset: Dataset) -> str:
        return ""

    def run(self, dataset: Dataset, progress: Progress) -> Output:
        from nichelens.models.maintenance.retention import evict_exports

        evict_exports(Library.from_dataset(dataset))

        def write_file(path: Path) -> None:
            self.write_export(dataset, path, progress)

        return Output(files={self.file_name: write_file})
