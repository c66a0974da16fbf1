"""Look up the symbols of genes that a dataset names only by Ensembl or FlyBase id.

`gene_symbols.tsv.xz` lists the named genes of GENCODE 48 (human), GENCODE M37 (mouse) and Ensembl 114 (rat, zebrafish
and fly), as the CZ CELLxGENE schema 7.1.2 tabulates them.
"""

from functools import cache
from importlib.resources import files

import pandas as pd

STABLE_ID_PATTERN = r"^((?:ENS[A-Z]*G|FBgn)\d+)"  # an Ensembl or FlyBase id without its version


def resolve_symbols(symbols: pd.Series) -> pd.Series:
    """Replace each entry of `symbols` that is a known stable id by that gene's symbol."""
    ids = symbols.astype("string").str.extract(STABLE_ID_PATTERN)[0]
    return symbols if ids.isna().all() else ids.map(_read_symbols()).fillna(symbols)


@cache
def _read_symbols() -> pd.Series:
    with (files(__package__) / "gene_symbols.tsv.xz").open("rb") as file:
        return pd.read_csv(file, sep="\t", compression="xz", index_col="id", na_filter=False)["symbol"]
