"""Input files for the examples in docs/guide/tables.md."""

import numpy as np
import pandas as pd

from tests.readers.builders import CELL_IDS, CELL_TYPES, COUNTS, GENES, XY

MARKERS = ["DAPI", "CD3", "CD20", "PanCK", "Empty1"]


def create_example_files(directory):
    intensities = np.random.default_rng(0).gamma(2, 50, (len(CELL_IDS), len(MARKERS)))
    measurements = pd.DataFrame(intensities, CELL_IDS, [f"{marker}: Cell: Mean" for marker in MARKERS])
    measurements[["Centroid X µm", "Centroid Y µm"]] = XY
    measurements.to_csv(directory / "measurements.csv", index_label="Object ID")
    pd.DataFrame(COUNTS.T, GENES, CELL_IDS).to_csv(directory / "counts.tsv", sep="\t", index_label="gene")
    phenotypes = pd.DataFrame(XY, columns=["x", "y"]).assign(cellType=CELL_TYPES, case=np.arange(len(XY)) // 6)
    phenotypes.assign(stage=np.where(phenotypes["case"] < 2, "early", "late")).to_csv(directory / "phenotypes.csv")
    pd.DataFrame({"cell_id": CELL_IDS, "cell_type": CELL_TYPES}).to_csv(directory / "metadata.csv", index=False)
