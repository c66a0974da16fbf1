"""Concatenation of several sources into one dataset with the union of their genes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.gene_matching import CASE_INSENSITIVE_RULE, match_genes
from nichelens.data.core.layers import GenePanels
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.matrices import iter_row_blocks, stack_blocks
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, PositionScale, RawDataset
from nichelens.data.readers.pipeline.validation import convert_to_micrometres
from nichelens.data.readers.tables.sample_sheet import SCALE_COLUMN
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.store.scratch_arrays import is_file_backed


def concatenate_datasets(datasets: list[RawDataset], names: list[str]) -> RawDataset:
    """Concatenate the cells of `datasets`. A gene that a source lacks is marked as not measured in its cells.

    Parameters
    ----------
    datasets
        The validated sources. They must agree in their value scale and in whether they have coordinates.
    names
        The name of each source, for notes and error messages.
    """
    _check_compatible(datasets, names)
    features, gene_indices, notes = _merge_gene_tables([dataset.features for dataset in datasets])
    n_cells = sum(len(dataset.cell_ids) for dataset in datasets)
    n_values = sum(dataset.values.nnz for dataset in datasets)
    check_size_limits("The study", n_cells, len(features), n_values, n_copies=1 if is_file_backed(4 * n_values) else 2)
    datasets, scale = _unify_units(datasets, names)
    panels = _merge_gene_panels(datasets, gene_indices, len(features))
    if not panels.is_measured.all():
        notes.append(_describe_panels(panels))
    first_dataset = datasets[0]
    if flipped_names := [
        name for name, dataset in zip(names, datasets, strict=True) if dataset.y_down != first_dataset.y_down
    ]:
        notes.append(
            f"The y coordinates of {format_choices(flipped_names)} are negated to match the first source's y axis."
        )

    embeddings, embedding_notes = _concatenate_embeddings(datasets, names)
    format_names = dict.fromkeys(dataset.format_name for dataset in datasets)
    has_common_factor = len({dataset.um_per_file_unit for dataset in datasets}) == 1
    common_options = [
        key for key in first_dataset.option_choices if all(key in dataset.option_choices for dataset in datasets)
    ]
    return RawDataset(
        format_name=f"{len(datasets)} sources: {', '.join(format_names)}",
        values=stack_blocks(_iter_reindexed_blocks(datasets, gene_indices, len(features)), len(features)),
        features=features,
        cell_ids=first_dataset.cell_ids.append([dataset.cell_ids for dataset in datasets[1:]]),
        columns=_concatenate_columns([dataset.columns for dataset in datasets]),
        value_kind=first_dataset.value_kind,
        value_scale=first_dataset.value_scale,
        missing_labels=first_dataset.missing_labels,
        colours=first_dataset.colours,
        positions=_concatenate_positions(datasets),
        embeddings=embeddings,
        position_scale=scale,
        y_down=first_dataset.y_down,
        observation_type=next(
            (dataset.observation_type for dataset in datasets if dataset.observation_type != "cells"), "cells"
        ),
        gene_panels=None if panels.is_measured.all() else panels,
        roles=first_dataset.roles if all(dataset.roles == first_dataset.roles for dataset in datasets) else None,
        section_column=first_dataset.section_column,
        field_roles=tuple(dict.fromkeys(role for dataset in datasets for role in dataset.field_roles)),
        is_instrument_output=all(dataset.is_instrument_output for dataset in datasets),
        um_per_file_unit=first_dataset.um_per_file_unit if has_common_factor else None,
        is_simulated=any(dataset.is_simulated for dataset in datasets),
        notes=(*_merge_notes(datasets, names), *notes, *embedding_notes),
        option_choices={key: first_dataset.option_choices[key] for key in common_options},
    )


def _check_compatible(datasets: list[RawDataset], names: list[str]) -> None:
    advice = "Add them as separate datasets."
    _require_consistent([dataset.has_expression for dataset in datasets], names, "expression values", advice)
    _require_consistent([dataset.value_kind == "counts" for dataset in datasets], names, "counts", advice)
    _require_consistent([dataset.positions is not None for dataset in datasets], names, "coordinates", advice)
    advice = "If they have the same scale, set it with --values. Otherwise add them as separate datasets."
    for value_scale in dict.fromkeys(dataset.value_scale for dataset in datasets):
        has_scale = [dataset.value_scale == value_scale for dataset in datasets]
        _require_consistent(has_scale, names, f"{value_scale} values", advice)


def _require_consistent(flags: list[bool], names: list[str], description: str, advice: str) -> None:
    """Raise `NichelensError` if some sources have the property in `description` and others do not."""
    if len(set(flags)) > 1:
        names_with_property = format_choices(name for name, flag in zip(names, flags, strict=True) if flag)
        names_without_property = format_choices(name for name, flag in zip(names, flags, strict=True) if not flag)
        raise NichelensError(
            f"There are {description} for {names_with_property} but not for {names_without_property}. {advice}"
        )


def _unify_units(datasets: list[RawDataset], names: list[str]) -> tuple[list[RawDataset], PositionScale]:
    """Convert all coordinates to µm, unless the sources already share one scale. Also return the common scale."""
    scales = [dataset.position_scale for dataset in datasets]
    has_one_factor = len({scale.um_per_unit for scale in scales}) == 1
    has_slide_scales = any(scale.um_per_unit_by_cell is not None for scale in scales)
    if datasets[0].positions is None or (has_one_factor and not has_slide_scales):
        return datasets, scales[0]
    advice = f"Set the micrometres per unit in a column {SCALE_COLUMN!r} of a sample sheet that lists paths."
    _require_consistent([scale.um_per_unit is not None for scale in scales], names, "known units", advice)
    return [convert_to_micrometres(dataset, None) for dataset in datasets], PositionScale(1.0)


def _concatenate_positions(datasets: list[RawDataset]) -> np.ndarray | None:
    """Stack the coordinates, using the axes that all sources have and the y direction of the first source."""
    arrays = [
        dataset.positions if dataset.y_down == datasets[0].y_down else _flip_y(dataset.positions)
        for dataset in datasets
        if dataset.positions is not None
    ]
    if not arrays:
        return None
    n_axes = min(array.shape[1] for array in arrays)
    return np.concatenate([array[:, :n_axes] for array in arrays])


def _concatenate_embeddings(datasets: list[RawDataset], names: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Stack the embeddings of equal name, with NaN for the cells of a source that lacks one, and return notes.

    An embedding whose number of dimensions differs between the sources is omitted.
    """
    embeddings, notes = {}, []
    for key in dict.fromkeys(key for dataset in datasets for key in dataset.embeddings):
        dimension_counts = {dataset.embeddings[key].shape[1] for dataset in datasets if key in dataset.embeddings}
        if len(dimension_counts) > 1:
            counts_text = " and ".join(map(str, sorted(dimension_counts)))
            notes.append(
                f"The embedding {key!r} is not imported, because it has {counts_text} dimensions in the sources."
            )
            continue
        missing_row = np.full(dimension_counts.pop(), np.nan, np.float32)
        blocks = [
            dataset.embeddings.get(key, np.broadcast_to(missing_row, (len(dataset.cell_ids), len(missing_row))))
            for dataset in datasets
        ]
        embeddings[key] = np.concatenate(blocks, dtype=np.float32)
        if missing_names := [
            name for name, dataset in zip(names, datasets, strict=True) if key not in dataset.embeddings
        ]:
            notes.append(f"The embedding {key!r} has no values for the cells of {format_choices(missing_names)}.")
    if shared_keys := [key for key in embeddings if sum(key in dataset.embeddings for dataset in datasets) > 1]:
        notes.append(
            f"The embeddings {format_choices(shared_keys)} are joined as they are. They are comparable between the "
            "sources only if they were computed on all of them together."
        )
    return embeddings, notes


