"""`.npz` files in ADM's layout, read image by image, since 50,000 images at 256 pixels are 9.8 GB."""

import hashlib
import math
import struct
import weakref
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from wtaflow.assets import IMAGES
from wtaflow.data.array_files import (
    decompress_to_disk,
    list_array_names,
    open_npz,
    read_header,
    read_small_array,
)
from wtaflow.data.images import FixedSizeImages
from wtaflow.data.preprocessing import check_size
from wtaflow.errors import require
from wtaflow.storage.digests import compute_path_digest

ZIP_HEADER = struct.Struct("<26xHH")
"""A member's local header, which ends with the lengths of the two fields that follow it."""


class ImageArchive(FixedSizeImages):
    """The images in an `.npz` file's `arr_0`, which is uint8 [count, height, width, channels].

    Labels in `arr_1` and their `class_names` are optional.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        with open_npz(path) as archive:
            keys = list_array_names(archive)
            require("arr_0" in keys, f"{path} has no images: expected arr_0, found {sorted(keys)}.")
            labels = read_small_array(archive, "arr_1") if "arr_1" in keys else None
            class_names = read_small_array(archive, "class_names").tolist() if "class_names" in keys else None
            member = archive.getinfo("arr_0.npy")
            self._file = _open_member(path, archive, member)
            weakref.finalize(self, self._file.close)
            size = member.compress_size if member.compress_type == zipfile.ZIP_STORED else member.file_size
            shape, is_fortran, dtype = read_header(self._file, size, f"arr_0 in {path}")
        require(
            dtype == np.uint8 and not is_fortran and len(shape) >= 3 and shape[3:] in ((), (1,), (3,)),
            f"arr_0 in {path} must be uint8 [count, height, width, 1 or 3] in C order, not {dtype} {shape}.",
        )
        check_size(shape[2], shape[1], f"Each image in {name}")
        self._data_offset = self._file.tell()
        self._image_shape = (*shape[1:3], math.prod(shape[3:]))
        self._crc = member.CRC
        super().__init__(name, shape[0], labels, class_names)

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *self._image_shape), np.uint8)
        for index, image in zip(indices, images, strict=True):
            self._file.seek(self._data_offset + int(index) * image.size)
            require(self._file.readinto(image.data) == image.size, f"{self.name} is truncated.")
        return images.transpose(0, 3, 1, 2)

    def compute_digest(self) -> bytes:
        if self._path in IMAGES.values():
            return self.compute_crc_digest()
        return compute_path_digest(self._path).encode()

    def compute_crc_digest(self) -> bytes:
        """Return a digest of the shape and the archive's own CRC, which suffices for embedded datasets."""
        return hashlib.sha256(repr((self._crc, len(self), self._image_shape)).encode()).digest()


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """Return a seekable file at the member's first byte. A compressed member is decompressed to disk."""
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return decompress_to_disk(stream, member.file_size, member.compress_size, f"arr_0 in {path}")
    archive.open(member).close()  # Validates the member's local header.
    file = path.open("rb")
    file.seek(member.header_offset)
    file.seek(sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size))), 1)
    return file
