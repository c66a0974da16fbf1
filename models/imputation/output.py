"""The stored output of an imputation, and the constants that describe it without loading the model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.outputs import array_field, info_field, table_field
from nichelens.data.core.standard_outputs import ImputedGenesOutput
from nichelens.models.alignment.agreement import Agreement

AGREEMENT_COLUMN = "imputation_agreement"  # each cell's `Agreement.score`
MAX_FACTORS = 100
MAX_TRAINING_CELLS = 30_000  # of the reference
MIN_QUERY_CELLS = 30
N_FOLDS = 5
MAP_CELLS = 30  # the size of the neighbourhoods whose means are compared as maps


@dataclass(frozen=True, kw_only=True)
class ImputeOutput(ImputedGenesOutput):
    """The imputed genes, with their validation on held-out panel genes.

    Attributes
    ----------
    validation_table
        One row per held-out gene: its name in the query (`gene`), `expected_r`, and the observed `cell_r` and `map_r`.
    validation_cells
        The indices of the cells on which the genes were validated.
    validation_values
        The predictions of the held-out genes in those cells, of shape (n_held_out_genes, n_validation_cells).
    agreement
        How well the two datasets agree after their alignment.
    kernel_fraction, spatial_fraction
        The blend that the validation selected.
    """

    validation_table: pd.DataFrame = table_field("validation")
    validation_cells: np.ndarray = array_field("validation_cells")
    validation_values: np.ndarray = array_field("validation_values")
    agreement: Agreement = info_field("agreement")
    n_shared_genes: int = info_field("n_shared_genes")
    kernel_fraction: float = info_field("kernel_fraction")
    spatial_fraction: float = info_field("spatial_fraction")
