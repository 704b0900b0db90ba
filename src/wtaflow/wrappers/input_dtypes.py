"""The dtypes in which a wrapped module gets its inputs. The time t is always passed unrounded."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wtaflow.runtime.precision import get_matmul_dtype

MATMUL_LAYERS = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase)
NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase, nn.PReLU)


def get_weight_dtypes(module: nn.Module) -> set[torch.dtype]:
    """Return the floating-point dtypes of the weights, without those of LoRAs and of 8-bit storage."""
    return {
        weight.dtype
        for name, weight in module.named_parameters()
        if weight.is_floating_point() and weight.itemsize > 1 and ".lora_" not in name
    }


def add_input_casts(module: nn.Module) -> None:
    """Make PyTorch's own layers in `module` cast their inputs to the dtype of their weights.

    They would otherwise raise an error. So a float32 input keeps its precision through the module's own
    arithmetic, such as a sinusoidal embedding of t, until it reaches a 16-bit layer.
    """
    for name, layer in module.named_modules():
        if (
            isinstance(layer, MATMUL_LAYERS + NORM_LAYERS)
            and type(layer).forward.__module__.startswith("torch.nn.")  # A subclass may do its own casts.
            and ".lora_" not in name
            and _cast_layer_inputs not in layer._forward_pre_hooks.values()
        ):
            layer.register_forward_pre_hook(_cast_layer_inputs, with_kwargs=True)


def suspend_bfloat16_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context without bfloat16 autocast, which rejects some operations on float16 tensors."""
    is_bfloat16 = get_matmul_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, enabled=False) if is_bfloat16 else nullcontext()


def cast_if_floating(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return floating-point `values` in `dtype`, and any others unchanged."""
    return values.to(dtype) if values.is_floating_point() else values


def _cast_layer_inputs(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    weight = next(layer.parameters(), None)
    if weight is None or weight.itemsize == 1:
        return None
    accepts_16_bits = isinstance(layer, NORM_LAYERS) or torch.is_autocast_enabled(weight.device.type)
    if weight.dtype == torch.float32 and accepts_16_bits:
        return None
    return tree_map_only(Tensor, lambda values: cast_if_floating(values, weight.dtype), (args, kwargs))
