"""Frozen layers that use less device memory: their weights are in 8 bits, on the host, or both.

diffusers' own hooks for that change a weight in place after each forward pass, which corrupts the backward
pass, and they would offload a trainable LoRA. These layers make a temporary copy for each use instead.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CompactLayer(nn.Module):
    """The base class of the compact layers.

    Attributes:
        compute_type: The dtype that the weights are cast to for each use.
        stays_on_host: Whether the weights stay where they are when the network is moved.
    """

    weight: Any
    bias: Any
    compute_type: torch.dtype
    stays_on_host: bool

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self if self.stays_on_host else super()._apply(fn, recurse)

    def _load_weights(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        def load_weight(weight: Tensor) -> Tensor:
            return weight.to(x.device).to(self.compute_type)  # Casting last transfers fewer bytes.

        return load_weight(self.weight), None if self.bias is None else load_weight(self.bias)


class CompactLinear(CompactLayer, nn.Linear):
    """A frozen `nn.Linear` that copies and casts its weights for each use."""

    def forward(self, x: Tensor) -> Tensor:
        """Return what `nn.Linear` would."""
        return F.linear(x, *self._load_weights(x))


class CompactConv2d(CompactLayer, nn.Conv2d):
    """A frozen `nn.Conv2d` that copies and casts its weights for each use."""

    def forward(self, x: Tensor) -> Tensor:
        """Return what `nn.Conv2d` would."""
        return self._conv_forward(x, *self._load_weights(x))


COMPACT_CLASSES: dict[type, type] = {nn.Linear: CompactLinear, nn.Conv2d: CompactConv2d}


def convert_to_compact(layer: Any, compute_type: torch.dtype, *, stays_on_host: bool) -> None:
    """Convert a layer whose class is in `COMPACT_CLASSES` in place, keeping its parameter names."""
    if stays_on_host:
        layer.cpu()
    layer.__class__ = COMPACT_CLASSES[type(layer)]
    layer.compute_type = compute_type
    layer.stays_on_host = stays_on_host


def get_host_weights(module: nn.Module) -> set[Tensor]:
    """Return the weights of a module that stay on the host when it is moved."""
    layers = (layer for layer in module.modules() if isinstance(layer, CompactLayer) and layer.stays_on_host)
    return {weight for layer in layers for weight in layer.parameters()}
