"""Tensor files and state dicts: atomic writes, reads that run no code, strict loading, and digests."""

import argparse
import hashlib
import pickle
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wtaflow.errors import WtaflowError, require
from wtaflow.runtime.randomness import use_seed
from wtaflow.storage.files import write_atomically

WRAPPER_PREFIXES = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")


def write_array(array: np.ndarray, path: Path) -> None:
    """Write an `.npy` file atomically."""
    array = np.ascontiguousarray(array)
    # np.save writes through C's buffer, and reports no error if the final flush fails.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write a safetensors file atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors would leave the file readable by its owner alone.
        try:
            save_file(
                {name: tensor.detach().contiguous() for name, tensor in tensors.items()}, temporary_path
            )
        except SafetensorError as error:
            raise OSError(f"{path.name} cannot be written: {error}") from error
        temporary_path.chmod(mode)


def read_tensors(path: Path) -> dict[str, Any]:
    """Return the content of a safetensors or PyTorch file on the CPU, memory-mapped where possible.

    Raises:
        WtaflowError: If it is missing, damaged, or holds pickled classes other than argparse's Namespace.
    """
    require(path.is_file(), f"{path} is missing.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:  # The format before PyTorch 1.6 is a pickle, which cannot be mapped.
            is_legacy_format = file.read(1) == pickle.PROTO
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=not is_legacy_format)
    except pickle.UnpicklingError as error:
        raise WtaflowError(f"{path} holds pickled objects that could run code, so it is refused.") from error
    except PermissionError:
        raise
    except (SafetensorError, RuntimeError, OSError, EOFError, IndexError, struct.error) as error:
        raise WtaflowError(
            f"{path} is not a complete checkpoint. It may be truncated, or be a saved web page."
        ) from error
    require(isinstance(content, Mapping), f"{path} holds a {type(content).__name__}, not a state dict.")
    return dict(content)


def strip_wrapper_prefixes(state: Mapping[str, Any], source: Path) -> dict[str, Tensor]:
    """Return a state dict without the prefixes that DDP and torch.compile add.

    Raises:
        WtaflowError: If a value is not a tensor. The message names `source`.
    """
    require(
        all(isinstance(value, Tensor) for value in state.values()),
        f"{source} is neither a state dict nor a training file with an 'ema' or 'model' entry.",
    )
    return {WRAPPER_PREFIXES.sub("", str(name)): tensor for name, tensor in state.items()}


def get_weight_shape(weights: Mapping[str, Tensor], name: str, dimensions: int, source: Path) -> torch.Size:
    """Return one weight's shape, or raise a WtaflowError unless it exists with `dimensions` axes."""
    require(name in weights, f"The weights in {source} do not fit the model: {name} is missing.")
    require(weights[name].ndim == dimensions, f"{name} in {source} should have {dimensions} dimensions.")
    return weights[name].shape


def count_layers(weights: Mapping[str, Tensor], prefix: str) -> int:
    """Return how many layers there are under `prefix`.0, `prefix`.1 and so on, gaps included."""
    matches = (re.match(rf"{prefix}\.(\d{{1,4}})\.", name) for name in weights)
    return 1 + max((int(match[1]) for match in matches if match), default=-1)


def check_shapes(expected: Mapping[str, Sequence[int]], actual: Mapping[str, Tensor], source: Path) -> None:
    """Raise `WtaflowError` if names or shapes differ, so that a model never keeps random weights."""
    problems = [f"{name} is missing" for name in expected if name not in actual]
    problems += [f"{name} is not expected" for name in actual if name not in expected]
    problems += [
        f"{name} is {list(actual[name].shape)}, not {list(shape)}"
        for name, shape in expected.items()
        if name in actual and tuple(actual[name].shape) != tuple(shape)
    ]
    suffix = f"; and {len(problems) - 3} suffix" if len(problems) > 3 else ""
    require(not problems, f"The weights in {source} do not fit the model: {'; '.join(problems[:3])}{suffix}.")


def select_by_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def compute_weights_digest(name: str, *modules: nn.Module) -> str:
    """Return a digest of `name` and of every weight that the modules use."""
    digest = hashlib.sha256(name.encode())
    for key, tensor in (item for module in modules for item in module.state_dict().items()):
        # A pooler's dense layer is random if the checkpoint has none, and is never used.
        if "pooler.dense" not in key:
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def copy_weights(targets: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: Path) -> None:
    """Copy weights into the targets in place, so that each keeps its dtype, device and weight tying.

    Raises:
        WtaflowError: If the names or shapes differ. The message names `source`.
    """
    check_shapes({name: tensor.shape for name, tensor in targets.items()}, weights, source)
    for name, target in targets.items():
        target.copy_(weights[name])


class _SkipInitMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("normal_", "uniform_", "kaiming_uniform_", "zero_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def skip_weight_init() -> Iterator[None]:
    """Skip the random initialisation of layers whose weights are about to be loaded.

    The meta device would do, but its first use imports the compiler, which takes over a second.
    """
    with use_seed(0), _SkipInitMode():
        yield


def assign_weights(module: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    """Assign float32 copies, which outlive a mapped file, to a module that may be on the meta device."""
    check_shapes({name: tensor.shape for name, tensor in module.state_dict().items()}, weights, source)
    copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
    module.load_state_dict(copies, assign=True)
