"""Directory traversal that follows symbolic links and visits each directory once."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

IGNORED_DIRECTORY_NAMES = ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir")
"""Directories that archivers and file systems create. Hidden names are skipped too."""

log = logging.getLogger(__name__)


def walk_directory(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield (prefix, subdirectories, files) for `root` and each directory below it, without hidden names.

    The prefix is the directory's path relative to `root`, such as "" or "cats/young/". As with `os.walk`,
    names that the caller removes from `subdirectories` are not entered. A link is not followed if it leads
    to a directory that has been visited, or to one that contains `root`.

    Raises:
        OSError: If a directory cannot be listed, since its files would otherwise be silently omitted.
    """
    real_root = root.resolve()
    visited = set(real_root.parents)
    pending = deque([("", real_root)])
    while pending:
        prefix, directory = pending.popleft()
        if directory in visited:
            log.warning("%s links to a directory that is listed already, and is skipped.", root / prefix)
            continue
        visited.add(directory)
        subdirectories: list[str] = []
        files: list[str] = []
        links: set[str] = set()
        with os.scandir(directory) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == ".":
                    continue
                if entry.is_file(follow_symlinks=False) or not (directory / name).is_dir():
                    files.append(name)
                elif name not in IGNORED_DIRECTORY_NAMES:
                    subdirectories.append(name)
                    if entry.is_symlink():
                        links.add(name)
        subdirectories.sort()
        yield prefix, subdirectories, files
        for name in subdirectories:
            if name in links:  # Links are visited last, so that a directory is found under its real name.
                pending.append((f"{prefix}{name}/", (directory / name).resolve()))
            else:
                pending.appendleft((f"{prefix}{name}/", directory / name))
