"""The reference for samples that are images: real images, released statistics, or both."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import match_classes
from wtaflow.data.images import ImageDataset
from wtaflow.data.sources import ImageSource, is_embedded, open_images
from wtaflow.errors import require
from wtaflow.evaluation.base_reference import BaseReference, ConditionChooser, RealFeatures
from wtaflow.evaluation.feature_spaces import R6_SPACES, FeatureSpace, expand_spaces
from wtaflow.evaluation.image_features import load_image_features
from wtaflow.evaluation.statistics_files import (
    RELEASED_STATISTICS,
    UNNAMED_SPACE,
    Statistics,
    read_statistics,
)
from wtaflow.metrics.feature_set import FeatureSet
from wtaflow.metrics.frechet import IMAGENET_NORMALISERS
from wtaflow.runtime.randomness import generate_permutation
from wtaflow.sampling.sampler import choose_labels

IMAGENET_SIZE = 256
MAX_PREVIEW_SAMPLES = 100
MAX_PREVIEW_SIZE = 1024


class ImageReference(BaseReference):
    """One set of real images at most, and any `.npz` files of statistics, which take precedence.

    Args:
        sources: Anything that `open_images` takes, a statistics file, the directory of FD_r6's released
            statistics, or a list of these.
        match_class_frequencies: Generate the classes at the images' frequencies, and not at equal ones.

    Raises:
        WtaflowError: If there is no source, one cannot be read, or two are sets of images.
    """

    def __init__(self, sources: Any, match_class_frequencies: bool = False) -> None:
        self.matches_class_frequencies = match_class_frequencies
        self.images: ImageDataset | None = None
        self.statistics: dict[str, dict[str, Statistics]] = {}
        """By the space's name, then by the encoder's output."""
        self._is_cached = True
        for source in (
            sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        ):
            self._add_source(source)
        require(
            self.images is not None or self.statistics, "reference must name images or a statistics file."
        )

    @property
    def is_imagenet(self) -> bool:
        return all(space in self.statistics for space in R6_SPACES)

    def list_default_spaces(self) -> list[str]:
        return [space for space in ("inception", *R6_SPACES) if space in self.statistics]

    def open_spaces(self, names: Sequence[str], device: torch.device) -> list[FeatureSpace]:
        return [FeatureSpace(name, device) for name in expand_spaces(names)]

    def check_spaces(self, compared: Sequence[str], is_automatic: bool, image_format: ImageFormat) -> None:
        require(
            UNNAMED_SPACE not in self.statistics or (len(compared) == 1 and not is_automatic),
            "The reference's statistics do not say which space they are of. Set space to that one space.",
        )
        require(
            image_format.size == IMAGENET_SIZE or not set(R6_SPACES) & self.statistics.keys(),
            f"The released statistics are of {IMAGENET_SIZE}-pixel images, not of {image_format.size}.",
        )

    def build_condition_chooser(self, model: FlowModel) -> ConditionChooser:
        # Samples of a class that the reference lacks would count as errors. Statistics are of all classes.
        images = None if self.statistics else self.images
        has_classes = images is not None and images.labels is not None and model.backbone.num_classes
        classes = match_classes(images, model) if images and has_classes else []
        if classes and self.matches_class_frequencies:
            order = _interleave_labels(torch.tensor(classes)[cast(ImageDataset, images).labels])
            return lambda point, count: order[torch.arange(count) % len(order)]
        return lambda point, count: choose_labels(model, count, sorted(classes), point)

    def get_preview_count(self, image_format: ImageFormat) -> int:
        return min(MAX_PREVIEW_SAMPLES, max(1, MAX_PREVIEW_SIZE // image_format.size) ** 2)

    def compute_fingerprint(self, image_format: ImageFormat) -> str:
        return self.combine_fingerprints(
            "" if self.images is None else self.images.compute_fingerprint(), image_format
        )

    def combine_fingerprints(self, images_fingerprint: str, image_format: ImageFormat) -> str:
        """Return the reference's fingerprint, given that of its images."""
        digest = hashlib.sha256(repr((image_format.size, image_format.channels)).encode())
        digest.update(images_fingerprint.encode())
        for space, outputs in sorted(self.statistics.items()):
            digest.update(
                space.encode() + b"".join(values.tobytes() for pair in outputs.values() for values in pair)
            )
        return f"r{digest.hexdigest()[:16]}"  # The letter keeps a spreadsheet from parsing a number.

    def load_features(self, space: FeatureSpace, image_format: ImageFormat, quiet: bool) -> RealFeatures:
        statistics = self.statistics.get(space.name) or self.statistics.get(UNNAMED_SPACE, {})
        is_released = space.name in R6_SPACES and bool(statistics)
        # ADM's file supplies the images for recall in its own space, so the released spaces do not need them.
        if self.images is None or (is_released and "inception" in self.statistics):
            require(statistics, f"The reference has no images, and no statistics for the space {space.name}.")
            real = RealFeatures({output: FeatureSet(statistics=pair) for output, pair in statistics.items()})
        else:
            cache_key = self.compute_fingerprint(image_format) if self._is_cached else None
            real = load_image_features(self.images, space, image_format, statistics, quiet, cache_key)
        if not is_released:
            return real
        # Released statistics are of far more images than the reference, whose normaliser does not apply.
        normaliser = IMAGENET_NORMALISERS[space.name.removeprefix("r6-")] if self.is_imagenet else None
        return RealFeatures(real.sets, normaliser)

    def _add_source(self, source: ImageSource) -> None:
        if isinstance(source, str | Path) and not is_embedded(source):
            path = Path(source).expanduser()
            if released := [path / name for name in RELEASED_STATISTICS if (path / name).is_file()]:
                for file in released:
                    self._add_source(file)
                return
            if path.suffix.lower() == ".npz" and path.is_file() and not self._add_statistics(path):
                return
        require(
            self.images is None, "A reference takes one set of images, and any number of statistics files."
        )
        self.images = open_images(source)
        self._is_cached = not is_embedded(source)

    def _add_statistics(self, path: Path) -> bool:
        """Add any statistics in an `.npz`, and return whether it must also be opened for images."""
        file_contents = read_statistics(path)
        if file_contents is None:
            return True
        self.statistics[file_contents.space] = file_contents.outputs
        return file_contents.has_images


def _interleave_labels(labels: Tensor) -> Tensor:
    """Return `labels` ordered so that every prefix has nearly their class frequencies."""
    classes, sizes = labels.unique(return_counts=True)
    if (
        len(classes) > MAX_PREVIEW_SAMPLES
    ):  # A short prefix cannot cover them, and adjacent ones may be similar.
        shuffle = torch.from_numpy(generate_permutation(0, 0, len(classes)))
        classes, sizes = classes[shuffle], sizes[shuffle]
    positions = torch.cat([(torch.arange(size, dtype=torch.float64) + 0.5) / size for size in sizes.tolist()])
    return classes.repeat_interleave(sizes)[positions.argsort(stable=True)]
