"""Distinguish stored samples in model space from stored images."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor


def has_float_samples(samples: object) -> bool:
    """Return whether these are floats, alone or with conditions, in memory or in a NumPy file.

    A file that cannot be read counts as images, whose reader reports the error.
    """
    if isinstance(samples, Tensor):
        return samples.is_floating_point()
    if isinstance(samples, np.ndarray):
        return samples.dtype.kind == "f"
    if isinstance(samples, tuple):
        return bool(samples) and has_float_samples(samples[0])
    if not isinstance(samples, str | Path):
        return isinstance(samples, Mapping)
    path = Path(samples).expanduser()
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        if path.suffix.lower() == ".npy":
            return has_float_samples(np.load(path, mmap_mode="r"))
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:  # Only headers are read: images may be gigabytes.
                names = archive.namelist()
                if "data.npy" in names or len(names) == 1:
                    with archive.open("data.npy" if "data.npy" in names else names[0]) as member:
                        np.lib.format.read_magic(member)
                        return np.lib.format.read_array_header_1_0(member)[2].kind == "f"
    return False
