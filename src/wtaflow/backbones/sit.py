"""SiT (Ma et al., 2024), with the paper's parallel AdaLN pathway. REPA's network is the same."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from wtaflow.backbones import embeddings, layers
from wtaflow.backbones.transformer import ImageTransformer, TransformerConfig, get_modulation_sites
from wtaflow.core.conditioning import Offsets, Pathway, build_modulation_pathway, repeat_for_candidates

SIZES: dict[str, dict[str, Any]] = {
    "S": {"depth": 12, "width": 384, "num_heads": 6},
    "B": {"depth": 12, "width": 768, "num_heads": 12},
    "L": {"depth": 24, "width": 1024, "num_heads": 16},
    "XL": {"depth": 28, "width": 1152, "num_heads": 16},
}


@dataclass(frozen=True, kw_only=True)
class SiTConfig(TransformerConfig):
    """The architecture of a SiT. `mlp_ratio` is the feed-forward layer's width divided by `width`."""

    input_size: int = 32
    channels: int = 4
    patch_size: int = 2
    learn_sigma: bool = True
    """The head also has unused variance channels, as in the released checkpoints."""
    mlp_ratio: float = 4.0


class SiT(ImageTransformer):
    """A transformer of AdaLN-Zero blocks. The code adds an offset to every modulation, the head's too."""

    family = "sit"
    config: SiTConfig
    positions: Tensor

    def __init__(self, config: SiTConfig) -> None:
        super().__init__(config)
        width = config.width
        hidden_width = round(config.mlp_ratio * width)
        self.register_buffer("positions", embeddings.build_position_table(config.grid, width))
        self.patch_embedding = nn.Linear(config.patch_dim, width)
        self.time_embedding = embeddings.build_time_mlp(embeddings.TIME_FEATURE_COUNT, width)
        self.blocks = nn.ModuleList(
            layers.ModulatedBlock(
                layers.Attention(width, config.num_heads),
                layers.GeluMlp(width, hidden_width),
                layers.build_layer_norm,
            )
            for _ in range(config.depth)
        )
        out_features = 2 * config.patch_dim if config.learn_sigma else config.patch_dim
        self.head = layers.ModulatedHead(width, out_features, layers.build_layer_norm)
        layers.init_xavier_weights(self.patch_embedding, self.blocks)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None, offsets: Offsets) -> tuple[Tensor]:
        patch_size = self.config.patch_size
        tokens = self.patch_embedding(embeddings.patchify(x, patch_size)) + self.positions
        tokens = repeat_for_candidates(tokens, *offsets.values())
        condition = self.time_embedding(embeddings.compute_time_features(t))[:, None] + self.embed_classes(
            labels
        )
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, condition, offsets.get(f"blocks.{index}"))
        output = embeddings.unpatchify(self.head(tokens, condition, offsets.get("head")), patch_size)
        return (output[:, : self.config.channels],)

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        width = self.config.width
        sites = get_modulation_sites("blocks", self.config.depth, width) | {"head": 2 * width}
        return [build_modulation_pathway(dim, width, sites)]
