"""Screened selection, a variant of the paper's objective: one gradient ranks any number of codes.

At the mean embedding ē, the gradient g of an example's loss gives each code a first-order score,
g·(e(z) − ē). That misses the curvature, so a small network corrects it, and is fitted to the audits.
"""

from collections.abc import Mapping
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.core.conditioning import Conditioner
from wtaflow.core.model import FlowModel
from wtaflow.objectives.estimated import EstimatedStrategy
from wtaflow.objectives.targets import MAX_AUDIT_CANDIDATES, Targets
from wtaflow.runtime.optimizer_state import flatten_optimizer_state, load_flat_optimizer_state
from wtaflow.runtime.randomness import CPU, PerExampleRng, use_seed

PROBE_PASSES = 2
"""The screen's cost in forward passes: its backward pass computes no weight gradients."""
CODE_CHUNK_SIZE = 64
HIDDEN_SIZE = 64
REPLAY_BUFFER_SIZE = 1024
FIT_STEPS_PER_AUDIT = 16
FIT_BATCH_SIZE = 64
FIT_LEARNING_RATE = 5e-3
SOFTMIN_BETA = 4
"""The inverse temperature of the softmin that the correction is fitted to, on standardized losses."""


class Screen(nn.Module):
    """Ranks an example's codes from the gradient of its loss, with a learned correction.

    Args:
        dim: The dimension of a code.
        seed: Initializes the weights, and the fixed codes that represent the prior.
        device: The device of the model whose codes it ranks.
    """

    anchors: Tensor
    to_direction: Tensor
    centre: Tensor
    spread: Tensor
    features: Tensor
    losses: Tensor

    def __init__(self, dim: int, seed: int, device: torch.device) -> None:
        super().__init__()
        feature_count = 2 * dim + 6
        with use_seed(seed):
            half = torch.randn(4 * max(dim, 8), dim)
            self.correction = nn.Sequential(
                nn.Linear(feature_count, HIDDEN_SIZE),
                nn.SiLU(),
                nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
                nn.SiLU(),
                nn.Linear(HIDDEN_SIZE, 1),
            )
        nn.init.zeros_(self.correction.get_parameter("4.weight"))
        # Fixed codes represent the prior, so that a code's features do not depend on the other candidates.
        self.register_buffer("anchors", torch.cat([half, -half]))
        with torch.autocast("cpu", enabled=False):
            self.register_buffer("to_direction", torch.linalg.pinv(self.anchors).T.contiguous())
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("spread", torch.ones(feature_count))
        self.register_buffer("features", torch.zeros(0))
        self.register_buffer("losses", torch.zeros(0))
        self.to(device)
        self._optimizer = torch.optim.Adam(self.parameters(), FIT_LEARNING_RATE, fused=True)

    def forward(self, features: Tensor) -> Tensor:
        """Return the corrected score [...] of codes with these features [..., width]."""
        return features[..., 0] + self.correction((features - self.centre) / self.spread)[..., 0]

    @torch.no_grad()
    def estimate_scores(self, model: FlowModel, targets: Targets, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores [B, K] that rank `codes` [B, K, dim] as their losses would, and their features.

        The scores are NaN while all the codes tie, as they do before training.
        """
        conditioner = cast(Conditioner, model.conditioner)
        disable_autocast = torch.autocast(codes.device.type, enabled=False)
        with disable_autocast:
            anchors = conditioner.embed_code(self.anchors)
        means = [embeddings.mean(0) for embeddings in anchors]
        with torch.enable_grad():
            probes = [mean.expand(len(codes), -1).requires_grad_() for mean in means]
            losses = targets.compute_losses_at(model, conditioner.project_embeddings(probes))
            gradients = torch.autograd.grad(losses.sum(), probes)

        def compute_linear_scores(embeddings: list[Tensor]) -> Tensor:
            parts = zip(embeddings, means, gradients, strict=True)
            return torch.stack([(e - mean) @ gradient[..., None] for e, mean, gradient in parts]).sum(0)

        with disable_autocast:
            anchor_scores = compute_linear_scores(anchors)[..., 0]
            scale = anchor_scores.std(dim=1, keepdim=True)
            direction = anchor_scores / scale @ self.to_direction  # The best linear fit of the scores to z.
            context = [direction, targets.t[:, None], losses[:, None].log(), (scale / losses[:, None]).log()]
            chunks = codes.split(CODE_CHUNK_SIZE, dim=1)
            scores = [compute_linear_scores(conditioner.embed_code(chunk)) for chunk in chunks]
            per_code = [codes, codes.square().mean(-1, keepdim=True), codes @ direction[..., None]]
            shared = torch.cat(context, dim=1)[:, None].expand(-1, codes.shape[1], -1)
            features = torch.cat([torch.cat(scores, dim=1) / scale[..., None], *per_code, shared], dim=-1)
            return self(features), features

    def fit_correction(self, features: Tensor, losses: Tensor) -> None:
        """Add codes' `features` and exact `losses` [B, n] to the replay buffer, and fit the correction."""
        if self.losses.shape[1:] == losses.shape[1:]:
            features = torch.cat([self.features, features])
            losses = torch.cat([self.losses, losses])
        self.features = features[-REPLAY_BUFFER_SIZE:].clone()
        self.losses = losses[-REPLAY_BUFFER_SIZE:].clone()
        deviation, self.centre = torch.std_mean(self.features, dim=(0, 1))
        self.spread = deviation.clamp(min=0.1)
        loss_std = self.losses.std(dim=1, keepdim=True).clamp(min=1e-12)
        centered_losses = self.losses - self.losses.mean(1, keepdim=True)
        probabilities = (-SOFTMIN_BETA * centered_losses / loss_std).softmax(dim=1)
        fit_step = int(next(iter(self._optimizer.state.values()), {"step": 0})["step"])
        rng = PerExampleRng(0, fit_step, FIT_STEPS_PER_AUDIT, losses.device)
        batch_indices = rng.uniform("screen", FIT_BATCH_SIZE) * len(probabilities)
        with torch.enable_grad(), torch.autocast(losses.device.type, enabled=False):
            for rows in batch_indices.long().clamp(max=len(probabilities) - 1):
                errors = F.cross_entropy(-self(self.features[rows]), probabilities[rows], reduction="none")
                (errors @ loss_std[rows, 0] / loss_std[rows].sum()).backward()
                self._optimizer.step()
                self._optimizer.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Return the weights, the replay buffer and the optimizer's state, for `from_state_dict`."""
        return self.state_dict() | flatten_optimizer_state(self._optimizer, self._get_weight_names())

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], device: torch.device) -> Self:
        """Return a screen on `device` that resumes from `state`."""
        screen = cls(state["anchors"].shape[1], 0, device)
        screen.features = torch.empty_like(state["features"], device=device)
        screen.losses = torch.empty_like(state["losses"], device=device)
        screen.load_state_dict({name: tensor for name, tensor in state.items() if "/" not in name})
        load_flat_optimizer_state(screen._optimizer, screen._get_weight_names(), state)
        return screen

    def _get_weight_names(self) -> dict[Tensor, str]:
        return {weight: str(index) for index, weight in enumerate(self.parameters())}


