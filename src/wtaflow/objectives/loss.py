"""The winner-take-all loss (Eq. 5) as the `nn.Module` that DDP and FSDP2 wrap."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from wtaflow.config import TrainingRuntimeConfig
from wtaflow.core.model import FlowModel
from wtaflow.objectives.batch import Batch, BatchLoader
from wtaflow.objectives.strategy import SelectionResult, Strategy
from wtaflow.runtime.modules import use_eval_mode
from wtaflow.runtime.precision import allow_tf32, get_autocast_context


class WinnerTakeAllLoss(nn.Module):
    """A model with its selection strategy: `select_winners` runs without gradients, and `forward` with.

    Every process must make the same calls, since FSDP2 gathers weights in each.

    Args:
        model: The model to train.
        strategy: Selects each example's noise and code.
        runtime: Its `precision` and `chunk_size` apply.
        device: The device that the model will run on.
    """

    INFERENCE_METHODS = ("plan_step", "select_winners", "compute_diagnostics", "compute_validation_losses")
    """The methods other than `forward` that run the model. Call them in one of the two contexts below."""

    def __init__(
        self, model: FlowModel, strategy: Strategy, runtime: TrainingRuntimeConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.model = model
        self.strategy = strategy
        self._device = device
        self._precision = runtime.precision
        self.profile = model.backbone.get_profile()
        with self.autocast():
            self._chunk_size = runtime.chunk_size or self.profile.get_inference_batch_size(device)

    def forward(self, winners: SelectionResult) -> Tensor:
        """Return the winners' losses [B], with gradients."""
        with self.autocast():
            return winners.compute_losses(self.model)

    def plan_step(self, loader: BatchLoader, indices: range) -> None:
        """Let the strategy read ahead in `loader`. `indices` are those of the next step's examples."""
        self.strategy.plan_step(loader, indices, self._chunk_size)

    def select_winners(self, batch: Batch) -> SelectionResult:
        """Select the noise and code of each example in `batch`."""
        return self.strategy.select_winners(self.model, batch, self._chunk_size)

    def compute_diagnostics(self, batch: Batch, winners: SelectionResult) -> dict[str, Tensor]:
        """Return metrics [B] for the log, which show whether the candidates compete."""
        return self.strategy.compute_diagnostics(self.model, batch, winners, self._chunk_size)

    def compute_validation_losses(self, batch: Batch) -> Tensor:
        """Return each example's loss [B] with its best candidate, which only divergence increases."""
        return self.strategy.compute_validation_losses(self.model, batch, self._chunk_size)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which the network runs at the run's precision."""
        return get_autocast_context(self._device, self._precision, self.profile.macs)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Run the model at the run's precision, without gradients."""
        with self.autocast(), allow_tf32(self._device), torch.no_grad():
            yield

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Run as in `inference_mode`, in eval mode and uncompiled: rare passes would not repay compiling."""
        with self.inference_mode(), torch.compiler.set_stance("force_eager"), use_eval_mode(self.model):
            yield
