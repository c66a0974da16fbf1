"""The outputs from which a dataset builds its corrected layers, its predicted layout and its imputed genes."""

from dataclasses import dataclass
from typing import Literal, get_args

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.outputs import Output, array_field, info_field, table_field

IMPUTATION_NOVELTY_COLUMN = "imputation_unlike_reference"

VerdictLevel = Literal["rejected", "unverified", "rough", "good"]
VERDICT_LEVELS: tuple[VerdictLevel, ...] = get_args(VerdictLevel)  # from worst to best


@dataclass(frozen=True, kw_only=True)
class LayersOutput(Output):
    """The output of a task that declares `Provides.layer_prefix`.

    The generated layer is dense, so only its decoder is stored. For a cell and a gene its value is
    `exp(decoder_hidden[cell] @ gene_weights[gene] + gene_offsets[batch_codes[cell], gene] - log_normalizer[cell])`.

    Attributes
    ----------
    corrected_values, corrected_values_by_gene
        The corrected counts, aligned with the raw layer's `by_cell.data` and `by_gene.data`.
    decoder_hidden
        The decoder's last hidden state, of shape (n_cells, n_hidden).
    gene_weights
        The decoder's output weights, of shape (n_genes, n_hidden).
    gene_offsets
        The decoder's output bias, of shape (n_batches, n_genes).
    batch_codes, log_normalizer
        Each cell's batch, and the logarithm of its softmax denominator, of shape (n_cells,).
    """

    corrected_values: np.ndarray = array_field("corrected")
    corrected_values_by_gene: np.ndarray = array_field("corrected_by_gene")
    decoder_hidden: np.ndarray = array_field("hidden")
    gene_weights: np.ndarray = array_field("gene_weights")
    gene_offsets: np.ndarray = array_field("gene_offsets")
    batch_codes: np.ndarray = array_field("batch")
    log_normalizer: np.ndarray = array_field("log_normaliser")


class LayoutVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """How far a predicted layout can be trusted. Every page, command and export that uses the layout shows it.

    Attributes
    ----------
    reasons
        Sentences that give the evidence for `level`.
    column
        The column of the cell table that holds each cell's level, with `VERDICT_LEVELS` as its categories.
    """

    level: VerdictLevel = msgspec.field(name="level")
    reasons: list[str] = msgspec.field(name="reasons")
    column: str = msgspec.field(name="column")


@dataclass(frozen=True, kw_only=True)
class LayoutOutput(Output):
    """The output of a task that declares `Provides.has_layout`.

    The stored keys differ from the attribute names: "frames" are coordinate systems, "panels" are facets, and "draws"
    are position samples.

    Attributes
    ----------
    positions
        The positions to display, of shape (n_cells, 2 or 3). A cell without a prediction has NaN.
    coordinate_system_codes, coordinate_system_names
        The coordinate system of each cell. Cells in different ones are never neighbours.
    facet_codes, facet_names
        The groups of cells that can be plotted on one pair of axes.
    section_column
        If `positions` has unrelated sections side by side within a facet, the column of the cell table that names each
        cell's section.
    unit
        "µm", or None if the unit of the positions is unknown.
    y_down
        Whether y increases downwards.
    position_samples
        Posterior samples of the positions, of shape (n_samples, n_cells, 2 or 3), over which analyses average.
    neighbour_indices, neighbour_distances
        Each cell's nearest cells, of shape (n_samples, n_cells, n_neighbours). If they are present, analyses use them,
        and `positions` is for display only.
    mean_positions
        The point estimates, with the shape of `positions`.
    is_sampled
        Whether `positions` is a posterior sample. Otherwise it holds the point estimates.
    verdict
        None if the layout was not judged.
    """

    positions: np.ndarray = array_field("positions")
    coordinate_system_codes: np.ndarray = array_field("frames")
    coordinate_system_names: tuple[str, ...] = info_field("frame_names")
    facet_codes: np.ndarray = array_field("panels")
    facet_names: tuple[str, ...] = info_field("panel_names")
    section_column: str | None = info_field("section_column", default=None)
    unit: str | None = info_field("unit")
    y_down: bool = info_field("y_down")
    position_samples: np.ndarray | None = array_field("draws", default=None)
    neighbour_indices: np.ndarray | None = array_field("neighbour_indices", default=None)
    neighbour_distances: np.ndarray | None = array_field("neighbour_distances", default=None)
    mean_positions: np.ndarray | None = array_field("mean_positions", default=None)
    is_sampled: bool = info_field("is_sampled", default=False)
    verdict: LayoutVerdict | None = info_field("verdict", default=None)


@dataclass(frozen=True, kw_only=True)
class ImputedGenesOutput(Output):
    """The output of a task that declares `Provides.has_imputed_genes`.

    The matrix is dense, so only its factors are stored. For a cell and a gene its log-normalized value is
    `max(cell_factors[cell] @ gene_loadings[gene] + gene_means[gene], 0)`.

    Attributes
    ----------
    gene_table
        One row per gene: `name`, `symbol`, `id`, and `expected_r`, its expected correlation with a measurement.
    cell_table
        Has the boolean column `IMPUTATION_NOVELTY_COLUMN`.
    cell_factors
        Shape (n_cells, n_factors). A cell without a prediction has NaN.
    gene_loadings, gene_means
        Shapes (n_genes, n_factors) and (n_genes,).
    reference_name
        The name that the reference had. The output does not depend on that dataset otherwise.
    """

    gene_table: pd.DataFrame = table_field("genes", is_main=True)
    cell_table: pd.DataFrame = table_field("cells")
    cell_factors: np.ndarray = array_field("cell_factors")
    gene_loadings: np.ndarray = array_field("gene_loadings")
    gene_means: np.ndarray = array_field("gene_means")
    reference_name: str = info_field("reference_name")
