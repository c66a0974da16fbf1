"""Inference of the role of a count table's field (a column or a row) from its values.

Magnitude alone is never decisive, since one highly expressed gene can exceed all others. Each rule tests for a property
that expression values do not have, and is disabled if most of the table has that property.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from nichelens.data.readers.inference.field_names import has_gene_spelling, is_intensity_name, is_symbol_like
from nichelens.data.readers.inference.field_patterns import (
    MIN_DISTRIBUTION_COUNT,
    MIN_LARGE_SAMPLE_COUNT,
    MIN_OBSERVATION_COUNT,
    has_thousands_separators,
    is_categorical_code,
    is_serial,
    is_unfiltered_sum,
    is_uniform,
)
from nichelens.data.readers.inference.field_table import EDGE_FIELD_COUNT, FieldTable

# Fractional fields among counts, or integer fields among fractional values, are metadata only if there are at most
# this many of them, and they form at most this many runs between the genes.
MAX_ATYPICAL_FIELD_COUNT = 40
MAX_INNER_RUN_COUNT = 2

# Up to MAX_DETACHED_COUNT fields are metadata if MIN_SEPARATING_COUNT metadata fields separate them from the genes.
MAX_DETACHED_COUNT = 8
MIN_SEPARATING_COUNT = 2  # a single field could be a misclassified gene

OUTLIER_FACTOR = 10  # a large field exceeds the median field by this factor
MAX_LOG_VALUE = 20  # upper bound of log-normalized expression
PHRASE_PATTERN = r"[a-z]{2,}([_ .][a-z]{2,})+"  # several lower-case words, unlike a gene symbol


class FieldClassifier(FieldTable):
    """Separates metadata fields from expression fields by their values."""

    def __init__(self, values: sparse.csr_array, names: Sequence[str], is_candidate: np.ndarray) -> None:
        super().__init__(values, names, is_candidate)
        self.reasons: dict[int, str] = {}

    def find_metadata(self, *, are_genes: bool) -> dict[int, str]:
        """Apply all rules, and return the reason for each field that is not expression, by index.

        `are_genes` says whether the expression fields are genes, as opposed to cells.
        """
        if self.observation_count < MIN_OBSERVATION_COUNT or not self.is_candidate.any():
            return {}
        self._exclude_fields(self._find_serial_numbers(), "serial numbers")
        self._exclude_fields(self._find_summaries(), "a sum, mean or count of the other fields")
        self._exclude_fields(self._find_negative_fields(), "negative values, unlike the expression")
        self._exclude_fields(self._find_fractional_fields(), "fractional values among counts")
        self._exclude_fields(self._find_integer_fields(), "integers among fractional values")
        if self.observation_count >= MIN_DISTRIBUTION_COUNT and are_genes:
            self._exclude_fields(self._find_intensities(), "an intensity among counts")
            self._exclude_fields(self._find_group_numbers(), "constant over long runs of cells")
            self._exclude_fields(self._find_categorical_codes(), "a few repeated levels, unlike counts")
            self._exclude_fields(self._find_uniform_pairs(), "uniformly distributed, like coordinates")
            self._exclude_fields(self._find_unlogged_fields(), "far outside the range of the log values")
            self._exclude_fields(self._find_large_measurements(), "present in every cell, and not named like the genes")
            self._exclude_fields(self._find_detached_fields(), "separated from the genes by metadata")
        elif self.observation_count >= MIN_DISTRIBUTION_COUNT:
            self._exclude_fields(self._find_large_annotations(), "large for every gene, whatever its expression")
        self._exclude_fields(self._find_summaries(), "a sum, mean or count of the other fields")
        return self.reasons

    def find_dominant_field(self) -> int | None:
        """Return the first or last candidate if it is always positive and exceeds half of the table's total."""
        candidate_indices = np.flatnonzero(self.is_candidate)
        if len(candidate_indices) < 5 or self.observation_count < MIN_DISTRIBUTION_COUNT:
            return None
        threshold = self.means[candidate_indices].sum() / 2
        ends = (int(index) for index in candidate_indices[[0, -1]])
        return next((end for end in ends if self.means[end] > threshold and self.get_field(end).min() > 0), None)

    def _exclude_fields(self, indices: Iterator[int], reason: str) -> None:
        """Mark `indices` as metadata, unless they are more than half of the candidates."""
        excluded_indices = [int(index) for index in indices]
        if excluded_indices and 2 * len(excluded_indices) <= self.is_candidate.sum():
            self.is_candidate[excluded_indices] = False
            self.reasons |= dict.fromkeys(excluded_indices, reason)

    def _find_serial_numbers(self) -> Iterator[int]:
        return (index for index in self._get_dense_edge_fields() if is_serial(self.get_field(index)))

    def _find_summaries(self) -> Iterator[int]:
        """Find fields that equal the sum, the mean or the non-zero count of the other candidates."""
        if self.is_candidate.sum() < 4:
            return
        fields = {index: self.get_field(index) for index in self._get_summary_candidates()}
        fields = {index: field for index, field in fields.items() if len(np.unique(field)) > 3}
        if not fields:
            return
        totals, nonzero_counts = self._sum_candidates()
        # Each dense metadata field adds 1 to every count of non-zero values, so the difference is a constant.
        count_fields = [
            index
            for index, field in fields.items()
            if (field > 0).sum() >= MIN_OBSERVATION_COUNT and np.ptp((nonzero_counts - field)[field > 0]) == 0
        ]
        yield from count_fields
        totals -= sum(fields.pop(index) for index in count_fields)
        term_count = self.is_candidate.sum() - len(count_fields) - 1
        # One large measurement, such as an area, may still be among the candidates without being a term of the sum.
        largest_fields = sorted(
            np.setdiff1d(self._get_edge_fields(), count_fields), key=lambda index: -self.means[index]
        )[:4]
        for index, field in fields.items():
            other_totals = totals - field
            expected_sums = [
                other_totals,
                *(other_totals - self.get_field(other_index) for other_index in largest_fields if other_index != index),
            ]
            is_sum = index in largest_fields and (
                any(np.allclose(field, expected_sum, rtol=1e-4, atol=0.01) for expected_sum in expected_sums)
                or is_unfiltered_sum(field, other_totals)
            )
            is_mean = np.allclose(field, other_totals / term_count, rtol=1e-4, atol=0.005) and np.ptp(field) > 0.5
            if is_sum or (is_mean and self.is_fractional[index]):
                yield index

    def _get_summary_candidates(self) -> np.ndarray:
        """Return the edge fields whose mean is plausible for a summary. Usually there are none, which saves a pass."""
        edge_indices, means = self._get_edge_fields(), self.means[self.is_candidate]
        nonzero_mean = self._statistics.n_nonzero[self.is_candidate].sum() / self.observation_count
        may_be_sum = self.means[edge_indices] >= means.sum() / 50
        may_be_count = (self.means[edge_indices] <= nonzero_mean) & (self.means[edge_indices] >= nonzero_mean / 3)
        may_be_mean = self.is_fractional[edge_indices] & np.isclose(
            self.means[edge_indices], means.mean(), rtol=0.01, atol=0.005
        )
        return edge_indices[may_be_sum | may_be_count | may_be_mean]

    def _find_negative_fields(self) -> Iterator[int]:
        """Find negative fields among counts or sparse values. Dense intensities can be negative after correction."""
        negative_fields = np.flatnonzero(self.is_candidate & (self._statistics.n_negative > 0))
        expects_non_negative = self._is_majority(self.is_integer) or self._is_majority(~self.is_dense)
        if expects_non_negative and len(negative_fields) <= EDGE_FIELD_COUNT:
            yield from (
                int(index)
                for index in negative_fields
                if self._statistics.n_negative[index] >= self.observation_count / 10
            )

    def _find_fractional_fields(self) -> Iterator[int]:
        """Find fractional fields in a table of counts."""
        if self._is_majority(self.is_integer):
            for index in self._select_atypical_fields(self._statistics.n_fractional > 0, self.is_fractional):
                # A gene with values such as 1.234 stays a gene, so that the reader reports the thousands separator.
                is_gene_like = bool(self.names) and is_symbol_like(self.names[index])
                if not (is_gene_like and has_thousands_separators(self.get_field(index))):
                    yield index

    def _find_integer_fields(self) -> Iterator[int]:
        """Find integer fields in a table of fractional values."""
        if self._is_majority(self.is_fractional):
            is_integer = self.is_integer & (self._statistics.n_nonzero >= MIN_OBSERVATION_COUNT)
            yield from self._select_atypical_fields(is_integer, is_integer)

    def _select_atypical_fields(self, is_atypical: np.ndarray, is_mostly_atypical: np.ndarray) -> list[int]:
        """Return the candidates in `is_atypical`, or none if they are scattered, as in a table of expected counts."""
        indices = np.flatnonzero(is_atypical & self.is_candidate)
        if len(indices) > MAX_ATYPICAL_FIELD_COUNT or not is_mostly_atypical[indices].all():
            return []
        inner_fields = np.setdiff1d(indices, self._get_outer_runs(indices))
        run_count = np.count_nonzero(np.diff(inner_fields) > 1) + 1
        return (
            list(indices) if run_count <= MAX_INNER_RUN_COUNT and self.is_dense[inner_fields.astype(int)].all() else []
        )

    def _find_intensities(self) -> Iterator[int]:
        """Find dense fields that are named like intensities in a table of sparse counts."""
        if self._is_majority(self.is_integer & ~self.is_dense):
            yield from (index for index in self._get_dense_edge_fields() if is_intensity_name(self.names[index]))

    def _find_group_numbers(self) -> Iterator[int]:
        """Find positive integer fields that are constant over long runs of cells, such as an image number."""
        for index in self._get_dense_edge_fields():
            field = self.get_field(index)
            change_count = np.count_nonzero(np.diff(field))
            if self.is_integer[index] and field.min() > 0 and change_count * MIN_DISTRIBUTION_COUNT <= len(field):
                yield index

    def _find_categorical_codes(self) -> Iterator[int]:
        """Find flags, group numbers and doses. The rule is disabled for binarized or clipped counts."""
        if self.observation_count >= MIN_LARGE_SAMPLE_COUNT and self._is_majority(self.is_integer):
            edge_indices = self._get_edge_fields()
            code_fields = [
                index for index in edge_indices if self.is_integer[index] and is_categorical_code(self.get_field(index))
            ]
            if 4 * len(code_fields) <= len(edge_indices):
                yield from (
                    index for index in self._get_outer_runs(code_fields) if not has_gene_spelling(self.names[index])
                )

    def _find_detached_fields(self) -> Iterator[int]:
        """Find fields that are not named like genes and that metadata separates from the main block of genes."""
        candidate_indices = np.flatnonzero(self.is_candidate)
        blocks = np.split(candidate_indices, np.flatnonzero(np.diff(candidate_indices) > MIN_SEPARATING_COUNT) + 1)
        gene_block = max(blocks, key=len)
        if 3 * len(gene_block) >= 2 * len(candidate_indices):
            for detached_indices in (
                candidate_indices[candidate_indices < gene_block[0]],
                candidate_indices[candidate_indices > gene_block[-1]],
            ):
                if len(detached_indices) <= MAX_DETACHED_COUNT and not any(
                    has_gene_spelling(self.names[index]) for index in detached_indices
                ):
                    yield from detached_indices

    def _find_uniform_pairs(self) -> Iterator[int]:
        """Find adjacent pairs of uniformly distributed fields at either end, which are probably coordinates."""
        candidate_indices = self._get_dense_edge_fields() if self.observation_count >= MIN_LARGE_SAMPLE_COUNT else []
        uniform_fields = [index for index in candidate_indices if is_uniform(self.get_field(index))]
        outer_fields = set(
            self._get_outer_runs([index for index in uniform_fields if not is_symbol_like(self.names[index])])
        )
        return (index for index in outer_fields if index - 1 in outer_fields or index + 1 in outer_fields)

    def _find_unlogged_fields(self) -> Iterator[int]:
        """Find fields that are far too large for a table of log-normalized values."""
        if not self._is_majority(self.is_fractional & ~self.is_dense):
            return
        large_fields = [index for index in self._get_dense_edge_fields() if self.means[index] > 2 * MAX_LOG_VALUE]
        other_fields = [index for index in self._get_edge_fields() if index not in large_fields]
        if all(self.get_field(index).max() < MAX_LOG_VALUE for index in other_fields):
            yield from self._get_outer_runs(large_fields)

    def _find_large_measurements(self) -> Iterator[int]:
        """Find large dense fields at either end whose names, unlike most others, are not gene symbols."""
        edge_indices = self._get_edge_fields()
        names = {index: self.names[index] for index in edge_indices}
        if 2 * sum(map(str.islower, names.values())) > len(names):  # zebrafish, frog and fly symbols are lower-case
            names = {index: name.capitalize() for index, name in names.items()}
        non_symbol_indices = [index for index, name in names.items() if not is_symbol_like(name)]
        if 2 * len(non_symbol_indices) < len(edge_indices):
            threshold = OUTLIER_FACTOR * np.median(self.means[edge_indices])
            is_sparse = self._is_majority(~self.is_dense)
            large_fields = [
                index
                for index in self._get_dense_edge_fields()
                if self.means[index] > threshold or (is_sparse and re.fullmatch(PHRASE_PATTERN, self.names[index]))
            ]
            is_count_table = is_sparse or self._is_majority(self.is_integer)
            yield from (
                index for index in self._get_outer_runs(large_fields) if index in non_symbol_indices and is_count_table
            )

    def _find_large_annotations(self) -> Iterator[int]:
        """Find fields on the cell axis that are large for every gene, such as the gene length."""
        edge_indices = self._get_edge_fields()
        typical_minimum = max(0, np.median([self.get_field(index).min() for index in edge_indices]))
        typical_mean = np.median(self.means[edge_indices])
        large_fields = [
            index for index in edge_indices if self.get_field(index).min() > OUTLIER_FACTOR * (typical_minimum + 1)
        ]
        return iter(self._get_outer_runs([index for index in large_fields if self.means[index] > typical_mean]))
