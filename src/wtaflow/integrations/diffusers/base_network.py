"""The copy of a pipeline's network that `adapt` trains, optionally in float8 or offloaded to the host."""

from importlib.util import find_spec
from typing import Any

import torch

from wtaflow.config import AdapterConfig
from wtaflow.errors import import_extra, require
from wtaflow.integrations.diffusers.module_hooks import (
    copy_without_hooks,
    find_fused_layers,
    list_peft_layers,
)
from wtaflow.runtime.compact_layers import COMPACT_CLASSES, convert_to_compact
from wtaflow.wrappers.profile import find_top_level_blocks


def get_quantization_kwargs(settings: AdapterConfig, dtype: torch.dtype) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that implement `settings.quantize`, if it needs any."""
    if settings.quantize != "nf4":
        return {}
    require(find_spec("bitsandbytes"), "--quantize nf4 needs bitsandbytes. Run: pip install bitsandbytes")
    diffusers = import_extra("diffusers", "adapters")
    nf4 = diffusers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": nf4, "unet": nf4})
    return {"quantization_config": config}


def check_trainable(network: Any, settings: AdapterConfig, *, is_sharded: bool) -> None:
    """Raise `WtaflowError` if `network` cannot be post-trained with `settings`."""
    if getattr(network, "is_quantized", False):
        require(
            not (settings.trains == "all" or settings.quantize == "float8" or settings.offload or is_sharded),
            "A quantised network must stay frozen, and cannot also be cast, offloaded or sharded.",
        )
    else:
        require(
            settings.quantize != "nf4",
            "quantize='nf4' applies to a pipeline as it is loaded. Pass its directory or Hub id, or use "
            "diffusers' quantization_config.",
        )
    require(
        settings.trains == "codes" or not list_peft_layers(network),
        "The network already has a LoRA. Call pipeline.unload_lora_weights() first, after "
        "pipeline.fuse_lora() if you want to train on top of it.",
    )


def copy_network(network: Any, *, in_float8: bool, on_host: bool) -> Any:
    """Return a copy of a diffusers network that supports backpropagation, sharing weights where possible.

    Args:
        network: It may be offloaded, cast layerwise, quantised, or have fused projections.
        in_float8: Store the blocks' weights in float8, as layerwise casting does. Float8 weights stay float8.
        on_host: Leave the blocks' weights on the host when the copy is moved to a device.
    """
    compute_dtype = network.dtype
    base = copy_without_hooks(network)
    if find_fused_layers(base):
        base.unfuse_qkv_projections()
        for attention, _, layer in (name.rpartition(".") for name in find_fused_layers(base)):
            delattr(base.get_submodule(attention), layer)  # SD3 and the UNets leave them in place.
    if in_float8:
        base.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype)
        base = copy_without_hooks(base)
    # Layers outside the blocks stay unchanged, so the first weight gives the network's device and dtype.
    block_layers = {layer for block in find_top_level_blocks(base) for layer in block.modules()}
    for layer in base.modules():
        has_float8 = any(is_float8(weight) for weight in layer.parameters(recurse=False))
        if layer in block_layers and type(layer) in COMPACT_CLASSES and (has_float8 or on_host):
            convert_to_compact(layer, compute_dtype, stays_on_host=on_host)
        elif has_float8 and type(layer).__module__.startswith("torch."):  # Not a quantiser's own layer.
            layer.to(compute_dtype)
    return base


def is_float8(weight: torch.Tensor) -> bool:
    """Return whether a weight has an 8-bit floating-point dtype, as after layerwise casting."""
    return weight.is_floating_point() and weight.itemsize == 1
