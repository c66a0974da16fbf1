"""Combine the predictions of a query's pairings into one `LocateOutput`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.layout_verdicts import format_verdict
from nichelens.data.core.neighbours.search import NeighbourBlock, NeighbourTable, find_nearest_neighbours
from nichelens.data.core.outputs import FileWriter
from nichelens.data.core.standard_outputs import VERDICT_LEVELS, LayoutVerdict
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.heap import trim_heap
from nichelens.data.runtime.progress import Progress
from nichelens.models.remap.model.embedding_neighbours import find_embedding_neighbours
from nichelens.models.remap.model.prediction import (
    TABLE_NEIGHBOURS,
    MappingModel,
    Prediction,
    TileProbabilities,
    create_empty_table,
)
from nichelens.models.remap.model.validation import StoredValidationSet
from nichelens.models.remap.notes import build_notes
from nichelens.models.remap.output import (
    AGREEMENT_COLUMN,
    NOVELTY_COLUMN,
    PAIRING_INDEX_COLUMN,
    PRECISION_COLUMN,
    SECTION_COLUMN,
    UNCERTAINTY_COLUMN,
    VERDICT_COLUMN,
    LocateOutput,
    PairingSummary,
)
from nichelens.models.remap.reference_sections import build_reference_sections
from nichelens.models.remap.storage import get_model_file_name, save_model
from nichelens.models.remap.verdict import QueryAssessment


@dataclass(frozen=True, eq=False)
class MappedCells:
    """The `prediction` for the query's `cell_indices`, and its `assessment`."""

    cell_indices: np.ndarray
    prediction: Prediction
    assessment: QueryAssessment


@dataclass(frozen=True, eq=False)
class PairingResult:
    """One pairing's model, with the query `cells` that it mapped."""

    summary: PairingSummary
    model: MappingModel
    model_genes: pd.DataFrame
    validation: StoredValidationSet
    cells: MappedCells


def build_output(
    query: Dataset, results: list[PairingResult], unit: str | None, y_down: bool, progress: Progress
) -> LocateOutput:
    """Scatter the predictions of `results` into arrays that cover all cells of `query`.

    `unit` and `y_down` describe the reference's coordinates.
    """
    groups = [_restore_constant_z(result.cells, result.summary.constant_z) for result in results]
    summaries = [result.summary for result in results]
    if len({summary.name for summary in summaries}) < len(summaries):
        summaries = [msgspec.structs.replace(summary, name=summary.group) for summary in summaries]
    names = tuple(summary.name for summary in summaries)

    pairing_codes = np.full(query.n_cells, -1, np.int32)
    positions, mean_positions = np.full((2, query.n_cells, groups[0].prediction.positions.shape[1]), np.nan)
    files: dict[str, FileWriter] = {}
    for index, (result, cells) in enumerate(zip(results, groups, strict=True)):
        pairing_codes[cells.cell_indices] = index
        positions[cells.cell_indices] = cells.prediction.displayed_positions
        mean_positions[cells.cell_indices] = cells.prediction.positions
        files[get_model_file_name(index)] = partial(save_model, result.model)
        files[StoredValidationSet.get_file_name(index)] = result.validation.save

    cell_table, verdict = _build_cell_table(query.n_cells, groups), _combine_verdicts(names, groups)
    sections = build_reference_sections([cells.prediction for cells in groups], summaries, pairing_codes)
    if sections:
        cell_table[SECTION_COLUMN] = pd.Categorical.from_codes(sections.codes, pd.Index(sections.names))
    notes = build_notes(summaries, int((pairing_codes < 0).sum()), int(cell_table[NOVELTY_COLUMN].sum()))
    systems = _build_coordinate_systems(query.sections, Groups(pairing_codes, names))
    top_tiles = _merge_tile_probabilities(query.n_cells, groups)
    table = None
    if any(cells.prediction.is_distance_based for cells in groups):
        table = _merge_neighbour_tables(query, groups, progress.start_stage("Finding neighbours", 0, 1))
    gene_tables = [result.model_genes.assign(**{PAIRING_INDEX_COLUMN: index}) for index, result in enumerate(results)]
    return LocateOutput(
        positions=positions,
        mean_positions=mean_positions,
        is_sampled=any(result.cells.prediction.layout_positions is not None for result in results),
        coordinate_system_codes=systems.codes,
        coordinate_system_names=systems.names,
        facet_codes=pairing_codes,
        facet_names=names,
        section_column=SECTION_COLUMN if sections else None,
        unit=unit,
        y_down=y_down,
        position_samples=None if table else _merge_position_samples(query.n_cells, groups),
        neighbour_indices=table.indices if table else None,
        neighbour_distances=table.distances if table else None,
        cell_table=cell_table,
        gene_table=pd.concat(gene_tables),
        pairings=summaries,
        tile_centres=top_tiles.centres if top_tiles else None,
        top_tile_indices=top_tiles.tile_indices if top_tiles else None,
        top_tile_probabilities=top_tiles.probabilities if top_tiles else None,
        verdict=verdict,
        notes=[*notes, format_verdict(verdict)],
        files=files,
    )


