"""RAE's generator (Zheng et al., 2026): a backbone and a shallow, wide head, each with a code embedding."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.backbones import embeddings, layers
from wtaflow.backbones.transformer import ImageTransformer, TransformerConfig, get_modulation_sites
from wtaflow.core.conditioning import Offsets, Pathway, build_modulation_pathway, repeat_for_candidates

SIZES: dict[str, dict[str, Any]] = {
    "S": {"depth": 12, "width": 384, "num_heads": 6},
    "XL": {"depth": 28, "width": 1152, "num_heads": 16},
}


@dataclass(frozen=True, kw_only=True)
class RAEConfig(TransformerConfig):
    """The architecture of RAE's generator. The `wide_` fields are the depth, width and heads of its head."""

    input_size: int = 16
    channels: int = 768
    wide_depth: int = 2
    wide_width: int = 2048
    wide_heads: int = 16


class WideHeadTransformer(ImageTransformer):
    """The DDT layout of RAE and RAEv2: the backbone's tokens condition a wide head, token by token."""

    config: RAEConfig

    def __init__(self, config: RAEConfig, qk_norm: bool) -> None:
        super().__init__(config)
        wide_width = config.wide_width
        self.time_embedding = embeddings.FourierTimeEmbedding(config.width)
        self.patch_embedding = nn.Linear(config.channels, config.width)
        self.wide_embedding = nn.Linear(config.channels, wide_width)
        self.widen = nn.Identity() if wide_width == config.width else nn.Linear(config.width, wide_width)
        self.wide_blocks = nn.ModuleList(
            layers.ModulatedBlock(
                layers.Attention(wide_width, config.wide_heads, qk_norm),
                layers.SwigluMlp(wide_width),
                layers.build_rms_norm,
            )
            for _ in range(config.wide_depth)
        )
        self.head = layers.ModulatedHead(wide_width, config.channels, layers.build_rms_norm)
        layers.init_xavier_weights(self.patch_embedding, self.wide_embedding)

    def run_wide_head(self, patches: Tensor, e_t: Tensor, h: Tensor, offsets: Offsets) -> Tensor:
        """Return the prediction [B, channels, grid, grid] of the wide head.

        Args:
            patches: The input as tokens [examples, tokens, channels].
            e_t: The time's embedding [examples, 1, width].
            h: The backbone's output [B, tokens, width], with a row for each candidate of each example.
            offsets: The code's offsets by site, or none.
        """
        config = self.config
        rotation = embeddings.get_rotary_table(config.grid, config.wide_width // config.wide_heads, h.device)
        condition = self.widen(F.silu(repeat_for_candidates(e_t, h) + h))
        tokens = repeat_for_candidates(self.wide_embedding(patches).float(), h)
        for index, block in enumerate(self.wide_blocks):
            tokens = block(tokens, condition, offsets.get(f"wide_blocks.{index}"), rotation)
        return embeddings.unpatchify(self.head(tokens, condition, offsets.get("head")), 1)


class RAE(WideHeadTransformer):
    """RAE's generator. The code adds an offset to the modulation of every block, narrow or wide."""

    family = "rae"

    def __init__(self, config: RAEConfig) -> None:
        super().__init__(config, qk_norm=False)
        width = config.width
        self.positions = nn.Parameter(embeddings.build_position_table(config.grid, width))  # RAE trains it.
        self.blocks = nn.ModuleList(
            layers.ModulatedBlock(
                layers.Attention(width, config.num_heads), layers.SwigluMlp(width), layers.build_rms_norm
            )
            for _ in range(config.depth)
        )

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None, offsets: Offsets) -> tuple[Tensor]:
        config = self.config
        patches = embeddings.patchify(x, 1)
        e_t = self.time_embedding(t)[:, None]
        rotation = embeddings.get_rotary_table(config.grid, config.width // config.num_heads, x.device)
        condition = F.silu(e_t + self.embed_classes(labels))  # Each modulation applies SiLU again.
        h = repeat_for_candidates(self.patch_embedding(patches) + self.positions, *offsets.values())
        for index, block in enumerate(self.blocks):
            h = block(h, condition, offsets.get(f"blocks.{index}"), rotation)
        return (self.run_wide_head(patches, e_t, h, offsets),)

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        """Return one pathway to the backbone's modulations and one to the wide head's (Eq. 12)."""
        config = self.config
        wide_width = config.wide_width
        wide_sites = get_modulation_sites("wide_blocks", config.wide_depth, wide_width) | {
            "head": 2 * wide_width
        }
        return [
            build_modulation_pathway(
                dim, config.width, get_modulation_sites("blocks", config.depth, config.width)
            ),
            build_modulation_pathway(dim, wide_width, wide_sites),
        ]
