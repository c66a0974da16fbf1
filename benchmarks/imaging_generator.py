"""Write a Xenium output directory of any size, with a JPEG 2000 image, outlines and transcripts.

The cells' shapes and stains repeat every `PERIOD_PX` pixels, so that few tiles have to be encoded. A reader must still
decode every tile. Cell types, counts and transcripts do not repeat.

    python benchmarks/imaging_generator.py DIRECTORY [--width 40000] [--height 30000] [--transcripts-per-cell 200]
"""

import argparse
import json
import math
import uuid
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
import tifffile
from scipy import ndimage, sparse
from scipy.spatial import KDTree

PIXEL_SIZE_UM = 0.2125
PERIOD_PX, TILE_SIZE_PX = 2048, 1024
CELLS_PER_PERIOD = 60  # along each axis, which gives a million cells in 40,000 x 30,000 pixels
VERTEX_COUNT = 24
NUCLEUS_SCALE = 0.55
CHANNEL_NAMES = ("DAPI", "ATP1A1/CD45/E-Cadherin", "18S", "alphaSMA/Vimentin")
GENE_NAMES = [f"Gene{index:03}" for index in range(350)]
TYPE_COUNT = 12
SPILL_FRACTION = 0.12
CELLS_PER_BATCH = 5000


@dataclass(frozen=True)
class Patch:
    """One period of the tissue: the centres of its cells and their vertices relative to those, in pixels."""

    centres: np.ndarray
    vertices: np.ndarray
    stains: np.ndarray


def build_patch(rng: np.random.Generator) -> Patch:
    lattice = np.array(list(np.ndindex(CELLS_PER_PERIOD, CELLS_PER_PERIOD)))
    centres = (lattice + rng.uniform(0.15, 0.85, lattice.shape)) * PERIOD_PX / CELLS_PER_PERIOD
    periodic_centres = np.vstack([centres + np.multiply(shift, PERIOD_PX) for shift in product((0, -1, 1), repeat=2)])
    polygons = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(periodic_centres), ordered=True))
    rings = shapely.get_exterior_ring(shapely.buffer(shapely.buffer(polygons[: len(centres)], -6), 5))
    points = shapely.line_interpolate_point(rings[:, None], np.arange(VERTEX_COUNT) / VERTEX_COUNT, normalized=True)
    vertices = shapely.get_coordinates(points).reshape(len(centres), VERTEX_COUNT, 2) - centres[:, None]

    pixel_centres = np.stack(np.meshgrid(*[np.arange(PERIOD_PX) + 0.5] * 2), axis=-1)
    distances, cells = KDTree(centres, boxsize=PERIOD_PX).query(pixel_centres, 2)
    depth = 1 - distances[..., 0] / distances[..., 1]  # 0 at a cell's border and 1 at its centre
    shapes = depth > 0.62, np.exp(-((depth / 0.09) ** 2)), (depth > 0.1) & (depth < 0.62), depth > 0.1
    stains = []
    for shape, shape_parameter in zip(shapes, (8, 4, 3, 0.3), strict=True):
        brightness = rng.gamma(shape_parameter, 1 / shape_parameter, len(centres))[cells[..., 0]]
        texture = np.exp(ndimage.gaussian_filter(rng.normal(size=depth.shape), 2, mode="wrap"))
        stains.append(rng.poisson(60 + 1500 * ndimage.gaussian_filter(shape * brightness, 1, mode="wrap") * texture))
    return Patch(centres, vertices, np.clip(stains, 0, 65535).astype(np.uint16))


