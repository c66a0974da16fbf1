"""Tables that compare marker gene expression before and after denoising."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nichelens.models.metrics.marker_specificity import (
    MarkerSet,
    call_positive_cells,
    compute_cosine_similarity,
    compute_double_positive_rates,
)

N_TRUE_FRACTION_BINS = 5
MIN_ON_TARGET_EXPRESSION = 0.5  # a cell type expresses a marker if it has this fraction of the highest type mean
MIN_REFERENCE_TYPE_CELLS = 20  # a smaller cell type is too noisy to define the highest mean
ALL_CELLS = slice(None)


class MarkerEvaluation:
    """Marker expression in a sample of cells, from which the denoising QC tables are built.

    The stored columns `kept_share`, `removed_share` and `true_share` hold the retained, removed and true fractions.

    Parameters
    ----------
    markers
        The marker genes and their pairs.
    marker_names
        The gene names. Shape (n_markers,).
    normalized_layers
        The values, normalized by library size, for each layer name. It must include "raw". Shape (n_cells, n_markers).
    raw_counts, corrected_counts
        The counts without normalization. Shape (n_cells, n_markers).
    label_codes
        The cell type of each cell, or -1. Shape (n_cells,).
    """

    def __init__(
        self,
        markers: MarkerSet,
        marker_names: np.ndarray,
        normalized_layers: Mapping[str, np.ndarray],
        raw_counts: np.ndarray,
        corrected_counts: np.ndarray,
        label_codes: np.ndarray,
    ) -> None:
        self._markers, self._marker_names, self._layers = markers, marker_names, normalized_layers
        self._raw_counts, self._corrected_counts = raw_counts, corrected_counts
        self._marker_types = np.array(markers.type_names, object)[markers.type_codes]
        self._is_positive = {layer: call_positive_cells(values) for layer, values in normalized_layers.items()}
        self._is_on_target = _find_on_target_cells(normalized_layers["raw"], label_codes)
        self._is_off_target = ~self._is_on_target & (label_codes >= 0)[:, None]

    def build_pair_table(self, rows: np.ndarray | slice = ALL_CELLS) -> pd.DataFrame:
        """Return the double-positive rate of each exclusive or co-expressed pair, with one column per layer."""
        first_indices, second_indices = np.nonzero(self._markers.is_exclusive | self._markers.is_coexpressed)
        pair_columns = {
            "gene_a": self._marker_names[first_indices],
            "gene_b": self._marker_names[second_indices],
            "type_a": self._marker_types[first_indices],
            "type_b": self._marker_types[second_indices],
            "kind": np.where(self._markers.is_exclusive[first_indices, second_indices], "exclusive", "co-expressed"),
        }
        rates = {
            layer: compute_double_positive_rates(is_positive[rows])[first_indices, second_indices]
            for layer, is_positive in self._is_positive.items()
        }
        return pd.DataFrame(pair_columns | rates)

    def build_retention_table(self, rows: np.ndarray | slice = ALL_CELLS) -> pd.DataFrame:
        """Return each marker's fractions of on-target counts retained and of off-target counts removed."""

        def compute_retained_fractions(mask: np.ndarray) -> np.ndarray:
            raw_totals = (self._raw_counts[rows] * mask[rows]).sum(axis=0)
            corrected_totals = (self._corrected_counts[rows] * mask[rows]).sum(axis=0)
            return corrected_totals / np.where(raw_totals > 0, raw_totals, np.nan)

        return pd.DataFrame(
            {
                "gene": self._marker_names,
                "type": self._marker_types,
                "kept_share": compute_retained_fractions(self._is_on_target),
                "removed_share": 1 - compute_retained_fractions(self._is_off_target),
            }
        )

    def build_bin_table(self, true_fractions: np.ndarray) -> pd.DataFrame:
        """Return the mean pair rates and retention within quantile bins of `true_fractions`, of shape (n_cells,)."""
        n_bins, bin_tables = min(N_TRUE_FRACTION_BINS, len(true_fractions)), []
        for rows in np.array_split(np.argsort(true_fractions, kind="stable"), n_bins):
            mean_rates = self.build_pair_table(rows).groupby("kind")[list(self._layers)].mean().reset_index()
            retention = self.build_retention_table(rows)[["kept_share", "removed_share"]].mean()
            bin_tables.append(mean_rates.assign(true_share=true_fractions[rows].mean(), n_cells=len(rows), **retention))
        return pd.concat(bin_tables)

    def build_similarity_table(self) -> pd.DataFrame:
        """Return the cosine similarity between the summed markers of cell types `a` and `b`, per layer."""
        type_names = np.array(self._markers.type_names)
        n_types = len(type_names)
        one_hot = np.eye(n_types, dtype=np.float32)[self._markers.type_codes]
        similarities = {
            layer: compute_cosine_similarity(values @ one_hot).ravel() for layer, values in self._layers.items()
        }
        return pd.DataFrame({"a": np.repeat(type_names, n_types), "b": np.tile(type_names, n_types), **similarities})


def _find_on_target_cells(values: np.ndarray, label_codes: np.ndarray) -> np.ndarray:
    """Return the (n_cells, n_markers) mask of the cells whose type expresses the marker."""
    is_labelled = label_codes >= 0
    type_means = pd.DataFrame(values[is_labelled]).groupby(label_codes[is_labelled]).mean()
    type_sizes = pd.Series(label_codes[is_labelled]).value_counts()[type_means.index]
    highest_means = type_means[type_sizes >= min(MIN_REFERENCE_TYPE_CELLS, type_sizes.max())].max()
    is_expressed = type_means >= MIN_ON_TARGET_EXPRESSION * highest_means
    return is_expressed.reindex(label_codes, fill_value=False).to_numpy(bool)
