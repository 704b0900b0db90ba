"""A run on disk: opening its directory, writing checkpoints, and finding the one to resume from."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from wtaflow.checkpoints.model_directory import compute_model_fingerprint, read_config
from wtaflow.checkpoints.run_directory import (
    CHECKPOINT_FILES,
    RUN_FORMAT,
    STATE_NAME,
    RunDirectory,
    write_checksums,
)
from wtaflow.config import Recipe
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, WEIGHTS_NAME, write_model_directory
from wtaflow.data.examples import Examples
from wtaflow.errors import WtaflowError, require
from wtaflow.migrations.fingerprints import get_comparable_fingerprints
from wtaflow.migrations.lora import match_stored_lora
from wtaflow.runtime.distributed import World
from wtaflow.storage.files import delete_directory, write_atomically
from wtaflow.storage.job_directory import JobFormat, check_job_directory, list_changes, open_job_directory
from wtaflow.storage.records import Record
from wtaflow.storage.tensor_files import write_tensors
from wtaflow.training.recipes import Schedule

RUN_JOB = JobFormat(
    "run.json", RUN_FORMAT, has_progress=lambda directory: RunDirectory(directory).list_saved_steps()
)
LENGTH_SETTINGS = ("steps", "epochs")
"""The settings that may change when a run resumes."""


def read_default_recipe(run: RunDirectory) -> Recipe | None:
    """Return the default recipe that `run` began with, or None if there is no run to resume."""
    has_begun = RUN_FORMAT.is_format_of(run.manifest) and run.list_saved_steps()
    return _read_recipe(run, "defaults") if has_begun else None


@contextmanager
def open_run(
    run: RunDirectory, model: FlowModel, examples: Examples, recipe: Recipe, defaults: Recipe, world: World
) -> Iterator[None]:
    """Lock the run directory and write run.json. `defaults` is the recipe of a call that names none.

    Raises:
        WtaflowError: If the run has a checkpoint, and its initial `model`, `examples` or `recipe` differ.
    """
    if check_job_directory(run.path, world, RUN_JOB) and (run.pretrained / CONFIG_NAME).is_file():
        match_stored_lora(model, read_config(run.pretrained)["backbone"])
    model.backbone.record_frozen_weights()  # FSDP2 may shard them before the first checkpoint.
    fingerprints = world.run_on_main(
        lambda: {"init": compute_model_fingerprint(model), "data": examples.compute_fingerprint()}
    )

    def compare_manifest(stored: Record) -> list[str]:
        comparable = get_comparable_fingerprints(stored, run, model, examples, fingerprints)
        settings = {name: value for name, value in asdict(recipe).items() if name not in LENGTH_SETTINGS}
        return list_changes(stored, comparable) + list_changes(asdict(_read_recipe(run, "recipe")), settings)

    with open_job_directory(run.path, world, RUN_JOB, compare_manifest):
        last_step = max(run.list_saved_steps(), default=0)
        steps = Schedule(recipe, examples.size).steps
        require(last_step <= steps, f"{run.path} has already finished {last_step} steps; got steps={steps}.")
        manifest = fingerprints | {"recipe": asdict(recipe), "defaults": asdict(defaults)}
        world.run_on_main(lambda: RUN_JOB.write_manifest(run.path, manifest))
        yield


def _read_recipe(run: RunDirectory, key: str) -> Recipe:
    """A setting that was added after the run was stored takes its default."""
    try:
        return Recipe(**run.read_manifest()[key])
    except (KeyError, TypeError) as error:
        raise WtaflowError(f"{run.manifest} has a missing or unknown entry: {error}") from error


def save_pretrained(run: RunDirectory, pretrained: FlowModel | None) -> None:
    """Store the model that post-training starts from, unless the run already has a checkpoint."""
    if run.list_saved_steps():
        return
    for name in (CONFIG_NAME, WEIGHTS_NAME):  # From an attempt that never reached a checkpoint.
        (run.pretrained / name).unlink(missing_ok=True)
    if pretrained is not None:
        pretrained.save(run.pretrained)
    elif run.pretrained.is_dir() and not any(run.pretrained.iterdir()):
        run.pretrained.rmdir()


def save_checkpoint(
    run: RunDirectory,
    step: int,
    model: FlowModel,
    ema: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    keep_count: int,
) -> None:
    """Write a checkpoint atomically, and then delete all but the newest `keep_count`.

    A checkpoint to which the user has added a file is never deleted.
    """
    with write_atomically(run.get_checkpoint_path(step)) as directory:
        config = model.get_config() | {"sampling": model.sampling}
        write_model_directory(directory, config, ema, model.image_format)
        write_tensors(state, directory / STATE_NAME)
        write_checksums(directory)
    for old_step in run.list_saved_steps()[:-keep_count]:
        if {file.name for file in run.get_checkpoint_path(old_step).iterdir()} <= CHECKPOINT_FILES:
            delete_directory(run.get_checkpoint_path(old_step))


def discard_checkpoints(run: RunDirectory, world: World) -> None:
    """Delete every checkpoint, so that the run restarts. Any other files in its directory stay."""
    with open_job_directory(run.path, world):
        for step in run.list_saved_steps() if world.is_main else ():
            delete_directory(run.get_checkpoint_path(step))
        world.barrier()


def roll_back_run(run: RunDirectory) -> int:
    """Return the step of the newest valid checkpoint, or 0, and remove later checkpoints and log lines."""
    step = run.find_latest_valid_step([WEIGHTS_NAME, STATE_NAME]) or 0
    for damaged in (run.get_checkpoint_path(later) for later in run.list_saved_steps() if later > step):
        damaged.rename(Path(tempfile.mkdtemp(prefix="damaged-", dir=run.checkpoints)) / damaged.name)
    if run.log.exists():
        complete_lines = re.findall(r"^\{.*\}\n", run.log.read_text(), flags=re.MULTILINE)
        kept_lines = [line for line in complete_lines if json.loads(line)["step"] <= step]
        with write_atomically(run.log) as temporary_path:
            temporary_path.write_text("".join(kept_lines))
    return step
