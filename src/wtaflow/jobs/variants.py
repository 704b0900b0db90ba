"""The training stages: the continued, post-trained and distilled variants of the pretrained model."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any, cast

from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.config import Recipe, SamplingConfig
from wtaflow.config.commands import TrainConfig
from wtaflow.core.model import FlowModel
from wtaflow.data.examples import Examples, LabelledExamples
from wtaflow.data.tensors import TensorExamples
from wtaflow.errors import DivergedError
from wtaflow.jobs.job_context import JobContext, Variant
from wtaflow.jobs.manifest import read_state, update_state
from wtaflow.jobs.planning import Plan
from wtaflow.jobs.trials import (
    LEARNING_RATE_FACTOR,
    MAX_LEARNING_RATE_CHANGES,
    Trial,
    run_trial,
    search_learning_rate,
)
from wtaflow.objectives.balanced import DEFAULT_POOL_SIZE_PER_CLASS
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sweeps.rows import PRETRAINED
from wtaflow.sweeps.verdict import CONTINUED, DISTILLED, POST_TRAINED, TrainingSummary
from wtaflow.training import recipes
from wtaflow.training.checkpointing import discard_checkpoints
from wtaflow.training.distillation import StoredPairs, run_distillation
from wtaflow.training.job import run_training

log = logging.getLogger(__name__)

MAX_WARMUP_STEPS = 20
MAX_TEACHER_CONDITIONS = 2**16


def train_variants(context: JobContext, examples: Examples, plan: Plan) -> dict[str, Variant]:
    """Train or resume the continued and post-trained variants. Return them by name, after the baseline."""
    base_recipe = build_base_recipe(context, plan.batch_size)

    def choose_learning_rate(name: str) -> float:
        def run_trial_at(learning_rate: float) -> Trial:
            recipe = build_variant_recipe(context, base_recipe, name, plan.trial_steps, learning_rate)
            return run_trial(context, examples, recipe)

        log.info("Trying learning rates for the %s model, %d steps each.", name, plan.trial_steps)
        default = _get_default_recipe(context, {"candidates": 0}) if name == CONTINUED else base_recipe
        return search_learning_rate(run_trial_at, default.learning_rate)

    def train_variant(name: str, steps: int) -> FlowModel:
        def train(learning_rate: float) -> FlowModel:
            recipe = build_variant_recipe(context, base_recipe, name, steps, learning_rate)
            directory = context.get_model_directory(name)
            return run_training(
                context.initial_model,
                examples,
                directory,
                TrainConfig(recipe=recipe, runtime=context.runtime),
            )

        return _train_with_restarts(
            context, name, train, lambda: context.config.learning_rate or choose_learning_rate(name)
        )

    continued = train_variant(CONTINUED, plan.continued_steps)
    post_trained = train_variant(POST_TRAINED, plan.post_trained_steps)
    return {
        PRETRAINED: context.baseline,
        CONTINUED: Variant(CONTINUED, continued, context.baseline.guide),
        POST_TRAINED: Variant(POST_TRAINED, post_trained, context.guide),
    }


def distill_variant(
    context: JobContext, examples: Examples, plan: Plan, teacher: Variant, point: SamplingConfig
) -> Variant:
    """Distill `teacher` at `point`. In a job without data, `examples` are its samples at that point."""
    if context.has_data:
        count = min(examples.size or MAX_TEACHER_CONDITIONS, MAX_TEACHER_CONDITIONS)
        source: Any = cast(LabelledExamples, examples).get_conditions(PerExampleRng(point.seed, 0, count))
    else:
        samples = cast(TensorExamples, examples)
        source = StoredPairs((samples.data, samples.conditions))
    # A diffusion student starts late, so it may have fewer timesteps than the fewest requested calls.
    student_steps = min(*context.config.calls, teacher.model.flow.build_student_flow().max_steps)
    overrides = {
        "steps": plan.distilled_steps,
        "batch_size": plan.batch_size,
        "warmup_steps": _get_warmup_steps(cast(int, plan.distilled_steps)),
        "student_steps": read_state(context).get("student_steps", student_steps),
        "seed": point.seed,
    }
    directory = context.get_model_directory(DISTILLED)

    def train(learning_rate: float) -> FlowModel:
        recipe_overrides = overrides | {"learning_rate": learning_rate}
        return run_distillation(
            teacher.model, teacher.guide, point, source, directory, recipe_overrides, context.runtime
        )

    default = recipes.get_distillation_recipe(teacher.model)
    student = _train_with_restarts(context, DISTILLED, train, lambda: default.learning_rate)
    return Variant(DISTILLED, student, teacher.guide)


def read_training_summary(context: JobContext, name: str) -> TrainingSummary:
    """Summarize the finished run of the variant `name` from its log, which covers every resumption."""
    run = RunDirectory(context.get_model_directory(name))
    recipe = context.world.run_on_main(run.read_manifest)["recipe"]
    lines = [json.loads(line) for line in context.world.run_on_main(run.log.read_text).splitlines()]
    seconds = recipe["batch_size"] * sum(
        (line["step"] - previous["step"]) / line["examples_per_second"]
        for previous, line in pairwise([{"step": 0}, *lines])
    )
    gains = [line["match_gain"] for line in lines if "match_gain" in line]
    match_gain = round(fmean(gains[len(gains) // 2 :]), 4) if gains else None
    return TrainingSummary(recipe["steps"], round(seconds, 2), recipe["learning_rate"], match_gain)


def build_base_recipe(context: JobContext, batch_size: int | None) -> Recipe:
    """Return the recipe that `train` would choose, with the job's `selection` and `batch_size` if set."""
    overrides = {"selection": context.config.selection, "batch_size": batch_size}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    return recipes.resolve_recipe(_get_default_recipe(context, overrides), overrides)


