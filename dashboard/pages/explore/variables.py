"""The "Colour by" controls, and the per-cell variables that they select."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.control_records import GeneScope
from nichelens.dashboard.framework.gene_values import get_cached_values
from nichelens.dashboard.pages.explore.sources import (
    CLUSTER_SOURCE_PARAMETER,
    add_cluster_source_control,
    get_source_suffix,
    get_subclusters,
)
from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import LayerName, SparseLayer
from nichelens.data.editing.relabelling import get_column_title
from nichelens.data.resources.store import ResourceStore, match_gene_sets
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import NormalizedLayer, score_gene_set
from nichelens.models.framework.options import MAX_VALUE_COUNT
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.neighbour_fractions import NeighbourFractions, NeighbourFractionsOutput

COLUMN_PREFIX = "column:"  # distinguishes a column from the other values of the parameter `colour`
COMPUTED_VARIABLES = {
    "gene": "Gene",
    "blend": "Two genes, blended",
    "difference": "Two genes, difference",
    "gene-set": "Gene set score",
    "share": "Neighbour fraction of a cell type",
    "share-difference": "Neighbour fractions, difference",
    "total": "Total counts",
}
HIDE_NOVEL_HELP = "The reference has no cells like these, so their imputed values are extrapolated."


@dataclass(frozen=True, eq=False)
class CellVariable:
    """A variable by which cells are coloured. At most one of `groups`, `values` and `value_pair` is set.

    Attributes
    ----------
    title
        The name and unit, for the colour bar.
    short_title
        The name alone, for the title of a map. Defaults to `title`.
    groups
        The group of each cell.
    values
        One number per cell.
    value_pair, pair_names
        Two arrays whose colours are blended, and their names.
    diverging
        Whether `values` are centred on zero.
    column_name
        The column that holds the variable, if there is one.
    layer
        The expression layer from which the variable was computed.
    is_imputed
        Whether it shows an imputed gene.
    """

    title: str
    _: KW_ONLY
    short_title: str = ""
    groups: Groups | None = None
    values: np.ndarray | None = None
    value_pair: tuple[np.ndarray, np.ndarray] | None = None
    pair_names: tuple[str, str] = ("", "")
    diverging: bool = False
    column_name: str | None = None
    layer: LayerName = "raw"
    is_imputed: bool = False

    @property
    def map_title(self) -> str:
        return self.short_title or self.title


@dataclass(frozen=True)
class VariableControls:
    """The controls that select the variable of one map. Their query parameters begin with `prefix`.

    The map shows the cells of `reference` if there is one, else those of the request's dataset.
    """

    context: RequestContext
    prefix: str
    layout: LayoutKind | None
    reference: Dataset | None = None

    @property
    def dataset(self) -> Dataset:
        return self.reference or self.context.dataset

    def select_variable(self, layer: LayerName) -> CellVariable:
        """Add the controls, and return the variable that they select. Expression is read from `layer`."""
        dataset = self.dataset
        choice = self.context.controls.add_select(f"{self.prefix}colour", "Colour by", self._list_choices())
        match choice:
            case "":
                return self._select_labels()
            case "subclusters":
                return self._read_column(get_subclusters(self.context).columns[0])
            case "gene" | "blend" | "difference":
                return self._select_expression(choice, layer)
            case "residual":
                return self._select_residual()
            case "gene-set":
                return self._select_gene_set_score(layer)
            case "share" | "share-difference":
                return self._select_neighbour_fraction(is_difference=choice == "share-difference")
            case "total":
                counts = get_count_layer(dataset, layer)
                return CellVariable(f"Total {counts.name} counts", values=counts.cell_totals, layer=counts.name)
            case _:
                return self._read_column(dataset.get_column(choice.removeprefix(COLUMN_PREFIX)))

    def _list_choices(self) -> dict[str, str]:
        dataset, url_state = self.dataset, self.context.url_state
        default_label = dataset.label_column or "Clusters"
        # A link may name the column that has since become the default.
        is_default_named = url_state.get_text(f"{self.prefix}colour") == COLUMN_PREFIX + default_label
        choices = {COLUMN_PREFIX + default_label if is_default_named else "": default_label}
        if url_state.get_text("focus") and self.reference is None:
            choices["subclusters"] = "Sub-clusters of the selection"
        choices |= {
            name: title
            for name, title in COMPUTED_VARIABLES.items()
            if dataset.has_expression or name.startswith("share")
        }
        if dataset.get_layers_result():
            choices["residual"] = "Gene, residual"
        return choices | {
            COLUMN_PREFIX + name: name
            for name, column in dataset.columns.items()
            if column.kind != "text" and name != dataset.label_column
        }

    def _select_labels(self) -> CellVariable:
        """Return the cell types. A dataset without any is clustered."""
        context, dataset = self.context, self.dataset
        column = dataset.get_column(dataset.label_column) if dataset.label_column else None
        is_clustered = column is None or column.source_task == Clusters.name
        if is_clustered and self.reference is None:
            # Both maps show the same clusters, so only the first that needs them has the control.
            has_control = CLUSTER_SOURCE_PARAMETER in context.controls.values
            with context.controls.suppress_elements() if has_control else nullcontext():
                column = add_cluster_source_control(context).columns[0]
        return self._read_column(column or context.results.get_or_compute(Clusters(), dataset).columns[0])

    def _read_column(self, column: Column) -> CellVariable:
        dataset, suffix = self.dataset, ""
        if column.source_task:
            self.context.results.pinned_tasks.add(column.source_task)
            if result := dataset.get_current_result(column.source_task):
                self.context.results.used.append(result)
                suffix = get_source_suffix(result, dataset)
        short_title = get_column_title(dataset, column.name) + suffix
        variable = CellVariable(column.name, short_title=short_title, column_name=column.name)
        if column.kind == "number":
            return replace(variable, values=column.numeric_values)
        return replace(variable, groups=column.groups)

    def _add_gene_inputs(self, n_genes: int, scope: GeneScope = "measured") -> list[str]:
        """Add inputs for one or two genes. The defaults are detected in many cells, but are not housekeeping genes."""
        dataset = self.dataset
        order = np.argsort(-np.diff(dataset.sparse_layer().by_gene.indptr), kind="stable")
        defaults = dataset.genes["name"].iloc[order[[len(order) // 4, len(order) // 3]]].tolist()
        inputs = [("gene", "Gene", defaults[0]), ("gene2", "Second gene", defaults[1])][:n_genes]
        return [
            self.context.controls.add_gene_input(
                self.prefix + name, label, default, scope=scope, is_single=True, dataset=dataset
            )
            for name, label, default in inputs
        ]

    def _select_expression(self, choice: str, layer: LayerName) -> CellVariable:
        dataset, controls = self.dataset, self.context.controls
        gene_texts = self._add_gene_inputs(1 if choice == "gene" else 2, scope="all")
        imputed_indices = list(map(dataset.find_imputed_gene_index, gene_texts))
        imputed_genes = dataset.get_imputed_genes() if set(imputed_indices) != {None} else None
        if imputed_genes:  # they have only logged values
            self.context.results.used.append(imputed_genes.result)
            hide_novel = bool(imputed_genes.is_novel.any()) and controls.add_switch(
                f"{self.prefix}hide-unlike", "Grey out cells unlike the reference", True, help=HIDE_NOVEL_HELP
            )
            is_logged, unit = dataset.is_counts, imputed_genes.describe_scale(hide_novel=hide_novel)
        else:
            with controls.use_advanced_section():
                label = "Normalise and log counts"
                is_logged = dataset.is_counts and controls.add_switch(f"{self.prefix}log", label, True)
            unit = "log normalised counts" if is_logged else "counts" if dataset.is_counts else "values"
        names, values = [], []
        for text, imputed_index in zip(gene_texts, imputed_indices, strict=True):
            if imputed_genes and imputed_index is not None:
                names.append(imputed_genes.describe_gene(imputed_index))
                values.append(imputed_genes.get_map_values(imputed_index, hide_novel=hide_novel))
            else:
                gene_index = dataset.get_gene_index(text)
                names.append(dataset.gene_display_names[gene_index])
                values.append(compute_gene_expression(dataset, gene_index, layer, is_logged=is_logged))
        has_measured_gene = None in imputed_indices
        short_title = (" and " if choice == "blend" else " − ").join(names) + (
            f", {layer}" if has_measured_gene else ""
        )
        variable = CellVariable(
            f"{short_title} ({unit})" if has_measured_gene else f"{short_title}: {unit}",
            short_title=short_title,
            layer=layer if has_measured_gene else "raw",
            is_imputed=imputed_genes is not None,
        )
        if choice == "blend":
            return replace(variable, value_pair=(values[0], values[1]), pair_names=(names[0], names[1]))
        if choice == "difference":
            return replace(variable, values=values[0] - values[1], diverging=True)
        return replace(variable, values=values[0])

    def _select_residual(self) -> CellVariable:
        dataset = self.dataset
        gene_index = dataset.get_gene_index(self._add_gene_inputs(1)[0])
        raw_counts = dataset.get_layer("raw").get_gene_values(gene_index)
        residuals = raw_counts - dataset.get_layer("corrected").get_gene_values(gene_index)
        short_title = f"{dataset.genes['name'].iloc[gene_index]}, residual"
        title = f"{short_title} (counts that resolVI removed)"
        return CellVariable(title, short_title=short_title, values=residuals, layer="corrected")

    def _select_gene_set_score(self, layer: LayerName) -> CellVariable:
        controls, store = self.context.controls, ResourceStore(self.context.library)
        sources = {"": "My own list"} | {resource.id: resource.name for resource in store.list_resources("gene_sets")}
        if resource_id := controls.add_select(
            f"{self.prefix}sets", "Gene sets", sources, list(sources)[-1], allow_radio=False
        ):
            gene_sets = match_gene_sets(store.get_resource(resource_id), self.dataset.genes)
            if not gene_sets:
                raise NichelensError(f"No set of {sources[resource_id]} has a gene of this dataset.")
            name = controls.add_select(f"{self.prefix}set", "Set", list(gene_sets))
            gene_indices = gene_sets[name]
        else:
            name, gene_indices = "Gene set", self._add_gene_list_input()
        counts = get_count_layer(self.dataset, layer)
        title = f"{name} ({counts.name}, mean z-score of {format_count(len(gene_indices), 'gene')})"
        scores = score_gene_set(counts, gene_indices)
        return CellVariable(title, short_title=name, values=scores, diverging=True, layer=counts.name)

    def _add_gene_list_input(self) -> np.ndarray:
        """Return the distinct indices of the typed genes."""
        text = self.context.controls.add_gene_input(
            f"{self.prefix}genes", "Genes, with commas between", dataset=self.dataset
        )
        symbols = [symbol for symbol in dict.fromkeys(map(str.strip, text.split(","))) if symbol]
        if not symbols:
            raise NichelensError("Type some genes, or add gene sets on the Genes page.")
        if len(symbols) > MAX_VALUE_COUNT:
            raise NichelensError(f"A typed gene set takes at most {MAX_VALUE_COUNT:,} genes, not {len(symbols):,}.")
        return np.unique([self.dataset.get_gene_index(symbol) for symbol in symbols])

    def _select_neighbour_fraction(self, *, is_difference: bool) -> CellVariable:
        controls = self.context.controls
        result = self.context.results.get_or_compute(NeighbourFractions(layout=self.layout), self.dataset)
        output = NeighbourFractionsOutput.from_result(result)
        type_names = output.type_table["label"].tolist()
        selected_names = [controls.add_select(f"{self.prefix}type", "Cell type", type_names)]
        if is_difference:
            default = type_names[:2][-1]
            selected_names.append(controls.add_select(f"{self.prefix}type2", "Minus cell type", type_names, default))
        fractions = [output.fractions[type_names.index(name)].astype(np.float32) for name in selected_names]
        title = f"{' − '.join(selected_names)}, fraction of {output.extent}"
        values = fractions[0] - fractions[1] if is_difference else fractions[0]
        return CellVariable(title, values=values, diverging=is_difference)


def get_count_layer(dataset: Dataset, layer: LayerName) -> SparseLayer:
    """Return the raw or the corrected counts. The corrected ones substitute for the dense generated layer."""
    return dataset.sparse_layer("raw" if layer == "raw" else "corrected")


def compute_gene_expression(dataset: Dataset, gene_index: int, layer: LayerName, *, is_logged: bool) -> np.ndarray:
    """Return a gene's counts per cell or, if `is_logged`, its log-normalized counts.

    Every layer is normalized to the median raw library size, so that the layers are comparable. The array is read-only.
    """
    key = dataset.sparse_layer().fingerprint, dataset.get_layer(layer).fingerprint, gene_index, is_logged
    return get_cached_values(key, lambda: _compute_gene_expression(dataset, gene_index, layer, is_logged))


def _compute_gene_expression(dataset: Dataset, gene_index: int, layer: LayerName, is_logged: bool) -> np.ndarray:
    values = dataset.get_layer(layer).get_gene_values(gene_index)
    if not is_logged:
        # The generated layer holds fractions of a cell's true counts.
        return values * dataset.sparse_layer("corrected").cell_totals if layer == "generated" else values
    raw = NormalizedLayer(dataset.sparse_layer(), np.ones(dataset.n_cells, bool))
    if layer == "generated":
        return np.log1p(values * raw.target_sum)
    normalized = raw if layer == "raw" else replace(raw, layer=dataset.sparse_layer("corrected"))
    return np.log1p(values * (raw.target_sum / np.maximum(normalized.library_sizes, 1)))
