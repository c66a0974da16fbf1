"""Time the server's work for each step of the Annotate page, in CPU seconds.

    python -m benchmarks.workbench LIBRARY [--cells 1000000] [--genes 500]

The first run adds simulated tissue in 12 sections to the library. Random coordinates stand in for its UMAP, whose
computation `benchmarks.explore` times. Each step is an action, if it has one, and the rendering that follows.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.explore import simulate_tiled_tissue
from nichelens.dashboard.framework.url_state import QueryValue, UrlState
from nichelens.data.library import Library
from nichelens.models.api import Atlas
from nichelens.models.tasks.umap import Umap, UmapOutput
from tests.builders import store_current_result
from tests.server.clients import create_client, get_page_text

N_REPEATS = 3


def prepare_atlas(library: Library, n_cells: int, n_genes: int) -> Atlas:
    name = f"{n_cells} cells to annotate"
    if name not in [dataset.name for dataset in library.list_datasets()]:
        dataset = library.add_dataset(simulate_tiled_tissue(n_cells, n_genes), name)
        coordinates, task = np.random.default_rng(0).normal(size=(n_cells, 2)), Umap().resolve_defaults(dataset)
        output = UmapOutput(coordinates=coordinates.astype(np.float32))
        store_current_result(dataset, task.name, output, task.compute_key(dataset), parameters=task.parameters)
    return Atlas(library, library.dataset(name).id, quiet=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--genes", type=int, default=500)
    arguments = parser.parse_args()
    atlas = prepare_atlas(Library(arguments.library), arguments.cells, arguments.genes)
    client, labels, dataset = create_client(atlas.library), atlas.get_labels(), atlas.dataset
    names, genes = dataset.get_labels().names, dataset.genes["name"].tolist()
    focus = atlas.select(dataset.get_labels().codes == dataset.get_labels().sizes.argmax())

    def render_page(**query: QueryValue) -> None:
        get_page_text(client, str(UrlState("annotate", {"dataset": [atlas.id]}).with_changes(query)))

    def choose_colour(repeat: int) -> None:
        labels.set_colours({names[0]: f"#00000{repeat}"})
        render_page()

    def rename_group(repeat: int) -> None:
        labels.rename({names[repeat]: f"Group {repeat}"})
        render_page()

    steps: dict[str, Callable[[int], None]] = {
        "first view": lambda _: render_page(),
        "choose a group": lambda repeat: render_page(chosen=names[repeat]),
        "colour by a gene": lambda repeat: render_page(gene=genes[repeat]),
        "plot 30 own markers": lambda repeat: render_page(markers=", ".join(genes[30 * repeat : 30 * repeat + 30])),
        "preview a split by gene": lambda repeat: render_page(
            focus=focus, **{"split-by": "gene", "split-gene": genes[repeat]}
        ),
        "choose a colour": choose_colour,
        "rename a group": rename_group,
    }
    for name, run_step in steps.items():
        durations_s = []
        for repeat in range(1 if name == "first view" else N_REPEATS):
            start_time = time.process_time()
            run_step(repeat)
            durations_s.append(time.process_time() - start_time)
        print(f"{name}: {statistics.median(durations_s):.2f} s", flush=True)
    for _ in range(2 * N_REPEATS):
        atlas.undo()


if __name__ == "__main__":
    main()
