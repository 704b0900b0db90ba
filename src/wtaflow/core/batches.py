"""Splitting a user's batch into its data and its conditions."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtaflow.core.conditioning import (
    LABELS_KEY,
    Conditions,
    Leaf,
    get_row_counts,
    map_with_paths,
    validate_leaf,
)
from wtaflow.errors import WtaflowError, require

DATA_KEY = "data"
"""The key of the data in a dict, unless the model names another as its target."""


def split_batch(batch: Any, target: str | None = None) -> tuple[Tensor, Conditions]:
    """Return a batch's data [B, ...] and its conditions.

    Args:
        batch: Floats [B, ...], a pair of those and their conditions, or a dict that holds both.
        target: The key of the data in a dict. If the dict has no such key, it is "data".

    Raises:
        WtaflowError: If the data cannot be identified or is not floating-point, or a condition has an
            unsupported type or another number of rows.
    """
    if isinstance(batch, tuple):
        require(
            len(batch) in (1, 2),
            f"A tuple of {len(batch)} does not say which part is the data. Pass (data, conditions).",
        )
    data, conditions = (*batch, None)[:2] if isinstance(batch, tuple) else (batch, None)
    if isinstance(data, Mapping):
        require(
            conditions is None, "A dict holds the data and its conditions, so it takes no others beside it."
        )
        data, conditions = _split_dict(data, target)
    if isinstance(data, np.ndarray) and data.dtype.kind == "f":
        data = torch.as_tensor(data)
    if not (isinstance(data, Tensor) and data.is_floating_point() and data.ndim > 1):
        raise WtaflowError(f"The data must be floats [N, ...] in model space, not {_describe_value(data)}.")
    conditions = to_conditions(conditions)
    require(
        get_row_counts(conditions) <= {len(data)},
        f"There must be one label for each example: each condition needs {len(data)} rows, as the data has.",
    )
    return data, conditions


def to_conditions(values: Any) -> Conditions:
    """Return conditions in which arrays and lists of numbers have become tensors, and strings a list.

    Raises:
        WtaflowError: If a leaf has another type, or strings are not in a dict.
    """
    conditions = map_with_paths(_to_leaf, values)
    require(not isinstance(conditions, list), "Strings need a name, as in {'task': strings}.")
    return conditions


def unwrap_labels(named: Mapping[str, Any]) -> Any:
    """Return `named` as conditions: None if it is empty, and class labels if its only key is "labels"."""
    return named[LABELS_KEY] if set(named) == {LABELS_KEY} else dict(named) or None


def _split_dict(batch: Mapping[str, Any], target: str | None) -> tuple[Any, Any]:
    key = next((key for key in (target, DATA_KEY) if key is not None and key in batch), None)
    if key is None:
        raise WtaflowError(
            f"There is no '{target or DATA_KEY}' among {', '.join(map(str, batch)) or 'the keys'}. "
            "Name the key that holds the data, with wrap(..., target=KEY)."
        )
    return batch[key], unwrap_labels({name: value for name, value in batch.items() if name != key})


def _to_leaf(path: str, value: Any) -> Leaf:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, np.ndarray | list | tuple | range):
        with suppress(TypeError, ValueError, RuntimeError):  # The elements are not numbers.
            return torch.as_tensor(value)
    leaf = validate_leaf(path, value)
    return leaf if isinstance(leaf, Tensor) else list(leaf)


def _describe_value(data: Any) -> str:
    if isinstance(data, Tensor | np.ndarray):
        return f"{data.dtype} of shape {tuple(data.shape)}"
    return f"a {type(data).__name__}"
