"""Simulated spatial data with known true counts, and scores of a resolVI fit against that ground truth."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.models.resolvi.batch_design import BatchDesign
from nichelens.models.resolvi.geometry import compute_geometry
from nichelens.models.resolvi.output import read_fit
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise
from tests.builders import build_imported_dataset

CELL_TYPES = np.array(["A", "B", "C", "D", "AB"])  # "AB" is rare, and truly expresses the markers of both A and B
TYPE_A, TYPE_B, TYPE_C, TYPE_D, TYPE_AB = range(len(CELL_TYPES))
MARKERS_PER_TYPE = 3  # the markers of type t are the genes 3t to 3t + 2
SECTION_SEPARATION = 1e4  # an extra coordinate of this size keeps nearest neighbours within a section
ALL = slice(None)


@dataclass(frozen=True)
class SimulatedTissue:
    """Observed counts and their ground truth. The first axis of every array has length n_cells."""

    counts: np.ndarray
    true_counts: np.ndarray  # the counts that were assigned to the cell that produced them
    expression: np.ndarray  # the true expression, which sums to 1 over genes
    positions: np.ndarray
    type_codes: np.ndarray
    sections: np.ndarray
    donors: np.ndarray | None = None  # for each cell and gene, a cell that spilled a transcript into it, or -1

    def __getitem__(self, cell_indices):
        return SimulatedTissue(*(values[cell_indices] for name, values in vars(self).items() if name != "donors"))

    @property
    def true_fractions(self):
        return self.true_counts.sum(axis=1) / self.counts.sum(axis=1)

    def to_imported_dataset(self, extra_columns=None, **roles):
        columns = {"sample": self.sections, "cell_type": CELL_TYPES[self.type_codes], **(extra_columns or {})}
        columns = {
            name: values if np.asarray(values).dtype.kind == "f" else pd.Categorical(values)
            for name, values in columns.items()
        }
        roles = {"section": "sample", "label": "cell_type"} | roles
        return build_imported_dataset(self.counts, self.positions, columns, **roles)

    def select_genes(self, genes):
        return replace(
            self,
            counts=self.counts[:, genes],
            true_counts=self.true_counts[:, genes],
            expression=self.expression[:, genes],
        )


def simulate_tissue(
    n_cells=1600,
    n_genes=50,
    *,
    n_sections=2,
    n_dimensions=2,
    library_size=100,
    transcript_std=3.0,
    background_fraction=0.04,
    seed=0,
    modify_rates=None,
):
    """Simulate cells on a jittered grid with a spacing of 10. Type D occurs only in the left half of each section.

    Each transcript is scattered around its cell with `transcript_std`, and assigned to the nearest cell. The callback
    `modify_rates(rates, type_codes, section_codes)` may change the (n_cells, n_genes) rates in place beforehand.
    """
    profile_rng, rng = np.random.default_rng(n_genes), np.random.default_rng(seed)  # all seeds have the same profiles
    profiles = profile_rng.lognormal(0, 0.6, (len(CELL_TYPES), n_genes))
    marker_levels = np.r_[np.eye(4), [[0.7, 0.7, 0, 0]]]
    profiles[:, : 4 * MARKERS_PER_TYPE] = np.repeat(marker_levels, MARKERS_PER_TYPE, axis=1) * n_genes / 7

    section_codes = np.arange(n_cells) % n_sections
    grid_size = int(np.ceil((n_cells / n_sections) ** (1 / n_dimensions)))
    grid = np.column_stack(np.unravel_index(np.arange(n_cells) // n_sections, (grid_size,) * n_dimensions))[:, ::-1]
    positions = 10 * grid + rng.uniform(-2.5, 2.5, grid.shape)
    type_codes = rng.choice([TYPE_A, TYPE_B, TYPE_C, TYPE_AB], n_cells, p=[0.33, 0.3, 0.3, 0.07])
    type_codes[(grid[:, 0] < grid_size / 2) & (rng.random(n_cells) < 0.45)] = TYPE_D

    rates = profiles[type_codes] * rng.lognormal(0, 0.25, (n_sections, n_genes))[section_codes]
    if modify_rates:
        modify_rates(rates, type_codes, section_codes)
    expression = rates / rates.sum(axis=1, keepdims=True)
    library_sizes = library_size * rng.lognormal(0, 0.35, (n_cells, 1))
    produced_counts = rng.poisson(library_sizes * expression * rng.gamma(8, 1 / 8, expression.shape))

    source_cell_indices, gene_indices = np.divmod(
        np.repeat(np.arange(produced_counts.size), produced_counts.ravel()), n_genes
    )
    coordinates = np.column_stack([positions, SECTION_SEPARATION * section_codes])
    displacements = np.pad(rng.normal(0, transcript_std, (len(source_cell_indices), n_dimensions)), [(0, 0), (0, 1)])
    assigned_cell_indices = KDTree(coordinates).query(coordinates[source_cell_indices] + displacements)[1]
    counts, true_counts = (
        np.bincount(
            assigned_cell_indices[transcript_mask] * n_genes + gene_indices[transcript_mask],
            minlength=n_cells * n_genes,
        ).reshape(n_cells, n_genes)
        for transcript_mask in (ALL, assigned_cell_indices == source_cell_indices)
    )
    counts += rng.poisson(background_fraction * library_size / n_genes, counts.shape)
    sections = np.char.add("s", section_codes.astype(str))
    donors, is_spilled = np.full(counts.shape, -1), assigned_cell_indices != source_cell_indices
    donors[assigned_cell_indices[is_spilled], gene_indices[is_spilled]] = source_cell_indices[is_spilled]
    return SimulatedTissue(counts, true_counts, expression, positions, type_codes, sections, donors)


def build_training_data(counts, positions):
    section = Groups.from_single_group(len(counts))
    return TrainingData(
        counts=sparse.csr_array(counts.astype(np.float32)),
        get_geometry=lambda: compute_geometry(Layout("measured", positions, section, section, None, False, "")),
        design=BatchDesign.from_covariates(section, [section]),
        n_measured_genes=np.ones((1, counts.shape[1]), bool),
    )


def rename_genes(imported, gene_names):
    return replace(imported, genes=imported.genes.assign(name=gene_names, symbol=gene_names))


def set_gene_panels(imported, gene_panels, cell_panel_indices):
    return replace(imported, gene_panel_masks=gene_panels, cell_panel_indices=cell_panel_indices.astype(int))


def add_and_denoise(library, imported, name="tissue", **options):
    run(Denoise(**options), library.add_dataset(imported, name))
    return library.dataset(name)


def get_corrected_counts(dataset):
    return dataset.sparse_layer("corrected").by_cell.toarray()


def get_generated_expression(dataset, cells=ALL):
    return dataset.get_layer("generated").decode_block(cells, ALL)


def get_latent(dataset):
    return np.array(read_fit(dataset).latent_mean)


def compute_neighbour_agreement(points, groups):
    """Return, for each point, the fraction of its ten nearest neighbours that are in its group."""
    return (groups[KDTree(points).query(points, 11)[1][:, 1:]] == groups[:, None]).mean(axis=1)


def compute_total_variation(expression, other_expression):
    """Return the mean total variation distance between the rows of two arrays."""
    return np.abs(expression - other_expression).sum(axis=1).mean() / 2


def compute_expression_error(dataset, tissue, cells=ALL):
    return compute_total_variation(get_generated_expression(dataset, cells), tissue.expression[cells])


def score_fit(dataset, tissue, cells=ALL):
    """Score the fit of `dataset` against the ground truth in `tissue`. `cells` is an index array or a slice."""
    corrected_counts, subset = dataset.sparse_layer("corrected").by_cell[cells].toarray(), tissue[cells]
    true_fractions = dataset.get_column("resolvi_true").numeric_values[cells]
    retained_counts, is_off_target = np.minimum(corrected_counts, subset.true_counts), subset.expression == 0
    l1_error = np.abs(np.rint(corrected_counts) - subset.true_counts).sum()
    return {
        "relative_l1_error": l1_error / (subset.counts - subset.true_counts).sum(),  # raw counts score 1
        "off_target_removed": 1 - corrected_counts[is_off_target].sum() / subset.counts[is_off_target].sum(),
        "min_type_retention": min(
            retained_counts[subset.type_codes == code].sum() / subset.true_counts[subset.type_codes == code].sum()
            for code in set(subset.type_codes)
        ),
        "true_fraction_correlation": np.corrcoef(true_fractions, subset.true_fractions)[0, 1],
        "expression_error": compute_expression_error(dataset, tissue, cells),
        "type_agreement": compute_neighbour_agreement(get_latent(dataset)[cells], subset.type_codes).mean(),
    }


def assert_ground_truth_recovered(dataset, tissue, cells=ALL):
    scores = score_fit(dataset, tissue, cells)
    assert scores["relative_l1_error"] < 0.8, scores
    assert scores["off_target_removed"] > 0.85, scores
    assert scores["min_type_retention"] > 0.8, scores
    assert scores["true_fraction_correlation"] > 0.6, scores  # exchange between similar cells is not counted
    assert scores["type_agreement"] > 0.9, scores


def assert_only_misassigned_counts_removed(dataset, tissue):
    """Check the total. It exceeds the true counts, because transcripts of genes that cells share are retained."""
    n_misassigned = tissue.counts.sum() - tissue.true_counts.sum()
    assert 0.35 * n_misassigned < tissue.counts.sum() - get_corrected_counts(dataset).sum() < n_misassigned
