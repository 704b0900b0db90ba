"""The format of sweep.csv, which has one row for each operating point."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from wtaflow.errors import require
from wtaflow.migrations.sweep_table import SWEEP_UPGRADES, remove_absolute_paths
from wtaflow.storage.csv_editing import CsvTable
from wtaflow.storage.csv_files import read_records
from wtaflow.storage.records import RecordFormat
from wtaflow.sweeps.space_labels import label_columns

SWEEP_FILE_NAME = "sweep.csv"
PREVIEW_DIRECTORY_NAME = "samples"
PRETRAINED = "pretrained"
CONFIRMED = "confirmed"
FD = "fd"
CASE_INSENSITIVE_COLUMNS = ("solver", "numerics", "labels", "stage")
NON_KEY_COLUMNS = ("fd", "precision", "recall", "stage", "version", "preview_id", "objective", "command")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
"""A spreadsheet evaluates text that starts with one of these, so it is escaped with an apostrophe."""
SWEEP_FORMAT = RecordFormat("wtaflow-sweep", SWEEP_UPGRADES)


@dataclass(frozen=True)
class Row:
    """One operating point of a sweep, with its results. The fields are the columns of sweep.csv."""

    model: str
    code_scale: float
    guidance: float
    steps: int
    count: int
    fd: float
    precision: float
    recall: float
    guide: str = ""
    solver: str = ""
    sampler: str = ""
    """The other sampler settings that differ from their defaults, as JSON."""
    space: str = ""
    reference: str = ""
    weights: str = ""
    numerics: str = ""
    labels: str = ""
    seed: int = 0
    stage: str = ""
    """grid, search, or confirmed: measured again on fresh noise after a search."""
    version: int = SWEEP_FORMAT.version
    space_weights: str = ""
    """A fingerprint of the feature encoders that are local directories."""
    objective: str = field(default="", compare=False)
    """A description of the training objective, if the model's directory records one."""
    preview_id: str = field(default="", compare=False)
    """The suffix of the sample grid's file name. If it is empty, it is derived from the other columns."""
    metric: str = FD
    """The ranking metric: "fd", "energy score", "energy distance", or the name of the user's function."""
    metric_id: str = ""
    """A fingerprint of the user's function."""
    command: str = field(default="", compare=False)
    """A shell command, or a Python call, that reproduces the sample grid in the table's directory."""
    more: dict[str, float | str] = field(default_factory=dict, compare=False)
    """Standard errors, other metrics, and any columns that the user added."""

    @property
    def score(self) -> float:
        """The value of `metric`, by which points are ranked. Lower is better, and it may be 0 or less."""
        return self.fd if self.metric == FD else self.get_number("metric_value")

    @property
    def score_error(self) -> float:
        """The standard error of `score`, or NaN if the row has none."""
        return self.get_number("fd_error" if self.metric == FD else "metric_error")

    def get_number(self, name: str) -> float:
        """Return a column's value, or NaN if it is missing or not numeric."""
        value = self.more.get(name, getattr(self, name, None))
        return value if isinstance(value, int | float) else math.nan

    def get_key(self) -> tuple[object, ...]:
        """Return the values of the columns that identify the measurement, excluding its results."""
        return tuple(getattr(self, column.name) for column in COLUMNS if column.name not in NON_KEY_COLUMNS)

    def with_preview_id(self) -> "Row":
        """Return the row with a `preview_id`, so that later edits to its columns do not rename its grid."""
        digest = hashlib.sha256(repr(self.get_key()).encode()).hexdigest()
        # The letter keeps a spreadsheet from parsing the id as a number.
        return replace(self, preview_id=self.preview_id or f"p{digest[:8]}")

    def get_preview_path(self, directory: Path) -> Path:
        """Return the path of this point's sample grid in a sweep's directory.

        A model's name can be any text, so only its letters and digits are used.
        """
        digest = "".join(re.findall("[0-9a-f]", self.with_preview_id().preview_id))
        name = "-".join(re.findall(r"[A-Za-z0-9]+", self.model))[:40]
        point = f"steps{self.steps}_scale{self.code_scale:g}_guidance{self.guidance:g}"
        return directory / PREVIEW_DIRECTORY_NAME / f"{name}_{point}_{digest}.png"


COLUMNS = [column for column in fields(Row) if column.name != "more"]
REQUIRED_COLUMNS = [column.name for column in COLUMNS if column.default is MISSING]


def find_table_path(sweep: str | Path) -> Path:
    """Return the CSV file of a sweep that is given by its directory or its file, or raise a WtaflowError."""
    path = Path(sweep).expanduser()
    table = path / SWEEP_FILE_NAME if path.is_dir() else path
    require(table.is_file(), f"There is no sweep at {table}.")
    return table


