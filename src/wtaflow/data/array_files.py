"""Array files, whose headers are validated before any memory or disk space is allocated."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from wtaflow.errors import WtaflowError, require

MAX_UNCHECKED_BYTES = 2**28
"""Up to this decompressed size, any compression ratio is allowed."""
MAX_LOADED_BYTES = 2**30
"""The largest array of labels or statistics, which are read into memory."""
MAX_COMPRESSION_RATIO = 200
"""Photographs compress about 2 times, and MNIST 5 times."""
CHUNK_BYTES = 2**20


def memmap_npy(path: Path) -> Any:
    """Return a memory-mapped `.npy` array. A corrupt, truncated or pickled one raises `WtaflowError`."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OverflowError) as error:
        raise WtaflowError(f"{path} is not a valid .npy file of numbers: {error}") from error


def read_header(file: IO[bytes], size: int, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the shape, Fortran order and dtype of the `size` bytes of `.npy` content at the file's position.

    Raises:
        ValueError: If there is no such header.
        WtaflowError: If the content is shorter than the header claims. The message names `name`.
    """
    start = file.tell()
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject or not dtype.itemsize or min(shape, default=0) < 0:
        raise ValueError("The array does not hold plain values.")
    require(
        math.prod(shape) * dtype.itemsize <= size - (file.tell() - start),
        f"{name} has {size:,} bytes, but its header claims {dtype} {shape}.",
    )
    return shape, is_fortran, dtype


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """Yield an `.npz` file as a zip archive. Read errors in the block become `WtaflowError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                # zipfile decompresses other methods with no bound on memory, and NumPy never writes them.
                is_supported = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if not is_supported or member.compress_size > path.stat().st_size:
                    raise zipfile.BadZipFile(member.filename)
            yield archive
    except WtaflowError:
        raise
    except (ValueError, EOFError, OverflowError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise WtaflowError(f"{path} is not a valid .npz file of plain arrays.") from error


def list_array_names(archive: zipfile.ZipFile) -> set[str]:
    """Return the names of the arrays in an open `.npz` file."""
    return {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}


def read_small_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Return an array of labels or statistics from an open `.npz` file.

    Raises:
        WtaflowError: If it is beyond the limits, or shorter than its header claims.
    """
    member = archive.getinfo(f"{name}.npy")
    location = f"{name} in {archive.filename}"
    require(
        member.file_size <= MAX_LOADED_BYTES,
        f"{location} has {member.file_size:,} bytes. Labels and statistics may have {MAX_LOADED_BYTES:,}.",
    )
    _check_compression(member.file_size, member.compress_size, location)
    with archive.open(member) as file:
        read_header(file, member.file_size, location)
        file.seek(0)
        return np.lib.format.read_array(file)


def decompress_to_disk(stream: Any, size: int, compressed_size: int, name: str) -> IO[bytes]:
    """Copy the remaining `size` bytes of a decompressing stream to a temporary file, and return it rewound.

    Raises:
        WtaflowError: If `size` is too large for `compressed_size` or for the temporary directory,
            or is not what the stream holds. The message names `name`.
    """
    _check_compression(size, compressed_size, name)
    directory = tempfile.gettempdir()
    require(
        size <= shutil.disk_usage(directory).free,
        f"The disk of {directory} is too full for the {size:,} bytes of {name}. Set TMPDIR.",
    )
    file = tempfile.TemporaryFile()  # noqa: SIM115 - The caller keeps it.
    try:
        while chunk := stream.read(min(CHUNK_BYTES, size - file.tell())):
            file.write(chunk)
        is_complete = file.tell() == size and not stream.read(1)
        require(is_complete, f"{name} is truncated, or holds more than its header claims.")
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def _check_compression(size: int, compressed_size: int, name: str) -> None:
    require(
        size <= max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_size),
        f"{name} claims to decompress from {compressed_size:,} bytes to {size:,}, and above "
        f"{MAX_UNCHECKED_BYTES >> 20} MiB the limit is {MAX_COMPRESSION_RATIO} times. Store it uncompressed.",
    )
