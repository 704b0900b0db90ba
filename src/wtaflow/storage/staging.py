"""Staging directories, in which files are written before they are renamed into place.

A writer holds a file lock in its staging directory. The operating system releases the lock when the writer
is killed, so a staging directory whose lock is free is stale, and any job may remove it.
"""

import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".partial-wtaflow-"
STAGING_LOCK = ".writer.lock"
MAX_LOCK_ATTEMPTS = 3
MIN_REMOTE_AGE_SECONDS = 3600
"""Some cluster file systems lock within one host only, so another host's writer may look stale."""
MAX_RESCANNED_ENTRIES = 256
"""A larger directory is scanned once by a process, or filling it would take quadratic time."""

_large_directories: set[Path] = set()


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new locked directory in `parent`, and then remove it. Stale ones there are removed first."""
    if parent.absolute() not in _large_directories:
        entries = _list_entries(parent)
        if len(entries) > MAX_RESCANNED_ENTRIES:
            _large_directories.add(parent.absolute())
        for entry in filter(_is_staging_directory, entries):
            if not _may_have_remote_writer(entry):
                _remove_if_unlocked(Path(entry))

    for attempt in range(1, MAX_LOCK_ATTEMPTS + 1):
        staging = Path(tempfile.mkdtemp(prefix=_get_host_prefix(), dir=parent))
        try:
            with _try_lock(staging) as is_locked:
                # Another job may take a new directory for stale. If every attempt fails, the file system
                # has no locks, and no job can remove the directory either.
                if is_locked or attempt == MAX_LOCK_ATTEMPTS:
                    yield staging
                    return
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def remove_stale_staging(directory: Path, depth: int, lock_name: str) -> None:
    """Remove any host's stale staging directories in a job's `directory`, before the job's processes write.

    Args:
        directory: The directory whose lock the caller has just acquired.
        depth: How many levels of subdirectories to search. Links and hidden directories are not entered.
        lock_name: A subdirectory with a file of this name belongs to another job, and is not entered.
    """
    for entry in _list_entries(directory):
        is_subdirectory = not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False)
        if _is_staging_directory(entry):
            _remove_if_unlocked(Path(entry))
        elif depth and is_subdirectory and not os.path.lexists(Path(entry, lock_name)):
            remove_stale_staging(Path(entry), depth - 1, lock_name)


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """A directory that cannot be listed has nothing that this job could remove."""
    with suppress(OSError), os.scandir(directory) as entries:
        return list(entries)
    return []


def _get_host_prefix() -> str:
    return f"{STAGING_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}@"


def _is_staging_directory(entry: os.DirEntry[str]) -> bool:
    return entry.name.startswith(STAGING_PREFIX) and entry.is_dir(follow_symlinks=False)


def _may_have_remote_writer(entry: os.DirEntry[str]) -> bool:
    is_remote = "@" in entry.name and not entry.name.startswith(_get_host_prefix())
    with suppress(FileNotFoundError):  # Its writer may have finished since it was listed.
        return is_remote and time.time() - entry.stat().st_mtime < MIN_REMOTE_AGE_SECONDS
    return True


def _remove_if_unlocked(staging: Path) -> None:
    with _try_lock(staging) as is_locked:
        if is_locked:
            shutil.rmtree(staging, ignore_errors=True)
    if is_locked:
        with suppress(OSError):  # On NFS and Windows, the lock file disappears only once it is closed.
            staging.rmdir()


@contextmanager
def _try_lock(staging: Path) -> Iterator[bool]:
    """Yield whether the directory's lock was acquired, and its lock file has not been deleted meanwhile."""
    from filelock import FileLock  # Slow to import, and `--help` loads this module.

    is_locked = False
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError.
            stack.enter_context(FileLock(staging / STAGING_LOCK).acquire(timeout=0))
            is_locked = (staging / STAGING_LOCK).exists()
        yield is_locked
