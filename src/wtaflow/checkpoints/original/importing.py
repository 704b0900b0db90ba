"""Converting an original checkpoint to a FlowModel."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wtaflow.checkpoints.original.architectures import Checkpoint, build_backbone, infer_family
from wtaflow.checkpoints.original.conventions import build_original_flow, build_original_image_format
from wtaflow.checkpoints.original.key_maps import convert_state_dict, get_original_shapes
from wtaflow.config import ImportConfig
from wtaflow.core.model import FlowModel
from wtaflow.storage.tensor_files import assign_weights, check_shapes, count_layers, strip_wrapper_prefixes

log = logging.getLogger(__name__)

PREFERRED_ENTRIES = ("ema", "model_ema1", "model")
"""JiT keeps two averages and samples from the first."""


def import_checkpoint(content: Mapping[str, Any], path: Path, options: ImportConfig) -> FlowModel:
    """Return the model in an original SiT, REPA, JiT, RAE or RAEv2 file, with its EMA weights if it has any.

    Args:
        content: What the file holds: a state dict, or a training checkpoint with one inside.
        path: The file's path, for error messages.
        options: The settings that the file does not store.

    Raises:
        WtaflowError: If it is of no known family, does not fit `options`, or needs one that is not given.
    """
    entry = next((key for key in PREFERRED_ENTRIES if isinstance(content.get(key), Mapping)), None)
    weights = strip_wrapper_prefixes(content if entry is None else content[entry], path)
    arguments = content.get("args")
    checkpoint = Checkpoint(
        path,
        {name.removeprefix("net."): tensor for name, tensor in weights.items()},
        arguments if isinstance(arguments, Mapping) else getattr(arguments, "__dict__", {}),
    )
    family = infer_family(checkpoint, options.family)
    if family == "repa":
        checkpoint = _convert_repa_keys(checkpoint)
    backbone = build_backbone(checkpoint, family, options)
    flow = build_original_flow(family, backbone.shape, checkpoint.arguments, path)
    check_shapes(get_original_shapes(backbone), checkpoint.weights, path)
    assign_weights(backbone, convert_state_dict(backbone, checkpoint.weights), path)
    config = backbone.config
    log.info(
        f"Loaded the {f'{entry!r} ' if entry else ''}weights of {path}: {family}, {config.depth} blocks "
        f"of width {config.width} with {config.num_heads} heads, input {backbone.shape}, "
        f"{config.num_classes} classes."
    )
    return FlowModel(backbone, flow, build_original_image_format(family, backbone.shape, options)).eval()


def _convert_repa_keys(checkpoint: Checkpoint) -> Checkpoint:
    """The projectors serve only REPA's alignment loss, and older files number later blocks separately."""
    depth = count_layers(checkpoint.weights, "blocks")
    weights = {
        re.sub(r"^decoder_blocks\.(\d+)", lambda match: f"blocks.{depth + int(match[1])}", name): tensor
        for name, tensor in checkpoint.weights.items()
        if not name.startswith("projectors.")
    }
    return replace(checkpoint, weights=weights)
