"""Summaries of a dataset for the command line and the import preview: a text overview and a QC sample."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Orientation
from nichelens.data.core.scales import SCALE_TITLES
from nichelens.data.runtime.formatting import format_count, format_number, pluralize

# Enough cells for a thumbnail and for histograms, and few enough to pass between processes.
MAX_QC_SAMPLE_CELLS = 40_000


def summarize_import(imported: ImportedDataset) -> dict[str, str]:
    """Return an overview of the format, size, values, coordinates and roles, as text by heading."""
    n_cells, n_genes = imported.values.shape
    lines = {
        "Format": imported.source,
        "Size": f"{n_cells:,} {imported.observation_type}" + f" × {format_count(n_genes, 'gene')}" * (n_genes > 0),
        "Values": _describe_values(imported),
        "Coordinates": _describe_positions(imported),
    }
    if (panels := imported.gene_panel_masks) is not None:
        lines["Panels"] = (
            f"{format_count(len(panels), 'gene panel')}; {format_count(panels.all(axis=0).sum(), 'gene')} "
            f"{pluralize(panels.all(axis=0).sum(), 'is', 'are')} measured in all"
        )
    for role, column in imported.roles.to_dict().items():
        n_groups = imported.columns[column].nunique() if column else 0
        lines[role.capitalize()] = f"{column} ({format_count(n_groups, 'value')})" if column else "none"
    return lines


def _describe_values(imported: ImportedDataset) -> str:
    if imported.genes.empty:
        return "none"
    if not imported.is_counts:
        return f"not counts: {SCALE_TITLES[imported.scale]}"
    library_sizes = imported.values @ np.ones(imported.values.shape[1], np.float32)
    return f"counts, median {np.median(library_sizes):,.0f} per {imported.observation_type.removesuffix('s')}"


def _describe_positions(imported: ImportedDataset) -> str:
    if imported.positions is None:
        return "none (dissociated)"
    spans = np.nanmax(imported.positions, axis=0) - np.nanmin(imported.positions, axis=0)
    extent = " × ".join(map(format_number, spans))
    text = f"{extent} {imported.unit or 'in an unknown unit'}; y points {'down' if imported.y_down else 'up'}"
    return f"{text}; sections share one coordinate system" if imported.is_registered else text


@dataclass(frozen=True, eq=False)
class QcSample:
    """A uniform random sample of cells, for a thumbnail and QC plots. Per-cell attributes cover the sample only.

    Attributes
    ----------
    total_counts
        Library size of each cell.
    n_genes_detected
        Number of genes with a non-zero value in each cell.
    control_counts
        Control probe counts of each cell, if the dataset has them.
    sections, labels
        Each cell's section and cell type.
    positions
        Coordinates of shape (n_cells, 2) or (n_cells, 3), or None if there are none.
    y_down
        Whether the y axis points down.
    is_counts, has_expression
        Whether the values are raw counts, and whether there are any genes.
    facets
        The groups of cells that are plotted separately, if they are not the sections.
    is_predicted
        Whether `positions` were predicted by spatial mapping.
    label_colours
        The colour of each cell type, or None for the default palette.
    orientation
        The saved flips and rotations.
    """

    total_counts: np.ndarray
    n_genes_detected: np.ndarray
    control_counts: np.ndarray | None
    sections: Groups
    labels: Groups | None
    positions: np.ndarray | None
    y_down: bool
    is_counts: bool
    has_expression: bool = True
    facets: Groups | None = None
    is_predicted: bool = False
    label_colours: dict[str, str] | None = None
    orientation: Orientation = field(default_factory=dict)


def build_qc_sample(
    values: sparse.csr_array,
    *,
    control_counts: np.ndarray | None,
    sections: Groups,
    labels: Groups | None,
    positions: np.ndarray | None,
    y_down: bool,
    is_counts: bool,
    facets: Groups | None = None,
    is_predicted: bool = False,
    label_colours: dict[str, str] | None = None,
    orientation: Orientation | None = None,
) -> QcSample:
    """Sample up to `MAX_QC_SAMPLE_CELLS` rows of `values`, of shape (n_cells, n_genes), with a fixed seed.

    The keyword parameters are the attributes of `QcSample`, given for all cells.
    """
    n_cells = values.shape[0]
    cell_indices = np.sort(np.random.default_rng(0).choice(n_cells, min(n_cells, MAX_QC_SAMPLE_CELLS), replace=False))

    def sample_groups(groups: Groups) -> Groups:
        return Groups(groups.codes[cell_indices], groups.names)

    starts, ends = values.indptr[cell_indices], values.indptr[cell_indices + 1]
    return QcSample(
        total_counts=np.array([values.data[start:end].sum() for start, end in zip(starts, ends, strict=True)]),
        n_genes_detected=ends - starts,
        control_counts=None if control_counts is None else control_counts[cell_indices],
        sections=sample_groups(sections),
        labels=None if labels is None else sample_groups(labels),
        positions=None if positions is None else positions[cell_indices],
        y_down=y_down,
        is_counts=is_counts,
        has_expression=values.shape[1] > 0,
        facets=None if facets is None else sample_groups(facets),
        is_predicted=is_predicted,
        label_colours=label_colours,
        orientation=orientation or {},
    )
