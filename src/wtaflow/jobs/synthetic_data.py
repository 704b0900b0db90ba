"""Synthetic data for a job without any: the model's own many-step samples, stored in shards for resuming."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wtaflow.codecs.codecs import load_codec
from wtaflow.config import SamplingConfig
from wtaflow.core.model import FlowModel
from wtaflow.data.images import ImageArray
from wtaflow.data.tensors import TensorExamples
from wtaflow.evaluation.model_evaluator import compute_weights_id
from wtaflow.jobs.job_context import JobContext
from wtaflow.jobs.planning import get_nominal_seconds, require_time
from wtaflow.jobs.splitting import count_held_out
from wtaflow.jobs.throughput import measure_seconds
from wtaflow.migrations.improve import SYNTHETIC_DATA_UPGRADES
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.progress import show_progress
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.storage.job_directory import JobFormat, check_job_directory
from wtaflow.storage.records import RecordFormat
from wtaflow.storage.tensor_files import read_tensors, write_tensors
from wtaflow.training.distillation import TeacherPairs

log = logging.getLogger(__name__)

SYNTHETIC_DATA_DIRECTORY = "own-samples"
SYNTHETIC_DATA_JOB = JobFormat("samples.json", RecordFormat("wtaflow-own-samples", SYNTHETIC_DATA_UPGRADES))
SAMPLING_STEPS = 20
SEED_OFFSET = 2
"""The noise differs from the search's, the confirmation's, and training's, which would pair it up again."""
TIME_SHARE = 0.35
SHARD_SIZE = 64
MIN_SHARDS = 2
TARGET_SHARDS = 5
"""Without `minutes`, the job grows until it has this many shards, of which one is held out."""
MAX_SHARDS = 800
MAX_BYTES = 2**32
SMALL_BATCH_SIZE = 8
MAX_SHARD_PROBE_SECONDS = 5


@dataclass(frozen=True)
class SyntheticDataProbe:
    """The size and cost of the synthetic data, with a few samples on which to measure throughput.

    Attributes:
        sample_count: How many samples the job generates.
        seconds: The estimated time to generate them.
        examples: Stands in for the training data.
        reference: Stands in for the held-out data.
    """

    sample_count: int
    seconds: float
    examples: TensorExamples
    reference: Any


def get_synthetic_point(context: JobContext) -> SamplingConfig:
    """Return the operating point at which the synthetic data is sampled."""
    steps = min(SAMPLING_STEPS, context.initial_model.flow.max_steps)
    return SamplingConfig(steps=steps, solver="multistep", seed=context.config.seed + SEED_OFFSET)


def probe_synthetic_data(context: JobContext) -> SyntheticDataProbe:
    """Time the model's sampling, and choose a sample count that takes `TIME_SHARE` of the job.

    Raises:
        WtaflowError: If `minutes` is far too short for `MIN_SHARDS`, or other files are in the way.
    """
    config = context.config
    directory = context.directory / SYNTHETIC_DATA_DIRECTORY
    check_job_directory(directory, context.world, SYNTHETIC_DATA_JOB)
    teacher = _create_teacher(context)
    batches = [_generate_samples(context, teacher, 0, 1)]  # The first call loads the kernels.

    def measure_shard_seconds(count: int) -> float:
        seconds = measure_seconds(
            lambda: batches.append(_generate_samples(context, teacher, 0, count)), context.world
        )
        return seconds * SHARD_SIZE / count / context.world.size

    shard_seconds = measure_shard_seconds(SMALL_BATCH_SIZE)
    if shard_seconds < MAX_SHARD_PROBE_SECONDS:  # A small batch overstates the cost on a fast device.
        shard_seconds = measure_shard_seconds(SHARD_SIZE)
    if config.minutes:
        require_time(MIN_SHARDS * shard_seconds / TIME_SHARE, config.minutes)
    affordable_shards = TIME_SHARE * get_nominal_seconds(config) / shard_seconds
    shard_count = int(
        min(affordable_shards, MAX_SHARDS, MAX_BYTES / (batches[0]["data"].nbytes * SHARD_SIZE))
    )
    shard_count = max(shard_count, MIN_SHARDS if config.minutes else TARGET_SHARDS)
    sample_count = config.synthetic_samples or shard_count * SHARD_SIZE

    examples = TensorExamples((batches[-1]["data"], batches[-1].get("labels")))
    reference = examples
    if context.initial_model.image_format is None:  # The reference's size dominates the cost of scoring.
        reference = examples.select_subset(torch.arange(count_held_out(sample_count)) % len(examples.data))
    seconds = shard_seconds * sample_count / SHARD_SIZE
    reference_data = _decode_reference(
        context.initial_model, reference, choose_device(context.runtime.device)
    )
    return SyntheticDataProbe(sample_count, seconds, examples, reference_data)


