"""Jobs of `improve` from before version 3 of improve.json, which stored timing decisions and no plan."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wtaflow.checkpoints.model_directory import build_flow, read_config
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.config.sampling import POINT_SETTINGS
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME
from wtaflow.errors import require
from wtaflow.migrations.flows import list_version_3_flows
from wtaflow.migrations.lora import match_stored_lora
from wtaflow.storage.records import Record
from wtaflow.sweeps.rows import Row
from wtaflow.wrappers.model_utils import copy_for_training

log = logging.getLogger(__name__)

VERSION_2_MIN_STEPS = 8
VERSION_2_SHARD_SIZE = 64


def _upgrade_version_1(record: Record) -> Record:
    """A stage that version 1 had begun continues as it began: ranked by FD, or distilled for two steps."""
    decisions = dict(record["decisions"])
    if "samples of a search" in decisions:
        decisions["ranks by energy"] = False
    if "rate of distilled" in decisions:
        decisions["steps of the student"] = 2
    return record | {"decisions": decisions}


def _upgrade_version_2(record: Record) -> Record:
    """Convert the decisions made so far to a state and a plan, which lacks `seconds` if it is incomplete."""
    job = record["job"] | {"pretrained_guide": None}
    decisions = record["decisions"]
    plan = {
        "batch_size": job.pop("batch_size") or decisions.get("batch size"),
        "trial_steps": decisions.get("updates of a trial"),
        "search_samples": decisions.get("samples of a search", [None])[0],
        "distilled_steps": decisions.get("updates of distilled"),
        "confirmation_samples": decisions.get("samples of a confirmation"),
    }
    learning_rates = {}
    for name in ("continued", "post-trained", "distilled"):
        trial_rate, step_seconds = decisions.get(f"trial of {name}", (None, None))
        if learning_rate := decisions.get(f"rate of {name}", trial_rate):
            learning_rates[name] = [learning_rate]
        if step_seconds and "seconds of training" in decisions:
            steps = max(int(decisions["seconds of training"] / step_seconds), VERSION_2_MIN_STEPS)
            plan[f"{name.replace('-', '_')}_steps"] = steps
    state = {
        "is_legacy": True,
        "learning_rates": learning_rates,
        "always_ranks_by_fd": decisions.get("ranks by energy") is False,
        "has_unrecorded_teacher": "updates of distilled" in decisions,
    }
    if "rate of distilled" in decisions:  # Without data, the student had the continued model's steps.
        plan["distilled_steps"] = plan["distilled_steps"] or plan["continued_steps"]
    if "steps of the student" in decisions:
        state["student_steps"] = decisions["steps of the student"]
    if plan["confirmation_samples"]:  # This was the last decision, so the job may have saved its winners.
        plan["seconds"] = decisions["seconds"]
        state["winner_directories"] = ["model", *(f"model-{calls}-calls" for calls in job["calls"])]
    return {"job": job, "plan": {key: value for key, value in plan.items() if value}, "state": state}


def _drop_sampling_time(record: Record) -> Record:
    """The shards do not depend on `minutes`, and their duration is now part of the job's plan."""
    return {"job": {key: record["job"][key] for key in ("model", "seed")}, "pieces": record["pieces"]}


IMPROVE_UPGRADES = (_upgrade_version_1, _upgrade_version_2)
SYNTHETIC_DATA_UPGRADES = (dict, _drop_sampling_time)


def read_legacy_counts(directory: Path, has_data: bool) -> dict[str, int]:
    """Return the counts of the plan that a legacy job stored in other files than improve.json."""
    counts = {}
    if (run := RunDirectory(directory / "runs" / "continued")).list_saved_steps():
        counts["batch_size"] = run.read_manifest()["recipe"]["batch_size"]
    if not has_data:
        path = directory / "own-samples" / "samples.json"
        require(path.is_file(), f"{directory} holds another job, which has data; got data=None.")
        counts["synthetic_samples"] = VERSION_2_SHARD_SIZE * json.loads(path.read_bytes())["pieces"]
    return counts


def find_legacy_teacher(
    rows: Sequence[Row], names: Sequence[str], calls: int, sample_count: int
) -> tuple[str, dict[str, Any]]:
    """Return the name and settings of the teacher that a legacy job chose: the best of its search's rows."""
    searched = [
        row
        for name in names
        for row in rows
        if (row.model, row.steps, row.count, row.stage) == (name, calls, sample_count, "search")
    ]
    best = min(searched, key=lambda row: row.score)
    settings = {name: getattr(best, name) for name in POINT_SETTINGS}
    return best.model, settings | {"first_time": json.loads(best.sampler or "{}").get("first_time")}


def restore_stored_model(model: FlowModel, directory: Path) -> FlowModel:
    """Return a copy of `model` as the release that stored it in `directory` built it.

    That release ignored scheduler fields such as `clip_sample`, and put no LoRA on attention projections.
    """
    if not (directory / CONFIG_NAME).is_file():
        return model
    config = read_config(directory)
    restored = copy_for_training(model)
    match_stored_lora(restored, config["backbone"])
    stored_flow = build_flow(**config["flow"])
    if stored_flow != model.flow and stored_flow in list_version_3_flows(model.flow):
        log.warning(
            "An earlier release began this job without some of the scheduler's fields, such as clip_sample, "
            "and it resumes without them. Pass --overwrite (overwrite=True) to start again with them."
        )
        restored.flow = stored_flow
    return restored