class ScreenedStrategy(EstimatedStrategy):
    """Ranks the codes with a `Screen`, which is fitted to the audits."""

    default_min_gain = 0.7
    _screen: Screen | None = None

    def count_forward_passes(self, candidates: int) -> float:
        if candidates < 2:
            return 0
        audit_passes = (self.count_audit_candidates(candidates) + 1) / self.config.audit_every
        shortlist_passes = self.config.shortlist if self.config.shortlist > 1 else 0
        return PROBE_PASSES + audit_passes + shortlist_passes

    def describe_objective(self, candidates: int) -> str:
        if candidates < 2:
            return super().describe_objective(candidates)
        return f"wtaflow's screened variant of the paper's objective, K = {candidates}"

    def count_audit_candidates(self, candidates: int) -> int:
        return min(MAX_AUDIT_CANDIDATES, candidates)

    @property
    def is_auditing(self) -> bool:
        return super().is_auditing or not self.is_trusted  # Until it is trusted, it is fitted at every step.

    def estimate_scores(
        self, model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int
    ) -> tuple[Tensor, Tensor]:
        if self._screen is None:
            self._screen = Screen(model.code_dim, self.seed, model.device)
        elif self._screen.anchors.device != model.device:
            self._screen = Screen.from_state(self._screen.get_state(), model.device)
        return self._screen.estimate_scores(model, targets, codes)

    def fit_estimator(self, features: Tensor, losses: Tensor) -> None:
        if self._screen is not None:
            self._screen.fit_correction(features, losses)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | ({} if self._screen is None else self._screen.get_state())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        if screen_state := {name: tensor for name, tensor in state.items() if name != "tally"}:
            self._screen = Screen.from_state(screen_state, CPU)


STRATEGY = ScreenedStrategy
