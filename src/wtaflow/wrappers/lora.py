"""Adding and removing wtaflow's LoRA with peft, alongside any adapters that the module already has."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from wtaflow.errors import import_extra, require
from wtaflow.runtime.compact_layers import get_host_weights
from wtaflow.runtime.linears import find_plain_linears
from wtaflow.runtime.randomness import use_seed
from wtaflow.wrappers.lora_attention import (
    ADAPTER_NAME,
    INPUT_PROJECTIONS,
    add_projection_lora,
    list_input_projections,
    remove_projection_loras,
)


def find_lora_targets(module: nn.Module, sites: Sequence[str]) -> list[str]:
    """Return the names of the attention's linear layers or, if there are none, of all that are not `sites`.

    The input projections of an `nn.MultiheadAttention` count as linear layers.
    """
    names = [
        name for name, layer in module.named_modules() if isinstance(layer, nn.Linear) and name not in sites
    ]
    require(names, "trains='lora' needs a linear layer that is not a site.")
    linears = [name for name in names if re.search(r"attn|attention", name)] or names
    parents = (name.removesuffix(".out_proj") for name in linears if name.endswith(".out_proj"))
    return linears + [
        f"{parent}.{projection}"
        for parent in parents
        for projection in list_input_projections(module.get_submodule(parent))
    ]


def add_lora(module: nn.Module, targets: Sequence[str], rank: int) -> None:
    """Add a zero-initialised float32 LoRA to the layers `targets`, unless `rank` is 0 or it already exists.

    The module's other adapters stay active, and no other weight is modified.
    """
    if not rank or get_lora_weights(module):
        return
    peft = import_extra("peft", "adapters")
    from wtaflow.wrappers.lora_linear import ReadableLoraLinear

    projections = [target for target in targets if is_input_projection(module, target)]
    linears = [target for target in targets if target not in projections]
    active = {layer: list(layer.active_adapters) for layer in _find_lora_layers(module).values()}
    requires_grad = {weight: weight.requires_grad for weight in module.parameters()}
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=linears), module, ADAPTER_NAME
    )
    for layer in _find_lora_layers(module).values():
        layer.set_adapter([*active.get(layer, []), *([ADAPTER_NAME] if ADAPTER_NAME in layer.lora_A else [])])
        is_plain = type(layer) is peft.tuners.lora.Linear and find_plain_linears(layer.get_base_layer())
        if is_plain and ADAPTER_NAME in layer.lora_A:
            layer.__class__ = ReadableLoraLinear
    # The global RNG state is preserved, so that the other new weights do not depend on these.
    with use_seed(torch.initial_seed() ^ 1):
        for parent, _, name in (target.rpartition(".") for target in projections):
            add_projection_lora(module.get_submodule(parent), name, rank)
    for weight in module.parameters():
        weight.requires_grad_(requires_grad.get(weight, True))
    on_host = get_host_weights(module)
    device = next(module.parameters()).device
    for layer in _find_lora_layers(module).values():
        if not on_host.isdisjoint(layer.parameters()):  # peft has put the LoRA on the host too.
            layer.to(device)
    for weight in get_lora_weights(module).values():
        weight.data = weight.data.float()


def remove_lora(module: nn.Module) -> None:
    """Remove wtaflow's LoRA. Layers without another adapter are unwrapped, and regain their weight names."""
    if not get_lora_weights(module):
        return
    remove_projection_loras(module)
    for name, layer in _find_lora_layers(module).items():
        if ADAPTER_NAME in layer.lora_A:
            layer.delete_adapter(ADAPTER_NAME)
        if not layer.lora_A:
            module.set_submodule(name, layer.get_base_layer())
    del vars(module)["peft_config"][ADAPTER_NAME]
    if not vars(module)["peft_config"]:
        del vars(module)["peft_config"]


def is_input_projection(module: nn.Module, target: str) -> bool:
    """Return whether `target` names an input projection of an `nn.MultiheadAttention` in `module`."""
    parent, _, name = target.rpartition(".")
    return name in INPUT_PROJECTIONS and name in list_input_projections(module.get_submodule(parent))


def get_lora_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights of wtaflow's LoRA by name, without those of the module's other adapters."""
    return {name: weight for name, weight in module.named_parameters() if f".{ADAPTER_NAME}." in name}


def get_lora_weight_names(target: str) -> tuple[str, str]:
    """Return the names under which the matrices A and B of the layer `target` are stored."""
    return f"{target}.lora_A.{ADAPTER_NAME}.weight", f"{target}.lora_B.{ADAPTER_NAME}.weight"


def _find_lora_layers(module: nn.Module) -> dict[str, Any]:
    layers = ((name, layer) for name, layer in module.named_modules() if hasattr(layer, "get_base_layer"))
    return {name: layer for name, layer in layers if hasattr(layer, "lora_A")}
