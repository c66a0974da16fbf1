"""Measure the false positive rate of comparisons between conditions.

    python -m benchmarks.compare {simulated,cord,deseq2} [--quick]

`simulated` uses simulated studies. `cord` shuffles the conditions of real mice, and needs NICHELENS_SHARED. `deseq2`
compares the negative binomial model with PyDESeq2.
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats

from nichelens.data.library import Library
from nichelens.models.stats.count_model import fit_count_model
from nichelens.models.stats.design import Design
from nichelens.models.stats.size_factors import estimate_size_factors
from tests.compare.null_studies import DESIGNS, KINDS, run_shuffled_spinal_cord, run_simulated_nulls
from tests.compare.studies import make_design


def print_rate_table(title: str, is_positive: pd.Series, kinds: tuple[str, ...]) -> None:
    """Print the mean of `is_positive` as a Markdown table, by its index levels "design" (rows) and "kind"."""
    grouped = is_positive.groupby(["design", "kind"])
    n_tests, n_positives = (
        counts.unstack().reindex(index=list(DESIGNS), columns=kinds) for counts in (grouped.size(), grouped.sum())
    )
    n_tests.loc["all"], n_positives.loc["all"] = n_tests.sum(), n_positives.sum()
    print(f"{title}\n\n| Design | {' | '.join(kinds)} |\n{'|---' * (len(kinds) + 1)}|")
    for design_name, rates in (n_positives / n_tests).iterrows():
        print(f"| {design_name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")
    print(f"| count | {' | '.join(f'{count:,.0f}' for count in n_tests.loc['all'])} |\n")


def print_calibration(tests: pd.DataFrame) -> None:
    """Print the fraction of tests with p < 0.05, and the fraction of studies with any q < 0.05."""
    print_rate_table("Tests with p < 0.05", tests.set_index(["design", "kind"])["p_value"] < 0.05, KINDS)
    min_q_values = tests.groupby(["design", "kind", "repeat"])["q_value"].min()
    print_rate_table("Studies with any q < 0.05", min_q_values < 0.05, (*KINDS, "overview"))


def compute_pydeseq2_p_values(counts: np.ndarray, design: Design) -> pd.Series:
    metadata = design.unit_table.rename(index=str)
    with warnings.catch_warnings(action="ignore"):
        deseq = DeseqDataSet(counts=pd.DataFrame(counts.T, metadata.index), metadata=metadata, n_cpus=1, quiet=True)
        deseq.deseq2()
        statistics = DeseqStats(deseq, contrast=["condition", "g1", "g0"], n_cpus=1, quiet=True)
        statistics.run_wald_test()
    return statistics.p_values


def compute_nichelens_p_values(counts: np.ndarray, design: Design) -> pd.Series:
    estimates, _ = fit_count_model(counts.astype(float), estimate_size_factors(counts), design)
    return estimates.to_table(design)["p_value"]


def compare_with_pydeseq2(n_genes: int) -> None:
    """Print the CPU time and the false positive rates of both implementations, on 4 against 4 replicates."""
    rng, design = np.random.default_rng(0), make_design((4, 4))
    dispersions = 0.1 * rng.lognormal(0, 0.7, (n_genes, 1))
    counts = rng.poisson(rng.lognormal(5, 1, (n_genes, 1)) * rng.gamma(1 / dispersions, dispersions, (n_genes, 8)))
    for name, compute_p_values in ("PyDESeq2", compute_pydeseq2_p_values), ("Nichelens", compute_nichelens_p_values):
        start_time = time.process_time()
        p_values = compute_p_values(counts, design)
        print(
            f"{name:10} {time.process_time() - start_time:5.1f} CPU s; "
            f"p < 0.05: {(p_values < 0.05).mean():.1%}; p < 0.001: {(p_values < 0.001).mean():.2%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["simulated", "cord", "deseq2"])
    parser.add_argument("--quick", action="store_true", help="Use the smallest size, to check that the benchmark runs.")
    arguments = parser.parse_args()
    if arguments.benchmark == "deseq2":
        compare_with_pydeseq2(n_genes=200 if arguments.quick else 4000)
        return
    with tempfile.TemporaryDirectory() as directory:
        library = Library(Path(directory))
        if arguments.benchmark == "simulated":
            n_studies, n_shuffles = (1, 1) if arguments.quick else (10, 4)
            print_calibration(run_simulated_nulls(library, n_studies, n_shuffles))
        else:
            n_outliers, n_shuffles = (1, 1) if arguments.quick else (4, 40)
            data_directory = Path(os.environ["NICHELENS_SHARED"]) / "data"
            print_calibration(run_shuffled_spinal_cord(library, data_directory, n_outliers, n_shuffles))


if __name__ == "__main__":
    main()
