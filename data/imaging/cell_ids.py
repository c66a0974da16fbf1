"""Matching of a source's cell ids with a dataset's, to which imports and other programs add prefixes and suffixes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.imaging.sources import CellIndexLookup

N_SAMPLED_IDS = 10_000  # a pattern that matches none of these is not applied to the others
MAX_SUFFIX_TOKENS = 2  # of an id that has a prefix too
TOKEN, SEPARATOR = "[0-9A-Za-z]+", "[^0-9A-Za-z]+"


def match_cell_ids(dataset_ids: pa.Array, source_ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of the ids that may name the same cell. An index can occur in several pairs.

    A source's "AAAC-1" matches itself, "AAAC", "AAAC.1", "AAAC-1-3", "AAAC-1 #2" and "slide:AAAC-1".
    """
    dataset_ids, source_ids = _cast_to_text(dataset_ids), _cast_to_text(source_ids)
    rows = find_id_rows(dataset_ids, source_ids)
    if not len(source_ids) or (rows >= 0).all():
        return np.flatnonzero(rows >= 0), rows[rows >= 0]
    source_keys = pc.replace_substring_regex(source_ids, SEPARATOR, "_")
    if pc.all(pc.ends_with(source_ids, "-1")).as_py():  # 10x's suffix, which other programs drop or replace
        source_keys = pc.utf8_slice_codeunits(source_keys, 0, -2)
    dataset_keys = pc.replace_substring_regex(dataset_ids, SEPARATOR, "_")
    sample_indices = np.arange(0, len(dataset_keys), max(1, len(dataset_keys) // N_SAMPLED_IDS))
    row_arrays = [rows]
    for pattern in _iter_patterns(source_keys[0].as_py().count("_") + 1):
        sample_rows = find_id_rows(_extract_keys(dataset_keys.take(sample_indices), pattern), source_keys)
        is_known = np.any([sample_rows == known_rows[sample_indices] for known_rows in row_arrays], axis=0)
        if ((sample_rows >= 0) & ~is_known).any():
            row_arrays.append(find_id_rows(_extract_keys(dataset_keys, pattern), source_keys))
    pair_codes = [np.flatnonzero(rows >= 0) * len(source_ids) + rows[rows >= 0] for rows in row_arrays]
    return np.divmod(np.unique(np.concatenate(pair_codes)), len(source_ids))


def build_cell_lookup(source_ids: pa.Array, cell_indices: np.ndarray) -> CellIndexLookup:
    """Return the function that maps each of `source_ids` to its entry of `cell_indices`, and other ids to -1."""
    # A pandas index retains its hash table between batches, which Arrow's functions do not.
    index = pd.Index(_cast_to_text(source_ids).to_numpy(zero_copy_only=False), dtype=object)
    is_first = ~index.duplicated()
    index, padded_indices = index[is_first], np.append(cell_indices[is_first], -1).astype(np.int32)

    def find_cells(ids: pa.Array) -> np.ndarray:
        ids = ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids
        encoded = ids if pa.types.is_dictionary(ids.type) else pc.dictionary_encode(ids)
        distinct_ids = pd.Index(_cast_to_text(encoded.dictionary).to_numpy(zero_copy_only=False), dtype=object)
        cells = padded_indices[np.append(index.get_indexer(distinct_ids), -1)]
        return cells[encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()]

    return find_cells


def _iter_patterns(token_count: int) -> Iterator[str]:
    """Yield regular expressions for `token_count` consecutive tokens at the start or near the end of an id."""
    key = f"(?P<key>{TOKEN}(?:_{TOKEN}){{{token_count - 1}}})"
    yield f"^{key}"
    for suffix_count in range(MAX_SUFFIX_TOKENS + 1):
        yield f"(?:^|_){key}(?:_{TOKEN}){{{suffix_count}}}$"


def _extract_keys(ids: pa.Array, pattern: str) -> pa.Array:
    return pc.struct_field(pc.extract_regex(ids, pattern), 0)


def find_id_rows(ids: pa.Array, source_ids: pa.Array) -> np.ndarray:
    """Return the index in `source_ids` of each of `ids`, or -1."""
    rows = pc.index_in(_cast_to_text(ids), _cast_to_text(source_ids), skip_nulls=True)
    return rows.fill_null(-1).to_numpy().astype(np.int64)


def _cast_to_text(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    text = ids.cast(pa.large_string())
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
