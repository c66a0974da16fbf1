"""Simulate a spatial and a dissociated dataset from the same animals, with their ground truth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.simulation import gene_programs
from nichelens.data.simulation.anatomy import Anatomy
from nichelens.data.simulation.gene_programs import CELL_TYPES, list_genes, parse_symbols

LESION_RADII = {"Control": 0.0, "Acute": 0.13, "Chronic": 0.2}  # by condition, as a fraction of the cortex's thickness
N_REPLICATES = 4  # animals per condition
N_SECTIONS = len(LESION_RADII) * N_REPLICATES
TRANSCRIPT_STD_UM = 2.9  # the standard deviation of a transcript's position around the centre of its cell
BACKGROUND_FRACTION = 0.02  # the fraction of transcripts that are assigned to a random cell
DISSOCIATED_DEPTH_FACTOR = 2.5  # the counts of a gene in dissociated cells, relative to spatial cells
LIBRARY_EFFECT_STD = 0.5  # of the log efficiency of each gene in each dissociated library
ROLES = Roles(section="sample", replicate="animal", condition="condition", label="cell_type")
SIMULATION_NOTE = "Simulated by Nichelens. The gene symbols are real; the animals, cells and counts are not."
GENES = pd.Index(list_genes())


@dataclass(frozen=True)
class SectionTranscripts:
    """The transcripts behind the counts of one section. Cell indices count from the first cell of the section.

    Attributes
    ----------
    positions
        Where each transcript diffused to, in µm. Shape (n_transcripts, 2).
    gene_indices, source_indices, assigned_indices
        Each transcript's gene, the cell that produced it, and the cell in whose counts it is.
    is_background
        Whether it was assigned to a random cell instead of the nearest one.
    """

    positions: np.ndarray
    gene_indices: np.ndarray
    source_indices: np.ndarray
    assigned_indices: np.ndarray
    is_background: np.ndarray

    def count_by_cell(self, shape: tuple[int, ...], mask: np.ndarray | slice = slice(None)) -> sparse.csr_array:
        """Return the counts of the transcripts in `mask`, with the shape (n_cells, n_genes)."""
        flat_indices = self.assigned_indices[mask].astype(np.intp) * shape[1] + self.gene_indices[mask]
        return sparse.csr_array(np.bincount(flat_indices, minlength=shape[0] * shape[1]).reshape(shape))


@dataclass(frozen=True)
class SimulatedAtlas:
    """Two simulated datasets and their ground truth.

    Attributes
    ----------
    tissue
        The spatial dataset, which measures a gene panel.
    dissociated
        The dissociated dataset, which measures all genes and has no coordinates.
    true_counts
        The counts of `tissue` that were assigned to the cell that produced them.
    true_positions
        The coordinates of the dissociated cells in µm, shape (n_dissociated_cells, 2).
    transcripts
        The transcripts of each section of `tissue`, in the order of its cells.
    """

    tissue: ImportedDataset
    dissociated: ImportedDataset
    true_counts: sparse.csr_array
    true_positions: np.ndarray
    transcripts: tuple[SectionTranscripts, ...]


@dataclass(frozen=True)
class _Sample:
    """The cells of one spatial section or one dissociated specimen."""

    counts: sparse.csr_array
    metadata: pd.DataFrame
    positions: np.ndarray


def simulate_atlas(cells_per_section: int = 2200, cells_per_specimen: int = 800, seed: int = 0) -> SimulatedAtlas:
    """Simulate mouse cortex in three conditions with four animals each.

    Parameters
    ----------
    cells_per_section
        The approximate number of cells in each animal's spatial section.
    cells_per_specimen
        The number of dissociated cells from each animal.
    seed
        The seed of the random number generator.
    """
    rng, is_on_panel = np.random.default_rng(seed), GENES.isin(list_genes(panel_only=True))
    type_profiles, platform_effects = _sample_type_profiles(rng), rng.lognormal(0, 0.3, len(GENES))
    library_rng = np.random.default_rng([seed, 1])  # a stream of its own, so that no other value depends on its use
    sections, specimens, true_counts, transcripts = list[_Sample](), list[_Sample](), [], []
    for condition, lesion_radius in LESION_RADII.items():
        for replicate in range(1, N_REPLICATES + 1):
            sample_metadata = {
                "sample": f"{condition} {replicate}",
                "animal": f"Mouse {len(sections) + 1}",
                "condition": condition,
            }
            anatomy = Anatomy.sample_animal(cells_per_section, lesion_radius, rng)
            animal_profiles = type_profiles * rng.lognormal(0, 0.08, len(GENES))

            lateral, depth = anatomy.sample_coordinates(rng)
            type_codes, rates = _sample_cells(anatomy, animal_profiles, lateral, depth, rng)
            positions = anatomy.to_positions(lateral, depth)
            produced_counts = rng.poisson(rates[:, is_on_panel])
            transcripts.append(scattered := _simulate_segmentation(produced_counts, positions, rng))
            counts = scattered.count_by_cell(produced_counts.shape)
            sections.append(_Sample(counts, _build_metadata(sample_metadata, type_codes), positions))
            true_counts.append(
                scattered.count_by_cell(counts.shape, scattered.assigned_indices == scattered.source_indices)
            )

            lateral, depth = rng.permuted(np.linspace([0, 0], [1, 1], cells_per_specimen), axis=0).T
            type_codes, rates = _sample_cells(anatomy, animal_profiles, lateral, depth, rng)
            positions = anatomy.to_positions(lateral, depth)
            rates = DISSOCIATED_DEPTH_FACTOR * rates * platform_effects
            counts = _apply_library_effects(rng.poisson(rates), rates, library_rng)
            specimens.append(_Sample(counts, _build_metadata(sample_metadata, type_codes), positions))
    section_positions = np.concatenate([section.positions for section in sections])
    return SimulatedAtlas(
        tissue=_build_dataset(sections, GENES[is_on_panel], section_positions),
        dissociated=_build_dataset(specimens, GENES, None),
        true_counts=sparse.vstack(true_counts, format="csr"),
        true_positions=np.concatenate([specimen.positions for specimen in specimens]),
        transcripts=tuple(transcripts),
    )


def _get_gene_indices(gene_list: str) -> np.ndarray:
    return GENES.get_indexer(parse_symbols(gene_list))


def _sample_type_profiles(rng: np.random.Generator) -> np.ndarray:
    """Return the mean counts of cells in healthy tissue, shape (n_types, n_genes)."""
    profiles = rng.gamma(1, 0.02, (len(CELL_TYPES), len(GENES)))
    gradients = gene_programs.SUPERFICIAL, gene_programs.DEEP, gene_programs.MEDIAL, gene_programs.LATERAL
    # Each row holds a gene list, the cell types that express it and its mean count.
    programs: list[tuple[str, tuple[str, ...], float]] = [
        *((gene_list, (cell_type,), 6.5) for cell_type, gene_list in gene_programs.MARKERS.items()),
        *((gene_list, cell_types, 2.5) for gene_list, cell_types in gene_programs.SHARED_MARKERS.items()),
        (gene_programs.HOUSEKEEPING, CELL_TYPES, 1.6),
        (" ".join(gradients), CELL_TYPES, 1.3),
        (gene_programs.HOMEOSTATIC_MICROGLIA, ("Microglia",), 4),
        (gene_programs.LESION_MICROGLIA, ("Microglia",), 0.3),
        (gene_programs.REACTIVE_ASTROCYTE, ("Astrocyte",), 0.4),
    ]
    for gene_list, cell_types, mean_count in programs:
        type_indices, gene_indices = (
            np.array([CELL_TYPES.index(name) for name in cell_types]),
            _get_gene_indices(gene_list),
        )
        noise = rng.lognormal(0, 0.35, len(gene_indices)) * rng.lognormal(
            0, 0.15, (len(type_indices), len(gene_indices))
        )
        profiles[np.ix_(type_indices, gene_indices)] = mean_count * noise
    return profiles


def _sample_cells(
    anatomy: Anatomy, type_profiles: np.ndarray, lateral: np.ndarray, depth: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells' type codes, shape (n_cells,), and their Poisson rates, shape (n_cells, n_genes)."""
    type_codes = anatomy.sample_cell_types(lateral, depth, rng)
    rates, (core, rim) = type_profiles[type_codes], anatomy.compute_lesion_weights(lateral, depth)
    is_microglia, is_astrocyte = (type_codes == CELL_TYPES.index(name) for name in ("Microglia", "Astrocyte"))
    lesion_weight = np.minimum(core + rim, 1)
    fold_changes = {
        gene_programs.SUPERFICIAL: np.exp(1.3 - 3 * depth),
        gene_programs.DEEP: np.exp(3 * depth - 1.7),
        gene_programs.MEDIAL: np.exp(1.6 - 3.6 * lateral),
        gene_programs.LATERAL: np.exp(3.6 * lateral - 2),
        gene_programs.LESION_MICROGLIA: 1 + 20 * lesion_weight * is_microglia,
        gene_programs.HOMEOSTATIC_MICROGLIA: 1 - 0.85 * lesion_weight * is_microglia,
        gene_programs.REACTIVE_ASTROCYTE: 1 + 16 * lesion_weight * is_astrocyte,
    }
    for gene_list, fold_change in fold_changes.items():
        rates[:, _get_gene_indices(gene_list)] *= fold_change[:, None]
    size_factors = rng.lognormal(0, 0.3, (len(type_codes), 1))
    return type_codes, rates * size_factors * rng.gamma(12, 1 / 12, rates.shape)


