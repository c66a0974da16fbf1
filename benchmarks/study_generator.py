"""Generation of a study of any size from one real section, so that timings reflect real sparsity and geometry."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

ROLES = {"section": "section", "replicate": "animal", "condition": "condition", "label": "cell_type"}
CONDITIONS = ("control", "treated")
N_ANIMALS = 12
SPACING_UM = 9.0  # the median distance from a cell to its nearest neighbour
ANIMAL_LOG_STD = 0.1  # the standard deviation of each gene's log rate between animals
N_CHANGED_GENES = 10
FOLD_CHANGE = 2.0  # the factor on the rates of the changed genes in the treated animals
N_QUANTILES = 256  # the resolution of the distribution from which a transcript draws its derived gene
MARKER_PROBABILITY, MARKER_FOLD_CHANGE = 0.03, 10  # how often, and by how much, a subtype prefers a derived gene


@dataclass(frozen=True)
class StudySize:
    """The dimensions of a generated study. `n_genes` and `n_types` are the template's if they are None."""

    n_cells: int
    n_sections: int = N_ANIMALS
    n_genes: int | None = None
    n_types: int | None = None


class TemplateSection:
    """The largest section of an .h5ad file with raw counts, `obs["sample"]`, `obs["cell_type"]` and `obsm["spatial"]`.

    Attributes
    ----------
    gene_names
        The name of each gene.
    cell_types
        The cell type of each cell.
    positions
        Coordinates of shape (n_cells, 2), scaled to a nearest-neighbour distance of `SPACING_UM`.
    rates
        Poisson rates of shape (n_cells, n_genes), from which copies of each cell are sampled.
    """

    def __init__(self, path: Path) -> None:
        adata = ad.read_h5ad(path)
        adata = adata[adata.obs["sample"] == adata.obs["sample"].mode()[0]]
        self.gene_names, self.cell_types = adata.var_names, adata.obs["cell_type"].to_numpy(str)
        positions = np.asarray(adata.obsm["spatial"], float)
        spacing = np.median(KDTree(positions).query(positions, 2)[0][:, 1])
        self.positions = (positions - positions.min(axis=0)) * SPACING_UM / spacing
        # A rate is the mean of the cell's count and its type's profile, so that copies of one cell differ.
        counts = sparse.csr_array(adata.X).toarray()
        type_profiles = pd.DataFrame(counts).groupby(self.cell_types).transform("mean").to_numpy()
        library_sizes = counts.sum(axis=1, keepdims=True)
        self.rates = (counts + library_sizes * type_profiles / type_profiles.sum(axis=1, keepdims=True)) / 2

    def sample_section(self, n_cells: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cut a disc of `n_cells` from a mirrored tiling. Return the template cell and the position of each cell."""
        n_tiles_per_axis = int(np.ceil(np.sqrt(1.5 * n_cells / len(self.cell_types))))
        extent = self.positions.max(axis=0)
        tiles = np.array(list(np.ndindex(n_tiles_per_axis, n_tiles_per_axis)))
        positions = np.vstack(
            [tile * extent + np.where(tile % 2, extent - self.positions, self.positions) for tile in tiles]
        )
        centre = extent * n_tiles_per_axis * rng.uniform(0.4, 0.6, 2)
        indices = rng.permutation(np.argsort(np.linalg.norm(positions - centre, axis=1))[:n_cells])
        return indices % len(self.cell_types), positions[indices] + rng.normal(0, SPACING_UM / 5, (n_cells, 2))


class WidePanel:
    """A division of the template's types into subtypes, and of its genes into derived genes.

    Each transcript keeps its cell and becomes one of its gene's derived genes, with probabilities that depend on the
    cell's subtype. The template's depth, anatomy and spill-over are therefore retained.
    """

    def __init__(self, template: TemplateSection, n_genes: int, n_types: int, rng: np.random.Generator) -> None:
        self.cell_types = _split_types(template, n_types, rng)
        self._type_codes = pd.factorize(self.cell_types)[0]
        gene_groups = np.array_split(np.arange(n_genes), len(template.gene_names))
        self.gene_names = pd.Index(
            f"{name}-{index + 1}"
            for name, group in zip(template.gene_names, gene_groups, strict=True)
            for index in range(len(group))
        )
        weights = rng.lognormal(0, 1, n_genes) * rng.lognormal(0, 0.3, (n_types, n_genes))
        weights *= np.where(rng.random(weights.shape) < MARKER_PROBABILITY, MARKER_FOLD_CHANGE, 1)
        quantiles = (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES
        self._derived_genes = np.empty((n_types, len(gene_groups), N_QUANTILES), np.int32)
        for gene_index, group in enumerate(gene_groups):
            cumulative = weights[:, group].cumsum(axis=1) / weights[:, group].sum(axis=1, keepdims=True)
            self._derived_genes[:, gene_index] = group[(cumulative[:, :, None] < quantiles).sum(axis=1)]

    def derive_counts(
        self, counts: sparse.csr_matrix, cell_indices: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_matrix:
        """Distribute `counts`, whose rows are copies of the template's `cell_indices`, over the derived genes."""
        entries = counts.tocoo()
        rows, genes = (np.repeat(indices, entries.data.astype(int)) for indices in (entries.row, entries.col))
        quantiles = rng.integers(N_QUANTILES, size=len(rows))
        columns = self._derived_genes[self._type_codes[cell_indices][rows], genes, quantiles]
        shape = counts.shape[0], len(self.gene_names)
        return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)


