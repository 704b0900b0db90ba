"""`report`: figures and one self-contained page, from saved rows."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from wtaflow.config import validate_value
from wtaflow.errors import require
from wtaflow.migrations.sweep_report import archive_unlisted_report
from wtaflow.runtime.distributed import World
from wtaflow.storage.job_directory import open_job_directory
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.sweeps.command_paths import rebase_command
from wtaflow.sweeps.report.charts import CALLS_CHART_NAME, CHART_KINDS
from wtaflow.sweeps.report.contents import ReportContents
from wtaflow.sweeps.report.matplotlib_backend import FIGURE_SUFFIXES, save_figure
from wtaflow.sweeps.report.page import render_page
from wtaflow.sweeps.report.templates import encode_thumbnail, render_template
from wtaflow.sweeps.rows import (
    PRETRAINED,
    SWEEP_FILE_NAME,
    Row,
    find_table_path,
    has_absolute_paths,
    read_rows,
    update_table,
)
from wtaflow.sweeps.verdict import Findings

__all__ = [
    "REPORT_FILES",
    "REPORT_PAGE_NAME",
    "encode_thumbnail",
    "get_report_outputs",
    "render_template",
    "report",
]

log = logging.getLogger(__name__)

REPORT_PAGE_NAME = "report.html"
REPORT_FILES = (
    REPORT_PAGE_NAME,
    *(f"{name}.{suffix}" for name in (CALLS_CHART_NAME, *CHART_KINDS) for suffix in FIGURE_SUFFIXES),
)


def report(
    sweeps: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    min_recall: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Render saved sweeps as report.html, one offline page, and each of its charts as PNG and PDF.

    The page opens with the best model at each number of network calls. For a single directory that `improve`
    made, those are the verdicts of its verdict.json. The page's commands run in the page's directory.

    Args:
        sweeps: One or more sweep directories, or their CSV files.
        out: The output directory. By default the first sweep's.
        min_recall: The page's initial recall floor. The page names each model's best point at that
            recall or more. By default it is the unguided pretrained model's recall.
        overwrite: Replace a report in a directory that contains none of the sweeps.

    Returns:
        The page's path.

    Raises:
        WtaflowError: If a sweep cannot be read, or an output path has a file that wtaflow did not write.

    Example:
        >>> wtaflow.report(["runs/sweep-a", "runs/sweep-b"], "runs/both")
    """
    tables = list(dict.fromkeys(map(find_table_path, [sweeps] if isinstance(sweeps, str | Path) else sweeps)))
    require(tables, "sweeps must name at least one sweep; got none.")
    validate_value("min_recall", min_recall, float | None, 0, 1)
    directory = tables[0].parent if out is None else Path(out).expanduser()
    contains_sweep = directory.resolve() in [table.parent.resolve() for table in tables]
    if contains_sweep:
        archive_unlisted_report(directory, REPORT_FILES)
    outputs = get_report_outputs(directory)
    outputs.check_writable(REPORT_FILES, overwrite=overwrite, can_regenerate=contains_sweep)

    is_single_directory = [table.name for table in tables] == [SWEEP_FILE_NAME]
    findings = Findings.read_json(tables[0].parent) if is_single_directory else None
    preview_paths = _drop_unscored_rows(_collect_rows(tables, directory))
    contents = ReportContents(list(preview_paths), findings)
    for name, panels in contents.get_figure_panels().items():
        save_figure(panels, outputs, name)
    for table in tables:
        if table.parent.resolve() == directory.resolve() and has_absolute_paths(table):
            with open_job_directory(directory, World()):
                update_table(table, lambda stored: stored)
    outputs.write_text(REPORT_PAGE_NAME, render_page(contents, preview_paths, min_recall))
    return directory / REPORT_PAGE_NAME


def get_report_outputs(directory: Path) -> OutputManifest:
    """Return the manifest of the report's files in `directory`."""
    return OutputManifest(directory, "report")


def _collect_rows(tables: Sequence[Path], output_directory: Path) -> dict[Row, Path]:
    """Return every row with its preview path. An ambiguous model name gets its sweep's label as a suffix."""
    sweeps = {table: read_rows(table) for table in tables}
    weights = {(row.model, row.weights or str(table)) for table, rows in sweeps.items() for row in rows}
    name_counts = Counter(name for name, _ in weights if name != PRETRAINED)
    preview_paths = {}
    for (table, rows), label in zip(sweeps.items(), _label_tables(tables), strict=True):
        for row in rows:
            is_ambiguous = name_counts[row.model] > 1 and len(tables) > 1
            model = f"{row.model} · {label}" if is_ambiguous else row.model
            command = rebase_command(row.command, table.parent, output_directory)
            preview_paths[replace(row, model=model, command=command)] = row.get_preview_path(table.parent)
    return preview_paths


def _label_tables(tables: Sequence[Path]) -> list[str]:
    """Return the shortest path suffixes that distinguish the sweeps."""
    paths = [table.parent.resolve() if table.name == SWEEP_FILE_NAME else table.resolve() for table in tables]
    part_count = 1
    while len({path.parts[-part_count:] for path in paths}) < len(set(paths)):
        part_count += 1
    return ["/".join(path.parts[1:][-part_count:]) for path in paths]


def _drop_unscored_rows(preview_paths: dict[Row, Path]) -> dict[Row, Path]:
    """Drop the rows for which a custom metric returned NaN or infinity."""
    scored = {row: path for row, path in preview_paths.items() if math.isfinite(row.score)}
    require(scored, "No row has a finite score, so there is nothing to report.")
    if len(scored) < len(preview_paths):
        log.warning(
            "The report omits %d of the rows, whose score is not finite.", len(preview_paths) - len(scored)
        )
    return scored
