"""Multi-threaded gzip compression."""

import struct
import zlib
from collections.abc import Callable, Iterable
from typing import IO

from nichelens.data.runtime.parallel import prefetch_map

GZIP_LEVEL = 1  # level 6 is four times slower for files that are a quarter smaller
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # deflate, without a file name or a time


def write_gzip(file: IO[bytes], format_block: Callable[..., bytes], argument_tuples: Iterable[tuple]) -> None:
    """Write `format_block(*arguments)` for each tuple to `file`, compressed.

    Each block is deflated on its own and padded to a whole byte. The blocks therefore form one gzip member, which
    every reader supports.
    """

    def compress_block(*arguments: object) -> tuple[bytes, bytes]:
        data, compressor = format_block(*arguments), zlib.compressobj(GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
        return data, compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)

    checksum = n_bytes = 0
    file.write(GZIP_HEADER)
    for data, compressed_data in prefetch_map(compress_block, argument_tuples):
        checksum, n_bytes = zlib.crc32(data, checksum), n_bytes + len(data)
        file.write(compressed_data)
    file.write(zlib.compress(b"", wbits=-zlib.MAX_WBITS) + struct.pack("<II", checksum, n_bytes % 2**32))
