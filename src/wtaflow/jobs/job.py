"""`improve`: the whole job, from a pretrained model to a verdict and a model to deploy."""

import copy
import logging
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack, cast, overload

from torch import nn

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.config import SamplingConfig
from wtaflow.config.commands import ImproveConfig
from wtaflow.config.keywords import ImproveKeywords
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import GUIDE_DIRECTORY
from wtaflow.data.examples import Examples
from wtaflow.evaluation.ranking import MetricFunction
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs import outputs, preflight
from wtaflow.jobs.inputs import GroupBy, create_scorer, load_guides, open_inputs, open_job_reference
from wtaflow.jobs.job_context import JobContext, Variant
from wtaflow.jobs.manifest import (
    IMPROVE_JOB,
    check_manifest,
    compare_manifest,
    describe_inputs,
    describe_settings,
    write_manifest,
)
from wtaflow.jobs.planning import Plan, build_plan, check_minimum_duration
from wtaflow.jobs.splitting import count_held_out
from wtaflow.jobs.stages import run_stages
from wtaflow.jobs.synthetic_data import generate_synthetic_data, probe_synthetic_data
from wtaflow.jobs.throughput import describe_workload, measure_throughput
from wtaflow.migrations.improve import read_legacy_counts, restore_stored_model
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.sampling.protocols import apply_protocol
from wtaflow.storage.job_directory import check_job_directory, open_job_directory
from wtaflow.storage.records import Record
from wtaflow.sweeps.reporting import report
from wtaflow.sweeps.rows import PRETRAINED
from wtaflow.sweeps.verdict import Findings
from wtaflow.training.inputs import TrainingData, create_examples
from wtaflow.training.job import drop_untrained_codes
from wtaflow.wrappers.model_utils import copy_for_training, get_user_objects

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Improvement:
    """The result of `improve`.

    Attributes:
        model: The winner, which `sample` and `export` use at its measured settings unless told otherwise.
        findings: The verdict for each number of calls, as verdict.json has them.
        report: The path of report.html.
        plan: The job's step and sample counts. Passing `**plan.counts` to `improve` repeats the job exactly.
    """

    model: FlowModel
    findings: Findings
    report: Path
    plan: Plan


