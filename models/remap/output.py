"""The stored output of the `locate` task. Does not import torch, so pages can read it."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.outputs import array_field, info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.core.standard_outputs import LayoutOutput, VerdictLevel
from nichelens.models.alignment.agreement import Agreement
from nichelens.models.metrics.spatial_mapping import SupportLevel

UNCERTAINTY_COLUMN = "remap_uncertainty"
NOVELTY_COLUMN = "remap_unlike_reference"
AGREEMENT_COLUMN, PRECISION_COLUMN, VERDICT_COLUMN = "remap_agreement", "remap_precision", "remap_verdict"
SECTION_COLUMN = "remap_reference_section"
PAIRING_INDEX_COLUMN = "panel"  # the stored name of the gene table's column of pairing indices


class PairingVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict on the query cells of one pairing.

    Attributes
    ----------
    precision
        The factor by which a typical cell's posterior narrows down its tile, relative to a random placement: the
        exponential of their mean Kullback-Leibler divergence. None for a method without a posterior.
    reasons
        Sentences that give the evidence for `level`.
    """

    level: VerdictLevel = msgspec.field(name="level")
    agreement: Agreement = msgspec.field(name="agreement")
    precision: float | None = msgspec.field(name="precision")
    reasons: list[str] = msgspec.field(name="reasons")


class PairingSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The description of one pairing's model and of the query cells that it mapped.

    The stored keys, given by `msgspec.field(name=...)`, differ from the attribute names and must not change.

    Attributes
    ----------
    name
        The display name, which is unique within a result.
    group
        The value of the `pair_by` column.
    n_cells, novel_fraction
        The number of mapped query cells, and the fraction of them that are flagged as unlike the reference.
    n_reference_genes, n_shared_genes, n_model_genes
        The numbers of genes in the smallest reference, shared with the query, and used by the model.
    n_missing_genes
        For a reused model, the number of its genes that the query lacks.
    gene_match_description
        How many genes were matched by which rule.
    constant_z
        The z coordinate of a flat 3D reference, which was fitted in 2D.
    held_out_correlation
        The Pearson correlation of true and predicted pair distances among held-out cells, or 0 if it is undefined.
    support_level, verdict
        The rating of the held-out cells, and that of the query's cells. None before version 0.6.0.

    See `TrainingResult`, `PlatformEffect` and `Prediction` for the other attributes.
    """

    name: str = msgspec.field(name="name")
    group: str = msgspec.field(name="value")
    n_cells: int = msgspec.field(name="cells")
    novel_fraction: float = msgspec.field(name="unlike_share")
    is_distance_based: bool = msgspec.field(name="by_distances")

    reference_ids: list[str] = msgspec.field(name="references")
    n_reference_cells: int = msgspec.field(name="reference_cells")
    n_input_systems: int = msgspec.field(name="captures")
    coordinate_system_names: tuple[str, ...] = msgspec.field(name="frames")
    constant_z: float | None = msgspec.field(name="height")
    has_split_spots: bool = msgspec.field(name="from_spots")

    n_reference_genes: int = msgspec.field(name="reference_genes")
    n_shared_genes: int = msgspec.field(name="shared_genes")
    n_model_genes: int = msgspec.field(name="genes")
    n_missing_genes: int | None = msgspec.field(default=None, name="absent_genes")
    gene_match_description: str = msgspec.field(name="matched_by")
    species_warning: str | None = msgspec.field(name="species_warning")

    log_efficiency_std: float = msgspec.field(name="platform_spread")
    depth_ratio: float = msgspec.field(name="depth_ratio")
    n_tiles: int | None = msgspec.field(default=None, name="tiles")
    n_refinement_rounds: int | None = msgspec.field(default=None, name="refinement_rounds")
    held_out_correlation: float = msgspec.field(name="held_out_r")
    support_level: SupportLevel | None = msgspec.field(default=None, name="support")
    verdict: PairingVerdict | None = msgspec.field(default=None, name="verdict")


@dataclass(frozen=True, kw_only=True)
class LocateOutput(LayoutOutput):
    """A predicted layout with one facet per pairing. Each pairing's model and validation set are in `files`.

    Some stored keys differ from the attribute names: "panels" holds the pairings.

    Attributes
    ----------
    cell_table
        The columns that this module names, for every query cell; `SECTION_COLUMN` only if sections lie side by side.
        Before version 0.6.0, only `UNCERTAINTY_COLUMN` and `NOVELTY_COLUMN`.
    gene_table
        The genes of each pairing's model, in the model's order, with `PAIRING_INDEX_COLUMN`.
    tile_centres
        The tiles of all pairings, concatenated. Shape (n_tiles, n_axes). None if no model predicts tiles.
    top_tile_indices, top_tile_probabilities
        Each cell's most probable tiles, in descending order and padded with zero probabilities. Shape (n_cells, k).
    """

    cell_table: pd.DataFrame = table_field(CELL_TABLE, is_main=True)
    gene_table: pd.DataFrame = table_field("genes")
    pairings: list[PairingSummary] = info_field("panels")
    tile_centres: np.ndarray | None = array_field("tile_centres", default=None)
    top_tile_indices: np.ndarray | None = array_field("top_tiles", default=None)
    top_tile_probabilities: np.ndarray | None = array_field("top_probabilities", default=None)

    @property
    def reference_ids(self) -> list[str]:
        """The ids of the datasets on which the models were trained, without duplicates."""
        return list(dict.fromkeys(dataset_id for pairing in self.pairings for dataset_id in pairing.reference_ids))

    def get_model_genes(self) -> dict[str, pd.DataFrame]:
        """Return the gene table of each pairing's model by the name of its group."""
        tables = self.gene_table.groupby(PAIRING_INDEX_COLUMN)
        return {pairing.group: tables.get_group(index) for index, pairing in enumerate(self.pairings)}
