"""A codec's local files: their digests, and how they are located after a project has moved."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import require
from wtaflow.migrations.model import MovedPath
from wtaflow.storage.digests import compute_path_digest
from wtaflow.storage.files import get_final_path

log = logging.getLogger(__name__)

BUILT_IN_CODECS = ("pixels", "rae", "raev2")
CODEC_PARTS = ("codec", "encoder", "decoder", "statistics")
"""The fields of an `ImageFormat` that may be paths."""
BUNDLE_DIRECTORY = "codec_files"
"""The subdirectory of a pushed model that holds the parts that were local."""


def get_local_parts(image_format: ImageFormat | None) -> dict[str, Path]:
    """Return the codec's local files and directories by field name. Parts on the Hub are excluded."""
    sources = {part: getattr(image_format, part) for part in CODEC_PARTS} if image_format else {}
    return {
        part: Path(source)
        for part, source in sources.items()
        if source and source not in BUILT_IN_CODECS and (Path(source).is_absolute() or Path(source).exists())
    }


def compute_codec_digests(image_format: ImageFormat | None) -> dict[str, str]:
    """Return a digest of each local part's content, by field name.

    Raises:
        WtaflowError: If a part is missing, other than an RAE's encoder, which sampling does not need.
    """
    parts = get_local_parts(image_format)
    for part, path in parts.items():
        require(
            path.exists() or part == "encoder",
            f"The model's {'VAE' if part == 'codec' else part} is no longer at {path}. "
            "Restore it, or move it together with the model.",
        )
    return {part: compute_path_digest(path) if path.exists() else "" for part, path in parts.items()}


def record_parts(image_format: ImageFormat | None, directory: Path) -> dict[str, dict[str, str]]:
    """Return each local part's path, path relative to `directory` and digest, for `locate_parts`."""
    records = {}
    for part, path in get_local_parts(image_format).items():
        records[part] = {"path": str(getattr(image_format, part))}
        with suppress(ValueError):  # Windows has no path from one drive to another.
            # A file in the Hub's cache is a symbolic link to a blob that has no extension.
            target = path.parent.resolve() / path.name if path.is_file() else path.resolve()
            relative_path = os.path.relpath(target, get_final_path(directory).resolve())
            records[part]["relative"] = Path(relative_path).as_posix()
        if path.exists():
            records[part]["digest"] = compute_path_digest(path)
    return records


def locate_parts(
    image_format: ImageFormat, records: Mapping[str, Mapping[str, str]], directory: Path
) -> ImageFormat:
    """Return the image format with the current paths of its local parts.

    Args:
        image_format: The stored image format.
        records: What `record_parts` returned when it was stored. Version 1 stored none.
        directory: The current location of the directory that stores both.
    """
    moved: dict[str, Any] = {}
    paths = get_local_parts(image_format)
    for part in CODEC_PARTS:
        stored = getattr(image_format, part)
        # If the user has edited the path, its record no longer applies.
        record = records[part] if records.get(part, {}).get("path") == stored else {}
        if part in paths:
            found = _locate_part(paths[part], record, directory.resolve())
        elif "relative" in record:  # A relative path, as in a pushed model. It is not a Hub id.
            found = _resolve_relative_path(record, directory.resolve())
        else:
            continue
        if found != Path(stored):
            moved[part] = MovedPath(found)
            moved[part].stored = stored
        if found.exists() and "digest" in record and compute_path_digest(found) != record["digest"]:
            log.warning("%s has changed since %s was saved.", found, directory)
    return replace(image_format, **moved)


def _resolve_relative_path(record: Mapping[str, str], directory: Path) -> Path:
    return Path(os.path.normpath(directory / record["relative"]))


def _locate_part(path: Path, record: Mapping[str, str], directory: Path) -> Path:
    # The relative path comes first, so that a copy of a project uses the copy of its VAE.
    if "relative" in record and (resolved := _resolve_relative_path(record, directory)).exists():
        return resolved
    if record and path.exists():
        return path
    # Otherwise, search the parent directories for a suffix of the path, the longest first.
    candidates = [
        candidate
        for start in range(1, len(path.parts))
        for parent in (directory, *directory.parents)
        if (candidate := parent.joinpath(*path.parts[start:])).exists() and candidate != path
    ]
    if not candidates:
        return path
    digest = record.get("digest") or (compute_path_digest(path) if path.exists() else None)
    if digest is None:
        log.warning("%s is missing, so %s is used instead.", path, candidates[0])
        return candidates[0]
    return next((candidate for candidate in candidates if compute_path_digest(candidate) == digest), path)
