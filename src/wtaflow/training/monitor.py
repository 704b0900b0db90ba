"""A run's log, TensorBoard events, previews and evaluations. None of them changes the result."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtaflow.checkpoints.model_directory import build_model
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.config import RuntimeConfig, SamplingConfig, TrainingRuntimeConfig
from wtaflow.core.model import FlowModel
from wtaflow.data.sources import ImageSource
from wtaflow.errors import get_first_line, import_extra, require
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.evaluation.scoring import Scorer
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import World
from wtaflow.sampling.output import make_grid
from wtaflow.sampling.sampler import sample
from wtaflow.storage.files import write_atomically
from wtaflow.training.recipes import Schedule
from wtaflow.training.step_result import StepResult
from wtaflow.wrappers.wrapped import UserObjects

log = logging.getLogger(__name__)

PREVIEW_SAMPLE_COUNT = 16
MAX_SAMPLING_STEPS = 20
STATUS_LABELS = {
    "winner_loss": "winner",
    "mean_loss": "mean",
    "spread": "spread",
    "base_loss": "λ=0",
    "gain_kept": "gain",
    "match_gain": "match",
}


class Monitor:
    """Writes the metrics of `model`'s run, and samples and scores its EMA. All processes make the same calls.

    Raises:
        WtaflowError: If `model` or `reference` does not support `preview_every` or `evaluate_every`.
    """

    def __init__(
        self,
        run: RunDirectory,
        model: FlowModel,
        own_code: UserObjects | None,
        schedule: Schedule,
        reference: ImageSource | None,
        runtime: TrainingRuntimeConfig,
        world: World,
    ) -> None:
        self._run = run
        self._model = model
        self._own_code = own_code
        self._schedule = schedule
        self._runtime = runtime
        self._world = world
        self._device = choose_device(runtime.device)
        self._sampling_steps = min(MAX_SAMPLING_STEPS, model.flow.max_steps)
        self._writer: Any = None
        require(
            (reference is None) == (not runtime.evaluate_every),
            "evaluate_every and reference must both be set or both be unset; "
            f"got evaluate_every={runtime.evaluate_every}, reference={reference!r}.",
        )
        require(
            model.image_format or not (runtime.preview_every or runtime.evaluate_every),
            "preview_every and evaluate_every need a model with an image format, and this one has none.",
        )
        if reference is not None:
            self._reference = ImageReference(reference)
            self._scorer = Scorer(self._reference, "auto", model.image_format, self._device, world, True)
            self._scorer.warn_if_biased(runtime.evaluate_count)
            self._create_measured_model(model)  # Validates the reference's classes.

    @contextmanager
    def open_log(self, start_step: int) -> Iterator[None]:
        """Start the timer and any TensorBoard writer, for the steps after `start_step`."""
        self._reset_interval()
        with ExitStack() as stack:
            if self._runtime.tensorboard and self._world.is_main:
                tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
                writer = tensorboard.SummaryWriter(self._run.path / "tensorboard", purge_step=start_step + 1)
                self._writer = stack.enter_context(writer)
            yield

    def is_logged(self, step: int) -> bool:
        """Return whether `step` gets a line in the log."""
        return step % self._runtime.log_every == 0 or step in (1, self._schedule.steps)

    def is_previewed(self, step: int) -> bool:
        """Return whether a sample grid is due after `step`."""
        return self._runtime.preview_every > 0 and step % self._runtime.preview_every == 0

    def is_evaluated(self, step: int) -> bool:
        """Return whether an evaluation is due after `step`."""
        return self._runtime.evaluate_every > 0 and step % self._runtime.evaluate_every == 0

    def record_step(self, result: StepResult, strategy_metrics: Mapping[str, float]) -> str:
        """Record a step's result, log it if that is due, and return any new status for the progress bar."""
        if result.was_skipped:
            self._skip_count += 1
            return ""
        self._losses.append(result.metrics["loss"])
        if not self.is_logged(result.step):
            return ""
        example_count = (len(self._losses) + self._skip_count) * self._schedule.recipe.batch_size
        metrics = {
            **result.metrics,
            "loss": float(np.mean(self._losses)),
            **strategy_metrics,
            "learning_rate": self._schedule.get_learning_rate(result.step - 1),
            "examples_per_second": example_count / (time.perf_counter() - self._interval_start),
            "skipped": self._skip_count,
        }
        self._write_metrics(result.step, metrics)
        self._reset_interval()
        status = [f"{label} {metrics[name]:.4f}" for name, label in STATUS_LABELS.items() if name in metrics]
        return "  ".join(status) or f"loss {metrics['loss']:.4f}"

    def save_preview(self, step: int, ema: Mapping[str, Tensor]) -> None:
        """Save a sample grid of the `ema` weights, which only the main process needs to have."""
        if self._world.is_main:
            try:
                self._write_preview(step, ema)
            except Exception as error:  # Such as no memory for the second copy of the model.
                log.warning("The preview failed, and training continues: %s", get_first_line(error))
        self._world.barrier()  # A preview may take longer than the timeout of the next gradient all-reduce.

    def run_evaluation(self, step: int, ema: Mapping[str, Tensor]) -> None:
        """Log the scores of the `ema` weights, which only the main process needs to have."""
        weights = self._world.run_on_main(lambda: ema)
        try:
            self._write_scores(step, weights)
        except Exception as error:
            if self._world.size > 1:  # The other processes would wait for this one in a collective.
                raise
            log.warning("The evaluation failed, and training continues: %s", get_first_line(error))
        self._world.barrier()

    def _reset_interval(self) -> None:
        self._losses: list[float] = []
        self._skip_count = 0
        self._interval_start = time.perf_counter()

    def _write_preview(self, step: int, ema: Mapping[str, Tensor]) -> None:
        images = sample(
            self._build_model(ema),
            count=PREVIEW_SAMPLE_COUNT,
            steps=self._sampling_steps,
            solver="euler",
            precision=self._runtime.precision,
        )
        grid = make_grid(images.cpu())
        with write_atomically(self._run.path / "previews" / f"step-{step:08d}.png") as temporary_path:
            grid.save(temporary_path)
        if self._writer is not None:
            self._writer.add_image("preview", np.asarray(grid.convert("RGB")), step, dataformats="HWC")

    @torch.no_grad()
    def _write_scores(self, step: int, ema: Mapping[str, Tensor]) -> None:
        model = self._create_measured_model(self._build_model(ema))
        scores, _ = model.measure_point(
            SamplingConfig(steps=self._sampling_steps), self._runtime.evaluate_count, self._scorer
        )
        metrics = {"fd": scores.fd, "precision": scores.precision, "recall": scores.recall}
        self._write_metrics(step, {name: value for name, value in metrics.items() if value is not None})

    def _write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._world.is_main:
            with self._run.log.open("a") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
        if self._writer is not None:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)

    def _build_model(self, ema: Mapping[str, Tensor]) -> FlowModel:
        config = {**self._model.get_config(), "codec_files": {}}
        return build_model(config, ema, self._run.path, self._own_code).to(self._device)

    def _create_measured_model(self, model: FlowModel) -> ModelEvaluator:
        runtime = RuntimeConfig(device=self._runtime.device, precision=self._runtime.precision, compile=False)
        return ModelEvaluator(model, "cfg", self._reference, runtime, 0)
