"""Score how well a default resolVI fit preserves rare populations, for `benchmarks.rare`."""

import numpy as np

from benchmarks.rare_populations import LABEL_COLUMN, score_island
from nichelens.models.api import Atlas
from nichelens.models.resolvi.output import read_fit
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise

N_MARKERS = 8


def measure(tissue: Atlas, cells: Atlas, population_names: list[str]) -> dict[str, dict[str, float]]:
    """Denoise `tissue`, and return three scores from 0 to 1 for each of its populations. `cells` is not used."""
    run(Denoise(), tissue.dataset)
    dataset = tissue.dataset.library.dataset(tissue.dataset.id)
    raw, corrected = (dataset.sparse_layer(name).by_cell for name in ("raw", "corrected"))
    labels, latent = dataset.get_labels(LABEL_COLUMN), np.nan_to_num(read_fit(dataset).latent_mean)
    gene_totals = raw.sum(axis=0, dtype=float)
    retained, generated, purity = {}, {}, {}
    for name in population_names:
        is_member = labels.codes == labels.names.index(name)
        members = np.flatnonzero(is_member)
        counts = raw[members].sum(axis=0)
        expected_counts = gene_totals * counts.sum() / gene_totals.sum()
        markers = np.argsort(-counts * np.log((counts + 1) / (expected_counts + 1)))[:N_MARKERS]
        retained[name] = float(corrected[members][:, markers].sum() / counts[markers].sum())
        generated_fraction = dataset.get_layer("generated").decode_block(members, markers).sum(axis=1).mean()
        ratio = float(generated_fraction * counts.sum() / counts[markers].sum())
        generated[name], purity[name] = min(ratio, 1 / ratio), score_island(latent, is_member)
    return {
        "Marker counts retained": retained,
        "Generated against raw marker fraction (smaller / larger)": generated,
        "Neighbour purity in the latent space": purity,
    }
