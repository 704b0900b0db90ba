"""The representation autoencoders of RAE (DINOv2) and RAEv2 (DINOv3). Each part loads when first used."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import WtaflowError, import_extra, require
from wtaflow.storage.hub_files import fetch_file
from wtaflow.storage.tensor_files import (
    assign_weights,
    count_layers,
    get_weight_shape,
    read_tensors,
    strip_wrapper_prefixes,
)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DECODER_PATCH = 16
VARIANCE_EPS = 1e-5
DINOV3_LAYERS = 7
"""RAEv2 averages this many blocks' outputs: every second one, counting back from the last."""

Encoder = Callable[[Tensor], Tensor]


def get_imagenet_statistics(device: torch.device) -> Tensor:
    """Return ImageNet's mean and standard deviation for each channel, stacked as [2, 3, 1, 1]."""
    return torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)[..., None, None]


def load_pretrained_encoder(source: str) -> Any:
    """Return a transformers model from the Hub or a directory, in float32, or raise `WtaflowError`."""
    auto_model = import_extra("transformers", "features").AutoModel
    try:
        return auto_model.from_pretrained(source, dtype=torch.float32).eval()
    except OSError as error:
        raise WtaflowError(f"The encoder {source} cannot be loaded: {error}") from error


class RepresentationAutoencoder:
    """An autoencoder between RGB images in [0, 1] and normalised latents [channels, grid, grid]."""

    def __init__(self, image_format: ImageFormat, device: torch.device) -> None:
        self.format = image_format
        self.device = device
        self.grid = image_format.size // DECODER_PATCH
        self.pixel_mean, self.pixel_std = get_imagenet_statistics(device)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the patch features [N, channels, grid, grid] of images, before they are normalised."""
        tokens = self._encoder((images - self.pixel_mean) / self.pixel_std)
        return tokens.mT.unflatten(2, (self.grid, self.grid))

    def to_latents(self, images: Tensor) -> Tensor:
        """Return the normalised latents [N, channels, grid, grid] of RGB images [N, 3, S, S] in [0, 1]."""
        features = self.extract_features(images)
        mean, std = self._get_statistics(features)
        return (features - mean) / std

    def to_images(self, latents: Tensor) -> Tensor:
        """Return RGB images [N, 3, S, S], not clamped to [0, 1], from latents [N, channels, grid, grid]."""
        mean, std = self._get_statistics(latents)
        tokens = (latents * std + mean).flatten(2).mT
        images = self._decoder.unpatchify(self._decoder(tokens).logits)
        # RAEv2's decoder was trained on plain RGB, and RAE's on normalised colours.
        return images if self.format.codec == "raev2" else images * self.pixel_std + self.pixel_mean

    @cached_property
    def _encoder(self) -> Encoder:
        if self.format.codec == "rae":
            return _load_dinov2(self.format.encoder, self.grid, self.device)
        path = fetch_file(self.format.encoder)
        return load_dinov3(strip_wrapper_prefixes(read_tensors(path), path), path, self.device)

    @cached_property
    def _decoder(self) -> Any:
        path = fetch_file(self.format.decoder)
        weights = strip_wrapper_prefixes(read_tensors(path), path)
        decoder = load_decoder(weights, path, self.grid, self.format.decoder_heads)
        return decoder.to(self.device)

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        """The latents' mean and standard deviation. The file may lack either: RAE's has no mean."""
        path = fetch_file(self.format.statistics)
        stored = read_tensors(path)
        require({"mean", "var"} & stored.keys(), f"{path} has neither 'mean' nor 'var'.")
        mean, variance = (
            torch.tensor(default) if stored.get(name) is None else stored[name].float().clone()
            for name, default in (("mean", 0.0), ("var", 1.0))
        )
        return mean.to(self.device), (variance + VARIANCE_EPS).sqrt().to(self.device)

    def _get_statistics(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        for values in self._statistics:
            sizes = zip(values.shape[::-1], latents.shape[::-1], strict=False)
            require(
                all(stored in (1, expected) for stored, expected in sizes),
                f"{self.format.statistics} is for {tuple(values.shape)}, not {tuple(latents.shape[1:])}.",
            )
        return self._statistics


def _load_dinov2(source: str, grid: int, device: torch.device) -> Encoder:
    network = load_pretrained_encoder(source).requires_grad_(False).to(device)
    network.layernorm = torch.nn.LayerNorm(network.config.hidden_size, eps=1e-6, elementwise_affine=False)
    side = grid * network.config.patch_size

    def encode(images: Tensor) -> Tensor:
        resized = F.interpolate(images, (side, side), mode="bicubic")  # No antialiasing, as in RAE.
        return network(resized).last_hidden_state[:, -(grid**2) :]

    return encode


def load_dinov3(weights: Mapping[str, Tensor], path: Path, device: torch.device) -> Encoder:
    """Return RAEv2's encoder, from normalised images to [N, tokens, width], given the original weights."""
    eva = import_extra("timm.models.eva", "rae")
    width = get_weight_shape(weights, "cls_token", 3, path)[2]
    depth = count_layers(weights, "blocks")
    head_size = 4 * get_weight_shape(weights, "rope_embed.periods", 1, path)[0]
    with torch.device("meta"):
        network = eva.vit_large_patch16_dinov3_qkvb(
            embed_dim=width, depth=depth, num_heads=width // head_size
        )
    assign_weights(network, eva.checkpoint_filter_fn(dict(weights), network), path)
    # The file's periods are rounded to bfloat16, and the released generator learned from those.
    network.rope.periods = weights["rope_embed.periods"].float().clone()
    for block in network.blocks:
        block.attn.k_bias = torch.zeros_like(block.attn.q_bias)  # A constant, so it is in no state dict.
    network.requires_grad_(False).eval().to(device)
    blocks = sorted(range(depth - 1, -1, -2)[:DINOV3_LAYERS])

    def encode(images: Tensor) -> Tensor:
        outputs = network.forward_intermediates(
            images, blocks, norm=False, output_fmt="NLC", intermediates_only=True
        )
        normalised = F.layer_norm(torch.stack(outputs), (width,), eps=1e-5)
        return normalised.mean(0) + normalised[-1].mean(1, keepdim=True)

    return encode


