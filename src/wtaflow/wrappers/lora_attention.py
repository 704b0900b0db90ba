"""LoRA on the query, key and value projections of `nn.MultiheadAttention`, which are bare parameters."""

from typing import Any

from torch import Tensor, nn

ADAPTER_NAME = "wtaflow"
INPUT_PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")
"""An attention layer has the weight of the first or, if `kdim` or `vdim` differs, those of the others."""


def add_lora_update(weight: Tensor, layer: Any) -> Tensor:
    """Return `weight` + B·A in the dtype of `weight`, with the LoRA matrices of `layer`."""
    return (weight + layer.lora_B[ADAPTER_NAME].weight @ layer.lora_A[ADAPTER_NAME].weight).to(weight.dtype)


class LoraProjection(nn.Module):
    """A frozen weight with float32 LoRA matrices, which are named and initialised as peft's are."""

    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__()
        out_features, in_features = weight.shape
        self.base_weight = weight
        self.lora_A = nn.ModuleDict({ADAPTER_NAME: nn.Linear(in_features, rank, bias=False)})
        up_projection = nn.Linear(rank, out_features, bias=False)
        nn.init.zeros_(up_projection.weight)
        self.lora_B = nn.ModuleDict({ADAPTER_NAME: up_projection})
        self.to(weight.device)


class LoraAttention(nn.MultiheadAttention):
    """An attention layer whose `in_proj_weight` and similar attributes include their LoRA updates."""

    def __getattr__(self, name: str) -> Any:
        projection: Any = vars(self).get("_modules", {}).get(name.removesuffix("_weight"))
        if name.endswith("_weight") and isinstance(projection, LoraProjection):
            return add_lora_update(projection.base_weight, projection)
        return super().__getattr__(name)


def list_input_projections(layer: nn.Module) -> list[str]:
    """Return the names of the input projections of an `nn.MultiheadAttention`. Other layers have none."""
    if type(layer) not in (nn.MultiheadAttention, LoraAttention):
        return []
    return [name for name in INPUT_PROJECTIONS if getattr(layer, f"{name}_weight") is not None]


def add_projection_lora(attention: Any, name: str, rank: int) -> None:
    """Add a LoRA to the input projection `name` of an attention layer, in place."""
    weight = getattr(attention, f"{name}_weight")
    delattr(attention, f"{name}_weight")
    attention.add_module(name, LoraProjection(weight, rank))
    attention.__class__ = LoraAttention


def remove_projection_loras(module: nn.Module) -> None:
    """Make every `LoraAttention` in `module` an `nn.MultiheadAttention` again, with its original weights."""
    attention: Any
    for attention in [layer for layer in module.modules() if isinstance(layer, LoraAttention)]:
        attention.__class__ = nn.MultiheadAttention
        for name, projection in list(attention.named_children()):
            if isinstance(projection, LoraProjection):
                delattr(attention, name)
                attention.register_parameter(f"{name}_weight", projection.base_weight)
