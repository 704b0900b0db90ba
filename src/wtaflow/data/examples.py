"""The interface through which the trainer reads batches, and its implementation for images."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from wtaflow.codecs.codecs import StableDiffusionVae, load_codec
from wtaflow.core.conditioning import Conditions
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.images import ImageArray, ImageDataset
from wtaflow.data.shards import Shards
from wtaflow.errors import require
from wtaflow.runtime.devices import copy_to_device
from wtaflow.runtime.randomness import PerExampleRng, get_shuffled_indices

MAX_CACHE_BYTES = 2**30
"""A dataset that fits is decoded once, which also detects a damaged file before training starts."""


@runtime_checkable
class Examples(Protocol):
    """Training data in model space, where each batch is a pure function of its `PerExampleRng`."""

    size: int | None
    """Examples in an epoch; None for an endless stream."""

    def compute_fingerprint(self) -> str:
        """Return a short string that changes with the data, which a resumed run compares with its own."""

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Start reading the batches that will be requested next, if that saves time."""

    def load_batch(self, rng: PerExampleRng) -> tuple[Tensor, Conditions]:
        """Return model-space data [B, ...] and its conditions on `rng.device`."""


class LabelledExamples(Examples, Protocol):
    """Examples that can return their class labels alone, so that a pool can be sorted by class."""

    def get_conditions(self, rng: PerExampleRng) -> Conditions:
        """Return the labels of a batch without reading its data."""


@runtime_checkable
class PairedExamples(Examples, Protocol):
    """Examples that are each paired with one noise and code, such as a teacher's samples."""

    def get_paired_rng(self, rng: PerExampleRng) -> PerExampleRng:
        """Return the generator of the noise and code that these examples are paired with."""


class ImageExamples:
    """Images as training data: shuffled for each epoch, randomly flipped if the format says so, and encoded.

    Args:
        images: The dataset.
        class_labels: The model's label for each of the dataset's classes, or None if it takes no labels.
        image_format: The model's image size, channels and codec.

    Raises:
        WtaflowError: If shards were prepared for another format, or `images` is too large to shuffle.
    """

    def __init__(
        self, images: ImageDataset, class_labels: Sequence[int] | None, image_format: ImageFormat
    ) -> None:
        self.size: int | None = len(images)
        self.source = images
        self._fingerprint = images.compute_fingerprint()
        self._format = image_format
        classes = np.zeros(len(images), np.int64) if images.labels is None else images.labels
        self._labels = None if class_labels is None else np.asarray(class_labels, dtype=np.int64)[classes]
        if isinstance(images, Shards):
            images.check_format(image_format)
        else:
            images.log_conversion(image_format)
            if len(images) * image_format.channels * image_format.size**2 <= MAX_CACHE_BYTES:
                images = _decode_all(images, image_format)
        require(
            not images.is_sequential,
            f"{images.name} is too large to shuffle as it is. Run wtaflow prepare on it.",
        )
        self._images = images
        # Cached, so that replacing the VAE's files does not affect a running job.
        self._get_codec = cache(partial(load_codec, image_format))
        self._reader = ThreadPoolExecutor(1)
        self._prefetched: dict[PerExampleRng, Future[Tensor]] = {}

    def compute_fingerprint(self) -> str:
        """Return the images' fingerprint."""
        return self._fingerprint

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Start reading these batches, so that files are decoded while the device works."""
        for rng in upcoming:
            if rng not in self._prefetched and not isinstance(self._images, ImageArray):
                self._prefetched[rng] = self._reader.submit(self._read_rows, rng)

    @torch.no_grad()
    def load_batch(self, rng: PerExampleRng) -> tuple[Tensor, Tensor | None]:
        """Return encoded images [B, channels, side, side] and any labels [B], on `rng.device`."""
        stored = (self._prefetched.pop(rng, None) or self._reader.submit(self._read_rows, rng)).result()
        stored = copy_to_device(stored, rng.device)
        codec = self._get_codec(rng.device)
        is_mirrored = rng.uniform("mirror") < 0.5 if self._format.mirror else None
        if isinstance(codec, StableDiffusionVae) and stored.is_floating_point():
            orientation = 0 if is_mirrored is None else is_mirrored.long()
            data = codec.sample_latents(
                stored[torch.arange(len(stored), device=rng.device), orientation], rng
            )
        else:
            if is_mirrored is not None:
                stored = torch.where(is_mirrored[:, None, None, None], stored.flip(-1), stored)
            data = codec.encode(stored, rng)
        return data, self.get_conditions(rng)

    def get_conditions(self, rng: PerExampleRng) -> Tensor | None:
        """Return the labels of a batch, without reading its images."""
        if self._labels is None:
            return None
        return copy_to_device(
            torch.from_numpy(self._labels[get_shuffled_indices(rng, len(self._images))]), rng.device
        )

    def _read_rows(self, rng: PerExampleRng) -> Tensor:
        """Return the examples' pixels, or their prepared moments."""
        indices = get_shuffled_indices(rng, len(self._images))
        if isinstance(self._images, Shards):
            return torch.from_numpy(self._images.read_rows(indices))
        return self._images.read_batch(indices, self._format)


def _decode_all(images: ImageDataset, image_format: ImageFormat) -> ImageArray:
    side = image_format.size
    pixels = torch.empty(len(images), image_format.channels, side, side, dtype=torch.uint8)
    for rows, batch in zip(pixels.split(256), images.iter_batches(image_format, 256), strict=True):
        rows.copy_(batch)
    return ImageArray(pixels)
