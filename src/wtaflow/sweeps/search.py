"""The search for sampler settings that both `sweep --budget` and `improve` use.

It scans each axis coarsely, and then runs coordinate descent. In benchmarks/search_quality.py, that needs
fewer evaluations than a Gaussian process for `improve`, and misses a recall floor more often on a fine grid.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

from wtaflow.config import SamplingConfig

MIN_STRIDES_PER_AXIS = 8
"""The descent's largest stride is this fraction of an axis, or one value if the axis is short."""


class Measurement(Protocol):
    """The result at one point, such as a `Row`. A lower score is better."""

    @property
    def score(self) -> float: ...

    @property
    def recall(self) -> float: ...


@dataclass(frozen=True)
class Axis:
    """The values that the search may give to one field of `SamplingConfig`.

    Attributes:
        values: Numbers in ascending order, along which the search descends.
        scanned: Values that are all measured first: categorical values, or a coarse subset of `values`.
    """

    values: Sequence[Any] = ()
    scanned: Sequence[Any] = ()


def compute_cost(measurement: Measurement, min_recall: float) -> tuple[float, float]:
    """Return the sort key of a measurement: its shortfall from `min_recall`, and then its score."""
    return max(min_recall - measurement.recall, 0), measurement.score


def find_best_point(
    measure: Callable[[SamplingConfig], Measurement],
    axes: Mapping[str, Axis],
    start: SamplingConfig,
    *,
    min_recall: float = 0.0,
    max_evaluations: int | None = None,
) -> SamplingConfig:
    """Search `axes` for the lowest score, both overall and at a recall of `min_recall` or more.

    The choices depend only on the measurements, so a resumed job repeats them.

    Args:
        measure: Returns the result at a point. It is called at most once for each point.
        axes: The axis of each searched field of `SamplingConfig`, in the order in which they are scanned.
        start: The first point, which also gives the fields that are not searched.
        min_recall: The recall floor.
        max_evaluations: The maximum number of calls to `measure`.

    Returns:
        The point with the lowest score at the recall floor or, if none reaches it, with the highest recall.
    """
    results: dict[SamplingConfig, Measurement] = {}
    for point in islice(_generate_points(results, axes, start, min_recall), max_evaluations):
        results[point] = measure(point)
    return select_best_point(results, min_recall)


def select_best_point(results: Mapping[SamplingConfig, Measurement], min_recall: float) -> SamplingConfig:
    """Return the point with the lowest `compute_cost`. A tie goes to the earliest."""
    return min(results, key=lambda point: compute_cost(results[point], min_recall))


def _generate_points(
    results: Mapping[SamplingConfig, Measurement],
    axes: Mapping[str, Axis],
    start: SamplingConfig,
    min_recall: float,
) -> Iterator[SamplingConfig]:
    """Yield unmeasured points. The caller adds each to `results` before it requests the next."""
    yield start
    for name, axis in axes.items():
        best = select_best_point(results, 0.0)
        scanned = (replace(best, **{name: value}) for value in axis.scanned)
        yield from (point for point in scanned if point not in results)

    previous_count = 0
    while len(results) > previous_count:
        previous_count = len(results)
        for recall_floor in (0.0, min_recall):
            if (point := propose_point(results, axes, recall_floor)) is not None:
                yield point


def propose_point(
    results: Mapping[SamplingConfig, Measurement], axes: Mapping[str, Axis], min_recall: float
) -> SamplingConfig | None:
    """Return an unmeasured neighbour of the best point, or None at a local minimum.

    The best point alone would stall at the recall floor. So once the floor is reached, as in a progressive
    barrier method, the search also moves from the point that is closest to it among those with a lower score.
    """
    best = select_best_point(results, min_recall)
    infeasible = {point: result for point, result in results.items() if result.score < results[best].score}
    centers = [best]
    if infeasible and results[best].recall >= min_recall:
        centers.insert(0, select_best_point(infeasible, min_recall))
    neighbours = (neighbour for center in centers for neighbour in _generate_neighbours(center, axes))
    return next((point for point in neighbours if point not in results), None)


def _generate_neighbours(center: SamplingConfig, axes: Mapping[str, Axis]) -> Iterator[SamplingConfig]:
    """Yield the points that differ from `center` along one axis, halving the stride down to one value."""
    for level in range(max(len(axis.values) for axis in axes.values()).bit_length()):
        # A scanned axis is near its minimum already, so it comes last.
        for name, axis in sorted(axes.items(), key=lambda item: bool(item[1].scanned)):
            if getattr(center, name) in axis.values:
                index = axis.values.index(getattr(center, name))
                stride = max(len(axis.values) // MIN_STRIDES_PER_AXIS >> level, 1)
                for neighbour_index in (index - stride, index + stride):
                    if 0 <= neighbour_index < len(axis.values):
                        yield replace(center, **{name: axis.values[neighbour_index]})
