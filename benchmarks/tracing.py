"""Measure whether the cell inspector names the neighbour that a cell's misassigned transcripts really came from.

    python benchmarks/tracing.py [LIBRARY]

It denoises the demo, whose simulation records the origin of every transcript. A LIBRARY retains the fit.
"""

import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.simulation.atlas import SimulatedAtlas, simulate_atlas
from nichelens.models.demo import add_demo
from nichelens.models.resolvi.inspection import inspect_cell
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise

N_CELLS = 1500
MIN_DONATED_COUNTS = 3  # from a cell's largest donor
MIN_TRACED_COUNTS = 0.5  # of a gene


def tabulate_spilled_transcripts(atlas: SimulatedAtlas) -> pd.DataFrame:
    """Return the gene and the donor of each transcript that diffused into another cell, indexed by that cell."""
    tables, section_codes = [], atlas.tissue.columns["sample"].cat.codes.to_numpy()
    for section_index, transcripts in enumerate(atlas.transcripts):
        is_spilled = (transcripts.source_indices != transcripts.assigned_indices) & ~transcripts.is_background
        offset = (section_codes == section_index).argmax()
        genes = atlas.tissue.genes["name"].to_numpy()[transcripts.gene_indices[is_spilled]]
        donors, cells = transcripts.source_indices[is_spilled], transcripts.assigned_indices[is_spilled]
        tables.append(pd.DataFrame({"gene": genes, "donor": donors + offset}, cells + offset))
    return pd.concat(tables).sort_index()


def score_cell(dataset: Dataset, cell_index: int, spilled: pd.DataFrame) -> Iterator[dict[str, object]]:
    """Yield, for each question about the cell, whether the inspector and two baselines name a largest true donor."""
    start_time = time.process_time()
    inspection = inspect_cell(dataset, cell_index)
    duration_ms = 1000 * (time.process_time() - start_time)
    neighbours, type_codes = inspection.neighbours, dataset.get_labels().codes
    is_other_type = type_codes != type_codes[cell_index]
    by_distance = neighbours.sort_values("distance").index
    baselines = {"nearest": by_distance[0], "nearest of another type": by_distance[is_other_type[by_distance].argmax()]}

    def score_answers(question: str, donors: pd.Series, answer: int, min_count: int) -> Iterator[dict[str, object]]:
        if len(counts := donors.value_counts()) and counts.max() >= min_count:
            scores = {
                name: counts.get(cell) == counts.max() for name, cell in ({"inspector": answer} | baselines).items()
            }
            yield {"question": question, **scores, "CPU ms": duration_ms}

    donors, top_neighbour = spilled["donor"], neighbours.index[0]
    yield from score_answers("largest donor", donors, top_neighbour, MIN_DONATED_COUNTS)
    yield from score_answers(
        "largest donor of another type", donors[is_other_type[donors]], top_neighbour, MIN_DONATED_COUNTS
    )
    index_by_id = dict(zip(neighbours["cell"], neighbours.index, strict=True))
    for row in inspection.genes[inspection.genes["from_neighbours"] >= MIN_TRACED_COUNTS].itertuples():
        answer = index_by_id.get(row.top_donor, -1)
        yield from score_answers("donor of a removed gene", donors[spilled["gene"] == row.gene], answer, 1)


def main(library_directory: str) -> None:
    atlas, library = simulate_atlas(), Library(library_directory)
    dataset, _ = add_demo(library, atlas)
    run(Denoise(), dataset)
    dataset, spilled = library.reload_dataset(dataset), tabulate_spilled_transcripts(atlas)
    cell_indices = np.random.default_rng(0).choice(dataset.n_cells, N_CELLS, replace=False)
    rows = [row for index in cell_indices for row in score_cell(dataset, index, spilled.loc[index:index])]
    scores = pd.DataFrame(rows).groupby("question")
    print(scores.mean().assign(n=scores.size()).round(3).to_string())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1] if len(sys.argv) > 1 else directory)
