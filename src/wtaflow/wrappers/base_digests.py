"""Digests of a frozen module's weights, by which `load` recognises the base that a model was trained on."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from wtaflow.errors import require
from wtaflow.wrappers.lora import get_lora_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
"""From the lowest precision to the highest."""
NAME_REPLACEMENTS = {".base_layer.": ".", ".base_weight": "_weight", "_orig_mod.": ""}
"""These undo what LoRA layers and `torch.compile` do to the names of weights."""


def compute_base_digests(module: nn.Module) -> dict[str, str]:
    """Return digests of the module's weights and buffers, by the name of the dtype that they are rounded to.

    A float32 module also gets the 16-bit digests, so that the same weights are recognised in 16 bits. A
    quantised or sharded module gets none, as its tensors are not comparable to the original ones.
    """
    weights = _get_base_weights(module)
    dtype_name = _find_lowest_precision(weights)
    if dtype_name is None:
        return {}
    return {name: _compute_digest(weights, name) for name in DTYPES if dtype_name in (name, "float32")}


def check_base_digests(module: nn.Module, digests: Mapping[str, str], directory: Path) -> None:
    """Raise `WtaflowError` unless `module` has the weights of `digests`, at the lower of their precisions."""
    weights = _get_base_weights(module)
    dtype_name = _find_lowest_precision(weights)
    if not digests or dtype_name is None:
        return
    compared = dtype_name if dtype_name in digests else next(iter(digests))
    require(
        _compute_digest(weights, compared) == digests[compared],
        f"The weights of module differ from those of the frozen base that {directory} was trained on. Load "
        f"the same pretrained {'float32' if 'float32' in digests else compared} weights into module first.",
    )


def _get_base_weights(module: nn.Module) -> dict[str, Tensor]:
    lora = get_lora_weights(module)
    weights = {}
    for name, weight in module.state_dict(keep_vars=True).items():
        if isinstance(weight, Tensor) and name not in lora:
            original_name = name
            for old, new in NAME_REPLACEMENTS.items():
                original_name = original_name.replace(old, new)
            weights[original_name] = weight
    return weights


def _find_lowest_precision(weights: Mapping[str, Tensor]) -> str | None:
    """Return a key of `DTYPES`, or None if a parameter is quantised or sharded."""
    parameters = [weight for weight in weights.values() if isinstance(weight, nn.Parameter)]
    if any(type(weight) is not nn.Parameter or weight.itemsize == 1 for weight in parameters):
        return None
    dtypes = {weight.dtype for weight in parameters}
    return next((name for name, dtype in DTYPES.items() if dtype in dtypes), "float32")


def _compute_digest(weights: Mapping[str, Tensor], dtype_name: str) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        values = weights[name].detach().cpu()
        if values.is_floating_point():  # Integer buffers are counters and indices.
            digest.update(values.to(DTYPES[dtype_name]).flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
