"""The names of the files and directories of a library."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DatasetPaths:
    """The entries of one dataset's directory, apart from its arrays."""

    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "dataset.json"

    @property
    def columns(self) -> Path:
        return self.root / "columns"

    @property
    def selections(self) -> Path:
        return self.root / "selections"

    @property
    def filters(self) -> Path:
        """The rules and masks of every cell filter that the dataset has had, to which links and results refer."""
        return self.root / "filters"

    @property
    def subsets(self) -> Path:
        """A cache of the expression matrices of the cells that pass a filter."""
        return self.root / "subsets"

    @property
    def orientations(self) -> Path:
        """The former orientations of the sections, to which the zoom of a link may refer."""
        return self.root / "orientations"

    @property
    def regions(self) -> Path:
        """The outlines of every version of the named regions, to which the history and pins may refer."""
        return self.root / "regions"

    @property
    def attachments(self) -> Path:
        """One directory for each attached image, set of outlines or set of transcripts."""
        return self.root / "attachments"

    @property
    def spot_tables(self) -> Path:
        return self.root / "spots"

    @property
    def deletion_time(self) -> Path:
        """The JSON file that holds the time at which the dataset was moved to the trash."""
        return self.root / "deleted.json"

    def get_region_file(self, version: str) -> Path:
        return self.regions / f"{version}.parquet"

    def get_planes_file(self, fingerprint: str) -> Path:
        """Return the file with the plane of each cell at the time when some regions were stored."""
        return self.regions / f"{fingerprint}.npy"

    def get_column_file(self, fingerprint: str) -> Path:
        return self.columns / f"{fingerprint}.parquet"


@dataclass(frozen=True)
class LibraryPaths:
    """The top-level entries of a library. Other files in `root` belong to the user and are never changed."""

    root: Path

    @property
    def marker(self) -> Path:
        """The JSON file that holds the library's format version."""
        return self.root / "library.json"

    @property
    def slurm_settings(self) -> Path:
        return self.root / "slurm.json"

    @property
    def accounts(self) -> Path:
        return self.root / "accounts"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def datasets(self) -> Path:
        return self.root / "datasets"

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    @property
    def quarantine(self) -> Path:
        """The corrupt entries that `nichelens check --repair` moved out of use."""
        return self.root / "damaged"

    @property
    def resources(self) -> Path:
        return self.root / "resources"

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def stories(self) -> Path:
        return self.root / "stories"

    @property
    def trash(self) -> Path:
        """The deleted datasets, which can still be restored."""
        return self.root / "deleted"

    @property
    def uploads(self) -> Path:
        return self.root / "uploads"

    def list_entries(self) -> list[Path]:
        """Return the path of every top-level entry, whether it exists or not."""
        return [getattr(self, name) for name, member in vars(LibraryPaths).items() if isinstance(member, property)]

    def get_dataset_paths(self, dataset_id: str, *, is_deleted: bool = False) -> DatasetPaths:
        return DatasetPaths((self.trash if is_deleted else self.datasets) / dataset_id)

    def get_lock_file(self, name: str) -> Path:
        return self.locks / f"{name}.lock"
