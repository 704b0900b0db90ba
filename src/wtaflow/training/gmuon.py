"""GMuon, RAEv2's optimizer for hidden matrices: Muon with the Polar Express coefficients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from wtaflow.runtime.sharding import distribute_tensor_like, gather_full_tensor

MOMENTUM = 0.95
POLAR_EXPRESS = (
    (7.89258287, -20.38301395, 13.55530615),
    (3.91148487, -2.54646359, 0.42689883),
    (3.76065796, -2.51281902, 0.43236473),
    (3.16039967, -2.14964952, 0.39963669),
    (2.19109716, -1.44166201, 0.32814649),
)
"""arXiv 2505.16932, with its safety factor of 1.05 applied."""


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each of `matrices` [count, m, n] to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if x.is_cuda:  # The polynomial is too steep for bfloat16, and float16 is slow elsewhere.
        x = x.half()
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class GMuon(torch.optim.Optimizer):
    """Muon, where a group's `matrix_count` is the number of separate matrices that each weight stacks."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "matrix_count": 1})
        self.found_inf = torch.zeros(())
        """As for PyTorch's fused optimizers: if it is 1, the step is skipped."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        is_applied = 1 - self.found_inf
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                gradient = weight.grad.nan_to_num().mul_(is_applied)
                momentum = state["momentum"].mul_(MOMENTUM**is_applied).add_(gradient)
                nesterov = gradient.add_(momentum, alpha=MOMENTUM)
                update = orthogonalize_matrices(
                    gather_full_tensor(nesterov).unflatten(0, (group["matrix_count"], -1))
                )
                # This scale gives the update AdamW's size, so that both use one learning rate.
                learning_rate = group["lr"] * 0.2 * math.sqrt(max(update.shape[1:]))
                step = distribute_tensor_like(update.flatten(0, 1) * is_applied, weight)
                weight.mul_(1 - is_applied * group["lr"] * group["weight_decay"])
                weight.sub_(step, alpha=learning_rate)
