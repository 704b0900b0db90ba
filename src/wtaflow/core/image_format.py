"""The format of a model's images."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """The size of a model's square images, and the codec between them and model space.

    The codec is only named here, so it stays outside the weights. The parts of an "rae" or "raev2" codec
    are paths, or Hub addresses.

    Attributes:
        size: The side, in pixels.
        channels: 1 for grey, or 3 for colour.
        codec: "pixels", "rae", "raev2", or the Hub id or directory of a Stable Diffusion VAE.
        mirror: Whether training flips half of the images, as pretraining did.
        encoder: An RAE's image encoder.
        decoder: An RAE's decoder.
        statistics: The file of the mean and variance that an RAE's latents are normalised by.
        decoder_heads: The number of attention heads in an RAE's decoder.

    Example:
        >>> wtaflow.ImageFormat(size=32, channels=3)
    """

    size: int
    channels: int
    codec: str = "pixels"
    mirror: bool = False
    encoder: str = ""
    decoder: str = ""
    statistics: str = ""
    decoder_heads: int = 16
