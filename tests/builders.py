"""Build small datasets with known ground truth, and store results without running their tasks."""

import secrets

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.core.results import Provenance
from nichelens.data.library import Library
from nichelens.models.framework.registry import get_task_class


def build_imported_dataset(counts, positions=None, columns=None, genes=None, *, is_counts=True, unit="µm", **roles):
    """Return what a reader would produce for a dense or sparse count matrix. `roles` maps roles to column names."""
    n_cells, n_genes = counts.shape
    gene_names = list(genes) if genes is not None else [f"Gene{index}" for index in range(n_genes)]
    return ImportedDataset(
        values=sparse.csr_array(counts),
        is_counts=is_counts,
        genes=pd.DataFrame({"name": gene_names, "symbol": gene_names, "id": ""}),
        cell_ids=pd.Index([f"cell{index}" for index in range(n_cells)]),
        columns=pd.DataFrame(columns if columns is not None else {}, index=range(n_cells)),
        roles=Roles(**roles),
        positions=positions,
        unit=None if positions is None else unit,
    )


def simulate_striped_tissue(n_cells=1200, n_types=4, n_sections=2, seed=0, *, spatial=True, labelled=True):
    """Return a tissue in which type t fills a vertical stripe 100 µm wide and has the marker genes 5t to 5t + 4."""
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, [100 * n_types, 300], (n_cells, 2))
    type_codes = (positions[:, 0] // 100).astype(int)
    rates = np.where(np.arange(5 * n_types + 10) // 5 == type_codes[:, None], 8.0, 0.5)
    rates[:, -10:] = 1.5
    columns = {
        "sample": pd.Categorical([f"s{index}" for index in rng.integers(n_sections, size=n_cells)]),
        "cell_type": pd.Categorical([f"Type {code}" for code in type_codes]),
    }
    label = "cell_type" if labelled else None
    return build_imported_dataset(
        rng.poisson(rates), positions if spatial else None, columns, section="sample", label=label
    )


def reorder_by_gene(dataset, values):
    """Reorder `values`, which are aligned with the raw layer's `by_cell.data`, to align with its `by_gene.data`."""
    raw_matrix = dataset.sparse_layer().by_cell
    return sparse.csr_array((values, raw_matrix.indices, raw_matrix.indptr), raw_matrix.shape).tocsc().data


def store_current_result(dataset, task_name, output, key=None, **provenance):
    """Store `output` as the current result of a task without running it, and return the updated dataset."""
    library, task_class = Library.from_dataset(dataset), get_task_class(task_name)
    defaults = {"task": task_name, "dataset_id": dataset.id, "provides": task_class.provides}
    defaults["task_version"] = task_class.version
    result = library.store_result(key or secrets.token_hex(10), output, Provenance(**defaults | provenance))
    return library.make_current(dataset, result)
