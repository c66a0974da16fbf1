"""The controls that order the cells of the gallery."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.pages.explore.variables import COLUMN_PREFIX
from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError

RANDOM_HELP = "A random order shows typical cells. A sorted one starts with the extremes."
DIRECTIONS = {"descending": "Highest first", "ascending": "Lowest first"}


@dataclass(frozen=True, eq=False)
class CellOrder:
    """A seeded random order or, with `values`, a sorted one in which ties are random and missing values are last."""

    seed: int
    title: str = ""
    values: np.ndarray | None = None
    direction: str = "descending"

    @property
    def description(self) -> str:
        return f"by {self.title}, {DIRECTIONS[self.direction].lower()}" if self.title else "in random order"

    def list_first_cells(self, mask: np.ndarray, max_count: int) -> np.ndarray:
        """Return the indices of the first `max_count` of the cells in `mask`."""
        permutation = _permute_cells(len(mask), self.seed)
        cell_indices = permutation[mask[permutation]]
        if self.values is None:
            return cell_indices[:max_count]
        keys = self.values[cell_indices] * (-1 if self.direction == "descending" else 1)
        keys = np.where(np.isnan(keys), np.inf, keys)
        last_rank = min(max_count, len(keys)) - 1
        candidates = np.flatnonzero(keys <= np.partition(keys, last_rank)[last_rank])
        return cell_indices[candidates[np.argsort(keys[candidates], stable=True)[:max_count]]]

    def tabulate_values(self, cell_indices: np.ndarray) -> dict[str, np.ndarray]:
        return {} if self.values is None else {f"sorted by {self.title}": self.values[cell_indices]}


@lru_cache(maxsize=4)
def _permute_cells(n_cells: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(n_cells).astype(np.int32)


def add_order_controls(context: RequestContext, gene_indices: list[int]) -> CellOrder:
    controls, variables = context.controls, _list_variables(context.dataset, gene_indices)
    choices = {"": "Random"} | {name: title for name, (title, _) in variables.items()}
    name = controls.add_select("order", "Order", choices, help=RANDOM_HELP, allow_radio=False)
    if name:
        title, read_values = variables[name]
        if name.startswith(COLUMN_PREFIX) and (source_task := context.dataset.get_column(title).source_task):
            context.results.pinned_tasks.add(source_task)
        return CellOrder(0, title, read_values(), controls.add_select("direction", "Direction", DIRECTIONS))
    seed = controls.add_number_input("seed", "Seed", 0, is_integer=True)
    if seed < 0 or seed != int(seed):
        raise NichelensError(f"“Seed” must be a whole number from 0, not {seed:g}.")
    return CellOrder(int(seed))


def _list_variables(dataset: Dataset, gene_indices: list[int]) -> dict[str, tuple[str, Callable[[], np.ndarray]]]:
    """Return the title of each variable and the function that reads it, by its value in the URL."""
    variables: dict[str, tuple[str, Callable[[], np.ndarray]]] = {}
    for index in gene_indices:
        key, name = dataset.genes["name"].iloc[index], dataset.gene_display_names[index]
        variables[f"raw:{key}"] = f"{name}, raw", partial(dataset.sparse_layer().get_gene_values, index)
        if dataset.get_layers_result():
            corrected_layer = dataset.sparse_layer("corrected")
            variables[f"corrected:{key}"] = f"{name}, corrected", partial(corrected_layer.get_gene_values, index)
            variables[f"removed:{key}"] = f"{name}, removed", partial(_compute_removed_counts, dataset, index)
    if dataset.has_expression:
        variables["total"] = "Total counts", lambda: dataset.sparse_layer().cell_totals
    return variables | {
        COLUMN_PREFIX + name: (name, partial(getattr, column, "numeric_values"))
        for name, column in dataset.columns.items()
        if column.kind == "number"
    }


def _compute_removed_counts(dataset: Dataset, gene_index: int) -> np.ndarray:
    raw_counts = dataset.sparse_layer().get_gene_values(gene_index)
    return raw_counts - dataset.sparse_layer("corrected").get_gene_values(gene_index)
