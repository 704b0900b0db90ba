"""Applying an adapter's network weights to a pipeline: a LoRA through hooks, or a full replacement."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from wtaflow.errors import require
from wtaflow.integrations.diffusers.module_hooks import (
    find_fused_layers,
    get_materialized_weights,
    list_peft_layers,
)
from wtaflow.storage.tensor_files import check_shapes
from wtaflow.wrappers.lora import get_lora_weight_names
from wtaflow.wrappers.sites import get_base_layer
from wtaflow.wrappers.wrapped import WrappedConfig

EXTRA_WEIGHTS = re.compile(r"\.(lora|lokr)_|\.to_(added_)?q?kv\.|\.processor\.|^encoder_hid_proj\.")
"""Matches the weights that LoRAs, fused projections and IP-Adapters add to a network."""
Factors = Sequence[Tensor]
"""The matrices A [rank, inputs] and B [outputs, rank] of one layer."""


class AttachedLora:
    """The LoRA that `config` describes, with the `weights` read from `source`. It may have no layers.

    It is applied by forward hooks, with its weights outside the network, so diffusers' methods that switch,
    scale, fuse, cast, offload and save LoRAs do not affect it.

    Raises:
        WtaflowError: If the weights do not match the network.
    """

    def __init__(
        self, network: nn.Module, config: WrappedConfig, weights: Mapping[str, Tensor], source: Path
    ) -> None:
        shapes: dict[str, tuple[int, int]] = {}
        for target in config.lora_targets:
            layer = get_base_layer(network, target)
            a, b = get_lora_weight_names(target)
            shapes |= {a: (config.lora_rank, layer.in_features), b: (layer.out_features, config.lora_rank)}
        check_shapes(shapes, weights, source)
        self._factors = {
            target: [weights[name].to(torch.float32, copy=True) for name in get_lora_weight_names(target)]
            for target in config.lora_targets
        }

    def find_layers(self, network: nn.Module) -> dict[str, list[str]]:
        """Return the name of each layer to hook, with the LoRA targets whose outputs it concatenates."""
        fused = find_fused_layers(network)
        layers = {name: targets for name, targets in fused.items() if targets[0] in self._factors}
        return layers | {name: [name] for name in self._factors}

    def register_hooks(self, network: nn.Module) -> list[RemovableHandle]:
        """Add the LoRA to the outputs of the network's layers, and return the hook handles."""
        return [
            get_base_layer(network, name).register_forward_hook(_LoraHook(self._factors, targets))
            for name, targets in self.find_layers(network).items()
        ]

    def move_to(self, device: torch.device) -> None:
        """Move the weights to `device`."""
        self._factors |= {name: [a.to(device), b.to(device)] for name, (a, b) in self._factors.items()}


class _LoraHook:
    """A class rather than a closure, so that a deep copy of the pipeline gets its own hooks."""

    def __init__(self, factors: Mapping[str, Factors], targets: Sequence[str]) -> None:
        self.factors = factors
        self.targets = targets

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        factors = [self.factors[name] for name in self.targets]
        x = inputs[0].to(factors[0][0].device, torch.float32)
        delta = torch.cat([F.linear(F.linear(x, a), b) for a, b in factors], dim=-1)
        return (output + delta.to(output.device)).to(output.dtype)


@torch.no_grad()
def replace_weights(network: Any, weights: Mapping[str, Tensor], source: Path) -> dict[str, Tensor]:
    """Copy `weights`, read from `source`, into a possibly offloaded `network`. Return its old weights.

    Raises:
        WtaflowError: If `weights` do not match `network`, or it is quantised or has a fused LoRA.
    """
    require(
        not getattr(network, "is_quantized", False),
        "This adapter holds all of a network's weights, which cannot replace quantised ones.",
    )
    require(
        not any(layer.merged for layer in list_peft_layers(network)),
        "This adapter holds all of the network's weights, and another LoRA is fused into them. "
        "Call pipeline.unfuse_lora() first.",
    )
    materialized = get_materialized_weights(network)
    current = {name.replace(".base_layer", ""): weight for name, weight in materialized.items()}
    targets = {name: current[name] for name in current if name in weights or not EXTRA_WEIGHTS.search(name)}
    check_shapes({name: weight.shape for name, weight in targets.items()}, weights, source)
    previous = {name: weight.detach().to("cpu", copy=True) for name, weight in targets.items()}
    for name, weight in targets.items():
        weight.copy_(weights[name])
    for layer, parts in find_fused_layers(network).items():  # Each holds copies of its sources' weights.
        for suffix in ("weight", "bias"):
            if (name := f"{layer}.{suffix}") in current and name not in weights:
                current[name].copy_(torch.cat([weights[f"{part}.{suffix}"] for part in parts]))
    return previous
