"""The notes that are displayed with a `locate` result."""

from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.models.remap.output import NOVELTY_COLUMN, PairingSummary

LOW_GENE_COUNT = 30  # fewer shared genes get a warning


def build_notes(pairings: list[PairingSummary], n_unmapped_cells: int, n_novel_cells: int) -> list[str]:
    """Return sentences on the shared genes, the reference, and unmapped and novel cells."""
    notes = _describe_genes(pairings)
    if pairings[0].has_split_spots:
        notes.append("The reference has spots, which were deconvolved into pseudo-cells for training.")
    notes += [_describe_stitching(pairing) for pairing in pairings if pairing.n_input_systems > 1]
    if n_unmapped_cells:
        subject = f"{format_count(n_unmapped_cells, 'cell')} {pluralize(n_unmapped_cells, 'has', 'have')}"
        notes.append(f"{subject} no position, because of a missing reference or zero counts in all shared genes.")
    if n_novel_cells:
        subject = f"{format_count(n_novel_cells, 'cell')} {pluralize(n_novel_cells, 'is', 'are')}"
        notes.append(f"{subject} unlike any population in the reference (column {NOVELTY_COLUMN}).")
    return notes


def _describe_genes(pairings: list[PairingSummary]) -> list[str]:
    """Describe the genes of the pairing that has the smallest number of them."""
    smallest = min(pairings, key=lambda pairing: pairing.n_shared_genes)
    notes = [
        f"{format_count(smallest.n_shared_genes, 'gene')} {pluralize(smallest.n_shared_genes, 'is', 'are')} shared "
        f"with the reference ({smallest.gene_match_description})."
    ]
    if smallest.n_shared_genes < LOW_GENE_COUNT:
        notes[0] += " So few genes may limit the accuracy."
    if smallest.n_model_genes < smallest.n_shared_genes:
        notes.append(f"The model uses the {smallest.n_model_genes:,} most variable of the shared genes.")
    if smallest.species_warning:
        notes.append(smallest.species_warning)
    if n_missing_genes := max(pairing.n_missing_genes or 0 for pairing in pairings):
        notes.append(f"The query lacks {n_missing_genes} of the trained model's genes, which are treated as zero.")
    return notes


def _describe_stitching(pairing: PairingSummary) -> str:
    subject = f"The {format_count(pairing.n_input_systems, 'section')} of {pairing.name}"
    if not pairing.is_distance_based:
        return f"{subject} overlap, and were stitched into the coordinate system of the first."
    n_coordinate_systems = len(pairing.coordinate_system_names)
    outcome = (
        "were kept separate"
        if n_coordinate_systems == pairing.n_input_systems
        else f"were stitched into {n_coordinate_systems} separate coordinate systems"
    )
    return (
        f"{subject} {outcome}. Sections are joined only if their expression shows that they overlap. Neighbours come "
        "from predicted pair distances, and the positions are for display only. To get tissue coordinates, "
        "select one reference section or pair by a column."
    )
