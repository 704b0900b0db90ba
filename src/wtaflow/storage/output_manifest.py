"""Which files wtaflow may replace or delete: only those that one of its manifests lists.

Model, run and shard directories have their own manifests. Every other output is listed in `OUTPUT_MANIFEST`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from wtaflow.errors import require
from wtaflow.storage.files import compute_checksum, write_atomically
from wtaflow.storage.records import RecordFormat

OUTPUT_MANIFEST = ".wtaflow-outputs.json"
"""The name of the manifest that lists what wtaflow wrote in a directory."""
OUTPUT_MANIFEST_FORMAT = RecordFormat("wtaflow-outputs")
DATA_GROUPS = ("samples", "assets")
"""The groups whose images may be read as data. All others hold figures, previews or reports."""

Listing = dict[str, dict[str, list[int]]]
"""For each group, its files by relative path, with the checksums that they may have. Empty allows any."""


def require_owned_directory(manifest: Path, record_format: RecordFormat) -> None:
    """Raise `WtaflowError` unless the directory of `manifest` is new, empty, or has it in `record_format`."""
    directory = manifest.parent
    require(
        record_format.is_format_of(manifest)
        or all(entry.name.startswith(".") for entry in directory.glob("*")),
        f"{directory} holds other files, and no {manifest.name} that wtaflow wrote. "
        "Choose a new or empty directory.",
    )


def describe_foreign_file(path: Path) -> str:
    """Return the error message for an existing file that a job may not replace."""
    return (
        f"{path} is in the way: wtaflow did not write it, or it has been changed since. "
        "Move it, or choose another directory."
    )


def list_generated_figures(directory: Path) -> set[str]:
    """Return the figures, previews and reports that wtaflow wrote in `directory`, which are not data.

    The paths are relative to `directory`, with forward slashes.

    Raises:
        WtaflowError: If the directory's manifest is damaged, or comes from a later release.
    """
    listing = _read_listing(directory)
    return {name for group, files in listing.items() if group not in DATA_GROUPS for name in files}


class OutputManifest:
    """The files that one kind of job writes in a directory.

    A file is listed before it is renamed into place, so a killed job never leaves one unlisted.

    Args:
        directory: The output directory, which need not exist yet.
        group: The kind of job, such as "report".
    """

    def __init__(self, directory: Path, group: str) -> None:
        self.directory = directory
        self.group = group

    def check_writable(self, names: Iterable[str], *, overwrite: bool, can_regenerate: bool = False) -> None:
        """Check that the job may write these files. No file is changed.

        Args:
            names: The relative paths that the job will write.
            overwrite: Allow replacing files that wtaflow wrote. Other files are never replaced.
            can_regenerate: Allow replacing this group's files, which the job can always regenerate.

        Raises:
            WtaflowError: If one of the files exists and may not be replaced.
        """
        listing = _read_listing(self.directory)
        for name in names:
            path = self.directory / name
            if path.exists() or path.is_symlink():
                groups = [
                    group for group, files in listing.items() if _has_listed_checksum(path, files.get(name))
                ]
                require(groups, describe_foreign_file(path))
                require(
                    overwrite or (can_regenerate and self.group in groups),
                    f"{path} already exists. Choose another path, or ask to overwrite.",
                )

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path. If the block finishes, the file is listed and then renamed to `name`.

        Raises:
            WtaflowError: If a file that wtaflow did not write has that name.
        """
        path = self.directory / name
        with write_atomically(path) as temporary_path:
            yield temporary_path
            self.check_writable([name], overwrite=True)
            listing = _read_listing(self.directory)
            for files in listing.values():
                files.pop(name, None)
            # The previous checksum stays listed, in case this job is killed before it is replaced.
            checksums = {compute_checksum(file) for file in (path, temporary_path) if file.exists()}
            listing.setdefault(self.group, {})[name] = [] if self.group in DATA_GROUPS else sorted(checksums)
            self._write_listing(listing)

    def write_text(self, name: str, text: str) -> None:
        """Write `text` as UTF-8, as `writing` does."""
        with self.write_file(name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def list_files(self) -> list[str]:
        """Return the relative paths of this group's files that exist and are unmodified."""
        files = _read_listing(self.directory).get(self.group, {})
        require(all(map(_is_inside_directory, files)), _describe_damaged_manifest(self.directory))
        return [
            name
            for name, checksums in files.items()
            if _has_listed_checksum(self.directory / name, checksums)
        ]

    def reserve_names(self, names: Iterable[str]) -> None:
        """List `names` as all of this group's files, for a job that writes too many to list one by one."""
        self._write_listing(_read_listing(self.directory) | {self.group: {name: [] for name in names}})

    def remove_files(self) -> None:
        """Delete this group's files, except those that were modified after they were written."""
        if names := self.list_files():
            for name in names:
                (self.directory / name).unlink()
            self.reserve_names(())

    def _write_listing(self, listing: Listing) -> None:
        OUTPUT_MANIFEST_FORMAT.write(self.directory / OUTPUT_MANIFEST, {"groups": listing})


def _read_listing(directory: Path) -> Listing:
    manifest = directory / OUTPUT_MANIFEST
    if not manifest.exists():
        return {}
    groups = OUTPUT_MANIFEST_FORMAT.read(manifest).get("groups")
    is_valid = isinstance(groups, dict) and all(isinstance(files, dict) for files in groups.values())
    require(is_valid, _describe_damaged_manifest(directory))
    return dict(groups or {})


def _describe_damaged_manifest(directory: Path) -> str:
    return f"{directory / OUTPUT_MANIFEST} is damaged. Delete it, with the outputs that you no longer need."


def _is_inside_directory(name: str) -> bool:
    """A directory may be untrusted, so its manifest must not name files outside it."""
    return not (name.startswith("/") or "\\" in name or ":" in name or ".." in name.split("/"))


def _has_listed_checksum(path: Path, checksums: list[int] | None) -> bool:
    return (
        isinstance(checksums, list)
        and path.is_file()
        and (not checksums or compute_checksum(path) in checksums)
    )