def _split_types(template: TemplateSection, n_types: int, rng: np.random.Generator) -> np.ndarray:
    """Return each cell's subtype. The subtypes of one type are overlapping bands across the section."""
    names, codes, sizes = np.unique(template.cell_types, return_inverse=True, return_counts=True)
    n_subtypes = np.ones(len(names), int)
    for _ in range(n_types - len(names)):
        n_subtypes[np.argmax(sizes / n_subtypes)] += 1
    subtypes = template.cell_types.astype(object)
    for code, name in enumerate(names):
        cells = np.flatnonzero(codes == code)
        depths = template.positions[cells] @ rng.normal(size=2)
        order = np.argsort(depths + rng.normal(0, depths.std() / 2, len(cells)))
        for index, band in enumerate(np.array_split(cells[order], n_subtypes[code])):
            subtypes[band] = f"{name} {index + 1}"
    return subtypes


def iter_sections(template: TemplateSection, size: StudySize, *, spatial: bool, seed: int = 0) -> Iterator[ad.AnnData]:
    """Generate sections of unequal size from `N_ANIMALS` animals in two conditions.

    Parameters
    ----------
    template
        The section whose cells are resampled.
    size
        The dimensions of the study. Within a section, the order of the cells is random.
    spatial
        Whether the cells get positions. Spatial and dissociated studies have independent cells from the same animals.
    seed
        The seed of all random draws.
    """
    rng, n_genes = np.random.default_rng([seed, spatial]), len(template.gene_names)
    panel = None
    if size.n_genes or size.n_types:
        n_types = size.n_types or len(set(template.cell_types))
        panel = WidePanel(template, size.n_genes or n_genes, n_types, np.random.default_rng(seed))
    section_sizes = rng.multinomial(size.n_cells, rng.dirichlet(np.full(size.n_sections, 10)))
    changed_gene_indices = np.argsort(template.rates.mean(axis=0))[-2 * N_CHANGED_GENES :: 2]
    for section_index, section_size in enumerate(section_sizes):
        animal_index = section_index % N_ANIMALS
        gene_factors = np.random.default_rng([seed, animal_index]).lognormal(0, ANIMAL_LOG_STD, n_genes)
        gene_factors[changed_gene_indices] *= FOLD_CHANGE if animal_index % 2 else 1
        cell_indices, positions = template.sample_section(section_size, rng)
        counts = sparse.csr_matrix(rng.poisson(template.rates[cell_indices] * gene_factors), dtype=np.float32)
        columns = {
            "cell_type": (panel or template).cell_types[cell_indices],
            "condition": CONDITIONS[animal_index % 2],
            "section": f"section {section_index + 1}",
            "animal": f"animal {animal_index + 1}",
        }
        cell_ids = (np.arange(section_size) + section_sizes[:section_index].sum()).astype(str)
        yield ad.AnnData(
            panel.derive_counts(counts, cell_indices, rng) if panel else counts,
            obs=pd.DataFrame(columns, index=cell_ids, dtype="category"),
            var=pd.DataFrame(index=(panel or template).gene_names),
            obsm={"spatial": positions} if spatial else {},
            uns={"spatial_units": "um"} if spatial else {},
        )


def add_extra_genes(section: ad.AnnData) -> ad.AnnData:
    """Return `section` with a second, correlated gene for each of its genes, as a reference for imputation."""
    extra_counts = section.X.copy()
    extra_counts.data[:] = np.random.default_rng(section.n_obs).poisson(extra_counts.data)
    extra_counts.eliminate_zeros()
    genes = pd.DataFrame(index=section.var_names.append(section.var_names + "-extra"))
    return ad.AnnData(sparse.hstack([section.X, extra_counts], format="csr"), obs=section.obs, var=genes)


def generate_study(template: TemplateSection, n_cells: int, *, spatial: bool, seed: int = 0) -> ad.AnnData:
    """Return the sections of `iter_sections` for a study of `n_cells`, joined in memory."""
    return ad.concat(iter_sections(template, StudySize(n_cells), spatial=spatial, seed=seed), uns_merge="first")


def write_study(path: Path, sections: Iterator[ad.AnnData]) -> None:
    """Write `sections` as one .h5ad file, with the counts of only one section in memory."""
    annotations = []
    with h5py.File(path, "w") as file:
        for section in sections:
            if "X" in file:
                ad.io.sparse_dataset(file["X"]).append(section.X)
            else:
                ad.io.write_elem(file, "X", section.X, dataset_kwargs={"indptr_dtype": np.int64})
            section.X = None
            annotations.append(section)
        study = ad.concat(annotations, uns_merge="first")
        for name in "obs", "var", "obsm", "uns":
            element = getattr(study, name)
            ad.io.write_elem(file, name, element if name in {"obs", "var"} else dict(element))
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
