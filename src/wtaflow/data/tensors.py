"""Examples of any shape that are already in model space: points, sequences, actions, latents."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wtaflow.core.batches import split_batch
from wtaflow.core.conditioning import Conditions, flatten_with_paths, map_conditions, map_tensors
from wtaflow.core.model import FlowModel
from wtaflow.data.tensor_datasets import is_dataset, read_dataset
from wtaflow.data.tensor_files import read_arrays
from wtaflow.data.tensor_groups import find_group_ids, remove_group_keys
from wtaflow.errors import require
from wtaflow.runtime.devices import copy_to_device
from wtaflow.runtime.randomness import PerExampleRng, get_shuffled_indices

TensorSource = Tensor | np.ndarray | tuple[Any, ...] | Mapping[str, Any] | Dataset[Any] | str | Path
"""What `open_tensors` opens."""


def open_tensors(
    source: "TensorSource | TensorExamples", model: FlowModel | None = None, group_by: str | None = None
) -> "TensorExamples":
    """Read examples that are already in model space into memory.

    Args:
        source: Floats [N, ...], a pair of those and their conditions, or a dict of both. Or a map-style
            `Dataset` whose items are one example in any of those forms, or an `.npy`, `.npz`,
            `.safetensors` or `.pt` file.
        model: The model that they are for. Its `target` is the key of the data in a dict, which is
            otherwise "data". The positions in its padding mask are set to zero, and group keys that
            its network does not take are removed from the conditions.
        group_by: The path of the condition that gives the result's `group_ids`, if the source has it. By
            default that is "episode_index" or one of its usual spellings.

    Raises:
        WtaflowError: If the source is of another kind, too large or damaged, does not say which part is
            the data, or has data that is not finite floats.
    """
    group_ids = None
    if isinstance(source, TensorExamples):
        group_ids = source.group_ids if group_by is None else None
        source = (source.data, source.conditions)
    elif isinstance(source, str | Path):
        source = read_arrays(Path(source).expanduser())
    elif is_dataset(source):
        source = read_dataset(source)
    data, conditions = split_batch(source, None if model is None else model.backbone.target)
    examples = TensorExamples(
        (data if model is None else model.backbone.zero_padded_values(data, conditions), conditions)
    )
    examples.group_ids = find_group_ids(conditions, group_by) if group_ids is None else group_ids
    if model is not None:
        examples.conditions = remove_group_keys(model, examples.data, examples.conditions, group_by)
    return examples


class TensorExamples:
    """Examples in the CPU's memory, from floats [N, ...] or a pair of those and their conditions.

    Attributes:
        data: The examples [N, ...], in float32.
        conditions: Their conditions, with a row for each.
        group_ids: [N], equal for the examples of one group such as an episode, or None without groups.

    Raises:
        WtaflowError: If the data is empty or not finite floats, or a condition has another number of rows.
    """

    def __init__(self, source: Any) -> None:
        data, conditions = split_batch(source)
        self.data = data.detach().cpu().float()
        self.conditions = map_tensors(lambda values: values.detach().cpu(), conditions)
        self.group_ids: Tensor | None = None
        self.size: int | None = len(data)
        require(len(data) and self.data.isfinite().all(), "The data is empty, or not all finite.")

    def select_subset(self, indices: Sequence[int] | np.ndarray | Tensor) -> "TensorExamples":
        """Return the examples at these indices, in that order, with their conditions."""
        rows = torch.as_tensor(indices, dtype=torch.long, device="cpu")
        selected = TensorExamples(
            (self.data[rows], map_conditions(lambda values: values[rows], self.conditions))
        )
        selected.group_ids = None if self.group_ids is None else self.group_ids[rows]
        return selected

    def compute_fingerprint(self) -> str:
        """Return 16 hex digits that change with any value of the data or the conditions."""
        digest = hashlib.sha256()
        for name, values in [("data", self.data), *sorted(flatten_with_paths(self.conditions).items())]:
            if isinstance(values, Tensor):
                digest.update(repr((name, values.shape)).encode())
                digest.update(values.contiguous().view(torch.uint8).numpy().data)
            else:
                digest.update(ascii((name, list(map(str, values)))).encode())
        return digest.hexdigest()[:16]

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Do nothing: the data is already in memory."""

    def load_batch(self, rng: PerExampleRng) -> tuple[Tensor, Conditions]:
        """Return the examples [B, ...] that `rng` selects, and their conditions, on `rng.device`."""
        rows = get_shuffled_indices(rng, len(self.data))
        return copy_to_device(self.data[rows], rng.device), self.get_conditions(rng)

    def get_conditions(self, rng: PerExampleRng) -> Conditions:
        """Return only the conditions of the examples that `rng` selects, on `rng.device`."""
        rows = get_shuffled_indices(rng, len(self.data))
        conditions = map_conditions(lambda values: values[rows], self.conditions)
        return map_tensors(lambda values: copy_to_device(values, rng.device), conditions)
