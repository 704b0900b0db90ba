"""The settings of a new model, and of importing an original checkpoint."""

from dataclasses import dataclass
from typing import Literal

from wtaflow.config.base import Settings, declare_option
from wtaflow.config.limits import MAX_DEPTH, MAX_IMAGE_SIZE, MAX_WIDTH


@dataclass(frozen=True, kw_only=True)
class Architecture(Settings):
    """A new SiT, for training from scratch."""

    size: Literal["S", "B", "L", "XL"] = declare_option("S", "Sets the depth, width and heads.")
    patch_size: int = declare_option(2, "Side of a patch, in pixels or latents.", min=1, max=MAX_IMAGE_SIZE)
    depth: int | None = declare_option(
        None, "Number of blocks, overriding that of size.", min=1, max=MAX_DEPTH
    )
    width: int | None = declare_option(None, "Width, overriding that of size.", min=4, max=MAX_WIDTH)
    num_heads: int | None = declare_option(
        None, "Number of attention heads, overriding that of size.", min=1, max=MAX_WIDTH
    )
    image_size: int = declare_option(32, "Side of the images in pixels.", min=1, max=MAX_IMAGE_SIZE)
    channels: Literal[1, 3] = declare_option(3, "1 is grey, 3 is colour.")
    codec: str = declare_option("pixels", "pixels, or the Hub id or directory of a Stable Diffusion VAE.")
    mirror: bool = declare_option(False, "Flip half of the training images.")


@dataclass(frozen=True, kw_only=True)
class ImportConfig(Settings):
    """Metadata that an original checkpoint does not store. The published models need none of it."""

    family: Literal["sit", "repa", "jit", "rae", "raev2", None] = declare_option(
        None, "Unset: inferred from the file."
    )
    num_heads: tuple[int, ...] = declare_option(
        (), "Attention heads. rae and raev2 have two numbers.", min=1, max=MAX_WIDTH
    )
    in_context_start: int | None = declare_option(
        None, "jit: the first block with context tokens, from 0.", min=0, max=MAX_DEPTH
    )
    base_model_depth: int | None = declare_option(
        None, "raev2: the blocks before the early head.", min=1, max=MAX_DEPTH
    )
    vae: str | None = declare_option(None, "sit, repa: the VAE's Hub id or directory.")
    encoder: str | None = declare_option(None, "rae: DINOv2's Hub id or directory. raev2: DINOv3's file.")
    decoder: str | None = declare_option(None, "rae, raev2: the decoder's file.")
    statistics: str | None = declare_option(None, "rae, raev2: the file of latent statistics.")
    decoder_heads: int = declare_option(
        16, "rae, raev2: the decoder's attention heads.", min=1, max=MAX_WIDTH
    )
