"""Parsing labels and captions identically for every source. `location` and `source` appear in errors."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wtaflow.errors import require
from wtaflow.storage.csv_files import normalize_column_name

LABEL_COLUMNS = ("label", "class", "class_name", "category")
CAPTION_COLUMNS = ("caption", "text", "prompt")
HIDDEN_LABEL = "-1"
"""The label that Hugging Face gives every image of a test split."""
BYTE_ORDER_MARK = "\ufeff"

Classes = tuple[np.ndarray | None, Sequence[str]]
"""Each image's class index (None for an unlabelled dataset), and the class names."""


def normalize_keys(record: Any, location: str) -> dict[str, Any]:
    """Return a JSON object with its keys normalized like CSV column names."""
    require(isinstance(record, dict), f"{location} is not a JSON object.")
    return {normalize_column_name(name): value for name, value in record.items()}


def get_field(record: Mapping[str, Any], columns: Sequence[str], location: str) -> Any:
    """Return the value of the one non-empty column among `columns`, or "". Several raise `WtaflowError`."""
    present = [name for name in columns if record.get(name) not in (None, "")]
    require(len(present) < 2, f"{location} has both {' and '.join(present)}. Keep one of them.")
    return record[present[0]] if present else ""


def parse_caption(cell: Any, location: str) -> str:
    """Return a stored caption as text. Of a list of captions, the first non-empty one is used."""
    if isinstance(cell, list | tuple):
        return next(filter(None, (parse_caption(entry, location) for entry in cell)), "")
    return _parse_text(cell, "caption", location)


def parse_label(cell: Any, location: str) -> str:
    """Return a stored label as text, or "" if it is missing. Several labels raise `WtaflowError`."""
    if isinstance(cell, list | tuple):
        require(len(cell) < 2, f"{location} has {len(cell)} labels, and an image can have only one class.")
        cell = cell[0] if cell else None
    return _parse_text(cell, "label", location)


def encode_text_labels(labels: Sequence[str], source: str) -> Classes:
    """Return the classes of hand-typed labels, one for each image.

    Labels that differ only in case, spacing, Unicode form or a final full stop are one class, named by
    the most frequent spelling. So are 3 and a spreadsheet's 3.0.

    Raises:
        WtaflowError: If only some of the images in `source` have a label.
    """
    trimmed = {label: re.sub(r"^(-?\d+)[.,]0+$", r"\1", label) for label in set(labels)}
    names = set(trimmed.values())
    if names <= {"", HIDDEN_LABEL}:
        return None, ()
    require("" not in names, f"Some images in {source} have a label, and some none.")
    words = {
        name: tuple(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()) for name in names
    }
    counts = Counter(trimmed[label] for label in labels)
    spellings = {words[name]: name for name, _ in reversed(counts.most_common())}
    return encode_class_names([spellings[words[trimmed[label]]] for label in labels])


def encode_class_names(names: Sequence[str]) -> Classes:
    """Return the classes, in sorted order, from each image's exact class name."""
    if not any(names):
        return None, ()
    unique_names = sorted(set(names))
    if all(name.isdecimal() for name in unique_names):  # Class "2" must come before class "10".
        unique_names.sort(key=int)
    label_by_name = {name: label for label, name in enumerate(unique_names)}
    return np.array([label_by_name[name] for name in names]), unique_names


def encode_integer_labels(
    labels: np.ndarray | None, names: Sequence[str] | None, count: int, source: str
) -> Classes:
    """Return the classes from each image's integer label. Without `names`, a class is named by its label.

    Raises:
        WtaflowError: If `labels` is not [count] non-negative integers that index `names`.
    """
    if labels is None or (labels.shape == (count,) and np.all(labels == int(HIDDEN_LABEL))):
        return None, ()
    require(
        labels.shape == (count,) and labels.dtype.kind in "iu" and labels.min() >= 0,
        f"{source} needs {count} non-negative integer labels; got {labels.dtype} {labels.shape}.",
    )
    used, indices = np.unique(labels, return_inverse=True)
    require(names is None or used[-1] < len(names), f"{source} has no name for the label {used[-1]}.")
    return indices, [str(label if names is None else names[label]) for label in used]


def _parse_text(cell: Any, kind: str, location: str) -> str:
    if cell is None or cell != cell:  # pandas writes NaN for a missing value.
        return ""
    is_scalar = not isinstance(cell, dict | list | bytes)
    require(is_scalar, f"{location} has a {kind} of type {type(cell).__name__}; expected text or a number.")
    return str(cell).removeprefix(BYTE_ORDER_MARK).strip()
