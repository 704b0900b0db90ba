"""The stages of `improve`, in order: train, search, distill, confirm."""

import logging
from collections.abc import Mapping

from wtaflow.config import SamplingConfig
from wtaflow.data.examples import Examples
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs.confirmation import (
    choose_many_step_point,
    confirm_point,
    confirm_results,
    describe_point,
    restore_point,
)
from wtaflow.jobs.job_context import JobContext, Variant, prepare_for_evaluation
from wtaflow.jobs.manifest import read_state, update_state
from wtaflow.jobs.planning import Plan
from wtaflow.jobs.sampler_search import (
    Evaluator,
    SearchResult,
    choose_ranking,
    create_evaluator,
    search_sampler_settings,
)
from wtaflow.jobs.synthetic_data import get_synthetic_point
from wtaflow.jobs.variants import distill_variant, read_training_summary, train_variants
from wtaflow.migrations.improve import find_legacy_teacher
from wtaflow.sweeps.result_store import ResultStore
from wtaflow.sweeps.rows import CONFIRMED, PRETRAINED
from wtaflow.sweeps.verdict import DISTILLED, Findings

log = logging.getLogger(__name__)


def run_stages(
    context: JobContext, examples: Examples, scorer: Scorer, plan: Plan
) -> tuple[dict[str, Variant], Findings]:
    """Run or resume every stage of `plan`, and return the variants by name and the verdicts on them."""
    calls = context.config.calls
    quiet = context.runtime.quiet
    variants = train_variants(context, examples, plan)

    state = read_state(context)
    if not state.get("always_ranks_by_fd"):
        scorer = choose_ranking(scorer, plan.search_samples)
    baseline = prepare_for_evaluation(context, context.baseline, scorer.reference)
    store = ResultStore(context.directory, scorer, [baseline.measured])
    if state.get("has_unrecorded_teacher") and "teacher" not in state:
        teacher = find_legacy_teacher(store.rows, list(variants), context.teacher_calls, plan.search_samples)
        update_state(context, teacher=teacher)

    def create_search_evaluator() -> Evaluator:
        """Each stage gets its own, so that no variant stays on the device between stages."""
        return create_evaluator(context, store, plan.search_samples, "search")

    findings = None
    if "winner_directories" in state:
        findings = context.world.run_on_main(lambda: Findings.read_json(context.directory))
    search = SearchResult()
    if findings is None:
        search = search_sampler_settings(
            variants, context.search_calls, context.base_point, create_search_evaluator(), search, quiet
        )
    if context.has_distillation:
        teacher_name, point = _select_teacher(context, variants, search)
        variants[DISTILLED] = distill_variant(context, examples, plan, variants[teacher_name], point)
    if findings is not None:  # The job had finished, and the stages above only loaded its models.
        return variants, findings

    search = search_sampler_settings(
        variants, calls, context.base_point, create_search_evaluator(), search, quiet
    )
    best_point = search.best_points[PRETRAINED, max(context.search_calls)]
    point = choose_many_step_point(
        context.baseline, best_point, context.many_steps, create_search_evaluator()
    )

    scorer.warn_if_biased(plan.confirmation_samples)
    evaluate = create_evaluator(context, store, plan.confirmation_samples, CONFIRMED)
    many_step_result = confirm_point(context.baseline, point, evaluate)
    verdicts = confirm_results(variants, search, calls, evaluate, quiet)
    training = {name: read_training_summary(context, name) for name in variants if name != PRETRAINED}
    return variants, Findings(scorer.metric, verdicts, training, many_step_result)


def _select_teacher(
    context: JobContext, variants: Mapping[str, Variant], search: SearchResult
) -> tuple[str, SamplingConfig]:
    """Return the name and point of the variant to distill. The manifest keeps the choice for resuming."""
    if not context.has_data:
        return PRETRAINED, get_synthetic_point(context)
    calls = context.teacher_calls
    if (teacher := read_state(context).get("teacher")) is None:
        name = min(variants, key=lambda name: search.get_best_row(name, calls).score)
        teacher = (name, describe_point(search.best_points[name, calls]))
        update_state(context, teacher=teacher)
    name, settings = teacher
    log.info("The %s model has the lowest score at %d calls, so it is distilled.", name, calls)
    return name, restore_point(context.base_point, settings)
