"""The features that `benchmarks.features` times, and how each interface starts them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nichelens.data.library import Library

COMPARISON_TITLES = {
    "overview": "overview",
    "composition": "composition",
    "expression": "pseudobulk DE",
    "colocalization": "colocalization",
    "niches": "niches",
    "ligand-receptor": "cell-cell communication",
    "milo": "Milo",
    "replicates": "replicates",
}
N_PLOTTED_GENES = 30


@dataclass(frozen=True)
class Feature:
    """One row of the benchmark table.

    Attributes
    ----------
    title
        The name of the row.
    task_name, options
        The task that the command line and Python run.
    url
        The page that shows the same result.
    dataset_name
        "tissue" for the spatial dataset, or "cells" for the dissociated one.
    button_label
        The button that starts the task, if opening the page does not.
    command
        The command, if it is not named after the task.
    output_name
        The file that the command takes as its second argument.
    call
        The Python call, if it is not that of the task by name. It receives the Atlas and the output file's path.
    """

    title: str
    task_name: str
    url: str
    options: dict[str, Any] = field(default_factory=dict)
    dataset_name: str = "tissue"
    button_label: str | None = None
    command: str | None = None
    output_name: str | None = None
    call: Callable[[Any, Path], object] | None = None


def list_features(library: Library) -> list[Feature]:
    """Return the rows of the table, with each fit before the rows that depend on it."""
    tissue = library.dataset("tissue")
    labels = tissue.get_labels("cell_type")
    # The most frequent type is the slowest to analyse.
    cell_type, other_type = (labels.names[index] for index in labels.sizes.argsort()[::-1][:2])
    gene_names = ",".join(tissue.genes["name"][:N_PLOTTED_GENES])
    return [
        *_list_expression_features(cell_type, gene_names),
        *_list_spatial_features(cell_type, other_type),
        *_list_comparisons(cell_type),
        *_list_model_features(cell_type, {dataset.name: dataset.id for dataset in library.list_datasets()}),
        *_list_exports(),
    ]


def _list_expression_features(cell_type: str, gene_names: str) -> list[Feature]:
    group = {"group": cell_type}
    return [
        Feature("Quality control", "qc", "datasets?tab=qc"),
        Feature("Clustering", "clusters", "explore?beside=none"),
        Feature("UMAP", "umap", "explore"),
        Feature(
            "Batch integration",
            "integration-report",
            "train?tab=integrate&integration=on&integrate-by=animal",
            {"integrate": True, "batch": "animal"},
        ),
        Feature("Dot plot", "dot-plot", f"annotate?markers={gene_names}", {"genes": gene_names}),
        Feature("Marker genes", "markers", "genes"),
        Feature("Differential expression", "differential", f"genes?tab=de&group={cell_type}", group),
        Feature("Gene set enrichment", "enrichment", f"genes?tab=enrichment&group={cell_type}", group),
        Feature(
            "Pseudotime",
            "pseudotime",
            f"genes?tab=pseudotime&types={cell_type}&root_column=condition&root=control",
            {"cell_type": cell_type, "root_column": "condition", "root": "control"},
        ),
    ]


def _list_spatial_features(cell_type: str, other_type: str) -> list[Feature]:
    return [
        Feature("Neighbourhood enrichment", "colocalization", "colocalization"),
        Feature("Neighbourhood composition", "surroundings", "colocalization?tab=surroundings"),
        Feature("Niche factors", "niches", "niches"),
        Feature("Subpopulations", "subpopulations", "niches?tab=subpopulations"),
        Feature("Cellular neighbourhoods", "cellular-neighbourhoods", "niches?tab=neighbourhoods"),
        Feature("Spatial domains", "domains", "niches?tab=domains"),
        Feature("Spatially variable genes", "gene-modules", "niches?tab=modules"),
        Feature("Line profile", "profile", "niches?tab=profile"),
        Feature("Cell-cell communication", "ligand-receptor", "genes?tab=signals"),
        Feature(
            "Find regions",
            "find-regions",
            f"regions?tab=find&values={cell_type}",
            {"values": cell_type},
            command="regions find",
            call=lambda atlas, _: atlas.find_region(cell_type),
        ),
        Feature("Cell types by distance", "distances", "regions?tab=distances", {"region": cell_type}),
        Feature(
            "Genes by distance",
            "distance-genes",
            f"regions?tab=genes&cell_type={other_type}",
            {"region": cell_type, "cell_type": other_type},
        ),
    ]


def _list_comparisons(cell_type: str) -> list[Feature]:
    return [
        *(
            Feature(f"Compare: {title}", f"compare-{tab}", f"compare?tab={tab}")
            for tab, title in COMPARISON_TITLES.items()
        ),
        Feature(
            "Compare: neighbourhood",
            "compare-neighbourhood",
            f"compare?tab=neighbourhood&around={cell_type}",
            {"cell_type": cell_type},
        ),
        Feature("Compare: distances", "compare-distances", "compare?tab=regions", {"region": cell_type}),
    ]


def _list_model_features(cell_type: str, dataset_ids: dict[str, str]) -> list[Feature]:
    group, reference = {"group": cell_type}, {"reference": "tissue"}
    locate_url = f"train?tab=locate&reference={dataset_ids['tissue']}"
    return [
        Feature(
            "Label transfer",
            "annotate",
            f"train?tab=annotate&reference={dataset_ids.get('cells')}",
            {"reference": "cells"},
            button_label="Transfer labels",
        ),
        Feature(
            "Imputation",
            "impute",
            f"train?tab=impute&reference={dataset_ids.get('transcriptome')}",
            {"reference": "transcriptome"},
            button_label="Impute genes",
        ),
        Feature("resolVI", "denoise", "train?tab=denoise", button_label="Denoise"),
        Feature("Denoising report", "denoise-report", "train?tab=denoise"),
        Feature("lvm-DE", "lvm-de", f"genes?tab=de&method=lvm-de&group={cell_type}", group),
        Feature("Niche abundance", "niche-abundance", f"niches?tab=abundance&group={cell_type}", group),
        Feature("Niche embedding", "niche-embedding", "explore?beside=niche"),
        Feature("REMAP, all sections", "locate", f"{locate_url}&section=", reference, "cells", "Map cells"),
        Feature(
            "REMAP, one section",
            "locate",
            f"{locate_url}&section=section 1",
            reference | {"section": "section 1"},
            "cells",
            "Map cells",
        ),
        Feature("Held-out validation", "locate-report", "train?tab=locate", dataset_name="cells"),
        Feature("Neighbourhood enrichment, predicted", "colocalization", "colocalization", dataset_name="cells"),
        Feature("Agreement", "agreement", "colocalization?tab=agreement", {"other": "tissue"}, "cells"),
        Feature("REMAP, model reused", "locate", "train?tab=reuse", {"model_of": "cells"}, button_label="Map cells"),
    ]


def _list_exports() -> list[Feature]:
    return [
        Feature(
            "Export .h5ad",
            "export",
            "datasets?tab=details&export=true",
            output_name="out.h5ad",
            call=lambda atlas, _: atlas.to_anndata(),
        ),
        Feature(
            "Export Matrix Market",
            "export-mtx",
            "datasets?tab=details&export=mtx",
            output_name="out.zip",
            call=lambda atlas, path: atlas.export_mtx(path),
        ),
        Feature(
            "Export pseudobulk",
            "export-pseudobulk",
            "datasets?tab=details&export=pseudobulk",
            output_name="out.zip",
            call=lambda atlas, path: atlas.export_pseudobulk(path),
        ),
    ]
