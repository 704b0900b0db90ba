"""Estimates of the size and block structure of a wrapped network."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from wtaflow.core.profile import MIN_MATMUL_ROWS, Profile, count_parameters
from wtaflow.runtime.linears import find_plain_linears
from wtaflow.wrappers.diffusers.specs import get_diffusers_class_name
from wtaflow.wrappers.lora import get_lora_weights

MAX_ROW_BASED_BATCH_SIZE = 16
"""Caps the batch size that is derived from MACs per weight, which an embedding table makes too low."""


class WrappedProfile(Profile):
    """The profile of a wrapped `network`.

    Args:
        network: The user's module.
        macs: One example's multiply-accumulates, as measured by `check_wrapping`, or 0 before that.
        activations: How many floats one example keeps for the backward pass, from the same measurement.
    """

    compiles_by_default = False
    may_have_dropout = True
    may_have_unused_weights = True  # As Qwen-Image's last block has.

    def __init__(self, network: nn.Module, macs: float, activations: float) -> None:
        super().__init__(network)
        self._measured_macs = macs
        self._activations = activations

    @cached_property
    def macs(self) -> int:
        return round(self._measured_macs) or super().macs

    def estimate_activation_bytes(self, checkpointed: bool) -> int:
        return round(4 * self._activations)

    def get_inference_batch_size(self, device: torch.device) -> int:
        weights = count_parameters(self.network)
        row_based_size = int(MIN_MATMUL_ROWS * weights / self._measured_macs) if self._measured_macs else 1
        return max(super().get_inference_batch_size(device), min(row_based_size, MAX_ROW_BASED_BATCH_SIZE))

    def get_blocks(self) -> list[nn.Module]:
        """Return the repeated blocks at any depth or, if the network has none, the network itself."""
        if get_diffusers_class_name(self.network):
            return self.get_sharding_units()
        return list(dict.fromkeys(_find_blocks(self.network))) or [self.network]

    def get_sharding_units(self) -> list[nn.Module]:
        return find_top_level_blocks(self.network)

    def get_hidden_linears(self) -> list[nn.Linear]:
        """Return the linear layers of the blocks, if there are any. A LoRA's are too small for 8 bits."""
        inside = [
            layer for block in self.get_sharding_units() for layer in find_plain_linears(block).values()
        ]
        names = get_lora_weights(self.network)
        lora = {self.network.get_submodule(name.rpartition(".")[0]) for name in names}
        return [layer for layer in inside or super().get_hidden_linears() if layer not in lora]


def find_top_level_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the members of the network's top-level `ModuleList`s that have submodules.

    Other submodules may be used through methods other than `forward`, where FSDP2 gathers no weights.
    """
    lists = [child for child in network.children() if isinstance(child, nn.ModuleList)]
    members = [member for stack in lists for member in stack if not isinstance(member, nn.ModuleList)]
    return [member for member in members if list(member.children())]


def _find_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that are members of a stack, or are composite and contain no stack."""
    for child in filter(_is_composite, parent.children()):
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_callable and (_is_stack(parent) or not any(map(_is_stack, child.modules()))):
            yield child
        else:
            yield from _find_blocks(child)


def _is_stack(module: nn.Module) -> bool:
    """Return whether `module` is a container of several composite modules."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return is_container and sum(map(_is_composite, module.children())) > 1


def _is_composite(module: nn.Module) -> bool:
    """Return whether `module` has layers inside. A layer with a LoRA or a parametrisation counts as one."""
    is_single_layer = hasattr(module, "lora_A") or is_parametrized(module)
    return not is_single_layer and next(module.children(), None) is not None
