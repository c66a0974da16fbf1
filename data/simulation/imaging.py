"""Simulate the stains, outlines and transcripts of the atlas's spatial sections, consistently with their counts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nichelens.data.imaging.sources import (
    ImagePart,
    ImageSource,
    ImagingSource,
    OutlineBatch,
    OutlineSource,
    SourceCells,
    TranscriptBatch,
    TranscriptSource,
)
from nichelens.data.simulation.atlas import SectionTranscripts, SimulatedAtlas
from nichelens.data.simulation.cell_shapes import DIRECTIONS, N_VERTICES, CellShapes, sample_cell_shapes
from nichelens.data.simulation.stains import CHANNEL_NAMES, simulate_stains

FORMAT_NAME = "Simulation"
IMAGE_NAME = "Simulated stains"
UNASSIGNED_FRACTION = 0.03  # the transcripts outside all cells, relative to those in cells
BORDER_CLEARANCE = 0.015  # of the distance from a cell's position to its outline, which no transcript comes closer to


@dataclass(frozen=True, eq=False)
class SimulatedSlide:
    """The imaging of one section, and the ground truth of each transcript of `source`.

    Attributes
    ----------
    assigned_indices
        The index in the atlas's tissue of the cell that contains the transcript, or -1.
    origin_indices
        The index of the cell that produced it, or -1 for background.
    """

    source: ImagingSource
    assigned_indices: np.ndarray
    origin_indices: np.ndarray


def simulate_slide(atlas: SimulatedAtlas, section_index: int) -> SimulatedSlide:
    """Simulate the imaging of one section. The transcripts in its cells sum to exactly their counts in the atlas."""
    tissue, transcripts = atlas.tissue, atlas.transcripts[section_index]
    assert tissue.positions is not None
    rng, sections = np.random.default_rng(section_index), tissue.columns[tissue.roles.section].cat
    cell_indices = np.flatnonzero(sections.codes == section_index)
    cells = SourceCells(pa.array(tissue.cell_ids[cell_indices].tolist()), tissue.positions[cell_indices])
    type_codes = tissue.columns[tissue.roles.label].cat.codes.to_numpy()[cell_indices]
    shapes = sample_cell_shapes(cells.positions, type_codes, rng)
    pixels, pixel_transform = simulate_stains(shapes, type_codes, rng)

    # An unassigned transcript has the gene and the origin of a random assigned one.
    n_assigned = len(transcripts.gene_indices)
    templates = rng.integers(n_assigned, size=round(UNASSIGNED_FRACTION * n_assigned))
    origins = transcripts.source_indices[templates]
    x, y = np.hstack([_place_in_cells(transcripts, shapes, rng), _place_outside_cells(origins, shapes, rng)])
    assigned = np.append(transcripts.assigned_indices, np.full(len(templates), -1, np.int32))
    origins = np.append(np.where(transcripts.is_background, -1, transcripts.source_indices), origins)
    gene_indices = np.append(transcripts.gene_indices, transcripts.gene_indices[templates])
    batch = TranscriptBatch(
        x,
        y,
        pa.DictionaryArray.from_arrays(gene_indices, tissue.genes["name"].tolist()),
        pa.DictionaryArray.from_arrays(pa.array(assigned, mask=assigned < 0), cells.ids),
    )
    source = ImagingSource(
        FORMAT_NAME,
        None,
        lambda: cells,
        images=(ImageSource(IMAGE_NAME, (ImagePart(pixels, CHANNEL_NAMES),), pixel_transform),),
        outlines=(
            _build_outline_source(cells.ids, shapes.outlines, is_nucleus=False),
            _build_outline_source(cells.ids, shapes.nuclei, is_nucleus=True),
        ),
        transcripts=TranscriptSource(lambda: iter([batch]), len(x)),
        slide_name=sections.categories[section_index],
    )
    tissue_indices = np.append(cell_indices, -1)  # the last element maps -1 to itself
    return SimulatedSlide(source, tissue_indices[assigned], tissue_indices[origins])


def _build_outline_source(cell_ids: pa.Array, polygons: np.ndarray, *, is_nucleus: bool) -> OutlineSource:
    def read_batches() -> Iterator[OutlineBatch]:
        yield OutlineBatch(cell_ids, np.arange(len(polygons) + 1) * N_VERTICES, polygons.reshape(-1, 2))

    return OutlineSource(is_nucleus, read_batches, len(polygons) * N_VERTICES)


def _place_in_cells(transcripts: SectionTranscripts, shapes: CellShapes, rng: np.random.Generator) -> np.ndarray:
    """Return the x and y of the transcripts after each Voronoi region is contracted onto its cell's outline.

    A transcript that diffused across the border of a region therefore lies at the outline, on the side of its origin.
    """
    cell_indices, is_background = transcripts.assigned_indices, transcripts.is_background
    dx, dy = (transcripts.positions - shapes.positions.astype(np.float32)[cell_indices]).T
    sectors = np.arctan2(dy, dx) * np.float32(N_VERTICES / (2 * np.pi)) + N_VERTICES
    sectors[is_background] = rng.uniform(0, N_VERTICES, is_background.sum())
    fractions = np.hypot(dx, dy) / _interpolate_vertices(shapes.region_radii, cell_indices, sectors)
    fractions[is_background] = np.sqrt(rng.random(is_background.sum()))
    return _to_positions(shapes, shapes.radii, cell_indices, sectors, np.minimum(fractions, 1 - BORDER_CLEARANCE))


def _place_outside_cells(cell_indices: np.ndarray, shapes: CellShapes, rng: np.random.Generator) -> np.ndarray:
    """Return the x and y of a random point between the outline and the border of the region of each of the cells."""
    sectors, weights = rng.uniform(0, N_VERTICES, len(cell_indices)), rng.random(len(cell_indices))
    inner = _to_positions(shapes, shapes.radii, cell_indices, sectors, 1 + BORDER_CLEARANCE)
    return inner + weights * (_to_positions(shapes, shapes.region_radii, cell_indices, sectors, 1) - inner)


def _to_positions(
    shapes: CellShapes, radii: np.ndarray, cell_indices: np.ndarray, sectors: np.ndarray, fractions: np.ndarray | float
) -> np.ndarray:
    """Return the (2, n) points at `fractions` of the way from the cells' positions to the polygons with `radii`."""
    return np.array(
        [
            centres[cell_indices] + fractions * _interpolate_vertices(radii * directions, cell_indices, sectors)
            for centres, directions in zip(shapes.positions.T, DIRECTIONS.T, strict=True)
        ]
    )


def _interpolate_vertices(values: np.ndarray, cell_indices: np.ndarray, sectors: np.ndarray) -> np.ndarray:
    """Interpolate (n_cells, N_VERTICES) `values` linearly at `sectors`, which are fractional vertex indices."""
    vertices = sectors.astype(np.int32)
    flat_indices = cell_indices * np.intp(N_VERTICES) + vertices % N_VERTICES
    steps = np.roll(values, -1, axis=1) - values
    return values.take(flat_indices) + (sectors - vertices) * steps.take(flat_indices)
