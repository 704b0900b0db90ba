"""Inspecting and copying modules that diffusers has offloaded, cast layerwise, fused or given a LoRA."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from wtaflow.errors import require
from wtaflow.runtime.modules import alias_parameter

FUSED_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
"""The layers that `fuse_qkv_projections` adds to an attention, with the layers that each concatenates."""
HOOK_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook")
"""The attributes that hold accelerate's and diffusers' offloading, casting and caching hooks."""


def find_fused_layers(network: nn.Module) -> dict[str, list[str]]:
    """Return the name of each layer that `fuse_qkv_projections` has added, with the names of its sources."""
    names = (name.rpartition(".") for name, _ in network.named_modules())
    return {
        f"{attention}.{last}": [f"{attention}.{part}" for part in FUSED_PROJECTIONS[last]]
        for attention, _, last in names
        if last in FUSED_PROJECTIONS
    }


def list_peft_layers(network: nn.Module) -> list[Any]:
    """Return the layers that peft has wrapped with a LoRA or another adapter."""
    return [layer for layer in network.modules() if hasattr(layer, "get_base_layer")]


def is_offloaded(module: nn.Module) -> bool:
    """Return whether `module` has model, sequential or group offloading."""
    return is_offloaded_layerwise(module) or any(hasattr(layer, "_hf_hook") for layer in module.modules())


def is_offloaded_layerwise(module: nn.Module) -> bool:
    """Return whether `module` has sequential or group offloading."""
    is_sequential = hasattr(module, "_hf_hook") and any(weight.is_meta for weight in module.parameters())
    return is_sequential or any(_find_group_offload_hooks(module))


def get_materialized_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's state dict, with offloaded values in place of meta tensors.

    Raises:
        WtaflowError: If the weights are offloaded to disk.
    """
    weights = module.state_dict(keep_vars=True)
    offloaded = {name: _get_weights_map(module, name) for name, weight in weights.items() if weight.is_meta}
    require(
        all(isinstance(store.dataset, dict) for store in offloaded.values())
        and not any(hook.config.offload_to_disk_path for hook in _find_group_offload_hooks(module)),
        f"The weights of this {type(module).__name__} are offloaded to disk or by a device map, where "
        "wtaflow cannot access them. Load it again, and offload it with enable_model_cpu_offload().",
    )
    return weights | {name: store[name.rpartition(".")[2]] for name, store in offloaded.items()}


def copy_without_hooks(module: Any) -> Any:
    """Return a copy that shares the module's weights, without offloading, casting or caching hooks.

    Moving, casting or freezing the copy does not affect the original.
    """
    weights = get_materialized_weights(module)
    memo: dict[int, Any] = {}
    for name, weight in module.state_dict(keep_vars=True).items():
        values = weights[name].to(weight.dtype)  # accelerate casts an offloaded weight only as it fetches it.
        if not isinstance(weight, nn.Parameter):
            memo[id(weight)] = values
        else:
            memo[id(weight)] = nn.Parameter(values, False) if weight.is_meta else alias_parameter(weight)
    memo |= {id(vars(layer)[name]): None for layer, name in _find_hook_attributes(module)}
    clone = copy.deepcopy(module, memo)
    for layer, name in list(_find_hook_attributes(clone)):
        del vars(layer)[name]
    return clone


def _find_hook_attributes(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for layer in module.modules():
        for name, value in vars(layer).items():
            if name in HOOK_ATTRIBUTES or getattr(value, "_accelerate_added_attribute", False):
                yield layer, name


def _find_group_offload_hooks(module: nn.Module) -> Iterator[Any]:
    registries: Any = (
        layer._diffusers_hook for layer in module.modules() if "_diffusers_hook" in vars(layer)
    )
    return filter(None, (registry.get_hook("group_offloading") for registry in registries))


def _get_weights_map(module: nn.Module, weight_name: str) -> Any:
    """Return accelerate's mapping of offloaded weights for the layer that owns `weight_name`."""
    hook = getattr(module.get_submodule(weight_name.rpartition(".")[0]), "_hf_hook", None)
    offloaded = [
        part.weights_map for part in getattr(hook, "hooks", [hook]) if getattr(part, "offload", False)
    ]
    require(offloaded, f"This {type(module).__name__} has no values for its weight {weight_name}.")
    return offloaded[0]
