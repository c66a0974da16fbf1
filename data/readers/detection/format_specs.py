"""The supported file formats and the names of their files."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

TABLE_SUFFIX_PATTERN = r"\.(parquet|csv|tsv|txt|xlsx)"
DIRECTORY_SUFFIX = "/"  # is appended to directory names before they are matched
# Accepted names of the gene and count columns of a Stereo-seq GEM file.
GEM_GENE_COLUMNS = ("geneID", "geneName", "gene")
GEM_COUNT_COLUMNS = ("MIDCount", "MIDCounts", "UMICount", "UMICounts")
# The prefix and suffix that archives and segmentation tools add to a standard file name.
Affixes = tuple[str, str]


class FormatRank(IntEnum):
    """If a directory contains several datasets, the one with the lowest value is the default."""

    INSTRUMENT_OUTPUT = 0
    PROCESSED = 1
    FALLBACK = 2  # unfiltered matrices and generic tables


@dataclass(frozen=True)
class FilePattern:
    """A standard file name.

    Attributes
    ----------
    stem
        Regular expression for the name without its suffix. An empty stem matches any name.
    suffix
        Regular expression for the suffix, which may be followed by ".gz".
    display_name
        A typical name, for error messages.
    """

    stem: str
    suffix: str = TABLE_SUFFIX_PATTERN
    display_name: str = ""

    def match_affixes(self, name: str) -> Affixes | None:
        """Return the text before and after the stem in `name`, or None if `name` does not match."""
        if self.stem:
            stem_pattern = rf"(?P<before>|.*?[_.\- ])(?:{self.stem})(?P<after>|[_.\- ].*?)"
        else:
            stem_pattern = "(?P<before>.*)(?P<after>)"
        match = re.fullmatch(rf"{stem_pattern}(?:{self.suffix})(\.gz)?", name, re.IGNORECASE)
        return match and (match["before"].strip("_.- "), match["after"].strip("_.- "))


@dataclass(frozen=True, eq=False)
class FileFormat:
    """A set of files that together make up a dataset.

    Attributes
    ----------
    title
        Display name.
    reader
        Key of the reader function in `pipeline.study_reader.READERS`.
    counts
        The file or directory that holds the expression matrix.
    required, optional
        The companion files, by the key under which the reader receives them.
    rank
        Precedence over other datasets in the same directory.
    requires_all_files
        If True, a missing companion file means that the format does not match. Otherwise it is an error.
    fallback
        The format that is tried in place of that error.
    """

    title: str
    reader: str
    counts: FilePattern
    required: dict[str, FilePattern] = field(default_factory=dict)
    optional: dict[str, FilePattern] = field(default_factory=dict)
    rank: FormatRank = FormatRank.INSTRUMENT_OUTPUT
    requires_all_files: bool = False
    fallback: FileFormat | None = None


TENX_SUFFIX_PATTERN = rf"\.h5|{DIRECTORY_SUFFIX}"
SCALE_FACTORS = {"scale": FilePattern("scalefactors_json", r"\.json")}
XENIUM_OUTLINES = FilePattern("cell_boundaries")
XENIUM_TRANSCRIPTS = FilePattern("transcripts")
MERSCOPE_OUTLINES = FilePattern("cell_boundaries|micron_space", r"\.parquet")
MERSCOPE_TRANSCRIPTS = FilePattern("detected_transcripts")
COSMX_POLYGONS = FilePattern("polygons")
COSMX_TRANSCRIPTS = FilePattern("tx_file")
XENIUM_MATRIX = FilePattern("cell_feature_matrix", TENX_SUFFIX_PATTERN, "cell_feature_matrix.h5")
MERSCOPE_MATRIX = FilePattern("cell_by_gene", display_name="cell_by_gene.csv")
XENIUM_CELLS = FilePattern("cells", display_name="cells.parquet or cells.csv.gz")
MERSCOPE_CELLS = FilePattern("cell_metadata", display_name="cell_metadata.csv")
COSMX_CELLS = FilePattern("metadata_file", display_name="*_metadata_file.csv")
COSMX_FIELDS = FilePattern("fov_positions_file")
VISIUM_SPOTS = FilePattern("tissue_positions(_list)?")
VISIUM_OUTLINES = FilePattern("cell_segmentations", r"\.geojson", "cell_segmentations.geojson")
DERIVED_SUFFIX = "_derived"  # of the readers that replace a missing table by the outlines or the transcripts
PROSEG_CELLS = {"cells": FilePattern("cell-metadata", display_name="cell-metadata.csv.gz")}
MATRIX_MARKET = FileFormat(
    "10x matrix",
    "tenx",
    FilePattern("matrix", r"\.mtx", "matrix.mtx"),
    {
        "barcodes": FilePattern("barcodes", display_name="barcodes.tsv"),
        "features": FilePattern("features|genes", display_name="features.tsv"),
    },
    rank=FormatRank.PROCESSED,
)
STEREOSEQ = FileFormat("Stereo-seq", "stereoseq", FilePattern("", r"\.gef|\.gem|\.gem\.tsv"), rank=FormatRank.PROCESSED)
ANNDATA = FileFormat("AnnData", "h5ad", FilePattern("", r"\.h5ad"), rank=FormatRank.PROCESSED)
MUDATA = FileFormat("MuData", "h5mu", FilePattern("", r"\.h5mu"), rank=FormatRank.PROCESSED)
LOOM = FileFormat("loom", "loom", FilePattern("", r"\.loom"), rank=FormatRank.PROCESSED)
# A Matrix Market export. It is identified by its metadata table, because it may have no matrix.
CELL_BUNDLE = FileFormat(
    "Nichelens export",
    "cell_bundle",
    FilePattern("metadata", r"\.csv"),
    {"description": FilePattern("nichelens", r"\.json"), "schema": FilePattern("columns", r"\.csv")},
    {
        "matrix": MATRIX_MARKET.counts,
        "barcodes": MATRIX_MARKET.required["barcodes"],
        "coordinates": FilePattern("coordinates", r"\.csv"),
        "embeddings": FilePattern("embeddings", r"\.csv"),
        "genes": FilePattern("gene_info", r"\.csv"),
        "panels": FilePattern("gene_panels", r"\.csv"),
        "cell_panels": FilePattern("cell_panels", r"\.csv"),
    },
    requires_all_files=True,
)
# A file is assigned to the first format that matches it.
FORMATS = (
    CELL_BUNDLE,
    FileFormat(
        "Xenium",
        "xenium",
        XENIUM_MATRIX,
        {"cells": XENIUM_CELLS},
        fallback=FileFormat(
            "Xenium", "xenium_derived", XENIUM_MATRIX, {"outlines": XENIUM_OUTLINES}, requires_all_files=True
        ),
    ),
    FileFormat(
        "MERSCOPE",
        "merscope",
        MERSCOPE_MATRIX,
        {"cells": MERSCOPE_CELLS},
        fallback=FileFormat(
            "MERSCOPE", "merscope_derived", MERSCOPE_MATRIX, {"outlines": MERSCOPE_OUTLINES}, requires_all_files=True
        ),
    ),
    FileFormat(
        "CosMx",
        "cosmx",
        FilePattern("exprMat_file", display_name="*_exprMat_file.csv"),
        {"cells": COSMX_CELLS},
        {"fields": COSMX_FIELDS, "settings": FilePattern("ExptConfig", r"\.txt")},
    ),
    FileFormat(
        "Visium HD",
        "visium",
        FilePattern("filtered_feature_cell_matrix", TENX_SUFFIX_PATTERN, "filtered_feature_cell_matrix.h5"),
        {"outlines": VISIUM_OUTLINES},
        SCALE_FACTORS,
    ),
    *(
        FileFormat(
            "Visium",
            "visium",
            FilePattern(f"{prefix}_feature_bc_matrix", TENX_SUFFIX_PATTERN, "filtered_feature_bc_matrix.h5"),
            {"cells": VISIUM_SPOTS},
            SCALE_FACTORS,
            rank=rank,
            requires_all_files=True,
        )
        for prefix, rank in (("filtered", FormatRank.INSTRUMENT_OUTPUT), ("raw", FormatRank.FALLBACK))
    ),
    FileFormat(
        "Visium",
        "visium",
        MATRIX_MARKET.counts,
        MATRIX_MARKET.required | {"cells": VISIUM_SPOTS},
        SCALE_FACTORS,
        requires_all_files=True,
    ),
    FileFormat(
        "ProSeg",
        "proseg",
        FilePattern("(expected|maxpost)-counts", display_name="expected-counts.csv.gz"),
        PROSEG_CELLS,
    ),
    FileFormat(
        "ProSeg",
        "proseg",
        FilePattern("(expected-)?counts", r"\.mtx"),
        PROSEG_CELLS | {"genes": FilePattern("gene-metadata")},
        requires_all_files=True,
    ),
    FileFormat(
        "Baysor",
        "loom",
        FilePattern("segmentation_counts", r"\.loom", "segmentation_counts.loom"),
        optional={"cells": FilePattern("segmentation_cell_stats")},
    ),
    FileFormat(
        "Baysor",
        "count_table",
        FilePattern("counts", display_name="segmentation_counts.tsv"),
        {"cells": FilePattern("cell_stats")},
        requires_all_files=True,
    ),
    FileFormat("Stereo-seq", "stereoseq", FilePattern("cellbin", r"\.gef")),
    STEREOSEQ,
    ANNDATA,
    MUDATA,
    LOOM,
    FileFormat(
        "10x matrix",
        "tenx",
        FilePattern("filtered_(feature|gene)_bc_matri(x|ces_h5)", TENX_SUFFIX_PATTERN),
        rank=FormatRank.PROCESSED,
    ),
    FileFormat(
        "10x matrix",
        "tenx",
        FilePattern("raw_(feature|gene)_bc_matri(x|ces_h5)", TENX_SUFFIX_PATTERN),
        rank=FormatRank.FALLBACK,
    ),
    MATRIX_MARKET,
    FileFormat(
        "Counts table",
        "count_table",
        FilePattern("counts?([_-]matrix)?|expression([_-]matrix)?"),
        optional={"cells": FilePattern("cells|cell[_-]?(table|info)|meta(data)?|coordinates|coords|positions|obs")},
        rank=FormatRank.FALLBACK,
    ),
)
# Output without a count matrix, each with the columns that its transcripts need to be counted by cell.
TRANSCRIPT_FORMATS = (
    (
        FileFormat(
            "MERSCOPE",
            "merscope_derived",
            MERSCOPE_TRANSCRIPTS,
            optional={"cells": MERSCOPE_CELLS, "outlines": MERSCOPE_OUTLINES},
        ),
        ("cell_id", "global_x", "gene"),
    ),
    (
        FileFormat(
            "Xenium",
            "xenium_derived",
            XENIUM_TRANSCRIPTS,
            optional={"cells": XENIUM_CELLS, "outlines": XENIUM_OUTLINES},
        ),
        ("cell_id", "x_location", "feature_name"),
    ),
    (
        FileFormat(
            "CosMx", "cosmx_derived", COSMX_TRANSCRIPTS, optional={"cells": COSMX_CELLS, "outlines": COSMX_POLYGONS}
        ),
        ("cell_ID", "fov", "x_global_px", "target"),
    ),
)
ZARR = FileFormat("AnnData (Zarr)", "h5ad", FilePattern("", DIRECTORY_SUFFIX), rank=FormatRank.PROCESSED)
# These match any name with the right suffix, so they are used only if nothing in `FORMATS` matches.
TENX_H5 = FileFormat("10x matrix", "tenx", FilePattern("", r"\.h5"), rank=FormatRank.PROCESSED)
COUNT_TABLE = FileFormat("Counts table", "count_table", FilePattern(""), rank=FormatRank.FALLBACK)
