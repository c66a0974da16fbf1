"""A slide with planted fiducials, written in each vendor's layout.

Each cell is a blob in the image, a square outline and one transcript of `MARKER_GENE`, all centred on one point. The
writers convert pixels to each vendor's coordinates by its documented convention, and use no code of the readers.
"""

import json
from dataclasses import dataclass

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import shapely
import tifffile
from PIL import Image

from tests.readers.builders import make_directory, write_tenx_h5

WIDTH_PX, HEIGHT_PX, CELL_COUNT = 192, 128, 24
MARKER_GENE = "Gad1"
GENES = [MARKER_GENE, "Slc17a7", "Aqp4"]
COUNTS = np.column_stack([np.ones(CELL_COUNT, int), np.arange(CELL_COUNT) % 3, np.full(CELL_COUNT, 2)])
SQUARE_PX = 7 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
XENIUM_PIXEL_UM = 0.2125
COSMX_FIELD_SIZE_PX = 96, 64


@dataclass(frozen=True)
class Slide:
    centres: np.ndarray  # in pixels, from the top left corner of the image
    pixels: np.ndarray  # uint8

    @property
    def rgb_pixels(self):
        return np.dstack([self.pixels] * 3)

    def get_rings(self, size=1.0):
        """Return the outlines, of shape (cells, 4, 2)."""
        return self.centres[:, None] + size * SQUARE_PX

    def get_transcripts(self):
        """Return the cell index, the gene and the position of the transcripts that `COUNTS` counts."""
        cells, genes = (np.repeat(indices, COUNTS[COUNTS > 0]) for indices in np.nonzero(COUNTS))
        offsets = np.array([[0, 0], [4, 1], [-2, -0.5]])[genes] * np.where(genes == 1, 0, 1)[:, None]
        offsets[genes == 2] *= np.resize([1, -1], (genes == 2).sum())[:, None]  # the mean remains the centre
        return cells, np.array(GENES)[genes], self.centres[cells] + offsets


def plant_slide(seed=0):
    rng = np.random.default_rng(seed)
    centres = np.mgrid[16:WIDTH_PX:32, 16:HEIGHT_PX:32].reshape(2, -1).T + rng.uniform(-4, 4, (CELL_COUNT, 2))
    y, x = np.mgrid[:HEIGHT_PX, :WIDTH_PX] + 0.5
    blobs = np.exp(-((x[..., None] - centres[:, 0]) ** 2 + (y[..., None] - centres[:, 1]) ** 2) / 12).sum(axis=2)
    return Slide(centres, np.rint(250 * blobs).astype(np.uint8))


def build_vertex_table(ids, rings):
    x, y = rings.reshape(-1, 2).T
    return pd.DataFrame({"cell_id": np.repeat(ids, rings.shape[1]), "vertex_x": x, "vertex_y": y})


def write_xenium(directory, slide, prefix="", ids=None, unassigned_id="UNASSIGNED"):
    ids = np.array([f"aaaaaa{chr(97 + index)}a-1" for index in range(CELL_COUNT)] if ids is None else ids, object)
    barcodes = [cell_id.decode() if isinstance(cell_id, bytes) else str(cell_id) for cell_id in ids]
    write_tenx_h5(make_directory(directory) / f"{prefix}cell_feature_matrix.h5", barcodes, COUNTS, GENES)
    x, y = (slide.centres * XENIUM_PIXEL_UM).T
    pd.DataFrame({"cell_id": ids, "x_centroid": x, "y_centroid": y}).to_parquet(directory / f"{prefix}cells.parquet")
    for name, size in ("cell", 1), ("nucleus", 0.5):
        table = build_vertex_table(ids, slide.get_rings(size) * XENIUM_PIXEL_UM)
        table.to_parquet(directory / f"{prefix}{name}_boundaries.parquet")
    cells, genes, points = slide.get_transcripts()
    x, y = (points * XENIUM_PIXEL_UM).T
    table = pd.DataFrame({"cell_id": ids[cells], "feature_name": genes, "x_location": x, "y_location": y, "qv": 20.0})
    table.loc[len(table)] = [ids[0], MARKER_GENE, x[0] + 1, y[0] + 1, 19.9]
    table.loc[len(table)] = [unassigned_id, GENES[1], 0.1, 0.1, 40.0]
    table.to_parquet(directory / f"{prefix}transcripts.parquet")
    metadata = {"axes": "YX", "Channel": {"Name": ["DAPI"]}}
    tifffile.imwrite(directory / f"{prefix}morphology_focus.ome.tif", slide.pixels.astype(np.uint16), metadata=metadata)
    (directory / f"{prefix}experiment.xenium").write_text(json.dumps({"pixel_size": XENIUM_PIXEL_UM}))
    return directory


