"""The dataset fingerprints that runs, sweeps and shards of format version 1 stored.

They sample the content and so miss some edits. They only identify stored jobs, and must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from torch import nn

from wtaflow.data.archives import ImageArchive
from wtaflow.data.arrays import TorchDatasetImages
from wtaflow.data.directories import ImageFiles
from wtaflow.data.examples import Examples, ImageExamples
from wtaflow.data.images import ImageDataset, Subset
from wtaflow.data.parquet import ParquetImages
from wtaflow.data.shards import Shards
from wtaflow.data.tars import TarImages
from wtaflow.errors import DamagedImageError, import_extra

SAMPLED_FILE_COUNT = 100
SAMPLED_ITEM_COUNT = 16


def compute_images_fingerprint(images: ImageDataset) -> str:
    """Return the version-1 fingerprint of `images`, or "" if version 1 could not have read them."""
    if isinstance(images, Shards):  # Version-1 shards keep their fingerprint.
        return images.compute_fingerprint()
    try:
        return images.hash_with_labels(_compute_digest(images))
    except (OSError, DamagedImageError):
        return ""


def compute_examples_fingerprint(examples: Examples) -> str:
    """Return the `data` entry that a version-1 run on `examples` stored."""
    if isinstance(examples, ImageExamples):
        return compute_images_fingerprint(examples.source)
    # Captioned examples belong to a higher layer, so they call `compute_captioned_fingerprint` themselves.
    return getattr(examples, "version_1_fingerprint", examples.compute_fingerprint)()


def compute_captioned_fingerprint(
    images: ImageDataset, image_size: int, pipeline_name: str, vae: nn.Module, encoders: Sequence[nn.Module]
) -> str:
    """Return the version-1 fingerprint of captioned images with a pipeline's VAE and text encoders."""
    cells = images.caption_cells
    if isinstance(images, ParquetImages):  # Version 1 took the first of a list, even if it was empty.
        captions = [str(next(iter(cell), "") if isinstance(cell, list) else cell or "") for cell in cells]
    else:  # It kept byte-order marks and a list's brackets.
        captions = [str(cell).strip() for cell in cells]
    source = _hash_leading_weights(repr((compute_images_fingerprint(images), image_size)), vae)
    text = repr((source, _hash_leading_weights(pipeline_name, *encoders), captions))
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _hash_leading_weights(name: str, *modules: nn.Module) -> str:
    digest = hashlib.sha256(name.encode())
    for key, tensor in (item for module in modules for item in module.state_dict().items()):
        if "pooler" not in key:  # An unused pooler may be randomly initialized.
            digest.update(tensor.flatten()[:16].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _compute_digest(images: ImageDataset) -> bytes:
    match images:
        case Subset():
            return _compute_digest(images.dataset) + images.indices.astype("<i8").tobytes()
        case ImageArchive():
            return images.compute_crc_digest()
        case ImageFiles(root=root, files=files):
            sizes = np.array([(root / file).stat().st_size for file in files], "<i8")
            digest = hashlib.sha256(ascii(files).encode() + sizes.tobytes())
            for file in files[:: max(1, len(files) // SAMPLED_FILE_COUNT)]:
                digest.update((root / file).read_bytes())
            return digest.digest()
        case TarImages():
            layout = ascii([member[1:] for member in images.members])
            return hashlib.sha256(layout.encode() + images.read_encoded_image(0)).digest()
        case ParquetImages():
            layout = ""
            for metadata in map(import_extra("pyarrow.parquet", "data").read_metadata, images.paths):
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                layout += repr([group.total_byte_size for group in groups])
            return hashlib.sha256(layout.encode()).digest() + images.read_encoded_image(0)
        case TorchDatasetImages():
            indices = np.linspace(0, len(images) - 1, SAMPLED_ITEM_COUNT).astype(int)
            pixels = b"".join(images.load_image(index).tobytes() for index in indices)
            return hashlib.sha256(str(len(images)).encode() + pixels).digest()
    return images.compute_digest()
