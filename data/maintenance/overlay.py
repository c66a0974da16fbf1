"""A temporary, writable library over a read-only one, so that a server can store selections, results and sessions."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nichelens.data.core.selections import INDEX_PREFIX
from nichelens.data.library import Library
from nichelens.data.store.atomic_io import STAGING_PREFIX, create_scratch_directory
from nichelens.data.store.filesystem import make_directory, path_exists, walk_files
from nichelens.data.store.paths import DatasetPaths
from nichelens.data.store.temporary_paths import UNFINISHED_PREFIX

# Only these are written in place. Any other write replaces the symbolic link, and never reaches its target.
OMITTED_PREFIXES, OMITTED_SUFFIX = (INDEX_PREFIX, STAGING_PREFIX, UNFINISHED_PREFIX), ".lock"


@contextmanager
def open_overlay(source: Library, parent: Path) -> Iterator[Library]:
    """Yield a library in `parent` whose files are symbolic links to those of `source`. It is removed afterwards."""
    make_directory(parent)
    with create_scratch_directory(parent) as directory:
        overlay, paths = Library(directory), source.paths
        shutil.copyfile(paths.marker, overlay.paths.marker)
        entries = paths.accounts, paths.datasets, paths.resources, paths.results, paths.stories, paths.trash
        for entry in filter(path_exists, entries):
            make_directory(directory / entry.name)  # even an empty directory of accounts requires a login
            for path in walk_files(entry):
                _link_file(path, directory, path.relative_to(source.directory))
        yield overlay


def _link_file(path: Path, overlay_directory: Path, relative_path: Path) -> None:
    if path.suffix == OMITTED_SUFFIX or any(part.startswith(OMITTED_PREFIXES) for part in relative_path.parts):
        return
    link = overlay_directory / relative_path
    make_directory(link.parent)
    if path == DatasetPaths(path.parent).manifest:  # if its owner edited it, it would name files that have no link
        shutil.copyfile(path, link)
    else:
        link.symlink_to(path)
