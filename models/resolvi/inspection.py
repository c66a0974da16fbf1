"""The counts of one cell before and after denoising, and the neighbours that its removed counts came from."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_number
from nichelens.models.resolvi.output import COUNT_SOURCES, DENOISE_TASK_NAME, FRACTION_COLUMNS

MAX_TOP_GENES = 3
MIN_REPORTED_COUNTS = 0.05  # a smaller expected count names no top gene and no top donor
BACKGROUND_NAME = "background"


@dataclass(frozen=True, eq=False)
class CellInspection:
    """What is known about one cell's counts. All values but the raw counts are estimates of resolVI.

    Attributes
    ----------
    cell_id
        The id of the cell.
    genes
        One row per detected gene, by decreasing count: `gene` and `raw`. With a fit, also `corrected`. With
        `neighbours`, also `from_neighbours`, `from_background`, and `top_donor`, a cell id or "background".
    fractions
        The fractions "true", "diffusion" and "background" of the counts. None without a fit or without counts.
    neighbours
        One row per neighbour that the model allows as a source, by decreasing `counts`: `cell`, `cell_type`,
        `distance` between the centroids in the unit of the positions, `counts`, their `fraction` of the counts from
        all neighbours, and `top_genes`. The index is the neighbour's in the dataset. None if there is a `problem`.
    problem
        The reason why the counts cannot be traced to neighbours, or None.
    """

    cell_id: str
    genes: pd.DataFrame
    fractions: dict[str, float] | None = None
    neighbours: pd.DataFrame | None = None
    problem: str | None = None


def find_cell_index(dataset: Dataset, cell_id: str) -> int:
    """Return the index of the cell with `cell_id`. Raise NichelensError if it is unknown or the filter excludes it."""
    if (is_match := dataset.cell_ids == cell_id).any():
        return int(is_match.argmax())
    if (dataset.unfiltered.cell_ids == cell_id).any():
        raise NichelensError(f"The cell filter of {dataset.name} excludes the cell {cell_id!r}.")
    raise NichelensError(f"{dataset.name} has no cell {cell_id!r}. Its ids look like {dataset.cell_ids[0]!r}.")


def get_type_names(dataset: Dataset, cell_indices: np.ndarray) -> list[str]:
    """Return the cell type of each of the cells, or empty strings if the dataset has no labels."""
    if dataset.label_column is None:
        return [""] * len(cell_indices)
    labels = dataset.get_labels()
    return [labels.names[code] if code >= 0 else MISSING_GROUP_NAME for code in labels.codes[cell_indices]]


def inspect_cell(dataset: Dataset, cell_index: int) -> CellInspection:
    """Return the counts of a cell and, if the dataset is denoised, their estimated sources."""
    by_cell = dataset.sparse_layer().by_cell
    entries = slice(*by_cell.indptr[cell_index : cell_index + 2])
    genes = pd.DataFrame({"gene": dataset.gene_display_names[by_cell.indices[entries]], "raw": by_cell.data[entries]})
    inspection = CellInspection(dataset.cell_ids[cell_index], genes)
    if dataset.get_layers_result():
        genes["corrected"] = dataset.sparse_layer("corrected").by_cell.data[entries]
    if (fit := dataset.get_current_result(DENOISE_TASK_NAME)) is None:
        inspection = replace(inspection, problem=f"{dataset.name} has not been denoised. Run resolVI on it first.")
    elif genes.empty:
        inspection = replace(inspection, problem=f"The cell {inspection.cell_id!r} has no counts.")
    else:
        columns = {source: fit.get_column(FRACTION_COLUMNS[source]) for source in COUNT_SOURCES}
        fractions = {source: float(column.numeric_values[cell_index]) for source, column in columns.items()}
        inspection = _add_sources(replace(inspection, fractions=fractions), dataset, cell_index)
    sorted_genes = inspection.genes.sort_values("raw", ascending=False, kind="stable", ignore_index=True)
    return replace(inspection, genes=sorted_genes)


def _add_sources(inspection: CellInspection, dataset: Dataset, cell_index: int) -> CellInspection:
    from nichelens.models.resolvi.tracing import trace_removed_counts  # it loads numba

    traced, positions = trace_removed_counts(dataset, cell_index), dataset.layout("measured").positions
    indices, counts, gene_names = traced.neighbour_indices, traced.neighbour_counts, inspection.genes["gene"].tolist()
    neighbour_ids = [dataset.cell_ids[index] for index in indices]  # `take` would concatenate all chunks of the ids
    neighbours = pd.DataFrame(
        {
            "cell": neighbour_ids,
            "cell_type": get_type_names(dataset, indices),
            "distance": np.linalg.norm(positions[indices] - positions[cell_index], axis=1),
            "counts": counts.sum(axis=1),
            "fraction": counts.sum(axis=1) / (counts.sum() or 1),
            "top_genes": [_describe_top_genes(gene_names, row) for row in counts],
        },
        indices,
    )
    source_counts = np.vstack([counts, traced.background_counts])
    top_donors = np.array([*neighbour_ids, BACKGROUND_NAME], object)[source_counts.argmax(axis=0)]
    genes = inspection.genes.assign(
        from_neighbours=counts.sum(axis=0),
        from_background=traced.background_counts,
        top_donor=np.where(source_counts.max(axis=0) >= MIN_REPORTED_COUNTS, top_donors, ""),
    )
    return replace(inspection, genes=genes, neighbours=neighbours.sort_values("counts", ascending=False, kind="stable"))


def _describe_top_genes(gene_names: list[str], counts: np.ndarray) -> str:
    """Return a text such as "Gfap 2.1, Aqp4 0.93"."""
    top_indices = np.argsort(-counts, kind="stable")[:MAX_TOP_GENES]
    return ", ".join(
        f"{gene_names[index]} {format_number(counts[index], 2)}"
        for index in top_indices
        if counts[index] >= MIN_REPORTED_COUNTS
    )
