"""Digests of file content, which detect every change and stay cheap for a million files.

An index in the cache directory stores each file's stat signature (size, times and inode) and content hash.
A file is read again only if its signature differs. A missing or damaged index changes no digest.
"""

import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from wtaflow.errors import require
from wtaflow.storage.directory_walk import walk_directory
from wtaflow.storage.files import get_cache_directory, write_atomically

HASH_BYTES = 32
ENTRY_DTYPE = np.dtype([("name", "<u8"), ("signature", "<i8", 4), ("content", f"V{HASH_BYTES}")])
"""A hash of the file's name; its size, modification time, change time and inode; and its SHA-256."""
NO_SIGNATURE = (-1, 0, 0, 0)
UNREADABLE_HASH = bytes(HASH_BYTES)
MAX_TIME_RESOLUTION_NS = 2 * 10**9
"""The coarsest of common file systems. A second edit within it may leave the signature unchanged."""
FILES_PER_BATCH = 1024
MIN_THREADED_BYTES = 2**15  # Hashing smaller files is bound by the GIL, so threads only contend.
MIN_LOGGED_BYTES = 2**31

log = logging.getLogger(__name__)


def compute_path_digest(path: Path) -> str:
    """Return a hex digest of a file's content, or of the relative names and content of a directory's files.

    It does not depend on the location of `path`. Hidden files in a directory are excluded.

    Raises:
        WtaflowError: If there is nothing at `path`.
    """
    require(path.exists(), f"There is no file or directory at {path}.")
    if not path.is_dir():
        return compute_files_digest(path.parent, [path.name])
    names = sorted(prefix + name for prefix, _, files in walk_directory(path) for name in files)
    return hashlib.sha256(ascii((names, compute_files_digest(path, names))).encode()).hexdigest()


def compute_files_digest(root: Path, names: Sequence[str]) -> str:
    """Return a hex digest of these files' content, in this order, independent of their paths.

    Args:
        root: The directory that `names` are relative to.
        names: The files' paths. One that cannot be read counts as a fixed value, so that the code that
            needs its content can name it or skip it.
    """
    directory = str(root.resolve())
    start_ns = time.time_ns()
    # Joining with pathlib takes as long as os.stat, so it is only used for names that may be absolute.
    paths = [
        str(root / name) if name[:1] in "/\\" or ":" in name else f"{directory}/{name}" for name in names
    ]
    entries = np.zeros(len(names), ENTRY_DTYPE)
    entries["name"] = np.frombuffer(b"".join(map(_hash_name, names)), "<u8")
    entries["signature"] = np.fromiter(map(_read_signature, paths), ("<i8", 4), len(paths))
    index_path = (
        get_cache_directory() / "digests-v1" / hashlib.sha256(os.fsencode(directory)).hexdigest()[:24]
    )
    if len(_fill_cached_hashes(entries, _read_index(index_path))):
        with _lock_index(index_path):
            cached = _read_index(index_path)  # Another process may have done the work meanwhile.
            uncached = _fill_cached_hashes(entries, cached)
            if (size := entries["signature"][uncached, 0].sum()) >= MIN_LOGGED_BYTES:
                log.info("Reading %.0f GB in %s once, to detect later changes.", size / 1e9, root)
            try:
                _hash_files(entries, uncached, paths)
            finally:  # An interrupted job keeps what it has read.
                _write_index(index_path, _select_cacheable(entries[uncached], start_ns), cached)
    return hashlib.sha256(entries["content"].tobytes()).hexdigest()


def _hash_name(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()


def _read_signature(path: str) -> tuple[int, int, int, int]:
    """The change time reveals an edit whose modification time was restored."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return NO_SIGNATURE
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
        return NO_SIGNATURE
    return status.st_size, status.st_mtime_ns % 2**63, status.st_ctime_ns, status.st_ino % 2**63


def _fill_cached_hashes(entries: np.ndarray, cached: np.ndarray) -> np.ndarray:
    """Fill in the hashes of unchanged files, and return the indices of the files that must be read."""
    must_read = entries["signature"][:, 0] >= 0
    if len(cached):
        found = cached[np.searchsorted(cached["name"], entries["name"]) % len(cached)]
        is_same = found["name"] == entries["name"]
        is_same &= (found["signature"] == entries["signature"]).all(axis=1)
        entries["content"][is_same] = found["content"][is_same]
        must_read &= ~is_same
    return np.flatnonzero(must_read)


def _hash_files(entries: np.ndarray, indices: np.ndarray, paths: Sequence[str]) -> None:
    pool = ThreadPoolExecutor()
    try:
        for start in range(0, len(indices), FILES_PER_BATCH):
            batch = indices[start : start + FILES_PER_BATCH]
            map_paths = pool.map if entries["signature"][batch, 0].mean() >= MIN_THREADED_BYTES else map
            hashes = map_paths(_hash_file, [paths[index] for index in batch.tolist()])
            entries["content"][batch] = np.frombuffer(b"".join(hashes), ENTRY_DTYPE["content"])
    finally:
        pool.shutdown(cancel_futures=True)


def _hash_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return UNREADABLE_HASH


def _select_cacheable(entries: np.ndarray, start_ns: int) -> np.ndarray:
    """Return the entries of files that were read, and whose next edit will change the signature."""
    _, modified, changed, _ = entries["signature"].T
    is_old_enough = np.minimum(np.abs(start_ns - modified), start_ns - changed) > MAX_TIME_RESOLUTION_NS
    return entries[is_old_enough & (entries["content"] != np.void(UNREADABLE_HASH))]


def _read_index(index_path: Path) -> np.ndarray:
    """Return the entries, sorted by name. There are none if the index is missing or fails its checksum."""
    with suppress(OSError):
        stored = memoryview(index_path.read_bytes())
        if hashlib.sha256(stored[HASH_BYTES:]).digest() == stored[:HASH_BYTES]:
            return np.frombuffer(stored[HASH_BYTES:], ENTRY_DTYPE)
    return np.zeros(0, ENTRY_DTYPE)


def _write_index(index_path: Path, new_entries: np.ndarray, cached: np.ndarray) -> None:
    if not len(new_entries):
        return
    merged = np.concatenate([new_entries, cached])  # Other lists of files may share the directory.
    content = merged[np.unique(merged["name"], return_index=True)[1]].tobytes()
    with suppress(OSError), write_atomically(index_path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)


@contextmanager
def _lock_index(index_path: Path) -> Iterator[None]:
    """Let only one of a job's processes read the files. Correctness does not depend on the lock."""
    from filelock import FileLock  # Slow to import.

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            index_path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(index_path.with_suffix(".lock")))
        yield
