"""Measure how much contamination shapes sub-clusters, and the calibration of the test for spatially variable genes.

    python -m benchmarks.denoised_analyses LIBRARY DATASET [DATASET ...]

Each dataset must have cell type labels and a resolVI fit. A gene is *foreign* to a type if its rate in another type is
at least `MIN_FOREIGN_RATIO` times as high. The benchmark sub-clusters each large type, and reports how many
sub-clusters are named after a foreign gene, and how much of the variance of the cells' foreign fractions they explain.
"""

import argparse
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from sklearn.metrics import adjusted_mutual_info_score

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.library import Library
from nichelens.models.analysis.spatial.gene_modules import ResidualModel, build_edge_weights, find_modules
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters, Subclusters
from nichelens.models.tasks.gene_modules import GeneModules
from nichelens.models.tasks.similarity import Source

MIN_FOREIGN_RATIO = 8
MIN_TYPE_CELLS = 300
N_SHUFFLES = 4


def describe_clusters(dataset: Dataset, source: Source) -> str:
    """Score the clusters of all cells, and the sub-clusters of each large type, in the representation `source`."""
    labels, raw = dataset.get_labels(), dataset.sparse_layer()
    rates = (labels.to_indicator_matrix() @ raw.by_cell).toarray()
    rates /= rates.sum(axis=1, keepdims=True)
    explained_fractions, is_named_foreign = [], []
    for code in np.flatnonzero(labels.sizes >= MIN_TYPE_CELLS):
        task = Subclusters(source=source, selection=dataset.create_selection(labels.codes == code).fingerprint)
        subclusters = run(task, dataset, replace_current=False).columns[0].groups
        is_foreign = rates.max(axis=0) > MIN_FOREIGN_RATIO * rates[code]
        foreign_names = set(dataset.genes["name"][is_foreign])
        is_named_foreign += [name.partition("/")[0] in foreign_names for name in subclusters.names]
        genes_by_source_type = np.eye(len(labels))[rates.argmax(axis=0)] * is_foreign[:, None]
        fractions = raw.by_cell @ genes_by_source_type / np.maximum(raw.cell_totals, 1)[:, None]
        means = subclusters.to_indicator_matrix() @ fractions / subclusters.sizes[:, None]
        is_clustered = subclusters.codes >= 0
        explained_variance = means[subclusters.codes[is_clustered]].var(axis=0).sum()
        explained_fractions.append(explained_variance / fractions[is_clustered].var(axis=0).sum())
    clusters = run(Clusters(source=source), dataset, replace_current=False).columns[0].groups
    is_compared = (labels.codes >= 0) & (clusters.codes >= 0)
    agreement = adjusted_mutual_info_score(labels.codes[is_compared], clusters.codes[is_compared])
    return (
        f"{sum(is_named_foreign)} of {len(is_named_foreign)} sub-clusters are named after a foreign gene, "
        f"explained variance {np.mean(explained_fractions):.2f}; {len(clusters)} clusters with AMI {agreement:.2f}"
    )


def describe_null_p_values(dataset: Dataset, layer_name: Literal["raw", "corrected"]) -> str:
    """Test every gene for spatial autocorrelation after shuffling the cells among their positions."""
    layer, rng = dataset.sparse_layer(layer_name), np.random.default_rng(0)
    cell_indices = np.flatnonzero(layer.cell_totals > 0)
    weights = build_edge_weights(dataset.layout(), GeneModules().neighbourhood_spec, cell_indices)
    samples = Groups.from_single_group(len(cell_indices))
    models = (
        ResidualModel(layer.by_cell[rng.permutation(cell_indices)].tocsc(), samples, True) for _ in range(N_SHUFFLES)
    )
    p_values = np.concatenate([find_modules(model, weights).p_values for model in models])
    p_values = p_values[np.isfinite(p_values)]
    return f"{np.mean(p_values < 0.05):.1%} of genes have p < 0.05, and {np.mean(p_values < 0.001):.1%} p < 0.001"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("datasets", nargs="+")
    arguments = parser.parse_args()
    for dataset in map(Library(arguments.library).dataset, arguments.datasets):
        for source in get_args(Source):
            print(f"{dataset.name}, {source}: {describe_clusters(dataset, source)}", flush=True)
        for layer_name in "raw", "corrected":
            print(f"{dataset.name}, shuffled {layer_name}: {describe_null_p_values(dataset, layer_name)}", flush=True)


if __name__ == "__main__":
    main()
