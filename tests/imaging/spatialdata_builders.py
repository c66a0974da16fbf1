"""SpatialData stores of the planted slides of `vendor_builders`."""

import anndata as ad
import numpy as np
import pandas as pd
import shapely
import zarr

from tests.imaging.vendor_builders import CELL_COUNT, COUNTS, GENES, HEIGHT_PX, WIDTH_PX
from tests.readers.builders import make_directory

PIXEL_UM = 0.5  # coordinate systems are in pixels of the slide, and shapes and points in µm
INSTANCE_IDS = np.arange(CELL_COUNT) + 101


def build_transformation(kind, system, input_axes, output_axes=None, **parameters):
    sides = {"input": (input_axes, input_axes), "output": (system, output_axes or input_axes)}
    specs = {side: {"name": name, "axes": [{"name": axis} for axis in axes]} for side, (name, axes) in sides.items()}
    return {"type": kind, **specs, **parameters}


def write_raster(root, name, pixels, axes, transformations, **attributes):
    group = root.require_group(name)
    group.create_array("0", data=pixels)
    datasets = [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1] * len(axes)}]}]
    multiscale = {"axes": [{"name": axis} for axis in axes], "datasets": datasets}
    attributes["multiscales"] = [multiscale | {"coordinateTransformations": transformations}]
    group.attrs.update({"ome": attributes} if root.metadata.zarr_format == 3 else attributes)


def write_image(root, name, slide, system):
    """Write a padded and transposed image, which a translation and an affine map with permuted axes put back."""
    steps = [
        build_transformation("translation", system, "cyx", translation=[0, -10, -3]),
        build_transformation("affine", system, "cyx", "cxy", affine=np.eye(3, 4).tolist()),
    ]
    sequence = build_transformation("sequence", system, "cyx", "cxy", transformations=steps)
    pixels = np.pad(slide.pixels.T, ((10, 0), (3, 0)))[None]
    write_raster(root, f"images/{name}", pixels, "cyx", [sequence], omero={"channels": [{"label": "DAPI"}]})


def write_shapes(root, path, name, geometries, system, ids=INSTANCE_IDS, **columns):
    scale = build_transformation("scale", system, "xy", scale=[1 / PIXEL_UM] * 2)
    root.require_group(f"shapes/{name}").attrs["coordinateTransformations"] = [scale]
    table = pd.DataFrame({"geometry": shapely.to_wkb(geometries), **columns}, ids)
    table.to_parquet(path / "shapes" / name / "shapes.parquet")


def write_labels(root, name, slide, system):
    y, x = np.mgrid[:HEIGHT_PX, :WIDTH_PX] + 0.5
    is_inside = np.hypot(x[..., None] - slide.centres[:, 0], y[..., None] - slide.centres[:, 1]) < 7
    labels = np.pad(is_inside @ INSTANCE_IDS, ((0, 0), (20, 0))).astype(np.uint32)
    write_raster(
        root, f"labels/{name}", labels, "yx", [build_transformation("translation", system, "yx", translation=[0, -20])]
    )


def write_points(root, path, name, slide, system, ids=INSTANCE_IDS):
    cells, genes, points = slide.get_transcripts()
    table = pd.DataFrame(points * PIXEL_UM, columns=["x", "y"]).assign(
        z=1.0, gene=pd.Categorical(genes), cell=ids[cells]
    )
    root.require_group(f"points/{name}").attrs.update(
        coordinateTransformations=[build_transformation("scale", system, "xyz", scale=[1 / PIXEL_UM] * 2 + [1])],
        spatialdata_attrs={"feature_key": "gene", "instance_key": "cell"},
    )
    directory = make_directory(path / "points" / name / "points.parquet")
    for index, part in enumerate([table[:30], table[30:]]):
        part.to_parquet(directory / f"part.{index}.parquet")


def write_spatialdata(path, slides, *, zarr_format=3, uses_labels=False):
    """Write one region for each slide.

    With shapes, each slide has a coordinate system of its own, and the table has no positions. With labels, the slides
    share the default system and differ only in the suffixes of their names, as after `spatialdata.concatenate`.
    """
    root, regions = zarr.open_group(path, mode="w", zarr_format=zarr_format), []
    for number, slide in enumerate(slides, 1):
        system, suffix = ("global" if uses_labels else f"system{number}"), f"-s{number}"
        write_image(root, f"morphology{suffix}", slide, system)
        write_points(root, path, f"transcripts{suffix}", slide, system)
        regions.append(f"cell_{'labels' if uses_labels else 'circles'}{suffix}")
        if uses_labels:
            write_labels(root, regions[-1], slide, system)
            continue
        write_shapes(root, path, regions[-1], shapely.points(slide.centres * PIXEL_UM), system, radius=3.0)
        for name, size in ("cell", 1), ("nucleus", 0.5):
            polygons = shapely.polygons(slide.get_rings(size) * PIXEL_UM)
            write_shapes(root, path, f"{name}_boundaries{suffix}", polygons, system)
    obs = pd.DataFrame(
        {"region": pd.Categorical(np.repeat(regions, CELL_COUNT)), "instance": np.tile(INSTANCE_IDS, len(slides))}
    )
    link = {"region": regions, "region_key": "region", "instance_key": "instance"}
    adata = ad.AnnData(np.tile(COUNTS, (len(slides), 1)), obs.rename(index="row{}".format), pd.DataFrame(index=GENES))
    if uses_labels:
        adata.obsm["spatial"] = np.concatenate([slide.centres for slide in slides])
    tables = root.require_group("tables")
    ad.io.write_elem(tables, "table", adata)
    tables["table"].attrs.update(link)
    return path
