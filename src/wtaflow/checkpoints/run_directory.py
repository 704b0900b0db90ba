"""The layout of a run directory."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wtaflow.core.saving import CONFIG_NAME, WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require
from wtaflow.migrations.run import upgrade_run_version_1
from wtaflow.storage.files import compute_checksum, write_atomically
from wtaflow.storage.records import RecordFormat

log = logging.getLogger(__name__)

CHECKSUMS_NAME = "checksums.json"
STATE_NAME = "state.safetensors"
"""Inside a checkpoint, beside the EMA's model files: the raw weights and the optimiser's moments."""
CHECKPOINT_FILES = {CONFIG_NAME, WEIGHTS_NAME, STATE_NAME, CHECKSUMS_NAME}
RUN_FORMAT = RecordFormat("wtaflow-run", (upgrade_run_version_1,))


@dataclass(frozen=True)
class RunDirectory:
    """The paths of the files in the run directory `path`, which need not exist."""

    path: Path

    @property
    def manifest(self) -> Path:
        """The JSON file with the run's recipe, and the fingerprints of its initial model and its data."""
        return self.path / "run.json"

    @property
    def log(self) -> Path:
        """The JSON Lines file of logged steps."""
        return self.path / "log.jsonl"

    @property
    def pretrained(self) -> Path:
        """A copy of the model that post-training started from: the baseline of a sweep."""
        return self.path / "pretrained"

    @property
    def checkpoints(self) -> Path:
        """The directory that holds all the checkpoints."""
        return self.path / "checkpoints"

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the directory of the checkpoint at `step`, which is a model directory of the EMA."""
        return self.checkpoints / f"step-{step:08d}"

    def list_saved_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        names = (
            re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", path.name) for path in self.checkpoints.glob("*")
        )
        return sorted(int(name[1]) for name in names if name)

    def read_manifest(self) -> dict[str, Any]:
        """Return the manifest, upgraded to the current version."""
        return RUN_FORMAT.read(self.manifest)

    def find_latest_valid_step(self, files: Sequence[str]) -> int | None:
        """Return the step of the newest checkpoint whose `files` are undamaged, or None if none was saved.

        Raises:
            WtaflowError: If there are checkpoints, and all are damaged.
        """
        steps = self.list_saved_steps()
        for step in reversed(steps):
            if _has_valid_checksums(self.get_checkpoint_path(step), files):
                return step
            log.warning(
                "%s is damaged. Falling back to the checkpoint before it.", self.get_checkpoint_path(step)
            )
        require(not steps, f"Every checkpoint in {self.path} is damaged.")
        return None

    def find_latest_model(self) -> Path:
        """Return the newest checkpoint whose EMA is undamaged, or raise `WtaflowError` if there is none."""
        self.read_manifest()
        step = self.find_latest_valid_step([WEIGHTS_NAME])
        if step is None:
            raise WtaflowError(f"The run {self.path} has no checkpoint yet.")
        return self.get_checkpoint_path(step)


def write_checksums(directory: Path) -> None:
    """Write the checksums of a checkpoint's tensor files, to detect later corruption."""
    with write_atomically(directory / CHECKSUMS_NAME) as temporary_path:
        temporary_path.write_text(
            json.dumps({name: compute_checksum(directory / name) for name in (WEIGHTS_NAME, STATE_NAME)})
        )


def _has_valid_checksums(directory: Path, files: Sequence[str]) -> bool:
    try:
        recorded = json.loads((directory / CHECKSUMS_NAME).read_text())
        # The config has no checksum, since the user may edit the codec's paths.
        json.loads((directory / CONFIG_NAME).read_bytes())
        return all(recorded[name] == compute_checksum(directory / name) for name in files)
    except (FileNotFoundError, ValueError, KeyError):
        return False
