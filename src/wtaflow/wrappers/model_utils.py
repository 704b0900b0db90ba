"""Operations on a `FlowModel` that differ between wrapped and built-in backbones."""

import copy
from collections.abc import Mapping

from torch import Tensor

from wtaflow.core.conditioning import Conditions, flatten_with_paths
from wtaflow.core.model import FlowModel
from wtaflow.errors import require
from wtaflow.wrappers.validation import check_wrapping
from wtaflow.wrappers.wrapped import UserObjects, WrappedBackbone, copy_with_shared_weights


def register_batch(model: FlowModel, x: Tensor, labels: Conditions, *, checks_new_shape: bool = True) -> None:
    """Validate a batch against `model`. A wrapped model records the batch's shape as its sample shape.

    A model that was wrapped without an example is validated on its first batch. With `checks_new_shape`,
    it is validated again whenever the shape changes, which synchronises with the device.

    Raises:
        WtaflowError: If the network cannot run on this batch.
    """
    backbone = model.backbone
    shape = tuple(x.shape[1:])
    require(backbone.accepts_shape(shape), f"The model takes examples of {backbone.shape}, not {shape}.")
    if isinstance(backbone, WrappedBackbone):
        costs = {}
        lacks_conditions = backbone.config.takes_conditions and labels is None
        if not backbone.config.macs_per_value:
            costs = check_wrapping(backbone, backbone.config.sites, x, labels)
        elif lacks_conditions or (checks_new_shape and shape != backbone.shape):
            check_wrapping(backbone, backbone.config.sites, x, labels)
        backbone.record_batch(costs, shape, labels)


def require_named_conditions(model: FlowModel, labels: Conditions) -> None:
    """Raise `WtaflowError` if training data lacks a condition that `wrap` named in `padding` or `null`."""
    if not isinstance(backbone := model.backbone, WrappedBackbone):
        return
    conditions = flatten_with_paths(labels)
    null_paths = flatten_with_paths(backbone.null_conditions) if isinstance(labels, Mapping) else {}
    arguments = dict.fromkeys(null_paths, "null")
    if backbone.config.padding is not None:
        arguments[backbone.config.padding] = "padding"
    for path, argument in arguments.items():
        require(
            path in conditions,
            f"{argument} names the condition '{path}', and the data has {', '.join(conditions) or 'none'}.",
        )


def copy_for_training(model: FlowModel) -> FlowModel:
    """Return a float32 copy to train. A wrapped model's copy shares the weights that stay frozen."""
    if isinstance(model.backbone, WrappedBackbone):
        trainable = copy_with_shared_weights(model)
        trainable.conditioner = model.conditioner and copy.deepcopy(model.conditioner).requires_grad_()
        return trainable
    return copy.deepcopy(model).float().requires_grad_()


def get_user_objects(model: FlowModel) -> UserObjects | None:
    """Return the user's objects that loading a wrapped model needs, or None for a built-in backbone."""
    if not isinstance(backbone := model.backbone, WrappedBackbone):
        return None
    return UserObjects(backbone.module, backbone.custom_call, backbone.null_conditions)
