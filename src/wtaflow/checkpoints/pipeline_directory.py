"""Reading a diffusers pipeline's directory or Hub repository as a model.

The pipeline is never built. Its network's class is one of diffusers' own, so no code in the directory runs,
and diffusers reads a pickle with `weights_only`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wtaflow.codecs.codecs import PIPELINE_INDEX, get_vae_layout
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require
from wtaflow.storage.hub_files import HUB_PREFIX, fetch_file, load_diffusers_model
from wtaflow.wrappers.wrap import wrap

UNET = ("unet", "UNet2DModel")
DIT = ("transformer", "DiTTransformer2DModel")
NETWORKS = {"DDPMPipeline": UNET, "DDIMPipeline": UNET, "DiTPipeline": DIT}
"""For each class of pipeline that can be loaded, its network's subdirectory and class."""


def is_pipeline(directory: Path) -> bool:
    """Return whether a directory holds a diffusers pipeline, and no model of wtaflow's."""
    return (directory / PIPELINE_INDEX).is_file() and not (directory / WEIGHTS_NAME).is_file()


def load_pipeline(directory: Path, repository: str | None = None) -> FlowModel:
    """Return a DDPM, DDIM or DiT pipeline's network as a model without codes, in eval mode.

    Args:
        directory: The pipeline's directory or, for one on the Hub, the cached snapshot with its index.
        repository: Its Hub id with any "@revision", if that is where its other files are.

    Raises:
        WtaflowError: If the pipeline is of another class, needs code of its own, or has a damaged file.
    """
    files = _PipelineFiles(directory, repository)
    index = files.read_json(PIPELINE_INDEX)
    name = str(index.get("_class_name"))
    require(
        name in NETWORKS,
        f"{files} is a {name}, and load takes a {', '.join(NETWORKS)}. For text to image, use adapt. "
        "Otherwise load the pipeline with diffusers, and pass it to wtaflow.wrap.",
    )
    component, class_name = NETWORKS[name]
    components = {key for key, entry in index.items() if isinstance(entry, list) and all(entry)}
    unused = components - {component, "scheduler", *(["vae"] if (component, class_name) == DIT else [])}
    require(
        not unused,
        f"{files} has the components {sorted(unused)}, which a {name} does not use. Its network may work "
        "on latents. Load the pipeline with diffusers, and pass it to wtaflow.wrap.",
    )
    declared_class = index.get(component)
    require(
        # Transformer2DModel is DiT's old class name.
        declared_class in (["diffusers", class_name], ["diffusers", "Transformer2DModel"]),
        f"The {component} of {files} is {declared_class}, not diffusers' own {class_name}. "
        "Load it yourself, and wrap it.",
    )
    # Early pipelines have no subdirectories.
    has_root_config = (directory / CONFIG_NAME).is_file() and not (directory / component).is_dir()
    is_flat = has_root_config and "in_channels" in files.read_json(CONFIG_NAME)
    scheduler = files.read_json(("" if is_flat else "scheduler/") + "scheduler_config.json")
    network = load_diffusers_model(class_name, files.get_address("" if is_flat else component))
    if (component, class_name) == DIT:
        classes = _get_class_names(index, network)
        image_format = _build_latent_format(files, network)
        model = wrap(network, scheduler, classes=classes, image_format=image_format)
    else:
        model = wrap(network, scheduler)
    model.conditioner = None
    return model.eval()


@dataclass(frozen=True)
class _PipelineFiles:
    directory: Path
    repository: str | None

    def __str__(self) -> str:
        return self.repository or str(self.directory)

    def get_address(self, name: str) -> str:
        return (
            f"{HUB_PREFIX}{self.repository}/{name}"
            if self.repository
            else str(self.directory.resolve() / name)
        )

    def read_json(self, name: str) -> dict[str, Any]:
        path = fetch_file(self.get_address(name))
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise WtaflowError(f"{self.get_address(name)} is not a JSON object: {error}") from error


def _get_class_names(index: dict[str, Any], dit: Any) -> list[str] | None:
    if not (names := index.get("id2label")):
        return None
    # diffusers puts commas between a class's synonyms, and wtaflow slashes.
    labels = map(str, range(dit.config.num_embeds_ada_norm))
    return ["/".join(name.strip() for name in names.get(label, label).split(",")) for label in labels]


def _build_latent_format(files: _PipelineFiles, dit: Any) -> ImageFormat:
    vae = files.read_json(f"vae/{CONFIG_NAME}")
    require(vae.get("_class_name") == "AutoencoderKL", f"The VAE of {files} is not an AutoencoderKL.")
    _, reduction = get_vae_layout(vae)
    size = reduction * dit.config.sample_size
    return ImageFormat(size=size, channels=vae["in_channels"], codec=files.get_address("vae"))
