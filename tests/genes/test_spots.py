"""Ligand-receptor co-expression on spots and bins, where the weight matrix has a diagonal."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from nichelens.data.resources.store import ResourceStore
from nichelens.models.running import run
from nichelens.models.tasks.common.ligand_receptor_task import SPOTS_NOTE
from nichelens.models.tasks.compare_ligand_receptor import CompareLigandReceptor
from nichelens.models.tasks.ligand_receptor import SCORE_COLUMN, LigandReceptor, LocalLigandReceptor
from tests.builders import build_imported_dataset
from tests.genes.builders import add_pairs, simulate_counts_with_housekeeping, simulate_gaussian_fields

ADJACENT_RANGE_UM = 110  # a range that reaches the six adjacent spots
UNRELATED_PAIRS = [(ligand, receptor) for ligand in range(25) for receptor in range(25, 50)]


def build_hexagonal_grid(n_rows):
    """Return the positions of `n_rows` x `n_rows` spots that are 100 µm apart."""
    row, column = np.divmod(np.arange(n_rows**2), n_rows)
    return 100 * np.column_stack([column + row % 2 / 2, row * np.sqrt(3) / 2])


def simulate_coexpression(rng, n_spots, strength=1.0):
    """Return counts in which Gene0 and Gene1 are high in the same random spots and genes 2 to 7 are independent."""
    rates = np.full((n_spots, 8), 2.0)
    rates[rng.random(n_spots) < 0.3, :2] *= 1 + 4 * strength
    return simulate_counts_with_housekeeping(rng, rates)


def simulate_unrelated_genes(rng, depth, patterns=1.0):
    """Return counts of 250 genes that correlate only through `depth`. The first 50 range from rare to abundant."""
    fractions = np.append(rng.permutation(np.geomspace(2e-4, 1e-2, 50)), rng.dirichlet(np.ones(200)))
    rates = depth[:, None] * fractions * rng.gamma(5, 0.2, (len(depth), 250))
    rates[:, :50] *= patterns
    return rng.poisson(rates)


def add_spot_dataset(library, values, positions, name="spots", **options):
    columns = {"kind": pd.Categorical(np.array(["A", "B"])[np.arange(len(positions)) % 2])}
    return library.add_dataset(build_imported_dataset(values, positions, columns, label="kind", **options), name)


@pytest.mark.parametrize(("receptor_genes", "diagonal"), [([1, 4], 1), ([0, 4], 0)])
@pytest.mark.parametrize(("annotation", "max_rank"), [("Secreted Signaling", 12), ("Cell-Cell Contact", 6)])
def test_scores_match_a_dense_computation(library, annotation, max_rank, receptor_genes, diagonal):
    rng = np.random.default_rng(0)
    positions = build_hexagonal_grid(20) + rng.normal(0, 0.1, (400, 2))  # no ties in the neighbour ranks
    counts = simulate_coexpression(rng, 400)
    dataset = add_spot_dataset(library, counts, positions)
    receptor = "_".join(f"Gene{gene_index}" for gene_index in receptor_genes)
    pair = pd.DataFrame({"ligand": ["Gene0"], "receptor": [receptor], "annotation": annotation})
    ResourceStore(library).add_pairs("complex", pair)

    library_sizes, distances = counts.sum(axis=1), cdist(positions, positions)
    log_values = np.log1p(counts / library_sizes[:, None] * np.median(library_sizes))
    partners, log_depth = (log_values[:, 0], log_values[:, receptor_genes].mean(axis=1)), np.log1p(library_sizes)
    x, y = (values - np.polynomial.Polynomial.fit(log_depth, values, 6)(log_depth) for values in partners)
    x, y = x / x.std(), y / y.std()
    ranks = distances.argsort(axis=1).argsort(axis=1)
    weights = 0.1 ** ((distances / 180) ** 2) * (distances <= 180) * (ranks <= max_rank)
    np.fill_diagonal(weights, diagonal)
    weights *= 400 / weights.sum()
    local_variance = 2 * (weights**2).sum(axis=1) + 2 * weights.diagonal() ** 2
    if 0 in receptor_genes:
        local_variance *= 1 + np.mean(x * y) ** 2
    expected_local_scores = (x * (weights @ y) + y * (weights @ x)) / np.sqrt(local_variance) * ((x > 0) | (y > 0))
    one_hot = np.eye(2)[np.arange(400) % 2]
    expected_flows = (one_hot.T * np.maximum(x, 0)) @ weights @ (one_hot * np.maximum(y, 0)[:, None])

    table = run(LigandReceptor(range_um=180), dataset).table()
    local_result = run(LocalLigandReceptor(range_um=180), dataset)
    assert table["moran_r"].item() == pytest.approx(x @ weights @ y / 400, abs=1e-5)
    np.testing.assert_allclose(local_result.table("cells")[SCORE_COLUMN], expected_local_scores, atol=1e-3)
    flows = local_result.table().pivot_table("share", "sender", "receiver")
    np.testing.assert_allclose(flows, expected_flows / expected_flows.sum(), atol=1e-4)


@pytest.mark.parametrize(
    ("is_grid", "imported_kind", "requested_kind", "is_spots"),
    [
        (True, "cells", None, True),
        (False, "spots", None, True),
        (False, "bins", None, True),
        (False, "cells", "spots", True),
        (False, "cells", None, False),
        (True, "spots", "cells", False),
    ],
)
def test_weights_have_a_diagonal_only_for_spots(library, is_grid, imported_kind, requested_kind, is_spots):
    rng = np.random.default_rng(1)
    positions = build_hexagonal_grid(30) if is_grid else rng.uniform(0, 2000, (900, 2))
    imported = replace(
        build_imported_dataset(simulate_coexpression(rng, 900), positions), observation_type=imported_kind
    )
    add_pairs(library, [(0, 1)])
    task = LigandReceptor(range_um=ADJACENT_RANGE_UM, observations=requested_kind)
    result = run(task, library.add_dataset(imported, "tissue"))
    assert (result.table()["moran_r"].item() > 0.1) == is_spots
    assert (result.table()["p_value"].item() < 1e-4) == is_spots
    assert (SPOTS_NOTE in result.notes) == (SPOTS_NOTE in result.metadata.methods) == is_spots


NORMALIZATIONS = {
    "counts": lambda counts: counts,
    "per 10,000": lambda counts: 1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1),
    "log": lambda counts: np.log1p(NORMALIZATIONS["per 10,000"](counts)),
}


@pytest.mark.parametrize(
    ("scenario", "normalization"),
    [
        *(("uneven depth", name) for name in NORMALIZATIONS),
        ("low-count edge", "counts"),
        ("patterned genes", "counts"),
    ],
)
def test_p_values_are_calibrated_under_varying_depth(library, scenario, normalization):
    add_pairs(library, UNRELATED_PAIRS)
    positions, p_values = build_hexagonal_grid(40), []
    for seed in range(2):
        rng = np.random.default_rng(seed)
        depth = rng.lognormal(6, 1.2 if scenario == "uneven depth" else 0.5, len(positions))
        if scenario == "low-count edge":
            depth[positions[:, 0] < 600] /= 30
        patterns = np.exp(simulate_gaussian_fields(rng, positions, 50, 300)) if scenario == "patterned genes" else 1.0
        values = NORMALIZATIONS[normalization](simulate_unrelated_genes(rng, depth, patterns))
        dataset = add_spot_dataset(library, values, positions, f"null {seed}", is_counts=normalization == "counts")
        p_values.extend(run(LigandReceptor(range_um=ADJACENT_RANGE_UM), dataset).table()["p_value"])
    assert 0.015 < np.mean(np.array(p_values) < 0.05) < 0.07
    assert np.mean(np.array(p_values) < 0.005) < 0.012


def test_shared_subunit_does_not_inflate_moran_r(library):
    rng, positions = np.random.default_rng(0), build_hexagonal_grid(40)
    dataset = add_spot_dataset(library, simulate_unrelated_genes(rng, rng.lognormal(7, 0.7, 1600)), positions)
    gene_names = [f"Gene{gene}" for gene in range(250)]
    complexes = [f"{gene}_{other_gene}" for gene, other_gene in zip(gene_names, gene_names[::-1], strict=True)]
    ResourceStore(library).add_pairs(
        "shared", pd.DataFrame({"ligand": gene_names * 2, "receptor": gene_names + complexes})
    )
    table = run(LigandReceptor(range_um=ADJACENT_RANGE_UM), dataset).table()
    assert table["moran_r"].abs().max() < 0.08


def test_gene_paired_with_itself_has_no_q_value(library):
    rng, positions = np.random.default_rng(0), build_hexagonal_grid(30)
    counts = simulate_coexpression(rng, 900)
    counts[:, 2] = rng.poisson(3 * np.exp(simulate_gaussian_fields(rng, positions, 1, 200)[:, 0]))
    add_pairs(library, [(2, 2), (0, 1)])
    table = run(LigandReceptor(range_um=ADJACENT_RANGE_UM), add_spot_dataset(library, counts, positions)).table()
    assert table["pair"].tolist() == ["Gene0:Gene1", "Gene2:Gene2"]
    assert table["moran_r"].iloc[1] > 0.3
    assert table["q_value"].isna().tolist() == [False, True]


def test_local_scores_are_calibrated_in_every_depth_quartile(library):
    rng, positions = np.random.default_rng(0), build_hexagonal_grid(40)
    depth = rng.lognormal(6.5, 0.7, 1600)
    dataset = add_spot_dataset(library, simulate_unrelated_genes(rng, depth), positions)
    pairs = [(gene_index, gene_index + 25) for gene_index in range(6)] + [(6, 6)]
    add_pairs(library, pairs)
    pair_names = [f"Gene{ligand}:Gene{receptor}" for ligand, receptor in pairs]
    tasks = [LocalLigandReceptor(range_um=ADJACENT_RANGE_UM, pair=(name,)) for name in pair_names]
    scores = np.array([run(task, dataset).table("cells")[SCORE_COLUMN] for task in tasks])
    assert (scores[:, np.argsort(depth)] > 2).reshape(len(pairs), 4, -1).mean(axis=(0, 2)).max() < 0.05


def test_comparison_detects_a_change_in_coexpression_within_spots(library):
    rng, grid, animal_codes = np.random.default_rng(0), build_hexagonal_grid(20), np.repeat(np.arange(8), 400)
    counts = np.vstack([simulate_coexpression(rng, 400, strength=animal // 4) for animal in range(8)])
    columns = {
        "animal": pd.Categorical(animal_codes.astype(str)),
        "condition": pd.Categorical(np.where(animal_codes < 4, "Control", "Treated")),
    }
    roles = {"section": "animal", "replicate": "animal", "condition": "condition"}
    dataset = library.add_dataset(build_imported_dataset(counts, np.tile(grid, (8, 1)), columns, **roles), "study")
    add_pairs(library, [(0, 1), (2, 3), (4, 5), (6, 6)])
    table = run(CompareLigandReceptor(range_um=ADJACENT_RANGE_UM), dataset).table().set_index("pair")
    assert list(table.index[table["q_value"] < 0.05]) == ["Gene0:Gene1"]
    assert table.loc["Gene0:Gene1", "effect"] > 0.15


@pytest.mark.parametrize(
    ("name", "expected"),
    [("visium_dlpfc_4slices", True), ("bdtnp_drosophila_3d", False), ("xenium_pancreas_crop", False)],
)
def test_spots_are_detected_by_their_grid_in_real_data(library, shared_data, name, expected):
    import anndata

    adata = anndata.read_h5ad(shared_data / f"{name}.h5ad")
    columns = {"sample": pd.Categorical(adata.obs["sample"])}
    positions = np.asarray(adata.obsm["spatial"])
    imported = build_imported_dataset(np.ones((adata.n_obs, 2)), positions, columns, section="sample")
    assert LigandReceptor().is_spots(library.add_dataset(imported, name)) == expected
