"""Feature spaces by name, and the extraction of features from images."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from wtaflow.config import Precision
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.evaluation import encoders
from wtaflow.evaluation.classifier import CLASSIFIER_IMAGE_SIZE
from wtaflow.runtime.precision import allow_tf32, get_autocast_context
from wtaflow.storage.digests import compute_path_digest
from wtaflow.storage.tensor_files import compute_weights_digest

DINOV2 = "facebook/dinov2-small"
R6_MODELS = {
    "r6-convnext": ("convnextv2_base.fcmae_ft_in22k_in1k", 224),
    "r6-dinov2": ("vit_large_patch14_dinov2.lvd142m", 256),
    "r6-mae": ("vit_large_patch16_224.mae", 224),
    "r6-siglip": ("vit_so400m_patch16_siglip_256.v2_webli", 224),
    # Plain GELU, though the weights were trained with QuickGELU: the released statistics are of this model.
    "r6-clip": ("vit_large_patch14_clip_224.openai", 256),
}
R6_SPACES = ("r6-inception", *R6_MODELS)
SPACE_GROUPS = {"fd-r6": R6_SPACES, "paper": ("inception", *R6_SPACES)}
SPACE_NAMES = ("fashion", "dinov2", "inception", "dreamsim", *R6_SPACES)
ACCELERATOR_BATCH_SIZE = 64

EncoderOutputs = dict[tuple[str, str], Tensor]
"""By the space's name and the encoder's output."""


def get_default_space(image_format: ImageFormat) -> str:
    """Return the space for such images: the embedded classifier's for 28 × 28 grey, else DINOv2's."""
    return "fashion" if (image_format.size, image_format.channels) == (CLASSIFIER_IMAGE_SIZE, 1) else "dinov2"


def expand_spaces(names: Sequence[str]) -> list[str]:
    """Return the names with each group, such as "fd-r6", replaced by its members, and none repeated.

    Raises:
        WtaflowError: If a name is unknown, or sets the image size of an encoder with a fixed one.
    """
    expanded = list(dict.fromkeys(member for name in names for member in SPACE_GROUPS.get(name, (name,))))
    for name, size in map(_parse_space_name, expanded):
        require(
            size is None or name == "dinov2" or name not in SPACE_NAMES,
            f"The space {name} has a fixed image size.",
        )
        require(
            name in SPACE_NAMES or "/" in name or Path(name).is_dir(),
            f"There is no space '{name}'. Give one of {', '.join([*SPACE_NAMES, *SPACE_GROUPS])}, timm/NAME, "
            "or the Hub id or directory of a transformers model.",
        )
    return expanded


def _parse_space_name(name: str) -> tuple[str, int | None]:
    """Split a name such as "dinov2@98", whose encoder sees the images at 98 pixels."""
    match = re.fullmatch(r"(.+)@([1-9]\d{0,2})", name)
    return (match[1], int(match[2])) if match else (name, None)


class FeatureSpace:
    """A feature space: an encoder that is known by `name`, and is loaded on `device` when first used."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device

    @cached_property
    def encoder(self) -> encoders.Encoder:
        """The network behind the space, in eval mode. Loading it may download its weights."""
        name, size = _parse_space_name(self.name)
        if name == "fashion":
            encoder = encoders.load_fashion_encoder()
        elif name in ("inception", "r6-inception"):
            encoder = encoders.load_inception_encoder(as_adm=name == "inception")
        elif name in R6_MODELS:
            encoder = encoders.load_timm_encoder(*R6_MODELS[name])
        elif name.startswith("timm/"):
            encoder = encoders.load_timm_encoder(name.removeprefix("timm/"), size)
        elif name == "dreamsim":
            encoder = encoders.load_dreamsim_encoder(self.device)
        else:
            encoder = encoders.load_transformers_encoder(DINOV2 if name == "dinov2" else name, size)
        encoder.network.to(self.device).eval()
        if size is not None:
            self._check_image_size(encoder, size)
        return encoder

    @torch.no_grad()
    def _check_image_size(self, encoder: encoders.Encoder, size: int) -> None:
        """Only a forward pass shows whether an architecture accepts images of this size."""
        try:
            encoder.encode(torch.zeros(1, 3, size, size, dtype=torch.uint8, device=self.device))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise WtaflowError(
                f"The encoder of space={self.name!r} fails on images of {size} pixels: "
                f"{get_first_line(error)}"
            ) from error

    @property
    def batch_size(self) -> int:
        """The encoder's batch size on this device."""
        return max(self.encoder.cpu_batch_size, 0 if self.device.type == "cpu" else ACCELERATOR_BATCH_SIZE)

    def compute_fingerprint(self) -> str:
        """Return a digest of the name and of all the encoder's weights."""
        return compute_weights_digest(self.name, self.encoder.network)

    def compute_local_digest(self) -> str:
        """Return a digest of the encoder's directory, or "" for an encoder that is known by its name."""
        name, _ = _parse_space_name(self.name)
        is_named = name in SPACE_NAMES or name.startswith("timm/") or not Path(name).is_dir()
        return "" if is_named else compute_path_digest(Path(name))

    @torch.no_grad()
    def encode(self, samples: Tensor) -> EncoderOutputs:
        """Return the encoder's outputs [N, D], in float32 on the CPU, for uint8 images [N, C, S, S]."""
        # FD-Loss made the released statistics of its timm models under bfloat16 on CUDA.
        uses_bf16 = self.name in R6_MODELS and self.device.type == "cuda"
        precision: Precision = "bf16" if uses_bf16 else "fp32"
        # Cached features must not depend on whether the caller allows TF32.
        with get_autocast_context(self.device, precision), allow_tf32(self.device, False):
            batches = samples.to(self.device).expand(-1, 3, -1, -1).split(self.batch_size)
            # Copied, or a class token would keep all of its batch's tokens alive.
            parts = [
                {
                    key: values.to("cpu", torch.float32, copy=True)
                    for key, values in self.encoder.encode(batch).items()
                }
                for batch in batches
            ]
        return {(self.name, key): torch.cat([part[key] for part in parts]) for key in parts[0]}


def extract_features(spaces: Sequence[FeatureSpace], batches: Iterable[Tensor]) -> EncoderOutputs:
    """Return every space's features from one pass over the samples, which are not kept."""
    size = max(space.batch_size for space in spaces)
    return concatenate_outputs(
        [
            {key: values for space in spaces for key, values in space.encode(images).items()}
            for images in rebatch_samples(batches, size)
        ]
    )


def concatenate_outputs(parts: Sequence[EncoderOutputs]) -> EncoderOutputs:
    """Return the parts' outputs concatenated. The parts are emptied, to reduce peak memory."""
    parts = [part for part in parts if part]
    return {key: torch.cat([part.pop(key) for part in parts]) for key in list(parts[0] if parts else ())}


def rebatch_samples(batches: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Yield the samples in batches of `size`, so that the incoming batch sizes do not affect rounding."""
    remainder = None
    for batch in batches:
        images = batch if remainder is None else torch.cat([remainder, batch])
        full_count = len(images) // size * size
        yield from images[:full_count].split(size) if full_count else ()
        remainder = images[full_count:]
    if remainder is not None and len(remainder):
        yield remainder
