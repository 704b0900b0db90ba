"""`load` and `create`: every way to get a model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard, Unpack, cast

from torch import nn

from wtaflow.assets import MODELS
from wtaflow.backbones.sit import SIZES, SiT, SiTConfig
from wtaflow.checkpoints.model_directory import load_model, read_config
from wtaflow.checkpoints.original.importing import import_checkpoint
from wtaflow.checkpoints.pipeline_directory import is_pipeline, load_pipeline
from wtaflow.checkpoints.presets import PRESETS, find_preset
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.codecs.codecs import PIPELINE_INDEX, get_model_space
from wtaflow.config import Architecture, ImportConfig, validate_value
from wtaflow.config.keywords import ImportKeywords
from wtaflow.config.limits import MAX_SEED
from wtaflow.core.codec_files import BUNDLE_DIRECTORY
from wtaflow.core.flow import Flow
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, GUIDE_DIRECTORY, MODEL_FORMAT, WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require
from wtaflow.runtime.randomness import use_seed
from wtaflow.storage.hub_files import (
    HUB_PREFIX,
    download_directory,
    fetch_file,
    is_hub_id,
    resolve_local_source,
    split_revision,
)
from wtaflow.storage.tensor_files import read_tensors
from wtaflow.wrappers.diffusers.specs import ForwardFunction
from wtaflow.wrappers.factories import resolve_user_objects

log = logging.getLogger(__name__)

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
DATA_SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".tar", ".gz")
MAX_PATCHES = 2**16
MAX_PARAMETERS = 2 * 10**10
ModelSource = FlowModel | str | Path


def load(
    source: str | Path,
    *,
    revision: str | None = None,
    module: nn.Module | str | None = None,
    call: ForwardFunction | None = None,
    null: Mapping[str, Any] | None = None,
    **options: Unpack[ImportKeywords],
) -> FlowModel:
    """Load a model with float32 weights on the CPU, in eval mode.

    A codec that is in a Hub repository of its own is not downloaded until it is used.

    Args:
        source: A model directory, a run directory (its newest EMA), an original checkpoint, a preset such
            as "SiT-XL/2", the Hub id of a model, or an embedded model: "demo" or "demo-guide". Or the
            directory or Hub id of a diffusers DDPM, DDIM or DiT pipeline.
        revision: For a source on the Hub, a branch, tag or commit hash. By default it is the latest commit
            or, if the Hub is unreachable, the cached one. A Hub id may instead end in "@revision".
        module: For a wrapped model, the network as it was before wrapping. The weights load into a copy.
            Or a wrapped model, whose `call` and `null` then apply too. Or the name of a function that
            returns either, as "package.file:factory" or "path/to/file.py:factory".
        call: For a wrapped model, the function that runs the network, as passed to `wrap(call=...)`.
        null: For a wrapped model, the conditions that stand for "none" in classifier-free guidance, if a
            dict was passed to `wrap(null=...)`.
        **options: For an original checkpoint, fields of `ImportConfig`: `family`, and what shapes cannot
            reveal, such as `num_heads`.

    Returns:
        The model, with its codes if it was saved with any.

    Raises:
        WtaflowError: If there is no such model, its files are damaged, or an argument that it needs is
            missing or one that is given does not apply to it.

    Example:
        >>> model = wtaflow.load("demo")
        >>> model = wtaflow.load("google/ddpm-cifar10-32")
        >>> model = wtaflow.load("checkpoint.pt", family="sit", num_heads=4)
    """
    if preset := find_preset(source):
        require(
            preset.source.startswith(HUB_PREFIX),
            f"{source} is not on the Hub. Download it through {preset.source}, and give the file's path.",
        )
        log.info("The licence of %s's weights: %s.", source, preset.licence)
        source = preset.source
        options = cast(ImportKeywords, {"family": preset.family, **options})
    importing = ImportConfig.from_options(options)
    path = _resolve_source(source, revision)
    require(module is not None or (call, null) == (None, None), "call and null require module to be set.")
    if path.is_file() or is_pipeline(path):
        require(module is None, f"{path} is not a wrapped model's directory, so it takes no module.")
    if path.is_file():
        return import_checkpoint(read_tensors(path), path, importing)
    require(
        importing == ImportConfig(), f"{', '.join(options)} can only be given for an original checkpoint."
    )
    if is_pipeline(path):
        if not is_hub_repository(source, revision):
            return load_pipeline(path)
        repository, revision = split_revision(str(source), revision)
        # The model stores its VAE's address, which a requested revision pins to the snapshot's commit.
        return load_pipeline(path, f"{repository}@{path.name}" if revision else repository)
    return load_model(
        resolve_model_directory(path), None if module is None else resolve_user_objects(module, call, null)
    )


def resolve_model_directory(source: str | Path, revision: str | None = None) -> Path:
    """Return the model directory for a path, name or Hub id. For a run, it is that of the newest EMA.

    Raises:
        WtaflowError: If the source is neither a model directory nor a run with a checkpoint.
    """
    path = _resolve_source(source, revision)
    if (run := RunDirectory(path)).manifest.is_file():
        return run.find_latest_model()
    require(
        (path / CONFIG_NAME).is_file(),
        f"{path} is not a model or a run: it has no {CONFIG_NAME} or run.json.",
    )
    return path


def is_model_source(source: object) -> TypeGuard[ModelSource]:
    """Return whether an argument that may also be images is a model, or the name or path of one."""
    if isinstance(source, FlowModel) or is_portable_name(source):
        return True
    if not isinstance(source, str | Path):
        return False
    path = Path(source).expanduser()
    is_checkpoint = path.suffix.lower() in CHECKPOINT_SUFFIXES
    return (
        is_checkpoint
        or is_pipeline(path)
        or (path / WEIGHTS_NAME).is_file()
        or RunDirectory(path).manifest.is_file()
    )


def is_portable_name(source: object) -> bool:
    """Return whether `source` names the same model on every machine: embedded, a preset, or on the Hub."""
    return isinstance(source, str) and bool(
        source in MODELS or find_preset(source) or source.startswith(HUB_PREFIX) or is_hub_repository(source)
    )


def is_hub_repository(source: str | Path, revision: str | None = None) -> bool:
    """Return whether `source` is to be looked up on the Hub, and not on disk."""
    if not is_hub_id(source):
        return False
    path = Path(source)
    # Under a directory that exists, or with a file's extension, it is a mistyped path.
    is_mistyped_path = path.parent.exists() or path.suffix.lower() in (*CHECKPOINT_SUFFIXES, *DATA_SUFFIXES)
    return not path.exists() and (bool(revision) or "@" in str(source) or not is_mistyped_path)


def ensure_model_loaded(source: ModelSource, module: nn.Module | str | None = None) -> FlowModel:
    """Return `source` if it is a model, and otherwise load it, with `module` if that is given."""
    return source if isinstance(source, FlowModel) else load(source, module=module)


def find_pretrained_directory(source: ModelSource) -> Path | None:
    """Return the model that a run directory was post-trained from, or None if `source` is no such run."""
    if isinstance(source, FlowModel) or source in MODELS:
        return None
    run = RunDirectory(Path(source).expanduser())
    return run.pretrained if run.manifest.is_file() and run.pretrained.is_dir() else None


def create(architecture: Architecture, class_names: Sequence[str], *, seed: int = 0) -> FlowModel:
    """Return an untrained SiT without codes, in eval mode, to train from scratch.

    Args:
        architecture: The network's size, and the images that it makes.
        class_names: The name of each class, in the order of their labels.
        seed: The seed of the initial weights.

    Raises:
        WtaflowError: If the sizes do not fit one another, or the network would be beyond the limits.

    Example:
        >>> model = wtaflow.create(wtaflow.Architecture(size="S", image_size=32), ["cat", "dog"])
    """
    image_format = ImageFormat(
        size=architecture.image_size,
        channels=architecture.channels,
        codec=resolve_local_source(architecture.codec),
        mirror=architecture.mirror,
    )
    size = SIZES[architecture.size]
    channels, side = get_model_space(image_format)
    config = SiTConfig(
        depth=architecture.depth or size["depth"],
        width=architecture.width or size["width"],
        num_heads=architecture.num_heads or size["num_heads"],
        patch_size=architecture.patch_size,
        input_size=side,
        channels=channels,
        num_classes=len(class_names),
        learn_sigma=False,
    )
    validate_value("A new model's patches per image", (side // config.patch_size) ** 2, int, max=MAX_PATCHES)
    block_parameters = 18 * config.depth * config.width**2
    embedding_parameters = config.width * (2 * channels * config.patch_size**2 + config.num_classes)
    validate_value(
        "A new model's number of weights", block_parameters + embedding_parameters, int, max=MAX_PARAMETERS
    )
    with use_seed(validate_value("seed", seed, int, 0, MAX_SEED)):
        return FlowModel(SiT(config), Flow(), image_format, class_names).eval()


def _resolve_source(source: str | Path, revision: str | None = None) -> Path:
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return _resolve_source(fetch_file(source, revision))
    if is_hub_repository(source, revision):
        try:
            return _download_model(*split_revision(str(source), revision))
        except WtaflowError as error:
            raise WtaflowError(f"There is no file or directory at {source}, and {error}") from error
    require(revision is None, f"revision={revision!r} needs a source on the Hub; got {source}.")
    if isinstance(source, str) and source in MODELS:
        return MODELS[source]
    path = Path(source).expanduser()
    require(
        path.exists(), f"There is no model at {path}. The named models are {', '.join([*MODELS, *PRESETS])}."
    )
    return (
        path.parent
        if path.name in (CONFIG_NAME, WEIGHTS_NAME) and (path.parent / CONFIG_NAME).is_file()
        else path
    )


def _download_model(repository: str, revision: str | None) -> Path:
    """Return the cached snapshot, named by its commit hash, that holds a model or a pipeline's index."""
    try:
        snapshot = fetch_file(f"{HUB_PREFIX}{repository}/{CONFIG_NAME}", revision).parent
        require(
            MODEL_FORMAT.is_format_of(snapshot / CONFIG_NAME),
            f"{repository} is not a wtaflow model or a pipeline.",
        )
    except WtaflowError:
        with suppress(WtaflowError):
            return fetch_file(f"{HUB_PREFIX}{repository}/{PIPELINE_INDEX}", revision).parent
        raise
    _download_model_files(repository, snapshot.name)
    return snapshot


def _download_model_files(repository: str, commit_hash: str, prefix: str = "") -> None:
    """Download a model, its guide and its codec from one commit, so that a concurrent push cannot mix two."""
    config = read_config(fetch_file(f"{HUB_PREFIX}{repository}/{prefix}{CONFIG_NAME}", commit_hash).parent)
    fetch_file(f"{HUB_PREFIX}{repository}/{prefix}{WEIGHTS_NAME}", commit_hash)
    if any(BUNDLE_DIRECTORY in record["path"] for record in config["codec_files"].values()):
        download_directory(repository, BUNDLE_DIRECTORY, commit_hash)
    if config["sampling"].get("guide") == GUIDE_DIRECTORY:
        _download_model_files(repository, commit_hash, f"{prefix}{GUIDE_DIRECTORY}/")
