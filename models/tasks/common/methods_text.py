"""The methods paragraph of a pin or an export."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.data.editing.relabelling import get_provenance
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.clusters import Clusters

SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z])")


def describe_analysis(dataset: Dataset, results: Sequence[Result], extra_texts: Sequence[str] = ()) -> str:
    """Return a paragraph on the dataset and its filter, followed by `extra_texts`, `results` and package versions."""
    texts = [_describe_dataset(dataset), *filter(None, [dataset.describe_filter()]), *extra_texts]
    if dataset.label_column and (provenance := get_provenance(dataset, dataset.label_column)):
        texts.append(f"The cell types are model-labelled: {provenance}.")
    entry = dataset.column_entries.get(dataset.label_column or "")
    texts += entry.methods if entry else ()
    # Up to version 0.6.0, an edited column did not record its methods.
    is_unrecorded_copy = entry and not entry.methods and entry.name.startswith(f"{Clusters.column}_renamed")
    for result in results:
        texts += filter(None, [result.task_methods])
        if result.task == Clusters.name and is_unrecorded_copy:
            texts.append("Clusters were then renamed or merged.")
    # Several tests of one design repeat its description.
    sentences = dict.fromkeys(sentence for text in texts for sentence in SENTENCE_BOUNDARY.split(text))
    packages = [f"nichelens {version('nichelens')}"]
    packages += [" ".join(item) for result in results for item in result.metadata.package_versions.items()]
    return " ".join([*sentences, f"Software: {', '.join(dict.fromkeys(packages))}."])


def _describe_dataset(dataset: Dataset) -> str:
    noun = "simulated dataset" if dataset.manifest.is_simulated else "dataset"
    sections = f" in {format_count(len(dataset.sections), 'section')}" if len(dataset.sections) > 1 else ""
    replicates = f" from {format_count(len(dataset.replicates), 'replicate')}" if dataset.replicates else ""
    genes = format_count(dataset.n_genes, "gene") if dataset.has_expression else "no expression values"
    return f"The {noun} {dataset.name} has {format_count(dataset.n_cells, 'cell')}{sections}{replicates}, and {genes}."
