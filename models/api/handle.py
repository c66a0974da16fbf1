"""What all methods of `Atlas` share: the identity of a dataset, and the conversion of arguments."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.models.api.masks import select_cells
from nichelens.models.framework.options import ReferenceKind
from nichelens.models.framework.registry import get_task_class


@dataclass(frozen=True, repr=False)
class DatasetHandle:
    """The base of the classes from which `Atlas` inherits its methods."""

    library: Library = field(compare=False)
    id: str
    quiet: bool = field(default=False, compare=False)

    @property
    def dataset(self) -> Dataset:
        """A snapshot whose layers, layouts and columns are read-only and memory-mapped."""
        return self.library.dataset(self.id)

    def select(self, mask: ArrayLike) -> str:
        """Store a set of cells for use as a `selection` option.

        Parameters
        ----------
        mask
            One boolean per passing or per imported cell. A Series is aligned by cell id, and anything else by position.

        Returns
        -------
        The id of the selection.
        """
        return select_cells(self.dataset, mask)

    def _convert_options(self, task_name: str, options: dict[str, object]) -> dict[str, Any]:
        """Check the names in `options`, and convert their values to those that a task stores."""
        declared = {option.name: option for option in get_task_class(task_name).list_options()}
        if unknown_names := [name for name in options if name not in declared]:
            raise NichelensError(f"{task_name} has no option {unknown_names[0]!r}. It has {', '.join(declared)}.")
        if missing_names := [name for name, option in declared.items() if option.required and name not in options]:
            raise NichelensError(
                f"{task_name} needs {format_choices(missing_names)}. {declared[missing_names[0]].help}"
            )
        return {name: self._convert_value(name, value, declared[name].refers_to) for name, value in options.items()}

    def _convert_value(self, name: str, value: Any, refers_to: ReferenceKind | None) -> Any:
        if refers_to == "selection" and not isinstance(value, str | None):
            return self.select(value)
        match value:
            case list() | tuple():
                return [self._convert_value(name, item, refers_to) for item in value]
            case DatasetHandle() if value.library.directory != self.library.directory:
                raise NichelensError(f"{name}={value.dataset.name!r} is in another library. Add it to this one.")
            case DatasetHandle():
                return value.dataset.name
            case Result():
                return value.key
            case Path():
                return str(value)
        if refers_to == "dataset" and not isinstance(value, str | None):
            raise NichelensError(
                f"{name} must be an Atlas or the name of a dataset. "
                f"Add that {type(value).__name__} to the workspace first, and pass what `add` returns."
            )
        return value
