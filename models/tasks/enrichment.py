"""The task that tests gene sets for over-representation among differentially expressed genes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.core.results import Result
from nichelens.data.library import Library
from nichelens.data.resources.store import (
    Resource,
    ResourceStore,
    find_gene_indices,
    get_species_notes,
    match_gene_sets,
)
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.differential import FDR_THRESHOLD, get_change_directions
from nichelens.models.analysis.expression.enrichment import find_enriched_sets
from nichelens.models.analysis.spill_over.columns import is_spill_over
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.cell_level_task import CellLevelTest
from nichelens.models.tasks.common.spill_over_task import source_label_option
from nichelens.models.tasks.common.two_group_task import REPLICATE_TEST_ADVICE, TwoGroupTask
from nichelens.models.tasks.differential import Differential

MIN_MATCHED_FRACTION = 0.1  # a fraction of the tested genes or of the collection's genes, whichever are fewer
MIN_MATCHED_GENES = 4
# On a targeted panel most genes may differ, and no set can be over-represented in a list of nearly all of them.
MAX_GENE_LIST_FRACTION = 0.25
SIGN_BY_DIRECTION = {"up": 1, "down": -1}
GENE_SEPARATOR = ", "
REQUIRED_COLUMNS = ("gene", "log2_fold_change", "q_value")


@dataclass(frozen=True, kw_only=True)
class EnrichmentOutput(Output):
    """The output of `Enrichment`. In both tables, `genes` lists a set's hits, joined by `GENE_SEPARATOR`.

    Attributes
    ----------
    collapsed_table
        One row per direction and non-redundant gene set. `n_similar` counts the sets that it represents.
    full_table
        One row per direction and gene set with a hit, with its `representative`.
    """

    collapsed_table: pd.DataFrame = table_field("gene_sets")
    full_table: pd.DataFrame = table_field("all")


@dataclass(frozen=True, kw_only=True)
class Enrichment(CellLevelTest, TwoGroupTask):
    """Test gene sets for over-representation among the genes that differ between two groups of cells."""

    name, title = "enrichment", "Gene set enrichment"
    version = 3

    result: str | None = option(
        None, help="Take the genes from this stored comparison instead of groups.", refers_to="result", advanced=True
    )
    resource: str | None = option(None, help="Gene sets in the library. By default the best-matching collection.")
    direction: Literal["both", "up", "down"] = option(
        "both", help="Test the upregulated genes, the downregulated genes, or each list separately."
    )
    include_spill_over: bool = option(
        False, label="Include spill-over", help="Also use the genes that are flagged as spill-over.", advanced=True
    )
    source_label: str | None = source_label_option()
    max_q: float = option(
        0.05, label="FDR threshold", help="List only genes with a smaller q-value.", minimum=0, maximum=1, advanced=True
    )
    min_log2_fold_change: float = option(
        0.25,
        label="Minimum log2 fold change",
        help="List only genes with at least this absolute log2 fold change.",
        minimum=0,
        advanced=True,
    )
    most_genes: int = option(
        500,
        label="Maximum genes per list",
        help="A list is also limited to a quarter of the tested genes.",
        minimum=1,
        advanced=True,
    )
    smallest_set: int = option(
        3, label="Minimum set size", help="Skip sets with fewer tested genes.", minimum=1, advanced=True
    )
    largest_set: int = option(
        500, label="Maximum set size", help="Skip sets with more tested genes.", minimum=1, advanced=True
    )

    @property
    def differential_task(self) -> Differential:
        return self.derive_task(Differential)

    def get_groups(self, dataset: Dataset) -> Groups:
        return self.get_compared_groups(dataset)

    def get_resource(self, dataset: Dataset) -> Resource:
        """Return the collection of gene sets."""
        return ResourceStore(Library.from_dataset(dataset)).resolve_resource("gene_sets", dataset, self.resource)

    def get_comparison(self, dataset: Dataset) -> Result | None:
        """Return the differential expression result that supplies the genes, or None if it is not stored yet."""
        if not self.result and self.differential_task.get_dependencies(dataset):
            return None
        return dataset.library.get_result(self.result or self.differential_task.compute_key(dataset))

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return [] if self.get_comparison(dataset) else [(self.differential_task, dataset)]

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.require_expression()
        self.get_resource(dataset)
        if not self.result:
            super().validate_dataset(dataset)
        elif (comparison := self.get_comparison(dataset)) is None or comparison.metadata.dataset_id != dataset.id:
            raise NichelensError(f"{dataset.name} has no result {self.result!r}. Compare the groups again.")

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return self.differential_task.get_queue_name(dataset) if self.get_dependencies(dataset) else "request"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return 150_000_000  # independent of the number of cells

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [self.get_comparison(dataset), self.get_resource(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        is_both = self.direction == "both"
        directions = "upregulated and, separately, downregulated" if is_both else f"{self.direction}regulated"
        comparison = self.get_comparison(dataset)
        has_exclusions = comparison and not self.include_spill_over and is_spill_over(_read_table(comparison)).any()
        return (
            f"The top {directions} genes (at most {self.most_genes} and {MAX_GENE_LIST_FRACTION:.0%} of those tested; "
            f"q < {self.max_q:g}, absolute log2 fold change at least {self.min_log2_fold_change:g}) were tested for "
            f"over-representation of the gene sets of {self.get_resource(dataset).name} by the hypergeometric test, "
            "against all tested genes, with Benjamini-Hochberg correction. Sets with largely the same hits were "
            "collapsed into the most significant."
            + (
                " Genes flagged as spill-over were excluded from the lists and the background."
                if has_exclusions
                else ""
            )
        )

    def run(self, dataset: Dataset, progress: Progress) -> EnrichmentOutput:
        resource, comparison = self.get_resource(dataset), self.get_comparison(dataset)
        assert comparison is not None  # it is a dependency
        tested_genes = _read_tested_genes(comparison, dataset)
        is_excluded = is_spill_over(tested_genes) & (not self.include_spill_over)
        tested_genes = tested_genes[~is_excluded]
        n_matched = _count_matched_genes(tested_genes, resource, dataset)
        gene_lists = self._select_gene_lists(tested_genes)
        table = self._test_gene_lists(dataset, resource, gene_lists, tested_genes["gene_index"])
        n_similar = table.groupby(["direction", "representative"])["gene_set"].transform("size") - 1
        collapsed_table = table.assign(n_similar=n_similar).query("gene_set == representative")
        list_sizes = " and ".join(f"{len(genes):,} {direction}" for direction, genes in gene_lists.items())
        summary = (
            f"Top genes: {list_sizes}, of {len(tested_genes):,} tested. "
            f"{n_matched / len(tested_genes):.0%} of those are in {resource.name}."
        )
        if is_excluded.any():
            summary += f" Excluded as spill-over: {is_excluded.sum():,}."
        confounding_warnings = [note for note in comparison.notes if note.endswith(REPLICATE_TEST_ADVICE)]
        return EnrichmentOutput(
            collapsed_table=collapsed_table.drop(columns="representative"),
            full_table=table,
            notes=[summary, *get_species_notes(resource, dataset.genes), *confounding_warnings],
        )

    def _select_gene_lists(self, tested_genes: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the indices of the top genes in each requested direction, most significant first."""
        is_significant = tested_genes["q_value"] < self.max_q
        is_large = tested_genes["log2_fold_change"].abs() >= self.min_log2_fold_change
        max_genes = min(self.most_genes, max(round(MAX_GENE_LIST_FRACTION * len(tested_genes)), 1))
        gene_lists = {}
        for direction, sign in SIGN_BY_DIRECTION.items():
            if self.direction in ("both", direction):
                changed_gene_table = tested_genes[
                    is_significant & is_large & (get_change_directions(tested_genes) == sign)
                ]
                # With many cells q-values underflow to zero, so the score or the fold change breaks ties.
                magnitude = changed_gene_table.get("score", changed_gene_table["log2_fold_change"]).abs()
                order = np.lexsort([-magnitude, changed_gene_table["q_value"]])
                gene_lists[direction] = changed_gene_table["gene_index"].to_numpy()[order][:max_genes]
        if not any(map(len, gene_lists.values())):
            raise NichelensError(
                f"No gene is {' or '.join(gene_lists)} at q < {self.max_q:g} with a log2 fold change of at least "
                f"{self.min_log2_fold_change:g}. Raise max_q, lower min_log2_fold_change, or choose other groups."
            )
        return gene_lists

    def _test_gene_lists(
        self, dataset: Dataset, resource: Resource, gene_lists: dict[str, np.ndarray], background_indices: pd.Series
    ) -> pd.DataFrame:
        """Return the tests of all directions: the significant ones by direction, then the rest by p-value."""
        gene_names, gene_sets = dataset.genes["name"].to_numpy(), match_gene_sets(resource, dataset.genes)
        n_genes, tables = len(gene_names), {}
        for direction, gene_list in gene_lists.items():
            ranks = np.full(n_genes, n_genes)
            ranks[gene_list] = np.arange(len(gene_list))
            table = find_enriched_sets(
                gene_sets,
                hit_mask=ranks < n_genes,
                background_mask=np.isin(np.arange(n_genes), background_indices),
                min_set_size=self.smallest_set,
                max_set_size=self.largest_set,
            )
            if len(table):
                hit_names = [GENE_SEPARATOR.join(gene_names[hits[np.argsort(ranks[hits])]]) for hits in table["genes"]]
                tables[direction] = table.assign(genes=hit_names)
        if not tables:
            raise NichelensError(
                f"No set of {resource.name} with {self.smallest_set} to {self.largest_set} tested genes contains a "
                "differentially expressed gene. Choose another collection."
            )
        table = pd.concat(tables, names=["direction"]).reset_index("direction").reset_index(drop=True)
        return table.iloc[np.argsort(table["p_value"].where(table["q_value"] >= FDR_THRESHOLD, -1), kind="stable")]


