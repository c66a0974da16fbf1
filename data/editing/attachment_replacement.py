"""The rules by which a new attachment replaces earlier ones. No cell has two sets of outlines or transcripts."""

import copy
from itertools import count

import numpy as np

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_edits import list_section_names
from nichelens.data.editing.history import record_changes
from nichelens.data.imaging.affine import decode_affine
from nichelens.data.imaging.placement import COVERED_CELLS_FILE, list_overlapping_attachments
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.atomic_io import read_mapped_array


def with_attachment(dataset: Dataset, attachment: Attachment, *, cells: np.ndarray, is_named: bool) -> Dataset:
    """Return a snapshot with `attachment` in place of its earlier versions. Their removal can be undone.

    Parameters
    ----------
    cells
        The sorted imported cells that `attachment` covers.
    is_named
        Whether the user chose its name. Otherwise it takes that of the attachment that it replaces.
    """
    attachments = dataset.manifest.attachments
    overlapping = list_overlapping_attachments(dataset, cells, attachment.kind)
    # An attachment with a damaged list of cells overlaps none, so only its fingerprint finds it.
    replaced = [other for other in attachments if other.fingerprint == attachment.fingerprint != ""]
    replaced += [other for other in overlapping if _is_superseded(dataset, other, attachment, cells)]
    if replaced:
        attachment = _inherit_name(_inherit_alignment(attachment, replaced[0]), replaced[0], is_named)
    used_names = {other.name.casefold() for other in overlapping if other not in replaced}
    names = (attachment.name if number == 1 else f"{attachment.name} ({number})" for number in count(1))
    attachment = copy.replace(attachment, name=next(name for name in names if name.casefold() not in used_names))
    entries = [attachment if other in replaced else other for other in attachments]
    updated = dataset.with_manifest(attachments=tuple(dict.fromkeys([*entries, attachment])))
    return record_changes(dataset, updated, f"Replaced {attachment.title}.") if replaced else updated


def validate_restored_attachments(before: Dataset, after: Dataset) -> None:
    """Raise NichelensError if an undo restores an attachment whose cells have received another one since."""
    current_ids = {entry.id for entry in before.manifest.attachments}
    for restored in (entry for entry in after.manifest.attachments if entry.id not in current_ids):
        cells = read_mapped_array(after.paths.attachments / restored.id / COVERED_CELLS_FILE)
        for other in list_overlapping_attachments(after, cells, restored.kind):
            if other.id in current_ids and other.name == restored.name:
                raise NichelensError(
                    f"This edit cannot be undone, because {other.title} would then be attached twice. Remove the "
                    "newer attachment first."
                )


def _is_superseded(dataset: Dataset, old: Attachment, new: Attachment, cells: np.ndarray) -> bool:
    """Return whether `new` replaces `old`, which overlaps it. It never takes `old` away from a section."""
    if new.kind == "image" and not (old.files == new.files != () and new.name in (old.name, *old.former_names)):
        return False
    sections = dataset.unfiltered.sections
    covered_names = {sections.names[code] for code in np.unique(sections.codes[cells])}
    lost_names = [name for name in list_section_names(dataset, old) if name not in covered_names]
    if lost_names and new.kind != "image":
        raise NichelensError(
            f"They would replace {old.title} that {format_choices(lost_names)} also uses. Attach them to all sections "
            "of the slide, or remove those first."
        )
    return not lost_names


def _inherit_name(new: Attachment, old: Attachment, is_named: bool) -> Attachment:
    if is_named and new.name != old.name:
        return copy.replace(new, former_names=(*old.former_names, old.name))
    return copy.replace(new, name=old.name, former_names=old.former_names)


def _inherit_alignment(new: Attachment, old: Attachment) -> Attachment:
    """Retain the alignment of `old` if it has the same content, unless `new` brings another one."""
    if old.fingerprint != new.fingerprint:
        return new
    if old.id == new.id:
        new = copy.replace(new, source_path=old.source_path, files=old.files)
    if not new.is_aligned or np.allclose(decode_affine(old.transform), decode_affine(new.transform), rtol=1e-9):
        new = copy.replace(new, transform=old.transform, is_aligned=old.is_aligned or new.is_aligned)
        return copy.replace(new, related_files=old.related_files) if old.id == new.id else new
    return new
