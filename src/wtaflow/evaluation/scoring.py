"""Score sets of samples against one reference."""

import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from wtaflow import metrics
from wtaflow.core.conditioning import Conditions
from wtaflow.errors import require
from wtaflow.evaluation.base_reference import BaseReference, RealFeatures, SampleFormat, choose_subset
from wtaflow.evaluation.feature_spaces import (
    R6_SPACES,
    EncoderOutputs,
    concatenate_outputs,
    extract_features,
    get_default_space,
)
from wtaflow.evaluation.ranking import (
    ENERGY_DISTANCE,
    FD,
    CustomRanking,
    EnergyRanking,
    MetricFunction,
    Ranking,
    compute_standard_error,
)
from wtaflow.metrics.frechet import FrechetPair
from wtaflow.metrics.neighbours import compute_overlap
from wtaflow.runtime.distributed import World

log = logging.getLogger(__name__)

RECALL_NEIGHBOUR_COUNT = 3
DENSITY_NEIGHBOUR_COUNT = 5
MAX_ENERGY_EXAMPLES = 2000
"""The most real examples in the features' energy distance, whose cost is quadratic in their number."""


@dataclass(frozen=True)
class Scores:
    """The result of `evaluate`: how close a set of samples is to a reference."""

    fd: float
    """The Fréchet distance in the first space or, with all of FD_r6's, their normalised mean."""
    precision: float | None
    """None, like `recall`, if the reference has only statistics."""
    recall: float | None
    count: int
    space: str
    """The feature space. In "a+b", FD is in a, and precision and recall in b."""
    reference: str
    """The reference's fingerprint."""
    more: dict[str, float] = field(default_factory=dict)
    """Standard errors, and the other metrics that the spaces support."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The sampling settings, if the samples were generated from a model."""
    metric: str = FD
    """The name of `score`: "fd", "energy score", "energy distance", or the name of the user's function."""

    @property
    def score(self) -> float:
        """The value of `metric`. Lower is better."""
        return self.more.get("metric_value", self.fd)

    @property
    def score_error(self) -> float:
        """The standard error of `score`."""
        return self.more.get("metric_error", self.more["fd_error"])

    def to_json(self) -> str:
        """Return every value, those of `more` and `generation` included, as one flat JSON object."""
        flat = {name: value for name, value in asdict(self).items() if not isinstance(value, dict)}
        return json.dumps(flat | self.more | self.generation, indent=2)


