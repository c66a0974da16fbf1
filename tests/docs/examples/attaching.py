"""Input files for the examples in docs/guide/attaching.md."""

from tests.imaging.vendor_builders import plant_slide, write_rotated_image, write_xenium


def create_example_files(directory):
    slide = plant_slide()
    write_xenium(directory / "xenium_run", slide)
    for path, name in zip(write_rotated_image(directory, slide), ("he.tif", "he_imagealignment.csv"), strict=True):
        path.rename(directory / name)
