"""Writing a model directory: config.json and model.safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from wtaflow.core.codec_files import record_parts
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import require
from wtaflow.migrations.model import MODEL_UPGRADES
from wtaflow.storage.files import require_absent, write_atomically
from wtaflow.storage.output_manifest import describe_foreign_file
from wtaflow.storage.records import RecordFormat
from wtaflow.storage.tensor_files import write_tensors

MODEL_FORMAT = RecordFormat("wtaflow-model", MODEL_UPGRADES)
CONFIG_NAME, WEIGHTS_NAME = "config.json", "model.safetensors"
GUIDE_DIRECTORY = "guide"
"""The subdirectory that holds a model's guide, and the value that names it in the sampling settings."""


def check_destination(directory: Path, *, overwrite: bool) -> None:
    """Raise `WtaflowError` if saving would replace foreign files, or a model without `overwrite`."""
    require(not directory.is_file(), f"{directory} is a file, and a model is a directory.")
    for path in (directory / CONFIG_NAME, directory / WEIGHTS_NAME):
        require(
            not path.exists() or MODEL_FORMAT.is_format_of(directory / CONFIG_NAME),
            describe_foreign_file(path),
        )
        require_absent(path, overwrite=overwrite)


def write_model_directory(
    directory: Path,
    description: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    image_format: ImageFormat | None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a model directory. Other files in it are kept.

    Args:
        directory: The output directory.
        description: What `FlowModel.describe` returns, and any `sampling` settings.
        weights: What `FlowModel.get_stored_weights` returns, or their average.
        image_format: The model's image format. The paths of a local codec are recorded.
        overwrite: Replace a model that wtaflow saved there.

    Raises:
        WtaflowError: If it would replace another program's files or, without `overwrite`, a model.
    """
    check_destination(directory, overwrite=overwrite)
    # Both are written before either is replaced. The old weights are deleted, then the config is renamed,
    # then the weights, so that a killed job never leaves weights without their own config.
    with (
        write_atomically(directory / WEIGHTS_NAME) as new_weights,
        write_atomically(directory / CONFIG_NAME) as new_config,
    ):
        write_tensors(weights, new_weights)
        codec_files = record_parts(image_format, directory)
        MODEL_FORMAT.write(new_config, {"sampling": {}, **description, "codec_files": codec_files})
        (directory / WEIGHTS_NAME).unlink(missing_ok=True)