def _build_cell_table(n_cells: int, groups: list[MappedCells]) -> pd.DataFrame:
    uncertainty, scores, precisions = np.full((3, n_cells), np.nan, np.float32)
    is_novel, level_indices = np.zeros(n_cells, bool), np.full(n_cells, -1, np.int8)
    for cells in groups:
        rows, assessment = cells.cell_indices, cells.assessment
        is_novel[rows], level_indices[rows] = assessment.is_novel, assessment.level_indices
        scores[rows], precisions[rows] = assessment.agreement_scores, assessment.precisions
        if cells.prediction.uncertainty is not None:
            uncertainty[rows] = cells.prediction.uncertainty
    return pd.DataFrame(
        {
            UNCERTAINTY_COLUMN: uncertainty,
            NOVELTY_COLUMN: is_novel,
            AGREEMENT_COLUMN: scores,
            PRECISION_COLUMN: precisions,
            VERDICT_COLUMN: pd.Categorical.from_codes(level_indices, pd.Index(VERDICT_LEVELS)),
        }
    )


def _combine_verdicts(names: tuple[str, ...], groups: list[MappedCells]) -> LayoutVerdict:
    """Return the level of the worst pairing, since the analyses of a layout pool all of them."""
    verdicts = {name: cells.assessment.verdict for name, cells in zip(names, groups, strict=True)}
    worst_name = min(verdicts, key=lambda name: VERDICT_LEVELS.index(verdicts[name].level))
    level, reasons = verdicts[worst_name].level, verdicts[worst_name].reasons
    if len(verdicts) > 1:
        clauses = [
            f"{other_level} for {format_choices(level_names) if len(level_names) < len(names) else 'all'}"
            for other_level in VERDICT_LEVELS
            if (level_names := [name for name, verdict in verdicts.items() if verdict.level == other_level])
        ]
        reasons = [f"By reference: {'; '.join(clauses)}.", f"{worst_name}: {reasons[0]}", *reasons[1:]]
    return LayoutVerdict(level=level, reasons=reasons, column=VERDICT_COLUMN)


def _restore_constant_z(cells: MappedCells, constant_z: float | None) -> MappedCells:
    """Append the z coordinate of a flat 3D reference to all predicted coordinates."""
    if constant_z is None:
        return cells

    def append_z(points: np.ndarray) -> np.ndarray:
        return np.concatenate([points, np.full((*points.shape[:-1], 1), constant_z)], axis=-1)

    prediction = cells.prediction
    top_tiles, samples = prediction.tile_probabilities, prediction.position_samples
    prediction = replace(
        prediction,
        positions=append_z(prediction.positions),
        layout_positions=append_z(prediction.displayed_positions),
        position_samples=None if samples is None else append_z(samples),
        tile_probabilities=top_tiles and replace(top_tiles, centres=append_z(top_tiles.centres)),
    )
    return replace(cells, prediction=prediction)


