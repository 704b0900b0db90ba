"""Inferring a checkpoint's family and architecture from its keys and shapes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wtaflow.backbones import jit, rae, raev2, sit
from wtaflow.backbones.transformer import ImageTransformer
from wtaflow.config import ImportConfig
from wtaflow.errors import WtaflowError, require
from wtaflow.storage.tensor_files import count_layers, get_weight_shape

FAMILY_KEY_PREFIXES = {
    "raev2": ("ctx_embedder.", "base_final_layer."),
    "rae": ("s_embedder.", "enc_feat_rope."),
    "jit": ("in_context_posemb", "x_embedder.proj1."),
    "repa": ("projectors.", "decoder_blocks."),
    "sit": ("x_embedder.proj.", "y_embedder.embedding_table."),
}


@dataclass(frozen=True)
class Checkpoint:
    """An original file: its path, its weights, and the training script's arguments if it has them."""

    path: Path
    weights: Mapping[str, Tensor]
    arguments: Mapping[str, Any]

    def get_shape(self, name: str, dimensions: int) -> torch.Size:
        """Return a weight's shape. Raise `WtaflowError` unless it exists with this many dimensions."""
        return get_weight_shape(self.weights, name, dimensions, self.path)


def infer_family(checkpoint: Checkpoint, given: str | None) -> str:
    """Return the family that a checkpoint's keys show. `given` chooses between SiT, REPA and DiT.

    Raises:
        WtaflowError: If it is a DiT, or the keys fit no family, fit two and none is given, or contradict
            `given`.
    """
    name = str(checkpoint.arguments.get("model"))
    require(not name.startswith("DiT-"), f"{checkpoint.path} is {name}, a diffusion model and not a flow.")
    matches = (
        family
        for family, prefixes in FAMILY_KEY_PREFIXES.items()
        if any(key.startswith(prefixes) for key in checkpoint.weights)
    )
    inferred = next(matches, None)
    if inferred is None:
        raise WtaflowError(f"{checkpoint.path} is not a SiT, REPA, JiT, RAE or RAEv2 checkpoint.")
    if inferred == "sit" and not _has_variance_channels(checkpoint):
        # REPA without its projectors has just these keys, and its time runs the other way.
        require(
            given in ("sit", "repa"),
            f"{checkpoint.path} could be SiT or REPA, whose times run opposite ways. "
            "Give its family to wtaflow.load, or as --family to wtaflow import.",
        )
        return str(given)
    require(given in (None, inferred), f"{checkpoint.path} has the keys of {inferred}, not of {given}.")
    if given is None and inferred in ("sit", "repa") and _has_variance_channels(checkpoint):
        require(
            inferred == "sit" and _is_identified_as_sit(checkpoint),
            f"{checkpoint.path} could be DiT, a diffusion model with the same keys and shapes as {inferred}. "
            f"If it is {inferred}, pass family='{inferred}' to wtaflow.load, or --family {inferred} to "
            "wtaflow import. Load a DiT from its diffusers pipeline, such as facebook/DiT-XL-2-256.",
        )
    return inferred


def _is_identified_as_sit(checkpoint: Checkpoint) -> bool:
    """Return whether the training arguments, the file name or the weights show a SiT, and not a DiT."""
    if "path_type" in checkpoint.arguments or str(checkpoint.arguments.get("model")).startswith("SiT-"):
        return True
    if re.match(r"sit[-_.]", checkpoint.path.name, re.IGNORECASE):  # As the released files are named.
        return True
    # Both zero-initialise the head. DiT's loss trains its variance channels, and SiT's leaves them at zero.
    channels = checkpoint.get_shape("x_embedder.proj.weight", 4)[1]
    velocity, variance = (
        checkpoint.weights["final_layer.linear.weight"].unflatten(0, (-1, 2, channels)).unbind(1)
    )
    return bool(velocity.any() and not variance.any())


def build_backbone(checkpoint: Checkpoint, family: str, options: ImportConfig) -> ImageTransformer:
    """Return a backbone of the checkpoint's architecture on the meta device, so without weights.

    Raises:
        WtaflowError: If `options` contradict the shapes, or lack a setting that the shapes cannot show.
    """
    with torch.device("meta"):
        if family in ("sit", "repa"):
            backbone: ImageTransformer = _build_sit(checkpoint, options)
        elif family == "jit":
            backbone = _build_jit(checkpoint, options)
        else:
            backbone = _build_rae(checkpoint, family, options)
    heads = [backbone.config.num_heads, *([backbone.config.wide_heads] if family.startswith("rae") else [])]
    require(
        not options.num_heads or list(options.num_heads) == heads,
        f"The shapes in {checkpoint.path} show num_heads {heads}, not {list(options.num_heads)}.",
    )
    return backbone


