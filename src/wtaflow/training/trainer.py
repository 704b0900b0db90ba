"""`Trainer`: the training loop, one training step, and the state that checkpoints hold."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from wtaflow.checkpoints.run_directory import STATE_NAME, RunDirectory
from wtaflow.config import Recipe, TrainingRuntimeConfig
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import WEIGHTS_NAME
from wtaflow.data.examples import Examples
from wtaflow.objectives.batch import BatchLoader
from wtaflow.objectives.loss import WinnerTakeAllLoss
from wtaflow.objectives.selector import create_strategy
from wtaflow.objectives.strategy import SelectionResult
from wtaflow.runtime.budgets import fit_batch_size, get_activation_memory
from wtaflow.runtime.compact_layers import get_host_weights
from wtaflow.runtime.devices import choose_device, is_asynchronous
from wtaflow.runtime.distributed import World
from wtaflow.runtime.precision import allow_tf32
from wtaflow.runtime.progress import show_progress
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.runtime.sharding import gather_full_tensor
from wtaflow.storage.tensor_files import read_tensors, select_by_prefix
from wtaflow.training import parallel
from wtaflow.training.checkpointing import save_checkpoint
from wtaflow.training.divergence import DivergenceDetector
from wtaflow.training.dropout import use_per_example_dropout
from wtaflow.training.monitor import Monitor
from wtaflow.training.recipes import Schedule
from wtaflow.training.signals import handle_stop_signals
from wtaflow.training.step_result import MetricAccumulator, PendingStepResult
from wtaflow.training.trained_weights import TrainedWeights

log = logging.getLogger(__name__)

BACKWARD_RATIO = 2
"""β of Eq. 18: a backward pass costs this many forward passes."""
TRAINING_COPIES = 5
"""The tensors in memory for each trainable weight: itself, its gradient, two moments and the EMA."""
STRATEGY_PREFIX = "selection/"


def count_forward_passes(recipe: Recipe) -> float:
    """Return the cost of one example in a training step of `recipe`, in forward passes of the network."""
    return create_strategy(recipe, recipe.seed).count_forward_passes(recipe.candidates) + 1 + BACKWARD_RATIO


class Trainer:
    """Trains `model` in place: it is moved to the device, and may be sharded or compiled.

    Every process of `world` must make the same calls.
    """

    def __init__(
        self,
        model: FlowModel,
        examples: Examples,
        recipe: Recipe,
        runtime: TrainingRuntimeConfig,
        world: World,
    ) -> None:
        self.model = model.train()
        self.recipe = recipe
        self.runtime = runtime
        self.world = world
        self.device = choose_device(runtime.device)
        self.global_step = 0
        """The number of finished steps."""
        self.schedule = Schedule(recipe, examples.size)
        self.loader = BatchLoader(model, examples, recipe, world, self.device)
        self.strategy = create_strategy(recipe, recipe.seed)
        self.loss = WinnerTakeAllLoss(model, self.strategy, runtime, self.device)
        self.micro_batch_size = runtime.micro_batch_size or self._estimate_max_batch_size()

        if runtime.activation_checkpointing:
            parallel.apply_activation_checkpointing(self.loss.profile.get_blocks())
        self.parallel_loss = parallel.parallelize_loss(self.loss, world, self.device, runtime.fsdp)
        passes = self.schedule.steps * recipe.batch_size * count_forward_passes(recipe) / world.size
        if self.loss.profile.should_compile(runtime.compile, self.device, passes):
            model.compile(dynamic=False)
        self.weights = TrainedWeights(model, self.schedule)

    def run_loop(self, run: RunDirectory, health: DivergenceDetector, monitor: Monitor) -> None:
        """Train until the last step, and write the log, previews and checkpoints in `run`.

        Raises:
            DivergedError: If training diverges. Diverged weights are never saved.
            KeyboardInterrupt: After saving, if any process received a stop signal.
        """
        total_steps = self.schedule.steps
        pending = deque[PendingStepResult]()
        should_stop = False
        with (
            monitor.open_log(self.global_step),
            handle_stop_signals() as stop_event,
            show_progress(
                "Training", total_steps, done=self.global_step, quiet=self.runtime.quiet
            ) as advance,
        ):
            for step in range(self.global_step + 1, total_steps + 1):
                is_logged = monitor.is_logged(step)
                is_previewed = monitor.is_previewed(step)
                is_evaluated = monitor.is_evaluated(step)  # Save first, so that a failure loses no steps.
                is_saved = step % self.runtime.checkpoint_every == 0 or step == total_steps or is_evaluated
                pending.append(self.train_step(is_logged=is_logged, is_stop_requested=stop_event.is_set))

                # To keep a GPU busy, a step's result is read only once the next step is queued.
                can_lag = is_asynchronous(self.device) and not (is_logged or is_previewed or is_saved)
                while len(pending) > (1 if can_lag and not (should_stop or health.has_too_many_skips) else 0):
                    result = pending.popleft()()
                    should_stop |= result.should_stop
                    health.record_step(result)
                    advance(1, monitor.record_step(result, self.strategy.get_metrics()))

                if is_previewed and not result.was_skipped:
                    monitor.save_preview(step, self.gather_ema_weights())
                if (is_saved or should_stop or health.has_too_many_skips) and health.check_weights(step):
                    self.save_checkpoint(run)
                    health.check_skipped_steps(step)
                    if is_evaluated and not should_stop:
                        monitor.run_evaluation(step, self.gather_ema_weights())
                if should_stop and step < total_steps:
                    log.warning("Stopped after step %d. The same command resumes.", step)
                    raise KeyboardInterrupt

    def train_step(
        self, *, is_logged: bool = False, is_stop_requested: Callable[[], bool] = bool
    ) -> PendingStepResult:
        """Queue one step on the device, and return a function that waits for its result.

        Args:
            is_logged: Also compute the strategy's diagnostics.
            is_stop_requested: Polled after the backward passes. The result tells every process.
        """
        indices = self.get_batch_indices(self.global_step)
        microbatches = self.prefetch_microbatches()
        metrics = MetricAccumulator(indices, self.world)
        with self.loss.inference_mode():
            self.loss.plan_step(self.loader, indices)
        with self.loss.autocast():
            self.strategy.begin_step(self.model, self.recipe.candidates)

        for rng in microbatches:
            batch = self.loader.load_batch(rng)
            with self.loss.inference_mode():
                winners = self.loss.select_winners(batch)
            if is_logged:
                with self.loss.evaluation_mode():
                    metrics.add_microbatch(rng, self.loss.compute_diagnostics(batch, winners))
            with parallel.set_gradient_sync(self.parallel_loss, rng is microbatches[-1]):
                losses = self.run_forward_backward(winners, rng, metrics.count_valid_rows(rng))
            metrics.add_microbatch(rng, {"loss": losses})
        self.strategy.end_step(self.world, len(indices))

        gradient_norm = self.weights.compute_gradient_norm()
        is_skipped, result = metrics.reduce_metrics(self.global_step + 1, gradient_norm, is_stop_requested())
        self.weights.apply_gradients(self.global_step, gradient_norm, is_skipped)
        self.weights.update_ema(self.global_step, is_skipped)
        self.global_step += 1
        return result

    def run_forward_backward(self, winners: SelectionResult, rng: PerExampleRng, row_count: int) -> Tensor:
        """Accumulate the gradients of a microbatch's first `row_count` losses, and return those losses."""
        dropout = use_per_example_dropout(rng) if self.loss.profile.may_have_dropout else nullcontext()
        with torch.enable_grad(), allow_tf32(self.device), dropout:
            losses = self.parallel_loss(winners)[:row_count]
            # DDP and FSDP2 average over the processes, so this gives the global batch's mean.
            scale = torch.full_like(losses, self.world.size / self.recipe.batch_size)
            # Started from a tensor, the pass would exit the dropout mode, which recomputed blocks need.
            torch.autograd.backward([get_gradient_edge(losses)], [scale])
        return losses

    def get_batch_indices(self, step: int) -> range:
        """Return the indices in the data order of the global batch that follows `step` steps."""
        return range(step * self.recipe.batch_size, (step + 1) * self.recipe.batch_size)

    def prefetch_microbatches(self) -> list[PerExampleRng]:
        """Return this process's microbatches of the next step, and prefetch those of the step after too."""
        current, following = (
            self.loader.split_microbatches(self.get_batch_indices(step), self.micro_batch_size)
            for step in (self.global_step, self.global_step + 1)
        )
        self.loader.examples.prefetch(current + following)
        return current

    def gather_ema_weights(self) -> dict[str, Tensor]:
        """Return the EMA as a model directory's weights, on the main process's CPU."""
        return self._gather_tensors(self.model.get_stored_weights() | self.weights.ema)

    def save_checkpoint(self, run: RunDirectory) -> None:
        """Write the EMA and the state for resuming as the checkpoint of the current step."""
        ema = self.gather_ema_weights()
        strategy_state = {STRATEGY_PREFIX + name: value for name, value in self.strategy.state_dict().items()}
        state = self._gather_tensors(self.weights.state_dict() | strategy_state)
        keep_count = self.runtime.keep_checkpoints
        self.world.run_on_main(
            lambda: save_checkpoint(run, self.global_step, self.model, ema, state, keep_count)
        )

    @torch.no_grad()
    def load_checkpoint(self, run: RunDirectory, step: int) -> None:
        """Restore the checkpoint of `step`, which any number of processes may have saved."""
        ema = read_tensors(run.get_checkpoint_path(step) / WEIGHTS_NAME)
        state = read_tensors(run.get_checkpoint_path(step) / STATE_NAME)
        self.global_step = step
        parallel.reshard_weights(self.loss)
        self.weights.load_state_dict(state, ema)
        for name, buffer in self.model.named_buffers():  # Such as batch norm's statistics.
            buffer.copy_(ema.get(name, buffer))
        self.strategy.load_state_dict(select_by_prefix(state, STRATEGY_PREFIX))

    def _gather_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gathered = ((name, gather_full_tensor(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in gathered if self.world.is_main}

    def _estimate_max_batch_size(self) -> int:
        runtime = self.runtime
        # FSDP2 puts its shards on the device, wherever the weights were.
        weights = set(self.model.parameters()) - (set() if runtime.fsdp else get_host_weights(self.model))
        state_bytes = sum(
            weight.nbytes * (TRAINING_COPIES if weight.requires_grad else 1) for weight in weights
        )
        shard_count = self.world.size if runtime.fsdp else 1
        example_bytes = self.loss.profile.estimate_activation_bytes(runtime.activation_checkpointing)
        return fit_batch_size(get_activation_memory(self.device, state_bytes // shard_count), example_bytes)
