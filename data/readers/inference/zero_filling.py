"""Detection of gene panels that an outer join merged by writing 0, not NaN, for the unmeasured genes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.layers import GenePanels
from nichelens.data.core.manifest import Roles
from nichelens.data.readers.common.genes import build_gene_table, intersect_gene_panels
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.raw_dataset import EXPORT_FORMAT, WARNING_PREFIX, RawDataset
from nichelens.data.readers.inference.column_hints import can_identify_samples, get_column_hint
from nichelens.data.readers.inference.gene_absence import (
    MIN_SURPRISAL,
    count_detections,
    fit_gene_panels,
    get_min_absent_genes,
    measure_absence,
)
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

# Genes that can be truly absent from whole samples: sex-specific genes, reporters and other transgenes.
SAMPLE_SPECIFIC_GENE_PATTERN = re.compile(
    r"xist|tsix|(lncRNA:)?roX[12]|ddx3y|eif2s3y|eif1ay|kdm5d|uty|usp9y|zfy\d?|sry|rps4y\d|nlgn4y|prky|tmsb4y|txlngy|"
    r"tbl1y|pcdh11y|uba1y|ttty\d+\w*|linc00278|gm29650|"
    r"(.*[-_])?(\w{0,2}[gyrcb]fp\d?|td-?tom(ato)?|m?cherry|dsred\d?|zsgreen\d?|m?venus|m?scarlet|mkate\d?|mneongreen|"
    r"gcamp\w*|i?cre(-?ert2?)?|flp[oe]?|lacz|f?luc(iferase|2)?|wpre|d?cas9|rtta|neor|puror?|transgene|reporter)([-_].*)?",
    re.IGNORECASE,
)
MIN_GROUP_SIZE = 10  # mean number of cells per group
# Limits on the arrays of shape (n_groups, n_genes) when cells are partitioned by a column.
MAX_GROUPS = 1000
MAX_GROUP_GENE_PAIRS = 10_000_000
# The same limits when cells are partitioned into blocks of consecutive rows.
MAX_ROW_BLOCKS = 200
MAX_BLOCK_GENE_PAIRS = 2_000_000
# Columns are first screened on a sample of rows with about this many non-zero values.
N_SAMPLED_VALUES = 2_000_000
MIN_SAMPLED_ROWS = 5000
MAX_SAMPLED_ROWS = 20_000
# Panels coincide with cell types if fewer cells than this are outside their type's main panel, as a fraction of the
# cells outside the largest panel.
MIN_SHARED_FRACTION = 0.05
# Score multiplier that prefers a column, which has exact boundaries, to a partition by row order.
COLUMN_PREFERENCE = 1.1


@dataclass(frozen=True, eq=False)
class _PanelDetection:
    """Gene panels that explain the zeros of one partition of the cells."""

    panels: GenePanels
    score: float  # see `PanelFit.score`
    column: str | None  # the column that defines the partition, or None for runs of consecutive rows


def mark_zero_filled_genes(dataset: RawDataset, roles: Roles, options: ImportOptions) -> tuple[RawDataset, np.ndarray]:
    """Mark genes as not measured in the cells where an outer join filled them with zeros.

    Parameters
    ----------
    dataset
        The dataset. If it already has gene panels, each is examined separately.
    roles
        The columns that are known to identify samples and cell types.
    options
        `absent_genes` disables or forces the detection, and `measured_genes` exempts genes from it.

    Returns
    -------
    The dataset with updated gene panels and notes, and a boolean mask of the genes that were marked.
    """
    gene_table = build_gene_table(dataset.features)
    is_marked = np.zeros(len(gene_table), bool)
    is_user_exempt = _find_genes(gene_table, options.measured_genes)
    force = options.absent_genes == "unmeasured"
    has_known_panels = dataset.is_instrument_output or dataset.format_name == EXPORT_FORMAT
    if options.absent_genes == "zero" or not dataset.has_expression or (has_known_panels and not force):
        return dataset, is_marked

    is_sample_specific = np.array(
        [bool(SAMPLE_SPECIFIC_GENE_PATTERN.fullmatch(symbol)) for symbol in gene_table["symbol"]]
    )
    is_exempt = is_user_exempt if force else is_user_exempt | is_sample_specific
    known_panels = dataset.gene_panels
    panel_codes = known_panels.cell_panel_indices if known_panels else np.zeros(len(dataset.cell_ids), np.int32)
    for panel_code in np.unique(panel_codes):
        detector = _PanelDetector(dataset, roles, panel_codes == panel_code, is_exempt, force)
        if (detection := detector.detect_panels()) is None:
            continue
        panels = detection.panels
        is_marked |= ~panels.is_measured.all(axis=0)
        if dataset.gene_panels:
            panels = intersect_gene_panels(dataset.gene_panels, panels)
        note = _describe_detection(detection, gene_table["name"], dataset.columns)
        dataset = replace(dataset, gene_panels=panels).with_notes(note)
    if not force:
        dataset = dataset.with_notes(
            *_describe_true_zeros(dataset, roles, gene_table["name"], is_marked | is_user_exempt)
        )
    return dataset, is_marked


@dataclass(frozen=True, eq=False)
class _PanelDetector:
    """Searches for the partition of cells that best explains their zeros as gene panels."""

    dataset: RawDataset
    roles: Roles
    is_included: np.ndarray  # mask of the cells to examine
    is_exempt: np.ndarray  # mask of the genes that count as measured everywhere
    force: bool

    @property
    def max_groups(self) -> int:
        return min(MAX_GROUPS, MAX_GROUP_GENE_PAIRS // len(self.is_exempt))

    def detect_panels(self) -> _PanelDetection | None:
        """Return the best-scoring panels among the partitions by column and by row order, if any."""
        detections = [self._fit_partition(codes, name) for name, codes in self._iter_column_partitions()]
        best_by_column = max(filter(None, detections), key=lambda detection: round(detection.score), default=None)
        if best_by_column and self.force:
            return best_by_column
        return max(filter(None, (best_by_column, *self._fit_row_partitions())), key=_score_detection, default=None)

    def _iter_column_partitions(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield (name, codes) for each column that could define samples, roles first, skipping duplicates."""
        columns, roles, values = self.dataset.columns, self.roles, self.dataset.values
        cell_indices = np.flatnonzero(self.is_included)
        n_rows = np.clip(N_SAMPLED_VALUES * values.shape[0] // max(1, values.nnz), MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS)
        sampled_indices = np.random.default_rng(0).permutation(cell_indices)[:n_rows]
        sampled_columns, sampled_values = columns.iloc[sampled_indices], values[sampled_indices]
        specimen_names = list(dict.fromkeys(filter(None, (roles.section, roles.replicate))))
        specimen_codes = (
            sampled_columns.groupby(specimen_names, dropna=False).ngroup().to_numpy() if specimen_names else np.zeros(1)
        )
        role_names = [*specimen_names, *filter(None, [roles.condition])]
        seen_partitions = set()
        for name in dict.fromkeys([*role_names, *columns]):
            if name not in role_names and (
                name == roles.label or not can_identify_samples(name, sampled_columns[name])
            ):
                continue
            sampled_codes = pd.factorize(sampled_columns[name], use_na_sentinel=False)[0]
            if not 0 < sampled_codes.max() < min(self.max_groups, len(cell_indices) / MIN_GROUP_SIZE):
                continue
            if sampled_codes.tobytes() in seen_partitions:
                continue
            if not self._is_sample_column(name):
                # A column that varies within the known specimens is a property of cells.
                if specimen_codes.any() and pd.Series(sampled_codes).groupby(specimen_codes).nunique().median() > 1:
                    continue
                # Screening the sampled rows rejects most other columns without a pass over the whole matrix.
                surprisal = measure_absence(count_detections(sampled_values, sampled_codes)).surprisal
                if not (surprisal > MIN_SURPRISAL / 2).any():
                    continue
            seen_partitions.add(sampled_codes.tobytes())
            yield name, np.where(self.is_included, pd.factorize(columns[name], use_na_sentinel=False)[0], -1)

    def _is_sample_column(self, column: str) -> bool:
        roles = self.roles
        return column in (roles.section, roles.replicate, roles.condition) or get_column_hint(column) == "sample"

    def _fit_row_partitions(self) -> Iterator[_PanelDetection | None]:
        """Fit partitions into consecutive rows, with breakpoints where long runs of zeros start or end.

        The first partition uses only the breakpoints that many genes support, and the second uses all of them.
        """
        values, cell_indices = self.dataset.values, np.flatnonzero(self.is_included)
        n_blocks = min(MAX_ROW_BLOCKS, MAX_BLOCK_GENE_PAIRS // values.shape[1], len(cell_indices) // MIN_GROUP_SIZE)
        blocks = np.array_split(cell_indices, max(1, n_blocks))
        codes = np.full(len(self.is_included), -1)
        codes[cell_indices] = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
        detection_counts = count_detections(values, codes)
        is_informative = (detection_counts.sum(axis=0) >= MIN_SURPRISAL / 2) & ~detection_counts.all(axis=0)
        gene_indices = np.flatnonzero(~self.is_exempt & is_informative)
        is_in_gap = _find_gaps(detection_counts[:, gene_indices])
        min_genes = 1 if self.force else get_min_absent_genes(values.shape[1])
        if is_in_gap.any(axis=0).sum() < min_genes:
            return

        # Breakpoints would isolate each detection of a nearly silent gene, so such genes are flagged as leaky here.
        is_known_leaky = np.zeros(values.shape[1], bool)
        is_in_gap_padded = np.pad(is_in_gap, ((1, 1), (0, 0)), constant_values=True)
        is_known_leaky[gene_indices] = (
            is_in_gap_padded[:-2] & is_in_gap_padded[2:] & (detection_counts[:, gene_indices] > 0)
        ).any(axis=0)
        support = _count_breakpoint_support(values, blocks, gene_indices, is_in_gap)
        main_breakpoints = tuple(row for row, n_genes in support.items() if n_genes > max(support.values()) / 2)
        for breakpoints in dict.fromkeys([main_breakpoints, tuple(support)]):
            codes[cell_indices] = np.searchsorted(sorted(breakpoints), cell_indices, side="right")
            yield self._fit_partition(codes, None, is_known_leaky)

    def _fit_partition(
        self, codes: np.ndarray, column: str | None, is_known_leaky: np.ndarray | None = None
    ) -> _PanelDetection | None:
        """Fit panels to the groups in `codes`. Return None if there are none, or if they coincide with cell types."""
        detection_counts = count_detections(self.dataset.values, codes)
        are_samples = bool(column and self._is_sample_column(column))
        fit = fit_gene_panels(
            detection_counts, self.is_exempt, is_known_leaky, are_samples=are_samples, force=self.force
        )
        if fit is None or not fit.is_unmeasured.any():
            return None
        # Cells with code -1 get an extra panel that measures every gene.
        is_measured = np.vstack([~fit.is_unmeasured, np.ones(len(self.is_exempt), bool)])
        is_measured, panel_codes = np.unique(is_measured, axis=0, return_inverse=True)
        cell_panel_codes = panel_codes[np.append(fit.panel_of_group, -1)[codes]]
        used_panels, cell_panel_indices = np.unique(cell_panel_codes, return_inverse=True)
        if not (self.force or are_samples) and self._matches_cell_types(cell_panel_indices, column):
            return None
        return _PanelDetection(
            GenePanels(is_measured[used_panels], cell_panel_indices.astype(np.int32)), fit.score, column
        )

    def _matches_cell_types(self, panel_codes: np.ndarray, column: str | None) -> bool:
        """Return whether the panels coincide with cell types, so that the absent genes may be markers.

        This test does not apply to known samples: merged studies use different labels, and clusters of
        zero-filled data also separate the panels.
        """
        columns, roles = self.dataset.columns, self.roles
        annotation_names = [name for name in columns if column is None and get_column_hint(name) == "annotation"]
        for name in filter(None, (roles.label, *annotation_names)):
            pairs = pd.DataFrame({"label": pd.factorize(columns[name])[0], "panel": panel_codes})
            counts = pairs[self.is_included & (pairs["label"] >= 0)].value_counts()
            if not 0 < len(counts) < counts.sum() / MIN_GROUP_SIZE:
                continue
            minority_count = counts.sum() - counts.groupby(level="panel").sum().max()
            if counts.sum() - counts.groupby(level="label").max().sum() < MIN_SHARED_FRACTION * minority_count:
                return True
        return False


def _score_detection(detection: _PanelDetection) -> float:
    return detection.score * (COLUMN_PREFERENCE if detection.column else 1)


def _count_breakpoint_support(
    values: sparse.csr_array, blocks: list[np.ndarray], gene_indices: np.ndarray, is_in_gap: np.ndarray
) -> Counter[int]:
    """Count, for each row, the genes in `gene_indices` whose run of zeros starts or ends there.

    `is_in_gap` has shape (len(blocks), len(gene_indices)).
    """
    support: Counter[int] = Counter()
    for (previous_block, block), (was_zero, is_zero) in zip(pairwise(blocks), pairwise(is_in_gap), strict=True):
        if len(starting_genes := gene_indices[is_zero & ~was_zero]):
            support[_find_detecting_cells(values, previous_block, starting_genes)[-1] + 1] += len(starting_genes)
        if len(ending_genes := gene_indices[was_zero & ~is_zero]):
            support[_find_detecting_cells(values, block, ending_genes)[0]] += len(ending_genes)
    return support


def _find_gaps(detection_counts: np.ndarray) -> np.ndarray:
    """Return a mask of shape (n_blocks, n_genes) of the blocks that are part of an improbably long run of zeros."""
    is_zero, indices = detection_counts == 0, np.arange(len(detection_counts))[:, None]
    previous_detection = np.maximum.accumulate(np.where(is_zero, -1, indices), axis=0)
    next_detection = np.minimum.accumulate(np.where(is_zero, len(detection_counts), indices)[::-1], axis=0)[::-1]
    run_fractions = np.where(is_zero, next_detection - previous_detection - 1, 0) / (len(detection_counts) + 1)
    return -detection_counts.sum(axis=0) * np.log1p(-run_fractions) >= MIN_SURPRISAL


def _find_detecting_cells(values: sparse.csr_array, cell_indices: np.ndarray, gene_indices: np.ndarray) -> np.ndarray:
    """Return the `cell_indices` of the cells that have a non-zero value for any gene in `gene_indices`."""
    return cell_indices[np.diff(values[cell_indices][:, gene_indices].indptr) > 0]


def _find_genes(gene_table: pd.DataFrame, names: tuple[str, ...]) -> np.ndarray:
    """Return a mask of the genes whose name, symbol or id is in `names`. Raise if a name matches no gene."""
    if unknown_names := [name for name in names if not name or not gene_table.eq(name).any(axis=None)]:
        raise NichelensError(
            f"There is no gene {format_choices(unknown_names)} for --measured-gene. Check the spelling and letter case."
        )
    return gene_table.isin(names).any(axis=1).to_numpy()


def _describe_detection(detection: _PanelDetection, gene_names: pd.Series, columns: pd.DataFrame) -> str:
    """Return a warning that names the unmeasured genes and the affected samples."""
    panels = detection.panels
    is_affected = ~panels.is_measured.all(axis=1)[panels.cell_panel_indices]
    samples = f"{format_count(is_affected.sum(), 'cell')} in consecutive rows"
    if detection.column:
        samples = f"{detection.column} {format_choices(map(str, columns[detection.column][is_affected].unique()))}"
    names = gene_names[~panels.is_measured.all(axis=0)]
    return (
        f"{WARNING_PREFIX}{format_count(len(names), 'gene')} ({format_choices(names)}) are zero in all cells of some "
        f"samples ({samples}) and detected in the others, which suggests merged gene panels. They are treated as not "
        "measured there. If the zeros are real, use --absent-genes zero, or --measured-gene for single genes."
    )


def _describe_true_zeros(dataset: RawDataset, roles: Roles, gene_names: pd.Series, is_decided: np.ndarray) -> list[str]:
    """Return a note on genes that are absent from a whole condition but count as measured, if there are any."""
    if roles.condition is None:
        return []
    codes, conditions = pd.factorize(dataset.columns[roles.condition])
    if not 1 < len(conditions) <= MAX_GROUP_GENE_PAIRS // len(gene_names):
        return []
    is_absent = measure_absence(count_detections(dataset.values, codes)).is_absent.any(axis=0) & ~is_decided
    if dataset.gene_panels:
        is_absent &= dataset.gene_panels.is_measured.all(axis=0)
    if not is_absent.any():
        return []
    prefix = "" if all(map(SAMPLE_SPECIFIC_GENE_PATTERN.fullmatch, gene_names[is_absent])) else WARNING_PREFIX
    return [
        f"{prefix}{format_choices(gene_names[is_absent])}: zero in all cells of one condition and detected in another. "
        "These are treated as true zeros. If a gene panel lacked these genes, use --absent-genes unmeasured."
    ]
