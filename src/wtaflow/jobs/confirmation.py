"""The confirmation stage: measures the search's best points on noise that did not select them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wtaflow.config import SamplingConfig
from wtaflow.config.sampling import POINT_SETTINGS
from wtaflow.jobs.job_context import Variant
from wtaflow.jobs.sampler_search import Evaluator, SearchResult, transfer_point
from wtaflow.jobs.start_times import can_start_at
from wtaflow.runtime.progress import show_progress
from wtaflow.sweeps.verdict import Result, Verdict


def confirm_results(
    variants: Mapping[str, Variant],
    search: SearchResult,
    calls: Sequence[int],
    evaluate: Evaluator,
    quiet: bool = True,
) -> list[Verdict]:
    """Return a verdict for each of `calls`. `variants` is ordered from the simplest model."""
    verdicts = [Verdict(steps, {}) for steps in calls]
    with show_progress("Confirming", len(variants) * sum(calls), quiet=quiet, percent=True) as advance:
        for name, variant in variants.items():
            for verdict in verdicts:
                verdict.results[name] = confirm_point(
                    variant, search.best_points[name, verdict.calls], evaluate
                )
                advance(verdict.calls, name)
        return [_recheck_simpler_variants(variants, search, verdict, evaluate) for verdict in verdicts]


def confirm_point(variant: Variant, point: SamplingConfig, evaluate: Evaluator) -> Result:
    """Measure `variant` at `point`, with the seed after the search's."""
    row = evaluate(variant, replace(point, seed=point.seed + 1))
    guide = row.guide.partition(" ")[0] if point.guidance else None
    return Result(row.score, row.score_error, describe_point(point) | {"guide": guide}, row.preview_id)


def choose_many_step_point(
    baseline: Variant, best_point: SamplingConfig, steps: int, evaluate: Evaluator
) -> SamplingConfig:
    """Return `best_point` with `steps` steps, at its own start time or the default, whichever is better.

    A late start that suits few steps may harm many.
    """
    tuned = replace(best_point, steps=steps)
    default = replace(tuned, first_time=None)
    if tuned == default or not can_start_at(baseline.model.flow, tuned.first_time, steps):
        return default
    return min((default, tuned), key=lambda point: evaluate(baseline, point).score)


def describe_point(point: SamplingConfig) -> dict[str, Any]:
    """Return the searched settings of `point` as JSON values."""
    settings = {name: getattr(point, name) for name in POINT_SETTINGS}
    return settings if point.first_time is None else settings | {"first_time": point.first_time}


def restore_point(base_point: SamplingConfig, settings: Mapping[str, Any]) -> SamplingConfig:
    """Invert `describe_point`. `base_point` supplies the settings that the search does not vary."""
    searched: dict[str, Any] = {name: settings.get(name) for name in (*POINT_SETTINGS, "first_time")}
    return replace(base_point, **searched)


def _recheck_simpler_variants(
    variants: Mapping[str, Variant], search: SearchResult, verdict: Verdict, evaluate: Evaluator
) -> Verdict:
    """Confirm each simpler variant at the winner's settings too, and keep its lower score.

    The search has few samples, so its noise may have given a simpler variant worse settings.
    """
    names = list(variants)
    best_points = {name: search.best_points[name, verdict.calls] for name in names}
    confirmed = set(best_points.items())
    while True:
        winner = verdict.best
        results = dict(verdict.results)
        winning_point = restore_point(best_points[winner], results[winner].settings)
        for name in names[: names.index(winner)]:
            point = transfer_point(winning_point, variants[winner], variants[name], best_points[name])
            if (name, point) not in confirmed and not _is_ruled_out(search, name, point):
                confirmed.add((name, point))
                result = confirm_point(variants[name], point, evaluate)
                results[name] = min(results[name], result, key=lambda each: each.score)
        if results == verdict.results:
            return verdict
        verdict = Verdict(verdict.calls, results)


def _is_ruled_out(search: SearchResult, name: str, point: SamplingConfig) -> bool:
    """Return whether the search found `point` significantly worse than the variant's best point."""
    if (row := search.rows.get((name, point))) is None:
        return False
    best = search.get_best_row(name, point.steps)
    return Result(best.score, best.score_error, {}).is_significantly_better(
        Result(row.score, row.score_error, {})
    )
