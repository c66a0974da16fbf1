"""Aggregation of per-spot Stereo-seq counts into square bins or segmented cells."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, PositionScale, RawDataset, build_id_index
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count

DEFAULT_BIN_SIZE = 50  # spots per side
DEFAULT_SPOT_PITCH = PositionScale(0.5, "assumed from the usual spot pitch")
MAX_CHIP_SPOTS = 270_000  # spots per side of the largest chip, which measures 13 cm


@dataclass(frozen=True)
class SpotCounts:
    """A block of records, each of which is the count of one gene at one spot."""

    gene_indices: np.ndarray
    xy: np.ndarray  # integer coordinates of shape (n_records, 2)
    counts: np.ndarray
    cell_ids: np.ndarray | None = None  # None unless the file assigns spots to cells


@dataclass(frozen=True)
class Bins:
    """Counts in square bins."""

    corners: np.ndarray  # shape (n_bins, 2), in spots
    values: sparse.csr_array  # shape (n_bins, n_genes)
    size: int  # spots per side
    notes: tuple[str, ...] = ()


def sum_into_bins(
    blocks: Iterable[SpotCounts], file_bin_size: int, bin_size: int | None, file_name: str, offset: np.ndarray | int = 0
) -> Bins:
    """Sum records into square bins.

    Parameters
    ----------
    blocks
        The records of the file.
    file_bin_size
        Side of the bins that the records already represent, or 1 for single spots.
    bin_size
        Side of the output bins. It defaults to `file_bin_size`, or to `DEFAULT_BIN_SIZE` for single spots.
    file_name
        The file name, for error messages.
    offset
        The (x, y) origin of the file's coordinates on the chip, in spots.
    """
    if file_bin_size == 1:
        bin_size = bin_size or DEFAULT_BIN_SIZE
        shifted_blocks = (replace(block, xy=block.xy + offset) for block in blocks)
        keys, values, _ = aggregate_spots(shifted_blocks, bin_size, file_name)
        return Bins(_decode_keys(keys) * bin_size, values, bin_size)

    bin_size = bin_size or file_bin_size
    keys, values, _ = aggregate_spots(blocks, 1, file_name)
    corners, file_bin_size, note = _infer_bin_corners(_decode_keys(keys), file_bin_size)
    if bin_size % file_bin_size:
        raise NichelensError(
            f"{file_name} is already in bins of {format_count(file_bin_size, 'spot')}, so --bin-size must be a "
            f"multiple of that, not {bin_size}."
        )
    if bin_size == file_bin_size:
        return Bins(corners + offset, values, bin_size, (note,))
    keys, bin_indices = np.unique(_encode_keys(corners // bin_size), return_inverse=True)
    return Bins(_decode_keys(keys) * bin_size + offset, _build_sum_operator(bin_indices) @ values, bin_size, (note,))


def _infer_bin_corners(xy: np.ndarray, bin_size: int) -> tuple[np.ndarray, int, str]:
    """Interpret the coordinates of a binned file. Return the corners in spots, the actual bin size and a note."""
    note = f"The file is already in bins of {format_count(bin_size, 'spot')}"
    if not ((xy - xy[0]) % bin_size).any():
        is_centred = xy % bin_size == bin_size / 2
        return xy - is_centred * (bin_size // 2), bin_size, f"{note}."
    if np.ptp(xy, axis=0).max() * bin_size <= MAX_CHIP_SPOTS:
        return xy * bin_size, bin_size, f"{note}, and its x and y are bin indices."
    return (
        xy,
        1,
        f"{WARNING_PREFIX}the file declares bins of {format_count(bin_size, 'spot')}, but x and y can only be single "
        "spots.",
    )


def aggregate_spots(
    blocks: Iterable[SpotCounts], bin_size: int, file_name: str
) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
    """Sum records by cell id, or by bin of `bin_size` spots if they have no cell ids.

    Returns
    -------
    keys
        The sorted cell ids, or the encoded bin indices.
    values
        The counts, of shape (n_keys, n_genes).
    moments
        The count-weighted means of x, y and x² + y², of shape (n_keys, 3).
    """
    key_blocks, value_blocks, moment_blocks = [], [], []
    for block in blocks:
        record_keys = _encode_keys(block.xy // bin_size) if block.cell_ids is None else block.cell_ids
        block_keys, key_indices = np.unique(record_keys, return_inverse=True)
        if len(block_keys):
            counts = block.counts.astype(np.float32)
            key_blocks.append(block_keys)
            value_blocks.append(sparse.coo_array((counts, (key_indices, block.gene_indices))).tocsr())
            terms = (*block.xy.T, (block.xy**2).sum(axis=1))
            moment_blocks.append(np.column_stack([np.bincount(key_indices, counts * term) for term in terms]))
    if not key_blocks:
        raise NichelensError(f"{file_name} has no molecules.")

    keys, key_indices = np.unique(np.concatenate(key_blocks), return_inverse=True)
    n_genes = max(matrix.shape[1] for matrix in value_blocks)
    check_size_limits(file_name, len(keys), n_genes)
    for block_keys, matrix in zip(key_blocks, value_blocks, strict=True):
        matrix.resize(len(block_keys), n_genes)
    sum_operator = _build_sum_operator(key_indices)
    values = sum_operator @ sparse.vstack(value_blocks, "csr")
    values.sort_indices()
    moments = sum_operator @ np.concatenate(moment_blocks) / np.maximum(values.sum(axis=1), 1)[:, None]
    return keys, values, moments


def build_bin_dataset(bins: Bins, features: pd.DataFrame, scale: PositionScale) -> RawDataset:
    """Build a dataset whose observations are `bins`, named `<x>_<y>` by their corners and located at their centres."""
    bins.values.resize(len(bins.corners), len(features))
    bins.values.sort_indices()
    return RawDataset(
        format_name=f"Stereo-seq, bins of {format_count(bins.size, 'spot')}",
        values=bins.values,
        features=features,
        cell_ids=build_id_index([f"{x}_{y}" for x, y in bins.corners.tolist()]),
        positions=bins.corners + bins.size / 2,
        position_scale=scale,
        y_down=True,
        observation_type="bins",
        notes=bins.notes,
    )


def _encode_keys(xy: np.ndarray) -> np.ndarray:
    """Pack x into the upper 32 bits of an int64 and y into the lower."""
    return (xy[:, 0] << 32) + xy[:, 1]


def _decode_keys(keys: np.ndarray) -> np.ndarray:
    x = (keys + 2**31) >> 32  # the offset allows for negative y
    return np.column_stack([x, keys - (x << 32)])


def _build_sum_operator(group_indices: np.ndarray) -> sparse.csr_array:
    """Return the indicator matrix that sums the rows of a matrix by their `group_indices`."""
    n_rows = len(group_indices)
    return sparse.csr_array((np.ones(n_rows, np.float32), (group_indices, np.arange(n_rows))))
