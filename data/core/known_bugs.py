"""The bugs of released versions that can affect stored results and datasets.

Like the migration table, this describes what those versions wrote, so it uses the task names and keys of that time.
"""

from functools import lru_cache

from nichelens.data.core.results import Result

AFFECTED_VERSIONS = ("0.1.0", "0.2.0")

# The import bugs, keyed by a substring of `Manifest.source_format`. Each text completes "which could ...".
IMPORT_BUGS = {
    "AnnData": "store unmeasured genes as zeros, put separate cores in one section, or misread ids and pixel sizes",
    "Counts table": "read ids, coordinates or totals as genes, or put separate images in one section",
    "loom": "read an embedding as tissue coordinates",
    "ProSeg": "round small expected counts away",
    "Stereo-seq": "misread the pitch or the bin size",
    "Visium": "keep spots outside the tissue",
}


@lru_cache(maxsize=64)  # every rendering of a page calls this, and it may read a table
def find_task_version_bug(result: Result) -> str | None:
    """Return the bug that the task version and the content of `result` reveal, in the form of `find_task_bug`."""
    task, version = result.task, result.metadata.task_version
    if task == "ligand-receptor" and version <= 3:
        tested_pairs = result.table("pairs").dropna(subset="p_value")["pair"]
        if any(map(_has_common_gene, tested_pairs)):
            return "which gave invalid p-values to pairs whose ligand and receptor share a gene"
    if task == "ligand-receptor-local" and version <= 3 and any(map(_has_common_gene, result.info["pairs"])):
        return "which overstated the scores of pairs whose ligand and receptor share a gene"
    if task == "gene-modules" and version == 1 and "negative binomial" in result.metadata.methods:
        return "whose p-values were too small if cell types differ in library size"
    is_corrected_t_test = (result.parameters.get("layer"), result.parameters.get("method")) == ("corrected", "t-test")
    if task in ("markers", "differential") and version < 2 and is_corrected_t_test:
        return "whose t-test overstated the scores of genes that the correction had removed"
    if task == "compare-expression" and version < 5 and "negative binomial" in result.metadata.methods:
        return "whose size factors could shift all fold changes of a cell type with low counts"
    if task == "lvm-de" and version < 3:
        return "which compared pairs of single cells, and so missed most changes and could underestimate fold changes"
    if task == "niche-abundance" and version < 2:
        return "which compared pairs of single cells, and so missed most changes"
    if task == "locate" and version < 7:
        is_stitched = any(len(pairing["frames"]) < pairing["captures"] for pairing in result.info["panels"])
        is_affected = is_stitched and result.metadata.package_versions.get("nichelens") in AFFECTED_VERSIONS
        return (
            f"which {'could stitch reference sections that do not overlap, ' if is_affected else ''}did not check that "
            "the query matches the reference, and showed point estimates, which can draw anatomy that does not exist"
        )
    return None


def _has_common_gene(pair_name: str) -> bool:
    ligand, _, receptor = pair_name.partition(":")
    return not set(ligand.split("_")).isdisjoint(receptor.split("_"))


def find_task_bug(result: Result) -> str | None:
    """Return the bug in the task of a result from `AFFECTED_VERSIONS`, as a clause that follows the version number."""
    task = result.task
    if task.startswith("compare-") and task != "compare-replicates":
        return "whose tests could be wrong with covariates, trends, an outlying replicate or sections as replicates"
    if task in ("ligand-receptor", "ligand-receptor-local"):
        return "which left out co-expression within a spot if the data are spots or bins"
    if task == "denoise-report":
        return "whose label agreement could be circular"
    return None
