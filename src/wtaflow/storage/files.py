"""Atomic writes and deletions, checksums, and the cache directory."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wtaflow.errors import require
from wtaflow.storage.staging import STAGING_PREFIX, create_staging_directory


def require_absent(*paths: Path, overwrite: bool) -> None:
    """Raise `WtaflowError` if a path is a file or a non-empty directory, unless `overwrite` is set."""
    for path in paths:
        is_occupied = any(path.iterdir()) if path.is_dir() else path.exists()
        require(
            overwrite or not is_occupied, f"{path} already exists. Choose another path, or ask to overwrite."
        )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(path.parent) as staging:
        temporary_path = staging / path.name
        yield temporary_path
        if temporary_path.is_file():  # Without fsync, a power loss may keep the name and lose the content.
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


def get_final_path(path: Path) -> Path:
    """Return the path that a temporary path of `staged` will be renamed to. Any other path is unchanged."""
    return Path(*(part for part in path.parts if not part.startswith(STAGING_PREFIX)))


def delete_directory(directory: Path) -> None:
    """Delete a directory atomically, so that no part of it is ever left under its name."""
    with create_staging_directory(directory.parent) as staging:
        directory.rename(staging / directory.name)


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of a file, which is read in blocks."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def get_cache_directory() -> Path:
    """Return wtaflow's directory under XDG_CACHE_HOME, or under ~/.cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wtaflow"
