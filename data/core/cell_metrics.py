"""The QC metrics of each imported cell: counts, detected genes, size, and control and mitochondrial fractions."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layers import SparseLayer
from nichelens.data.runtime.formatting import format_number
from nichelens.data.runtime.hashing import compute_digest

type MetricName = Literal["counts", "genes", "area", "control-fraction", "mito-fraction"]

MITOCHONDRIAL_SYMBOL_PATTERN = re.compile(r"mt[-:.]|mt_(?:co|nd|atp|cy)", re.IGNORECASE)
# Column names in lower case without separators, in order of preference, as instruments, scanpy and Seurat write them.
COUNT_COLUMNS = ("transcriptcounts", "totalcounts", "ncountrna", "ncountspatial", "ncounts", "transcriptcount")
GENE_COLUMNS = ("ngenesbycounts", "nfeaturerna", "nfeaturespatial", "ngenes")
AREA_COLUMNS = ("areaum2", "cellareaum2", "cellarea", "area", "volumeum3", "cellvolume", "volume", "cellsize")
MITO_PERCENT_COLUMNS = ("pctcountsmt", "pctcountsmito", "percentmt")
# The first group that the dataset has a column of is summed.
CONTROL_COLUMN_GROUPS = (
    ("controlcounts",),
    ("controlprobecounts", "controlcodewordcounts", "genomiccontrolcounts", "unassignedcodewordcounts"),
    ("ncountnegprobes", "ncountfalsecode"),
    ("ncountcontrolprobe", "ncountcontrolcodeword", "ncountblankcodeword"),
    ("blankcounts", "blankcount"),
)


@dataclass(frozen=True, eq=False)
class CellMetric:
    """One QC metric.

    Attributes
    ----------
    title
        The axis title, such as "Counts".
    noun
        The metric within a sentence, such as "a mitochondrial fraction".
    values
        One float32 value per imported cell, with NaN where it is undefined.
    unit
        The unit of `values`, if it is known.
    """

    name: MetricName
    title: str
    noun: str
    values: np.ndarray
    unit: str = ""

    @property
    def is_fraction(self) -> bool:
        return self.name.endswith("fraction")

    @cached_property
    def fingerprint(self) -> str:
        return compute_digest(self.name, self.values)

    def format_value(self, value: float, digits: int = 3) -> str:
        return f"{format_number(100 * value, digits)}%" if self.is_fraction else format_number(value, digits)

    def describe_threshold(self, bound: Literal["min", "max"], threshold: float) -> str:
        """Return the phrase for the cells that a threshold excludes, such as "with fewer than 10 counts"."""
        value = self.format_value(threshold, digits=6)
        if self.name in ("counts", "genes"):
            return f"with {'fewer' if bound == 'min' else 'more'} than {value} {self.noun}"
        return f"with {self.noun} {'below' if bound == 'min' else 'above'} {value} {self.unit}".rstrip()

    def find_outside(self, bound: Literal["min", "max"], threshold: float) -> np.ndarray:
        """Return the mask of the cells that a threshold excludes. A cell at the threshold or without a value passes."""
        return self.values < threshold if bound == "min" else self.values > threshold


def get_cell_metrics(dataset: Dataset) -> dict[str, CellMetric]:
    """Return the metrics that `dataset` has, by name. They cover all imported cells, whatever its filter is."""
    dataset = dataset.unfiltered
    numeric_columns = {
        re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u").replace("²", "2")): dataset.get_column(name)
        for name, entry in reversed(dataset.column_entries.items())
        if entry.kind == "number"
    }

    def find_columns(names: tuple[str, ...]) -> tuple[Column, ...]:
        return tuple(numeric_columns[name] for name in names if name in numeric_columns)

    def find_column(names: tuple[str, ...]) -> Column | None:
        return next(iter(find_columns(names)), None)

    layer = dataset.sparse_layer() if dataset.has_expression else None
    counts_layer = layer if layer and layer.is_counts else None
    counts = _get_counts(counts_layer or find_column(COUNT_COLUMNS))
    control_columns = next(filter(None, map(find_columns, CONTROL_COLUMN_GROUPS)), ())
    symbols = dataset.gene_display_names if counts_layer else ()
    mito_indices = tuple(index for index, symbol in enumerate(symbols) if MITOCHONDRIAL_SYMBOL_PATTERN.match(symbol))
    metrics = [
        counts,
        _get_genes(layer if layer and layer.scale != "scaled" else find_column(GENE_COLUMNS)),
        _get_area(find_column(AREA_COLUMNS)),
        _get_control_fraction(counts, control_columns),
        _get_mito_fraction(counts_layer if mito_indices else find_column(MITO_PERCENT_COLUMNS), mito_indices),
    ]
    return {metric.name: metric for metric in metrics if metric is not None}


# Layers and columns are shared between requests and hash by identity, so these caches compute each metric once.


@lru_cache(maxsize=8)
def _get_counts(source: SparseLayer | Column | None) -> CellMetric | None:
    if source is None:
        return None
    return _create_metric("counts", "Counts", "counts", source if isinstance(source, Column) else source.cell_totals)


@lru_cache(maxsize=8)
def _get_genes(source: SparseLayer | Column | None) -> CellMetric | None:
    if source is None:
        return None
    values = source if isinstance(source, Column) else np.diff(source.by_cell.indptr)
    return _create_metric("genes", "Detected genes", "detected genes", values)


@lru_cache(maxsize=8)
def _get_area(column: Column | None) -> CellMetric | None:
    if column is None:
        return None
    title, noun = ("Volume", "a volume") if "volume" in column.name.lower() else ("Area", "an area")
    metric = _create_metric("area", title, noun, column)
    has_unit = re.search(r"[uµ]m\W?[2²]", column.name)
    return replace(metric, title="Area (µm²)", unit="µm²") if metric and has_unit else metric


@lru_cache(maxsize=8)
def _get_control_fraction(counts: CellMetric | None, columns: tuple[Column, ...]) -> CellMetric | None:
    if counts is None or not columns:
        return None
    controls = np.sum([column.numeric_values for column in columns], axis=0)
    fractions = _divide(controls, controls + counts.values)
    return _create_metric("control-fraction", "Control fraction", "a control fraction", fractions)


@lru_cache(maxsize=8)
def _get_mito_fraction(source: SparseLayer | Column | None, gene_indices: tuple[int, ...]) -> CellMetric | None:
    if source is None:
        return None
    if isinstance(source, Column):
        fractions = source.numeric_values / 100
    else:
        indices, panels = list(gene_indices), source.gene_panels
        fractions = _divide(source.by_gene[:, indices] @ np.ones(len(indices), np.float32), source.cell_totals)
        fractions[~panels.is_measured[:, indices].any(axis=1)[panels.cell_panel_indices]] = np.nan
    return _create_metric("mito-fraction", "Mitochondrial fraction", "a mitochondrial fraction", fractions)


def _divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators / np.where(denominators > 0, denominators, np.float32(np.nan))


def _create_metric(name: MetricName, title: str, noun: str, source: Column | np.ndarray) -> CellMetric | None:
    """Return None if no cell has a value. Negative and infinite values are placeholders, and count as undefined."""
    values = source.numeric_values if isinstance(source, Column) else source.astype(np.float32)
    is_defined = np.isfinite(values) & (values >= 0)
    return CellMetric(name, title, noun, np.where(is_defined, values, np.float32(np.nan))) if is_defined.any() else None
