"""Editing some columns of a CSV file, with the user's other cells preserved as typed."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from wtaflow.errors import WtaflowError
from wtaflow.storage.csv_files import DELIMITERS, normalize_column_name, read_text
from wtaflow.storage.files import write_atomically


@dataclass
class CsvTable:
    """A CSV file's cells: the lines above the header, the header, and the lines below, even empty ones."""

    title: list[list[str]] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    lines: list[list[str]] = field(default_factory=list)

    @classmethod
    def from_file(cls, path: Path, header_column: str) -> Self | None:
        """Read a file whose header is the first line that contains `header_column`, or return None.

        Raises:
            WtaflowError: If the file is not UTF-8 CSV.
        """
        text = read_text(path)
        for delimiter in DELIMITERS:
            try:
                lines = _parse_cells(text, delimiter)
            except csv.Error as error:
                raise WtaflowError(f"{path} is not CSV: {error}") from error
            for index, cells in enumerate(lines):
                if header_column in map(normalize_column_name, cells):
                    # Concatenated files repeat the header.
                    names = _normalize_header(cells)
                    below = [line for line in lines[index + 1 :] if _normalize_header(line) != names]
                    return cls(lines[:index], cells, below)
        return None

    def get_column_names(self) -> list[str]:
        """Return the header, normalised by `normalize_column_name`."""
        return _normalize_header(self.header)

    def iterate_records(self) -> Iterator[list[str]]:
        """Yield the lines below the header that are not empty."""
        return (line for line in self.lines if any(cell.strip() for cell in line))

    def set_cells(self, line: list[str], cells: Mapping[str, str]) -> None:
        """Set these cells of one of the lines, by column name. New columns go at the end."""
        self.header += [name for name in cells if normalize_column_name(name) not in self.get_column_names()]
        line += [""] * (len(self.header) - len(line))
        names = self.get_column_names()
        for name, cell in cells.items():
            line[names.index(normalize_column_name(name))] = cell

    def write(self, path: Path) -> None:
        """Write the table atomically, as comma-separated UTF-8."""
        padded = [line + [""] * (len(self.header) - len(line)) for line in self.lines]
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerows([*self.title, self.header, *padded])


def _normalize_header(cells: list[str]) -> list[str]:
    return [normalize_column_name(cell) for cell in cells]


def _parse_cells(text: str, delimiter: str) -> list[list[str]]:
    """A cell keeps its leading spaces, unless they only stand between the delimiter and a quote."""
    trimmed = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
    exact = list(csv.reader(io.StringIO(text), delimiter=delimiter))
    return exact if _strip_leading_spaces(exact) == _strip_leading_spaces(trimmed) else trimmed


def _strip_leading_spaces(lines: list[list[str]]) -> list[list[str]]:
    return [[cell.lstrip(" ") for cell in line] for line in lines]
