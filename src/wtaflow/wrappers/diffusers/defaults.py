"""Default arguments of `wrap` for diffusers networks.

Each function takes any module. There are no defaults for one that is not in `DIFFUSERS_NETWORKS`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wtaflow.core.conditioning import Conditions
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import WtaflowError, require
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.specs import get_diffusers_class_name, get_network_spec
from wtaflow.wrappers.sites import find_sites, suggest_sites

UNET = "UNet2DModel"
DIT = "DiTTransformer2DModel"
EXAMPLE_SIZE = 8
EXAMPLE_TEXT_TOKENS = 4
"""A text-to-image network is validated on an example that is small enough for a CPU."""


def get_default_shape(network: Any, pipeline: Any | None) -> tuple[int, ...]:
    """Return the shape [channels, height, width] that is sampled by default, or () if it is unknown."""
    if not get_diffusers_class_name(network):
        return ()
    if get_diffusers_class_name(network) == UNET:
        sides = _get_unet_size(network)
        return (network.config.in_channels, *sides) if sides else ()
    if pipeline is not None and get_diffusers_class_name(network) != DIT:
        return pipelines.get_latent_shape(pipeline, None)
    side = network.config.get("sample_size") or 64
    return network.config.in_channels, side, side


def get_default_null(network: Any) -> int | None:
    """Return a DiT's null label, and None for any other network."""
    return network.config.num_embeds_ada_norm if get_diffusers_class_name(network) == DIT else None


def get_default_class_count(network: Any, null: object) -> int | None:
    """Return a DiT's or a UNet's number of classes. A UNet's last label is excluded if it is `null`."""
    if get_diffusers_class_name(network) == DIT:
        return network.config.num_embeds_ada_norm
    labels = network.config.num_class_embeds if get_diffusers_class_name(network) == UNET else None
    return labels - (null == labels - 1) if labels else None


def get_default_image_format(network: Any) -> ImageFormat | None:
    """Return the image format of a UNet that works on square grey or colour pixels, and otherwise None."""
    sides = _get_unet_size(network)
    if len(set(sides)) == 1 and network.config.in_channels in (1, 3):
        return ImageFormat(size=sides[0], channels=network.config.in_channels)
    return None


def resolve_sites(network: Any, sites: str | Sequence[str] | None) -> list[str]:
    """Return the submodule names for `wrap`'s argument `sites`, which may be None or "modulation".

    Raises:
        WtaflowError: If `sites` is missing or matches nothing, or the blocks have no modulation of their own.
    """
    if class_name := get_diffusers_class_name(network):
        if sites == "modulation":
            sites = get_network_spec(network).modulation_sites
            require(
                sites, f"The blocks of {class_name} share one modulation, which the default site reaches."
            )
        sites = sites or get_network_spec(network).time_site
    if not sites:
        raise WtaflowError(f"Name the sites where codes enter. {suggest_sites(network)}")
    return find_sites(network, [sites] if isinstance(sites, str) else sites)


def build_example_batch(
    network: Any, shape: tuple[int, ...], num_classes: int
) -> tuple[Tensor, Conditions] | None:
    """Return two random examples and their conditions for validation, or None without a shape."""
    if not (get_diffusers_class_name(network) and shape):
        return None
    draws = PerExampleRng(0, 0, 2)
    shapes = get_network_spec(network).get_condition_shapes(network.config, EXAMPLE_TEXT_TOKENS)
    if not shapes:
        return draws.normal("x", *shape), torch.zeros(2, dtype=torch.long) if num_classes else None
    conditions = {name: draws.normal(name, *size) for name, size in shapes.items()}
    return draws.normal("x", shape[0], EXAMPLE_SIZE, EXAMPLE_SIZE), conditions


def _get_unet_size(network: Any) -> tuple[int, ...]:
    size = network.config.sample_size if get_diffusers_class_name(network) == UNET else None
    return (size, size) if isinstance(size, int) else tuple(size or ())
