"""JiT (Li and He, 2025): predicts clean pixels. The code joins the class embedding (Eq. 10 and 11).

There is no dropout here, though JiT-H was pretrained with it: a mask must not decide the winner.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wtaflow.backbones import embeddings, layers
from wtaflow.backbones.transformer import ImageTransformer, TransformerConfig
from wtaflow.core.conditioning import Offsets, Pathway, build_embedding_pathway, repeat_for_candidates
from wtaflow.errors import require

SIZES: dict[str, dict[str, Any]] = {
    "B": {"depth": 12, "width": 768, "num_heads": 12, "bottleneck": 128, "in_context_start": 4},
    "L": {"depth": 24, "width": 1024, "num_heads": 16, "bottleneck": 128, "in_context_start": 8},
    "H": {"depth": 32, "width": 1280, "num_heads": 16, "bottleneck": 256, "in_context_start": 10},
}
PATCH_TOKENS = "patch-tokens"
"""Table 2's variant, which adds the same embedding to the image tokens too."""


@dataclass(frozen=True, kw_only=True)
class JiTConfig(TransformerConfig):
    """The architecture of a JiT. A patch is embedded through `bottleneck` dimensions."""

    bottleneck: int
    in_context_start: int
    """The index of the first block that receives the context tokens."""
    context_tokens: int = 32
    input_size: int = 256
    channels: int = 3
    patch_size: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 <= self.in_context_start < self.depth,
            f"in_context_start must be 0 to {self.depth - 1}; got {self.in_context_start}.",
        )


class JiT(ImageTransformer):
    """A transformer on patches of pixels, conditioned on the class by modulation and by context tokens."""

    family = "jit"
    code_variants = ("standard", PATCH_TOKENS)
    config: JiTConfig
    positions: Tensor

    def __init__(self, config: JiTConfig) -> None:
        super().__init__(config)
        width = config.width
        self.register_buffer("positions", embeddings.build_position_table(config.grid, width))
        self.context_positions = nn.Parameter(0.02 * torch.randn(1, config.context_tokens, width))
        self.patch_embedding = nn.Sequential(
            nn.Linear(config.patch_dim, config.bottleneck, bias=False), nn.Linear(config.bottleneck, width)
        )
        self.time_embedding = embeddings.build_time_mlp(embeddings.TIME_FEATURE_COUNT, width)
        self.blocks = nn.ModuleList(
            layers.ModulatedBlock(
                layers.Attention(width, config.num_heads, qk_norm=True),
                layers.SwigluMlp(width),
                layers.build_rms_norm,
            )
            for _ in range(config.depth)
        )
        self.head = layers.ModulatedHead(width, config.patch_dim, layers.build_rms_norm)
        layers.init_xavier_weights(self.patch_embedding, self.blocks)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None, offsets: Offsets) -> tuple[Tensor]:
        config = self.config
        tokens = self.patch_embedding(embeddings.patchify(x, config.patch_size)) + self.positions
        e_t = self.time_embedding(embeddings.compute_time_features(t))[:, None]
        e_y = self.embed_classes(labels)
        tokens, e_t, e_y = (repeat_for_candidates(shared, *offsets.values()) for shared in (tokens, e_t, e_y))
        for site, offset in offsets.items():
            e_y = e_y + offset[:, None]  # This reaches both the modulation and the context tokens.
            if site == PATCH_TOKENS:
                tokens = tokens + offset[:, None]
        condition = e_t + e_y
        context_length = 0
        for index, block in enumerate(self.blocks):
            if index == config.in_context_start:
                context_length = config.context_tokens
                tokens = torch.cat([e_y + self.context_positions, tokens], dim=1)
            rotation = embeddings.get_rotary_table(
                config.grid, config.width // config.num_heads, x.device, context_length
            )
            tokens = block(tokens, condition, None, rotation)
        return (
            embeddings.unpatchify(self.head(tokens[:, context_length:], condition, None), config.patch_size),
        )

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        width = self.config.width
        return [
            build_embedding_pathway(dim, width, {PATCH_TOKENS if variant == PATCH_TOKENS else "class": width})
        ]
