"""Opens a job's inputs: the training data, the reference data with its scorer, and the guides."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from wtaflow.checkpoints.loading import ModelSource
from wtaflow.codecs.codecs import is_vae
from wtaflow.core.conditioning import flatten_with_paths
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import ClassIndex, should_drop_classes
from wtaflow.data.images import ImageDataset, Subset
from wtaflow.data.shards import Shards
from wtaflow.data.sources import open_training_images
from wtaflow.data.tensor_groups import encode_group_ids
from wtaflow.data.tensors import TensorExamples, open_tensors
from wtaflow.errors import require
from wtaflow.evaluation.base_reference import BaseReference
from wtaflow.evaluation.model_evaluator import open_reference
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs.job_context import JobContext
from wtaflow.jobs.splitting import split_indices
from wtaflow.migrations.improve import restore_stored_model
from wtaflow.runtime.devices import choose_device
from wtaflow.sampling.guidance import Guide
from wtaflow.sampling.guide_loading import load_guide
from wtaflow.sweeps.baseline_guide import has_post_trained_backbone, load_baseline_guide
from wtaflow.training.inputs import get_class_names
from wtaflow.training.job import replace_classes

log = logging.getLogger(__name__)

GroupBy = str | Sequence[int] | Sequence[str] | np.ndarray | Tensor | None
"""The path of the condition that identifies each example's group, or the ids themselves."""


def open_inputs(
    model: FlowModel,
    data: Any,
    reference: Any,
    new_classes: bool,
    group_by: GroupBy,
    seed: int,
    ignores_groups: bool,
) -> tuple[ImageDataset | TensorExamples | None, Any]:
    """Return the training data and the reference data. Without a reference, part of `data` is held out.

    If the model knows none of the data's classes, or `new_classes` is set, they replace its own in place.
    `ignores_groups` holds out single rows, to resume a job that began without them.

    Raises:
        WtaflowError: If the data cannot be opened or split, or is None and another argument requires it.
    """
    if reference is not None and model.image_format is None:
        reference = open_tensors(reference, model, _get_key(group_by))
    if data is None:
        require(not new_classes, "new_classes takes its names from data; got data=None.")
        require(group_by is None, "group_by splits the data, so it requires data; got data=None.")
        require(
            model.backbone.num_classes or not model.backbone.takes_conditions,
            "This model takes conditions, which only data can supply; got data=None.",
        )
        return None, reference
    source, group_ids = _open_data(model, data, new_classes, group_by)
    if reference is not None:
        return source, reference
    if ignores_groups and group_ids is not None:
        log.warning(
            "An earlier release began this job with held-out rows from its training episodes, so its scores "
            "are optimistic. Pass --overwrite (overwrite=True) to start again with whole episodes held out."
        )
        group_ids = None
    return _split_data(source, group_ids, seed)


def open_job_reference(context: JobContext, source: Any) -> BaseReference:
    """Open reference data. Samples follow its class frequencies, as equal ones favor ignoring labels."""
    return open_reference(source, context.initial_model, match_class_frequencies=True)


def create_scorer(context: JobContext, reference: BaseReference) -> Scorer:
    """Extract the reference's features, and return a scorer with the job's feature space and metric."""
    device = choose_device(context.runtime.device)
    image_format = context.initial_model.image_format
    scorer = Scorer(
        reference, context.space, image_format, device, context.world, context.runtime.quiet, context.metric
    )
    scorer.require_real_features()
    return scorer


def load_guides(
    source: ModelSource,
    is_explicit: bool,
    pretrained_guide: ModelSource | None,
    module: nn.Module | str | None,
    guide_module: nn.Module | str | None,
    legacy_directory: Path | None,
) -> tuple[Guide, Guide]:
    """Return the guide of the post-trained model and that of the baselines, which is usually the same object.

    Unless `is_explicit`, the guide was stored with the model, and is part of the baseline however it was
    trained. `legacy_directory` holds the one guide of a job that began before version 3 of improve.json.
    """
    guide = load_guide(source, module, guide_module)
    needs_baseline = pretrained_guide is not None
    if isinstance(guide, FlowModel) and legacy_directory is not None:
        guide = restore_stored_model(guide, legacy_directory)
    elif isinstance(guide, FlowModel) and is_explicit:
        needs_baseline |= has_post_trained_backbone(guide)
    return guide, load_baseline_guide(source, guide, pretrained_guide)[0] if needs_baseline else guide


def _open_data(
    model: FlowModel, data: Any, new_classes: bool, group_by: GroupBy
) -> tuple[ImageDataset | TensorExamples, Tensor | None]:
    """Return the data, and each example's group id if it has groups."""
    key = _get_key(group_by)
    source = open_training_images(data) if model.image_format else open_tensors(data, model, key)
    if new_classes or (isinstance(source, ImageDataset) and _has_other_classes(model, source)):
        log.info("The model's classes are replaced by the data's.")
        replace_classes(model, get_class_names(source))
        model.sampling = {}
    if key is None and group_by is not None:
        group_ids = encode_group_ids(group_by, _count_examples(source))
        if isinstance(source, TensorExamples):
            source.group_ids = group_ids
        return source, group_ids
    if isinstance(source, ImageDataset):
        require(key is None, f"Images have no key {key!r}. Pass group_by as one group id for each image.")
        return source, None
    require(
        key is None or source.group_ids is not None,
        f"group_by={key!r} is not a key of the data. "
        f"Its conditions are {list(flatten_with_paths(source.conditions))}.",
    )
    return source, source.group_ids


def _split_data(
    source: ImageDataset | TensorExamples, group_ids: Tensor | None, seed: int
) -> tuple[Any, Any]:
    """Return the part of `source` to train on, and the part that is held out."""
    require(
        not isinstance(source, Shards) or not is_vae(source.format),
        "Shards of latents have no images to hold out. Pass real images as reference.",
    )
    ids = None if group_ids is None else group_ids.numpy()
    training, held_out = split_indices(_count_examples(source), ids, seed)
    if isinstance(source, ImageDataset):
        return Subset(source, training), Subset(source, held_out)
    return source.select_subset(training), source.select_subset(held_out)


def _get_key(group_by: GroupBy) -> str | None:
    return group_by if isinstance(group_by, str) else None


def _count_examples(source: ImageDataset | TensorExamples) -> int:
    return len(source) if isinstance(source, ImageDataset) else len(source.data)


def _has_other_classes(model: FlowModel, images: ImageDataset) -> bool:
    if images.labels is None:
        return should_drop_classes(model, images)
    index = ClassIndex(model)
    is_unknown = all(index.find_label(name) is None for name in images.class_names)
    return bool(index.count) and is_unknown and not index.can_match_by_order(images.class_names)
