"""The methods of `Atlas` that manage a dataset's named regions."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from nichelens.data.editing.regions import propose_adding_outlines, propose_deleting_region, propose_renaming_region
from nichelens.data.editing.transactions import commit_edit
from nichelens.data.export.geojson import build_feature_collection
from nichelens.data.readers.geojson import read_geojson_file, read_outlines
from nichelens.models.api.console import report_progress
from nichelens.models.api.handle import DatasetHandle
from nichelens.models.running import run
from nichelens.models.tasks.regions import FindRegions, FindRegionsOutput, propose_found_region


class RegionMethods(DatasetHandle):
    """A base class of `Atlas`. Each change is an edit that `nichelens undo` and the dashboard can revert."""

    def list_regions(self) -> list[str]:
        """Return the names of the regions. `analyze("regions")` measures their objects."""
        return list(self.dataset.manifest.regions)

    def find_region(
        self,
        values: str | Sequence[str],
        *,
        name: str | None = None,
        column: str | None = None,
        smoothing: float | None = None,
        min_fraction: float | None = None,
        min_cells: int = FindRegions.min_cells,
    ) -> pd.DataFrame:
        """Outline the areas in which some cell types or a domain are concentrated, and save them as a region.

        Parameters
        ----------
        values
            The cell types or domains that the region consists of.
        name
            The name of the region, which replaces one of that name. The default is made from `values`.
        column
            The categorical column that holds `values`. The default is the cell types.
        smoothing
            The standard deviation of the kernel that averages the cells. The default follows the cell spacing.
        min_fraction
            The local fraction of these cells at the outline. The default is 0.5, or less for thin or mixed structures.
        min_cells
            The number of these cells that an object needs.

        Returns
        -------
        One row per object, with its section, area, number of cells and composition.
        """
        task = FindRegions(
            values=(values,) if isinstance(values, str) else tuple(values),
            column=column,
            smoothing=smoothing,
            min_fraction=min_fraction,
            min_cells=min_cells,
        )
        with report_progress(quiet=self.quiet) as progress:
            result = run(task, self.dataset, progress, replace_current=False)
            for note in result.notes:
                progress.log_message(note)
        commit_edit(self.dataset, partial(propose_found_region, name=name or task.default_region_name, result=result))
        return FindRegionsOutput.from_result(result).object_table

    def import_regions(
        self, source: Any, *, name: str | None = None, section: str | None = None, scale: float | None = None
    ) -> list[str]:
        """Add outlines to regions, which are created if necessary.

        Parameters
        ----------
        source
            The path of a GeoJSON file, a GeoJSON dictionary, a shapely geometry, a GeoDataFrame, or a list of
            dictionaries or geometries.
        name
            One region name for all outlines. By default each has the name of its class, else its own.
        section
            The section of the outlines that do not name one.
        scale
            The size of one unit of the coordinates, such as a pixel, in µm or else in the unit of the positions.

        Returns
        -------
        The names of the regions that received outlines.
        """
        is_path = isinstance(source, str | os.PathLike)
        document, file_name = (read_geojson_file(Path(source)), Path(source).name) if is_path else (source, "Python")
        imported = read_outlines(self.dataset, document, file_name, name=name, section=section, scale=scale)
        with report_progress(quiet=self.quiet) as progress:
            for note in imported.notes:
                progress.log_message(note)
        propose = partial(propose_adding_outlines, outlines_by_name=imported.outlines_by_name, source=imported.source)
        commit_edit(self.dataset, propose)
        return list(imported.outlines_by_name)

    def export_regions(
        self, names: str | Sequence[str] = (), *, section: str | None = None, scale: float = 1
    ) -> dict[str, Any]:
        """Return the outlines of regions as a GeoJSON feature collection, which `json.dump` can write.

        Parameters
        ----------
        names
            The regions. The default is all of them.
        section
            The only section to include, as QuPath needs.
        scale
            The size of one unit of the coordinates, such as a pixel, in µm or else in the unit of the positions.
        """
        names = [names] if isinstance(names, str) else names
        return build_feature_collection(self.dataset, names, section=section, scale=scale)

    def rename_region(self, name: str, new_name: str) -> None:
        """Give the region `name` the unused name `new_name`."""
        commit_edit(self.dataset, partial(propose_renaming_region, name=name, new_name=new_name))

    def delete_region(self, name: str) -> None:
        """Delete the region `name`."""
        commit_edit(self.dataset, partial(propose_deleting_region, name=name))
