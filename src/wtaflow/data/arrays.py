"""Images stored as arrays: IDX files, `.npy` files and PyTorch datasets."""

import gzip
import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wtaflow.data.annotations import (
    CAPTION_COLUMNS,
    Classes,
    encode_integer_labels,
    encode_text_labels,
    get_field,
    parse_label,
)
from wtaflow.data.array_files import decompress_to_disk, memmap_npy
from wtaflow.data.images import ImageArray, ImageDataset, to_numpy
from wtaflow.data.preprocessing import check_size, normalize_image, to_pil_image
from wtaflow.errors import DamagedImageError, WtaflowError, require


def read_idx(path: Path) -> np.ndarray:
    """Return the memory-mapped uint8 array of an IDX (MNIST) file. A `.gz` is decompressed to disk.

    Raises:
        WtaflowError: If the file has another format, or its size disagrees with its header.
    """
    is_compressed = path.suffix.lower() == ".gz"
    file_size = path.stat().st_size
    try:
        with gzip.open(path) if is_compressed else path.open("rb") as file:
            magic = file.read(4)
            is_idx = len(magic) == 4 and magic[:3] == b"\0\0\x08" and 1 <= magic[3] <= 4
            require(is_idx, f"{path} is not an IDX file of bytes.")
            shape = tuple(int.from_bytes(file.read(4), "big") for _ in range(magic[3]))
            size = math.prod(shape)
            require(size, f"{path} is empty: its header gives the shape {shape}.")
            if is_compressed:
                with decompress_to_disk(file, size, file_size, str(path)) as decompressed:
                    return np.memmap(decompressed, np.uint8, "r", shape=shape)
            require(
                file_size == file.tell() + size,
                f"{path} has {file_size:,} bytes, but its header claims the shape {shape}.",
            )
            return np.memmap(path, np.uint8, "r", file.tell(), shape)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WtaflowError(f"{path} is not a valid gzip file.") from error


def open_array_file(path: Path) -> ImageArray:
    """Return the images of an `.npy` or IDX file, labelled by any file named with "labels" for "images"."""
    read_array = memmap_npy
    labels_path = path.with_name(path.name.replace("images", "labels"))
    if path.suffix.lower() != ".npy":
        read_array = read_idx
        labels_path = path.with_name(labels_path.name.replace("idx3", "idx1"))
    pixels = to_channels_first(read_array(path), str(path))
    labels = read_array(labels_path) if labels_path != path and labels_path.is_file() else None
    return ImageArray(pixels, labels, name=str(path))


def to_channels_first(pixels: np.ndarray, name: str) -> np.ndarray:
    """Convert [N, H, W], [N, H, W, C] or [N, C, H, W] to [N, C, H, W]. `name` appears in errors."""
    if pixels.ndim == 3:
        return pixels[:, None]
    require(
        pixels.ndim == 4,
        f"{name} must be [count, height, width] with or without channels, not {pixels.shape}.",
    )
    return pixels if pixels.shape[1] in (1, 3) else pixels.transpose(0, 3, 1, 2)


class TorchDatasetImages(ImageDataset):
    """A map-style dataset of images, (image, label) pairs, or dicts with `image`, `label` and a caption.

    An image is a Pillow image, a uint8 array, or a float array with values from 0 to 1.
    """

    def __init__(self, dataset: Any) -> None:
        require(hasattr(dataset, "__len__"), "A dataset needs a length, so that its order is reproducible.")
        require(len(dataset), "There are no images in the dataset.")
        self._dataset = dataset
        name = f"the {type(dataset).__name__}"
        super().__init__(name, *self._read_classes(name))

    @cached_property
    def caption_cells(self) -> Sequence[Any]:
        first = self._dataset[0]
        if not (isinstance(first, Mapping) and first.keys() & set(CAPTION_COLUMNS)):
            return ()
        return [
            get_field(self._dataset[index], CAPTION_COLUMNS, f"Item {index} of {self.name}")
            for index in range(len(self))
        ]

    def __len__(self) -> int:
        return len(self._dataset)

    def load_image(self, index: int) -> Image.Image:
        image = self._get_item(index)[0]
        location = f"Item {index} of {self.name}"
        if isinstance(image, Image.Image):
            check_size(*image.size, location)
            return normalize_image(image, f"in item {index} of {self.name}")
        pixels = to_channels_first(to_numpy(image)[None], self.name)[0]
        require(len(pixels) in (1, 3), f"{location} needs 1 or 3 channels; got {tuple(np.shape(image))}.")
        check_size(pixels.shape[2], pixels.shape[1], location)
        if pixels.dtype != np.uint8:
            require(
                pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1,
                f"{location} must be uint8, or floats from 0 to 1. Do not normalise it.",
            )
            pixels = np.round(255 * pixels).astype(np.uint8)
        return to_pil_image(pixels)

    def compute_digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        """Every item is read, since the dataset's code may transform its files in any way."""
        return hashlib.sha256(b"".join(map(self._hash_item, range(len(self))))).digest()

    def _hash_item(self, index: int) -> bytes:
        try:
            image = self.load_image(index).convert("RGB")
        except DamagedImageError:  # The code that needs the image reports or skips it.
            return b"damaged"
        return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()

    def _read_classes(self, name: str) -> Classes:
        if self._get_item(0)[1] is None:
            return None, ()
        # torchvision's `targets` saves loading every image for its label.
        labels = getattr(self._dataset, "targets", None)
        if labels is None or getattr(self._dataset, "target_transform", None):
            labels = [self._get_item(index)[1] for index in range(len(self))]
        labels = list(labels)
        if not labels or isinstance(labels[0], str):
            return encode_text_labels([parse_label(label, f"An item of {name}") for label in labels], name)
        arrays = [to_numpy(label) for label in labels]
        require(all(label.size == 1 for label in arrays), f"Each item of {name} needs one label.")
        integers = np.array([label.item() for label in arrays])
        return encode_integer_labels(integers, getattr(self._dataset, "classes", None), len(labels), name)

    def _get_item(self, index: int) -> tuple[Any, Any]:
        item = self._dataset[int(index)]
        if isinstance(item, dict):
            require("image" in item, f"A dataset's dicts need the key 'image'; got {', '.join(item)}.")
            return item["image"], item.get("label")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label
