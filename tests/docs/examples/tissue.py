"""Input files for the examples in docs/guide/tissue.md."""

from tests.imaging.vendor_builders import plant_slide, write_xenium


def create_example_files(directory):
    write_xenium(directory / "xenium_run", plant_slide())
