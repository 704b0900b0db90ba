"""The interface of every image dataset, with subsets and in-memory arrays."""

import hashlib
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from wtaflow.core.image_format import ImageFormat
from wtaflow.data.annotations import encode_integer_labels, parse_caption
from wtaflow.data.preprocessing import COLOR_NAMES, center_crop, check_size, has_color, to_pil_image
from wtaflow.errors import DamagedImageError, require

MIN_THREADED_PIXELS = 128**2  # For smaller images Python's overhead dominates, so threads only contend.
MAX_IMAGE_COUNT = 10**9
PROBE_COUNT = 64
"""How many evenly spaced images a dataset's size and colours are estimated from."""
MAX_COLOR_FRACTION = 0.1
"""The fraction of colour images up to which a dataset counts as grayscale."""

log = logging.getLogger(__name__)


def log_skipped_images(causes: Sequence[str]) -> None:
    """Log the error of each skipped image, and then their count."""
    for cause in causes:
        log.warning("Skipped: %s", cause)
    if causes:
        log.warning("Skipped %d damaged images in all.", len(causes))


class ImageDataset(ABC):
    """Images in a fixed order. `labels` index `class_names`, and are None for an unlabelled dataset."""

    is_sequential = False
    """Whether random access is very slow."""

    def __init__(self, name: str, labels: np.ndarray | None, class_names: Sequence[str]) -> None:
        self.name = name
        self.labels = labels
        self.class_names = tuple(class_names)
        self._logged_messages: set[str] = set()

    @cached_property
    def caption_cells(self) -> Sequence[Any]:
        """Each image's caption as its source stores it. A source with captions sets or overrides this."""
        return ()

    @cached_property
    def captions(self) -> Sequence[str] | None:
        """Each image's caption as text, or None if no image has one."""
        cells = enumerate(self.caption_cells)
        texts = [parse_caption(cell, f"Image {index} of {self.name}") for index, cell in cells]
        return texts if any(texts) else None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load_image(self, index: int) -> Image.Image:
        """Return one image at its original size, or raise `DamagedImageError` if it cannot be read."""

    @abstractmethod
    def compute_digest(self) -> bytes:
        """Return a digest of every image's content, independent of the files' location."""

    def compute_fingerprint(self) -> str:
        """Return 16 hex digits that change when any image, label or class name does."""
        return self.hash_with_labels(self.compute_digest())

    def hash_with_labels(self, digest: bytes) -> str:
        """Return the fingerprint of `digest` together with this dataset's labels and class names."""
        labels = b"" if self.labels is None else self.labels.astype("<i8").tobytes()
        return hashlib.sha256(digest + labels + ascii(self.class_names).encode()).hexdigest()[:16]

    def read_batch(self, indices: np.ndarray, image_format: ImageFormat) -> Tensor:
        """Return the images at `indices`, cropped to the format, as uint8 [len(indices), channels, S, S]."""

        def crop_image(image: Image.Image) -> np.ndarray:
            return center_crop(image, image_format.size, image_format.channels)

        first = self.load_image(indices[0])
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            map_indices = pool.map if first.width * first.height >= MIN_THREADED_PIXELS else map
            rest = map_indices(lambda index: crop_image(self.load_image(index)), indices[1:])
            return torch.from_numpy(np.stack([crop_image(first), *rest]))

    def iter_batches(
        self, image_format: ImageFormat, batch_size: int, indices: np.ndarray | None = None
    ) -> Iterator[Tensor]:
        """Yield the images at `indices`, or all of them, in order as uint8 [batch, channels, S, S]."""
        indices = np.arange(len(self)) if indices is None else indices
        for start in range(0, len(indices), batch_size):
            yield self.read_batch(indices[start : start + batch_size], image_format)

    def infer_format(self) -> ImageFormat:
        """Return the median shorter side and the prevailing colours, which a few outliers cannot change."""
        if not self._probes:
            self.load_image(0)  # Every probe is damaged, so this raises the first one's error.
        sizes, is_color = zip(*self._probes, strict=True)
        is_grayscale = sum(is_color) <= MAX_COLOR_FRACTION * len(sizes)
        return ImageFormat(size=median_low(map(min, sizes)), channels=1 if is_grayscale else 3)

    def is_grayscale(self) -> bool:
        """Return whether no readable image has any colour. For a grayscale dataset, that reads them all."""
        if any(is_color for _, is_color in self._probes):
            return False
        return not any(map(has_color, self._iter_readable(range(len(self)))))

    def log_once(self, message: str) -> None:
        """Log how this dataset is read, unless the same message has already been logged for it."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log.info("%s", message)

    def log_conversion(self, image_format: ImageFormat) -> None:
        """Log a message if reading in `image_format` changes the images' size or colours."""
        side = image_format.size
        sizes = sorted({size for size, _ in self._probes}, key=math.prod)
        channels = 3 if any(is_color for _, is_color in self._probes) else 1
        if not sizes or (sizes == [(side, side)] and channels <= image_format.channels):
            return
        smallest, largest = (f"{width} × {height}" for width, height in (sizes[0], sizes[-1]))
        size_range = f"about {smallest} to {largest}" if len(sizes) > 1 else smallest
        self.log_once(
            f"Pixels of {self.name}: {COLOR_NAMES[channels]} images of {size_range} "
            f"become {side} × {side} {COLOR_NAMES[image_format.channels]}."
        )

    def find_damaged_images(self, indices: np.ndarray) -> dict[int, str]:
        """Read the images at `indices`, and return the error message of each unreadable one by index."""

        def get_error(index: int) -> str:
            try:
                self.load_image(index)
            except DamagedImageError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            chunks = (indices[start : start + 256] for start in range(0, len(indices), 256))
            errors = (error for chunk in chunks for error in pool.map(get_error, chunk))
            return {int(index): error for index, error in zip(indices, errors, strict=True) if error}

    @cached_property
    def _probes(self) -> list[tuple[tuple[int, int], bool]]:
        """The width and height of a few images, and whether each has any colour."""
        indices = np.unique(np.linspace(0, len(self) - 1, PROBE_COUNT).astype(int))
        return [(image.size, has_color(image)) for image in self._iter_readable(indices)]

    def _iter_readable(self, indices: Iterable[int]) -> Iterator[Image.Image]:
        for index in indices:
            with suppress(DamagedImageError):  # The code that needs the image reports or skips it.
                yield self.load_image(index)


