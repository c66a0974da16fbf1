"""Validation of expression values and selection of coordinates, which apply to every file format."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from nichelens.data.core.layers import GenePanels
from nichelens.data.core.scales import SCALE_TITLES, ScaleDetection, detect_scale, validate_scale
from nichelens.data.readers.common.genes import intersect_gene_panels
from nichelens.data.readers.common.headers import require_column
from nichelens.data.readers.common.import_options import DeclaredScale, ImportOptions, resolve_choice
from nichelens.data.readers.common.matrices import classify_values
from nichelens.data.readers.common.positions import set_positions_from_columns
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, PositionScale, RawDataset
from nichelens.data.readers.inference.embedding_columns import find_coordinate_columns
from nichelens.data.readers.pipeline.rounding import round_expected_counts
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, pluralize

MAX_GENE_PANELS = 200  # more distinct patterns of NaN are scattered missing values, not gene panels


def validate_values(dataset: RawDataset, declared: DeclaredScale | None, file_name: str) -> RawDataset:
    """Determine whether the values are counts, and otherwise their scale. The matrix may be modified in place.

    Parameters
    ----------
    dataset
        The output of a format reader.
    declared
        The value of `ImportOptions.values`.
    file_name
        The file name, for messages.

    Returns
    -------
    The dataset with `value_scale` set and NaN converted to gene panels. Its `value_kind` is either "counts", which
    guarantees non-negative integers, or "normalised".
    """
    if not dataset.has_expression:
        return replace(dataset, value_kind="counts", value_scale="counts")
    if not np.isfinite(dataset.values.data.sum(dtype=np.float64)):
        dataset = _convert_nan_to_panels(dataset, file_name)
    observed_kind = classify_values(dataset.values.data)
    if declared == "counts" and observed_kind == "scaled":
        raise NichelensError(f"{file_name} has negative values, so they cannot be counts. Choose another matrix.")
    if declared not in (None, "counts") or (declared is None and dataset.value_kind in ("normalised", "intensities")):
        return _resolve_value_scale(dataset, declared, file_name)
    if observed_kind == "counts":
        if not dataset.values.data.any():
            dataset = dataset.with_notes(f"{WARNING_PREFIX}every count in {file_name} is zero.")
        return replace(dataset, value_kind="counts", value_scale="counts")
    if declared == "counts" or (dataset.value_kind == "expected counts" and observed_kind != "scaled"):
        round_expected_counts(dataset.values)
        note = "The counts are fractional and were rounded stochastically (fixed seed), which preserves their totals."
        return replace(dataset, value_kind="counts", value_scale="counts").with_notes(note)
    note = f"{WARNING_PREFIX}the values are not counts. resolVI and other count models need raw counts."
    if observed_kind == "fractional":
        note += " If they are estimated counts, set the values to counts (--values counts)."
    return _resolve_value_scale(dataset, None, file_name).with_notes(note)


def _resolve_value_scale(dataset: RawDataset, declared_scale: DeclaredScale | None, file_name: str) -> RawDataset:
    """Set the scale of non-count values from the first source that applies.

    The sources are `declared_scale`, a certain detection, the scale that the file records and an uncertain detection.
    """
    if declared_scale is not None and declared_scale != "normalised":
        validate_scale(dataset.values, declared_scale, file_name)
        detection = ScaleDetection(declared_scale, "you specified it")
    else:
        detection = detect_scale(dataset.values)
        file_scale = "linear" if dataset.value_kind == "intensities" else dataset.value_scale
        if file_scale and not detection.is_certain:
            detection = ScaleDetection(file_scale, "the file records it")
    note = f"The value scale is {SCALE_TITLES[detection.scale]}, because {detection.evidence}."
    if not detection.is_certain:
        note = (
            f"{WARNING_PREFIX}the value scale is uncertain. It is assumed to be {SCALE_TITLES[detection.scale]} "
            f"because {detection.evidence}. Fold changes depend on it, so set it if you know it."
        )
    return replace(dataset, value_kind="normalised", value_scale=detection.scale).with_notes(note)


def resolve_positions(dataset: RawDataset, options: ImportOptions) -> RawDataset:
    """Set the coordinates from the first available source: `options.xy`, the reader or columns with a known name."""
    if options.positions == "none":
        return replace(dataset, positions=None)
    if options.xy:
        return set_positions_from_columns(dataset, *(require_column(dataset.columns, name) for name in options.xy))
    column_pairs = {f"{x}, {y}": (x, y) for x, y in find_coordinate_columns(dataset)}
    if not column_pairs or dataset.positions is not None or dataset.roles is not None:
        return dataset
    selected_option = resolve_choice(
        "positions", list(column_pairs), options.positions, default=next(iter(column_pairs))
    )
    dataset = set_positions_from_columns(dataset, *column_pairs[selected_option])
    return dataset.with_alternatives("positions", selected_option, [*column_pairs, "none"])


def convert_to_micrometres(dataset: RawDataset, um_per_unit: float | None) -> RawDataset:
    """Convert the coordinates to µm if their scale is known.

    Parameters
    ----------
    dataset
        The dataset, with coordinates in the unit of its `position_scale`.
    um_per_unit
        Overrides that scale unless it is None. 0 declares the scale unknown.

    Returns
    -------
    The dataset with a scale that is either 1 or unknown.
    """
    if dataset.positions is None:
        return dataset
    scale = dataset.position_scale if um_per_unit is None else PositionScale(um_per_unit or None, "as you specified")
    if scale.um_per_unit is None:
        return replace(dataset, position_scale=PositionScale())
    if (factors := scale.um_per_unit_by_cell) is not None:
        description = f"converted to µm slide by slide ({factors.min():.6g} to {factors.max():.6g} µm per unit)"
        positions, total_factor = dataset.positions * factors[:, None], None
    else:
        description = "in µm" if scale.um_per_unit == 1 else f"converted to µm at {scale.um_per_unit:.6g} µm per unit"
        positions = dataset.positions * scale.um_per_unit
        total_factor = dataset.um_per_file_unit and dataset.um_per_file_unit * scale.um_per_unit
    dataset = replace(dataset, positions=positions, um_per_file_unit=total_factor, position_scale=PositionScale(1.0))
    return dataset.with_notes(f"Positions are {description}, {scale.evidence}.") if scale.evidence else dataset


def _convert_nan_to_panels(dataset: RawDataset, file_name: str) -> RawDataset:
    """Replace the NaN of a dense outer join with zeros, and record their pattern as gene panels."""
    values, known_panels = dataset.values, dataset.gene_panels
    if np.isinf(values.data).any():
        raise NichelensError(f"{file_name} has infinite values. Replace them, or choose another matrix.")
    is_nan = sparse.csr_array((np.isnan(values.data).astype(np.float64), values.indices, values.indptr), values.shape)
    # A random projection hashes each cell's pattern of NaN.
    pattern_hashes = is_nan @ np.random.default_rng(0).integers(2**32, size=values.shape[1]).astype(np.float64)
    _, first_cell_indices, cell_panel_indices = np.unique(pattern_hashes, return_index=True, return_inverse=True)
    if len(first_cell_indices) > max(MAX_GENE_PANELS, len(known_panels.is_measured) if known_panels else 0):
        raise NichelensError(
            f"{file_name} has {int(is_nan.sum()):,} empty or NaN values that do not form gene panels. "
            "Write 0 where a gene was measured and has no counts."
        )
    panels = GenePanels(is_nan[first_cell_indices].toarray() == 0, cell_panel_indices.astype(np.int32))
    np.nan_to_num(values.data, copy=False)
    values.eliminate_zeros()
    if known_panels:  # a Nichelens export records its panels, and has NaN for the same genes unless it was edited
        return replace(dataset, gene_panels=intersect_gene_panels(known_panels, panels))
    n_genes = int((~panels.is_measured.all(axis=0)).sum())
    note = (
        f"{WARNING_PREFIX}{format_count(n_genes, 'gene')} {pluralize(n_genes, 'is', 'are')} empty or NaN in some "
        f"cells, and {pluralize(n_genes, 'is', 'are')} treated as not measured there."
    )
    return replace(dataset, gene_panels=panels).with_notes(note)
