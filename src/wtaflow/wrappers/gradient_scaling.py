"""Loss scaling inside the backward pass of a float16 module, so that the caller needs no `GradScaler`.

The gradient of a mean over a batch is below float16's smallest normal number, 6e-5. It is multiplied by a
power of two where it enters the module's autograd graph, and divided again on every edge that leaves it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wtaflow.errors import require

MAX_SCALED_ELEMENT = 1.0
MAX_SCALED_NORM = 64.0
"""With both limits, sums over positions and examples stay far below float16's largest number, 65,504."""
MAX_SCALE_EXPONENT = 60


def run_with_gradient_scaling(forward: Callable[[], Tensor]) -> Tensor:
    """Return `forward()` in float32, with a backward pass that is scaled against float16 underflow.

    All gradients outside that pass, including those of the weights, have their true values.

    Raises:
        WtaflowError: If `forward` uses reentrant activation checkpointing, whose graph omits the weights.
    """
    torch.clear_autocast_cache()  # A cached cast would be a node shared by passes with different scales.
    first_sequence_number = torch.autograd._get_sequence_nr()
    output = forward().to(torch.float32, copy=True)
    torch.clear_autocast_cache()
    if output.requires_grad:
        scaler = _GradientScaler()
        output.register_hook(scaler.scale_gradient)
        for node, indices in _find_outgoing_edges(output.grad_fn, first_sequence_number):
            node.register_hook(partial(scaler.unscale_gradients, indices))
    return output


class _GradientScaler:
    """The scale of one pass. It stays on the device, so the host never waits for it."""

    def __init__(self) -> None:
        self._scale: Tensor | float = 1.0

    def scale_gradient(self, gradient: Tensor) -> Tensor:
        magnitudes = gradient.detach().abs().nan_to_num(nan=0, posinf=0)
        size = torch.maximum(magnitudes.max() / MAX_SCALED_ELEMENT, magnitudes.norm() / MAX_SCALED_NORM)
        self._scale = (-size.log2()).floor().clamp(max=MAX_SCALE_EXPONENT).exp2()
        return gradient * self._scale

    def unscale_gradients(self, indices: Sequence[int], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        return tuple(
            gradient / self._scale if index in indices and gradient is not None else gradient
            for index, gradient in enumerate(gradients)
        )


def _find_outgoing_edges(root: Any, first_sequence_number: int) -> Iterator[tuple[Any, list[int]]]:
    """Yield each node of one pass with the indices of its edges to leaves or to nodes of earlier work."""
    pending = [root]
    visited = {root}
    while pending:
        node = pending.pop()
        require(
            node.name() != "CheckpointFunctionBackward",
            "A float16 module cannot train with reentrant checkpointing. Pass use_reentrant=False.",
        )
        indices = []
        for index, (target, _) in enumerate(node.next_functions):
            if target is None or target in visited:
                continue
            if hasattr(target, "variable") or target._sequence_nr() < first_sequence_number:
                indices.append(index)
            else:
                visited.add(target)
                pending.append(target)
        if indices:
            yield node, indices
