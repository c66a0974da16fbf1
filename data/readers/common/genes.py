"""Gene names, gene panels, and the removal of control probes and other non-gene features."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.data.core.layers import GenePanels
from nichelens.data.readers.common.matrices import select_columns_in_place
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize

# The feature type of genes in 10x files.
GENE_FEATURE_TYPE = "Gene Expression"
# Control probe names. Seurat replaces underscores with hyphens, and R replaces hyphens with dots.
CONTROL_NAME_PATTERN = re.compile(
    r"(NegControl(Probe|Codeword)|(Unassigned|Deprecated)Codeword|Intergenic[_.-]Region|antisense|BLANK)[_.-]"
    r"|(Blank|NegPrb|Neg(ative)?Probe|Negative|SystemControl|FalseCode)[ _.-]?\d+$",
    re.IGNORECASE,
)
CONTROL_TYPE_PATTERN = re.compile("control|codeword|blank", re.IGNORECASE)
ENSEMBL_ID_PATTERN = r"ENS[A-Z]*G\d{6,}(\.\d+)?"
CONTROL_COUNTS_COLUMN = "control_counts"


def drop_control_features(dataset: RawDataset, *, keep_controls: bool = False) -> RawDataset:
    """Remove control probes and other non-gene features, and store the control counts per cell in a column.

    Parameters
    ----------
    dataset
        The input. Its matrix is overwritten to save memory, so it must not be used afterwards.
    keep_controls
        Whether to treat control probes as genes.

    Returns
    -------
    The dataset with genes only, and with notes on the removed features.
    """
    features = dataset.features
    is_control, is_other_type = _classify_features(features)
    is_control = is_control & (not keep_controls)
    is_gene = ~is_control & ~is_other_type
    if is_gene.all():
        return dataset
    if not is_gene.any():
        raise NichelensError(
            f"The matrix has control probes but no genes: {format_choices(features['symbol'][:3])}. "
            "Use --keep-controls to import them as genes."
        )

    columns, notes = dataset.columns, []
    if is_control.any():
        if CONTROL_COUNTS_COLUMN not in columns:
            columns = columns.assign(**{CONTROL_COUNTS_COLUMN: dataset.values @ is_control.astype(np.float32)})
        notes.append(
            f"Removed {format_count(is_control.sum(), 'control feature')}, such as "
            f"{features['symbol'][is_control].iloc[0]}. Their total per cell is stored in the column "
            f"{CONTROL_COUNTS_COLUMN!r}."
        )
    if is_other_type.any():
        type_names = format_choices(features["type"][is_other_type].unique())
        notes.append(
            f"Removed {format_count(is_other_type.sum(), 'feature')} that "
            f"{pluralize(is_other_type.sum(), 'is', 'are')} not gene expression: {type_names}."
        )
    panels = dataset.gene_panels
    return replace(
        dataset,
        values=select_columns_in_place(dataset.values, is_gene),
        features=features[is_gene].reset_index(drop=True),
        columns=columns,
        gene_panels=panels and GenePanels(panels.is_measured[:, is_gene], panels.cell_panel_indices),
    ).with_notes(*notes)


def _classify_features(features: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the control probes and of the features of other non-gene types, such as proteins."""
    # Names are checked even if there are types, because some converters label every feature "Gene Expression".
    is_control = np.array([bool(CONTROL_NAME_PATTERN.match(symbol)) for symbol in features["symbol"]], bool)
    is_other_type = np.zeros(len(features), bool)
    if "type" in features and (features["type"] == GENE_FEATURE_TYPE).any():
        is_control |= features["type"].str.contains(CONTROL_TYPE_PATTERN).to_numpy(bool)
        is_other_type = (features["type"] != GENE_FEATURE_TYPE).to_numpy() & ~is_control
    return is_control, is_other_type


def build_gene_table(features: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the columns `name`, `symbol` and `id`.

    The name is the symbol, or `SYMBOL (id)` if the symbol is duplicated. Letter case is preserved.
    """
    has_id_as_symbol = (features["id"] == "") & features["symbol"].str.fullmatch(ENSEMBL_ID_PATTERN)
    ids = features["id"].mask(has_id_as_symbol, features["symbol"])
    symbols = features["symbol"].mask(features["symbol"] == "", ids).replace("", "unnamed")
    names = symbols.mask(symbols.duplicated(keep=False) & (ids != ""), symbols + " (" + ids + ")")
    return pd.DataFrame({"name": make_names_unique(names), "symbol": symbols, "id": ids})


def make_names_unique(names: pd.Series, separator: str = " #") -> pd.Series:
    """Append a counter to duplicated names, so that `a, a` becomes `a, a #2`."""
    while (is_duplicate := names.duplicated()).any():
        names = names.mask(is_duplicate, names + separator + (names.groupby(names).cumcount() + 1).astype(str))
    return names


def intersect_gene_panels(first: GenePanels, second: GenePanels) -> GenePanels:
    """Return panels in which a gene is measured in a cell only if both `first` and `second` measure it there."""
    n_second_panels = len(second.is_measured)
    pair_codes = first.cell_panel_indices.astype(np.int64) * n_second_panels + second.cell_panel_indices
    unique_pairs, cell_panel_indices = np.unique(pair_codes, return_inverse=True)
    first_indices, second_indices = np.divmod(unique_pairs, n_second_panels)
    is_measured = first.is_measured[first_indices] & second.is_measured[second_indices]
    return GenePanels(is_measured, cell_panel_indices.astype(np.int32))
