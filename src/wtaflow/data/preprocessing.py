"""Decoding, normalizing and cropping images to the uint8 arrays that a model trains on."""

import logging
import struct
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from wtaflow.errors import DamagedImageError

MAX_PIXELS = 178_956_970
"""Pillow's own limit for a file, which arrays get too."""
MAX_ASPECT_RATIO = 1000
MAX_RESIZED_PIXELS = 2**26
BACKGROUNDS = (0, 255, 128)
"""The grey levels that a transparent image may be composited over, in order of preference."""
MIN_CONTRAST = 56
MAX_HIDDEN_OUTLINE_FRACTION = 0.25
BIT_DEPTHS = (8, 12, 16)
"""The bits that cameras and scanners use of a 16-bit pixel. Files do not say which."""
MIN_FLOAT_PEAK = 16
"""A float image whose maximum is between 1 and this has an ambiguous range."""
COLOR_NAMES = {1: "grey", 3: "colour"}
"""The name of each channel count in messages."""

log = logging.getLogger(__name__)
_exif_warning_lock = threading.Lock()  # Never released, so that only one thread ever warns.

# Pillow warns for each file, and we warn once. Catching warnings around each read is not thread-safe.
warnings.filterwarnings(
    "ignore",
    "(possibly )?corrupt exif|metadata warning|truncated file read",
    UserWarning,
    r"PIL\.TiffImagePlugin",
)


def open_image(source: Path | IO[bytes], name: str | None = None) -> Image.Image:
    """Return the image in a file, after `normalize_image`. Errors give `name`, or else its path.

    Raises:
        DamagedImageError: If it cannot be read, or its header states a size beyond the limits.
    """
    name = name or str(source)
    try:
        with Image.open(source) as image:
            check_size(*image.size, f"The image {name}")
            image.load()
    except DamagedImageError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DamagedImageError(f"The image {name} cannot be read: {error}") from error
    return normalize_image(image, name)


def check_size(width: int, height: int, subject: str) -> None:
    """Raise a `DamagedImageError` that begins with `subject` if this image size exceeds the limits."""
    short, long = sorted((width, height))
    if short < 1 or short * long > MAX_PIXELS or long > MAX_ASPECT_RATIO * short:
        raise DamagedImageError(
            f"{subject} is {width:,} × {height:,} pixels. An image may have from 1 to {MAX_PIXELS:,} "
            f"pixels, and one side up to {MAX_ASPECT_RATIO:,} times the other."
        )


def normalize_image(image: Image.Image, name: str) -> Image.Image:
    """Return the image with its EXIF rotation applied, 8 bits per channel and no transparency.

    Raises:
        DamagedImageError: If the range of its pixel values is ambiguous. The message names `name`.
    """
    image = _apply_exif_rotation(image, name)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white or to black.
        return _convert_to_8_bits(image, name)
    if image.mode == "LAB":  # Pillow cannot convert it directly to grayscale.
        return image.convert("RGB")
    if image.has_transparency_data:
        return _remove_transparency((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))
    return image


def center_crop(image: Image.Image, size: int | tuple[int, int], channels: int) -> np.ndarray:
    """Return uint8 [channels, height, width] by ADM's centre crop, which SiT and reference statistics use.

    `size` is the side of a square, or a width and a height.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    image = image.convert("L" if channels == 1 else "RGB")
    while image.width >= 2 * width and image.height >= 2 * height:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    (resized_width, resized_height), (left, top) = compute_crop_geometry(image.size, (width, height))
    if resized_width * resized_height > MAX_RESIZED_PIXELS:  # A very thin image would exhaust memory.
        cropped = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    else:
        resized = image.resize((resized_width, resized_height), Image.Resampling.BICUBIC)
        cropped = resized.crop((left, top, left + width, top + height))
    return np.atleast_3d(np.asarray(cropped)).transpose(2, 0, 1)


def compute_crop_geometry(
    size: tuple[int, int], crop: tuple[int, int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the width and height at which an image just covers `crop`, and the crop's left and top in it."""
    factor = max(crop[0] / size[0], crop[1] / size[1])
    width, height = round(size[0] * factor), round(size[1] * factor)
    return (width, height), ((width - crop[0]) // 2, (height - crop[1]) // 2)


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Return a Pillow image from uint8 [channels, height, width]."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def has_color(image: Image.Image) -> bool:
    """Return whether any pixel is not grey, however many channels the image is stored with."""
    if image.mode in ("1", "L"):
        return False
    pixels = np.asarray(image.convert("RGB"))
    return bool((pixels[..., 1:] != pixels[..., :1]).any())


def _apply_exif_rotation(image: Image.Image, name: str) -> Image.Image:
    """Corrupt EXIF data is ignored, with one warning."""
    has_exif = False
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        has_exif = bool(image.getexif())
        image = ImageOps.exif_transpose(image)
    entries = (image.info.get("exif") or b"").removeprefix(b"Exif\0\0")[8:]  # After the TIFF header
    if not has_exif and any(entries) and _exif_warning_lock.acquire(blocking=False):
        log.warning("The image %s has damaged EXIF data. It and any like it are used as stored.", name)
    return image


def _convert_to_8_bits(image: Image.Image, name: str) -> Image.Image:
    values = np.asarray(image)
    low, high = values.min().item(), values.max().item()
    if image.mode != "F" and low >= 0 and high < 2 ** BIT_DEPTHS[-1]:
        depth = next(bits for bits in BIT_DEPTHS if high < 2**bits)
        return Image.fromarray((values >> (depth - 8)).astype(np.uint8))
    if image.mode == "F" and low >= 0 and (high <= 1 or MIN_FLOAT_PEAK <= high <= 255):
        return Image.fromarray(np.round(values * (255 if high <= 1 else 1)).astype(np.uint8))
    raise DamagedImageError(
        f"The image {name} has {'floating-point' if image.mode == 'F' else '32-bit'} pixels from {low:g} "
        f"to {high:g}, so black and white are unknown. Save it with 8 or 16 bits, or as floats from 0 to 1."
    )


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite over the first of `BACKGROUNDS` that leaves the foreground's outline visible."""
    alpha = image.getchannel("A")
    background = BACKGROUNDS[0]
    min_alpha, max_alpha = alpha.getextrema()
    if max_alpha == 0:  # Some programs leave an unused alpha channel at zero.
        return image.convert("RGB")
    if min_alpha != 255:
        neighbor_transparency = 255 - np.asarray(alpha.filter(ImageFilter.MinFilter(3)))
        outline = np.nonzero(neighbor_transparency)
        weights = np.asarray(alpha)[outline].astype(np.int64) * neighbor_transparency[outline]
        levels = np.asarray(image.convert("L"))[outline].astype(np.int64)
        hidden = {level: weights[np.abs(levels - level) < MIN_CONTRAST].sum() for level in BACKGROUNDS}
        tolerance = MAX_HIDDEN_OUTLINE_FRACTION * weights.sum()
        background = min(BACKGROUNDS, key=lambda level: max(hidden[level], tolerance))
    return Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image)
