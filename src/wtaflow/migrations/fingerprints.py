"""Fingerprints as earlier releases computed them, to compare with those that they stored.

A fingerprint cannot be upgraded from the stored file alone: that takes the model or the data.
"""

from pathlib import Path
from typing import Any

from wtaflow.checkpoints.model_directory import compute_model_fingerprint, read_config
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.core.codec_files import get_local_parts
from wtaflow.core.model import FlowModel
from wtaflow.migrations.flows import compute_version_3_fingerprint
from wtaflow.migrations.image_fingerprints import compute_examples_fingerprint
from wtaflow.migrations.model import MovedPath
from wtaflow.storage.records import Record


def compute_version_1_fingerprint(model: FlowModel, model_directory: Path | None = None) -> str:
    """Return the fingerprint that wtaflow 0.2.0 stored, which covers a local codec's path at that time.

    That path is the one that `model` was loaded with or, if given, the one stored in `model_directory`.
    """
    paths = {part: getattr(model.image_format, part) for part in get_local_parts(model.image_format)}
    if model_directory is not None:
        return compute_model_fingerprint(
            model, {part: read_config(model_directory)["images"][part] for part in paths}
        )
    return compute_model_fingerprint(
        model, {part: path.stored for part, path in paths.items() if isinstance(path, MovedPath)}
    )


def get_comparable_fingerprints(
    manifest: Record, run: RunDirectory, model: FlowModel, examples: Any, fingerprints: dict[str, str]
) -> dict[str, str]:
    """Return the "init" and "data" fingerprints as the release that wrote `manifest` computed them.

    Args:
        manifest: The stored run.json.
        run: Its run, which has a checkpoint.
        model: The model that the current job starts from.
        examples: The current job's data.
        fingerprints: The current fingerprints of those two.
    """
    steps = run.list_saved_steps()
    if manifest.get("fingerprint_version") == 1:
        return {
            "init": compute_version_1_fingerprint(model, run.get_checkpoint_path(steps[0])),
            "data": compute_examples_fingerprint(examples),
        }
    if manifest["init"] != fingerprints["init"]:  # The run may predate the flow's scheduler fields.
        return fingerprints | {
            "init": compute_version_3_fingerprint(model, run.get_checkpoint_path(steps[-1]))
        }
    return fingerprints
