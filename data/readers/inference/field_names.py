"""Inference of the role of a count table's field (a column or a row) from its name.

Many gene symbols are English words (MAX, SET, REST, GC), so a single token is decisive only if it is not a symbol.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import normalize_header, split_tokens
from nichelens.data.readers.common.type_conversion import to_strings

REASON_BY_NAME = "by name"
# Normalized headers of id columns.
GENE_HEADER_PATTERN = re.compile(
    r"(gene|feature|marker|protein|transcript|target|probe)s?(ids?|(short)?names?|symbols?)?|symbol|trackingid"
    r"|(ensembl|entrez|hgnc|mgi|external)(gene)?(id|name|symbol)?"
)
CELL_HEADER_PATTERN = re.compile(
    r"(cell|object|spot|entity|nucleus|event|obs)s?(ids?|index|idx|names?|number|nr|no|label|barcode)?|barcodes?"
)
GENERIC_ID_HEADER_PATTERN = re.compile(r"id|index|idx|uid|uuid|oid|name")
# An empty header, or the name that a spreadsheet program or pandas has given to one.
UNNAMED_HEADER_PATTERN = re.compile(r"|column1|unnamed0\d?")

# A name with any of these tokens is metadata.
MEASUREMENT_TOKENS = frozenset(
    """area perimeter volume diameter radius caliper feret circularity roundness eccentricity solidity
    convexity compactness elongation extent orientation euler hull bbox axis aspect ratio width height
    length size shape centroid position location coord coords coordinate coordinates distance
    displacement neighbors neighbours delaunay texture granularity haralick correlation radial zernike
    smoothed percent percentage pct fraction frac score probability confidence classification classifier
    positivity completeness phenotype doublet pseudotime entropy clusters leiden louvain phenograph
    kmeans ident metadata umap tsne µm um px pixels microns perim sphericity ellipticity thickness
    brightness sharpness scrublet celltype bregma""".split()  # noqa: SIM905
)
# A name that consists only of these tokens is metadata.
GENERIC_TOKENS = frozenset(
    """cell cells object objects spot event entity parent children id index idx number nr label name
    barcode tag image img roi region tile fov field view slide section slice core well plate lane batch
    sample library donor patient subject animal mouse replicate condition treatment genotype group
    tissue class type cluster category annotation age sex day time timepoint stage phase total totals
    sum grand subtotal mean average median std count counts umi umis reads molecules transcript
    transcripts gene genes feature features detected expressed mapped aligned assigned unassigned
    deprecated control probe codeword genomic depth saturation complexity density quality qc pass filter
    log1p log10 within global local spatial center centre offset residual array pxl fullres pixel column
    major minor angle plane layer vol dose week hour weight grade bmi gender niche domain experiment
    cohort status survival hashtag round circ tma point tumor tumour disease diagnosis""".split()  # noqa: SIM905
)
# These are also gene or marker names, so they count as generic only within a longer name.
AMBIGUOUS_TOKENS = frozenset(
    """ids x y z n min max row col mt pos loc num rep cor sd per in of by bin run top flag no lib nucleus
    nuclei nuclear cytoplasm membrane mito ribo px um frac is has cycle""".split()  # noqa: SIM905
)
COMPARTMENT_TOKENS = frozenset({"cell", "nucleus", "cytoplasm", "membrane"})
# Field names that HTSeq, STAR, featureCounts, Seurat, scanpy, CellProfiler, histoCAT and ImageJ write.
METADATA_NAME_PATTERN = re.compile(
    r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)|no_feature|ambiguous|too_low_aQual|not_aligned"
    r"|alignment_not_unique|Unassigned_\D+"
    r"|(nCount|nFeature|(log1p_)?total_counts)[_.].*|subsets_.*|(cluster mean|parent|children)[:_].*"
    r"|(umap|t-?sne|phate|harmony|pca)[_ .-]?\d+|PC_\d+|(.*snn_)?res\.\d.*|.*[_. ]cluster|Number_Object_Number"
    r"|neighbour_\d+_CellId\d+|Phenograph\d+"
    r"|(Raw)?IntDen",
    re.IGNORECASE,
)
ID_TOKENS = frozenset({"id", "idx", "index", "number", "nr", "label"})
INTENSITY_TOKENS = frozenset({"mean", "median", "intensity"})
# Summary statistics of a marker other than the mean.
STATISTIC_PATTERN = re.compile(
    r"\b(min|max|std( dev)?|stdev|sd|variance|sum|total|integrated|median|range|mad|(lower|upper) quartile)\b"
)
# Normalized names of per-gene annotations and summaries, such as "genelength" or "basemean".
GENE_ANNOTATION_PATTERN = (
    "(genes?|transcript|tx|exons?|feature|effective|eff|rows?|col|base|grand|ave|avg|n|num)?"
    "(length|len|width|size|start|end|stop|position|tss|chr|chrom|chromosome|seqnames?|strand|gc|content|percentage"
    "|percent|pct|entrez(gene)?|ensembl|hgnc|ids?|name|symbol|biotype|type|description|totals?|subtotal|sums?|means?"
    "|average|median|min|max|std|stdev|variance|dispersions?|expr|expression|counts?|cells|detected|log2?fc"
    "|log2foldchange|pvalue|padj|fdr){1,3}(bp|kb)?"
)
# Metadata rows are expected within this many rows of the top or bottom of a table.
EDGE_ROW_COUNT = 100
# A digit (other than the 2 of "log2") or a barcode, which suggests that a name is a cell id.
NUMERIC_NAME_PATTERN = r"[013-9]|(?:^|[^gG])2|[ACGT]{8}"
# With at least this many such names in a row, the names without digits at either end are not cells.
MIN_NUMERIC_NAMES = 50


def find_metadata_by_name(names: Sequence[str], *, in_rows: bool) -> dict[int, str]:
    """Find the fields on the gene axis whose names are not those of genes or markers.

    Parameters
    ----------
    names
        The field names.
    in_rows
        Whether the fields are rows. Measurements are then expected only near the top and the bottom of the table.

    Returns
    -------
    The reason for each metadata field, by index in `names`.
    """
    tokens = [split_tokens(name) for name in names]
    reasons = {}
    for index, name in enumerate(names):
        # Rows may be named by gene descriptions, which can contain measurement tokens.
        is_interior = in_rows and EDGE_ROW_COUNT <= index < len(names) - EDGE_ROW_COUNT
        is_ambiguous = len(tokens[index]) == 1 and tokens[index][0] in AMBIGUOUS_TOKENS
        is_measurement = not (is_interior or is_ambiguous or MEASUREMENT_TOKENS.isdisjoint(tokens[index]))
        is_id = len(tokens[index]) > 1 and tokens[index][-1] in ID_TOKENS
        if is_measurement or is_id or _is_generic(tokens[index]) or METADATA_NAME_PATTERN.fullmatch(name):
            reasons[index] = REASON_BY_NAME
    phrases = {index: " ".join(name_tokens) for index, name_tokens in enumerate(tokens) if index not in reasons}
    mean_phrases = {phrase for index, phrase in phrases.items() if "mean" in tokens[index]}
    if mean_phrases:
        other_statistics = (index for index, phrase in phrases.items() if _has_matching_mean(phrase, mean_phrases))
        reasons |= dict.fromkeys(other_statistics, "another statistic of a marker whose mean is read")
    non_intensities = [
        index for index in phrases if index not in reasons and INTENSITY_TOKENS.isdisjoint(tokens[index])
    ]
    if len(names) - len(reasons) - len(non_intensities) >= max(3, len(non_intensities)):
        reasons |= dict.fromkeys(non_intensities, "not named as an intensity, unlike the markers")
    return reasons


def _is_generic(tokens: Sequence[str]) -> bool:
    """Return whether a name consists only of generic tokens, such as "total counts" or "cell id"."""
    if len(tokens) == 1:
        return tokens[0] in GENERIC_TOKENS
    if len(tokens) > 2 and not (INTENSITY_TOKENS.isdisjoint(tokens) or COMPARTMENT_TOKENS.isdisjoint(tokens)):
        return False  # the remaining token is the marker, as in "MAX: Cell: Mean"
    return bool(tokens) and all(token in GENERIC_TOKENS or token in AMBIGUOUS_TOKENS for token in tokens)


def _has_matching_mean(phrase: str, mean_phrases: set[str]) -> bool:
    """Return whether `phrase` is another statistic of a marker whose mean is in `mean_phrases`."""
    variants = [f"{phrase[: match.start()]}mean{phrase[match.end() :]}" for match in STATISTIC_PATTERN.finditer(phrase)]
    if " edge " in phrase:  # CellProfiler's MeanIntensityEdge
        variants.append(phrase.replace(" edge ", " "))
    return not mean_phrases.isdisjoint(variants)


def find_gene_annotations_by_name(names: Sequence[str] | pd.Series) -> dict[int, str]:
    """Return a reason, by index, for each of `names` on the cell axis that is a gene annotation or summary."""
    text = to_strings(names).reset_index(drop=True)
    has_number = text.str.contains(NUMERIC_NAME_PATTERN).to_numpy(bool, na_value=False)
    keys = text[~has_number].str.lower().str.replace(r"[^\pL\pN]+", "", regex=True)
    annotation_indices = keys.index[keys.str.fullmatch(GENE_ANNOTATION_PATTERN).to_numpy(bool, na_value=False)]
    edge_reasons = dict.fromkeys(_find_non_cell_edges(text, np.flatnonzero(has_number)), "not named like the cells")
    return edge_reasons | dict.fromkeys(annotation_indices.tolist(), REASON_BY_NAME)


def _find_non_cell_edges(names: pd.Series, cell_indices: np.ndarray) -> list[int]:
    """Return the indices of the names before and after `cell_indices`, if those form one long consecutive run."""
    if len(cell_indices) < max(MIN_NUMERIC_NAMES, len(names) - EDGE_ROW_COUNT):
        return []
    if np.ptp(cell_indices) >= len(cell_indices):
        return []
    edge_indices = (*range(cell_indices[0]), *range(cell_indices[-1] + 1, len(names)))
    first_cell_names = names.iloc[cell_indices[:EDGE_ROW_COUNT]]
    # R and pandas deduplicate names as "T cell", "T cell.1", so the first such cell has no number.
    return [index for index in edge_indices if not first_cell_names.str.startswith(names.iloc[index]).any()]


def is_gene_header(name: str) -> bool:
    """Return whether `name` is the header of a column of gene ids or symbols."""
    return bool(GENE_HEADER_PATTERN.fullmatch(normalize_header(name)))


def is_cell_header(name: str) -> bool:
    """Return whether `name` is the header of a column of cell ids."""
    prefix, _, suffix = name.partition(":")  # CODEX repeats each name, as in "cell_id:cell_id"
    return bool(CELL_HEADER_PATTERN.fullmatch(normalize_header(prefix if prefix == suffix else name)))


def is_intensity_name(name: str) -> bool:
    """Return whether `name` has a token such as "mean" or "intensity"."""
    return not INTENSITY_TOKENS.isdisjoint(split_tokens(name))


def has_gene_spelling(name: str) -> bool:
    """Return whether `name` has the digits or capitals that distinguish a symbol (Cd3e, ALB) from a word."""
    return bool(re.search(r"\d|[A-Z]{3}|^[a-z]{1,2}-?[A-Z]", name))


def is_symbol_like(name: str) -> bool:
    """Return whether `name` could be a gene or marker symbol, including short capitalized ones (Jchain, Hbb-bs)."""
    return has_gene_spelling(name) or bool(re.fullmatch(r"[A-Z][A-Za-z]{1,5}(-[a-z]+)?", name))
