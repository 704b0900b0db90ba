"""Metrics that rank samples in place of FD: the energy score, and the user's own function."""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from wtaflow.core.conditioning import Conditions, Leaf, flatten_with_paths, map_conditions
from wtaflow.errors import require
from wtaflow.metrics.energy import energy_score
from wtaflow.runtime.randomness import hash_rows, use_seed

FD = "fd"
ENERGY_SCORE = "energy score"
ENERGY_DISTANCE = "energy distance"
ENERGY_EXPONENTS = {ENERGY_SCORE: 1.0, ENERGY_DISTANCE: 0.25}
"""Between whole sets, distances from mode to mode dominate at exponent 1, and mask samples between modes."""
MetricFunction = Callable[..., Any]
"""`metric(samples, conditions)` or `metric(samples)`: one number, or one for each sample. Lower is better."""
SAMPLES_PER_CONDITION = 4
"""With many distinct conditions, each selected one gets this many samples, to estimate their spread."""
ERROR_BLOCK_COUNT = 10
"""A function that returns one number for all samples also runs on this many blocks, for a standard error."""


class Ranking(Protocol):
    """A metric that ranks sets of samples in place of FD."""

    @property
    def name(self) -> str:
        """The metric's name in scores, rows and verdicts."""

    @property
    def feature_space(self) -> str | None:
        """The space whose features `measure` takes, or None if it takes the samples themselves."""

    def score_samples(
        self, samples: Tensor, conditions: Conditions, episode_ids: Tensor | None = None
    ) -> tuple[float, float]:
        """Return the value, of which lower is better, and its standard error.

        `episode_ids` has each sample's group id in the reference. Samples of one group are not independent.
        """


@dataclass(frozen=True)
class EnergyRanking:
    """The energy score against real examples [N, ...], or their features, and their conditions."""

    name: str
    real: Tensor
    conditions: Conditions
    feature_space: str | None = None

    def score_samples(
        self, samples: Tensor, conditions: Conditions, episode_ids: Tensor | None = None
    ) -> tuple[float, float]:
        real_groups, groups = assign_condition_ids(self.conditions, conditions)
        energy = energy_score(self.real, samples, real_groups, groups, exponent=ENERGY_EXPONENTS[self.name])
        if not _has_many_conditions(energy.groups):
            return energy.score, compute_standard_error(energy.influences, energy.groups)
        if episode_ids is not None and groups is not None:
            episode_ids = look_up_ids(groups, episode_ids, energy.groups)
        return energy.score, _compute_clustered_error(energy.terms, energy.groups, episode_ids)


