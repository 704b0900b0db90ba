"""What a backbone is conditioned on: an example's conditions, and the offsets c_φ(z) of a code z."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from wtaflow.errors import WtaflowError

Offsets = Mapping[str, Tensor]
"""[batch, width] for each site of a backbone. Empty when the code is off.

To score n candidates of each example, there are n consecutive rows per example.
"""
Conditions = Tensor | Mapping[str, Any] | None
"""Labels or another tensor with a row for each example, a dict of leaves and of nested dicts, or None."""
Leaf = Tensor | Sequence[str]
"""One condition of a batch: a tensor with a row for each example, or a list with a string for each."""

LABELS_KEY = "labels"
"""The path of conditions that are one tensor. In a dict, a path is the keys joined by "/"."""


def map_with_paths(function: Callable[[str, Any], Any], nested: Any, prefix: str = "") -> Any:
    """Return nested dicts in which each value of `nested` is replaced by `function(path, value)`."""
    # PyTorch's pytree would treat other mappings, such as a tokenizer's output, as leaves.
    if isinstance(nested, Mapping):
        return {key: map_with_paths(function, value, f"{prefix}{key}/") for key, value in nested.items()}
    if nested is None and not prefix:
        return None
    return function(prefix.removesuffix("/") or LABELS_KEY, nested)


def flatten_with_paths(nested: Any) -> dict[str, Any]:
    """Return the values in nested dicts, of any type, keyed by paths such as "obs/state"."""
    flat: dict[str, Any] = {}
    map_with_paths(flat.__setitem__, nested)
    return flat


def validate_leaf(path: str, value: Any) -> Leaf:
    """Return `value` if it is a tensor or a list of strings, and otherwise raise `WtaflowError`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return value
    raise WtaflowError(
        f"The condition '{path}' is of type {type(value).__name__}. A condition must be a tensor with a row "
        "for each example, a list with a string for each, or a dict of those."
    )


def map_conditions(function: Callable[[Tensor], Tensor], conditions: Conditions) -> Conditions:
    """Return `conditions` with `function`, which may select, repeat or move rows, applied to each leaf.

    Strings stay a plain list: `function` is applied to a CPU tensor of their indices.
    """

    def map_leaf(path: str, value: Any) -> Leaf:
        if isinstance(value, list | tuple):  # Validate only the selected rows, as there may be millions.
            indices = function(torch.arange(len(value), device="cpu")).tolist()
            return validate_leaf(path, [value[index] for index in indices])
        return function(cast(Tensor, validate_leaf(path, value)))

    return map_with_paths(map_leaf, conditions)


def map_tensors(function: Callable[[Tensor], Tensor], conditions: Conditions) -> Conditions:
    """Return `conditions` with `function` applied to each tensor. Strings stay as they are."""
    return map_with_paths(lambda _, leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, conditions)


def flatten_to_tensors(conditions: Conditions) -> dict[str, Tensor]:
    """Return every leaf by its path, as a tensor with a row for each example.

    Strings become integers on the CPU, which are equal where the strings of that one leaf are equal.
    """

    def to_tensor(leaf: Leaf) -> Tensor:
        if isinstance(leaf, Tensor):
            return leaf
        ids = {string: index for index, string in enumerate(sorted(set(leaf)))}
        return torch.tensor([ids[string] for string in leaf], dtype=torch.long, device="cpu")

    return {
        path: to_tensor(validate_leaf(path, value)) for path, value in flatten_with_paths(conditions).items()
    }


def list_condition_tensors(conditions: Conditions) -> list[Tensor]:
    """Return the `leaves` of `conditions` without their paths."""
    return list(flatten_to_tensors(conditions).values())


def get_row_counts(conditions: Conditions) -> set[int]:
    """Return the distinct row counts of the leaves of `conditions`. A valid batch has at most one."""
    return {len(values) if values.ndim else 0 for values in list_condition_tensors(conditions)}


def repeat_for_candidates(shared: Tensor, *per_candidate: Tensor) -> Tensor:
    """Repeat each example's row for its candidates, if `per_candidate` has more rows than `shared`."""
    copies = per_candidate[0].shape[0] // shared.shape[0] if per_candidate else 1
    return shared.repeat_interleave(copies, dim=0) if copies > 1 else shared


class Pathway(nn.Module):
    """An embedding of the code, then the offsets of all its sites from one matrix product."""

    def __init__(self, embedding: nn.Module, projection: nn.Module, sites: Mapping[str, int]) -> None:
        super().__init__()
        self.embedding = embedding
        self.projection = projection
        self.sites = dict(sites)


class Conditioner(nn.Module):
    """Maps a code of dimension `dim` to an offset for each site of a backbone, through its `pathways`."""

    def __init__(self, dim: int, variant: str, pathways: Sequence[Pathway]) -> None:
        super().__init__()
        self.dim = dim
        self.variant = variant
        self.pathways = cast(Sequence[Pathway], nn.ModuleList(pathways))

    def forward(self, code: Tensor, scale: float = 1.0) -> Offsets:
        """Return the offsets for `code` [B, dim], times λ = `scale` (Eq. 6). λ never scales the code."""
        return self.project_embeddings(self.embed_code(code), scale)

    def embed_code(self, code: Tensor) -> list[Tensor]:
        """Return each pathway's embedding [..., width] of `code` [..., dim]."""
        return [pathway.embedding(code) for pathway in self.pathways]

    def project_embeddings(self, embeddings: Sequence[Tensor], scale: float = 1.0) -> Offsets:
        """Return the offsets, which are an affine function of the pathways' `embeddings`, times `scale`."""
        offsets: dict[str, Tensor] = {}
        for pathway, embedding in zip(self.pathways, embeddings, strict=True):
            # In float32, because adding a small offset to a 16-bit activation would round it away.
            joined = pathway.projection(embedding).float()
            if scale != 1:
                joined = scale * joined
            offsets.update(zip(pathway.sites, joined.split([*pathway.sites.values()], -1), strict=True))
        return offsets


def build_embedding_pathway(dim: int, width: int, sites: Mapping[str, int]) -> Pathway:
    """Return a pathway whose embedding is itself the offset (Eq. 10 and 13). `sites` gives their widths."""
    return Pathway(_build_code_embedding(dim, width, sum(sites.values())), nn.Identity(), sites)


def build_modulation_pathway(dim: int, width: int, sites: Mapping[str, int]) -> Pathway:
    """Return a parallel AdaLN pathway (Eq. 9 and 12) to `sites`, which gives each one's width.

    The embedding starts at zero and the projection does not, so that gradients reach the embedding.
    """
    embedding = _build_code_embedding(dim, width, width).append(nn.SiLU())
    projection = nn.Linear(width, sum(sites.values()))
    nn.init.zeros_(projection.bias)
    # Each site is its own layer in the paper, and Xavier's bound depends on the layer's size.
    for rows in projection.weight.detach().split(list(sites.values())):
        nn.init.xavier_uniform_(rows)
    return Pathway(embedding, projection, sites)


def _build_code_embedding(dim: int, width: int, outputs: int) -> nn.Sequential:
    """Return the code embedding of Eq. 8, whose output is initially zero."""
    first = nn.Linear(dim, width)
    second = nn.Linear(width, outputs)
    nn.init.normal_(first.weight, std=0.02)
    for parameter in (first.bias, second.weight, second.bias):
        nn.init.zeros_(parameter)
    return nn.Sequential(first, nn.SiLU(), second)