class Scorer:
    """Scores many sets of samples. Every process extracts features, and the main one holds the reference's.

    Args:
        reference: The real data.
        spaces: The names of one or more feature spaces, or "auto".
        image_format: The samples' size and channel count, or None if they are not images.
        device: Where the encoders run.
        world: The processes that share the work. All of them must construct the scorer.
        quiet: Show no progress bar.
        metric: The user's function of the samples, which then replaces the default ranking.

    Raises:
        WtaflowError: If a space is unknown, or does not suit the reference.
    """

    def __init__(
        self,
        reference: BaseReference,
        spaces: str | Sequence[str],
        image_format: SampleFormat,
        device: torch.device,
        world: World,
        quiet: bool,
        metric: MetricFunction | None = None,
    ) -> None:
        self.reference = reference
        self.world = world
        self.device = device
        self.ranking = reference.build_default_ranking() if metric is None else CustomRanking(metric)
        requested = [spaces] if isinstance(spaces, str) else list(spaces)
        defaults = reference.list_default_spaces() or [get_default_space(image_format)]
        names = [name for entry in requested for name in (defaults if entry == "auto" else [entry])]
        self.spaces = reference.open_spaces(names, device)
        self.fd_space_names = [space.name for space in self.spaces if space.name != "dreamsim"]
        require(self.fd_space_names, "DreamSim measures diversity only. Add another feature space to space.")
        reference.check_spaces(self.fd_space_names, "auto" in requested, image_format)
        self.fingerprint = reference.compute_fingerprint(image_format)
        self._real: dict[str, RealFeatures] = {}

        def load_real_features() -> tuple[str | None, dict[str, float]]:
            for space in self.spaces:
                if space.name in self.fd_space_names:
                    self._real[space.name] = reference.load_features(space, image_format, quiet)
            stored = (
                name
                for name, real in self._real.items()
                if real.sets["features"].optional_features is not None
            )
            normalisers = {name: real.normaliser for name, real in self._real.items() if real.normaliser}
            return next(stored, None), normalisers

        self._neighbour_space, normalisers = world.run_on_main(load_real_features)
        if normalisers.keys() >= set(R6_SPACES):
            self._normalisers = {name: normalisers[name] for name in R6_SPACES}
            # The published constants apply to ImageNet-256 only, and so does the name.
            self.name = "fd_r6" if reference.is_imagenet else "fd_heldout6"
        else:
            self.name = self.fd_space_names[0]
            self._normalisers = {self.name: 1.0}
        if self._neighbour_space not in (None, self.name):
            self.name += f"+{self._neighbour_space}"

    @property
    def metric(self) -> str:
        """The name of the ranking metric."""
        return FD if self.ranking is None else self.ranking.name

    def with_ranking(self, ranking: Ranking) -> "Scorer":
        """Return a scorer that ranks by `ranking`, and shares this one's encoders and real features."""
        scorer = copy.copy(self)
        scorer.ranking = ranking
        return scorer

    def build_feature_energy_ranking(self) -> Ranking:
        """Return the energy distance between features, which unlike FD is unbiased. This is a collective."""
        real = self.world.run_on_main(lambda: self._select_real_features(MAX_ENERGY_EXAMPLES).cpu())
        return EnergyRanking(ENERGY_DISTANCE, real, None, self._neighbour_space)

    def count_real_examples(self) -> int:
        """Return the number of real examples in precision and recall. Only the main process may call this."""
        return len(self._get_real_features())

    def estimate_fd_bias(self, count: int) -> float:
        """Estimate the FD of `count` perfect samples, as a fraction of the features' total variance."""

        def estimate_bias() -> float:
            real = self._select_real_features(count + MAX_ENERGY_EXAMPLES)
            samples, rest = real.tensor_split([min(count, len(real) // 2)])
            return float(metrics.frechet_distance(rest, samples) / real.var(0).sum())

        return self.world.run_on_main(estimate_bias)

    def warn_if_biased(self, count: int) -> None:
        """Log a warning if FD is the ranking metric and `count` does not exceed the feature dimension."""
        if self.ranking is not None or not self.world.is_main:
            return
        dimension = max(self._real[name].sets["features"].dimensions for name in self._normalisers)
        if count <= dimension:
            log.warning(
                "With %d samples in %d dimensions, FD is mostly sampling bias, which favours low variety.",
                count,
                dimension,
            )

    def require_real_features(self) -> None:
        """Raise a WtaflowError with the reason, if the reference does not support precision and recall."""
        if self._neighbour_space is None:
            self.world.run_on_main(self._get_real_features)

    def score_samples(
        self,
        generate_batches: Callable[[range], Iterable[Tensor]],
        count: int,
        labels: Tensor | None,
        conditions: Conditions,
    ) -> Scores:
        """Score one set of samples. They are kept in memory only if the ranking requires them.

        Args:
            generate_batches: Yields the samples at a range of indices, in batches.
            count: The number of samples over all processes.
            labels: Each sample's class [count], if it has one.
            conditions: The samples' labels or other conditions.

        Raises:
            WtaflowError: If `count` is too small for the nearest-neighbour metrics.
        """
        require(
            count > RECALL_NEIGHBOUR_COUNT,
            f"The metrics need over {RECALL_NEIGHBOUR_COUNT} samples, not {count}.",
        )
        ranking = self.ranking
        local_samples: list[Tensor] = []

        def iterate_batches() -> Iterator[Tensor]:
            for batch in generate_batches(self.world.get_local_range(count)):
                if ranking is not None and ranking.feature_space is None:
                    local_samples.append(batch.cpu())
                yield batch

        outputs_by_rank = self.world.gather_objects(extract_features(self.spaces, iterate_batches()))
        samples_by_rank = self.world.gather_objects(local_samples)

        def compute_scores() -> Scores:
            outputs = concatenate_outputs(outputs_by_rank)
            scores = self._score_features(outputs, count, labels)
            if ranking is None:
                return scores
            if ranking.feature_space is None:
                inputs = torch.cat([batch for batches in samples_by_rank for batch in batches])
            else:
                inputs = outputs[ranking.feature_space, "features"]
            value, error = ranking.score_samples(
                inputs, conditions, self.reference.find_group_ids(conditions)
            )
            more = {"metric_value": value, "metric_error": error} | scores.more
            return replace(scores, metric=ranking.name, more=more)

        return self.world.run_on_main(compute_scores)

    def _get_real_features(self) -> Tensor:
        return self._real[self._neighbour_space or self.fd_space_names[0]].sets["features"].features

    def _select_real_features(self, max_count: int) -> Tensor:
        real = self._get_real_features()
        return real[choose_subset(len(real), max_count)]

    def _score_features(self, outputs: EncoderOutputs, count: int, labels: Tensor | None) -> Scores:
        generated = {
            name: metrics.FeatureSet(outputs[name, "features"].to(self.device))
            for name in self.fd_space_names
        }
        real = {name: self._real[name].sets["features"] for name in self.fd_space_names}
        pairs = {name: FrechetPair(real[name], generated[name]) for name in self.fd_space_names}
        distances = {name: pair.compute_distance() for name, pair in pairs.items()}
        # Eq. 14, with a normaliser of 1 for a single space. It is linear, so it also combines the influences.
        fd = metrics.fd_r6({name: distances[name] for name in self._normalisers}, self._normalisers)
        influences = {name: pairs[name].compute_influences() for name in self._normalisers}
        more = {"fd_error": compute_standard_error(metrics.fd_r6(influences, self._normalisers), labels)}

        precision = recall = None
        if (name := self._neighbour_space) is not None:
            density_k = min(DENSITY_NEIGHBOUR_COUNT, len(real[name].features) - 1)
            result = compute_overlap(real[name], generated[name], RECALL_NEIGHBOUR_COUNT, density_k)
            precision = result.precision
            recall = result.recall
            more |= {
                "precision_error": compute_standard_error(result.is_precise, labels),
                "recall_error": compute_standard_error(count * result.exclusive_recalls, labels),
                "density": result.density,
                "coverage": result.coverage,
            }
        if len(distances) > 1:
            more |= {f"fd_{name}": distance for name, distance in distances.items() if name != "inception"}
        if "inception" in distances:
            more["fid"] = distances["inception"]
            more["inception_score"] = metrics.inception_score(outputs["inception", "logits"])
            if (spatial := self._real["inception"].sets.get("spatial")) is not None:
                more["sfid"] = metrics.frechet_distance(spatial, outputs["inception", "spatial"])
        if labels is not None and len(labels.unique()) < count:
            for metric, name in (("diversity", self.fd_space_names[0]), ("dreamsim", "dreamsim")):
                if (name, "features") in outputs:
                    more[metric] = metrics.within_class_diversity(outputs[name, "features"], labels)
        return Scores(fd, precision, recall, count, self.name, self.fingerprint, more)
