"""A digest detects every change to its files, and reads only those that may have changed."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from wtaflow import WtaflowError
from wtaflow.storage import digests
from wtaflow.storage.digests import compute_files_digest, compute_path_digest


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files/deep").mkdir(parents=True)
    for name in ("a", "b", "deep/c"):
        (tmp_path / "files" / name).write_text(name)
    return tmp_path / "files"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read. New files count as old enough to be cached."""
    names = []

    def record_read(path, hash_file=digests._hash_file):
        names.append(path[-1])
        return hash_file(path)

    monkeypatch.setattr(digests, "MAX_TIME_RESOLUTION_NS", 0)
    monkeypatch.setattr(digests, "_hash_file", record_read)
    return names


def test_digest_is_sha256_of_file_hashes(files):
    hashes = b"".join(hashlib.sha256(content).digest() for content in (b"b", b"deep/c"))
    assert compute_files_digest(files, ["b", "deep/c"]) == hashlib.sha256(hashes).hexdigest()


def test_digest_ignores_location_and_hidden_files_but_not_relative_names(files, tmp_path):
    copy = shutil.copytree(files, tmp_path / "copy")
    (copy / ".DS_Store").write_text("metadata")
    (copy / "deep/loop").symlink_to(copy)
    assert compute_path_digest(copy) == compute_path_digest(files)
    (copy / "a").rename(copy / "aa")
    assert compute_path_digest(copy) != compute_path_digest(files)
    assert compute_path_digest(copy / "aa") == compute_path_digest(files / "a")
    assert compute_files_digest(files, ["a", "b"]) != compute_files_digest(files, ["b", "a"])
    with pytest.raises(WtaflowError, match="no file or directory"):
        compute_path_digest(copy / "a")


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no change time.")
def test_only_changed_file_is_reread_despite_restored_mtime(files, reads):
    before = compute_path_digest(files)
    status = (files / "b").stat()
    assert compute_path_digest(files) == before and reads == ["a", "b", "c"]
    while (files / "b").stat().st_ctime_ns == status.st_ctime_ns:
        (files / "b").write_text("x")
        os.utime(files / "b", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_path_digest(files) != before and reads[3:] == ["b"]


def test_edit_within_timestamp_resolution_is_detected(files, monkeypatch):
    signature = digests._read_signature(str(files / "a"))
    monkeypatch.setattr(digests, "_read_signature", lambda _: signature)
    monkeypatch.setattr(digests.time, "time_ns", lambda: signature[2] + 10**9)
    before = compute_path_digest(files / "a")
    (files / "a").write_text("x")
    assert compute_path_digest(files / "a") != before


def test_file_lists_in_one_directory_share_index(files, reads):
    for names in (["a"], ["b"], ["a"], ["b", "a", "missing"]):
        compute_files_digest(files, names)
    assert reads == ["a", "b"]


def test_damaged_or_unwritable_cache_keeps_digest(files, reads, private_cache, monkeypatch):
    expected = compute_path_digest(files)
    rng = np.random.default_rng(0)
    (index,) = (path for path in private_cache.glob("wtaflow/digests-v1/*") if not path.suffix)
    content = index.read_bytes()
    for offset in rng.integers(len(content), size=10):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for damaged in (content[:offset], flipped):
            index.write_bytes(damaged)
            assert compute_path_digest(files) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(files / "a"))
    assert compute_path_digest(files) == expected


def test_concurrent_digests_read_each_file_once(files, reads):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(compute_path_digest, [files] * 4))) == 1
    assert reads == ["a", "b", "c"]
