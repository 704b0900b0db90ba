"""Parquet files in the layout of Hugging Face's image datasets."""

import io
import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wtaflow.data.annotations import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    encode_integer_labels,
    encode_text_labels,
    parse_label,
)
from wtaflow.data.images import ImageDataset
from wtaflow.data.preprocessing import open_image
from wtaflow.errors import WtaflowError, import_extra, require
from wtaflow.storage.csv_files import normalize_column_name
from wtaflow.storage.digests import compute_path_digest

SPLITS = ("train", "test", "validation", "val", "valid")


class ParquetImages(ImageDataset):
    """The images in parquet files, each binary or a struct with `bytes`. The metadata names the classes."""

    is_sequential = True

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self._parquet = import_extra("pyarrow.parquet", "data")
        splits = {path.name.lower().replace("-", ".").partition(".")[0] for path in paths} & set(SPLITS)
        require(
            len(splits) < 2,
            f"{name} mixes the splits {sorted(splits)}. Name one, as in '{name}/train-*.parquet'.",
        )
        self.paths = paths
        self._row_groups: list[tuple[Path, int, str]] = []
        """Each row group's file, index in that file, and image column."""
        row_counts: list[int] = []
        labels: list[Any] = []
        captions: list[Any] = []
        for path in paths:
            try:
                file = self._parquet.ParquetFile(path)
            except (ValueError, OSError) as error:
                raise WtaflowError(f"{path} is not a valid parquet file: {error}") from error
            with file:
                schema = file.schema_arrow
                image, label, caption = _find_columns(schema, path)
                table = file.read([column for column in (label, caption) if column])
                labels += table[label].to_pylist() if label else []
                captions += table[caption].to_pylist() if caption else [None] * file.metadata.num_rows
                for index in range(file.num_row_groups):
                    self._row_groups.append((path, index, image))
                    row_counts.append(file.metadata.row_group(index).num_rows)
        self._starts = np.cumsum([0, *row_counts])
        require(len(self), f"There are no images in {name}.")
        require(len(labels) in (0, len(self)) and None not in labels, f"Some rows of {name} have no label.")
        if labels and all(type(cell) is int for cell in labels):
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            class_names = info.get("features", {}).get(label, {}).get("names")
            classes = encode_integer_labels(np.array(labels), class_names, len(self), name)
        else:
            classes = encode_text_labels([parse_label(cell, f"A row of {name}") for cell in labels], name)
        super().__init__(name, *classes)
        self.caption_cells = captions
        self._lock = threading.Lock()
        self._get_row_group = lru_cache(maxsize=2)(self._read_row_group)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def load_image(self, index: int) -> Image.Image:
        return open_image(io.BytesIO(self.read_encoded_image(index)), f"in row {index} of {self.name}")

    def compute_digest(self) -> bytes:
        return "".join(map(compute_path_digest, self.paths)).encode()

    def read_encoded_image(self, index: int) -> bytes:
        """Return the bytes of one image file."""
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        with self._lock:
            cell = self._get_row_group(group)[int(index - self._starts[group])].as_py()
        return (cell.get("bytes") if isinstance(cell, dict) else cell) or b""

    def _read_row_group(self, group: int) -> Any:
        path, index, column = self._row_groups[group]
        with self._parquet.ParquetFile(path) as file:
            return file.read_row_group(index, [column])[column]


def _find_columns(schema: Any, path: Path) -> tuple[str, str | None, str | None]:
    """Return the names of the image, label and caption columns."""
    images = [field.name for field in schema if "binary" in str(field.type)]
    require(len(images) == 1, f"{path} must have one column of image bytes, and has {images or 'none'}.")
    names = {normalize_column_name(name): name for name in schema.names}
    label = next((names[name] for name in (*LABEL_COLUMNS, "labels", "fine_label") if name in names), None)
    caption = next((names[name] for name in CAPTION_COLUMNS if name in names), None)
    return images[0], label, caption
