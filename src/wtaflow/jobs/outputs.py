"""A job's output directory: which files the job may replace, and the models that it writes."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from wtaflow.checkpoints.run_directory import RUN_FORMAT, RunDirectory
from wtaflow.config.sampling import POINT_SETTINGS
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, GUIDE_DIRECTORY, MODEL_FORMAT, WEIGHTS_NAME, check_destination
from wtaflow.errors import require
from wtaflow.jobs.confirmation import restore_point
from wtaflow.jobs.job_context import POST_TRAINED_GUIDE_DIRECTORY, RUNS_DIRECTORY, JobContext, Variant
from wtaflow.jobs.manifest import IMPROVE_JOB, update_state
from wtaflow.runtime.distributed import World
from wtaflow.storage.files import require_absent
from wtaflow.storage.output_manifest import OutputManifest, describe_foreign_file, require_owned_directory
from wtaflow.sweeps.result_store import check_sweep_directory
from wtaflow.sweeps.rows import PRETRAINED, SWEEP_FILE_NAME
from wtaflow.sweeps.verdict import VARIANT_NAMES, VERDICT_FILE, VERDICT_FORMAT, Findings
from wtaflow.training.checkpointing import discard_checkpoints


def check_output_directory(
    directory: Path, calls: tuple[int, ...], inputs: Sequence[object], overwrite: bool
) -> None:
    """Raise `WtaflowError` if the job would replace a file that it does not own, or one of its `inputs`."""
    verdict_path = directory / VERDICT_FILE
    require(
        not verdict_path.exists() or VERDICT_FORMAT.is_format_of(verdict_path),
        describe_foreign_file(verdict_path),
    )
    may_replace = overwrite or (directory / IMPROVE_JOB.manifest_name).exists()
    check_sweep_directory(directory, may_replace)
    require_absent(directory / SWEEP_FILE_NAME, overwrite=may_replace)
    owned_models = _list_owned_models(directory)
    names = [PRETRAINED, POST_TRAINED_GUIDE_DIRECTORY, "model"]
    if len(calls) > 1:
        names += [f"model-{steps}-calls" for steps in calls]
    is_finished = verdict_path.exists() and not overwrite
    models = owned_models if is_finished else [directory / name for name in names]
    for model in models:
        for path in (model, model / GUIDE_DIRECTORY):
            require(
                model in owned_models or not (path / CONFIG_NAME).exists(),
                describe_foreign_file(path / CONFIG_NAME),
            )
            check_destination(path, overwrite=may_replace)
    for run in _list_runs(directory):
        require_owned_directory(run.manifest, RUN_FORMAT)
        require(owned_models or not run.manifest.exists(), describe_foreign_file(run.manifest))
        require_absent(run.checkpoints, overwrite=may_replace)
    output_paths = [path.resolve() for path in (*models, *owned_models, directory / RUNS_DIRECTORY)]
    for source in (Path(source).expanduser() for source in inputs if isinstance(source, str | Path)):
        require(
            not any(source.resolve().is_relative_to(path) for path in output_paths),
            f"The input {source} is among what this job writes. Choose another output directory.",
        )


def remove_outputs(directory: Path, world: World) -> None:
    """Delete an earlier job's outputs, except its report and improve.json, which the new job replaces."""
    for run in _list_runs(directory):
        if run.path.exists():
            discard_checkpoints(run, world)

    def remove_files() -> None:
        for model in _list_owned_models(directory):
            _remove_model(model)
        OutputManifest(directory, "previews").remove_files()
        for name in (SWEEP_FILE_NAME, VERDICT_FILE):
            (directory / name).unlink(missing_ok=True)

    world.run_on_main(remove_files)


def save_initial_models(context: JobContext) -> None:
    """Write the pretrained model with its guide, and the post-trained guide if there is one."""
    models = {PRETRAINED: context.baseline.model}
    if context.guide is not context.baseline.guide and isinstance(context.guide, FlowModel):
        models[POST_TRAINED_GUIDE_DIRECTORY] = context.guide
    context.world.run_on_main(lambda: _save_missing_models(context.directory, models))


def save_results(context: JobContext, variants: Mapping[str, Variant], findings: Findings) -> FlowModel:
    """Write each verdict's winner with its sampler settings, then verdict.json. Return the best winner."""
    directory = context.directory
    winners = {}
    for verdict in findings.verdicts:
        variant = variants[verdict.best]
        point = restore_point(context.base_point, verdict.results[verdict.best].settings)
        winner = copy.copy(variant.model)
        winner.sampling = point.get_non_defaults(always=POINT_SETTINGS, never=("seed",)) | {
            "guide": variant.guide
        }
        winners[findings.get_model_directory_name(verdict)] = winner

    def remove_stale_winners() -> None:
        """A job that was interrupted before it wrote verdict.json may have saved other winners."""
        if not (directory / VERDICT_FILE).exists():
            for model in _list_winners(directory):
                _remove_model(model)

    context.world.run_on_main(remove_stale_winners)
    update_state(context, winner_directories=list(winners))
    context.world.run_on_main(lambda: _save_missing_models(directory, winners))
    context.world.run_on_main(lambda: findings.write_json(directory))
    return winners["model"]


def _save_missing_models(directory: Path, models: Mapping[str, FlowModel]) -> None:
    for name, model in models.items():
        if not (directory / name / WEIGHTS_NAME).exists():
            model.save(directory / name, overwrite=True)


def _list_runs(directory: Path) -> list[RunDirectory]:
    return [RunDirectory(directory / RUNS_DIRECTORY / name) for name in VARIANT_NAMES if name != PRETRAINED]


def _list_owned_models(directory: Path) -> list[Path]:
    """Return the model directories that the stored job wrote. Any others are the user's copies."""
    manifest = IMPROVE_JOB.read_manifest(directory)
    if manifest is None and not (directory / VERDICT_FILE).exists():
        return []
    models = [directory / PRETRAINED, *_list_winners(directory)]
    if manifest and manifest["job"]["pretrained_guide"]:
        models.append(directory / POST_TRAINED_GUIDE_DIRECTORY)
    return models


def _list_winners(directory: Path) -> list[Path]:
    if findings := Findings.read_json(directory):
        names = [findings.get_model_directory_name(verdict) for verdict in findings.verdicts]
    else:
        manifest = IMPROVE_JOB.read_manifest(directory)
        names = manifest["state"].get("winner_directories", []) if manifest else []
    # A manifest is untrusted input, and must not name a path outside the directory.
    return [directory / name for name in names if re.fullmatch(r"model(-\d+-calls)?", name)]


def _remove_model(directory: Path) -> None:
    for path in (directory / GUIDE_DIRECTORY, directory):
        if MODEL_FORMAT.is_format_of(path / CONFIG_NAME):
            for name in (WEIGHTS_NAME, CONFIG_NAME):
                (path / name).unlink(missing_ok=True)
            with suppress(OSError):  # The directory stays if it holds the user's files.
                path.rmdir()