@overload
def improve(
    model: ModelSource,
    data: TrainingData | None = None,
    out: str | Path = "runs/improved",
    *,
    reference: Any = None,
    metric: MetricFunction | None = None,
    group_by: GroupBy = None,
    guide: ModelSource | None = None,
    pretrained_guide: ModelSource | None = None,
    space: str = "auto",
    new_classes: bool = False,
    module: nn.Module | str | None = None,
    guide_module: nn.Module | str | None = None,
    overwrite: bool = False,
    dry_run: Literal[False] = False,
    **options: Unpack[ImproveKeywords],
) -> Improvement: ...
@overload
def improve(*arguments: Any, dry_run: Literal[True], **options: Any) -> Plan: ...
@track_rank_failure  # type: ignore[misc]  # The second overload abbreviates the arguments.
def improve(
    model: ModelSource,
    data: TrainingData | None = None,
    out: str | Path = "runs/improved",
    *,
    reference: Any = None,
    metric: MetricFunction | None = None,
    group_by: GroupBy = None,
    guide: ModelSource | None = None,
    pretrained_guide: ModelSource | None = None,
    space: str = "auto",
    new_classes: bool = False,
    module: nn.Module | str | None = None,
    guide_module: nn.Module | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Unpack[ImproveKeywords],
) -> Improvement | Plan:
    """Find out whether post-training beats plain training for the same time, and write the best model.

    It trains a plain continuation and a post-trained model for equal time and, if 4 calls or fewer are asked
    for, a distilled one. For each number of network calls, every model gets the same search over solver,
    start time, guidance γ and code scale λ, and is measured at the other models' best settings too. Its best
    point is measured again on other noise, and the simplest model that is not significantly worse wins. The
    same call resumes, and under torchrun the processes share the work.

    Args:
        model: The pretrained model, or anything that `load` takes.
        data: What to train on: anything that `train` takes. Without it, the model's own many-step samples
            stand in, so the verdict is on how well few steps imitate many.
        out: The directory for `model`, verdict.json, report.html, sweep.csv and the runs.
        reference: Real data to score against. By default a fifth of `data` is held out, up to 5,000.
        metric: Your own `metric(samples, conditions)`, which returns one number, or one for each sample, of
            which lower is better. By default images get FD or, if the job affords too few of them, the
            energy distance of their features. Other samples get the energy score.
        group_by: What identifies related examples, which are held out together: a key of the data, such as
            "scene" or "meta/scene", or one id for each example. By default it is "episode_index" or a usual
            spelling of it, if the data has one. The key reaches the network only if the network takes it.
        guide: What guidance pushes away from: "cfg" (the null label), "internal" (the early head), or a
            weaker model for AutoGuidance. By default the model's own, or "cfg" if it has conditions to drop.
        pretrained_guide: If `guide` is post-trained, the guide of the pretrained and continued models. By
            default it is the model that the guide's run started from.
        space: The feature space of FD, as for `evaluate`.
        new_classes: Replace the model's classes by the data's. If it knows none of them, that is automatic.
        module: For a wrapped model that is given by its directory, its network, as for `load`.
        guide_module: The same for a wrapped guide. By default it is `module`.
        overwrite: Discard the job that `out` holds. Your copies of its models stay.
        dry_run: Only measure throughput, and print and return the plan. Nothing is written.
        **options: `minutes`, `calls` and the other fields of `ComparisonConfig`, such as a plan's
            `continued_steps` and `search_samples`, and the fields of `TrainingRuntimeConfig`.

    Returns:
        An `Improvement`, with the winning model, the verdicts, the plan and the report's path. With
        `dry_run`, only the `Plan`.

    Raises:
        WtaflowError: If the arguments do not fit each other or the job in `out`, or time is far too short.

    Example:
        >>> result = wtaflow.improve("demo", "my-images", "runs/improved", minutes=5, calls=(2, 4, 8))
        >>> images = wtaflow.sample(result.model, count=16)
    """
    start_time = time.monotonic()
    world = init_distributed()
    directory = Path(out).expanduser()
    config = ImproveConfig.from_options(options)
    stored = check_job_directory(directory, world, IMPROVE_JOB, overwrite=overwrite)
    sources = [model, guide, pretrained_guide]
    world.run_on_main(lambda: outputs.check_output_directory(directory, config.job.calls, sources, overwrite))
    is_legacy = stored is not None and stored["state"].get("is_legacy", False)

    initial_model = copy_for_training(ensure_model_loaded(model, module)).eval()
    if is_legacy:
        initial_model = restore_stored_model(initial_model, directory / PRETRAINED)
    preflight.check_config(initial_model, config.job, has_data=data is not None)
    preflight.check_space(initial_model, space)
    data, reference = open_inputs(
        initial_model, data, reference, new_classes, group_by, config.job.seed, is_legacy
    )
    overrides = {"seed": config.job.seed, "solver": "euler"}
    guide_source, sampler = apply_protocol(initial_model, None, guide, overrides, varies_point=True)
    legacy_guide = directory / PRETRAINED / GUIDE_DIRECTORY if is_legacy else None
    main_guide, baseline_guide = load_guides(
        guide_source, guide is not None, pretrained_guide, module, guide_module, legacy_guide
    )
    initial_model.sampling = {}
    pretrained = copy.copy(drop_untrained_codes(initial_model))
    pretrained.sampling = {"guide": baseline_guide}
    context = JobContext(
        directory=directory,
        config=config.job,
        runtime=config.runtime,
        world=world,
        initial_model=initial_model,
        baseline=Variant(PRETRAINED, pretrained, baseline_guide),
        guide=main_guide,
        base_point=SamplingConfig(**sampler),
        module=module or get_user_objects(initial_model),
        guide_module=guide_module,
        space=space,
        metric=metric,
        has_data=data is not None,
        is_legacy=is_legacy,
    )
    return _run_job(context, data, reference, start_time, overwrite=overwrite, dry_run=dry_run)


