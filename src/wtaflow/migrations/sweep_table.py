"""Upgrades for the rows of sweep.csv versions 1 to 3."""

import filecmp
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from wtaflow.storage.records import Record
from wtaflow.storage.relative_paths import find_moved_path, format_relative_path
from wtaflow.sweeps.command_paths import map_command_paths
from wtaflow.sweeps.space_labels import label_columns, label_space

if TYPE_CHECKING:
    from wtaflow.sweeps.rows import Row


def _add_preview_id(row: Record) -> Record:
    """Store the hash of the columns from which version 1 derived the preview's file name."""
    point = [row[name] for name in ("model", "code_scale", "guidance", "steps", "count")]
    names = ("guide", "solver", "sampler", "space", "reference", "weights", "numerics", "labels")
    identity = (*point, *(row.get(name, "") for name in names), row.get("seed", 0), 1)
    return row | {"preview_id": f"p{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"}


SWEEP_UPGRADES = (_add_preview_id, lambda row: {"metric": "fd"} | row, dict)
"""The upgrade to version 4 is `remove_absolute_paths`, which also requires the table's path."""


def remove_absolute_paths(row: "Row", table_path: Path) -> "Row":
    """Return `row` without the absolute paths that version 3 stored in its space, columns and command."""
    space = label_space(row.space)
    more = dict(zip(label_columns(row.more), row.more.values(), strict=True))
    row = row if space == row.space else row.with_preview_id()  # The preview's name depends on the space.
    return replace(row, space=space, more=more, command=upgrade_command(row.command, table_path))


def upgrade_command(command: str, table_path: Path) -> str:
    """Return `command` with its absolute paths made relative to the directory of `table_path`.

    The sweep may have been moved or copied. A path that cannot be found is reduced to its last component.
    """

    def upgrade_path(source: str) -> str:
        if not Path(source).is_absolute():
            return source
        return format_relative_path(_locate_path(Path(source), table_path), table_path.parent)

    return map_command_paths(command, upgrade_path)


def _locate_path(path: Path, table_path: Path) -> Path:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in another user's directory.)
        return find_moved_path(path, table_path.parent) or table_path.parent / path.name
    for ancestor in path.parents:  # A copy of an `improve` directory uses its own models.
        original_table = ancestor / table_path.name
        copied_path = table_path.parent / path.relative_to(ancestor)
        is_copy = original_table.is_file() and filecmp.cmp(original_table, table_path, shallow=False)
        if is_copy and copied_path.exists():
            return copied_path
    return path