def _flip_y(positions: np.ndarray) -> np.ndarray:
    return positions * [1, -1, 1][: positions.shape[1]]


def _merge_gene_tables(tables: list[pd.DataFrame]) -> tuple[pd.DataFrame, list[np.ndarray], list[str]]:
    """Return the union of the feature tables, the indices of each table's genes in it, and any warning."""
    union, gene_indices = tables[0][["symbol", "id"]].copy(), [np.arange(len(tables[0]))]
    n_case_insensitive = 0
    for table in (table[["symbol", "id"]] for table in tables[1:]):
        if table.equals(union[: len(table)]):  # also matches duplicated symbols that have no ids
            gene_indices.append(np.arange(len(table)))
            continue
        match, indices = match_genes(union, table), np.full(len(table), -1)
        indices[match.second_indices] = match.first_indices
        n_case_insensitive += match.counts_by_rule[CASE_INSENSITIVE_RULE]
        is_new = indices < 0
        indices[is_new] = len(union) + np.arange(is_new.sum())
        union = pd.concat([union, table[is_new]], ignore_index=True)
        lacks_id = union["id"].to_numpy()[indices] == ""
        union.loc[indices[lacks_id], "id"] = table["id"].to_numpy()[lacks_id]
        gene_indices.append(indices)
    note = (
        f"{WARNING_PREFIX}{format_count(n_case_insensitive, 'gene')} "
        f"{pluralize(n_case_insensitive, 'matches', 'match')} between sections only if letter case is ignored. Are "
        "the sections from one species?"
    )
    return union, gene_indices, [note] if n_case_insensitive else []