def _run_job(
    context: JobContext, data: Any, reference: Any, start_time: float, *, overwrite: bool, dry_run: bool
) -> Improvement | Plan:
    """Check the inputs, plan the job, and run it. No file changes until the plan is accepted."""
    directory = context.directory
    identity = describe_settings(context)
    check_manifest(context, identity, overwrite)  # Fail before extracting the reference's features.
    device = choose_device(context.runtime.device)
    examples = None if data is None else create_examples(context.initial_model, data, device)
    real = None if reference is None else open_job_reference(context, reference)
    preflight.check_data(context, examples, real)
    preflight.check_sampling(context, real)
    scorer = None if real is None else create_scorer(context, real)
    identity |= describe_inputs(context, examples, scorer)
    stored = check_manifest(context, identity, overwrite)

    plan = _resolve_plan(context, stored, examples, scorer, start_time)
    if dry_run:
        context.world.run_on_main(lambda: print(plan))
        return plan

    compare = partial(compare_manifest, expected=identity | plan.counts)
    with open_job_directory(directory, context.world, IMPROVE_JOB, compare, overwrite=overwrite) as stored:
        if overwrite:
            outputs.remove_outputs(directory, context.world)
        write_manifest(context, stored, job=identity, plan=asdict(plan))
        log.info("This job takes about %.3g minutes.", plan.seconds / 60)
        if examples is None or scorer is None:
            examples, held_out = generate_synthetic_data(context, cast(int, plan.synthetic_samples))
            scorer = scorer or create_scorer(context, open_job_reference(context, held_out))
            identity |= describe_inputs(context, examples, scorer)
            write_manifest(context, check_manifest(context, identity), job=identity)
        outputs.save_initial_models(context)
        variants, findings = run_stages(context, examples, scorer, plan)
        winner = outputs.save_results(context, variants, findings)
        report_path = context.world.run_on_main(lambda: report(directory, overwrite=overwrite))
    return Improvement(winner, findings, report_path, plan)


def _resolve_plan(
    context: JobContext,
    stored: Record | None,
    examples: Examples | None,
    scorer: Scorer | None,
    start_time: float,
) -> Plan:
    """Return the stored plan, or measure throughput and build one around any counts that are stored."""
    counts = {} if stored is None else stored["plan"]
    if context.is_legacy:
        legacy_counts = context.world.run_on_main(
            lambda: read_legacy_counts(context.directory, context.has_data)
        )
        counts = legacy_counts | counts
    if "seconds" in counts:
        return Plan(**counts)
    context = replace(context, config=replace(context.config, **counts))

    if examples is not None and scorer is not None:
        workload = describe_workload(
            context, examples.size, context.world.run_on_main(scorer.count_real_examples)
        )
    else:
        probe = probe_synthetic_data(context)
        held_out_count = count_held_out(probe.sample_count)
        reference_count = (
            held_out_count if scorer is None else context.world.run_on_main(scorer.count_real_examples)
        )
        workload = describe_workload(context, probe.sample_count - held_out_count, reference_count)
        workload = replace(workload, synthetic_samples=probe.sample_count)
        examples = probe.examples
        scorer = scorer or create_scorer(context, open_job_reference(context, probe.reference))
        start_time -= probe.seconds  # Generating the data counts as setup time.
    throughput = measure_throughput(context, examples, scorer, workload, start_time)
    if stored is None:
        check_minimum_duration(context.config, workload, throughput)
    return build_plan(context.config, workload, throughput)