def generate_synthetic_data(context: JobContext, sample_count: int) -> tuple[TensorExamples, Any]:
    """Generate the shards that are not stored yet, and return the training examples and the held-out data."""
    world = context.world
    directory = context.directory / SYNTHETIC_DATA_DIRECTORY
    shard_count = math.ceil(sample_count / SHARD_SIZE)
    identity = {"model": compute_weights_id(context.baseline.model), "seed": context.config.seed}
    world.run_on_main(lambda: _write_manifest(directory, identity, shard_count))
    log.info("With no data, the job trains on %s of the model's own samples.", f"{sample_count:,}")

    teacher = _create_teacher(context)
    pending = [
        index
        for index in world.get_local_range(shard_count)
        if not _get_shard_path(directory, index).exists()
    ]
    with show_progress(
        "Sampling", len(pending) * SHARD_SIZE, quiet=context.runtime.quiet or not pending
    ) as advance:
        for index in pending:
            shard = _generate_samples(context, teacher, index * SHARD_SIZE, SHARD_SIZE)
            write_tensors(shard, _get_shard_path(directory, index))
            advance(SHARD_SIZE)
    world.barrier()

    device = choose_device(context.runtime.device)
    return load_synthetic_data(context.initial_model, directory, sample_count, device)


def load_synthetic_data(
    model: FlowModel, directory: Path, sample_count: int, device: torch.device
) -> tuple[TensorExamples, Any]:
    """Read the shards in `directory`, and return the training examples and the held-out data."""
    shard_count = math.ceil(sample_count / SHARD_SIZE)
    shards = [read_tensors(_get_shard_path(directory, index)) for index in range(shard_count)]
    tensors = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
    samples = TensorExamples((tensors["data"], tensors.get("labels")))
    training_count = sample_count - count_held_out(sample_count)
    reference = _decode_reference(model, samples.select_subset(range(training_count, sample_count)), device)
    return samples.select_subset(range(training_count)), reference


def _create_teacher(context: JobContext) -> TeacherPairs:
    generator = SampleGenerator(context.baseline.model, "cfg", context.runtime, 0)
    return TeacherPairs(generator, get_synthetic_point(context), None, SHARD_SIZE)


def _generate_samples(
    context: JobContext, teacher: TeacherPairs, start: int, count: int
) -> dict[str, torch.Tensor]:
    device = choose_device(context.runtime.device)
    data, labels = teacher.generate_samples(
        PerExampleRng(context.config.seed + SEED_OFFSET, start, count, device)
    )
    return {"data": data.cpu()} | ({"labels": labels.cpu()} if isinstance(labels, torch.Tensor) else {})


def _write_manifest(directory: Path, identity: dict[str, Any], shard_count: int) -> None:
    """A shard depends only on `identity` and its index, so stored shards with that identity are reused."""
    if stored := SYNTHETIC_DATA_JOB.read_manifest(directory):
        reused_count = shard_count if stored["job"] == identity else 0
        for index in range(reused_count, stored["pieces"]):
            _get_shard_path(directory, index).unlink(missing_ok=True)
    SYNTHETIC_DATA_JOB.write_manifest(directory, {"job": identity, "pieces": shard_count})


def _get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"samples-{index:04d}.safetensors"


@torch.no_grad()
def _decode_reference(model: FlowModel, samples: TensorExamples, device: torch.device) -> Any:
    """Return `samples` as reference data: decoded images for an image model, and otherwise unchanged."""
    if model.image_format is None:
        return samples
    codec = load_codec(model.image_format, device)
    pixels = torch.cat(
        [codec.decode(batch.to(device)).cpu() for batch in samples.data.split(SMALL_BATCH_SIZE)]
    )
    labels = samples.conditions if isinstance(samples.conditions, torch.Tensor) else None
    class_names = None if labels is None else model.class_names
    return ImageArray(pixels, labels, class_names, name="the model's own samples")
