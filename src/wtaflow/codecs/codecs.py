"""Frozen codecs, which convert between 8-bit images and model space."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from wtaflow.codecs.representation import RepresentationAutoencoder
from wtaflow.core.codec_files import BUILT_IN_CODECS, BUNDLE_DIRECTORY, compute_codec_digests
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import require
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.storage.hub_files import HUB_PREFIX, load_diffusers_model

SD_VAE = "stabilityai/sd-vae-ft-ema"
VAE_CHANNELS, VAE_DOWNSAMPLING_FACTOR = 4, 8
MAX_VAE_BATCH_PIXELS = 4 * 256**2  # Its activations are far larger than the generator's.
PIPELINE_INDEX = "model_index.json"
"""The file that marks a diffusers pipeline's directory."""


class Codec(Protocol):
    """A frozen encoder and decoder between 8-bit images and model space."""

    def encode(self, images: Tensor, draws: PerExampleRng) -> Tensor:
        """Return uint8 images [N, C, S, S] as float32 in model space. `draws` is the random source."""

    def decode(self, x: Tensor) -> Tensor:
        """Return examples in model space as uint8 images [N, C, S, S]."""


def to_signed(images: Tensor) -> Tensor:
    """Return uint8 images as floats from −1 to 1."""
    return images / 127.5 - 1


def to_uint8(x: Tensor) -> Tensor:
    """Return floats from −1 to 1 as uint8, clamped and rounded to the nearest level as SiT does."""
    return (127.5 * x + 128).clamp(0, 255).to(torch.uint8)


class PixelCodec:
    """The codec of a model that works on pixels from −1 to 1."""

    def encode(self, images: Tensor, draws: PerExampleRng) -> Tensor:
        return to_signed(images)

    def decode(self, x: Tensor) -> Tensor:
        return to_uint8(x)


class StableDiffusionVae:
    """The codec of a model that works on the scaled latents of an `AutoencoderKL`."""

    def __init__(self, vae: Any, image_size: int) -> None:
        self.vae = vae.eval().requires_grad_(False)
        self.scale = vae.config.scaling_factor
        self.shift = vae.config.shift_factor or 0.0
        self.batch_size = max(1, MAX_VAE_BATCH_PIXELS // image_size**2)

    def encode(self, images: Tensor, draws: PerExampleRng) -> Tensor:
        return self.sample_latents(self.encode_moments(images), draws)

    def encode_moments(self, images: Tensor) -> Tensor:
        """Return the posterior's unscaled mean and standard deviation [N, 2, 4, side, side]."""
        posteriors = [self.vae.encode(to_signed(part)).latent_dist for part in images.split(self.batch_size)]
        return torch.cat([torch.stack([posterior.mean, posterior.std], dim=1) for posterior in posteriors])

    def sample_latents(self, moments: Tensor, draws: PerExampleRng) -> Tensor:
        """Return model-space latents [N, 4, side, side], drawn from the posteriors with these `moments`."""
        mean, std = moments.unbind(1)
        return self.scale * (mean + std * draws.normal("posterior", *mean.shape[1:]) - self.shift)

    def decode(self, x: Tensor) -> Tensor:
        channels, _ = get_vae_layout(self.vae.config)
        require(
            x.shape[1] == channels,
            f"The VAE takes latents of {channels} channels, and the model makes {x.shape[1]}.",
        )
        latents = (x / self.scale + self.shift).split(self.batch_size)
        return torch.cat([to_uint8(self.vae.decode(part).sample) for part in latents])


class RepresentationCodec:
    """The codec of RAE and RAEv2, which work on the normalised features of a DINO encoder."""

    def __init__(self, image_format: ImageFormat, device: torch.device) -> None:
        self.autoencoder = RepresentationAutoencoder(image_format, device)

    def encode(self, images: Tensor, draws: PerExampleRng) -> Tensor:
        return self.autoencoder.to_latents(images / 255)

    def decode(self, x: Tensor) -> Tensor:
        return to_uint8(2 * self.autoencoder.to_images(x) - 1)


def is_vae(image_format: ImageFormat) -> bool:
    """Return whether the format's codec is a VAE, named by its Hub id or directory."""
    return image_format.codec not in BUILT_IN_CODECS


def get_vae_layout(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the channels of a VAE's latents, and its spatial downsampling factor."""
    return config["latent_channels"], 2 ** (len(config["block_out_channels"]) - 1)


def get_model_space(image_format: ImageFormat) -> tuple[int, int]:
    """Return the channels and side of an encoded image, for a new model on pixels or a VAE's latents.

    Raises:
        WtaflowError: If the codec is of another kind, or the images do not suit a VAE.
    """
    if image_format.codec == "pixels":
        return image_format.channels, image_format.size
    require(is_vae(image_format), "A new model takes pixels or a VAE's latents.")
    require(
        image_format.channels == 3 and image_format.size % VAE_DOWNSAMPLING_FACTOR == 0,
        f"A VAE needs colour images whose side is a multiple of {VAE_DOWNSAMPLING_FACTOR}.",
    )
    return VAE_CHANNELS, image_format.size // VAE_DOWNSAMPLING_FACTOR


def load_codec(image_format: ImageFormat, device: torch.device) -> Codec:
    """Return the format's codec on `device`. It is cached until its local files change.

    Raises:
        WtaflowError: If it cannot be found or loaded, or is a VAE of another layout.
    """
    return _load_cached_codec(image_format, device, tuple(compute_codec_digests(image_format).values()))


@lru_cache(maxsize=8)
def _load_cached_codec(image_format: ImageFormat, device: torch.device, _digests: tuple[str, ...]) -> Codec:
    if image_format.codec == "pixels":
        return PixelCodec()
    if image_format.codec in ("rae", "raev2"):
        return RepresentationCodec(image_format, device)
    return StableDiffusionVae(_load_vae(image_format.codec).to(device), image_format.size)


def _load_vae(address: str) -> Any:
    vae = load_diffusers_model("AutoencoderKL", address)
    # A pipeline's VAE came with a network for its own layout, and so did one that was pushed with its model.
    parent = Path(address).parent
    is_in_pipeline = address.startswith(HUB_PREFIX) or (parent / PIPELINE_INDEX).is_file()
    has_own_network = is_in_pipeline or parent.name == BUNDLE_DIRECTORY
    require(
        has_own_network or get_vae_layout(vae.config) == (VAE_CHANNELS, VAE_DOWNSAMPLING_FACTOR),
        f"{address} is not a VAE of {VAE_CHANNELS} channels that reduces {VAE_DOWNSAMPLING_FACTOR} times.",
    )
    return vae
