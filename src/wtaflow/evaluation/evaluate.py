"""`evaluate`: the metrics of stored samples, or of samples streamed from a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded, is_model_source
from wtaflow.config import GridConfig, SamplingConfig, validate_count
from wtaflow.config.commands import EvaluateConfig
from wtaflow.config.keywords import GenerateKeywords
from wtaflow.core.conditioning import Conditions
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.sources import ImageSource, open_images
from wtaflow.data.tensors import open_tensors
from wtaflow.errors import WtaflowError, require
from wtaflow.evaluation.base_reference import BaseReference
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.evaluation.model_evaluator import ModelEvaluator, open_reference
from wtaflow.evaluation.ranking import ENERGY_DISTANCE, EnergyRanking, MetricFunction
from wtaflow.evaluation.scoring import Scorer, Scores
from wtaflow.evaluation.stored_floats import has_float_samples
from wtaflow.evaluation.tensor_reference import TensorReference
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.progress import show_progress, track_batches
from wtaflow.sampling.output import parse_file_name_labels
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.sampler import validate_sampling_config

log = logging.getLogger(__name__)

READ_BATCH_SIZE = 64


@track_rank_failure
def evaluate(
    samples: ImageSource | ModelSource | tuple[Tensor, Conditions],
    reference: ImageSource | Sequence[ImageSource] | tuple[Tensor, Conditions],
    *,
    space: str | Sequence[str] = "auto",
    count: int | None = None,
    guide: ModelSource | None = None,
    protocol: str | None = None,
    metric: MetricFunction | None = None,
    **options: Unpack[GenerateKeywords],
) -> Scores:
    """Measure how close samples are to real data: Fréchet distance (FD), precision and recall.

    The reference's images are cropped to the samples' usual size and channels. Samples that are not images
    also get an energy score, which compares each with the real examples that have its conditions.

    Args:
        samples: A directory of images, an `.npz`, a uint8 tensor [N, C, S, S], or a model or anything that
            `load` takes, whose samples are never written. Or floats [N, ...], a pair of those and their
            conditions, or a file of them.
        reference: Real images, ADM's `.npz`, the directory of FD_r6's statistics, or a list of these. For a
            model without an image format: floats [N, ...], or a pair of those and their conditions.
        space: One or more feature spaces, such as "dinov2" or "inception". "auto" takes those of the
            reference's statistics, if it has any; else the embedded classifier for 28 × 28 grey images, and
            DINOv2 for others.
        count: How many samples a model generates; by default 1,000.
        guide: The guiding prediction: "cfg" (the null label), "internal" (the early head), or a
            weaker model for AutoGuidance. By default the protocol's, or "cfg".
        protocol: The name of published sampler settings, such as "sit", which the other arguments override.
        metric: Your own `metric(samples, conditions)`, which returns one number, or one for each sample.
            Lower must be better.
        **options: Fields of `RuntimeConfig` and, for a model, of `SamplingConfig`.

    Returns:
        FD, precision and recall, and as `score` the metric that ranks such samples.

    Raises:
        WtaflowError: If a setting is out of range, an image cannot be read, a directory is unfinished, or a
            setting for sampling comes with stored samples.

    Example:
        >>> scores = wtaflow.evaluate("demo", "demo-reference", count=500, steps=8)
        >>> print(scores.fd, scores.recall)
    """
    world = init_distributed()
    config = EvaluateConfig.from_options(options)
    runtime = config.runtime

    def create_scorer(real: BaseReference, image_format: ImageFormat | None) -> Scorer:
        device = choose_device(runtime.device)
        scorer = Scorer(real, space, image_format, device, world, runtime.quiet, metric)
        try:
            scorer.require_real_features()
        except WtaflowError as reason:
            log.warning("%s", reason)
        return scorer

    if is_model_source(samples):
        model = ensure_model_loaded(samples)
        real = open_reference(reference, model)
        guide, overrides = apply_protocol(model, protocol, guide, config.sampling_overrides)
        loaded_guide = resolve_guide(guide)
        point = SamplingConfig(**overrides)
        count = GridConfig.count if count is None else count
        validate_count(count, min=4)
        validate_sampling_config(model, loaded_guide, point)
        measured = ModelEvaluator(model, loaded_guide, real, runtime, count * point.steps // world.size)
        scorer = create_scorer(real, model.image_format)
        scorer.warn_if_biased(count)
        with show_progress("Sampling", count, quiet=runtime.quiet) as advance:
            return measured.measure_point(point, count, scorer, advance)[0]

    model_arguments = {"count": count, "guide": guide, "protocol": protocol}
    invalid = [*config.sampling_overrides, *(name for name, value in model_arguments.items() if value)]
    require(not invalid, f"{', '.join(invalid)} can only be given for a model, not for stored samples.")
    if has_float_samples(samples):
        tensors = TensorReference(reference)
        return _score_floats(samples, tensors, create_scorer(tensors, None))
    images = open_images(samples)  # type: ignore[arg-type]
    image_format = images.infer_format()
    images.log_conversion(image_format)
    scorer = create_scorer(ImageReference(reference), image_format)
    scorer.warn_if_biased(len(images))
    labels = parse_file_name_labels(images) if images.labels is None else images.labels
    with show_progress("Samples", len(world.get_local_range(len(images))), quiet=runtime.quiet) as advance:
        order = _interleave_classes(len(images), labels)
        ordered_labels = None if labels is None else torch.from_numpy(labels[order])
        return scorer.score_samples(
            lambda part: track_batches(
                images.iter_batches(image_format, READ_BATCH_SIZE, order[part.start : part.stop]), advance
            ),
            len(images),
            ordered_labels,
            ordered_labels,
        )


def _score_floats(samples: Any, real: TensorReference, scorer: Scorer) -> Scores:
    stored = open_tensors(samples)
    expected = tuple(real.examples.data.shape[1:])
    shape = tuple(stored.data.shape[1:])
    require(shape == expected, f"Each sample is {shape}, and each real example {expected}.")
    if stored.conditions is None and isinstance(scorer.ranking, EnergyRanking):
        if real.examples.conditions is not None:
            log.warning("The samples come without conditions, so the scores ignore the reference's.")
        scorer = scorer.with_ranking(replace(scorer.ranking, name=ENERGY_DISTANCE))
    return scorer.score_samples(
        lambda part: [stored.data[part.start : part.stop]], len(stored.data), None, stored.conditions
    )


def _interleave_classes(count: int, labels: np.ndarray | None) -> np.ndarray:
    """Return the stored order, interleaved if sorted by class, which would lower the Inception Score."""
    if labels is None or (np.diff(labels) < 0).any():
        return np.arange(count)
    return np.argsort(np.arange(count) - np.searchsorted(labels, labels), kind="stable")
