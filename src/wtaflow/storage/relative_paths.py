"""Paths as an output records them: relative to its directory, so that it can be shared and moved."""

import os
from contextlib import suppress
from pathlib import Path


def format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` as seen from `directory`, starting with "./" or "../" so that it is no model's name.

    A path in the home directory starts with "~/" if `directory` is outside it, which omits the user's name.
    """
    directory, home = directory.resolve(), Path("~").expanduser().resolve()
    # The last component stays unresolved: a file in the Hub's cache is a link to a blob without a suffix.
    resolved = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    spellings = [resolved] if ".." in path.parts else [path.absolute(), resolved]
    for spelling in spellings:
        if spelling.is_relative_to(home) and not directory.is_relative_to(home):
            return f"~/{spelling.relative_to(home).as_posix()}"
    relative = Path(path.name)
    with suppress(ValueError):  # Windows has no path from one drive to another.
        candidates = [Path(os.path.relpath(spelling, directory)) for spelling in spellings]
        relative = min(candidates, key=lambda candidate: len(candidate.parts))
    return relative.as_posix() if relative.parts[:1] in ((), ("..",)) else f"./{relative.as_posix()}"


def find_moved_path(path: Path, directory: Path) -> Path | None:
    """Return the longest suffix of the absolute `path` that exists in the nearest of `directory`'s ancestors.

    `directory` itself is searched first. The result is None if no suffix exists in any of them.
    """
    directory = directory.resolve()
    candidates = (
        ancestor.joinpath(*path.parts[start:])
        for ancestor in (directory, *directory.parents)
        for start in range(1, len(path.parts))
    )
    return next(filter(os.path.exists, candidates), None)