def write_rotated_image(directory, slide):
    """Write an H&E that is turned by 90 degrees and twice as fine, with Xenium Explorer's matrix. Return both paths."""
    pixels = np.rot90(slide.rgb_pixels).repeat(2, axis=0).repeat(2, axis=1)
    paths = make_directory(directory) / "run_he_image.ome.tif", directory / "run_he_imagealignment.csv"
    tifffile.imwrite(paths[0], pixels, photometric="rgb")
    np.savetxt(paths[1], [[0, -0.5, WIDTH_PX], [0.5, 0, 0], [0, 0, 1]], delimiter=",")
    return paths


def write_merscope(directory, slide, *, is_early=False):
    """Write current output, or with `is_early` that with HDF5 outlines, 39-digit ids and only a manifest."""
    ids = np.array([str(10 ** (38 if is_early else 18) + 1 + index) for index in range(CELL_COUNT)], object)
    pixel_um, origin = 0.108, np.array([-37.3, 811.9])
    images = make_directory(directory / "images")
    pd.DataFrame(COUNTS, ids, GENES).to_csv(directory / "cell_by_gene.csv", index_label="" if is_early else "cell")
    cell_table = pd.DataFrame(origin + slide.centres * pixel_um, ids, ["center_x", "center_y"])
    cell_table.to_csv(directory / "cell_metadata.csv", index_label="" if is_early else "EntityID")
    cells, genes, points = slide.get_transcripts()
    table = pd.DataFrame(origin + points * pixel_um, columns=["global_x", "global_y"]).assign(x=0, y=0, gene=genes)
    (table if is_early else table.assign(cell_id=ids[cells])).to_csv(directory / "detected_transcripts.csv")
    # Only the middle plane is in place.
    rings_by_plane = [origin + (slide.get_rings() + 5 * (plane - 1)) * pixel_um for plane in range(3)]
    for plane in range(3):
        tifffile.imwrite(images / f"mosaic_DAPI_z{plane}.tif", np.roll(slide.pixels, 5 * (plane - 1), axis=0))
    if is_early:
        corner = origin + np.multiply([WIDTH_PX, HEIGHT_PX], pixel_um)
        (images / "manifest.json").write_text(json.dumps({"bbox_microns": [*origin, *corner], "microns_per_pixel": 1}))
        with h5py.File(make_directory(directory / "cell_boundaries") / "feature_data_0.hdf5", "w") as file:
            for plane, rings in enumerate(rings_by_plane):
                for cell_id, ring in zip(ids, rings, strict=True):
                    file[f"featuredata/{cell_id}/zIndex_{plane}/p_0/coordinates"] = ring[None]
        return directory
    matrix = [[1 / pixel_um, 0, -origin[0] / pixel_um], [0, 1 / pixel_um, -origin[1] / pixel_um], [0, 0, 1]]
    np.savetxt(images / "micron_to_mosaic_pixel_transform.csv", matrix)
    geometries = shapely.multipolygons(shapely.polygons(np.concatenate(rings_by_plane))[:, None])
    table = pd.DataFrame({"EntityID": np.tile(ids.astype(np.int64), 3), "ZIndex": np.repeat(range(3), CELL_COUNT)})
    table.assign(Geometry=shapely.to_wkb(geometries), Type="cell").to_parquet(directory / "cell_boundaries.parquet")
    return directory


