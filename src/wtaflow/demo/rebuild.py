"""Rebuilds the embedded models and images from Fashion-MNIST."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from wtaflow import assets
from wtaflow.config import Architecture, validate_value
from wtaflow.config.keywords import RuntimeKeywords
from wtaflow.core.saving import check_destination
from wtaflow.data.arrays import read_idx
from wtaflow.data.images import ImageArray
from wtaflow.errors import require
from wtaflow.evaluation.classifier import fit_classifier
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.storage.tensor_files import write_tensors
from wtaflow.training.job import train

log = logging.getLogger(__name__)

CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
GENERATOR = Architecture(depth=4, width=128, num_heads=4, patch_size=7, image_size=28, channels=1)
ARCHITECTURES = {"demo": GENERATOR, "demo-guide": replace(GENERATOR, depth=2, width=96, num_heads=3)}
TRAINING_STEPS = {"demo": 15_000, "demo-guide": 6_000}
PRETRAINING: dict[str, Any] = {"batch_size": 128, "learning_rate": 2e-3, "warmup_steps": 300, "cooldown": 0.7}
IMAGES_PER_CLASS = {"demo": 800, "demo-reference": 500}
CLASSIFIER_EPOCHS = 5


def rebuild_assets(
    source: Path,
    out: Path,
    work: Path,
    *,
    length: float = 1.0,
    overwrite: bool = False,
    **runtime: Unpack[RuntimeKeywords],
) -> None:
    """Write the subsets, the classifier and both models to `out`. Pretraining resumes from runs in `work`."""
    validate_value("length", length, float, 0, 1000)
    outputs = OutputManifest(out, "assets")
    outputs.check_writable(
        [path.name for path in (*assets.IMAGES.values(), assets.CLASSIFIER)], overwrite=overwrite
    )
    for path in assets.MODELS.values():
        check_destination(out / path.name, overwrite=overwrite)
    images, labels = read_split(source, "train")
    test_images, test_labels = read_split(source, "t10k")

    dataset = ImageArray(images[:, None], labels, CLASS_NAMES)
    models = {
        name: train(
            architecture,
            dataset,
            work / name,
            steps=max(1, round(length * TRAINING_STEPS[name])),
            **PRETRAINING,
            **runtime,
        )
        for name, architecture in ARCHITECTURES.items()
    }
    classifier = fit_classifier(torch.tensor(images[:, None]), torch.tensor(labels).long(), CLASSIFIER_EPOCHS)
    with torch.no_grad():
        predictions = classifier(torch.tensor(test_images[:, None])).argmax(dim=1).numpy()
    log.info("The classifier's test accuracy is %.1f%%.", 100 * np.mean(predictions == test_labels))

    with outputs.write_file(assets.CLASSIFIER.name) as temporary_path:
        write_tensors(classifier.state_dict(), temporary_path)
    # The reference comes from the test split, which nothing here trains on.
    _write_subset("demo", images, labels, outputs)
    _write_subset("demo-reference", test_images, test_labels, outputs)
    for name, model in models.items():
        model.save(out / assets.MODELS[name].name, overwrite=True)


def read_split(source: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images [N, 28, 28] and labels [N] of Fashion-MNIST's "train" or "t10k" files in `source`."""
    images, labels = (source / f"{split}-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    require(images.is_file(), f"{images} is missing. On Debian: apt install dataset-fashion-mnist")
    return read_idx(images), read_idx(labels)


def _write_subset(name: str, images: np.ndarray, labels: np.ndarray, outputs: OutputManifest) -> None:
    """Write the first images of each class, interleaved."""
    indices_by_class = [
        np.flatnonzero(labels == label)[: IMAGES_PER_CLASS[name]] for label in range(len(CLASS_NAMES))
    ]
    indices = np.stack(indices_by_class, axis=1).ravel()
    with outputs.write_file(assets.IMAGES[name].name) as temporary_path:
        np.savez_compressed(
            temporary_path, images[indices, :, :, None], labels[indices], class_names=np.array(CLASS_NAMES)
        )
