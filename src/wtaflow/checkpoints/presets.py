"""The released ImageNet-256 generators, by name."""

from dataclasses import dataclass

from wtaflow.backbones import jit, rae, raev2, sit
from wtaflow.backbones.transformer import TransformerConfig
from wtaflow.checkpoints.original.conventions import RAE_FILES, RAEV2_FILES
from wtaflow.storage.hub_files import HUB_PREFIX

IMAGENET_IMAGE_COUNT = 1_281_167


@dataclass(frozen=True)
class Preset:
    """A released generator.

    Attributes:
        family: The family that its checkpoint is imported as.
        config: Its architecture.
        source: A file on the Hub or, where the authors publish elsewhere, the project that links to it.
        licence: A description of its weights' licence.
        pretraining_examples: How many examples it saw in pretraining, repeats included.
    """

    family: str
    config: TransformerConfig
    source: str
    licence: str
    pretraining_examples: int


def _build_sit_preset(size: str, steps: int) -> Preset:
    source = f"{HUB_PREFIX}nyu-visionx/SiT-collections/SiT-{size}-2-256.pt"
    return Preset("sit", sit.SiTConfig(**sit.SIZES[size]), source, "MIT", 256 * steps)


def _build_rae_preset(size: str, directory: str, epochs: int) -> Preset:
    source = f"{RAE_FILES}/DiTs/Dinov2/wReg_base/ImageNet256/{directory}/stage2_model.pt"
    licence = "none stated apart from the code's, which is MIT"
    return Preset("rae", rae.RAEConfig(**rae.SIZES[size]), source, licence, epochs * IMAGENET_IMAGE_COUNT)


PRESETS = {
    **{
        f"SiT-{size}/2": _build_sit_preset(size, 7_000_000 if size == "XL" else 800_000) for size in sit.SIZES
    },
    **{
        f"JiT-{size}/16": Preset(
            "jit", jit.JiTConfig(**dimensions), "github.com/LTH14/JiT", "MIT", 600 * IMAGENET_IMAGE_COUNT
        )
        for size, dimensions in jit.SIZES.items()
    },
    "REPA-XL/2": Preset(
        "repa",
        sit.SiTConfig(**sit.SIZES["XL"], learn_sigma=False),
        "github.com/sihyun-yu/REPA",
        "MIT",
        256 * 4_000_000,
    ),
    "RAE-XL": _build_rae_preset("XL", "DiTDH-XL", 800),
    "RAE-S": _build_rae_preset("S", "DiTDH-S_ep14", 14),
    "RAEv2": Preset(
        "raev2",
        raev2.RAEv2Config(**raev2.SIZES["XL"]),
        f"{RAEV2_FILES}/stage2/imagenet/dinov3l-k7/checkpoint.pt",
        "non-commercial (CC BY-NC 4.0, as the code), with a DINOv3 encoder under Meta's DINOv3 License",
        80 * IMAGENET_IMAGE_COUNT,
    ),
}


def find_preset(source: object) -> Preset | None:
    """Return the preset of this name, in any case and with a slash or a dash, or None if there is none."""
    if not isinstance(source, str):
        return None
    presets = {name.lower().replace("/", "-"): preset for name, preset in PRESETS.items()}
    return presets.get(source.lower().replace("/", "-"))
