"""Reading CSV as spreadsheets save it: any usual delimiter, title lines, empty rows, any letter case."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from wtaflow.errors import WtaflowError, require

DELIMITERS = ",;\t|"


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text without any byte-order mark, or raise a WtaflowError if it is not UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise WtaflowError(f"{path} is not UTF-8 text. A spreadsheet calls that 'CSV UTF-8'.") from error


def normalize_column_name(text: str) -> str:
    """Return a heading in lower case with underscores: "File Name" becomes "file_name"."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read_records(path: Path, header_columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Return each row by column name, with the line on which it starts.

    The header is the first row with any of `header_columns`.

    Raises:
        WtaflowError: If there is no header or no row, or a row is malformed. The message names the line.
    """
    text_lines = io.StringIO(read_text(path)).readlines()
    for delimiter in DELIMITERS:
        rows = _parse_rows(text_lines, delimiter, path)
        headings = ([normalize_column_name(cell) for cell in cells] for _, _, cells in rows)
        header = next((names for names in headings if set(names) & set(header_columns)), None)
        if header is not None:
            break
    else:
        raise WtaflowError(f"{path} has no header with a column called {' or '.join(header_columns)}.")
    for name in filter(None, header):
        require(header.count(name) == 1, f"{path} has the column {name} twice.")
    records = []
    for line, last_line, cells in rows:
        if any("\n" in cell for cell in cells):
            _require_closed_quotes(text_lines[line - 1 : last_line], delimiter, f"{path}, line {line}")
        if not any(cell.strip() for cell in cells):
            continue
        fits_header = not any(header[len(cells) :]) and not "".join(cells[len(header) :]).strip()
        require(fits_header, f"{path}, line {line} has {len(cells)} cells, and the header has {len(header)}.")
        if [normalize_column_name(cell) for cell in cells] != header:  # Concatenated files repeat the header.
            records.append(
                (line, {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name})
            )
    require(records, f"{path} has no rows.")
    return records


def _parse_rows(lines: list[str], delimiter: str, path: Path) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each row's first line number, last line number and cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            yield first_line, reader.line_num, cells
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise WtaflowError(
            f"{path}, line {first_line} is not CSV: {error}. Is a quote not closed?"
        ) from error


def _require_closed_quotes(lines: list[str], delimiter: str, location: str) -> None:
    """Only a row that spans lines is read strictly: in any other, a stray quote loses nothing."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise WtaflowError(
            f'{location} opens a quote that is not closed. Inside a quoted cell, write a quote as "".'
        ) from error
