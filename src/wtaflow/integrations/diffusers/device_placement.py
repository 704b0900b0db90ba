"""Placing a pipeline or its components on a device, with offloading if they exceed its memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from wtaflow.errors import import_extra
from wtaflow.integrations.diffusers.module_hooks import is_offloaded
from wtaflow.runtime.budgets import get_total_memory
from wtaflow.wrappers.diffusers.pipelines import list_modules

MAX_WEIGHT_FRACTION = 0.8
"""The fraction of GPU memory that weights may use. The rest is reserved for activations."""


def count_weight_bytes(*modules: nn.Module) -> int:
    """Return the total size of the parameters of `modules`, in bytes."""
    return sum(weight.nbytes for module in modules for weight in module.parameters())


def place_pipeline(pipeline: Any, device: torch.device) -> None:
    """Move a pipeline to `device` if it fits, and otherwise enable the fastest offloading that fits."""
    sizes = [count_weight_bytes(module) for module in list_modules(pipeline)]
    capacity = MAX_WEIGHT_FRACTION * get_total_memory(device)
    if sum(sizes) <= capacity:
        pipeline.to(device)
    elif max(sizes) <= capacity:
        pipeline.enable_model_cpu_offload(device=device)
    else:
        pipeline.enable_sequential_cpu_offload(device=device)


@contextmanager
def place_temporarily(modules: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Within the block, run `modules` on `device`, with sequential offloading if they do not fit.

    Modules that are already offloaded are not changed.
    """
    movable = [module for module in modules if not is_offloaded(module)]
    can_fit = count_weight_bytes(*movable) <= MAX_WEIGHT_FRACTION * get_total_memory(device)
    with ExitStack() as cleanup:
        for module in movable:
            cleanup.callback(module.to, module.device)
            if can_fit:
                module.to(device)
            else:
                accelerate = import_extra("accelerate", "adapters")
                cleanup.callback(accelerate.hooks.remove_hook_from_module, module, recurse=True)
                accelerate.cpu_offload(module, device)
        yield
