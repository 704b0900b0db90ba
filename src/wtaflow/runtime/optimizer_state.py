"""An optimizer's state as a flat dict of tensors, which a safetensors file can hold."""

from collections.abc import Mapping

import torch
from torch import Tensor

from wtaflow.runtime.sharding import distribute_tensor_like

STATE_KEYS = ("step", "exp_avg", "exp_avg_sq", "momentum")


def flatten_optimizer_state(
    optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]
) -> dict[str, Tensor]:
    """Return the optimizer's state under keys such as "exp_avg/NAME", where `names` maps weights to NAME."""
    return {
        f"{key}/{names[weight]}": value
        for weight, state in optimizer.state.items()
        for key, value in state.items()
    }


def load_flat_optimizer_state(
    optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str], state: Mapping[str, Tensor]
) -> None:
    """Load a copy of a flattened state into a fused optimizer, sharding each tensor like its weight."""
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        for key in STATE_KEYS:
            if (value := state.get(f"{key}/{names[weight]}")) is not None:
                value = value.to(weight.device) if key == "step" else distribute_tensor_like(value, weight)
                optimizer.state[weight][key] = value.clone()
