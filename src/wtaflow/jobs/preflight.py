"""Checks of `improve`'s arguments, which run before it samples, trains, writes or deletes anything."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from wtaflow.config import ComparisonConfig, SamplingConfig
from wtaflow.core.conditioning import Conditions
from wtaflow.core.model import FlowModel
from wtaflow.data.examples import Examples
from wtaflow.data.tensors import TensorExamples
from wtaflow.errors import require
from wtaflow.evaluation.base_reference import BaseReference
from wtaflow.evaluation.feature_spaces import expand_spaces
from wtaflow.evaluation.ranking import CustomRanking
from wtaflow.evaluation.tensor_reference import DATA_SPACE, TensorReference
from wtaflow.jobs.job_context import JobContext
from wtaflow.jobs.planning import MIN_SEARCH_SAMPLES
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.sampling.guidance import Guide, check_guide
from wtaflow.sampling.sampler import choose_labels
from wtaflow.wrappers.validation import check_wrapping
from wtaflow.wrappers.wrapped import WrappedBackbone


def check_config(model: FlowModel, config: ComparisonConfig, has_data: bool) -> None:
    """Raise `WtaflowError` if the model has no trainable backbone, or `config` does not fit the job."""
    require(
        not (has_data and config.synthetic_samples),
        f"synthetic_samples={config.synthetic_samples} applies only to a job without data.",
    )
    require(
        any(weight.requires_grad for weight in model.backbone.parameters()),
        "This model trains its codes alone, so there is no plain training to compare with. "
        'Wrap it with trains="lora" or "all".',
    )
    require(
        max(config.calls) <= model.flow.max_steps,
        f"calls={config.calls} exceeds the model's timesteps, which allow at most "
        f"{model.flow.max_steps} steps.",
    )


def check_space(model: FlowModel, space: str | Sequence[str]) -> None:
    """Raise `WtaflowError` if a feature space is unknown, or does not suit the model's samples."""
    names = [name for name in _list_spaces(space) if name != "auto"]
    if model.image_format is None:
        require(
            set(names) <= {DATA_SPACE},
            f"Feature spaces are for images, which this model does not make; got space={space!r}.",
        )
    else:
        expand_spaces(names)
        require(set(_list_spaces(space)) - {"dreamsim"}, f"space={space!r} has no features to compare.")


def check_data(context: JobContext, examples: Examples | None, reference: BaseReference | None) -> None:
    """Raise `WtaflowError` if a wrapped network fails on the data or reference, or their shapes differ."""
    sources = [examples, reference.examples if isinstance(reference, TensorReference) else None]
    batches = [
        source.load_batch(PerExampleRng(0, 0, 2)) for source in sources if isinstance(source, TensorExamples)
    ]
    shapes = [tuple(data.shape[1:]) for data, _ in batches]
    require(
        len(set(shapes)) <= 1,
        f"The data and the reference must have the same shape for each example; got {shapes}.",
    )
    model = context.initial_model
    networks = [model, *_list_guides(context)]
    if not batches and model.backbone.shape:  # Only a forward pass shows whether a guide takes this shape.
        networks = networks[1:]
        noise = PerExampleRng(0, 0, 2).normal("noise", *model.backbone.shape)
        batches = [(noise, choose_labels(model, 2, (), SamplingConfig()))]
    for network in networks:
        if isinstance(network, FlowModel) and isinstance(network.backbone, WrappedBackbone):
            for data, conditions in batches:
                check_wrapping(network.backbone, network.backbone.config.sites, data, conditions)


def check_sampling(context: JobContext, reference: BaseReference | None) -> None:
    """Sample one small batch with each guide, and raise `WtaflowError` if it or the metric fails."""
    model = context.baseline.model
    ranking = None if context.metric is None else CustomRanking(context.metric)
    count = 2 if ranking is None else MIN_SEARCH_SAMPLES
    point = replace(context.base_point, steps=min(context.config.calls), first_time=None)
    conditions: Conditions = choose_labels(model, count, (), point)
    if reference is not None:
        conditions = reference.build_condition_chooser(model)(point, count)
    for guide in _list_guides(context):
        if guide != "cfg":
            check_guide(model, guide, shares_code=False)
        generator = SampleGenerator(model, guide, context.runtime, 0)
        batches = generator.generate_batches(
            replace(point, guidance=0.0 if guide == "cfg" else 0.5), range(count), conditions
        )
        samples = torch.cat([batch.cpu() for batch in batches])
        if ranking is not None:
            samples = (
                samples if model.image_format else model.backbone.zero_padded_values(samples, conditions)
            )
            context.world.run_on_main(partial(ranking.score_samples, samples, conditions))


def _list_guides(context: JobContext) -> list[Guide]:
    return list(dict.fromkeys([context.guide, context.baseline.guide]))


def _list_spaces(space: str | Sequence[str]) -> list[str]:
    return [space] if isinstance(space, str) else list(space)
