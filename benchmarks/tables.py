"""Time the server's work for a table with column filters, in CPU seconds.

    python -m benchmarks.tables [--types 300] [--genes 5000]

The table has the columns and the size of the Markers table for that many cell types and genes.
"""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.data.library import Library
from tests.forms.helpers import create_context

FILTERS = {
    "No filter": [],
    "Two numeric filters": ["q_value < 0.05", "abs(log2_fold_change) > 1"],
    "Those, a category and a text": ["q_value < 0.05", "abs(log2_fold_change) > 1", "label != T0", "gene contains 12"],
}


def simulate_marker_table(n_types: int, n_genes: int) -> pd.DataFrame:
    names = [[f"T{index}" for index in range(n_types)], [f"Gene{index}" for index in range(n_genes)]]
    rows = pd.MultiIndex.from_product(names, names=["label", "gene"]).to_frame(index=False)
    rng, row_count = np.random.default_rng(0), len(rows)
    return rows.assign(
        log2_fold_change=rng.normal(size=row_count), q_value=rng.random(row_count), share=rng.random(row_count)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", type=int, default=300)
    parser.add_argument("--genes", type=int, default=5000)
    arguments = parser.parse_args()
    rows = simulate_marker_table(arguments.types, arguments.genes)
    table = TableSpec("markers", "Markers", rows)
    with tempfile.TemporaryDirectory() as directory:
        for title, filters in FILTERS.items():
            context = create_context(Library(Path(directory)), "genes", **{table.filter_parameter: filters})
            times = timeit.repeat(partial(build_components, table, context), timer=process_time, number=1, repeat=5)
            print(f"| {title} | {np.median(times):.2f} s |")


if __name__ == "__main__":
    main()
