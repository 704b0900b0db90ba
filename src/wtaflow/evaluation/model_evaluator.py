"""Measure a model at one operating point: generate samples, extract their features and score them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor

from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.config import RuntimeConfig, SamplingConfig, validate_count
from wtaflow.config.sampling import POINT_SETTINGS
from wtaflow.core.conditioning import map_conditions
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import ClassIndex
from wtaflow.evaluation.base_reference import BaseReference
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.evaluation.ranking import CustomRanking
from wtaflow.evaluation.scoring import Scorer, Scores
from wtaflow.evaluation.tensor_reference import TensorReference
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.precision import get_autocast_context
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.sampling.guidance import Guide
from wtaflow.sampling.output import make_grid
from wtaflow.sampling.sampler import choose_labels

SETTINGS_WITH_COLUMNS = (*POINT_SETTINGS, "seed", "label_policy")
PROBE_COUNT = 64


def open_reference(sources: Any, model: FlowModel, *, match_class_frequencies: bool = False) -> BaseReference:
    """Open real data as the kind of reference that suits the model's samples: images, or plain tensors.

    Args:
        sources: The user's `reference` argument.
        model: The model that generates the samples.
        match_class_frequencies: Generate the classes at the real data's frequencies, and not at equal ones.
    """
    if model.image_format:
        return ImageReference(sources, match_class_frequencies)
    return TensorReference(sources, model, match_class_frequencies)


def compute_weights_id(model: FlowModel) -> str:
    """Return the model's fingerprint as scores and a sweep's rows record it."""
    return f"w{compute_model_fingerprint(model)}"  # The letter keeps a spreadsheet from parsing a number.


def compute_guide_id(guide: Guide) -> str:
    """Return a guide's name in a sweep's rows: "cfg", "internal", or "AutoGuidance" and its fingerprint."""
    return f"AutoGuidance {compute_weights_id(guide)}" if isinstance(guide, FlowModel) else guide


class ModelEvaluator:
    """A model with its guide, ready to be sampled and scored at any operating point.

    Args:
        model: The model to measure.
        guide: The source of the guiding velocity.
        reference: The real data, which decides the samples' classes or conditions.
        runtime: The device, the precision and whether to compile.
        forward_count: The job's estimated number of forward passes, which decides whether to compile.

    Raises:
        WtaflowError: If the reference's classes or shape do not suit the model.
    """

    def __init__(
        self,
        model: FlowModel,
        guide: Guide,
        reference: BaseReference,
        runtime: RuntimeConfig,
        forward_count: int,
    ) -> None:
        self.model = model
        self.guide = guide
        self._runtime = runtime
        self._forward_count = forward_count
        self._choose_conditions = reference.build_condition_chooser(model)
        self.preview_count = reference.get_preview_count(model.image_format)
        self._label_policy = "reference" if reference.matches_class_frequencies else None
        self._weights = compute_weights_id(model)
        self._guide_name = compute_guide_id(guide)

    @cached_property
    def _generator(self) -> SampleGenerator:
        return SampleGenerator(self.model, self.guide, self._runtime, self._forward_count)

    def describe_point(self, point: SamplingConfig) -> dict[str, Any]:
        """Return the settings that determine the samples, except their count, by column name in sweep.csv."""
        other_settings = point.get_non_defaults(never=SETTINGS_WITH_COLUMNS)
        device = choose_device(self._runtime.device)
        with get_autocast_context(device, self._runtime.precision, self.model.backbone.get_profile().macs):
            is_bf16 = torch.is_autocast_enabled(device.type)
        return {
            "code_scale": float(point.code_scale),
            "guidance": float(point.guidance),
            "steps": point.steps,
            "solver": point.solver,
            "guide": self._guide_name,
            "sampler": json.dumps(other_settings) if other_settings else "",
            "weights": self._weights,
            "numerics": "bf16" if is_bf16 else "fp32",
            "labels": self._label_policy or point.label_policy,
            "seed": point.seed,
        }

    def find_classes_argument(self, point: SamplingConfig, count: int) -> list[str]:
        """Return the `classes`, if any, with which `generate` gives the first samples their labels."""
        model = self.model
        labels = self._choose_conditions(point, count)
        if not isinstance(labels, Tensor) or not model.backbone.num_classes:
            return []
        present = self._choose_conditions(SamplingConfig(), model.backbone.num_classes)
        classes: list[int]
        for classes in ([], cast(Tensor, present).unique().tolist()):
            if torch.equal(labels, cast(Tensor, choose_labels(model, count, classes, point))):
                break
        else:
            classes = labels.tolist()
        index = ClassIndex(model)
        return [
            str(label) if index.find_label(str(label)) == label else index.names[label] for label in classes
        ]

    def compute_metric_id(self, scorer: Scorer) -> str:
        """Return a fingerprint of the user's metric, if there is one, from its values on fixed noise."""
        if not isinstance(ranking := scorer.ranking, CustomRanking):
            return ""
        images = self.model.image_format
        shape = (images.channels, images.size, images.size) if images else self.model.backbone.shape
        probes = PerExampleRng(0, 0, PROBE_COUNT).normal("probe", *shape)
        probes *= torch.linspace(0, 3, PROBE_COUNT).view(-1, *[1] * len(shape))
        probes = (255 * probes.sigmoid()).byte() if images else probes
        return scorer.world.run_on_main(
            lambda: ranking.compute_fingerprint(
                probes, self._choose_conditions(SamplingConfig(), PROBE_COUNT)
            )
        )

    def measure_point(
        self,
        point: SamplingConfig,
        count: int,
        scorer: Scorer,
        advance: Callable[[int], None] = lambda _: None,
    ) -> tuple[Scores, Image.Image | None]:
        """Generate `count` samples at `point` and score them. Every process must call this.

        `advance` is called with the number of samples in each batch.

        Returns:
            The scores and, on the main process and for images, a grid of the first samples.
        """
        validate_count(count)
        conditions = self._choose_conditions(point, count)
        labels = conditions if isinstance(conditions, Tensor) and self.model.backbone.num_classes else None
        previews: list[Tensor] = []

        def generate_batches(indices: range) -> Iterator[Tensor]:
            start = indices.start
            for batch in self._generator.generate_batches(point, indices, conditions):
                if self.model.image_format is None:
                    batch_conditions = map_conditions(
                        itemgetter(slice(start, start + len(batch))), conditions
                    )
                    batch = self.model.backbone.zero_padded_values(batch.cpu(), batch_conditions)
                start += len(batch)
                previews.extend(batch[: self.preview_count - len(previews)].cpu().clone())
                yield batch
                advance(len(batch) * scorer.world.size)

        scores = scorer.score_samples(generate_batches, count, labels, conditions)
        scores = replace(scores, generation=self.describe_point(point))
        images = [image for part in scorer.world.gather_objects(previews) for image in part][
            : self.preview_count
        ]
        if not images:
            return scores, None
        return scores, make_grid(torch.stack(images), None if labels is None else labels[: len(images)])
