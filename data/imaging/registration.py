"""Registration of a source to a dataset: which cells are the source's, and how its coordinates map to theirs.

Ids alone prove nothing, because they repeat between slides. A cell belongs to a source only if one transform takes the
source's positions to those of the cells with the same ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from msgspec import UNSET

from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.cell_ids import build_cell_lookup
from nichelens.data.imaging.section_matching import SectionMatcher, count_matched_cells, select_matches
from nichelens.data.imaging.sources import CellIndexLookup, ImagingSource
from nichelens.data.runtime.errors import NichelensError, format_choices

MICROMETRE_FORMATS = ("Xenium", "MERSCOPE")


@dataclass(frozen=True, eq=False)
class Registration:
    """The relation of one source to a dataset.

    Attributes
    ----------
    transform
        The 3 x 3 matrix from source coordinates to the imported positions.
    covered_cells
        The sorted indices of the imported cells that lie on the source's slide.
    find_cells
        Maps the source's ids to imported cells. None if the dataset is another segmentation of the slide.
    """

    transform: np.ndarray
    covered_cells: np.ndarray
    find_cells: CellIndexLookup | None


def find_section_cells(dataset: Dataset, section_names: Sequence[str]) -> np.ndarray:
    """Return the indices of the imported cells of some sections. Raise NichelensError for an unknown name."""
    sections = dataset.unfiltered.sections
    for name in section_names:
        if name not in sections.names:
            raise NichelensError(f"{dataset.name} has no section {name!r}. It has {format_choices(sections.names)}.")
    return np.flatnonzero(np.isin(sections.codes, [sections.names.index(name) for name in section_names]))


def require_cells(dataset: Dataset, cells: np.ndarray | None, subject: str) -> np.ndarray:
    """Return `cells`, or all imported cells if they are one section. `subject` names what is being attached."""
    _require_positions(dataset)
    if cells is None and len(names := dataset.unfiltered.sections.names) > 1:
        raise NichelensError(
            f"Nothing in {subject} says which section it shows. Choose from {format_choices(names)} with --section."
        )
    return np.arange(dataset.manifest.n_cells) if cells is None else cells


def find_file_transform(dataset: Dataset) -> np.ndarray | None:
    """Return the transform from the coordinates of the imported file to the imported positions, if it is known."""
    manifest = dataset.manifest
    if manifest.um_per_file_unit is UNSET:
        return np.eye(3) if manifest.unit is None or manifest.source_format in MICROMETRE_FORMATS else None
    return None if manifest.um_per_file_unit is None else build_affine(manifest.um_per_file_unit)


def register_source(
    dataset: Dataset,
    source: ImagingSource,
    cells: np.ndarray | None = None,
    *,
    id_columns: Sequence[str] = (),
    is_imported_source: bool = False,
) -> Registration:
    """Register `source` to `dataset`. Raise NichelensError if it is another sample, or fits several sections.

    Parameters
    ----------
    cells
        The sorted indices of the imported cells that may be the source's. By default, all may be.
    id_columns
        Metadata columns that may hold the source's ids.
    is_imported_source
        Whether `cells` were read from the same files as `source`.
    """
    _require_positions(dataset)
    dataset, name = dataset.unfiltered, source.path.name if source.path else source.format_name
    id_arrays = [pa.array(dataset.cell_ids), *(_read_ids(dataset, column) for column in id_columns)]
    source_cells = source.read_cells() if source.read_cells else None
    if source_cells is None or not len(source_cells.ids):
        cells = require_cells(dataset, cells, name)
        if (transform := find_file_transform(dataset)) is None:
            raise NichelensError(
                f"{name} has no cell table, and the scale of the file that {dataset.name} was imported from is not "
                "recorded. Attach an image file by itself, and align it by landmarks."
            )
        ids = pa.concat_arrays([array.take(cells).cast(pa.large_string()) for array in id_arrays])
        return Registration(transform, cells, build_cell_lookup(ids, np.tile(cells, len(id_arrays))))
    positions, file_transform = np.asarray(source_cells.positions, float)[:, :2], find_file_transform(dataset)
    matcher = SectionMatcher(dataset, positions, cells, file_transform, is_imported_source=is_imported_source)
    # An import that changed the ids has the original ones in a column, so the columns come first.
    matches = matcher.match_equal_ids([*id_arrays[1:], id_arrays[0]], source_cells.ids) if is_imported_source else []
    searches = (matcher.match_ids(ids, source_cells.ids) for ids in id_arrays)
    matches = matches or max(searches, key=count_matched_cells) or matcher.match_positions()
    if not matches:
        raise NichelensError(
            f"The cells of {name} are not those of {'the chosen section of ' * (cells is not None)}{dataset.name}: "
            "their ids and positions do not agree. Check that both come from the same sample. If the positions were "
            "warped, attach an image file by itself, and align it by landmarks."
        )
    matches = select_matches(matches, source.slide_name)
    best_match = max(matches, key=lambda match: len(match.cells))
    if not matcher.are_compatible(matches, best_match):
        raise NichelensError(
            f"The cells of {name} fit several sections of {dataset.name} separately. Choose one of "
            f"{format_choices(match.section_name for match in matches)} with --section."
        )
    covered_cells = np.concatenate([match.cells for match in matches])
    if best_match.rows is None:
        return Registration(best_match.transform, np.unique(covered_cells), None)
    rows = np.concatenate([match.rows for match in matches if match.rows is not None])
    find_cells = build_cell_lookup(source_cells.ids.take(rows), covered_cells)
    return Registration(best_match.transform, np.unique(covered_cells), find_cells)


def _read_ids(dataset: Dataset, column: str) -> pa.Array:
    ids = pa.array(dataset.get_column(column).series)
    return ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids


def _require_positions(dataset: Dataset) -> None:
    if not dataset.is_spatial:
        raise NichelensError(f"{dataset.name} holds dissociated cells, so it has no tissue to attach anything to.")
