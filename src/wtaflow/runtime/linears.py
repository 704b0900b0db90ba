"""Faster linear layers for passes that train no weights: cast once, or quantized to 8 bits.

No module is replaced: `substitute_weights` swaps the layers' weights within a context.
"""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.stateless import _reparametrize_module

from wtaflow.runtime.compact_layers import CompactLayer
from wtaflow.runtime.eight_bit import EightBitLinear, Kernel


def substitute_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Return a context in which `model` uses `weights` in place of its parameters of the same names."""
    # The context behind `torch.func.functional_call`, which itself covers only one forward pass.
    return _reparametrize_module(model, dict(weights))


def find_plain_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Return a module's linear layers by name, except compact, sharded or parametrized ones."""
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    return {
        name: layer
        for name, layer in layers.items()
        if type(layer.weight) is nn.Parameter and not isinstance(layer, CompactLayer)
    }


def freeze_linear_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the linear layers' weights by name, detached and cast for the current autocast.

    A compiled block would otherwise cast its weights in every call, and compute their gradients in a probe.
    """
    weights = {}
    for name, layer in find_plain_linears(model).items():
        weight = layer.weight.detach()
        device_type = weight.device.type
        if torch.is_autocast_enabled(device_type) and weight.dtype != torch.get_autocast_dtype(device_type):
            product = CastLinear(weight.to(torch.get_autocast_dtype(device_type)))
            weight = PreparedWeight.from_weight(weight, product)
        weights[f"{name}.weight"] = weight
        if layer.bias is not None:
            weights[f"{name}.bias"] = layer.bias.detach()
    return weights


def quantize_linear_weights(
    model: nn.Module, layers: Collection[nn.Linear], kernel: Kernel
) -> dict[str, Tensor]:
    """Return weights by name that make `layers`, which are in `model`, multiply in 8 bits."""
    return {
        f"{name}.weight": PreparedWeight.from_weight(
            layer.weight.detach(), EightBitLinear(layer.weight, kernel)
        )
        for name, layer in find_plain_linears(model).items()
        if layer in layers
    }


class CastLinear:
    """A linear layer's product, on a weight that already has autocast's dtype."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return [..., outputs] for `x` of [..., inputs]."""
        return F.linear(x, self.weight, bias)


class PreparedWeight(Tensor):
    """A weight that makes `F.linear` use a faster product, and is a plain tensor in any other operation."""

    product: CastLinear | EightBitLinear

    @classmethod
    def from_weight(cls, weight: Tensor, product: CastLinear | EightBitLinear) -> "PreparedWeight":
        """Return `weight`, sharing its memory, with `product` attached."""
        prepared = weight.as_subclass(cls)
        prepared.product = product
        return prepared

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear and len(args) == 3 and isinstance(args[1], cls):
                x, weight, bias = args
                if torch.is_autocast_enabled(x.device.type):
                    return weight.product(x, bias).to(torch.get_autocast_dtype(x.device.type))
                # Code that has disabled autocast, as the screen does, needs the uncast weight.
                if isinstance(weight.product, EightBitLinear):
                    return weight.product(x, bias).to(x.dtype)
            return func(*args, **kwargs or {})
