"""A library of datasets, as Python sees it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from nichelens.data.library import Library
from nichelens.data.readers.common.import_options import DeclaredScale, ImportOptions
from nichelens.models.api.atlas import Atlas
from nichelens.models.api.console import report_progress
from nichelens.models.jobs.attach_options import AttachOptions, parse_skipped_groups

if TYPE_CHECKING:
    from anndata import AnnData


class Workspace:
    """Open or create a library. Iterating over it yields its datasets, and `workspace[name]` opens one.

    Parameters
    ----------
    folder
        The library's directory. The default is `NICHELENS_LIBRARY`, else the user's data directory.
    quiet
        Whether to suppress the progress and notes on standard error.
    """

    def __init__(self, folder: str | Path | None = None, *, quiet: bool = False) -> None:
        self.library = Library(folder)
        self.quiet = quiet

    def __repr__(self) -> str:
        return "\n  ".join([f"Workspace at {self.library.directory}", *map(repr, self)])

    def __iter__(self) -> Iterator[Atlas]:
        return (Atlas(self.library, dataset.id, self.quiet) for dataset in self.library.list_datasets())

    def __getitem__(self, name: str) -> Atlas:
        return Atlas(self.library, self.library.dataset(name).id, self.quiet)

    def add(
        self,
        data: AnnData | pd.DataFrame | str | Path | Sequence[str | Path],
        name: str,
        *,
        description: str = "",
        section: str | None = None,
        replicate: str | None = None,
        condition: str | None = None,
        label: str | None = None,
        sheet: str | Path | None = None,
        cells: str | Path | None = None,
        part: str | None = None,
        modality: str | None = None,
        matrix: str | None = None,
        values: DeclaredScale | None = None,
        symbols: str | None = None,
        keep_controls: bool = False,
        absent_genes: Literal["unmeasured", "zero"] | None = None,
        measured_genes: Sequence[str] = (),
        positions: str | None = None,
        xy: Sequence[str] = (),
        um_per_unit: float | None = None,
        y_down: bool | None = None,
        registered: bool | None = None,
        split_sections: bool = True,
        keep_off_tissue: bool = False,
        bin_size: int | None = None,
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
        missing_label: Sequence[str] = (),
        real_label: Sequence[str] = (),
        genes_in: Literal["rows", "columns"] | None = None,
        ids: str | None = None,
        expression: Sequence[str] = (),
        metadata: Sequence[str] = (),
        ignore: Sequence[str] = (),
        skip: str | Sequence[str] = (),
        link: bool = False,
    ) -> Atlas:
        """Copy data into the library as one dataset. An option that is None is inferred from the data.

        Parameters
        ----------
        data
            An AnnData or a DataFrame, which is not modified, or paths in any format that `nichelens add` reads.
        name, description
            The dataset's unique name, and a sentence or two about it.
        section, replicate, condition, label
            The metadata column for each role, or "" for none.
        sheet
            A sample sheet with one row per file or section.
        cells
            A table with one row per cell, which is joined by cell id.
        part
            One of several datasets in a directory, or "all".
        modality
            The modality of an .h5mu file. The default is the one that is named like RNA.
        matrix
            The matrix to read, such as "X", "raw" or "layers/counts". "none" reads the cells without expression.
        values
            The scale of the expression values.
        symbols
            The column of `var` that holds gene symbols.
        keep_controls
            Whether control probes are read as genes.
        absent_genes, measured_genes
            How to read genes that are zero in every cell of some samples, and the genes whose zeros are always real.
        positions, xy
            The `obsm` key of the positions ("none" for dissociated cells), or the two columns that hold them.
        um_per_unit
            Micrometres per unit of the positions, or 0 if that is unknown.
        y_down
            Whether y increases downwards.
        registered
            Whether all sections have one coordinate system.
        split_sections
            Whether cores, images or fields of view that overlap in one section become separate sections.
        keep_off_tissue
            Whether Visium spots whose `in_tissue` is 0 are retained.
        bin_size
            The side of a Stereo-seq bin, in spots.
        categorical, numeric
            Columns to read as categories, and as numbers.
        missing_label, real_label
            Values that mean "no label", and values such as "Unknown" that are cell types.
        genes_in, ids
            For a count table: the axis of the genes, and the column that names the rows.
        expression, metadata, ignore
            For a count table: the columns or rows to read as expression, to read as metadata, and to skip.
        skip
            What not to attach of the tissue data beside the counts: "images", "outlines", "transcripts" or "all".
        link
            Whether images stay in their files, instead of being copied into the library.

        Returns
        -------
        The new dataset, or the existing one if the same data was added under `name` before.
        """
        # Imported here because the web process, which must not load anndata, imports plug-ins that use this package.
        from nichelens.models.api.importing import import_dataset

        arguments = locals()
        option_values = {key: _convert_to_builtin(arguments[key]) for key in ImportOptions.__struct_fields__}
        options = ImportOptions(**option_values), AttachOptions(skip=parse_skipped_groups(skip), is_linked=bool(link))
        with report_progress(quiet=self.quiet) as progress:
            dataset = import_dataset(self.library, data, name, description, *options, progress)
        return Atlas(self.library, dataset.id, self.quiet)


def _convert_to_builtin(value: object) -> Any:
    """Return a path as a string and a NumPy scalar as a Python one, because the options are stored as JSON."""
    if isinstance(value, Path):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value
