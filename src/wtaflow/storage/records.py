"""Versioned records, which are upgraded as they are read so that other code sees only the current version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wtaflow.errors import WtaflowError, require
from wtaflow.storage.files import write_atomically

Record = dict[str, Any]
Upgrade = Callable[[Record], Record]
"""Turns a record of one version into a record of the next."""

MAX_RECORD_BYTES = 2**28
"""wtaflow writes no larger record, so a larger file is not parsed."""


@dataclass(frozen=True)
class RecordFormat:
    """One kind of stored record, such as a run's manifest.

    To change what a format stores, append a function to `upgrades`, which also raises the version.

    Attributes:
        name: The value of the record's `format` entry.
        upgrades: The first turns version 1 into version 2, the second turns 2 into 3, and so on.
    """

    name: str
    upgrades: tuple[Upgrade, ...] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return 1 + len(self.upgrades)

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        """Write `content` atomically as JSON, with this format's name and version."""
        record = {"format": self.name, "version": self.version, **content}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(
                json.dumps(record, indent=2, ensure_ascii=False) + "\n", encoding="utf-8"
            )

    def read(self, path: Path) -> Record:
        """Return the JSON record at `path`, upgraded to the current version.

        Raises:
            WtaflowError: If the file is of another format, or comes from a later release.
        """
        return self.upgrade_record(self._parse_record(path), path)

    def upgrade_record(self, record: Record, source: Path) -> Record:
        """Upgrade a record from its `version` to the current one. `source` is only used in error messages."""
        stored_version = record.get("version")
        if not isinstance(stored_version, int) or not 1 <= stored_version <= self.version:
            raise WtaflowError(
                f"{source} has format version {stored_version}, and this wtaflow reads versions up to "
                f"{self.version}. Upgrade wtaflow."
            )
        try:
            for upgrade in self.upgrades[stored_version - 1 :]:
                record = upgrade(record)
        except (KeyError, TypeError) as error:
            raise WtaflowError(f"{source} has a missing or wrong entry: {error}") from error
        return record | {"version": self.version}

    def is_format_of(self, path: Path) -> bool:
        """Return whether `path` holds a record of this format, and not a user's file of the same name."""
        try:
            return path.is_file() and bool(self._parse_record(path))
        except WtaflowError:
            return False

    def _parse_record(self, path: Path) -> Record:
        try:
            record = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_RECORD_BYTES else None
        except ValueError as error:
            raise WtaflowError(f"{path} is not valid JSON: {error}") from error
        has_format = isinstance(record, dict) and record.get("format") == self.name
        require(has_format, f"{path} is not a {self.name} file.")
        return dict(record or {})
