"""The colours of cells in the tissue map for one row of each kind of comparison.

Each `encode_*_row` function takes the request, the comparison's result and one row of its test table.
"""

import numpy as np
import pandas as pd

from nichelens.dashboard.figures.pair_colours import get_pair_colours
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.gene_values import get_log_expression
from nichelens.dashboard.maps.colormap import (
    ColourEncoding,
    compute_default_limits,
    encode_blend,
    encode_groups,
    encode_values,
)
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups, select_groups
from nichelens.data.core.results import Result
from nichelens.data.resources.store import SUBUNIT_SEPARATOR, find_gene_indices
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput
from nichelens.models.tasks.common.region_helpers import get_region_mask
from nichelens.models.tasks.compare_abundance import MiloOutput
from nichelens.models.tasks.compare_regions import MaskedComparisonOutput
from nichelens.models.tasks.compare_spatial import CompareNiches, NicheComparisonOutput
from nichelens.models.tasks.niches import Niches, NichesOutput

EFFECT_COLORMAP = "Portland"  # a diverging colormap whose midpoint is visible in both themes

type HighlightedEncoding = tuple[ColourEncoding, np.ndarray]  # the colours, and a mask of the cells to highlight


def read_gene_expression(dataset: Dataset, gene_index: int, layer_name: str = "raw") -> tuple[np.ndarray, str]:
    """Return one gene's value in each cell, log-normalized if the layer holds counts, and a description of its unit."""
    layer = dataset.sparse_layer("corrected" if layer_name == "corrected" else "raw")
    if not layer.is_counts:
        return layer.get_gene_values(gene_index), "as imported"
    normalized = NormalizedLayer(layer, np.ones(dataset.n_cells, bool))
    return get_log_expression(normalized, gene_index), f"{layer_name}, {normalized.unit}"


def get_niche_result(context: RequestContext, comparison_result: Result) -> Result:
    """Return the niches that a niche comparison tested. They are fitted again if they were removed from the library."""
    niches_key = NicheComparisonOutput.from_result(comparison_result).niches_key
    task = CompareNiches(**comparison_result.parameters).derive_task(Niches)
    return context.library.get_result(niches_key) or context.results.get_or_compute(task)


def encode_composition_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    return _encode_cell_types(context.dataset, result, [row["label"]])


def encode_colocalization_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    return _encode_cell_types(context.dataset, result, [row["a"], row["b"]])


def encode_neighbourhood_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    return _encode_cell_types(context.dataset, result, [result.parameters["cell_type"], row["label"]])


def encode_distance_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    return _encode_cell_types(context.dataset, result, [*result.parameters["target"], row["label"]])


def encode_within_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    """Colour the cells of the row's type, and fade all cells outside the compared area."""
    encoding, _ = _encode_cell_types(context.dataset, result, [row["label"]])
    return encoding, MaskedComparisonOutput.from_result(result).cell_mask


def encode_region_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    is_inside = get_region_mask(context.dataset, row["region"])
    groups = Groups(is_inside.astype(np.int32) - 1, (row["region"],))
    return encode_groups("Region", groups, missing_label="Outside"), is_inside


def encode_domain_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    dataset, column = context.dataset, result.parameters["column"]
    groups = select_groups(dataset.get_labels(column), [row["domain"]])
    return encode_groups(column, groups, get_column_colours(dataset, column), "Other cells"), groups.codes >= 0


def encode_expression_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    """Colour the cells of the row's type by the expression of its gene."""
    dataset = context.dataset
    labels = dataset.get_labels(ComparisonOutput.from_result(result).label_column)
    cell_mask = labels.codes == labels.names.index(row["label"])
    values, unit = read_gene_expression(dataset, dataset.get_gene_index(row["gene"]))
    title = f"{row['gene']} in {row['label']} ({unit})"
    encoding = encode_values(title, values, limits=compute_default_limits(values[cell_mask]))
    return encoding.restrict_to_cells(cell_mask), cell_mask


def encode_niche_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    """Colour cells by their loading on the row's niche factor."""
    niches = NichesOutput.from_result(get_niche_result(context, result))
    loadings = np.array(niches.loadings[:, niches.factor_names.index(row["factor"])])
    return encode_values(f"Loading on niche {row['factor']}", loadings), np.isfinite(loadings)


def encode_ligand_receptor_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    """Blend the expression of the row's ligand and receptor. A homophilic pair gets one colour scale."""
    ligand_values, receptor_values = (
        _read_complex_expression(context.dataset, row[column], result.parameters["layer"])
        for column in ("ligand", "receptor")
    )
    if row["ligand"] == row["receptor"]:
        return encode_values(f"{row['ligand']} (log expression)", ligand_values), ligand_values > 0
    encoding = encode_blend(row["pair"], (row["ligand"], row["receptor"]), (ligand_values, receptor_values))
    return encoding, (ligand_values > 0) | (receptor_values > 0)


def encode_milo_row(context: RequestContext, result: Result, row: pd.Series) -> HighlightedEncoding:
    """Colour the cells in neighbourhoods of the row's cell type by the mean effect of their neighbourhoods."""
    output, n_cells = MiloOutput.from_result(result), context.dataset.n_cells
    tests = output.test_table[["neighbourhood", "label", "effect"]].dropna()
    members = output.members[tests["neighbourhood"]]
    effect_sums = np.bincount(members.ravel(), np.repeat(tests["effect"], members.shape[1]), n_cells)
    n_neighbourhoods = np.bincount(members.ravel(), minlength=n_cells)
    mean_effects = effect_sums / np.where(n_neighbourhoods > 0, n_neighbourhoods, np.nan)
    cell_mask = np.zeros(n_cells, bool)
    cell_mask[members[tests["label"] == row["label"]]] = True
    title = f"Mean log2 change of {row['label']} neighbourhoods"
    encoding = encode_values(title, mean_effects, diverging=True, colormap=EFFECT_COLORMAP)
    return encoding.restrict_to_cells(cell_mask), cell_mask


def _encode_cell_types(dataset: Dataset, result: Result, type_names: list[str]) -> HighlightedEncoding:
    """Give the cells of `type_names` their usual colours, and all other cells grey."""
    label_column = ComparisonOutput.from_result(result).label_column
    groups = select_groups(dataset.get_labels(label_column), list(dict.fromkeys(type_names)))
    colours = get_pair_colours(dataset, label_column, groups.names)
    return encode_groups("Cell type", groups, colours, missing_label="Other cells"), groups.codes >= 0


def _read_complex_expression(dataset: Dataset, name: str, layer_name: str) -> np.ndarray:
    """Return the expression of the gene `name`, or the mean over the measured subunits if it names a complex."""
    gene_indices = find_gene_indices([name], dataset.genes)
    if gene_indices[0] < 0:
        gene_indices = find_gene_indices(name.split(SUBUNIT_SEPARATOR), dataset.genes)
    subunit_values = [read_gene_expression(dataset, index, layer_name)[0] for index in gene_indices[gene_indices >= 0]]
    return np.mean(subunit_values, axis=0)
