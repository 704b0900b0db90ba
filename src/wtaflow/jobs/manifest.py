"""improve.json: the `job` identity, the `plan`, and the `state` that stages store for resuming."""

from dataclasses import asdict, fields
from functools import partial
from typing import Any

from wtaflow.config import SamplingConfig
from wtaflow.data.examples import Examples
from wtaflow.evaluation.model_evaluator import compute_guide_id, compute_weights_id
from wtaflow.evaluation.scoring import Scorer
from wtaflow.jobs.job_context import JobContext, prepare_for_evaluation
from wtaflow.jobs.planning import Plan
from wtaflow.migrations.improve import IMPROVE_UPGRADES
from wtaflow.storage.job_directory import JobFormat, check_job_directory, list_changes
from wtaflow.storage.records import Record, RecordFormat

IMPROVE_JOB = JobFormat(
    "improve.json",
    RecordFormat("wtaflow-improve", IMPROVE_UPGRADES),
    allows_other_files=True,
    supports_overwrite=True,
)
COUNT_NAMES = frozenset(field.name for field in fields(Plan))


def describe_settings(context: JobContext) -> Record:
    """Return the part of the job's identity that is known before its data is read."""
    baseline_guide = context.baseline.guide
    identity = {name: value for name, value in asdict(context.config).items() if name not in COUNT_NAMES}
    identity["guide"] = compute_guide_id(context.guide)
    identity["pretrained_guide"] = (
        None if baseline_guide is context.guide else compute_guide_id(baseline_guide)
    )
    if not context.is_legacy:
        identity["has_data"] = context.has_data
    return identity


def describe_inputs(context: JobContext, examples: Examples | None, scorer: Scorer | None) -> Record:
    """Return the fingerprints of the job's inputs. Synthetic data has none until it is generated."""
    identity: Record = {"model": compute_weights_id(context.initial_model)}
    if examples is not None:
        identity["data"] = examples.compute_fingerprint()
    if scorer is not None:
        baseline = prepare_for_evaluation(context, context.baseline, scorer.reference).measured
        identity |= {
            "reference": scorer.fingerprint,
            "space": scorer.name,
            "metric": [scorer.metric, baseline.compute_metric_id(scorer)],
            "numerics": baseline.describe_point(SamplingConfig())["numerics"],
        }
    return identity


def check_manifest(context: JobContext, identity: Record, overwrite: bool = False) -> Record | None:
    """Return the manifest of the job to resume, if there is one.

    Raises:
        WtaflowError: If it differs from `identity`, or its plan from a count that the config sets.
    """
    counts = {name: value for name, value in context.config.get_non_defaults().items() if name in COUNT_NAMES}
    compare = partial(compare_manifest, expected=identity | counts)
    return check_job_directory(context.directory, context.world, IMPROVE_JOB, compare, overwrite=overwrite)


def compare_manifest(stored: Record, expected: Record) -> list[str]:
    """Describe how `expected` differs from those entries of the identity and plan that are stored so far."""
    entries = stored["job"] | stored["plan"]
    return list_changes(entries, {key: value for key, value in expected.items() if key in entries})


def write_manifest(context: JobContext, stored: Record | None, **sections: Record) -> None:
    """Write `stored`, or an empty manifest, with the entries of `sections` added."""
    manifest = {
        name: (stored[name] if stored else {}) | sections.get(name, {}) for name in ("job", "plan", "state")
    }
    context.world.run_on_main(lambda: IMPROVE_JOB.write_manifest(context.directory, manifest))


def read_state(context: JobContext) -> Record:
    """Return the manifest's `state` on every process."""
    manifest = check_job_directory(context.directory, context.world, IMPROVE_JOB)
    return manifest["state"] if manifest else {}


def update_state(context: JobContext, **entries: Any) -> None:
    """Add `entries` to the manifest's `state`."""
    write_manifest(context, check_job_directory(context.directory, context.world, IMPROVE_JOB), state=entries)