def _build_sit(checkpoint: Checkpoint, options: ImportConfig) -> sit.SiT:
    width, channels, patch, _ = checkpoint.get_shape("x_embedder.proj.weight", 4)
    size: dict[str, Any] = {"depth": count_layers(checkpoint.weights, "blocks"), "width": width}
    given_heads = options.num_heads[0] if options.num_heads else None
    config = sit.SiTConfig(
        num_heads=_resolve_setting("num_heads", given_heads, sit.SIZES, size, checkpoint),
        patch_size=patch,
        input_size=patch * math.isqrt(checkpoint.get_shape("pos_embed", 3)[1]),
        channels=channels,
        learn_sigma=_has_variance_channels(checkpoint),
        mlp_ratio=checkpoint.get_shape("blocks.0.mlp.fc1.weight", 2)[0] / width,
        **_infer_class_config(checkpoint, "y_embedder"),
        **size,
    )
    return sit.SiT(config)


def _build_jit(checkpoint: Checkpoint, options: ImportConfig) -> jit.JiT:
    bottleneck, channels, patch, _ = checkpoint.get_shape("x_embedder.proj1.weight", 4)
    _, tokens, width = checkpoint.get_shape("pos_embed", 3)
    size: dict[str, Any] = {"depth": count_layers(checkpoint.weights, "blocks"), "width": width}
    config = jit.JiTConfig(
        num_heads=width // checkpoint.get_shape("blocks.0.attn.q_norm.weight", 1)[0],
        in_context_start=_resolve_setting(
            "in_context_start", options.in_context_start, jit.SIZES, size, checkpoint
        ),
        context_tokens=checkpoint.get_shape("in_context_posemb", 3)[1],
        bottleneck=bottleneck,
        patch_size=patch,
        input_size=patch * math.isqrt(tokens),
        channels=channels,
        **_infer_class_config(checkpoint, "y_embedder"),
        **size,
    )
    return jit.JiT(config)


def _build_rae(checkpoint: Checkpoint, family: str, options: ImportConfig) -> rae.WideHeadTransformer:
    width, channels, patch, _ = checkpoint.get_shape("s_embedder.proj.weight", 4)
    require(patch == 1, f"{checkpoint.path} has patch size {patch}. For {family} only 1 is supported.")
    wide_width = checkpoint.get_shape("x_embedder.proj.weight", 4)[0]
    rope = "feat_rope" if family == "rae" else "rope"
    tokens, wide_head_size = checkpoint.get_shape(f"dec_{rope}.freqs_cos", 2)
    blocks = range(count_layers(checkpoint.weights, "blocks"))
    if family == "raev2":
        wide_depth = sum(
            f"blocks.{index}.adaln_modulation.1.weight" in checkpoint.weights for index in blocks
        )
    elif width != wide_width:
        wide_depth = sum(
            checkpoint.get_shape(f"blocks.{index}.norm1.weight", 1)[0] == wide_width for index in blocks
        )
    else:  # Nothing marks where the head starts, and every published one has two blocks.
        wide_depth = rae.RAEConfig.wide_depth
    size = {"depth": len(blocks) - wide_depth, "width": width}
    shared: dict[str, Any] = size | {
        "num_heads": width // checkpoint.get_shape(f"enc_{rope}.freqs_cos", 2)[1],
        "input_size": math.isqrt(tokens),
        "channels": channels,
        "wide_depth": wide_depth,
        "wide_width": wide_width,
        "wide_heads": wide_width // wide_head_size,
    }
    if family == "rae":
        return rae.RAE(rae.RAEConfig(**shared, **_infer_class_config(checkpoint, "y_embedder")))
    config = raev2.RAEv2Config(
        base_model_depth=_resolve_setting(
            "base_model_depth", options.base_model_depth, raev2.SIZES, size, checkpoint
        ),
        time_tokens=checkpoint.get_shape("t_embedder.learnable_tokens", 2)[0],
        class_tokens=checkpoint.get_shape("ctx_embedder.learnable_tokens", 2)[0],
        **_infer_class_config(checkpoint, "ctx_embedder"),
        **shared,
    )
    return raev2.RAEv2(config)


def _has_variance_channels(checkpoint: Checkpoint) -> bool:
    patch_values = math.prod(checkpoint.get_shape("x_embedder.proj.weight", 4)[1:])
    return checkpoint.get_shape("final_layer.linear.weight", 2)[0] == 2 * patch_values


def _infer_class_config(checkpoint: Checkpoint, embedder: str) -> dict[str, Any]:
    """Only a training file's arguments can show that the table has no null row."""
    rows = checkpoint.get_shape(f"{embedder}.embedding_table.weight", 2)[0]
    null_class = checkpoint.arguments.get("num_classes") != rows
    return {"num_classes": rows - null_class, "null_class": null_class}


def _resolve_setting(
    name: str,
    given: int | None,
    sizes: Mapping[str, Mapping[str, int]],
    size: Mapping[str, int],
    checkpoint: Checkpoint,
) -> int:
    if given is not None:
        return given
    for published in sizes.values():
        if size.items() <= published.items():
            return published[name]
    raise WtaflowError(
        f"{checkpoint.path} has {size['depth']} blocks of width {size['width']}, which is no published "
        f"size, and shapes do not show {name}. "
        f"Give it to wtaflow.load, or as --{name.replace('_', '-')} to wtaflow import."
    )