class Subset(ImageDataset):
    """The images of `dataset` at `indices`, with their labels and captions."""

    def __init__(self, dataset: ImageDataset, indices: np.ndarray) -> None:
        require(len(indices), f"None of the images in {dataset.name} can be read.")
        labels = None if dataset.labels is None else dataset.labels[indices]
        super().__init__(dataset.name, labels, dataset.class_names)
        self.dataset = dataset
        self.indices = indices
        self.is_sequential = dataset.is_sequential
        self._logged_messages = dataset._logged_messages  # Two subsets must not log the same message.

    @cached_property
    def caption_cells(self) -> Sequence[Any]:
        cells = self.dataset.caption_cells
        return [cells[index] for index in self.indices] if cells else ()

    def __len__(self) -> int:
        return len(self.indices)

    def load_image(self, index: int) -> Image.Image:
        return self.dataset.load_image(self.indices[index])

    def compute_digest(self) -> bytes:
        return self.dataset.compute_digest() + self.indices.astype("<i8").tobytes()


class FixedSizeImages(ImageDataset):
    """Images of one size with integer labels. Without `class_names`, a class is named by its label."""

    def __init__(
        self, name: str, count: int, labels: np.ndarray | None, class_names: Sequence[str] | None
    ) -> None:
        require(count, f"There are no images in {name}.")
        require(count <= MAX_IMAGE_COUNT, f"{name} has {count:,} images; the limit is {MAX_IMAGE_COUNT:,}.")
        self._count = count
        super().__init__(name, *encode_integer_labels(labels, class_names, count, name))

    @abstractmethod
    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the images at `indices` as stored: uint8 [len(indices), channels, height, width]."""

    def __len__(self) -> int:
        return self._count

    def is_grayscale(self) -> bool:
        return self.read_rows(np.array([0])).shape[1] == 1 or super().is_grayscale()

    def load_image(self, index: int) -> Image.Image:
        return to_pil_image(self.read_rows(np.array([index]))[0])

    def read_batch(self, indices: np.ndarray, image_format: ImageFormat) -> Tensor:
        size, channels = image_format.size, image_format.channels
        rows = self.read_rows(indices)
        if rows.shape[1:] != (channels, size, size):
            rows = np.stack([center_crop(to_pil_image(row), size, channels) for row in rows])
        return torch.from_numpy(rows).contiguous()


class ImageArray(FixedSizeImages):
    """Images in memory, with their classes, for any function that takes a source of images.

    Args:
        pixels: uint8 [N, 1 or 3, height, width].
        labels: Each image's integer label [N], if the images have classes.
        class_names: The name of each label. By default a class is named by its label.
        name: The dataset's name in messages.

    Raises:
        WtaflowError: If `pixels` has another dtype or shape, or `labels` does not match it.

    Example:
        >>> pixels = torch.randint(256, (100, 3, 32, 32), dtype=torch.uint8)
        >>> images = wtaflow.ImageArray(pixels, torch.arange(100) % 2, ["cat", "dog"])
    """

    def __init__(
        self,
        pixels: np.ndarray | Tensor,
        labels: np.ndarray | Tensor | None = None,
        class_names: Sequence[str] | None = None,
        *,
        name: str = "the image array",
    ) -> None:
        self.pixels = to_numpy(pixels)
        require(
            self.pixels.dtype == np.uint8 and self.pixels.ndim == 4 and self.pixels.shape[1] in (1, 3),
            f"The images in {name} must be uint8 [N, 1 or 3, height, width], "
            f"not {self.pixels.dtype} {self.pixels.shape}.",
        )
        check_size(self.pixels.shape[3], self.pixels.shape[2], f"Each image in {name}")
        super().__init__(name, len(self.pixels), None if labels is None else to_numpy(labels), class_names)

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.pixels[indices]

    def compute_digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.pixels.shape).encode())
        for image in self.pixels:
            digest.update(image.tobytes())
        return digest.digest()


def to_numpy(values: np.ndarray | Tensor) -> np.ndarray:
    """Return an array or a tensor on any device as a NumPy array."""
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
