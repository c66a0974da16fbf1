"""The methods of `Atlas` that describe single cells."""

from nichelens.models.api.handle import DatasetHandle
from nichelens.models.resolvi.inspection import CellInspection, find_cell_index, inspect_cell


class CellMethods(DatasetHandle):
    """A base class of `Atlas`."""

    def inspect_cell(self, cell_id: str) -> CellInspection:
        """Return a cell's raw and corrected counts, and the neighbours that resolVI attributes the difference to.

        Parameters
        ----------
        cell_id
            An id from the index of `cells()`.

        Returns
        -------
        A record with the tables `genes` and `neighbours`, and the `fractions` of true counts, diffusion and background.
        If the counts cannot be traced, as without a fit, `neighbours` is None and `problem` gives the reason.
        """
        dataset = self.dataset
        return inspect_cell(dataset, find_cell_index(dataset, str(cell_id)))
