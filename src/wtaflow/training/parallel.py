"""Applying DDP, FSDP2 and activation checkpointing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from wtaflow.objectives.loss import WinnerTakeAllLoss
from wtaflow.runtime.compact_layers import CompactLayer
from wtaflow.runtime.distributed import World


def apply_activation_checkpointing(blocks: Sequence[nn.Module]) -> None:
    """Recompute each of `blocks` in the backward pass, in place of storing its activations."""
    # PyTorch's hooks, and not its wrapper module: that would change weight names, and fail the
    # `isinstance` tests by which many networks decide how to call a block. It is slow to import.
    from torch.distributed._composable import checkpoint

    for block in blocks:
        checkpoint(block, context_fn=partial(_make_checkpoint_contexts, block))


def _make_checkpoint_contexts(block: nn.Module) -> tuple[AbstractContextManager[None], ...]:
    """Return the contexts of a block's forward pass and of its recomputation."""
    return nullcontext(), _preserve_running_statistics(block)


@contextmanager
def _preserve_running_statistics(block: nn.Module) -> Iterator[None]:
    """Let batch norms update copies of their buffers, so that a recomputed batch is not counted twice."""
    layers = (layer for layer in block.modules() if getattr(layer, "track_running_stats", False))
    originals = [(layer, dict(layer.named_buffers(recurse=False))) for layer in layers if layer.training]
    for layer, buffers in originals:
        layer._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})
    try:
        yield
    finally:
        for layer, buffers in originals:
            layer._buffers.update(buffers)


def parallelize_loss(
    loss: WinnerTakeAllLoss, world: World, device: torch.device, use_fsdp: bool
) -> nn.Module:
    """Move `loss` to `device`, apply DDP or FSDP2 if there are several processes, and return what to call."""
    world.barrier()  # Loading may take longer on one rank than the device collectives' timeout.
    if world.size == 1:
        return loss.to(device)
    return _apply_fsdp(loss, world, device) if use_fsdp else _apply_ddp(loss.to(device))


def set_gradient_sync(module: nn.Module, is_enabled: bool) -> AbstractContextManager[None]:
    """Return a context in which DDP all-reduces gradients only if `is_enabled`. FSDP2 always reduces them."""
    if isinstance(module, DistributedDataParallel) and not is_enabled:
        return module.no_sync()
    return nullcontext()


def reshard_weights(loss: Any) -> None:
    """Free the unsharded weights that FSDP2 keeps until a backward pass, before the shards are changed."""
    if hasattr(loss, "reshard"):  # Importing `FSDPModule` takes a second.
        loss.reshard()


def _apply_ddp(loss: WinnerTakeAllLoss) -> DistributedDataParallel:
    # DDP takes weights on one device only, and cannot send 8-bit floats. Each process has loaded these.
    ignored_names = [
        name
        for prefix, layer in loss.named_modules()
        if isinstance(layer, CompactLayer)
        for name, _ in layer.named_parameters(prefix)
    ]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(loss, ignored_names)
    may_have_unused = loss.profile.may_have_unused_weights
    return DistributedDataParallel(loss, gradient_as_bucket_view=True, find_unused_parameters=may_have_unused)


def _apply_fsdp(loss: WinnerTakeAllLoss, world: World, device: torch.device) -> WinnerTakeAllLoss:
    from torch.distributed.device_mesh import init_device_mesh  # These take a second to import.
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (world.size,))
    # A weight is sharded once, so blocks with tied weights are left to the root.
    use_counts = Counter(weight for _, weight in loss.model.backbone.named_parameters(remove_duplicate=False))
    units = loss.profile.get_sharding_units()
    untied = [block for block in units if all(use_counts[weight] == 1 for weight in block.parameters())]
    for module in (*untied, loss):  # Each moves to the device as it is sharded, never the whole model.
        fully_shard(module, mesh=mesh)
    for name in loss.INFERENCE_METHODS:
        register_fsdp_forward_method(loss, name)
    return loss