def load_decoder(weights: Mapping[str, Tensor], path: Path, grid: int, num_heads: int) -> Any:
    """Return diffusers' RAEDecoder for grid × grid latents, from weights with the original key names."""
    width, channels = get_weight_shape(weights, "decoder_embed.weight", 2, path)
    mlp_width = get_weight_shape(weights, "decoder_layers.0.intermediate.dense.weight", 2, path)[0]
    require(
        width % num_heads == 0, f"{path} has width {width}, which {num_heads} decoder_heads do not divide."
    )
    with torch.device("meta"):
        decoder = import_extra("diffusers.models.autoencoders.autoencoder_rae", "rae").RAEDecoder(
            hidden_size=channels,
            decoder_hidden_size=width,
            decoder_num_hidden_layers=count_layers(weights, "decoder_layers"),
            decoder_num_attention_heads=num_heads,
            decoder_intermediate_size=mlp_width,
            num_patches=grid**2,
            patch_size=DECODER_PATCH,
            image_size=DECODER_PATCH * grid,
        )
    # diffusers treats the position table as a constant, but the released decoders trained it.
    decoder.register_buffer("decoder_pos_embed", decoder.decoder_pos_embed, persistent=True)

    def convert_key(name: str) -> str:
        name = re.sub(r"attention\.attention\.([qkv])\w+", r"attention.to_\1", name)
        return name.replace("attention.output.dense", "attention.to_out.0")

    assign_weights(decoder, {convert_key(name): tensor for name, tensor in weights.items()}, path)
    return decoder.requires_grad_(False).eval()
