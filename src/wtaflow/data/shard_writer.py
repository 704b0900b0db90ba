"""Writing the files of prepared shards, one batch of images at a time."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from wtaflow.codecs.codecs import StableDiffusionVae, load_codec
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.images import ImageDataset
from wtaflow.data.shards import get_shard_paths
from wtaflow.errors import DamagedImageError
from wtaflow.storage.files import write_atomically
from wtaflow.storage.tensor_files import write_array

MAX_BATCH_SIZE = 64
MAX_BATCH_PIXELS = 2**26


class ShardWriter:
    """Crops and encodes images into shards, which its methods identify by index.

    Args:
        images: The dataset.
        captions: Each image's caption, or None to store none.
        directory: The output directory.
        image_format: What the shards hold: pixels, or a VAE's moments.
        shard_size: The number of images in a shard.
        device: The device on which a VAE runs.
        skip_damaged: Skip an unreadable image, instead of raising `DamagedImageError`.
    """

    def __init__(
        self,
        images: ImageDataset,
        captions: Sequence[str] | None,
        directory: Path,
        image_format: ImageFormat,
        shard_size: int,
        device: torch.device,
        skip_damaged: bool,
    ) -> None:
        self.images = images
        self.directory = directory
        self.shard_count = math.ceil(len(images) / shard_size)
        self.skipped: dict[int, str] = {}
        """The error message of each skipped image, by its index."""
        self._captions = captions
        self._format = image_format
        self._shard_size = shard_size
        self._device = device
        self._skip_damaged = skip_damaged
        self._codec = load_codec(image_format, device)

    def get_indices(self, shard: int) -> np.ndarray:
        """Return the dataset indices of a shard's images, including damaged ones."""
        return np.arange(shard * self._shard_size, min((shard + 1) * self._shard_size, len(self.images)))

    def list_missing_shards(self) -> list[int]:
        """Return the shards that have not been written."""
        shards = range(self.shard_count)
        return [shard for shard in shards if not get_shard_paths(self.directory, shard).data.exists()]

    def write_shard(self, shard: int) -> None:
        """Write a shard atomically: its data file appears last."""
        paths = get_shard_paths(self.directory, shard)
        with write_atomically(paths.data) as temporary_path:
            _write_batches(temporary_path, self.encode_batches(shard))
            indices = self._drop_skipped(self.get_indices(shard))
            labels = self.images.labels
            write_array(np.full(len(indices), -1) if labels is None else labels[indices], paths.labels)
            self.write_captions(shard)

    def write_captions(self, shard: int) -> None:
        """Write the captions, if any, of a shard whose images have been encoded."""
        if self._captions is not None:
            captions = [self._captions[index] for index in self._drop_skipped(self.get_indices(shard))]
            with write_atomically(get_shard_paths(self.directory, shard).captions) as temporary_path:
                temporary_path.write_text(json.dumps(captions))

    @torch.no_grad()
    def encode_batches(self, shard: int) -> Iterator[np.ndarray]:
        """Yield a shard's pixels or moments in batches, and record damaged images in `skipped`."""
        indices = self.get_indices(shard)
        batch_size = min(MAX_BATCH_SIZE, max(1, MAX_BATCH_PIXELS // self._format.size**2))
        for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
            try:
                rows = self.images.read_batch(batch, self._format)
            except DamagedImageError:
                if not self._skip_damaged:
                    raise
                self.skipped |= self.images.find_damaged_images(batch)
                if not len(batch := self._drop_skipped(batch)):
                    continue
                rows = self.images.read_batch(batch, self._format)
            if isinstance(self._codec, StableDiffusionVae):  # Both orientations, so that flips stay random.
                pixels = rows.to(self._device)
                rows = torch.stack(
                    [self._codec.encode_moments(view) for view in (pixels, pixels.flip(-1))], dim=1
                )
            yield rows.cpu().numpy()

    def _drop_skipped(self, indices: np.ndarray) -> np.ndarray:
        return indices[~np.isin(indices, list(self.skipped))]


def _write_batches(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Stream one `.npy` array. NumPy pads the header, so the row count can be updated in place."""
    header = np.lib.format.header_data_from_array_1_0(np.empty(0))
    with path.open("wb") as file:
        for batch in map(np.ascontiguousarray, batches):
            count = header["shape"][0] + len(batch)
            header = np.lib.format.header_data_from_array_1_0(batch) | {"shape": (count, *batch.shape[1:])}
            if not file.tell():
                np.lib.format.write_array_header_1_0(file, header)
            file.write(batch.data)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
