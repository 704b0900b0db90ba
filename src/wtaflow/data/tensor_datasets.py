"""Reading a map-style `Dataset` of tensors into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.runtime.randomness import use_seed

MAX_BYTES = 16 * 2**30
MAX_ITEMS = 20_000_000


def is_dataset(source: object) -> bool:
    """Return whether `source` is a collection of single examples, and not a batch."""
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    is_batch = isinstance(source, Tensor | np.ndarray | Mapping | tuple | list)
    return isinstance(source, Dataset | DataLoader) or (is_indexed and not is_batch)


def check_memory_limit(size: float, name: object) -> None:
    """Raise `WtaflowError` if `size` bytes are too many to read into memory."""
    require(
        size <= MAX_BYTES,
        f"{name} holds {size / 2**30:,.0f} GiB, and at most {MAX_BYTES // 2**30} GiB are read into memory. "
        "Give a subset, or use wta_loss in your own loop.",
    )


def read_dataset(dataset: Any) -> Any:
    """Return all the items as one batch of the same form: a tensor, a tuple or a dict.

    Raises:
        WtaflowError: If the dataset has no length, is empty or too large, or its items differ in form.
    """
    require(
        not isinstance(dataset, DataLoader), "Give the DataLoader's dataset, as wtaflow draws the batches."
    )
    require(
        hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
        "The Dataset must be map-style, with a length. For a stream, use wta_loss in your own loop.",
    )
    count = len(dataset)
    require(0 < count <= MAX_ITEMS, f"The Dataset must have from 1 to {MAX_ITEMS:,} items, not {count:,}.")
    with use_seed(0):  # Random augmentations must give every process, and a resumed run, the same data.
        first = dataset[0]
        item_bytes = sum(
            leaf.nbytes for leaf in tree_leaves(_collate_items([first])) if isinstance(leaf, Tensor)
        )
        check_memory_limit(count * item_bytes, "The Dataset")
        return _collate_items([first, *(dataset[index] for index in range(1, count))])


def _collate_items(items: Sequence[Any]) -> Any:
    if not isinstance(items[0], tuple | list):
        return _stack_values(items, "data")
    require(
        all(isinstance(item, tuple | list) and len(item) == len(items[0]) for item in items),
        "The Dataset's items differ in how many parts they have.",
    )
    parts = enumerate(zip(*items, strict=True))
    return tuple(_stack_values(values, "conditions" if index else "data") for index, values in parts)


def _stack_values(values: Sequence[Any], name: str) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        require(
            all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values),
            f"The Dataset's items differ in their keys. The first has {', '.join(map(str, first))}.",
        )
        return {key: _stack_values([value[key] for value in values], key) for key in first}
    if isinstance(first, str):
        return list(values)
    try:
        return torch.stack([torch.as_tensor(value) for value in values])
    except (TypeError, ValueError, RuntimeError) as error:
        raise WtaflowError(
            f"'{name}' must be a string, or numbers of one shape, in all the Dataset's items: "
            f"{get_first_line(error)}. Pad shorter items, and name their mask with wrap(..., padding=KEY)."
        ) from error
