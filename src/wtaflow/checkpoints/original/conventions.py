"""Each family's flow and image format, as its original training code defines them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wtaflow.codecs.codecs import SD_VAE, VAE_CHANNELS, VAE_DOWNSAMPLING_FACTOR
from wtaflow.codecs.representation import DECODER_PATCH
from wtaflow.config import ImportConfig
from wtaflow.core.flow import Flow
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import require
from wtaflow.storage.hub_files import HUB_PREFIX, resolve_local_source

RAE_FILES = f"{HUB_PREFIX}nyu-visionx/RAE-collections"
RAEV2_FILES = f"{HUB_PREFIX}nyu-visionx/RAEv2-models"
FLOWS = {
    "sit": Flow(),
    "repa": Flow(noise_at=1),
    "jit": Flow(prediction="data", floor=0.05, logit_normal=(-0.8, 0.8)),
    "rae": Flow(
        noise_at=1, logit_normal=(0, 1), shift=math.sqrt(48), first_training_time=0.001, last_time=0.999
    ),
    "raev2": Flow(noise_at=1, prediction="data", floor=0.05, logit_normal=(0, 1), shift=8),
}
AUTOENCODERS = {
    "rae": ImageFormat(
        size=256,
        channels=3,
        mirror=True,
        codec="rae",
        encoder="facebook/dinov2-with-registers-base",
        decoder=f"{RAE_FILES}/decoders/dinov2/wReg_base/ViTXL_n08/model.pt",
        statistics=f"{RAE_FILES}/stats/dinov2/wReg_base/imagenet1k/stat.pt",
    ),
    "raev2": ImageFormat(
        size=256,
        channels=3,
        codec="raev2",
        encoder=f"{RAEV2_FILES}/encoders/dinov3/dinov3_vitl16_pretrain_lvd1689m-8aa4cbdd.pth",
        decoder=f"{RAEV2_FILES}/stage1/imagenet/dinov3l-k7/decoder.pt",
        statistics=f"{RAEV2_FILES}/stage1/imagenet/dinov3l-k7/stats.pt",
    ),
}
RELEASED_LATENTS = {"rae": (768, 16, 16), "raev2": (1024, 16, 16)}
UNSHIFTED_LATENT_VALUES = 4096


def build_original_flow(
    family: str, shape: tuple[int, ...], arguments: Mapping[str, Any], source: Path
) -> Flow:
    """Return the flow that a family trains with on examples of `shape`.

    Raises:
        WtaflowError: If the training `arguments` of the file `source` show that it is no straight flow.
    """
    # These would load cleanly, and then give wrong images.
    for setting, supported in (("path_type", ["linear"]), ("prediction", ["velocity", "v"])):
        actual = str(arguments.get(setting, supported[0]))
        require(
            actual.lower() in supported, f"{source} has {setting} {actual}. Only {supported[0]} is supported."
        )
    flow = FLOWS[family]
    if family == "jit":
        return replace(flow, noise_scale=float(arguments.get("noise_scale", max(1, shape[-1] / 256))))
    if family in RELEASED_LATENTS and math.prod(shape) >= UNSHIFTED_LATENT_VALUES:
        return replace(flow, shift=math.sqrt(math.prod(shape) / UNSHIFTED_LATENT_VALUES))
    return flow


def build_original_image_format(
    family: str, shape: tuple[int, ...], options: ImportConfig
) -> ImageFormat | None:
    """Return a family's image format for examples of `shape`, with the codec files that `options` name.

    It is None where no codec is known for this shape: such a model works in model space only.

    Raises:
        WtaflowError: If `options` name parts of a codec that this model cannot use, or too few of them.
    """
    channels, side, _ = shape
    parts: dict[str, Any] = {
        name: resolve_local_source(source)
        for name in ("encoder", "decoder", "statistics")
        if (source := getattr(options, name))
    }
    if family in AUTOENCODERS:
        require(options.vae is None, f"{family} has an encoder, a decoder and statistics, not a VAE.")
        is_released = shape == RELEASED_LATENTS[family]
        require(
            is_released or len(parts) in (0, 3),
            f"The released autoencoder does not fit {shape}. Give encoder, decoder and statistics.",
        )
        image_format = replace(
            AUTOENCODERS[family], size=DECODER_PATCH * side, decoder_heads=options.decoder_heads, **parts
        )
        return image_format if is_released or parts else None
    require(not parts, f"encoder, decoder and statistics are for RAE and RAEv2, not for {family}.")
    if channels == VAE_CHANNELS:
        codec = resolve_local_source(options.vae or SD_VAE)
        return ImageFormat(size=VAE_DOWNSAMPLING_FACTOR * side, channels=3, codec=codec, mirror=True)
    require(options.vae is None, f"A VAE has {VAE_CHANNELS} channels, and this model {channels}.")
    return ImageFormat(size=side, channels=channels, mirror=True) if channels in (1, 3) else None
