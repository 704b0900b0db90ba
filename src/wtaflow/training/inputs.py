"""Opening the `data` argument as the examples that a model trains on."""

from pathlib import Path

import numpy as np
import torch

from wtaflow.core.labels import check_labels
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import match_classes
from wtaflow.data.examples import Examples, ImageExamples, PairedExamples
from wtaflow.data.images import FixedSizeImages, ImageDataset, Subset, log_skipped_images
from wtaflow.data.sources import ImageSource, open_training_images
from wtaflow.data.tensor_files import is_tensor_file
from wtaflow.data.tensors import TensorExamples, TensorSource, open_tensors
from wtaflow.errors import WtaflowError
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.wrappers.model_utils import register_batch, require_named_conditions

TrainingData = ImageSource | Examples | TensorSource
UNCONDITIONAL_CLASS_NAMES = ("image",)
"""The one class of a model that is trained on images without labels."""


def open_source(
    data: TrainingData, expects_images: bool, skip_damaged: bool, world: World
) -> ImageDataset | Examples | TensorSource:
    """Return `data` as a set of images. Data in model space is left for `create_examples` to open.

    With `skip_damaged`, the processes read every image between them, and exclude the unreadable ones.
    """
    is_image_source = isinstance(data, ImageDataset | str | Path) and not is_tensor_file(data)
    if isinstance(data, Examples) or not (expects_images or is_image_source):
        return data
    images = open_training_images(data)  # type: ignore[arg-type]
    if not skip_damaged or isinstance(images, FixedSizeImages):
        return images
    damaged_by_rank = world.gather_objects(
        images.find_damaged_images(np.array(world.get_local_range(len(images))))
    )
    damaged = world.run_on_main(
        lambda: {index: cause for part in damaged_by_rank for index, cause in part.items()}
    )
    log_skipped_images(list(damaged.values()) if world.is_main else [])
    return Subset(images, np.setdiff1d(np.arange(len(images)), list(damaged))) if damaged else images


def get_class_names(source: ImageDataset | Examples | TensorSource) -> tuple[str, ...]:
    """Return the classes that a new model, or one whose classes are replaced, takes from `source`."""
    if not isinstance(source, ImageDataset):
        raise WtaflowError("New classes take their names from the data, which must therefore be images.")
    return source.class_names or UNCONDITIONAL_CLASS_NAMES


def create_examples(
    model: FlowModel, source: ImageDataset | Examples | TensorSource, device: torch.device
) -> Examples:
    """Return `source` as examples in the model's space, with the model's labels.

    Raises:
        WtaflowError: If the examples' shape, classes or labels do not suit the model.
    """
    if isinstance(source, ImageDataset):
        source = _create_image_examples(source, model)
    elif isinstance(source, PairedExamples):
        pass  # Opening pairs again would separate them from their noises.
    elif isinstance(source, TensorExamples) or not isinstance(source, Examples):
        source = open_tensors(source, model)
        require_named_conditions(model, source.conditions)
        check_labels(model.backbone, source.conditions)
    register_batch(model, *source.load_batch(PerExampleRng(0, 0, 2, device)))
    return source


def _create_image_examples(images: ImageDataset, model: FlowModel) -> ImageExamples:
    if model.image_format is None:
        raise WtaflowError("This model has no codec for images, so it cannot train on them.")
    if not model.backbone.num_classes:
        return ImageExamples(images, None, model.image_format)
    hint = "train with --new-classes to replace its classes by yours"
    labels = [0] if images.labels is None else match_classes(images, model, hint)
    return ImageExamples(images, labels, model.image_format)
