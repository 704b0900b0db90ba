"""Version 1 of `adapt`'s cache, which has no manifest. It must not prevent its run from resuming."""

from pathlib import Path


def is_version_1_cache(directory: Path) -> bool:
    """Return whether `directory` has the layout of a version-1 cache. Its files are never read or changed."""
    entries = {path.name for path in directory.glob("[!.]*")}
    subdirectories = {path.name for path in directory.glob("v1/[!.]*")}
    return entries == {"v1"} and bool(subdirectories) and subdirectories <= {"latents", "text"}
