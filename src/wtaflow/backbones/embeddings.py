"""A transformer's patch, position and time embeddings."""

import math
from functools import cache

import torch
from torch import Tensor, nn

TIME_FEATURE_COUNT = 256
Rotation = tuple[Tensor, Tensor]
"""Cosines and sines [tokens, head size / 2], one for each pair of neighbouring channels."""


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Split images [B, C, S, S] into tokens [B, tokens, C·patch_size²], in a convolution kernel's order."""
    batch_size, channels, image_size, _ = images.shape
    grid_size = image_size // patch_size
    patches = images.reshape(batch_size, channels, grid_size, patch_size, grid_size, patch_size)
    return patches.permute(0, 2, 4, 1, 3, 5).reshape(batch_size, grid_size * grid_size, -1)


def unpatchify(tokens: Tensor, patch_size: int) -> Tensor:
    """Join tokens [B, tokens, patch_size²·C], with the channel varying fastest, into images [B, C, S, S]."""
    batch_size = tokens.shape[0]
    grid_size = math.isqrt(tokens.shape[1])
    patches = tokens.reshape(batch_size, grid_size, grid_size, patch_size, patch_size, -1)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(
        batch_size, -1, grid_size * patch_size, grid_size * patch_size
    )


def build_position_table(grid_size: int, width: int) -> Tensor:
    """Return position embeddings [1, grid_size², width]: sines and cosines of the column, then the row."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    index = torch.arange(grid_size * grid_size)
    column, row = torch.outer(index % grid_size, frequencies), torch.outer(index // grid_size, frequencies)
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float()[None]


def compute_time_features(t: Tensor) -> Tensor:
    """Return features [B, 256] of the unscaled times `t` [B]: cosines, then sines."""
    half = TIME_FEATURE_COUNT // 2
    frequencies = torch.exp(-math.log(10000) * torch.arange(half, device=t.device) / half)
    angles = t[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@cache
@torch.inference_mode(False)  # A table cached during inference must be usable in training.
def get_rotary_table(
    grid_size: int, head_size: int, device: torch.device, before: int = 0, after: int = 0
) -> Rotation:
    """Return each token's rotation, by row, then column. Tokens `before` and `after` the image get none."""
    frequencies = 10000 ** -(torch.arange(head_size // 4, device="cpu") / (head_size // 4))
    index = torch.arange(grid_size * grid_size, device="cpu")
    angles = torch.cat(
        [torch.outer(index // grid_size, frequencies), torch.outer(index % grid_size, frequencies)], dim=1
    )
    angles = nn.functional.pad(angles, (0, 0, before, after)).to(device)
    return angles.cos(), angles.sin()


def build_time_mlp(feature_count: int, width: int) -> nn.Sequential:
    """Return a new two-layer MLP that projects `feature_count` time features to `width` dimensions."""
    first, second = nn.Linear(feature_count, width), nn.Linear(width, width)
    nn.init.normal_(first.weight, std=0.02)
    nn.init.normal_(second.weight, std=0.02)
    return nn.Sequential(first, nn.SiLU(), second)


class FourierTimeEmbedding(nn.Module):
    """RAE's time embedding: sines, then cosines, at random frequencies."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(TIME_FEATURE_COUNT))
        self.mlp = build_time_mlp(2 * TIME_FEATURE_COUNT, width)

    def forward(self, t: Tensor) -> Tensor:
        """Return the embeddings [B, width] of times `t` [B]."""
        angles = 2 * math.pi * t[:, None] * self.frequencies
        return self.mlp(torch.cat([angles.sin(), angles.cos()], dim=1))
