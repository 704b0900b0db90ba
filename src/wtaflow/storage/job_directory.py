"""A job's output directory: whether the job may use it, whether it resumes, and the lock on it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wtaflow.errors import WtaflowError, require
from wtaflow.storage.output_manifest import describe_foreign_file, require_owned_directory
from wtaflow.storage.records import Record, RecordFormat
from wtaflow.storage.staging import remove_stale_staging

if TYPE_CHECKING:
    from wtaflow.runtime.distributed import World

LOCK_FILE = ".lock"
MAX_OUTPUT_DEPTH = 2
"""How many directories below its own a job writes, as in `model/guide`."""

ManifestComparison = Callable[[Record], Sequence[str]]
"""Describes each way in which the current job differs from a stored manifest, usually with `list_changes`."""


@dataclass(frozen=True)
class JobFormat:
    """How one kind of job records itself in its output directory.

    Attributes:
        manifest_name: The name of the JSON file that identifies the job.
        record_format: That file's format.
        has_progress: Whether a directory holds work to resume. If it does not, its manifest is ignored.
        allows_other_files: Whether a new job may start in a directory that is not empty.
        supports_overwrite: Whether the job has an `overwrite` argument, for error messages to suggest.
    """

    manifest_name: str
    record_format: RecordFormat
    has_progress: Callable[[Path], object] = lambda _: True
    allows_other_files: bool = False
    supports_overwrite: bool = False

    def read_manifest(self, directory: Path, *, overwrite: bool = False) -> Record | None:
        """Return the manifest of the job to resume, or None if there is none. No file is changed.

        Args:
            directory: The job's output directory, which need not exist.
            overwrite: Return None even if there is a job.

        Raises:
            WtaflowError: If `directory` is a file, or holds files that this kind of job may not replace.
        """
        path = directory / self.manifest_name
        require(not directory.is_file(), f"{directory} is a file, and this job writes a directory.")
        if self.allows_other_files:
            require(not path.exists() or self.record_format.is_format_of(path), describe_foreign_file(path))
        else:
            require_owned_directory(path, self.record_format)
        if overwrite or not path.exists() or not self.has_progress(directory):
            return None
        return self.record_format.read(path)

    def write_manifest(self, directory: Path, content: Mapping[str, Any]) -> None:
        """Write the manifest atomically. Only the main process of the job that holds the lock may."""
        self.record_format.write(directory / self.manifest_name, content)


def list_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each entry of `current` whose JSON value differs from its value in `stored`."""
    stored, current = json.loads(json.dumps([stored, current]))  # JSON has no tuples.
    return [
        f"{key} (stored {stored.get(key)}, now {value})"
        for key, value in current.items()
        if stored.get(key) != value
    ]


def check_job_directory(
    directory: Path,
    world: "World",
    job_format: JobFormat,
    compare: ManifestComparison = lambda _: (),
    *,
    overwrite: bool = False,
) -> Record | None:
    """Make the checks of `open_job_directory` without the lock, to fail before expensive work.

    Returns:
        On every process, the manifest of the job to resume, or None. No file is changed.
    """

    def check() -> Record | None:
        stored = job_format.read_manifest(directory, overwrite=overwrite)
        changes = () if stored is None else compare(stored)
        alternative = ", or ask to overwrite" if job_format.supports_overwrite else ""
        require(
            not changes,
            f"{directory} holds another job, which differs in its {'; '.join(changes)}. "
            f"Repeat its settings to resume it, or choose another directory{alternative}.",
        )
        return stored

    return world.run_on_main(check)


@contextmanager
def open_job_directory(
    directory: Path,
    world: "World",
    job_format: JobFormat | None = None,
    compare: ManifestComparison = lambda _: (),
    *,
    overwrite: bool = False,
) -> Iterator[Record | None]:
    """Check, create and lock a job's output directory. Every process must make this call.

    A refused job changes no file. The caller deletes an earlier job's outputs and writes its own manifest,
    once nothing else can refuse it.

    Args:
        directory: The job's output directory.
        world: The job's processes. The main one holds the lock for all.
        job_format: The job's manifest. Without it, the directory is only locked.
        compare: Lists the differences from a stored manifest. It runs on the main process only.
        overwrite: Ignore any job that `directory` holds.

    Yields:
        The stored manifest if the job resumes, and None if it starts from the beginning.

    Raises:
        WtaflowError: If `directory` holds other files or a different job, or another job has locked it.
    """
    from filelock import FileLock, Timeout  # Slow to import, and `--help` loads this module.

    stored = None
    if job_format is not None:
        stored = check_job_directory(directory, world, job_format, compare, overwrite=overwrite)

    def acquire_lock() -> None:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(directory / LOCK_FILE).acquire(timeout=0))
        except Timeout as error:
            raise WtaflowError(f"Another job is writing in {directory}.") from error
        require(
            job_format is None or job_format.read_manifest(directory, overwrite=overwrite) == stored,
            f"Another job has just written in {directory}. Try again.",
        )
        remove_stale_staging(directory, MAX_OUTPUT_DEPTH, LOCK_FILE)

    with ExitStack() as stack:
        world.run_on_main(acquire_lock)
        yield stored
