"""The validated in-memory dataset that the import pipeline produces and `Library.add_dataset` stores."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec import field as stored_field
from scipy import sparse

from nichelens.data.core.manifest import ObservationType, Orientation, Roles
from nichelens.data.core.scales import ValueScale, detect_scale


class ImportedSource(Struct, frozen=True, kw_only=True):
    """One source's matrix, the range of the imported cells that it supplied, and `ImportOptions.positions`."""

    path: str = stored_field(name="path")
    first_cell: int = stored_field(name="first_cell")
    n_cells: int = stored_field(name="n_cells")
    positions: str | None = stored_field(default=None, name="positions")


@dataclass(frozen=True, eq=False)
class ImportedDataset:
    """A dataset that is ready to be stored in the library.

    Attributes
    ----------
    values
        The expression matrix, shape (n_cells, n_genes).
    is_counts
        Whether `values` are raw counts.
    genes
        One row per gene, with the string columns `name` (unique, displayed), `symbol` and `id` ("" if unknown).
    cell_ids
        Unique string ids.
    columns
        Cell metadata, one row per cell. Categorical columns can group cells.
    roles
        The columns that hold the section, replicate, condition and cell type label.
    positions
        The coordinates, shape (n_cells, 2 or 3), or None for dissociated cells.
    unit
        Unit of `positions`: "µm", or None if unknown.
    y_down
        Whether the y axis points down, as in an image.
    is_registered
        Whether all sections share one coordinate system.
    embeddings
        Arrays with one row per cell, by name.
    gene_panel_masks
        Whether each panel measures each gene, shape (n_panels, n_genes). None if every cell has all genes measured.
    cell_panel_indices
        Each cell's row index in `gene_panel_masks`, shape (n_cells,).
    source
        Display name of the file format.
    notes
        Messages for the user on what the import detected and assumed.
    orientation
        Flips and rotations by layout kind, if the file is a Nichelens export.
    is_simulated
        Whether the data are simulated.
    observation_type
        Whether the rows are cells, or spots or bins that can contain several cells.
    stated_scale
        Value scale of data that are not counts, or None to detect it from `values`.
    missing_labels
        The user's overrides: for each label value, whether it means "unlabelled".
    um_per_file_unit
        Factor by which the file's coordinates were multiplied, or None if it differs between sections.
    source_paths
        The files and Zarr stores that were read. Commands refuse to overwrite them.
    sources
        The sources in the order of their cells, beside which images, outlines and transcripts may lie.
    zero_filled_genes
        Genes whose zeros were interpreted as "not measured" in some cells.
    """

    values: sparse.csr_array
    is_counts: bool
    genes: pd.DataFrame
    cell_ids: pd.Index
    columns: pd.DataFrame
    roles: Roles = field(default_factory=Roles)
    positions: np.ndarray | None = None
    unit: str | None = None
    y_down: bool = False
    is_registered: bool = False
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    gene_panel_masks: np.ndarray | None = None
    cell_panel_indices: np.ndarray | None = None
    source: str = ""
    notes: tuple[str, ...] = ()
    orientation: dict[str, Orientation] = field(default_factory=dict)
    is_simulated: bool = False
    observation_type: ObservationType = "cells"
    stated_scale: ValueScale | None = None
    missing_labels: dict[str, bool] = field(default_factory=dict)
    colours: dict[str, dict[str, str]] = field(default_factory=dict)  # that a user chose, by column and group
    um_per_file_unit: float | None = 1.0
    source_paths: tuple[str, ...] = ()
    sources: tuple[ImportedSource, ...] = ()
    zero_filled_genes: tuple[str, ...] = ()

    @property
    def scale(self) -> ValueScale:
        """The value scale of `values`."""
        return "counts" if self.is_counts else self.stated_scale or detect_scale(self.values).scale