def _read_table(comparison: Result) -> pd.DataFrame:
    return comparison.table() if comparison.metadata.table_keys else pd.DataFrame()


def _read_tested_genes(comparison: Result, dataset: Dataset) -> pd.DataFrame:
    """Return the rows of the main table for the genes that were detected and tested, with their `gene_index`."""
    table = _read_table(comparison)
    if not set(REQUIRED_COLUMNS) <= set(table) or table["gene"].duplicated().any():
        raise NichelensError(
            f"Enrichment needs a result with one row per gene and the columns {format_choices(REQUIRED_COLUMNS)}, "
            f"which this result of {comparison.task} does not have."
        )
    if {"share", "share_reference"} <= set(table):
        table = table[table["share"] + table["share_reference"] > 0]
    table = table.dropna(subset="q_value")
    return table.assign(gene_index=find_gene_indices(table["gene"], dataset.genes))


def _count_matched_genes(tested_genes: pd.DataFrame, resource: Resource, dataset: Dataset) -> int:
    """Return how many tested genes occur in `resource`, or raise NichelensError if they are too few."""
    n_matched = int(np.isin(tested_genes["gene_index"], find_gene_indices(resource.symbols, dataset.genes)).sum())
    if n_matched < max(MIN_MATCHED_GENES, MIN_MATCHED_FRACTION * min(len(tested_genes), len(resource.symbols))):
        raise NichelensError(
            f"{resource.name} has {n_matched} of the {format_count(len(tested_genes), 'tested gene')}, which is too "
            f"few. It has gene names like {format_choices(resource.symbols[:3])}, and the dataset has names like "
            f"{format_choices(dataset.genes['name'].to_numpy()[:3])}. Use a collection for this species with the same "
            "kind of names."
        )
    return n_matched
