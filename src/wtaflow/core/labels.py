"""Validating class labels, and replacing labels or conditions by their unconditional values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Conditions, Leaf, flatten_with_paths, map_with_paths
from wtaflow.core.flow import broadcast_per_example
from wtaflow.errors import WtaflowError, require


def check_labels(backbone: Backbone, labels: Conditions) -> None:
    """Raise `WtaflowError` unless class `labels` are 1-D and hold only classes or the null label."""
    if not isinstance(labels, Tensor) or not backbone.num_classes:
        return
    require(labels.ndim == 1, "labels must be a list, with one label for each example.")
    allowed = f"labels must be whole numbers from 0 to {backbone.num_classes - 1}"
    require(not labels.is_floating_point(), f"{allowed}.")
    is_invalid = (labels < 0) | (labels >= backbone.num_classes)
    if backbone.null_label is not None:
        is_invalid &= labels != backbone.null_label
    if is_invalid.any():
        raise WtaflowError(f"{allowed}, not {int(labels[is_invalid][0])}.")


def apply_null_conditions(backbone: Backbone, labels: Conditions, where: Tensor) -> Conditions:
    """Return `labels` with any null values of `backbone` in the rows selected by `where` [B]."""
    if isinstance(labels, Tensor) and backbone.null_label is not None:
        return labels.masked_fill(where, backbone.null_label)
    if not isinstance(labels, Mapping) or not backbone.null_conditions:
        return labels
    nulls = flatten_with_paths(backbone.null_conditions)
    require(
        nulls.keys() & flatten_with_paths(labels).keys(),
        f"The conditions lack {', '.join(nulls)}, which null names.",
    )
    return map_with_paths(
        lambda path, leaf: _replace_with_null(path, leaf, nulls[path], where) if path in nulls else leaf,
        labels,
    )


def _replace_with_null(path: str, leaf: Leaf, null: Any, where: Tensor) -> Leaf:
    if not isinstance(leaf, Tensor):
        require(isinstance(null, str), f"The null of '{path}' must be one string, as that condition is.")
        return [null if is_null else string for string, is_null in zip(leaf, where.tolist(), strict=True)]
    require(isinstance(null, Tensor), f"The null of '{path}' must be a tensor, as that condition is.")
    return torch.where(broadcast_per_example(where, leaf), null.to(leaf), leaf)
