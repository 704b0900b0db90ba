"""Dropout masks for a wrapped network that depend on the example, and not on its microbatch or process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from wtaflow.runtime.randomness import KeyedRng, PerExampleRng, use_seed

MASK_DIMENSIONS = {F.dropout: None, F.dropout1d: 2, F.dropout2d: 2, F.dropout3d: 2}
"""The number of leading dimensions that each function's mask has. None means all."""
ATTENTION_DROPOUT_ARGUMENTS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
"""The index of each function's `dropout_p` argument."""


@contextmanager
def use_per_example_dropout(rng: PerExampleRng) -> Iterator[None]:
    """Give each example that `rng` indexes its own masks, in the enclosed forward and backward passes.

    Dropout inside fused attention cannot be given a mask, and is disabled. The network's other random
    numbers follow the seed, and so resume exactly, but depend on how the batch is split.
    """
    with use_seed(hash((rng.seed, rng.start)) % 2**63, rng.device), _PerExampleDropoutMode(rng):
        yield


class _PerExampleDropoutMode(TorchFunctionMode):
    def __init__(self, rng: PerExampleRng) -> None:
        super().__init__()
        keys = torch.arange(rng.start, rng.start + rng.count, device=rng.device)
        self._rng = KeyedRng(rng.seed, 0, rng.count, rng.device, keys)
        self._layer_indices: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_dropout = func in MASK_DIMENSIONS and kwargs["training"] and 0 < kwargs["p"] < 1
        if is_dropout and self._is_batched(args[0]):
            shape = args[0].shape[: MASK_DIMENSIONS[func]]
            uniform = self._sample_uniform(shape).view(*shape, *[1] * (args[0].ndim - len(shape)))
            is_kept = uniform >= kwargs["p"]
            return (Tensor.mul_ if kwargs["inplace"] else Tensor.mul)(args[0], is_kept).div_(1 - kwargs["p"])
        if func is Tensor.bernoulli_ and len(args) == 2 and self._is_batched(args[0]):  # Stochastic depth
            return args[0].copy_(self._sample_uniform(args[0].shape) < args[1])
        if (index := ATTENTION_DROPOUT_ARGUMENTS.get(func)) is not None:  # Its mask depends on the batch.
            if len(args) > index:
                args = (*args[:index], 0.0, *args[index + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)

    def _is_batched(self, values: Tensor) -> bool:
        return values.ndim > 0 and len(values) % self._rng.count == 0

    def _sample_uniform(self, shape: torch.Size) -> Tensor:
        # Checkpointing restores PyTorch's generator, so a recomputed layer samples the same key.
        layer_key = int(torch.randint(2**62, (), device="cpu"))
        layer = self._layer_indices.setdefault(layer_key, len(self._layer_indices))
        return self._rng.uniform(f"dropout {layer}", math.prod(shape) // self._rng.count).view(shape)
