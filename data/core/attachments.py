"""The manifest's record of an image, a set of outlines or a set of transcripts that belongs to a dataset."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

AttachmentKind = Literal["image", "cell outlines", "nucleus outlines", "transcripts"]
PartGroup = Literal["images", "outlines", "transcripts"]
PART_GROUPS: tuple[PartGroup, ...] = ("images", "outlines", "transcripts")  # what an import can skip
AffineCoefficients = tuple[float, float, float, float, float, float]  # the first two rows of a 3 x 3 matrix


class Attachment(Struct, frozen=True, kw_only=True):
    """One immutable directory in `DatasetPaths.attachments`, and its registration to the cells.

    An attachment belongs to cells, not to a section's name, so it follows any edit of the sections.

    Attributes
    ----------
    id
        The name of the directory.
    name
        The display name, such as "H&E". Attachments of different sections may share one.
    transform
        From the attachment's own coordinates (pixels, for an image) to the imported positions, which do not include
        `Manifest.position_scale`.
    former_names
        The names before each rename, oldest first. Links and pins may use them.
    source_path
        The file or directory that was attached, or "" if the data came from memory or an upload.
    files
        The files and directories that hold the content. Commands refuse to overwrite them.
    related_files
        The other files of the source, such as its cell table or an alignment, which are protected too.
    fingerprint
        A hash of the content and the cells, by which the same thing is recognized when it is attached again, or "".
    is_linked
        Whether the pixels of an image stay in `files`.
    is_aligned
        False for an image whose `transform` is not known yet, and that maps therefore do not show.
    """

    id: str = field(name="id")
    kind: AttachmentKind = field(name="kind")
    name: str = field(name="name")
    transform: AffineCoefficients = field(name="transform")
    former_names: tuple[str, ...] = field(default=(), name="former_names")
    source_path: str = field(default="", name="source")
    files: tuple[str, ...] = field(default=(), name="files")
    related_files: tuple[str, ...] = field(default=(), name="related_files")
    fingerprint: str = field(default="", name="fingerprint")
    is_linked: bool = field(default=False, name="linked")
    is_aligned: bool = field(default=True, name="aligned")

    @property
    def title(self) -> str:
        return describe_attachment(self.kind, self.name)


def get_original_name(attachments: Iterable[Attachment], name: str) -> str:
    """Return the name that the first attachment called `name` had before any rename."""
    return next((entry.former_names[0] for entry in attachments if entry.name == name and entry.former_names), name)


def describe_attachment(kind: AttachmentKind, name: str) -> str:
    """Return a phrase for the middle of a sentence, such as "the image 'H&E'" or "the transcripts"."""
    return f"the image {name!r}" if kind == "image" else f"the {kind}"
