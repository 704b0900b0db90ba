"""Quantized selection: the candidates are scored with 8-bit matrix products, where those are faster."""

import logging
from functools import cache

import torch
from torch import Tensor

from wtaflow.config import SelectionConfig
from wtaflow.core.model import FlowModel
from wtaflow.errors import require
from wtaflow.objectives.estimated import EstimatedStrategy
from wtaflow.objectives.targets import Targets, score_candidates
from wtaflow.runtime import eight_bit, linears
from wtaflow.runtime.distributed import World
from wtaflow.runtime.precision import get_matmul_dtype

log = logging.getLogger(__name__)


class QuantizedStrategy(EstimatedStrategy):
    """Scores every code, with the hidden linear layers in 8 bits. The winner trains at full precision.

    Without a fast kernel, the estimate is the exact score. The audits still run, because the processes of
    a job must make the same collective calls on any hardware.
    """

    default_min_gain = 0.99

    def __init__(self, config: SelectionConfig, seed: int) -> None:
        super().__init__(config, seed)
        self._quantized_weights: dict[str, Tensor] = {}

    def describe_objective(self, candidates: int) -> str:
        return super().describe_objective(candidates) + (", scored in 8 bits" if candidates > 1 else "")

    def begin_step(self, model: FlowModel, candidates: int) -> None:
        super().begin_step(model, candidates)
        if candidates > 1 and (self.is_trusted or self.is_auditing):
            layers = set(model.backbone.get_profile().get_hidden_linears())
            require(layers, "This model has no hidden linear layers to quantize. Use another selection.")
            if kernel := eight_bit.select_kernel(model.device, get_matmul_dtype(model.device)):
                self._quantized_weights = linears.quantize_linear_weights(model, layers, kernel)
            else:
                _warn_no_fast_kernel(model.device)

    def estimate_scores(
        self, model: FlowModel, targets: Targets, codes: Tensor, chunk_size: int
    ) -> tuple[Tensor, Tensor]:
        with linears.substitute_weights(model, self._quantized_weights):
            return score_candidates(model, targets, codes, chunk_size), codes[..., :0]

    def end_step(self, world: World, batch_size: int) -> None:
        super().end_step(world, batch_size)
        self._quantized_weights = {}


@cache  # Warn once for each device.
def _warn_no_fast_kernel(device: torch.device) -> None:
    log.warning("8-bit products are no faster on this %s, so quantized selection scores exactly.", device)


STRATEGY = QuantizedStrategy
