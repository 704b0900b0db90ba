"""The search stage: every variant gets the same search for sampler settings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from wtaflow.config import SamplingConfig
from wtaflow.core.diffusion import Diffusion
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs.job_context import JobContext, Variant, prepare_for_evaluation
from wtaflow.jobs.start_times import (
    SCANNED_START_TIMES,
    can_start_at,
    list_start_times,
    translate_start_time,
)
from wtaflow.runtime.progress import show_progress
from wtaflow.sweeps.named_model import can_be_guided
from wtaflow.sweeps.result_store import ResultStore
from wtaflow.sweeps.rows import FD, Row
from wtaflow.sweeps.search import Axis, find_best_point

log = logging.getLogger(__name__)

GUIDANCES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
CODE_SCALES = (0.0, 0.5, 1.0, 1.5)
SOLVERS = ("euler", "multistep")
INITIAL_POINT = SamplingConfig(guidance=0.5, solver="multistep", code_scale=1.0)
MAX_FD_BIAS = 0.25
"""As a fraction of the features' variance. The bias shrinks with the samples' variety, so it rewards blur."""

Evaluator = Callable[[Variant, SamplingConfig], Row]
"""Measures a variant at a point, or returns the stored row of that measurement."""


@dataclass(frozen=True)
class SearchResult:
    """The outcome of the search.

    Attributes:
        best_points: By variant name and number of calls.
        rows: Every measurement, by variant name and point.
    """

    best_points: dict[tuple[str, int], SamplingConfig] = field(default_factory=dict)
    rows: dict[tuple[str, SamplingConfig], Row] = field(default_factory=dict)

    def get_best_row(self, name: str, calls: int) -> Row:
        """Return the measurement of the best point of the variant `name` at `calls`."""
        return self.rows[name, self.best_points[name, calls]]


def create_evaluator(context: JobContext, store: ResultStore, sample_count: int, stage: str) -> Evaluator:
    """Return an evaluator that writes to `store`. It keeps only its most recent variant on the device."""
    prepare = lru_cache(maxsize=1)(partial(prepare_for_evaluation, context, reference=store.scorer.reference))
    return lambda variant, point: store.measure_point(prepare(variant), point, sample_count, stage)


def choose_ranking(scorer: Scorer, sample_count: int) -> Scorer:
    """Return `scorer`, or one that ranks by the unbiased energy distance if FD needs more samples."""
    if scorer.metric != FD or scorer.estimate_fd_bias(sample_count) <= MAX_FD_BIAS:
        return scorer
    log.info("%d samples are too few for FD, so their features' energy distance ranks them.", sample_count)
    return scorer.with_ranking(scorer.build_feature_energy_ranking())


def search_sampler_settings(
    variants: Mapping[str, Variant],
    calls: Sequence[int],
    base_point: SamplingConfig,
    evaluate: Evaluator,
    previous: SearchResult | None = None,
    quiet: bool = True,
) -> SearchResult:
    """Find each variant's best point at each of `calls`. Variants in `previous` are not searched again.

    A search can miss a setting, whose gain would then be credited to the variant that found it. So every
    variant is then measured at every other's best points, until no best point changes.
    """
    previous = previous or SearchResult()
    best_points = dict(previous.best_points)
    rows = dict(previous.rows)

    def measure(variant: Variant, point: SamplingConfig) -> Row:
        if (variant.name, point) not in rows:
            rows[variant.name, point] = evaluate(variant, point)
        return rows[variant.name, point]

    pending = [variant for name, variant in variants.items() if (name, calls[0]) not in best_points]
    with show_progress("Searching", len(pending) * sum(calls), quiet=quiet, percent=True) as advance:
        for variant in pending:
            point = INITIAL_POINT
            for steps in sorted(calls, reverse=True):  # Each search starts from the previous one's result.
                advance(0, f"{variant.name}, {steps} calls")
                start = build_initial_point(variant, base_point, steps, point)
                point = find_best_point(partial(measure, variant), _build_axes(variant, steps), start)
                best_points[variant.name, steps] = point
                advance(steps)

        last_points = None
        while last_points != best_points:
            last_points = dict(best_points)
            for name, variant in variants.items():
                for point in _list_other_best_points(variants, best_points, variant):
                    if measure(variant, point).score < rows[name, best_points[name, point.steps]].score:
                        best_points[name, point.steps] = point
    return SearchResult(best_points, rows)


def transfer_point(
    point: SamplingConfig, source: Variant, target: Variant, fallback: SamplingConfig
) -> SamplingConfig:
    """Convert a point of `source` to one of `target`. `fallback` supplies what cannot transfer."""
    first_time = translate_start_time(point.first_time, source.model, target.model, point.steps)
    is_valid_start = can_start_at(target.model.flow, first_time, point.steps)
    both_have_codes = source.model.code_dim and target.model.code_dim
    return replace(
        point,
        first_time=first_time if is_valid_start else fallback.first_time,
        code_scale=point.code_scale if both_have_codes else fallback.code_scale,
    )


def build_initial_point(
    variant: Variant, base_point: SamplingConfig, steps: int, preferred: SamplingConfig = INITIAL_POINT
) -> SamplingConfig:
    """Return `base_point` with the searched settings of `preferred`, where they are valid for `variant`."""
    settings = {}
    for name, axis in _build_axes(variant, steps).items():
        values = (*axis.scanned, *axis.values)
        settings[name] = getattr(preferred, name) if getattr(preferred, name) in values else values[0]
    return replace(base_point, steps=steps, **settings)


def estimate_point_count(variant: Variant) -> float:
    """Return the expected points of one variant at one number of calls, other variants' best included."""
    guidance_points = 3.5 if can_be_guided(variant.model, variant.guide) else 0
    start_points = len(SCANNED_START_TIMES) + 2 if isinstance(variant.model.flow, Diffusion) else 0
    return 2.5 + guidance_points + start_points


def _build_axes(variant: Variant, steps: int) -> dict[str, Axis]:
    """Return the values of each setting that affect `variant`. `first_time=None` is its default start."""
    flow = variant.model.flow
    solvers: Sequence[str] = ("euler",)
    if isinstance(flow, Diffusion) and steps > 1:
        solvers = (*SOLVERS, "dpm") if flow.solver == "dpm" else SOLVERS
    elif steps > 2:  # For up to two steps of a flow model, the solvers are equivalent.
        solvers = SOLVERS
    start_times = list_start_times(flow, steps)
    default_start = [None] if can_start_at(flow, None, steps) else []
    scanned_times = [*default_start, *(time for time in start_times if time in SCANNED_START_TIMES)]
    return {
        "first_time": Axis(start_times, scanned=scanned_times),
        "guidance": Axis(GUIDANCES if can_be_guided(variant.model, variant.guide) else (0.0,)),
        "solver": Axis(scanned=solvers),
        "code_scale": Axis(CODE_SCALES if variant.model.code_dim else (0.0,)),
    }


def _list_other_best_points(
    variants: Mapping[str, Variant], best_points: Mapping[tuple[str, int], SamplingConfig], target: Variant
) -> list[SamplingConfig]:
    """Return the other variants' best points, converted to points of `target`."""
    points = []
    for (name, calls), point in best_points.items():
        if name != target.name and (target.name, calls) in best_points:
            points.append(transfer_point(point, variants[name], target, best_points[target.name, calls]))
            if point.first_time is None and can_start_at(target.model.flow, None, calls):
                points.append(replace(points[-1], first_time=None))
    return points
