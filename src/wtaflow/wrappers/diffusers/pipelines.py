"""Loading a diffusers pipeline, and reading its network, latent shape and text embeddings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wtaflow.errors import WtaflowError, get_first_line, import_extra, require
from wtaflow.runtime.precision import has_native_bfloat16
from wtaflow.storage.hub_files import is_hub_id, split_revision
from wtaflow.wrappers.diffusers.specs import (
    DIFFUSERS_NETWORKS,
    TEXT_KEY,
    get_diffusers_class_name,
    get_network_spec,
    get_pipeline_spec,
)

PipelineSource = Any
"""A pipeline, its directory, or its Hub id, which may end in "@revision"."""


def load_pipeline(source: str | Path, dtype: torch.dtype, **options: Any) -> Any:
    """Load the pipeline at a directory or Hub id on the CPU, with `dtype` weights.

    `options` go to diffusers' `from_pretrained`.

    Raises:
        WtaflowError: If the directory or Hub id cannot be loaded.
    """
    pipeline_class = import_extra("diffusers", "adapters").DiffusionPipeline
    with resolve_pipeline_source(source) as (location, revision):
        return pipeline_class.from_pretrained(location, revision=revision, dtype=dtype, **options)


@contextmanager
def resolve_pipeline_source(source: str | Path) -> Iterator[tuple[str, str | None]]:
    """Yield a pipeline's directory or repository and its revision, and convert errors to `WtaflowError`."""
    path = Path(source).expanduser()
    try:
        yield split_revision(str(source)) if is_hub_id(source) and not path.exists() else (str(path), None)
    except WtaflowError:
        raise
    except (OSError, ValueError) as error:
        raise WtaflowError(f"The pipeline {source} cannot be loaded: {get_first_line(error)}") from error


def get_weight_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the dtype in which a pipeline is loaded to run at `precision` on `device`."""
    is_bfloat16 = precision == "bf16" or (precision == "auto" and has_native_bfloat16(device))
    return torch.bfloat16 if is_bfloat16 else torch.float32


def get_network_name(pipeline: Any) -> str:
    """Return the name of the component that is a pipeline's network: "transformer" or "unet"."""
    return "unet" if getattr(pipeline, "transformer", None) is None else "transformer"


def get_network(pipeline: Any) -> Any:
    """Return a pipeline's transformer or UNet, uncompiled. Raise `WtaflowError` if it is unsupported."""
    network = getattr(pipeline, get_network_name(pipeline), None)
    network = getattr(network, "_orig_mod", network)
    supported = ", ".join(DIFFUSERS_NETWORKS)
    require(
        get_diffusers_class_name(network),
        f"{type(pipeline).__name__} has none of the supported networks: {supported}.",
    )
    return network


def list_modules(pipeline: Any | None) -> list[nn.Module]:
    """Return the components of a pipeline that are modules."""
    return [value for value in getattr(pipeline, "__dict__", {}).values() if isinstance(value, nn.Module)]


def has_latent_space(pipeline: Any | None) -> bool:
    """Return whether a pipeline has an autoencoder, under any name, that decodes its network's samples."""
    return any(hasattr(module, "decode") for module in list_modules(pipeline))


def get_patch_size(network: Any) -> int:
    """Return the side of one token's patch, in cells of the model-space grid."""
    return 1 if get_network_spec(network).packs_latents else network.config.get("patch_size", 1)


def get_pixels_per_cell(pipeline: Any) -> int:
    """Return the side in pixels of one cell of the model-space grid."""
    require(
        hasattr(pipeline, "vae_scale_factor"),
        f"{type(pipeline).__name__} has no vae_scale_factor, so the shape of its samples is unknown. "
        "Pass its network, its scheduler and an example to wtaflow.wrap.",
    )
    return pipeline.vae_scale_factor * (2 if get_network_spec(get_network(pipeline)).packs_latents else 1)


def get_pixels_per_token(pipeline: Any) -> int:
    """Return the side in pixels of one token's patch. An image's sides must be multiples of it."""
    return get_pixels_per_cell(pipeline) * get_patch_size(get_network(pipeline))


def get_latent_shape(pipeline: Any, image_size: int | None) -> tuple[int, int, int]:
    """Return the model-space shape [channels, height, width] of an image with `image_size` pixels a side.

    If `image_size` is None, the pipeline's default size is used.

    Raises:
        WtaflowError: If the size is not a whole number of tokens.
    """
    network = get_network(pipeline)
    cell = get_pixels_per_cell(pipeline)
    default_side = getattr(pipeline, "default_sample_size", None) or network.config.sample_size
    size = image_size or default_side * pipeline.vae_scale_factor
    multiple = get_pixels_per_token(pipeline)
    require(size % multiple == 0, f"This pipeline's image size must be a multiple of {multiple}, not {size}.")
    return network.config.in_channels, size // cell, size // cell


@torch.no_grad()
def encode_caption(pipeline: Any, caption: str | None, device: torch.device) -> dict[str, Tensor]:
    """Return one caption's conditions as the pipeline encodes them, on the CPU and without a batch axis.

    If `caption` is None, they are those of the unconditional branch with the default negative prompt.
    """
    spec = get_pipeline_spec(pipeline)
    is_negative = caption is None and bool(spec.negative_outputs)
    parameters = inspect.signature(pipeline.__call__).parameters
    kwargs = {name: parameter.default for name, parameter in parameters.items()}
    kwargs |= {"prompt": caption or "", "device": device, "do_classifier_free_guidance": is_negative}
    accepted = inspect.signature(pipeline.encode_prompt).parameters
    outputs = pipeline.encode_prompt(**{name: kwargs[name] for name in accepted if name in kwargs})
    names = spec.negative_outputs if is_negative else spec.prompt_outputs
    conditions = dict(zip(names, outputs, strict=False))
    # Qwen-Image returns None for a mask of ones.
    full_mask = torch.ones(conditions[TEXT_KEY].shape[:2], dtype=torch.long)
    return {
        name: (full_mask if values is None else values)[0].cpu().clone()
        for name, values in conditions.items()
        if name
    }
