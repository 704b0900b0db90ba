"""Prepared data: shards of pixels, or of a VAE's posterior moments."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from wtaflow.codecs.codecs import is_vae
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.array_files import memmap_npy
from wtaflow.data.images import FixedSizeImages
from wtaflow.data.preprocessing import COLOR_NAMES
from wtaflow.errors import WtaflowError, require
from wtaflow.migrations.model import MovedPath
from wtaflow.migrations.shards import get_version_1_digest, upgrade_version_1
from wtaflow.storage.digests import compute_files_digest, compute_path_digest
from wtaflow.storage.records import Record, RecordFormat

MANIFEST = "shards.json"
SHARDS_FORMAT = RecordFormat("wtaflow-shards", (upgrade_version_1,))


class ShardPaths(NamedTuple):
    """The files of one shard. The data is written last, so a shard that has it is complete."""

    data: Path
    labels: Path
    captions: Path


def get_shard_format(image_format: ImageFormat) -> ImageFormat:
    """Return the shard format for a model. RAE's latents are larger than its images, so it gets pixels."""
    pixels = ImageFormat(size=image_format.size, channels=image_format.channels)
    return replace(pixels, codec=image_format.codec) if is_vae(image_format) else pixels


def get_shard_paths(directory: Path, index: int) -> ShardPaths:
    """Return the files of the shard with this index, whether or not they exist."""
    names = (f"shard-{index:05d}.npy", f"labels-{index:05d}.npy", f"captions-{index:05d}.json")
    return ShardPaths(*(directory / name for name in names))


def compute_vae_digest(image_format: ImageFormat) -> str | None:
    """Return a digest of the format's VAE if that is a local directory, and otherwise None."""
    is_local = is_vae(image_format) and Path(image_format.codec).is_dir()
    return compute_path_digest(Path(image_format.codec)) if is_local else None


def has_codec(manifest: Record, image_format: ImageFormat) -> bool:
    """Return whether a manifest's shards use the format's codec. A local VAE is compared by digest."""
    stored = ImageFormat(**manifest["images"])
    if digest := manifest["codec_digest"] or compute_vae_digest(stored):
        return digest == compute_vae_digest(image_format)
    codec = image_format.codec  # Without a digest, a VAE that has moved is identified by its recorded path.
    return stored.codec == codec or (isinstance(codec, MovedPath) and stored.codec == codec.stored)


class Shards(FixedSizeImages):
    """The directory that `prepare` wrote.

    Raises:
        WtaflowError: If it is not finished, or one of its files is damaged.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._manifest = SHARDS_FORMAT.read(directory / MANIFEST)
        try:
            self.format = ImageFormat(**self._manifest["images"])
            class_names = self._manifest["class_names"]
            shard_indices = range(self._manifest["shards"])
        except (KeyError, TypeError) as error:
            raise WtaflowError(f"{directory / MANIFEST} has a missing or wrong entry: {error}") from error
        self._shards: list[ShardPaths] = []
        self._data_offsets: list[int] = []
        labels: list[np.ndarray] = []
        for index in shard_indices:
            paths = get_shard_paths(directory, index)
            require(paths.data.is_file(), f"{directory} is not finished. Run its wtaflow prepare again.")
            shard = _open_array(paths.data)
            shard_labels = np.array(_open_array(paths.labels))
            require(shard.shape[:1] == shard_labels.shape, f"{paths.data} does not match {paths.labels}.")
            if not shard.size:  # All of its images were damaged.
                continue
            if not labels:
                self._row_shape, self._dtype = shard.shape[1:], shard.dtype
            require(
                (shard.shape[1:], shard.dtype) == (self._row_shape, self._dtype) and shard.flags.c_contiguous,
                f"{paths.data} must have rows of {self._dtype} {self._row_shape} in C order.",
            )
            self._shards.append(paths)
            self._data_offsets.append(shard.offset)
            labels.append(shard_labels)
        require(labels, f"There are no images in {directory}.")
        self._starts = np.cumsum([0, *map(len, labels)])
        all_labels = np.concatenate(labels) if class_names else None
        super().__init__(str(directory), int(self._starts[-1]), all_labels, class_names)

    @cached_property
    def caption_cells(self) -> Sequence[str]:
        if not self._manifest["captions"]:
            return ()
        cells: list[str] = []
        for paths, end in zip(self._shards, self._starts[1:], strict=True):
            try:
                cells += json.loads(paths.captions.read_bytes())
            except (ValueError, TypeError, FileNotFoundError) as error:
                raise WtaflowError(_describe_damage(paths.captions)) from error
            require(len(cells) == end, _describe_damage(paths.captions))
        return cells

    def check_format(self, image_format: ImageFormat) -> None:
        """Raise `WtaflowError` unless a model of this format can use the shards. Pixels suit any codec."""
        actual = self.format
        expected = get_shard_format(image_format)
        mismatch = (
            f"{self.name} holds {_describe_format(actual)}, and this needs {_describe_format(expected)}."
        )
        require((actual.size, actual.channels) == (expected.size, expected.channels), mismatch)
        replaced = f"The VAE {expected.codec} has changed since {self.name} was prepared. Prepare it again."
        require(
            not is_vae(actual) or has_codec(self._manifest, expected),
            replaced if actual.codec == expected.codec else mismatch,
        )

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the pixels or moments at `indices`. Reading instead of mapping keeps memory use constant."""
        shards = np.searchsorted(self._starts, indices, side="right") - 1
        rows = np.empty((len(indices), *self._row_shape), self._dtype)
        for shard in np.unique(shards):
            with self._shards[shard].data.open("rb", buffering=0) as file:
                for i in np.flatnonzero(shards == shard):
                    file.seek(self._data_offsets[shard] + (indices[i] - self._starts[shard]) * rows[i].nbytes)
                    require(file.readinto(rows[i].data) == rows[i].nbytes, f"{file.name} is truncated.")
        return rows

    def load_image(self, index: int) -> Image.Image:
        require(not is_vae(self.format), f"{self.name} holds latents, and this needs images.")
        return super().load_image(index)

    def read_batch(self, indices: np.ndarray, image_format: ImageFormat) -> Tensor:
        require(not is_vae(self.format), f"{self.name} holds latents, and this needs images.")
        self.check_format(image_format)
        return super().read_batch(indices, image_format)

    def compute_digest(self) -> bytes:
        return compute_files_digest(self._directory, [paths.data.name for paths in self._shards]).encode()

    def compute_fingerprint(self) -> str:
        return self.hash_with_labels(get_version_1_digest(self._manifest, len(self)) or self.compute_digest())


def _open_array(path: Path) -> Any:
    try:
        return memmap_npy(path)
    except (WtaflowError, FileNotFoundError) as error:
        raise WtaflowError(_describe_damage(path)) from error


def _describe_damage(path: Path) -> str:
    return f"{path} is damaged. Delete its shard, and run wtaflow prepare again."


def _describe_format(image_format: ImageFormat) -> str:
    return f"{image_format.size}-pixel {COLOR_NAMES[image_format.channels]} images in {image_format.codec}"
