"""The staging directories of killed jobs are removed, and those of running jobs and users' files are not."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from wtaflow.runtime.distributed import World
from wtaflow.storage import staging
from wtaflow.storage.files import delete_directory, write_atomically
from wtaflow.storage.job_directory import open_job_directory

WRITER = """
import pathlib, sys
from wtaflow.storage.files import write_atomically

with write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("written")
    print("ready", flush=True)
    sys.stdin.read()
"""


def start_writer(path):
    writer = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert writer.stdout.readline() == b"ready\n"
    return writer


def kill_writer(path):
    with start_writer(path) as writer:
        writer.kill()
    assert writer.returncode == -signal.SIGKILL and list_staging(path.parent)


def list_staging(directory):
    return list(directory.rglob(".partial-wtaflow-*"))


def write_text(path, text="new"):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def start_job(directory):
    with open_job_directory(directory, World()):
        pass


def test_save_removes_killed_writer_staging(small_model, tmp_path):
    small_model.save(tmp_path)
    kill_writer(tmp_path / "model.safetensors")
    small_model.save(tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["report.html", "model/config.json", "model/guide/model.safetensors"])
def test_job_removes_stale_staging_in_subdirectories(tmp_path, name):
    kill_writer(tmp_path / name)
    (tmp_path / name).with_name(".partial-wtaflow-abcd1234").mkdir()  # As wtaflow 0.4.0 named them.
    start_job(tmp_path)
    assert not list_staging(tmp_path)


def test_running_writer_keeps_its_staging(tmp_path):
    with start_writer(tmp_path / "theirs") as writer, write_atomically(tmp_path / "ours") as temporary_path:
        temporary_path.write_text("written")
        write_text(tmp_path / "other")
        start_job(tmp_path)
    assert writer.returncode == 0
    assert (tmp_path / "theirs").read_text() == (tmp_path / "ours").read_text() == "written"
    assert not list_staging(tmp_path)


def test_concurrent_writers_lose_no_file(tmp_path):
    names = list(map(str, range(200)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_text(tmp_path / name, name), names))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict(
        zip(names, names, strict=True)
    )


def test_cleanup_keeps_user_files_and_other_job_directories(tmp_path):
    for name in ("job/.partial-download", "job/other/.partial-wtaflow-a", "outside/.partial-wtaflow-b"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("job/.partial-wtaflow-notes.txt", "job/other/.lock", "job/.lock"):
        (tmp_path / name).touch()
    for name in ("job/link", "job/.partial-wtaflow-link"):
        (tmp_path / name).symlink_to(tmp_path / "outside")
    expected = {*tmp_path.rglob("*"), tmp_path / "job/new"}
    start_job(tmp_path / "job")
    write_text(tmp_path / "job/new")
    assert {*tmp_path.rglob("*"), tmp_path / "job/.lock"} == expected


def test_remote_staging_is_kept_until_old_or_job_resumes(tmp_path):
    old, recent = (tmp_path / f"{staging.STAGING_PREFIX}otherhost@{name}" for name in ("old", "recent"))
    old.mkdir()
    recent.mkdir()
    os.utime(old, (0, 0))
    write_text(tmp_path / "new")
    assert list_staging(tmp_path) == [recent]
    start_job(tmp_path)
    assert not list_staging(tmp_path)


def test_file_system_without_locks_is_writable(tmp_path, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    with write_atomically(tmp_path / "first") as temporary_path:
        temporary_path.write_text("new")
        write_text(tmp_path / "second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "new", "second": "new"}


def test_large_directory_is_scanned_once(tmp_path, monkeypatch):
    for index in range(staging.MAX_RESCANNED_ENTRIES + 1):
        (tmp_path / str(index)).touch()
    write_text(tmp_path / "first")
    monkeypatch.setattr(staging, "_list_entries", lambda _: pytest.fail("The directory was scanned again."))
    write_text(tmp_path / "second")


def test_directory_deletion_leaves_no_staging(tmp_path):
    write_text(tmp_path / "step-1/weights")
    delete_directory(tmp_path / "step-1")
    assert not any(tmp_path.iterdir())
