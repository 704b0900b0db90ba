"""Tensors that FSDP2 may have sharded over the processes."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Return whether this process holds only a shard of the tensor."""
    return hasattr(tensor, "full_tensor")


def gather_full_tensor(tensor: Any) -> Tensor:
    """Return a tensor, gathered if it is sharded. Every process must then make this call."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def distribute_tensor_like(full: Tensor, like: Any) -> Tensor:
    """Return `full` on the device of `like` or, if `like` is sharded, this process's shard of it."""
    if not is_sharded(like):
        return full.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
