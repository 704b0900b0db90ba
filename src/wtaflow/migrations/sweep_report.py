"""The report of a sweep from wtaflow 0.2.0, which no manifest lists."""

import logging
from collections.abc import Iterable
from pathlib import Path

from wtaflow.storage.output_manifest import OUTPUT_MANIFEST
from wtaflow.sweeps.rows import PREVIEW_DIRECTORY_NAME, SWEEP_FILE_NAME, is_sweep_table

log = logging.getLogger(__name__)

ARCHIVE_DIRECTORY_NAME = "previous-report"


def archive_unlisted_report(directory: Path, names: Iterable[str]) -> None:
    """Move the files in `names` to a subdirectory if `directory` is a sweep without a manifest.

    They cannot be replaced, since nothing shows whether the user has edited them.
    """
    archive = directory / ARCHIVE_DIRECTORY_NAME
    table_path = directory / SWEEP_FILE_NAME
    if (directory / OUTPUT_MANIFEST).exists() or not (directory / PREVIEW_DIRECTORY_NAME).is_dir():
        return
    names = [name for name in names if (directory / name).is_file() and not (archive / name).exists()]
    if names and table_path.is_file() and is_sweep_table(table_path):
        archive.mkdir(exist_ok=True)
        for name in names:
            (directory / name).rename(archive / name)
        log.info("The earlier report was moved to %s.", archive)