def is_sweep_table(path: Path) -> bool:
    """Return whether the file has a sweep's columns, and so is not a user's file of the same name.

    Raises:
        WtaflowError: If it is not UTF-8, as a spreadsheet may have saved a sweep that way.
    """
    sheet = CsvTable.from_file(path, "fd") if path.is_file() else None
    return sheet is not None and set(REQUIRED_COLUMNS) <= set(sheet.get_column_names())


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Write a new table of `rows` atomically."""
    _append_and_write(path, CsvTable(), rows)


def update_table(
    path: Path, revise: Callable[[Row], Row] = lambda row: row, added: Sequence[Row] = ()
) -> None:
    """Rewrite a table in the current format, with `revise` applied to each row and `added` appended.

    Columns that are not fields of `Row` keep their position, header and cells.
    """
    rows = read_rows(path)
    sheet = CsvTable.from_file(path, "fd") or CsvTable()
    sheet.header = label_columns(sheet.header)
    for line, row in zip(sheet.iterate_records(), rows, strict=True):
        sheet.set_cells(line, _format_cells(revise(row), {}))
    _append_and_write(path, sheet, added)


def read_rows(path: Path) -> list[Row]:
    """Return a table's rows, upgraded to the current version.

    Raises:
        WtaflowError: If a column is missing, a cell is invalid, or a later release wrote the table.
    """
    return [remove_absolute_paths(row, path) for row in _parse_rows(path)]


def has_absolute_paths(path: Path) -> bool:
    """Return whether a table holds absolute paths, which `update_table` replaces."""
    return any(vars(row) != vars(remove_absolute_paths(row, path)) for row in _parse_rows(path))


def _append_and_write(path: Path, sheet: CsvTable, added: Sequence[Row]) -> None:
    for row in added:
        sheet.lines.append([])
        sheet.set_cells(sheet.lines[-1], _format_cells(row, row.more))
    sheet.write(path)


def _format_cells(row: Row, extra_columns: Mapping[str, float | str]) -> dict[str, str]:
    values = {column.name: getattr(row, column.name) for column in COLUMNS} | dict(extra_columns)
    return {
        name: f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else str(value)
        for name, value in values.items()
    }


def _parse_rows(path: Path) -> list[Row]:
    records = read_records(path, ("fd",))
    for name in REQUIRED_COLUMNS:
        require(name in records[0][1], f"{path} has no column {name}.")
    return [_parse_row(cells, path, f"{path}, line {line}") for line, cells in records]


def _parse_row(cells: dict[str, str], path: Path, location: str) -> Row:
    stored: dict[str, Any] = {
        column.name: _parse_cell(column, cells.pop(column.name), location)
        for column in COLUMNS
        if column.name in cells
    }
    extra_columns = {
        name: _unescape_text(text) if math.isnan(_parse_number(text)) else _parse_number(text)
        for name, text in cells.items()
        if text
    }
    row = Row(**SWEEP_FORMAT.upgrade_record({"version": 1} | stored, path), more=extra_columns)
    require(
        0 <= row.precision <= 1 and 0 <= row.recall <= 1,
        f"{location}: precision and recall must be 0 to 1; got {row.precision:g} and {row.recall:g}.",
    )
    return row


def _parse_cell(column: Field[object], text: str, location: str) -> str | float:
    if column.type is str:
        return text.lower() if column.name in CASE_INSENSITIVE_COLUMNS else _unescape_text(text)
    if column.type is int:
        # In an integer, a separator before three digits can only group thousands.
        digits = re.sub(r"[.,]0{1,2}$|[.,'](?=\d{3}(?!\d))|\s", "", text)
        require(digits.isdecimal(), f"{location}: {column.name} is '{text}', not a whole number.")
        return int(digits)
    is_ambiguous = column.name == "fd" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)
    require(
        not is_ambiguous, f"{location}: the comma in fd '{text}' may mark decimals or thousands. Use a point."
    )
    value = _parse_number(text)
    require(math.isfinite(value), f"{location}: {column.name} is '{text}', not a plain number.")
    return value


def _unescape_text(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_PREFIXES) else text


def _parse_number(text: str) -> float:
    """Return NaN if `text` is not a number."""
    normalized = re.sub(r"\s", "", text).replace("−", "-").replace(",", ".")
    try:
        return float(normalized.removesuffix("%")) / (100 if normalized.endswith("%") else 1)
    except ValueError:
        return math.nan
