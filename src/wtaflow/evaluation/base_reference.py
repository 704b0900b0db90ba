"""The interface of a reference: the real data that samples are compared with.

`ImageReference` is for images and `TensorReference` for any other samples. `open_reference` chooses between
them, so that the scoring code is independent of the kind of samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wtaflow.config import SamplingConfig
from wtaflow.core.conditioning import Conditions
from wtaflow.core.model import FlowModel
from wtaflow.evaluation.feature_spaces import FeatureSpace
from wtaflow.evaluation.ranking import Ranking
from wtaflow.metrics.feature_set import FeatureSet
from wtaflow.runtime.randomness import generate_permutation

MAX_NEIGHBOUR_EXAMPLES = 10_000
"""As ADM does, precision and recall use at most this many real examples; the statistics use them all."""

SampleFormat = Any
"""The samples' `ImageFormat` for a reference of images. A reference of tensors gets None, and ignores it."""
ConditionChooser = Callable[[SamplingConfig, int], Conditions]
"""Returns the labels or other conditions for a number of samples at one operating point."""


def choose_subset(count: int, max_count: int) -> torch.Tensor:
    """Return the indices of a fixed random subset of `count` real examples, which may be sorted by class."""
    return torch.from_numpy(generate_permutation(0, 0, count)[:max_count])


@dataclass(frozen=True)
class RealFeatures:
    """A reference's features in one space."""

    sets: dict[str, FeatureSet]
    """By the encoder's output: "features" and, for ADM's Inception, "spatial"."""
    normaliser: float | None = None
    """For FD_r6's spaces: the distance of held-out real images from the rest."""


class BaseReference(ABC):
    """Real data, and the parts of scoring that depend on its kind."""

    matches_class_frequencies = False
    """Whether generated images follow the real class frequencies, and not equal ones."""

    @property
    def is_imagenet(self) -> bool:
        """Whether it has all the released statistics that FD_r6's constants belong to."""
        return False

    @abstractmethod
    def list_default_spaces(self) -> list[str]:
        """Return the feature spaces that "auto" stands for. If there are none, the image format decides."""

    @abstractmethod
    def open_spaces(self, names: Sequence[str], device: torch.device) -> list[FeatureSpace]:
        """Return the spaces of these names, or raise a WtaflowError if one cannot take such samples."""

    def check_spaces(self, compared: Sequence[str], is_automatic: bool, image_format: SampleFormat) -> None:
        """Raise a WtaflowError unless samples of this format can be compared with it in these spaces.

        `is_automatic` says whether any of them came from `space="auto"`.
        """

    @abstractmethod
    def load_features(self, space: FeatureSpace, image_format: SampleFormat, quiet: bool) -> RealFeatures:
        """Return the real features in one space. `quiet` hides the progress bar."""

    @abstractmethod
    def build_condition_chooser(self, model: FlowModel) -> ConditionChooser:
        """Return a function that chooses conditions for the model's samples, to match this data.

        A wrapped model takes the shape of a reference of tensors.

        Raises:
            WtaflowError: If the data's classes or shape do not suit the model.
        """

    def build_default_ranking(self) -> Ranking | None:
        """Return the default ranking, or None for FD."""
        return None

    def find_group_ids(self, conditions: Conditions) -> torch.Tensor | None:
        """Return the group, such as an episode, that each row of `conditions` is from, if it has groups."""
        return None

    def get_preview_count(self, image_format: SampleFormat) -> int:
        """Return the number of samples in a preview grid, which is 0 unless they are images."""
        return 0

    @abstractmethod
    def compute_fingerprint(self, image_format: SampleFormat) -> str:
        """Return a digest of the examples, the statistics, and the images' size and channel count."""
