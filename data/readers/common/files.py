"""Helpers that open input files, decompress them if necessary, and report failures with the file name."""

import csv
import gzip
import io
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, cast

import pyarrow as pa
import pyarrow.parquet as pq

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.parquet import open_arrow_file

if TYPE_CHECKING:
    import h5py

Container = Literal["text", "parquet", "xlsx", "xls", "hdf5"]
# Magic bytes at the start of each binary file type.
SIGNATURES: dict[bytes, Container] = {
    b"PAR1\x15": "parquet",
    b"MuData (": "hdf5",  # the text block before the HDF5 signature of an .h5mu file
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xls",
    b"\x89HDF\r\n": "hdf5",
}
# Exceptions that third-party parsers raise on a corrupt or truncated file.
PARSE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    csv.Error,
    zlib.error,
    zipfile.BadZipFile,
)


@contextmanager
def translate_parse_errors(file_name: str, format_name: str) -> Iterator[None]:
    """Convert parser exceptions to a `NichelensError` that names `file_name` and the expected `format_name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise NichelensError(
            f"{file_name} is not UTF-8 text. If it is a table, save it as 'CSV UTF-8' or .xlsx."
        ) from error
    except (FileNotFoundError, PermissionError) as error:
        raise NichelensError(f"Cannot open {file_name}: {error.strerror or error}.") from error
    except PARSE_ERRORS as error:
        raise NichelensError(
            f"{file_name} cannot be read as {format_name}: it is truncated, corrupt or in another format "
            f"({str(error)[:200]}). Copy or export it again."
        ) from error


def normalize_file_name(name: str) -> str:
    """Return `name` in lower case and without a `.gz` suffix."""
    return name.lower().removesuffix(".gz")


def is_gzipped(source: Path | bytes) -> bool:
    # The suffix is unreliable: ProSeg always compresses, and browsers decompress downloads without renaming them.
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(source: Path | bytes) -> IO[bytes]:
    """Open a file, or its content, as a binary stream. Gzip is decompressed."""
    if isinstance(source, bytes):
        return io.BytesIO(gzip.decompress(source) if is_gzipped(source) else source)
    return cast(IO[bytes], gzip.open(source)) if is_gzipped(source) else source.open("rb")


def detect_container(source: Path | bytes) -> Container:
    """Return the file type according to the first bytes, after decompression. Every ZIP archive counts as xlsx."""
    with open_bytes(source) as file:
        head = file.read(8)
    return next((container for signature, container in SIGNATURES.items() if head.startswith(signature)), "text")


def open_arrow_stream(path: Path) -> pa.NativeFile:
    """Open a file as an Arrow input stream. Gzip is decompressed."""
    return pa.input_stream(open_arrow_file(path), compression="gzip" if is_gzipped(path) else None)


def open_parquet(source: Path | bytes) -> pq.ParquetFile:
    """Open a Parquet file, or its content. A gzipped file is decompressed into memory."""
    if isinstance(source, Path) and not is_gzipped(source):
        return pq.ParquetFile(open_arrow_file(source))
    with open_bytes(source) as file:
        return pq.ParquetFile(pa.BufferReader(file.read()))


def open_text(source: Path | bytes) -> IO[str]:
    """Open a file, or its content, as UTF-8 text. Gzip is decompressed and a byte order mark is skipped."""
    return io.TextIOWrapper(open_bytes(source), encoding="utf-8-sig", newline="")


def read_json_object(path: Path) -> dict[str, Any]:
    with translate_parse_errors(path.name, "JSON"), open_text(path) as file:
        return dict(json.load(file))


@contextmanager
def open_hdf5(path: Path, format_name: str) -> Iterator[h5py.File]:
    """Open an HDF5 file for reading. A gzipped file is decompressed to a temporary directory.

    Files with external links, external storage or virtual datasets are rejected, because those could read data from
    outside the permitted directories.
    """
    import h5py

    def find_external_link(name: str, link: object) -> str | None:
        node = file[name] if isinstance(link, h5py.HardLink) else None
        is_external = isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)
        return name if is_external or isinstance(link, h5py.ExternalLink) else None

    with translate_parse_errors(path.name, format_name), ExitStack() as stack:
        source = path
        if is_gzipped(path):
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "decompressed"
            with open_bytes(path) as compressed_file, source.open("wb") as decompressed_file:
                shutil.copyfileobj(compressed_file, decompressed_file)
        file = stack.enter_context(h5py.File(source, "r"))
        if link := file.visititems_links(find_external_link):
            raise NichelensError(f"{path.name} stores {link!r} in another file. Save it as a self-contained file.")
        yield file


def is_path_permitted(path: Path, directories: Iterable[Path]) -> bool:
    """Return whether `path`, after resolving symbolic links, is inside one of `directories`."""
    real_path = Path(os.path.realpath(str(path).replace("\0", "")))
    return any(real_path.is_relative_to(directory.resolve()) for directory in directories)


def check_path_permitted(path: Path, directories: Iterable[Path] | None) -> None:
    """Raise `NichelensError` unless `path` is inside one of `directories`. None permits every path."""
    if directories is not None and not is_path_permitted(path, directories):
        raise NichelensError(f"{path.name or path} is outside the directories that this server may read.")
