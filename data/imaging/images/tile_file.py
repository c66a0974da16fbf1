"""The one file that holds the compressed tiles of all levels, each level followed by its index."""

from collections.abc import Iterable
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
from msgspec import Struct, field

from nichelens.data.imaging.images.pixel_readers import Region
from nichelens.data.imaging.images.source_image import COVERAGE_BAND
from nichelens.data.imaging.images.tiles import TILE_SHAPE, compute_checksum, decode_tile, scale_to_level
from nichelens.data.store.atomic_io import translate_read_errors

INDEX_DTYPE = np.dtype("<i8")
KEY_FIELD_BITS = 16  # for the row and for the column

type TileAddress = tuple[int, int, int]  # band, row and column
type EncodedTile = tuple[TileAddress, bytes, int]  # with its data, which is empty in a linked file, and checksum


class ByteRange(Struct, frozen=True):
    offset: int = field(name="offset")
    n_bytes: int = field(name="bytes")
    crc32: int = field(name="crc32")


@dataclass(frozen=True, eq=False)
class TileIndex:
    """The tiles of a level that are not all zero. The rows of `table` are their sorted keys and their byte ranges."""

    table: np.ndarray

    def find_tile(self, address: TileAddress) -> ByteRange | None:
        key, keys = _compute_key(address), self.table[0]
        position = keys.searchsorted(key)
        is_found = position < len(keys) and keys[position] == key
        return ByteRange(*self.table[1:, position].tolist()) if is_found else None

    def list_addresses(self) -> list[TileAddress]:
        keys, mask = self.table[0], 2**KEY_FIELD_BITS - 1
        fields = keys >> 2 * KEY_FIELD_BITS, keys >> KEY_FIELD_BITS & mask, keys & mask
        return list(zip(*(values.tolist() for values in fields), strict=True))


@dataclass(frozen=True)
class TileFile:
    """The tiles of an image with `bounds`. Each read opens the file, so any number of images can be in use."""

    path: Path
    bounds: Region
    dtype: np.dtype
    is_jpeg: bool

    def append_level(self, tiles: Iterable[EncodedTile]) -> ByteRange:
        """Append `tiles` and their index, and return the position of the index."""
        entries = bytearray()  # more compact than a list of millions of tuples
        with self.path.open("ab") as file:
            for address, data, checksum in tiles:
                entries += np.array([_compute_key(address), file.tell(), len(data), checksum], INDEX_DTYPE).tobytes()
                file.write(data)
            table = np.frombuffer(entries, INDEX_DTYPE).reshape(-1, 4)
            index_data, offset = table[table[:, 0].argsort()].T.tobytes(), file.tell()
            file.write(index_data)
        return ByteRange(offset, len(index_data), compute_checksum(index_data))

    def read_index(self, byte_range: ByteRange) -> TileIndex:
        return TileIndex(np.frombuffer(self._read_bytes(byte_range), INDEX_DTYPE).reshape(4, -1))

    def read_tile(self, level: int, address: TileAddress, byte_range: ByteRange) -> np.ndarray:
        """Return the samples x rows x columns array of a tile."""
        band, row, column = address
        shape = scale_to_level(self.bounds, level).get_block(row, column, TILE_SHAPE).shape
        dtype = np.dtype(np.uint8) if band == COVERAGE_BAND else self.dtype
        return decode_tile(self._read_bytes(byte_range), shape, dtype, is_jpeg=self.is_jpeg_band(band))

    def is_jpeg_band(self, band: int) -> bool:
        return self.is_jpeg and band != COVERAGE_BAND

    def _read_bytes(self, byte_range: ByteRange) -> bytes:
        with translate_read_errors(self.path), FileIO(self.path) as file:
            file.seek(byte_range.offset)
            data = file.read(byte_range.n_bytes)
            if compute_checksum(data) != byte_range.crc32:
                raise ValueError(f"wrong checksum at byte {byte_range.offset:,}")
        return data


def _compute_key(address: TileAddress) -> int:
    band, row, column = address
    return band << 2 * KEY_FIELD_BITS | row << KEY_FIELD_BITS | column
