"""`open_job_directory` resumes the same job, refuses any other without changing a file, and locks."""

from dataclasses import replace

import pytest

from wtaflow import WtaflowError
from wtaflow.runtime.distributed import World
from wtaflow.storage.job_directory import JobFormat, check_job_directory, list_changes, open_job_directory
from wtaflow.storage.records import RecordFormat

JOB = JobFormat("job.json", RecordFormat("wtaflow-test-job"))


def run_job(directory, job_format=JOB, overwrite=False, **settings):
    """Return whether the job resumed."""

    def compare(stored):
        return list_changes(stored, settings)

    with open_job_directory(directory, World(), job_format, compare, overwrite=overwrite) as stored:
        job_format.write_manifest(directory, settings)
        return stored is not None


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_same_settings_resume_unless_overwrite_is_set(tmp_path):
    assert not run_job(tmp_path / "out", calls=(2, 4))
    assert run_job(tmp_path / "out", calls=(2, 4))
    assert not run_job(tmp_path / "out", overwrite=True, calls=(8,))
    assert run_job(tmp_path / "out", calls=(8,))


@pytest.mark.parametrize("supports_overwrite", [False, True])
def test_changed_setting_is_reported_and_changes_no_file(tmp_path, supports_overwrite):
    JOB.write_manifest(tmp_path, {"seed": 0, "steps": 2})
    (tmp_path / ".partial-wtaflow-stale").mkdir()
    expected = read_tree(tmp_path)
    with pytest.raises(WtaflowError, match=r"differs in its seed \(stored 0, now 1\)\. ") as caught:
        run_job(tmp_path, replace(JOB, supports_overwrite=supports_overwrite), seed=1, steps=2)
    assert ("ask to overwrite" in str(caught.value)) == supports_overwrite
    assert read_tree(tmp_path) == expected


def test_manifest_without_progress_is_ignored(tmp_path):
    job_format = replace(JOB, has_progress=lambda directory: (directory / "result").exists())
    run_job(tmp_path, job_format, seed=0)
    assert not run_job(tmp_path, job_format, seed=1)
    (tmp_path / "result").touch()
    assert run_job(tmp_path, job_format, seed=1)


@pytest.mark.parametrize(
    ("name", "allows_other_files", "message"),
    [
        ("out", True, "is a file"),
        ("out/notes.txt", False, "holds other files"),
        ("out/job.json", False, "holds other files"),
        ("out/job.json", True, "wtaflow did not write it"),
    ],
)
def test_foreign_file_is_refused_even_with_overwrite(tmp_path, name, allows_other_files, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    expected = read_tree(tmp_path)
    with pytest.raises(WtaflowError, match=message):
        run_job(tmp_path / "out", replace(JOB, allows_other_files=allows_other_files), overwrite=True)
    assert read_tree(tmp_path) == expected


def test_other_files_are_kept_if_allowed(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    assert not run_job(tmp_path, replace(JOB, allows_other_files=True))
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_check_creates_no_directory(tmp_path):
    assert check_job_directory(tmp_path / "out", World(), JOB) is None
    assert not read_tree(tmp_path)


def test_lock_excludes_second_job_until_released(tmp_path):
    with open_job_directory(tmp_path, World()), pytest.raises(WtaflowError, match="Another job is writing"):
        run_job(tmp_path)
    assert not run_job(tmp_path)


def test_manifest_replaced_before_locking_is_refused(tmp_path):
    def replace_manifest(_):
        JOB.write_manifest(tmp_path, {"seed": 1})
        return []

    run_job(tmp_path, seed=0)
    with (
        pytest.raises(WtaflowError, match="has just written"),
        open_job_directory(tmp_path, World(), JOB, replace_manifest),
    ):
        pytest.fail("The job started.")
