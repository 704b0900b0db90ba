"""Groups of related examples, such as episodes: their ids, and whether the network takes their key."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from wtaflow.core.batches import to_conditions, unwrap_labels
from wtaflow.core.conditioning import Conditions, flatten_with_paths, list_condition_tensors
from wtaflow.core.group_keys import accepts_keyword, is_group_key
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, require
from wtaflow.wrappers.validation import measure_site_shapes
from wtaflow.wrappers.wrapped import WrappedBackbone


def encode_group_ids(values: Any, row_count: int) -> Tensor:
    """Return ids [row_count] from 0 upwards, which are equal where the numbers or strings `values` are.

    Raises:
        WtaflowError: If `values` does not have `row_count` rows.
    """
    (rows,) = list_condition_tensors(to_conditions({"group_by": values}))
    require(
        rows.shape[:1] == (row_count,),
        f"group_by must be a key, or one id for each of {row_count} examples; got shape {tuple(rows.shape)}.",
    )
    return rows.cpu().reshape(row_count, -1).unique(dim=0, return_inverse=True)[1]


def find_group_ids(conditions: Conditions, group_by: str | None) -> Tensor | None:
    """Return the group ids under the path `group_by` or else a default key, or None if there is no such key.

    Of several default keys, the one with the fewest groups is used, as it separates the most examples.
    """
    candidates = [
        encode_group_ids(values, len(values))
        for path, values in flatten_with_paths(conditions).items()
        if (is_group_key(path) if group_by is None else path == group_by)
    ]
    return min(candidates, key=lambda ids: int(ids.max()), default=None)


def remove_group_keys(
    model: FlowModel, data: Tensor, conditions: Conditions, group_by: str | None
) -> Conditions:
    """Return the conditions of `data` without the group keys that the model's network does not take."""
    paths = {path for path in flatten_with_paths(conditions) if path == group_by or is_group_key(path)}
    if not paths or not isinstance(conditions, Mapping):
        return conditions
    backbone = model.backbone
    if not isinstance(backbone, WrappedBackbone):
        return _remove_paths(conditions, paths)
    if backbone.custom_call is None and backbone.config.network_config is None:
        unnamed = {path for path in paths if not accepts_keyword(backbone.module, path.partition("/")[0])}
        conditions = _remove_paths(conditions, unnamed)
        paths = {path for path in paths - unnamed if "/" in path}
    # No signature says which keys a `call` forwards, or which ones the network reads from a nested dict.
    if paths and not _can_run(backbone, data, conditions):
        return _remove_paths(conditions, paths)
    return conditions


def _can_run(backbone: WrappedBackbone, data: Tensor, conditions: Conditions) -> bool:
    try:
        measure_site_shapes(backbone, {}, data, conditions)
    except WtaflowError:
        return False
    return True


def _remove_paths(conditions: Any, paths: Collection[str]) -> Any:
    def prune_dict(nested: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for key, value in nested.items():
            if not isinstance(value, Mapping):
                if f"{prefix}{key}" not in paths:
                    kept[key] = value
            elif inner := prune_dict(value, f"{prefix}{key}/"):
                kept[key] = inner
        return kept

    return unwrap_labels(prune_dict(conditions, "")) if paths else conditions
