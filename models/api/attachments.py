"""The methods of `Atlas` that manage a dataset's images, outlines and transcripts."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nichelens.data.editing.attachment_edits import (
    find_attachments,
    propose_aligning_image,
    propose_removing_attachments,
    propose_renaming_images,
)
from nichelens.data.editing.transactions import commit_edit
from nichelens.data.imaging.landmarks import fit_landmarks
from nichelens.data.maintenance.attachment_reports import purge_removed_attachments, report_attachments
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api.console import report_progress
from nichelens.models.api.handle import DatasetHandle
from nichelens.models.jobs.attach_options import AttachOptions, parse_skipped_groups

LIST_COLUMNS = ("name", "kind", "sections", "size_px", "channels", "storage", "n_bytes", "is_aligned", "problem")


class AttachmentMethods(DatasetHandle):
    """A base class of `Atlas`. Removing, renaming and aligning are edits that `undo` can revert."""

    def attach(
        self,
        path: str | os.PathLike[str],
        *,
        section: str | Sequence[str] = (),
        matrix: ArrayLike | str | os.PathLike[str] | None = None,
        landmarks: str | os.PathLike[str] | None = None,
        pixel_size: float | None = None,
        name: str | None = None,
        link: bool = False,
        skip: str | Sequence[str] = (),
    ) -> pd.DataFrame:
        """Attach images, cell outlines and transcripts. A part that fails is reported after the others are attached.

        Parameters
        ----------
        path
            An instrument's output, a SpatialData store or an .h5ad file, which is registered by its cells. Or one
            TIFF, JPEG, PNG or OME-Zarr image, which maps show once it is aligned.
        section
            The section or sections that `path` shows. The default is the one whose cells it has.
        matrix
            A 3 x 3 matrix from the image's pixels to the imported file's positions, or a file that holds one, such as
            Xenium Explorer's alignment.
        landmarks
            A table of three or more points, with the columns image_x, image_y, tissue_x and tissue_y.
        pixel_size
            The pixel size in µm of an image whose top left corner is at position (0, 0). With `matrix`, it is the size
            of the unit that the matrix maps to.
        name
            The name of the image.
        link
            Whether images stay in their files, instead of being copied into the library.
        skip
            The parts to leave out: "images", "outlines" or "transcripts".

        Returns
        -------
        The table of `list_attachments`.
        """
        from nichelens.models.ingestion.attaching import attach_path  # the readers are slow to import

        is_matrix_file = isinstance(matrix, str | os.PathLike)
        options = AttachOptions(
            skip=parse_skipped_groups(skip),
            is_linked=link,
            sections=(section,) if isinstance(section, str) else tuple(section),
            name=name,
            matrix=str(matrix) if is_matrix_file else None,
            matrix_rows=None if is_matrix_file or matrix is None else _convert_to_table(matrix, "matrix", 3).tolist(),
            landmarks=None if landmarks is None else str(landmarks),
            pixel_size=None if pixel_size is None else float(pixel_size),
        )
        with report_progress(quiet=self.quiet) as progress:
            _, failures = attach_path(self.dataset, Path(path), options, progress)
        if failures:
            raise NichelensError(" ".join(failures))
        return self.list_attachments()

    def list_attachments(self) -> pd.DataFrame:
        """Return one row per attached image, set of outlines or set of transcripts."""
        rows = [
            (
                *(report.attachment.name, report.attachment.kind, report.section_names, report.size_px),
                *(report.channel_names, report.storage, report.n_bytes, report.attachment.is_aligned, report.problem),
            )
            for report in report_attachments(self.dataset)
        ]
        return pd.DataFrame(rows, columns=list(LIST_COLUMNS))

    def align_image(
        self, name: str, image_points: ArrayLike, tissue_points: ArrayLike, *, section: str | None = None
    ) -> np.ndarray:
        """Align an attached image by three or more landmarks, and return the residual of each.

        Parameters
        ----------
        name, section
            The image. The section is needed if several have an image of this name.
        image_points
            The column and row of each landmark, where (0, 0) is the top left corner of the first pixel.
        tissue_points
            The x and y of the same landmarks, in the unit of the cells' positions.
        """
        images = find_attachments(self.dataset, name, section)
        if len(images) > 1:
            raise NichelensError(f"Several sections have an image {name!r}. Choose one with the parameter section.")
        points = (
            _convert_to_table(image_points, "image_points", 2),
            _convert_to_table(tissue_points, "tissue_points", 2),
        )
        if len(points[0]) != len(points[1]):
            raise NichelensError("image_points and tissue_points must have the same number of rows.")
        fit = fit_landmarks(*points)
        commit_edit(self.dataset, partial(propose_aligning_image, attachment_id=images[0].id, transform=fit.transform))
        return fit.residuals

    def rename_image(self, name: str, new_name: str, *, section: str | None = None) -> None:
        """Rename the images of one name, in all sections or in one."""
        attachment_ids = [entry.id for entry in find_attachments(self.dataset, name, section)]
        commit_edit(self.dataset, partial(propose_renaming_images, attachment_ids=attachment_ids, new_name=new_name))

    def remove_attachment(self, name: str, *, section: str | None = None, permanently: bool = False) -> None:
        """Remove the attachments of one name, in all sections or in one.

        `permanently` frees their disk space at once, after which the removal cannot be undone.
        """
        attachment_ids = [entry.id for entry in find_attachments(self.dataset, name, section)]
        commit_edit(self.dataset, partial(propose_removing_attachments, attachment_ids=attachment_ids))
        if permanently:
            purge_removed_attachments(self.dataset, attachment_ids)


def _convert_to_table(values: object, parameter: str, column_count: int) -> np.ndarray:
    try:
        return np.asarray(values, float).reshape(len(np.asarray(values)), column_count)
    except (TypeError, ValueError) as error:
        raise NichelensError(f"{parameter} must be an array of numbers with the shape (n, {column_count}).") from error
