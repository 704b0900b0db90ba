"""Files of float data and of conditions: `.npy`, `.npz`, `.safetensors` and `.pt`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from wtaflow.core.batches import to_conditions, unwrap_labels
from wtaflow.core.conditioning import Conditions
from wtaflow.data.tensor_datasets import check_memory_limit
from wtaflow.errors import WtaflowError, require

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt")
UNNAMED_KEY = "arr_0"
"""The key under which `np.savez` stores a positional array."""


def is_tensor_file(source: object) -> bool:
    """Return whether `source` is a path with a tensor file's suffix."""
    return isinstance(source, str | Path) and Path(source).suffix.lower() in SUFFIXES


def read_arrays(path: Path) -> Any:
    """Return a file's one array, whatever its name, or else all that the file holds."""
    content = _read_file(path)
    return next(iter(content.values())) if isinstance(content, Mapping) and len(content) == 1 else content


def read_conditions(path: str | Path) -> Conditions:
    """Return the conditions in an `.npy`, `.npz`, `.safetensors` or `.pt` file that holds no data.

    An array without a name, or one named "labels" that is alone, is returned as a tensor. Other named
    arrays become a dict. In an `.npz` or `.safetensors` file, a name such as "obs/state" nests it.

    Raises:
        WtaflowError: If the file is missing, damaged or too large, or holds anything but conditions.
    """
    content = _read_file(Path(path).expanduser())
    return to_conditions(unwrap_labels(content) if isinstance(content, Mapping) else content)


def _read_file(path: Path) -> Any:
    require(is_tensor_file(path), f"{path} is not a file of tensors, which ends in {', '.join(SUFFIXES)}.")
    require(path.is_file(), f"There is no file at {path}.")
    check_memory_limit(path.stat().st_size, path)
    try:
        match path.suffix.lower():
            case ".npy":
                return np.array(np.lib.format.open_memmap(path, "r"))  # Mapping validates the header.
            case ".npz":
                return _read_npz(path)
            case ".safetensors":
                return _unflatten_keys(load_file(path), path)
            case _:
                return torch.load(path, map_location="cpu", weights_only=True)
    except (WtaflowError, PermissionError):
        raise
    except Exception as error:  # Unpickling a corrupt file can raise any type.
        raise WtaflowError(
            f"{path} is damaged, or holds pickled objects, which could run code and are refused."
        ) from error


def _read_npz(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        check_memory_limit(sum(member.file_size for member in archive.infolist()), path)
    with np.load(path, allow_pickle=False) as arrays:
        return arrays[UNNAMED_KEY] if arrays.files == [UNNAMED_KEY] else _unflatten_keys(arrays, path)


def _unflatten_keys(flat: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """These formats are flat, so a key such as "obs/state" denotes a nested dict."""
    nested: dict[str, Any] = {}
    for name in sorted(flat):
        *parents, key = name.split("/")
        inner = nested
        for parent in parents:
            inner = inner.setdefault(parent, {})
            require(
                isinstance(inner, dict), f"In {path}, '{parent}' is both an array and a part of '{name}'."
            )
        inner[key] = flat[name]
    return nested
