"""The figures that no tab of the test library shows with its defaults."""

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.dashboard.figures.point_cloud import plot_point_cloud
from nichelens.dashboard.figures.reports import annotation, dataset_qc, imputation, leakage, spatial_mapping
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.style import use_print_mode
from nichelens.data.core.groups import Groups
from nichelens.data.readers.pipeline.summary import build_qc_sample
from nichelens.models.metrics.leakage_tables import EXPOSURE_BIN_NAMES
from tests.figures.helpers import build_plot_panel

LINKS = [
    "train?dataset=Tissue&tab=denoise",
    "explore?dataset=Tissue&cell-id=cell7",
    "train?dataset=Positions&tab=locate",
    "niches?dataset=Tissue&tab=abundance",
    "niches?dataset=Study&tab=neighbourhoods&figure=network",
    *(f"niches?dataset=Study&tab=domains&figure={name}" for name in ("markers", "sections", "number")),
]
TYPE_NAMES = ["Acinar", "Ductal", "Endocrine"]


@use_print_mode()
def build_report_panels():
    """Return panels with random data, by name, for the figures whose pages need a fit, an import or 3D positions."""
    rng = np.random.default_rng(0)

    def build_table(keys, *value_columns):
        table = pd.MultiIndex.from_product(keys.values(), names=list(keys)).to_frame(index=False)
        return table.assign(**{column: rng.uniform(0.1, 1, len(table)) for column in value_columns})

    pairs = build_table({"source": TYPE_NAMES, "target": TYPE_NAMES}, "raw_rate", "corrected_rate", "removed_share")
    exposure_keys = {"gene": ["AMY2A", "INS", "CFTR", "GCG"], "exposure": EXPOSURE_BIN_NAMES}
    exposure = build_table(exposure_keys, "n_cells", "total_counts", "raw_counts", "corrected_counts")
    groups = Groups(np.arange(90) % 3, tuple(TYPE_NAMES))
    cell_layer = CellLayer(encode_groups("Type", groups))
    qc_sample = build_qc_sample(
        sparse.csr_array(rng.poisson(3, (90, 20))),
        control_counts=None,
        sections=groups,
        labels=None,
        positions=None,
        y_down=False,
        is_counts=True,
    )
    figures = {
        "leakage": leakage.plot_leakage_heatmaps(pairs, pd.DataFrame(True, TYPE_NAMES, TYPE_NAMES), 1, "", "light"),
        "exposure": leakage.plot_exposure_curves(exposure, "Acinar"),
        "confusion": annotation.plot_confusion(
            build_table({"group": TYPE_NAMES, "label": TYPE_NAMES}, "share", "n_cells"), TYPE_NAMES
        ),
        "probabilities": annotation.plot_probability_histogram(rng.uniform(size=99), "Probability", "Cells"),
        "calibration": imputation.plot_reliability_calibration(
            build_table({"gene": ["INS", "GCG"]}, "expected_r", "cell_r"), "INS"
        ),
        "reliability": imputation.plot_reliability_histogram(rng.uniform(size=99)),
        "self": spatial_mapping.plot_self_colocalization(
            build_table({"label": TYPE_NAMES}, "true_share", "predicted_share", "shuffled_share")
        ),
        "quality": dataset_qc.plot_library_sizes(qc_sample),
        "depth": plot_point_cloud(rng.uniform(0, [400, 300, 100], (90, 3)), cell_layer, np.arange(90), "µm"),
    }
    return {name: build_plot_panel(figure) for name, figure in figures.items()}
