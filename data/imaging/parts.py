"""One interface to the stores of images, outlines and transcripts, for attaching and checking them.

The stores are imported on use, because commands must start without numba and the image libraries.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from nichelens.data.core.attachments import Attachment, AttachmentKind, PartGroup, describe_attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.registration import Registration
from nichelens.data.imaging.sources import ImagePart, ImageSource, ImagingSource, OutlineSource, TranscriptSource
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import INVENTORY_FILE, find_corrupt_file
from nichelens.data.store.filesystem import is_directory, path_exists, walk_files

DAMAGED_MESSAGE = "Its files in the library are missing or damaged. Attach it again."
N_HASHED_BLOCKS, HASHED_BLOCK_BYTES = 16, 2**16


@dataclass(frozen=True, eq=False)
class SourcePart:
    """What becomes one attachment. `is_linked` applies to an image in files, whose pixels then stay in those."""

    content: ImageSource | OutlineSource | TranscriptSource
    is_linked: bool = False

    @property
    def kind(self) -> AttachmentKind:
        if isinstance(self.content, OutlineSource):
            return "nucleus outlines" if self.content.is_nucleus else "cell outlines"
        return "image" if isinstance(self.content, ImageSource) else "transcripts"

    @property
    def group(self) -> PartGroup:
        return "images" if self.kind == "image" else "transcripts" if self.kind == "transcripts" else "outlines"

    @property
    def name(self) -> str:
        return self.content.name if isinstance(self.content, ImageSource) else self.kind.capitalize()

    @property
    def title(self) -> str:
        return describe_attachment(self.kind, self.name)

    @property
    def transform(self) -> np.ndarray:
        """The matrix from the coordinates of the store to source coordinates."""
        return self.content.transform if isinstance(self.content, ImageSource) else np.eye(3)

    @cached_property
    def paths(self) -> list[Path]:
        """The files and Zarr directories that `write` reads, including those that an image's metadata names."""
        if isinstance(self.content, ImageSource):
            from nichelens.data.imaging.images.headers import list_image_files

            return list_image_files(self.content)
        return list(self.content.paths)

    @property
    def _image_parts(self) -> tuple[ImagePart, ...]:
        return self.content.parts if isinstance(self.content, ImageSource) else ()

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [part.pixels for part in self._image_parts if isinstance(part.pixels, np.ndarray)]

    def iter_files(self) -> Iterator[Path]:
        for path in self.paths:
            yield from sorted(walk_files(path)) if is_directory(path) else [path]

    def count_source_bytes(self) -> int:
        """Return the size of the files and arrays, which is quicker to obtain than `estimate_bytes`."""
        return sum(path.stat().st_size for path in self.iter_files()) + sum(array.nbytes for array in self._arrays)

    def is_modified_since(self, time_ns: int) -> bool:
        """Return whether a file is newer than `time_ns`. A fingerprint samples large files, so it can miss an edit."""
        return any(path.stat().st_mtime_ns > time_ns for path in self.iter_files())

    def compute_fingerprint(self) -> str:
        """Return a hash that equal content has at any path, or "" if the content cannot be hashed before it is read."""
        files, arrays = list(self.iter_files()), self._arrays
        samples = [_sample_file(path) for path in files[:: max(1, len(files) // N_HASHED_BLOCKS)]]
        sizes = [(path.name, path.stat().st_size) for path in files]
        layout = [(part.channel_names, part.offset_px) for part in self._image_parts]
        return compute_digest(self.name, layout, sizes, *samples, *arrays) if files or arrays else ""

    def estimate_bytes(self) -> int:
        """Return the disk space that `write` takes."""
        if isinstance(self.content, ImageSource):
            from nichelens.data.imaging.images.store import estimate_image_bytes

            return estimate_image_bytes(self.content, is_linked=self.is_linked)
        if isinstance(self.content, OutlineSource):
            from nichelens.data.imaging.outlines import estimate_outline_bytes

            return estimate_outline_bytes(self.content)
        from nichelens.data.imaging.transcripts.store import estimate_transcript_bytes

        return estimate_transcript_bytes(self.content)

    def estimate_temporary_bytes(self) -> int:
        """Return the disk space that `write` needs in addition, until it returns."""
        if not isinstance(self.content, TranscriptSource):
            return 0
        from nichelens.data.imaging.transcripts.store import estimate_peak_transcript_bytes

        return estimate_peak_transcript_bytes(self.content) - self.estimate_bytes()

    def has_linked_files(self, directory: Path) -> bool:
        """Return whether the store in `directory` is linked. An image that is slow to read by region is copied."""
        from nichelens.data.imaging.images.store import open_image

        return self.is_linked and bool(open_image(directory).linked_paths)

    def write(self, directory: Path, dataset: Dataset, registration: Registration, progress: Progress) -> list[str]:
        """Write the store into `directory`, and return notes for the user."""
        content, find_cells = self.content, registration.find_cells
        if isinstance(content, ImageSource):
            from nichelens.data.imaging.images.store import write_image

            write_image(directory, content, is_linked=self.is_linked, progress=progress)
            return []
        if isinstance(content, OutlineSource):
            from nichelens.data.imaging.outlines import write_outlines

            assert find_cells is not None, "the outlines of another segmentation are not attached"
            n_cells = dataset.manifest.n_cells
            return write_outlines(directory, content, find_cells=find_cells, n_cells=n_cells, progress=progress)
        from nichelens.data.imaging.cell_locators import open_cell_locator
        from nichelens.data.imaging.transcripts.store import write_transcripts

        dataset.require_expression()
        with open_cell_locator(directory, content, dataset, registration) as locate_cells:
            return write_transcripts(
                directory,
                content if find_cells else _drop_cell_ids(content),
                find_cells=find_cells or (lambda ids: np.full(len(ids), -1, np.int32)),
                find_gene=partial(_find_unique_gene, dataset),
                progress=progress,
                find_containing_cells=locate_cells,
            )


def list_parts(source: ImagingSource, *, skip: Collection[str] = (), is_linked: bool = False) -> list[SourcePart]:
    """Return the parts of `source` that are in none of the `PART_GROUPS` in `skip`."""
    parts = [
        SourcePart(image, is_linked and all(isinstance(part.pixels, Path) for part in image.parts))
        for image in source.images
    ]
    parts += map(SourcePart, filter(None, (*source.outlines, source.transcripts)))
    return [part for part in parts if part.group not in skip]


def find_attachment_problem(directory: Path, attachment: Attachment, max_checksum_bytes: int | None = 0) -> str | None:
    """Return why the attachment in `directory` cannot be shown, or None. See `find_corrupt_file` for the limit."""
    if not path_exists(directory / INVENTORY_FILE) or find_corrupt_file(
        directory, max_checksum_bytes=max_checksum_bytes
    ):
        return DAMAGED_MESSAGE
    if not attachment.is_linked:
        return None
    from nichelens.data.imaging.images.store import find_image_problem

    problem = find_image_problem(directory)
    return problem and f"{problem} It was attached from {attachment.source_path}."


def _find_unique_gene(dataset: Dataset, name: str) -> int | None:
    """Return None for a symbol that several genes share, which must not fail the transcripts of the other genes."""
    indices = dataset.gene_lookup.list_indices(name)
    return indices[0] if len(indices) == 1 else None


def _drop_cell_ids(source: TranscriptSource) -> TranscriptSource:
    return replace(source, read_batches=lambda: (replace(batch, cell_ids=None) for batch in source.read_batches()))


def _sample_file(path: Path) -> np.ndarray:
    """Return evenly spaced blocks of a file, which are all of a small one."""
    size, blocks = path.stat().st_size, []
    with path.open("rb") as file:
        for offset in range(0, size, max(HASHED_BLOCK_BYTES, size // N_HASHED_BLOCKS)):
            file.seek(offset)
            blocks.append(file.read(HASHED_BLOCK_BYTES))
    return np.frombuffer(b"".join(blocks), np.uint8)
