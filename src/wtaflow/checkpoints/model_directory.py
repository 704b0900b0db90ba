"""Reading a model directory, and a model's fingerprint."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from wtaflow.backbones.families import BACKBONES
from wtaflow.checkpoints.fingerprint_fields import select_fingerprint_fields
from wtaflow.core.backbone import Backbone
from wtaflow.core.codec_files import compute_codec_digests, locate_parts
from wtaflow.core.discrete_diffusion import DiscreteDiffusion
from wtaflow.core.edm import EDM
from wtaflow.core.flow import Flow
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, GUIDE_DIRECTORY, MODEL_FORMAT, WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require
from wtaflow.storage.tensor_files import copy_weights, read_tensors, skip_weight_init
from wtaflow.wrappers.restoring import restore_wrapped
from wtaflow.wrappers.wrapped import UserObjects, WrappedBackbone, WrappedConfig

FLOW_CLASSES = {"straight": Flow, DiscreteDiffusion.kind: DiscreteDiffusion, EDM.kind: EDM}


def compute_model_fingerprint(model: FlowModel, codec_ids: Mapping[str, str] | None = None) -> str:
    """Return a 16-digit hex digest of the model's weights and of all settings that affect its output.

    Args:
        model: The model.
        codec_ids: What identifies each local part of the codec: by default a digest of its content. A part
            on the Hub is identified by its address.

    Raises:
        WtaflowError: If a local codec is missing.
    """
    codec_ids = compute_codec_digests(model.image_format) if codec_ids is None else codec_ids
    description = model.get_config() | {
        "backbone": select_fingerprint_fields(model.backbone.config, model.backbone.family),
        "flow": select_fingerprint_fields(model.flow, "flow"),
        "images": model.image_format
        and {**select_fingerprint_fields(model.image_format, "images"), **codec_ids},
    }
    del description["objective"]  # It records how the model was trained, and changes no output.
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def read_config(directory: Path) -> dict[str, Any]:
    """Return a model directory's config.json, upgraded to the current version."""
    return MODEL_FORMAT.read(directory / CONFIG_NAME)


def load_model(directory: Path, own_code: UserObjects | None = None) -> FlowModel:
    """Load a model directory's model, in eval mode. A wrapped one may need the user's `own_code`."""
    config = read_config(directory)
    model = build_model(config, read_tensors(directory / WEIGHTS_NAME), directory, own_code)
    model.source_directory = directory.absolute()
    require(isinstance(config.get("sampling"), dict), f"{directory / CONFIG_NAME} has no sampling settings.")
    model.sampling = config["sampling"]
    if model.sampling.get("guide") == GUIDE_DIRECTORY:
        try:
            model.sampling["guide"] = load_model(directory / GUIDE_DIRECTORY, own_code)
        except (WtaflowError, OSError):  # It may need another module. Sampling with it then fails.
            model.sampling["guide"] = directory / GUIDE_DIRECTORY
    return model


def build_model(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    directory: Path,
    own_code: UserObjects | None = None,
) -> FlowModel:
    """Build a model in eval mode from the contents of a model directory.

    Args:
        config: What config.json holds, at the current version.
        weights: The stored weights by name.
        directory: Their source, for error messages and to locate a local codec.
        own_code: For a wrapped model, the user's module, `call` and `null`.

    Raises:
        WtaflowError: If the config is malformed, the weights do not fit it, or `own_code` is missing or
            does not apply.
    """
    try:
        with skip_weight_init():
            model = FlowModel(
                _build_backbone(config, own_code, directory),
                build_flow(**config["flow"]),
                config["images"]
                and locate_parts(ImageFormat(**config["images"]), config["codec_files"], directory),
                config["class_names"],
            )
            model.objective = config["objective"]
            if config["codes"]:
                model.add_codes(**config["codes"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise WtaflowError(f"{directory / CONFIG_NAME} has a missing or unknown entry: {error}") from error
    copy_weights(model.get_stored_weights(), weights, directory / WEIGHTS_NAME)
    return model.eval()


def build_flow(kind: str = "straight", **fields: Any) -> Flow:
    """Return the flow that the "flow" entry of config.json describes."""
    return FLOW_CLASSES[kind](**fields)


def _build_backbone(config: Mapping[str, Any], own_code: UserObjects | None, directory: Path) -> Backbone:
    if config["family"] == WrappedBackbone.family:
        return restore_wrapped(WrappedConfig(**config["backbone"]), own_code, directory)
    require(own_code is None, f"{directory} holds a {config['family']} model, which takes no module.")
    backbone_type, config_type = BACKBONES[config["family"]]
    return backbone_type(config_type(**config["backbone"]))
