"""CSV or JSON Lines lists of image files, with labels or captions."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wtaflow.data.annotations import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    encode_class_names,
    encode_text_labels,
    get_field,
    normalize_keys,
    parse_label,
)
from wtaflow.data.directories import ImageFiles
from wtaflow.errors import WtaflowError, require
from wtaflow.storage.csv_files import read_records, read_text

FILE_COLUMNS = ("file", "file_name", "filename", "path", "file_path", "filepath", "image", "image_path")


class ImageList(ImageFiles):
    """The images named by one or more list files, each with paths relative to itself.

    Args:
        name: The dataset's name in messages.
        root: A directory that contains the list files, at any depth.
        list_files: Their paths relative to `root`. Several lists without labels take their classes from
            the subdirectories of `root`.

    Raises:
        WtaflowError: If a row is malformed or names no existing file. The message gives its line.
    """

    def __init__(self, name: str, root: Path, list_files: Sequence[str]) -> None:
        rows = [
            (posixpath.join(posixpath.dirname(list_file), file), label, caption)
            for list_file in list_files
            for file, label, caption in _iter_rows(root / list_file)
        ]
        if len(list_files) > 1:
            rows.sort(key=lambda row: row[0])
        files = [file for file, _, _ in rows]
        labels = [label for _, label, _ in rows]
        if len(list_files) > 1 and not any(labels):
            classes = encode_class_names([file.partition("/")[0] for file in files])
        else:
            classes = encode_text_labels(labels, name)
        super().__init__(name, root, files, classes)
        self.caption_cells = [caption for _, _, caption in rows]


def _iter_rows(path: Path) -> Iterator[tuple[str, str, Any]]:
    """Yield each image's file, label and stored caption."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    has_labels = None
    for line, record in _iter_json_lines(path) if is_json else read_records(path, FILE_COLUMNS):
        location = f"{path}, line {line}"
        file = _normalize_path(get_field(record, FILE_COLUMNS, location))
        label = parse_label(get_field(record, LABEL_COLUMNS, location), location)
        require(file, f"{location} names no file. The column can be called {', '.join(FILE_COLUMNS)}.")
        # A broken symbolic link counts as a damaged image, which may be skipped.
        require(os.path.lexists(path.parent / file), f"{location}: there is no file at {path.parent / file}.")
        has_labels = bool(label) if has_labels is None else has_labels
        require(bool(label) == has_labels, f"{location}: some rows have a label, and some none.")
        if not is_json:
            _check_quotes(record, path.parent, location)
        yield file, label, get_field(record, CAPTION_COLUMNS, location)


def _normalize_path(cell: Any) -> str:
    return str(cell).strip().replace("\\", "/")  # The list may come from Windows.


def _check_quotes(record: dict[str, str], directory: Path, location: str) -> None:
    """Two unmatched quotes make valid CSV, in which the rows between them are the lines of one cell."""
    for cell in record.values():
        for word in re.split(r"[,;\t|\n]", cell.partition("\n")[2]) if "\n" in cell else ():
            require(
                not os.path.isfile(directory / _normalize_path(word)),  # noqa: PTH113 - Long words must not raise.
                f"{location} opens a quote that is not closed before the row of {word.strip()}.",
            )


def _iter_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        if text.strip():
            try:
                record = json.loads(text)
            except ValueError as error:
                raise WtaflowError(f"{path}, line {line}, is not JSON: {error}") from error
            yield line, normalize_keys(record, f"{path}, line {line},")
