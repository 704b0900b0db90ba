"""The trainable weights, with their optimizers and their exponential moving average (EMA)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wtaflow.config import Recipe
from wtaflow.core.model import FlowModel
from wtaflow.runtime.optimizer_state import flatten_optimizer_state, load_flat_optimizer_state
from wtaflow.runtime.sharding import distribute_tensor_like, gather_full_tensor
from wtaflow.training.gmuon import GMuon
from wtaflow.training.recipes import Schedule


def build_optimizers(model: FlowModel, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return AdamW for all weights, or AdamW and GMuon, which takes the hidden matrices."""
    matrices = dict(model.backbone.get_profile().get_hidden_matrices()) if recipe.optimizer == "gmuon" else {}
    weights = [
        weight for weight in model.backbone.parameters() if weight.requires_grad and weight not in matrices
    ]
    groups: list[dict[str, Any]] = [{"params": weights}]
    if model.conditioner is not None:
        groups.append({"params": list(model.conditioner.parameters()), "is_code": True})
    adamw = torch.optim.AdamW(groups, betas=recipe.betas, weight_decay=recipe.weight_decay, fused=True)
    if not matrices:
        return [adamw]
    groups = [{"params": [weight], "matrix_count": count} for weight, count in matrices.items()]
    return [adamw, GMuon(groups, weight_decay=recipe.weight_decay)]


class TrainedWeights:
    """Updates a model's trainable weights by `schedule`. No method waits for a GPU.

    Attributes:
        online: The trainable weights, by name. Under FSDP2 these are this process's shards.
        ema: Their EMA, likewise.
    """

    def __init__(self, model: FlowModel, schedule: Schedule) -> None:
        self.schedule = schedule
        self.online: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self.ema = {name: weight.detach().clone() for name, weight in self.online.items()}
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self._optimizers = build_optimizers(model, schedule.recipe)

    def compute_gradient_norm(self) -> Tensor:
        """Return the global norm of the gradients."""
        gradients = [weight.grad for weight in self.online.values() if weight.grad is not None]
        return gather_full_tensor(torch.nn.utils.get_total_norm(gradients))

    def apply_gradients(self, step: int, gradient_norm: Tensor, is_skipped: Tensor) -> None:
        """Take optimizer step `step` (from 0) unless the boolean `is_skipped`, and clear the gradients."""
        schedule = self.schedule
        if schedule.recipe.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(
                self.online.values(), schedule.recipe.clip_norm, gradient_norm
            )
        learning_rate = schedule.get_learning_rate(step)
        code_learning_rate = schedule.get_code_learning_rate(step)
        # Only CUDA's kernels are trusted to skip by themselves: older MPS builds ignore `found_inf`.
        if is_skipped.is_cuda or not is_skipped:
            for optimizer in self._optimizers:
                # This is how `GradScaler` makes a fused optimizer skip a step, without a device sync.
                vars(optimizer)["found_inf"] = is_skipped.float()
                for group in optimizer.param_groups:
                    group["lr"] = code_learning_rate if group.get("is_code") else learning_rate
                optimizer.step()
        for weight in self.online.values():
            weight.grad = None

    @torch.no_grad()
    def update_ema(self, step: int, is_skipped: Tensor) -> None:
        """Move the EMA towards the weights after optimizer step `step` (from 0), unless `is_skipped`."""
        fraction = ~is_skipped * (1 - self.schedule.get_ema_decay(step))
        for average, weight in zip(self.ema.values(), self.online.values(), strict=True):
            average.lerp_(weight, fraction)

    @contextmanager
    def use_ema(self) -> Iterator[None]:
        """Give the model the EMA's values within the context. They are swapped, so no memory is added."""
        self._swap_ema()
        try:
            yield
        finally:
            self._swap_ema()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the online weights and the optimizers' state, by the weights' names."""
        state = {f"weights/{name}": weight for name, weight in self.online.items()}
        for optimizer in self._optimizers:
            state |= flatten_optimizer_state(optimizer, self._names)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor], ema: Mapping[str, Tensor]) -> None:
        """Restore the `state` that `state_dict` returned, and the `ema`. Neither is sharded."""
        for name, weight in self.online.items():
            weight.copy_(distribute_tensor_like(state[f"weights/{name}"], weight))
            self.ema[name].copy_(distribute_tensor_like(ema[name], weight))
        for optimizer in self._optimizers:
            load_flat_optimizer_state(optimizer, self._names, state)

    @torch.no_grad()
    def _swap_ema(self) -> None:
        for average, weight in zip(self.ema.values(), self.online.values(), strict=True):
            original = weight.detach().clone()
            weight.copy_(average)
            average.copy_(original)