def build_variant_recipe(
    context: JobContext, base: Recipe, name: str, steps: int, learning_rate: float | None = None
) -> Recipe:
    """Return `base` adapted to the variant `name`. For the distilled one, it only has the same step cost."""
    learning_rate = learning_rate or base.learning_rate
    overrides = {
        "steps": steps,
        "learning_rate": learning_rate,
        # The code pathway is new whatever the data, so new data is no reason to raise its learning rate.
        "code_rate_factor": max(1.0, base.code_rate_factor * min(1.0, base.learning_rate / learning_rate)),
        "warmup_steps": _get_warmup_steps(steps),
        "code_warmup_steps": None,
        "cooldown": 0.5,
        "seed": context.config.seed,
    }
    recipe = recipes.resolve_recipe(base, overrides)
    if name != POST_TRAINED:
        return replace(recipe, selection="exact", candidates=int(name == DISTILLED))
    example_count = steps * recipe.batch_size
    class_count = max(1, context.initial_model.backbone.num_classes)
    if recipe.selection == "balanced" and example_count < DEFAULT_POOL_SIZE_PER_CLASS * class_count:
        return replace(recipe, pool=example_count)
    return recipe


def _get_default_recipe(context: JobContext, overrides: dict[str, Any]) -> Recipe:
    if context.is_legacy and not recipes.is_small_model(context.initial_model):
        return recipes.get_paper_recipe(context.initial_model)
    return recipes.get_default_recipe(context.initial_model, False, overrides)


def _get_warmup_steps(steps: int) -> int:
    return min(MAX_WARMUP_STEPS, steps // 4)


def _train_with_restarts(
    context: JobContext,
    name: str,
    train: Callable[[float], FlowModel],
    choose_learning_rate: Callable[[], float],
) -> FlowModel:
    """Call `train(learning_rate)`, and restart at a lower one if it diverges, as a short trial can miss that.

    The manifest lists every learning rate of the variant, so that a resumed job continues with the last.
    """
    history = read_state(context).get("learning_rates", {})
    learning_rates = history.get(name) or [choose_learning_rate()]
    while True:
        update_state(context, learning_rates=history | {name: learning_rates})
        try:
            return train(learning_rates[-1])
        except DivergedError:
            if len(learning_rates) > MAX_LEARNING_RATE_CHANGES or context.config.learning_rate is not None:
                raise
        log.warning(
            "The %s model diverged at learning rate %g, and restarts lower.", name, learning_rates[-1]
        )
        discard_checkpoints(RunDirectory(context.get_model_directory(name)), context.world)
        learning_rates.append(learning_rates[-1] / LEARNING_RATE_FACTOR)
