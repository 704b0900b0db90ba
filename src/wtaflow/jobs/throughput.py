"""Measures a job's workload and throughput, once, before its plan is built. Nothing is written."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from wtaflow.config import Recipe
from wtaflow.config.recipes import BALANCED
from wtaflow.core.model import FlowModel
from wtaflow.data.examples import Examples
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs.job_context import JobContext, prepare_for_evaluation
from wtaflow.jobs.planning import (
    MAX_TRIAL_STEPS,
    MIN_SEARCH_SAMPLES,
    TIME_SHARES,
    Throughput,
    Workload,
    get_nominal_seconds,
)
from wtaflow.jobs.sampler_search import build_initial_point, estimate_point_count
from wtaflow.jobs.trials import run_trial
from wtaflow.jobs.variants import build_base_recipe, build_variant_recipe
from wtaflow.runtime.distributed import World
from wtaflow.sweeps.named_model import can_be_guided
from wtaflow.sweeps.verdict import CONTINUED, DISTILLED, POST_TRAINED
from wtaflow.training.trainer import BACKWARD_RATIO

PROBE_TIME_SHARE = 0.004
MAX_PROBE_SECONDS = 20
MIN_PROBE_STEPS = 2
PROBE_ROUNDS = 3
TINY_MODEL_MACS = 10**6
TINY_MODEL_BATCH_SIZE = 256
"""Python overhead dominates a tiny model's step, so a large batch costs little more than a small one."""
MIN_BATCH_SIZE = 8
TARGET_LARGE_MODEL_STEPS = 300


def describe_workload(context: JobContext, example_count: int | None, reference_count: int) -> Workload:
    """Return the job's workload for training data and a reference of these sizes."""
    return Workload(
        example_count=example_count,
        reference_count=reference_count,
        search_calls=context.search_calls,
        points_per_search=estimate_point_count(context.baseline),
        many_steps=context.many_steps,
        teacher_cost=_estimate_teacher_cost(context) if context.has_distillation else None,
    )


def measure_throughput(
    context: JobContext, examples: Examples, scorer: Scorer, workload: Workload, start_time: float
) -> Throughput:
    """Time training steps and search points. `start_time` is the job's, by `time.monotonic`."""
    probe_seconds = min(PROBE_TIME_SHARE * get_nominal_seconds(context.config), MAX_PROBE_SECONDS)
    recipe = build_base_recipe(context, context.config.batch_size)
    warmup_recipe = replace(
        recipe, batch_size=context.world.size, pool=context.world.size, steps=1, epochs=None
    )
    run_trial(context, examples, warmup_recipe)  # The first step loads the kernels.
    batch_size = context.config.batch_size or _choose_batch_size(context, examples, recipe)
    step_seconds = _measure_step_seconds(context, examples, batch_size, probe_seconds)
    point_seconds = _measure_point_seconds(context, scorer, workload, probe_seconds)
    setup_seconds = context.world.run_on_main(lambda: time.monotonic() - start_time)
    return Throughput(batch_size, step_seconds, point_seconds, setup_seconds)


def measure_seconds(function: Callable[[], object], world: World) -> float:
    """Return the duration of `function()` by the main process's clock."""
    start_time = time.monotonic()
    function()
    return world.run_on_main(lambda: time.monotonic() - start_time)


def _estimate_teacher_cost(context: JobContext) -> float:
    """The teacher's guidance is not known before the search, so guidance is assumed where possible."""
    if not context.has_data:  # The student trains on the synthetic data, which needs no further sampling.
        return 0.0
    guide_cost = float(
        context.guide == "cfg" and can_be_guided(context.baseline.model, context.baseline.guide)
    )
    if isinstance(context.guide, FlowModel):
        guide_cost = (
            context.guide.backbone.get_profile().macs / context.initial_model.backbone.get_profile().macs
        )
    return context.teacher_calls * (1 + guide_cost) / (1 + BACKWARD_RATIO)


def _choose_batch_size(context: JobContext, examples: Examples, recipe: Recipe) -> int:
    """The paper's batch sizes suit days of training, so they are reduced until enough steps fit."""
    if context.initial_model.backbone.get_profile().macs < TINY_MODEL_MACS:
        return TINY_MODEL_BATCH_SIZE
    if recipe.batch_size <= BALANCED.batch_size:
        return recipe.batch_size
    variant_seconds = get_nominal_seconds(context.config) * TIME_SHARES["training"] / 100 / 2
    size = min(MIN_BATCH_SIZE * context.world.size, recipe.batch_size)
    while 2 * size <= recipe.batch_size:
        trial = run_trial(
            context, examples, replace(recipe, batch_size=size, pool=size, steps=1, epochs=None)
        )
        if 2 * trial.step_seconds * TARGET_LARGE_MODEL_STEPS > variant_seconds:
            break
        size *= 2
    return size


def _measure_step_seconds(
    context: JobContext, examples: Examples, batch_size: int, probe_seconds: float
) -> dict[str, float]:
    """The variants are timed in interleaved rounds, so that a change in load affects them equally."""
    base_recipe = build_base_recipe(context, batch_size)
    names = [CONTINUED, POST_TRAINED, DISTILLED] if context.has_distillation else [CONTINUED, POST_TRAINED]
    timings: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(PROBE_ROUNDS):
        for name, seconds in timings.items():
            steps = min(int(probe_seconds / seconds[-1]), MAX_TRIAL_STEPS) if seconds else 0
            recipe = build_variant_recipe(context, base_recipe, name, max(steps, MIN_PROBE_STEPS))
            seconds.append(run_trial(context, examples, recipe).step_seconds)
    return {name: median(seconds) for name, seconds in timings.items()}


def _measure_point_seconds(
    context: JobContext, scorer: Scorer, workload: Workload, probe_seconds: float
) -> dict[int, float]:
    """Scoring has fixed and quadratic costs, so the count doubles until it is near those of the plan."""
    measured = prepare_for_evaluation(context, context.baseline, scorer.reference).measured
    point = build_initial_point(context.baseline, context.base_point, workload.typical_calls)

    def measure_point(count: int) -> float:
        return measure_seconds(lambda: measured.measure_point(point, count, scorer), context.world)

    count = MIN_SEARCH_SAMPLES
    timings = {count: min(measure_point(count), measure_point(count))}  # The first call loads the kernels.
    while count < workload.max_samples and (len(timings) == 1 or timings[count] < probe_seconds):
        count = min(2 * count, workload.max_samples)
        timings[count] = measure_point(count)
    return timings