def _merge_gene_panels(datasets: list[RawDataset], gene_indices: list[np.ndarray], n_genes: int) -> GenePanels:
    """Express each source's gene panels over the union of `n_genes` genes, and merge identical panels."""
    masks: list[np.ndarray] = []
    mask_indices = []
    for dataset, indices in zip(datasets, gene_indices, strict=True):
        full_panel = GenePanels(np.ones((1, len(indices)), bool), np.zeros(len(dataset.cell_ids), np.int32))
        panels = dataset.gene_panels or full_panel
        mask_indices.append(panels.cell_panel_indices + len(masks))
        is_measured = np.zeros((len(panels.is_measured), n_genes), bool)
        is_measured[:, indices] = panels.is_measured
        masks.extend(is_measured)
    codes, _ = pd.factorize(np.array([mask.tobytes() for mask in masks], object))
    _, first_indices = np.unique(codes, return_index=True)
    return GenePanels(np.array(masks)[first_indices], codes.astype(np.int32)[np.concatenate(mask_indices)])


def _describe_panels(panels: GenePanels) -> str:
    """Return a note on the shared genes. It is a warning if they are under a fifth of the smallest panel."""
    n_panels, n_genes = panels.is_measured.shape
    n_shared = int(panels.is_measured.all(axis=0).sum())
    prefix = WARNING_PREFIX if n_shared < panels.is_measured.sum(axis=1).min() / 5 else ""
    return (
        f"{prefix}{format_count(n_panels, 'gene panel')} {pluralize(n_panels, 'shares', 'share')} {n_shared:,} of "
        f"{format_count(n_genes, 'gene')}. A gene that a section lacks is treated as not measured there, not as zero."
    )


def _iter_reindexed_blocks(
    datasets: list[RawDataset], gene_indices: list[np.ndarray], n_genes: int
) -> Iterator[sparse.csr_array]:
    """Yield row blocks of every source, with column indices that refer to the union of the genes."""
    for dataset, indices in zip(datasets, gene_indices, strict=True):
        for block in iter_row_blocks(dataset.values):
            csr_arrays = block.data, indices.astype(np.int32)[block.indices], block.indptr
            yield sparse.csr_array(csr_arrays, (block.shape[0], n_genes)).sorted_indices()


def _concatenate_columns(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate metadata tables with an outer join on their columns, preserving numeric categoricals."""
    starts = np.cumsum([0, *map(len, tables)])
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        source_columns = [
            table[name].set_axis(range(start, start + len(table)))
            for table, start in zip(tables, starts, strict=False)
            if name in table
        ]
        joined_column = pd.concat(
            [column for column in source_columns if column.notna().any()] or source_columns[:1]
        ).reindex(range(starts[-1]))
        was_categorical = any(isinstance(column.dtype, pd.CategoricalDtype) for column in source_columns)
        if was_categorical and pd.api.types.is_numeric_dtype(joined_column):
            joined_column = joined_column.astype("category")
        columns[name] = joined_column
    return pd.DataFrame(columns)


def _merge_notes(datasets: list[RawDataset], names: list[str]) -> Iterator[str]:
    """Yield each distinct note once, naming its sources unless it applies to all."""
    for note in dict.fromkeys(note for dataset in datasets for note in dataset.notes):
        source_names = [name for name, dataset in zip(names, datasets, strict=True) if note in dataset.notes]
        yield note if len(source_names) == len(names) else f"{note} ({format_choices(source_names)})"