class CustomRanking:
    """The user's metric function."""

    feature_space = None

    def __init__(self, function: MetricFunction) -> None:
        require(callable(function), f"metric must be a function of the samples, not {function!r}.")
        self._function = function
        name = getattr(function, "__name__", type(function).__name__)
        self.name = "metric" if name in ("<lambda>", "partial", FD) else name
        self._takes_conditions = any(
            parameter.kind is parameter.VAR_POSITIONAL
            or (
                index == 1
                and (parameter.default is parameter.empty or parameter.name in ("conditions", "labels"))
            )
            for index, parameter in enumerate(inspect.signature(function).parameters.values())
        )

    def score_samples(
        self, samples: Tensor, conditions: Conditions, episode_ids: Tensor | None = None
    ) -> tuple[float, float]:
        values = self._evaluate_function(samples, conditions)
        require(values.isfinite().all(), f"The metric {self.name} returned a value that is not finite.")
        if len(values) > 1:
            (groups,) = assign_condition_ids(conditions)
            if groups is not None and _has_many_conditions(groups):
                return float(values.mean()), _compute_clustered_error(values, groups, episode_ids)
            return float(values.mean()), compute_standard_error(values, None)
        blocks = torch.arange(len(samples)).tensor_split(min(ERROR_BLOCK_COUNT, len(samples) // 2))
        block_values = [
            self._evaluate_function(samples[rows], map_conditions(itemgetter(rows), conditions))
            for rows in blocks
        ]
        return float(values), compute_standard_error(torch.cat(block_values), None)

    def compute_fingerprint(self, samples: Tensor, conditions: Conditions) -> str:
        """Return a digest of the function's values on `samples`, which detects edits to the function."""

        def compute_values() -> bytes:
            with use_seed(0):
                return self._evaluate_function(samples, conditions).half().numpy().tobytes()

        values = compute_values()
        if values != compute_values():  # A nondeterministic function, such as a simulator, has only its name.
            values = self.name.encode()
        return f"m{hashlib.sha256(values).hexdigest()[:16]}"

    def _evaluate_function(self, samples: Tensor, conditions: Conditions) -> Tensor:
        result = self._function(samples, conditions) if self._takes_conditions else self._function(samples)
        require(result is not None, f"The metric {self.name} returned nothing.")
        values = torch.as_tensor(result).detach().cpu().double().flatten()
        require(
            len(values) in (1, len(samples)),
            f"The metric {self.name} must return one number, or one for each of the {len(samples)} samples, "
            f"and it returned {len(values)}.",
        )
        return values


def assign_condition_ids(*condition_sets: Conditions) -> list[Tensor | None]:
    """Return, for each set, an integer id for each example. Equal conditions get equal ids."""
    leaves_by_set = [flatten_with_paths(conditions) for conditions in condition_sets]
    if not all(leaves_by_set):
        return [None] * len(condition_sets)
    require(
        all(leaves.keys() == leaves_by_set[0].keys() for leaves in leaves_by_set),
        f"The samples need the same conditions as the reference: {', '.join(leaves_by_set[0])}.",
    )
    hashes = [
        torch.stack([_hash_leaf(leaves[name]) for name in leaves_by_set[0]], dim=1)
        for leaves in leaves_by_set
    ]
    groups = torch.cat(hashes).unique(dim=0, return_inverse=True)[1]
    return list(groups.split([len(rows) for rows in hashes]))


def _has_many_conditions(groups: Tensor) -> bool:
    """Return whether the conditions are a random draw from many, and not a fixed set of a few labels."""
    count = len(groups.unique())
    return count > 1 and 2 * SAMPLES_PER_CONDITION * count > len(groups)


def look_up_ids(keys: Tensor, ids: Tensor, queries: Tensor) -> Tensor:
    """Return, for each of `queries`, the entry of `ids` at its first occurrence in `keys`."""
    sorted_keys, order = keys.sort(stable=True)
    return ids[order[torch.searchsorted(sorted_keys, queries)]]


def _compute_clustered_error(values: Tensor, groups: Tensor, episode_ids: Tensor | None) -> float:
    """Return the standard error with each condition as one observation, since models differ by condition.

    The frames of an episode are correlated, so the error is at least the cluster-robust one over episodes.
    """
    _, members, sizes = groups.unique(return_inverse=True, return_counts=True)
    error = compute_standard_error(members.bincount(values) / sizes, None)
    if episode_ids is None or (count := len(episode_ids.unique())) < 2:
        return error
    residuals = episode_ids.bincount(values - values.mean())
    return max(error, math.sqrt(count / (count - 1) * residuals.square().sum()) / len(values))


def _hash_leaf(leaf: Leaf) -> Tensor:
    if isinstance(leaf, Tensor):
        return hash_rows(leaf.reshape(len(leaf), -1).cpu())
    return torch.tensor([hash(text) for text in leaf])


def compute_standard_error(values: Tensor, labels: Tensor | None) -> float:
    """Return the standard error of the mean of one value for each sample.

    The samples' classes are fixed, so only the within-class variance counts.
    """
    values = values.double()
    if labels is None or 2 * len(labels.unique()) > len(labels):
        labels = torch.zeros(len(values), dtype=torch.long)
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    residuals = values - (classes.bincount(values) / counts)[classes]
    return math.sqrt(residuals.square().sum() / (len(values) - len(counts)) / len(values))