def write_image(directory: Path, stains: np.ndarray, width: int, height: int) -> None:
    """Write one pyramidal OME-TIFF for each channel, which names the other files as Xenium's do."""
    directory.mkdir(exist_ok=True)
    names = [f"morphology_focus_{index:04}.ome.tif" for index in range(len(stains))]
    uuids = [uuid.uuid5(uuid.NAMESPACE_OID, name).urn for name in names]
    elements = [
        f'<Channel ID="Channel:{i}" Name="{name}" SamplesPerPixel="1"/>' for i, name in enumerate(CHANNEL_NAMES)
    ]
    elements += [
        f'<TiffData FirstC="{index}" PlaneCount="1"><UUID FileName="{name}">{uuids[index]}</UUID></TiffData>'
        for index, name in enumerate(names)
    ]
    level_count = max(1, math.ceil(math.log2(max(width, height) / TILE_SIZE_PX)) + 1)
    for name, file_uuid, stain in zip(names, uuids, stains, strict=True):
        description = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{file_uuid}"><Image ID="Image:0">'
            f'<Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="{width}" SizeY="{height}" SizeZ="1" '
            f'SizeC="{len(names)}" SizeT="1" PhysicalSizeX="{PIXEL_SIZE_UM}" PhysicalSizeY="{PIXEL_SIZE_UM}">'
            f"{''.join(elements)}</Pixels></Image></OME>"
        )
        with tifffile.TiffWriter(directory / name, bigtiff=True, ome=False) as writer:
            for level in range(level_count):
                options = {"subfiletype": 1} if level else {"subifds": level_count - 1, "description": description}
                _write_level(writer, stain, (height >> level, width >> level), options)
                stain = stain.reshape(len(stain) // 2, 2, -1, 2).mean(axis=(1, 3)).round().astype(np.uint16)


def _write_level(writer: tifffile.TiffWriter, stain: np.ndarray, shape: tuple[int, int], options: dict) -> None:
    stain = np.tile(stain, [max(1, TILE_SIZE_PX // len(stain))] * 2)
    period = len(stain) // TILE_SIZE_PX
    tiles = stain.reshape(period, TILE_SIZE_PX, period, TILE_SIZE_PX).swapaxes(1, 2)
    encoded_tiles = {
        index: imagecodecs.jpeg2k_encode(tiles[index].copy(), codecformat="J2K", reversible=True)
        for index in np.ndindex(period, period)
    }
    indices = np.ndindex(*(math.ceil(length / TILE_SIZE_PX) for length in shape))
    writer.write(
        (encoded_tiles[row % period, column % period] for row, column in indices),
        shape=shape,
        dtype=np.uint16,
        tile=(TILE_SIZE_PX, TILE_SIZE_PX),
        compression="jpeg2000",
        metadata=None,
        **options,
    )


def place_cells(patch: Patch, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the patch cell and the position in µm of each cell."""
    origins = np.array(list(np.ndindex(math.ceil(width / PERIOD_PX), math.ceil(height / PERIOD_PX)))) * PERIOD_PX
    positions = (origins[:, None] + patch.centres).reshape(-1, 2)
    indices = np.flatnonzero(((positions > 20) & (positions < np.array([width, height]) - 20)).all(axis=1))
    return indices % len(patch.centres), positions[indices] * PIXEL_SIZE_UM


def assign_types(positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return cell types that form bands and islands of several hundred micrometres."""
    scores = rng.gumbel(size=(len(positions), TYPE_COUNT))
    for _ in range(3):
        scores += 2.5 * np.sin(positions @ rng.normal(0, 0.004, (2, TYPE_COUNT)) + rng.uniform(0, 7, TYPE_COUNT))
    return scores.argmax(axis=1)


def write_outlines(path: Path, cell_ids: pa.Array, positions: np.ndarray, vertices: np.ndarray) -> None:
    closed = (positions[:, None] + vertices[:, [*range(VERTEX_COUNT), 0]]).astype(np.float32).reshape(-1, 2)
    cells = np.repeat(np.arange(len(positions)), VERTEX_COUNT + 1)
    columns = {"vertex_x": closed[:, 0], "vertex_y": closed[:, 1], "label_id": cells + 1}
    pq.write_table(pa.table({"cell_id": cell_ids.take(cells)} | columns), path, compression="zstd")


def write_transcripts(
    path: Path,
    cell_ids: pa.Array,
    positions: np.ndarray,
    vertices: np.ndarray,
    cell_types: np.ndarray,
    mean_count: float,
    rng: np.random.Generator,
) -> sparse.csr_array:
    """Write the transcripts in random order within each batch of cells, and return the count matrix."""
    profiles = rng.lognormal(0, 1.5, len(GENE_NAMES)) * rng.gamma(0.3, 1, (TYPE_COUNT, len(GENE_NAMES)))
    gene_samples = np.array([rng.choice(len(GENE_NAMES), 50_000, p=profile / profile.sum()) for profile in profiles])
    gene_names, blocks = pa.array(GENE_NAMES), []
    fields = dict.fromkeys(("cell_id", "feature_name"), pa.string())
    schema = pa.schema(fields | dict.fromkeys(("x_location", "y_location", "z_location", "qv"), pa.float32()))
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=list(fields)) as writer:
        for start in range(0, len(positions), CELLS_PER_BATCH):
            cell_count = min(CELLS_PER_BATCH, len(positions) - start)
            size = round(cell_count * mean_count)
            cells = start + rng.integers(cell_count, size=size)
            is_spilled = rng.random(size) < SPILL_FRACTION
            donors = (cells + is_spilled * rng.choice([-1, 1], size)).clip(0, len(positions) - 1)
            genes = gene_samples[cell_types[donors], rng.integers(gene_samples.shape[1], size=size)]
            corners, weights = rng.integers(VERTEX_COUNT, size=size), rng.random((size, 1))
            offsets = weights * vertices[cells, corners] + (1 - weights) * vertices[cells, corners - 1]
            x, y = (positions[cells] + offsets * np.sqrt(rng.random((size, 1)))).astype(np.float32).T
            z, quality = rng.uniform(5, 15, size).astype(np.float32), np.full(size, 40, np.float32)
            writer.write_table(pa.table([cell_ids.take(cells), gene_names.take(genes), x, y, z, quality], schema))
            counts = np.bincount((cells - start) * len(GENE_NAMES) + genes, minlength=cell_count * len(GENE_NAMES))
            blocks.append(sparse.csr_array(counts.reshape(cell_count, -1).astype(np.int32)))
    return sparse.vstack(blocks, "csr")


def write_matrix(path: Path, counts: sparse.csr_array, cell_ids: pa.Array) -> None:
    with h5py.File(path, "w") as file:
        matrix = file.create_group("matrix")
        matrix.update(data=counts.data, indices=counts.indices, indptr=counts.indptr, shape=counts.shape[::-1])
        matrix["barcodes"] = np.array(cell_ids.to_pylist(), "S")
        for key, values in ("id", GENE_NAMES), ("name", GENE_NAMES), ("feature_type", ["Gene Expression"]):
            matrix[f"features/{key}"] = np.resize(np.array(values, "S"), len(GENE_NAMES))


def write_xenium_directory(directory: Path, width: int, height: int, transcripts_per_cell: float) -> None:
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True, exist_ok=True)
    patch = build_patch(rng)
    write_image(directory / "morphology_focus", patch.stains, width, height)
    patch_cells, positions = place_cells(patch, width, height)
    vertices = (patch.vertices * PIXEL_SIZE_UM).astype(np.float32)[patch_cells]
    to_letters = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
    cell_ids = pa.array([f"{index:08x}".translate(to_letters) + "-1" for index in range(len(positions))])
    cell_types = assign_types(positions, rng)
    write_outlines(directory / "cell_boundaries.parquet", cell_ids, positions, vertices)
    write_outlines(directory / "nucleus_boundaries.parquet", cell_ids, positions, vertices * NUCLEUS_SCALE)
    counts = write_transcripts(
        directory / "transcripts.parquet", cell_ids, positions, vertices, cell_types, transcripts_per_cell, rng
    )
    write_matrix(directory / "cell_feature_matrix.h5", counts, cell_ids)
    cell_table = {
        "cell_id": cell_ids,
        "x_centroid": positions[:, 0],
        "y_centroid": positions[:, 1],
        "transcript_counts": counts.sum(axis=1),
        "cell_type": pa.array([f"Type {index + 1}" for index in range(TYPE_COUNT)]).take(cell_types),
    }
    pq.write_table(pa.table(cell_table), directory / "cells.parquet")
    experiment = {"pixel_size": PIXEL_SIZE_UM, "analysis_sw_version": "xenium-3.0.0.15", "num_cells": len(positions)}
    (directory / "experiment.xenium").write_text(json.dumps(experiment))
    print(f"{len(positions):,} cells, {counts.sum():,} transcripts, {width:,} x {height:,} pixels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--width", type=int, default=40_000)
    parser.add_argument("--height", type=int, default=30_000)
    parser.add_argument("--transcripts-per-cell", type=float, default=200)
    arguments = parser.parse_args()
    write_xenium_directory(arguments.directory, arguments.width, arguments.height, arguments.transcripts_per_cell)


if __name__ == "__main__":
    main()
