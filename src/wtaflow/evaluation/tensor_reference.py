"""The reference for samples that are not images, whose values serve as their features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtaflow.config import SamplingConfig
from wtaflow.core.conditioning import Conditions, map_conditions
from wtaflow.core.model import FlowModel
from wtaflow.data.tensors import open_tensors
from wtaflow.errors import require
from wtaflow.evaluation.base_reference import (
    MAX_NEIGHBOUR_EXAMPLES,
    BaseReference,
    ConditionChooser,
    RealFeatures,
    choose_subset,
)
from wtaflow.evaluation.feature_spaces import EncoderOutputs, FeatureSpace
from wtaflow.evaluation.ranking import (
    ENERGY_DISTANCE,
    ENERGY_SCORE,
    SAMPLES_PER_CONDITION,
    EnergyRanking,
    Ranking,
    assign_condition_ids,
    look_up_ids,
)
from wtaflow.metrics.feature_set import FeatureSet, Moments
from wtaflow.runtime.budgets import MAX_AUTO_BATCH_SIZE
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.sampler import choose_labels
from wtaflow.wrappers.model_utils import register_batch

DATA_SPACE = "data"
MAX_FEATURE_DIMENSION = 8192
SKETCH_DIMENSION = 2048
"""Samples above `MAX_FEATURE_DIMENSION` are hashed to this dimension, to limit the covariance's size."""


class DataSpace(FeatureSpace):
    """The space with no encoder: a sample's features are its flattened values."""

    @property
    def batch_size(self) -> int:
        return MAX_AUTO_BATCH_SIZE

    def compute_local_digest(self) -> str:
        return ""

    @torch.no_grad()
    def encode(self, samples: Tensor) -> EncoderOutputs:
        return {(self.name, "features"): _flatten_samples(samples.float().cpu())}


class TensorReference(BaseReference):
    """Real examples in model space, for a model without an image format.

    Args:
        source: Anything that `open_tensors` takes. The samples take its conditions, if it has any.
        model: The model that generates the samples, whose backbone masks the examples' padding.
        match_class_frequencies: Only recorded in a sweep's rows: the samples always follow the examples.

    Raises:
        WtaflowError: If the source is of another kind.
    """

    def __init__(
        self, source: Any, model: FlowModel | None = None, match_class_frequencies: bool = False
    ) -> None:
        self.matches_class_frequencies = match_class_frequencies
        self.examples = open_tensors(source, model)
        data, conditions = self.examples.data, self.examples.conditions
        self._data = data if model is None else model.backbone.zero_padded_values(data, conditions)

    def list_default_spaces(self) -> list[str]:
        return [DATA_SPACE]

    def open_spaces(self, names: Sequence[str], device: torch.device) -> list[FeatureSpace]:
        require(set(names) <= {DATA_SPACE}, "Feature spaces are for images, which this model does not make.")
        return [DataSpace(DATA_SPACE, device)]

    def load_features(self, space: FeatureSpace, image_format: None, quiet: bool) -> RealFeatures:
        rows = _flatten_samples(self._data)
        subset = rows[choose_subset(len(rows), MAX_NEIGHBOUR_EXAMPLES)].to(space.device)
        return RealFeatures({"features": FeatureSet(subset, Moments.from_features(rows).to_statistics())})

    def build_condition_chooser(self, model: FlowModel) -> ConditionChooser:
        register_batch(model, *self.examples.load_batch(PerExampleRng(0, 0, 2)))
        if self.examples.conditions is None:
            return lambda point, count: choose_labels(model, count, [], point)

        def choose_conditions(point: SamplingConfig, count: int) -> Conditions:
            has_many_conditions = (
                self.has_continuous_conditions or SAMPLES_PER_CONDITION * self._condition_count > count
            )
            repeats = SAMPLES_PER_CONDITION if has_many_conditions else 1
            return self.examples.get_conditions(
                PerExampleRng(point.seed, 0, count).select_examples(np.arange(count) // repeats)
            )

        return choose_conditions

    @property
    def has_continuous_conditions(self) -> bool:
        """Whether few examples share their conditions, unlike examples with labels."""
        return 2 * SAMPLES_PER_CONDITION * self._condition_count > len(self._data)

    @cached_property
    def _condition_count(self) -> int:
        """The number of distinct conditions among the examples."""
        (groups,) = assign_condition_ids(self.examples.conditions)
        return 0 if groups is None else len(groups.unique())

    def build_default_ranking(self) -> Ranking:
        # FD sees only a mean and a covariance of the raw values, and none of the conditions.
        if self.has_continuous_conditions:
            return EnergyRanking(ENERGY_SCORE, self._data, self.examples.conditions)
        indices = choose_subset(len(self._data), MAX_NEIGHBOUR_EXAMPLES)
        conditions = map_conditions(lambda values: values[indices], self.examples.conditions)
        return EnergyRanking(ENERGY_DISTANCE, self._data[indices], conditions)

    def find_group_ids(self, conditions: Conditions) -> Tensor | None:
        if self.examples.group_ids is None:
            return None
        real, queries = assign_condition_ids(self.examples.conditions, conditions)
        if real is None or queries is None or not torch.isin(queries, real).all():
            return None
        return look_up_ids(real, self.examples.group_ids, queries)

    def compute_fingerprint(self, image_format: None) -> str:
        return f"r{self.examples.compute_fingerprint()}"


def _flatten_samples(samples: Tensor) -> Tensor:
    """Return each sample's flattened values or, if they are too many, a count sketch of them."""
    rows = samples.flatten(1)
    if rows.shape[1] <= MAX_FEATURE_DIMENSION:
        return rows
    buckets, signs = PerExampleRng(0, 0, 2).uniform("sketch", rows.shape[1])
    signed = rows * torch.where(signs < 0.5, -1, 1)
    return rows.new_zeros(len(rows), SKETCH_DIMENSION).index_add_(
        1, (buckets * SKETCH_DIMENSION).long(), signed
    )