def write_cosmx(directory, slide, convention="atomx"):
    """Write four fields of view in the `convention` "early", "atomx" or "mirrored"."""
    size, x_sign, y_sign = np.array(COSMX_FIELD_SIZE_PX), *((-1, 1) if convention == "mirrored" else (1, -1))
    corners = slide.centres // size * size
    fields = (corners // size @ [1, 2] + 1).astype(int)
    numbers = pd.Series(fields).groupby(fields).cumcount().to_numpy() + 1

    def build_table(cells, points, names=("x_{}_px", "y_{}_px"), id_name="cell_ID"):
        local = points - corners[cells]
        if convention == "early":
            local[:, 1] = size[1] - local[:, 1]
        columns = {"fov": fields[cells], id_name: numbers[cells]}
        for frame, values in ("local", local), ("global", points * [x_sign, y_sign] + [5000.4, -9000.7]):
            columns |= {name.format(frame): axis for name, axis in zip(names, values.T, strict=True)}
        return pd.DataFrame(columns)

    cell_table = build_table(np.arange(CELL_COUNT), slide.centres, ("CenterX_{}_px", "CenterY_{}_px"))
    cell_table.to_csv(make_directory(directory) / "S1_metadata_file.csv.gz", index=False)
    counts = cell_table[["fov", "cell_ID"]].join(pd.DataFrame(COUNTS, columns=GENES))
    counts.to_csv(directory / "S1_exprMat_file.csv", index=False)
    polygons = build_table(np.repeat(range(CELL_COUNT), 4), slide.get_rings().reshape(-1, 2), id_name="cellID")
    if convention == "mirrored":  # these exports turn the polygons' global coordinates around each field's origin
        polygons["x_global_px"] += 2 * polygons["x_local_px"]
        polygons["y_global_px"] -= 2 * polygons["y_local_px"]
    polygons.to_csv(directory / "S1-polygons.csv", index=False)
    cells, genes, points = slide.get_transcripts()
    build_table(cells, points).assign(target=genes).to_csv(directory / "S1_tx_file.csv.gz", index=False)
    for field, (left, top) in enumerate([(0, 0), (size[0], 0), (0, size[1]), size], 1):
        pixels = slide.rgb_pixels[top : top + size[1], left : left + size[0]]
        if convention == "early":
            path = make_directory(directory / "CellComposite") / f"CellComposite_F{field:03d}.jpg"
            Image.fromarray(pixels).save(path, quality=98)
        else:
            path = (
                make_directory(directory / "CellStatsDir/Morphology2D") / f"20240101_S1_C902_P99_N99_F{field:05d}.TIF"
            )
            reagents = [{"Fluorophore": {"ChannelId": "U"}, "BiologicalTarget": "DAPI"}]
            description = json.dumps({"ChannelOrder": "BU", "MorphologyKit": {"MorphologyReagents": reagents}})
            pages = np.stack([0 * pixels[..., 0], pixels[..., 0]]).astype(np.uint16)
            tifffile.imwrite(path, pages, description=description, metadata=None, photometric="minisblack")
    return directory


def write_visium(directory, slide, kind="spots", factor=0.125):
    """Write "spots", HD "bins" or HD "cells", with `slide.pixels` as the preview that `factor` scales."""
    matrix_directory = (
        directory / {"spots": "", "bins": "binned_outputs/square_008um", "cells": "segmented_outputs"}[kind]
    )
    spatial = make_directory(matrix_directory / "spatial")
    scale_factors = {"tissue_hires_scalef": factor, "tissue_lowres_scalef": factor / 4, "microns_per_pixel": 0.5}
    (spatial / "scalefactors_json.json").write_text(json.dumps(scale_factors))
    Image.fromarray(slide.rgb_pixels).save(make_directory(directory / "spatial") / "tissue_hires_image.png")
    pattern = {"spots": "AAAC{:04d}-1", "bins": "s_008um_00001_{:05d}-1", "cells": "cellid_{:09d}-1"}[kind]
    barcodes = [pattern.format(index + 1) for index in range(CELL_COUNT)]
    matrix_name = f"filtered_feature_{'cell' if kind == 'cells' else 'bc'}_matrix.h5"
    write_tenx_h5(matrix_directory / matrix_name, barcodes, COUNTS, GENES)
    if kind == "cells":
        for name, size in ("cell", 1), ("nucleus", 0.5):
            features = [
                {
                    "type": "Feature",
                    "properties": {"cell_id": number},
                    "geometry": shapely.Polygon(ring).__geo_interface__,
                }
                for number, ring in enumerate(slide.get_rings(size) / factor, 1)
            ]
            content = json.dumps({"type": "FeatureCollection", "features": features})
            (matrix_directory / f"{name}_segmentations.geojson").write_text(content)
        return directory
    x, y = (slide.centres / factor).T
    table = pd.DataFrame({"barcode": barcodes, "in_tissue": 1, "array_row": range(CELL_COUNT), "array_col": 0})
    table = table.assign(pxl_row_in_fullres=y, pxl_col_in_fullres=x)
    if kind == "spots":
        table.to_csv(spatial / "tissue_positions_list.csv", index=False, header=False)
    else:
        table.to_parquet(spatial / "tissue_positions.parquet")
    return directory


def build_anndata(slides):
    """Return one library for each of `slides`, as squidpy concatenates them. Each has another scale factor."""
    libraries, parts = {}, []
    for number, slide in enumerate(slides, 1):
        name, factor = f"slide{number}", 0.1 * number
        obs = pd.DataFrame({"library_id": name}, [f"AAAC{index}-{number}" for index in range(CELL_COUNT)])
        parts.append(ad.AnnData(COUNTS, obs, pd.DataFrame(index=GENES), obsm={"spatial": slide.centres / factor}))
        images = {"hires": slide.rgb_pixels.astype(np.float32) / 255, "lowres": slide.rgb_pixels[::4, ::4]}
        libraries[name] = {"images": images, "scalefactors": {"tissue_hires_scalef": factor, "tissue_lowres_scalef": 1}}
    adata = ad.concat(parts)
    adata.uns |= {"spatial": libraries, "spatial_units": "um"}
    return adata