def _build_coordinate_systems(sections: Groups, pairings: Groups) -> Groups:
    """Return one coordinate system for each combination of query section and pairing that has cells."""
    is_mapped, codes = pairings.codes >= 0, np.full(len(pairings.codes), -1, np.int32)
    combined_codes = sections.codes[is_mapped] * len(pairings) + pairings.codes[is_mapped]
    combinations, codes[is_mapped] = np.unique(combined_codes, return_inverse=True)
    section_codes, pairing_codes = np.divmod(combinations, len(pairings))
    has_several_pairings = np.bincount(section_codes) > 1
    names = (
        sections.names[section] + (f" on {pairings.names[pairing]}" if has_several_pairings[section] else "")
        for section, pairing in zip(section_codes, pairing_codes, strict=True)
    )
    return Groups(codes, tuple(names))


def _merge_neighbour_tables(query: Dataset, groups: list[MappedCells], progress: Progress) -> NeighbourTable:
    """Build one neighbour table for all pairings.

    Pairings that predict positions are included, because a layout's table must cover all of its cells.
    """
    all_samples = [cells.prediction.position_samples for cells in groups]
    n_samples = min(1 if samples is None else len(samples) for samples in all_samples)
    trim_heap()
    table = create_empty_table(n_samples, query.n_cells)
    n_processed = 0
    for cells in groups:
        specimens = Groups(query.sections.codes[cells.cell_indices], query.sections.names)
        query_indices = np.append(cells.cell_indices, -1).astype(np.int32)  # maps the padding index -1 to itself
        for sample_index in range(n_samples):
            for block in _iter_neighbours(cells.prediction, sample_index, specimens):
                table.indices[sample_index, query_indices[block.cells]] = query_indices.take(block.indices)
                table.distances[sample_index, query_indices[block.cells]] = block.distances
                n_processed += len(block.cells)
                progress.report_fraction(n_processed / (n_samples * query.n_cells))
    return table


def _iter_neighbours(prediction: Prediction, sample_index: int, specimens: Groups) -> Iterator[NeighbourBlock]:
    if prediction.neighbour_table:
        return prediction.neighbour_table.iter_neighbours(TABLE_NEIGHBOURS, sample_index, None, np.inf)
    points = prediction.positions if prediction.position_samples is None else prediction.position_samples[sample_index]
    search = find_embedding_neighbours if points.shape[1] > 3 else find_nearest_neighbours
    return search(points, specimens, TABLE_NEIGHBOURS)


def _merge_position_samples(n_cells: int, groups: list[MappedCells]) -> np.ndarray | None:
    """Return the samples (n_samples, n_cells, n_axes) with NaN for unmapped cells, or None if the method has none."""
    if (first_samples := groups[0].prediction.position_samples) is None:
        return None
    samples = np.full((len(first_samples), n_cells, first_samples.shape[2]), np.nan)
    for cells in groups:
        samples[:, cells.cell_indices] = cells.prediction.position_samples
    return samples


def _merge_tile_probabilities(n_cells: int, groups: list[MappedCells]) -> TileProbabilities | None:
    """Concatenate the tiles of all pairings and offset their indices. Return None if no pairing has tiles."""
    cells_and_tiles = [
        (cells.cell_indices, tiles) for cells in groups if (tiles := cells.prediction.tile_probabilities)
    ]
    if not cells_and_tiles:
        return None
    centres = np.vstack([top_tiles.centres for _, top_tiles in cells_and_tiles])
    shape = n_cells, max(top_tiles.tile_indices.shape[1] for _, top_tiles in cells_and_tiles)
    tile_indices = np.zeros(shape, np.min_scalar_type(len(centres)))
    probabilities = np.zeros(shape, np.float16)
    offset = 0
    for cell_indices, top_tiles in cells_and_tiles:
        columns = slice(top_tiles.tile_indices.shape[1])
        tile_indices[cell_indices] = offset
        tile_indices[cell_indices, columns] = top_tiles.tile_indices.astype(tile_indices.dtype) + offset
        probabilities[cell_indices, columns] = top_tiles.probabilities
        offset += len(top_tiles.centres)
    return TileProbabilities(centres, tile_indices, probabilities)
