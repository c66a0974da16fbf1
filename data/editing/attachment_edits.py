"""Proposals that remove, rename and align attachments, and the look-up of attachments by name."""

import copy
from collections.abc import Sequence

import numpy as np

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.labelling import validate_name
from nichelens.data.editing.transactions import Proposal
from nichelens.data.imaging.affine import build_affine, encode_affine
from nichelens.data.imaging.placement import place_attachment
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

MAX_NAME_LENGTH = 80


def validate_attachment_name(name: str) -> str:
    return validate_name(name, "image", MAX_NAME_LENGTH)


def list_section_names(dataset: Dataset, attachment: Attachment) -> list[str]:
    """Return the sections that have imported cells of `attachment`. Empty if its list of cells is damaged."""
    try:
        section_indices = place_attachment(dataset.unfiltered, attachment).section_indices
    except NichelensError:
        return []
    return [dataset.unfiltered.sections.names[index] for index in sorted(section_indices)]


def find_attachments(dataset: Dataset, name_or_id: str, section: str | None = None) -> list[Attachment]:
    """Return the attachments with this id or case-insensitive name, of all sections or of one. Raise for none."""
    attachments = dataset.manifest.attachments
    matches = [entry for entry in attachments if name_or_id.strip().casefold() in (entry.id, entry.name.casefold())]
    if not matches:
        names = format_choices(dict.fromkeys(entry.name for entry in attachments))
        raise NichelensError(f"{dataset.name} has no attachment {name_or_id!r}. It has {names}.")
    if section is None or (in_section := [entry for entry in matches if section in list_section_names(dataset, entry)]):
        return matches if section is None else in_section
    section_names = format_choices(name for entry in matches for name in list_section_names(dataset, entry))
    raise NichelensError(f"The section {section!r} has no attachment {name_or_id!r}. It is in {section_names}.")


def propose_removing_attachments(dataset: Dataset, attachment_ids: Sequence[str]) -> Proposal:
    """Propose to remove attachments from the manifest. Their files stay for as long as an undo needs them."""
    removed = _get_attachments(dataset, attachment_ids)
    remaining = tuple(entry for entry in dataset.manifest.attachments if entry not in removed)
    return Proposal(dataset.with_manifest(attachments=remaining), f"Removed {_describe_attachments(dataset, removed)}.")


def propose_renaming_images(dataset: Dataset, attachment_ids: Sequence[str], new_name: str) -> Proposal:
    """Propose a new name for images. Maps show the images of one name together, so a section has each name once."""
    images, new_name = _get_images(dataset, attachment_ids), validate_attachment_name(new_name)
    section_names = {name for image in images for name in list_section_names(dataset, image)}
    for other in dataset.manifest.attachments:
        has_same_name = other.name.casefold() == new_name.casefold() and other not in images
        if has_same_name and section_names.intersection(list_section_names(dataset, other)):
            raise NichelensError(f"This section already has an attachment {other.name!r}. Choose another name.")
    renamed = [
        copy.replace(image, name=new_name, former_names=(*image.former_names, image.name))
        for image in images
        if image.name != new_name
    ]
    summary = f"Renamed {_describe_attachments(dataset, images)} to {new_name!r}."
    return Proposal(_with_attachments(dataset, renamed), summary)


def propose_aligning_image(dataset: Dataset, attachment_id: str, transform: np.ndarray) -> Proposal:
    """Propose the 3 x 3 `transform` from an image's pixels to the positions of the measured layout."""
    [image] = _get_images(dataset, [attachment_id])
    coefficients = encode_affine(build_affine(1 / dataset.position_scale) @ transform)
    aligned = copy.replace(image, transform=coefficients, is_aligned=True)
    return Proposal(_with_attachments(dataset, [aligned]), f"Aligned {_describe_attachments(dataset, [image])}.")


def _get_attachments(dataset: Dataset, attachment_ids: Sequence[str]) -> list[Attachment]:
    attachments = [entry for entry in dataset.manifest.attachments if entry.id in attachment_ids]
    if not attachments or len(attachments) < len(set(attachment_ids)):
        raise NichelensError(f"The attachment has been removed from {dataset.name} meanwhile, so nothing was changed.")
    return attachments


def _get_images(dataset: Dataset, attachment_ids: Sequence[str]) -> list[Attachment]:
    images = _get_attachments(dataset, attachment_ids)
    if other := next((entry for entry in images if entry.kind != "image"), None):
        raise NichelensError(f"Only an image can be renamed or aligned, and {other.title} are none.")
    return images


def _with_attachments(dataset: Dataset, changed: Sequence[Attachment]) -> Dataset:
    by_id = {entry.id: entry for entry in (*dataset.manifest.attachments, *changed)}
    return dataset.with_manifest(attachments=tuple(by_id.values()))


def _describe_attachments(dataset: Dataset, attachments: Sequence[Attachment]) -> str:
    titles = list(dict.fromkeys(entry.title for entry in attachments))
    subject = titles[0] if len(titles) == 1 else format_count(len(attachments), "attachment")
    section_names = dict.fromkeys(name for entry in attachments for name in list_section_names(dataset, entry))
    has_sections = section_names and len(dataset.unfiltered.sections) > 1
    return f"{subject} of {format_choices(section_names)}" if has_sections else subject
