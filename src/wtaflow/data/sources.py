"""Choosing the dataset class for a source of images."""

import logging
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from wtaflow.assets import IMAGES
from wtaflow.data.archives import ImageArchive
from wtaflow.data.arrays import TorchDatasetImages, open_array_file, to_channels_first
from wtaflow.data.directories import METADATA_NAMES, ImageDirectory, scan_directory
from wtaflow.data.images import ImageArray, ImageDataset, to_numpy
from wtaflow.data.lists import ImageList
from wtaflow.data.parquet import SPLITS, ParquetImages
from wtaflow.data.shards import MANIFEST, Shards
from wtaflow.data.tars import TarImages
from wtaflow.errors import WtaflowError, require

ImageSource = ImageDataset | Tensor | np.ndarray | Dataset[Any] | str | Path
SHARDED_FORMATS = {".parquet": ParquetImages, ".tar": TarImages}

log = logging.getLogger(__name__)


def is_embedded(source: object) -> bool:
    """Return whether `source` names one of the image datasets that come with the package."""
    return isinstance(source, str) and source in IMAGES


def open_images(source: ImageSource) -> ImageDataset:
    """Return the images of a path, an array, a PyTorch dataset, or the embedded "demo" or "demo-reference".

    Raises:
        WtaflowError: If there are none, or the source is damaged or ambiguous.
    """
    if isinstance(source, ImageDataset):
        return source
    if isinstance(source, Tensor | np.ndarray):
        return ImageArray(to_channels_first(to_numpy(source), "The array"))
    if not isinstance(source, str | Path):
        return TorchDatasetImages(source)
    if is_embedded(source):
        return ImageArchive(IMAGES[str(source)], str(source))
    path = Path(source).expanduser()
    if (path / MANIFEST).is_file():
        return Shards(path)
    # A directory of shards, one shard, or a pattern such as train-*.parquet.
    candidates = path.iterdir() if path.is_dir() else [path] if path.exists() else path.parent.glob(path.name)
    files = sorted(file for file in candidates if not file.name.startswith("."))
    for suffix, dataset_class in SHARDED_FORMATS.items():
        if shards := [file for file in files if file.suffix.lower() == suffix]:
            require(
                not path.is_dir() or not scan_directory(path)[0],
                f"{path} holds both images and {suffix} files. Move one kind away.",
            )
            return dataset_class(str(path), shards)
    require(path.exists(), f"There are no images at {path}. The embedded sets are {' and '.join(IMAGES)}.")
    return _open_directory(path, files) if path.is_dir() else _open_file(path)


def open_training_images(source: ImageSource) -> ImageDataset:
    """Return a source's images, or raise `WtaflowError` if only some have a class directory."""
    images = open_images(source)
    if isinstance(images, ImageDirectory) and images.unlabeled_files:
        raise WtaflowError(
            f"{images.name} has images in subdirectories, and some outside any: "
            f"'{images.unlabeled_files[0]}'. Put every image in a class's subdirectory, or none."
        )
    return images


def _open_directory(directory: Path, entries: list[Path]) -> ImageDataset:
    lists = [entry.name for entry in entries if entry.name.lower() in METADATA_NAMES]
    if lists:  # Hugging Face's ImageFolder layout, whose labels would otherwise be lost.
        return _open_lists(directory, lists)
    idx_files = [entry.name for entry in entries if re.search(r"idx3-ubyte", entry.name)]
    require(not idx_files, f"{directory} holds IDX files. Name the one to use: {', '.join(idx_files)}.")
    images, lists = scan_directory(directory)
    top_names = sorted({file.partition("/")[0] for file in (*images, *lists)})
    if top_names and all(name.lower() in SPLITS for name in top_names):
        split = next((name for name in top_names if name.lower() == "train"), top_names[0])
        require(
            len(top_names) == 1,
            f"{directory} holds the splits {', '.join(top_names)}, which are not classes. "
            f"Name one, as in {directory / split}.",
        )
        if lists or all(file.count("/") > 1 for file in images):
            return open_images(directory / split)
    list_prefixes = tuple(name[: name.rfind("/") + 1] for name in lists)
    if lists and all(file.startswith(list_prefixes) for file in images):
        return _open_lists(directory, lists)
    if lists:
        log.warning("%s is ignored, since only some images have a metadata file.", directory / lists[0])
    return ImageDirectory(directory, images)


def _open_lists(directory: Path, lists: list[str]) -> ImageList:
    for first, second in pairwise(lists):
        require(
            Path(first).parent != Path(second).parent,
            f"{directory} has both {first} and {second}. Name the one to use.",
        )
    return ImageList(str(directory / lists[0] if len(lists) == 1 else directory), directory, lists)


def _open_file(path: Path) -> ImageDataset:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return ImageArchive(path, str(path))
    if suffix in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson"):
        return ImageList(str(path), path.parent, [path.name])
    if suffix == ".npy" or re.search(r"idx\d?([-.]ubyte)?(\.gz)?$", path.name.lower()):
        return open_array_file(path)
    raise WtaflowError(
        f"{path} is not a directory, a list, or a parquet, uncompressed tar, IDX, .npy or .npz file."
    )
