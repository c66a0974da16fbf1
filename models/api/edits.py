"""The methods of `Atlas` that filter cells, edit labels and gene symbols, and undo edits."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from numpy.typing import ArrayLike

from nichelens.data.core.cell_metrics import get_cell_metrics
from nichelens.data.editing.filtering import FilterChange, change_filter
from nichelens.data.editing.gene_symbols import SymbolSource, add_gene_symbols
from nichelens.data.editing.history import list_history
from nichelens.data.editing.transactions import Edit, commit_edit
from nichelens.data.editing.undo import propose_undo
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.quality.thresholds import suggest_thresholds
from nichelens.models.annotation.adoption import adopt_predicted_labels
from nichelens.models.api.console import report_progress
from nichelens.models.api.handle import DatasetHandle
from nichelens.models.api.labels import Labels


class EditMethods(DatasetHandle):
    """A base class of `Atlas`."""

    def filter(
        self,
        *,
        min_counts: float | None = None,
        max_counts: float | None = None,
        min_genes: float | None = None,
        max_genes: float | None = None,
        min_area: float | None = None,
        max_area: float | None = None,
        max_control_fraction: float | None = None,
        max_mito_fraction: float | None = None,
        suggested: bool = False,
        exclude: Mapping[str, object] | None = None,
        exclude_selection: ArrayLike | str | None = None,
        reason: str = "",
        remove: str | Sequence[str] = (),
        clear: bool = False,
    ) -> pd.DataFrame:
        """Exclude cells from all fits, analyses and pages, reversibly. Without arguments, nothing changes.

        Rules add up over calls, and a new threshold replaces the one of the same name. Results of other cells are
        suspended, and become current again when their filter is restored.

        Parameters
        ----------
        min_counts, max_counts, min_genes, max_genes
            The range of counts and of detected genes. A cell at a threshold passes.
        min_area, max_area
            The range of the cell's area or volume, in the unit of that column.
        max_control_fraction, max_mito_fraction
            The largest fraction, from 0 to 1, of control and of mitochondrial counts.
        suggested
            Whether to apply the suggested thresholds. An explicit one takes precedence.
        exclude
            A value or a list of values to exclude, by column, such as `{"sample": ["A1", "B2"]}`.
        exclude_selection
            The cells to exclude, as a mask or the id that `select` returns.
        reason
            Why these cells are excluded, for the methods text.
        remove
            The names of rules to remove, such as "min-counts" or "sample=A1".
        clear
            Whether to remove all earlier rules.

        Returns
        -------
        The filter's rules by name, with the columns `criterion`, `reason` and `n_cells`. `attrs` holds `methods`.
        """
        dataset = self.dataset
        thresholds = {
            "min-counts": min_counts,
            "max-counts": max_counts,
            "min-genes": min_genes,
            "max-genes": max_genes,
            "min-area": min_area,
            "max-area": max_area,
            "max-control-fraction": max_control_fraction,
            "max-mito-fraction": max_mito_fraction,
        }
        if not isinstance(exclude, Mapping | None):
            raise NichelensError(f"exclude must map columns to values, as in {{'sample': 'A1'}}, not be {exclude!r}.")
        change = FilterChange(
            thresholds=(suggest_thresholds(get_cell_metrics(dataset)) if suggested else {})
            | {name: value for name, value in thresholds.items() if value is not None},
            excluded_values=[
                (column, str(value))
                for column, values in (exclude or {}).items()
                for value in (values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
            ],
            selection=self._convert_value("exclude_selection", exclude_selection, "selection"),
            reason=reason,
            removed_rules=[remove] if isinstance(remove, str) else remove,
            is_cleared=clear,
        )
        edits: list[Edit] = []
        dataset = change_filter(dataset, change, edits.append)
        with report_progress(quiet=self.quiet) as progress:
            for verb, results in ("Suspended", edits[0].dropped), ("Restored", edits[0].restored):
                for owner, task_name in results:
                    progress.log_message(f"{verb} the result of {task_name} on {owner.name}.")
        rules = dataset.cell_filter.rules if dataset.cell_filter else {}
        rows = [(name, rule.criterion, rule.reason, rule.n_cells) for name, rule in rules.items()]
        table = pd.DataFrame(rows, columns=["rule", "criterion", "reason", "n_cells"]).set_index("rule")
        table.attrs = {"methods": dataset.describe_filter()}
        return table

    def adopt_labels(self) -> str:
        """Make the labels that `annotate` predicted the cell types. `nichelens undo` and the dashboard can revert this.

        Returns
        -------
        The name of the new column, a copy that later runs of `annotate` do not change.
        """
        return str(adopt_predicted_labels(self.dataset).label_column)

    def get_labels(self, column: str | None = None) -> Labels:
        """Return a handle that renames, merges, splits, reassigns and colours the groups of a categorical column.

        Parameters
        ----------
        column
            The column. The default is the cell types, or the clusters if the dataset has none.
        """
        return Labels(self.library, self.id, column, self.quiet)

    def add_gene_symbols(self, table: SymbolSource | str | None = None) -> None:
        """Name the genes that have only ids by their symbols. Fits are retained, and analyses are computed again.

        Parameters
        ----------
        table
            The path or DataFrame of a table with a column of ids and one of symbols, or the symbols by id. The default
            is the bundled table for human, mouse, rat, zebrafish and fly.
        """
        add_gene_symbols(self.dataset, Path(table) if isinstance(table, str) else table)

    def list_edits(self) -> pd.DataFrame:
        """Return the history of edits, newest first, with the columns `id`, `time`, `user`, `summary` and `undone`."""
        rows = [
            (entry.id, entry.time, entry.user, entry.summary, entry.is_reverted) for entry in list_history(self.dataset)
        ]
        return pd.DataFrame(rows, columns=["id", "time", "user", "summary", "undone"])

    def undo(self, edit_id: str | None = None) -> None:
        """Revert an edit, and restore the results that it dropped.

        Parameters
        ----------
        edit_id
            An id from `list_edits`. The default is the latest edit that is in effect.
        """
        commit_edit(self.dataset, lambda latest: propose_undo(latest, edit_id))
