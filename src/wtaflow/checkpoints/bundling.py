"""The files that `push` uploads: a model, its local guide and its codec, with local paths removed."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from wtaflow.checkpoints.loading import is_portable_name, resolve_model_directory
from wtaflow.checkpoints.model_directory import read_config
from wtaflow.core.codec_files import BUNDLE_DIRECTORY, compute_codec_digests, get_local_parts, locate_parts
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.saving import CONFIG_NAME, GUIDE_DIRECTORY, MODEL_FORMAT, WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require

PRETRAINED_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
"""The weight files that `from_pretrained` of diffusers and transformers reads."""
SOURCE_PATH_KEY = "_name_or_path"
"""The entry in which diffusers and transformers record the path that a model was loaded from."""


class Bundle:
    """A model with its local guide and codec, as the files of one repository. Weights are not copied.

    Attributes:
        files: The local file for each path in the repository.
    """

    def __init__(self, temporary_directory: Path) -> None:
        """Start an empty bundle, which writes its edited configs to `temporary_directory`."""
        self.files: dict[str, Path] = {}
        self._temporary_directory = temporary_directory

    def add_model(self, model_directory: Path, prefix: str = "") -> None:
        """Add a model directory, and the local files that it refers to, under `prefix` in the repository.

        Raises:
            WtaflowError: If the model, or its local guide or codec, is missing.
        """
        for name in (CONFIG_NAME, WEIGHTS_NAME):
            require(
                (model_directory / name).is_file(), f"{model_directory} is not a model: it has no {name}."
            )
        require(
            model_directory / WEIGHTS_NAME not in self.files.values(), f"{model_directory} is its own guide."
        )
        self.files[prefix + WEIGHTS_NAME] = model_directory / WEIGHTS_NAME
        config = _remove_source_paths(read_config(model_directory))
        config |= self._add_codec(config, model_directory, prefix)
        guide = config["sampling"].get("guide")
        if guide not in (None, "cfg", "internal") and not is_portable_name(guide):
            guide_directory = (
                model_directory / GUIDE_DIRECTORY
                if guide == GUIDE_DIRECTORY
                else resolve_model_directory(guide)
            )
            self.add_model(guide_directory, f"{prefix}{GUIDE_DIRECTORY}/")
            config["sampling"]["guide"] = GUIDE_DIRECTORY
        MODEL_FORMAT.write(self._add_temporary_file(prefix + CONFIG_NAME), config)

    def _add_codec(self, config: dict[str, Any], model_directory: Path, prefix: str) -> dict[str, Any]:
        """Add the codec's local parts, and return the config's entries that name them by relative paths."""
        if not config["images"]:
            return {}
        image_format = locate_parts(ImageFormat(**config["images"]), config["codec_files"], model_directory)
        digests = compute_codec_digests(image_format)
        relative_paths = {}
        for part, path in get_local_parts(image_format).items():
            # Named by content, so that a model and its guide share one copy. Only an encoder may be missing.
            name = f"{BUNDLE_DIRECTORY}/{digests[part][:16] or part}"
            if path.is_dir():
                self._add_pretrained_directory(path, name)
            elif path.is_file():
                name += path.suffix
                self.files[name] = path
            relative_paths[part] = posixpath.relpath(f"/{name}", f"/{prefix}")
        return {
            "images": config["images"] | relative_paths,
            "codec_files": {part: {"path": path, "relative": path} for part, path in relative_paths.items()},
        }

    def _add_pretrained_directory(self, directory: Path, name: str) -> None:
        weights = [path for path in directory.iterdir() if PRETRAINED_WEIGHTS.fullmatch(path.name)]
        require(weights, f"The codec's directory {directory} has no weight file.")
        self.files |= {f"{name}/{path.name}": path for path in weights}
        try:
            config = json.loads((directory / CONFIG_NAME).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise WtaflowError(f"{directory / CONFIG_NAME} cannot be read: {error}") from error
        if (portable_config := _remove_source_paths(config)) == config:
            # The same bytes keep the model's fingerprint.
            self.files[f"{name}/{CONFIG_NAME}"] = directory / CONFIG_NAME
        else:
            self._add_temporary_file(f"{name}/{CONFIG_NAME}").write_text(
                json.dumps(portable_config, indent=2)
            )

    def _add_temporary_file(self, name: str) -> Path:
        path = self.files[name] = self._temporary_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _remove_source_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_source_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != SOURCE_PATH_KEY
    }