def _apply_library_effects(counts: np.ndarray, rates: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
    """Turn Poisson `counts` with these `rates` into counts whose rates have a random efficiency for each gene."""
    efficiencies = rng.lognormal(-(LIBRARY_EFFECT_STD**2) / 2, LIBRARY_EFFECT_STD, counts.shape[1])
    retained_counts = rng.binomial(counts, np.minimum(efficiencies, 1))
    return sparse.csr_array(retained_counts + rng.poisson(rates * np.maximum(efficiencies - 1, 0)))


def _simulate_segmentation(
    produced_counts: np.ndarray, positions: np.ndarray, rng: np.random.Generator
) -> SectionTranscripts:
    """Scatter each transcript around its cell, and assign it to the nearest cell."""
    n_cells, n_genes = produced_counts.shape
    source_cell_indices, gene_indices = np.divmod(
        np.repeat(np.arange(produced_counts.size), produced_counts.ravel()), n_genes
    )
    transcript_positions = positions[source_cell_indices] + rng.normal(
        0, TRANSCRIPT_STD_UM, (len(source_cell_indices), 2)
    )
    assigned_cell_indices = KDTree(positions).query(transcript_positions)[1]
    is_background = rng.random(len(source_cell_indices)) < BACKGROUND_FRACTION
    assigned_cell_indices[is_background] = rng.integers(n_cells, size=is_background.sum())
    return SectionTranscripts(
        transcript_positions.astype(np.float32),
        gene_indices.astype(np.int16),
        source_cell_indices.astype(np.int32),
        assigned_cell_indices.astype(np.int32),
        is_background,
    )


def _build_metadata(sample_metadata: dict[str, str], type_codes: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"cell_type": pd.Categorical.from_codes(type_codes, CELL_TYPES), **sample_metadata})


def _build_dataset(samples: list[_Sample], genes: pd.Index, positions: np.ndarray | None) -> ImportedDataset:
    metadata = pd.concat([sample.metadata for sample in samples], ignore_index=True)
    for name in "sample", "animal", "condition":
        metadata[name] = pd.Categorical(metadata[name], metadata[name].unique())
    return ImportedDataset(
        values=sparse.vstack([sample.counts for sample in samples], format="csr"),
        is_counts=True,
        genes=pd.DataFrame({"name": genes, "symbol": genes, "id": ""}),
        cell_ids=pd.Index([f"cell-{number}" for number in range(1, len(metadata) + 1)]),
        columns=metadata,
        roles=ROLES,
        positions=positions,
        unit=None if positions is None else "µm",
        source="Simulation",
        notes=(SIMULATION_NOTE,),
        is_simulated=True,
    )
