"""RAEv2's generator (Singh et al., 2026): conditioned by tokens, with an early head beside the wide one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.backbones import embeddings, layers
from wtaflow.backbones.rae import RAEConfig, WideHeadTransformer
from wtaflow.core.conditioning import Offsets, Pathway, build_embedding_pathway, repeat_for_candidates
from wtaflow.errors import require

SIZES: dict[str, dict[str, Any]] = {
    "XL": {"depth": 28, "width": 1440, "num_heads": 20, "base_model_depth": 8}
}


@dataclass(frozen=True, kw_only=True)
class RAEv2Config(RAEConfig):
    """The architecture of RAEv2's generator, with the numbers of time tokens and class tokens."""

    base_model_depth: int
    """The number of blocks before the early head."""
    channels: int = 1024
    time_tokens: int = 4
    class_tokens: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            1 <= self.base_model_depth <= self.depth,
            f"base_model_depth must be 1 to {self.depth}; got {self.base_model_depth}.",
        )


class RAEv2(WideHeadTransformer):
    """RAEv2's generator. The code adds an offset to the class tokens, and an early head predicts too."""

    family = "raev2"
    config: RAEv2Config

    def __init__(self, config: RAEv2Config) -> None:
        super().__init__(config, qk_norm=True)
        width = config.width
        self.time_tokens = nn.Parameter(torch.randn(config.time_tokens, width) / width**0.5)
        self.class_tokens = nn.Parameter(torch.randn(config.class_tokens, width) / width**0.5)
        self.blocks = nn.ModuleList(
            layers.PlainBlock(
                layers.Attention(width, config.num_heads, qk_norm=True),
                layers.SwigluMlp(width),
                layers.build_rms_norm,
            )
            for _ in range(config.depth)
        )
        self.early_head = layers.ModulatedHead(width, config.channels, layers.build_rms_norm)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None, offsets: Offsets) -> tuple[Tensor, Tensor]:
        config = self.config
        patches = embeddings.patchify(x, 1)
        e_t = self.time_embedding(t)[:, None]
        classes = repeat_for_candidates(self.embed_classes(labels) + self.class_tokens, *offsets.values())
        if offsets:  # Eq. 13
            classes = classes + offsets["class_tokens"].unflatten(1, self.class_tokens.shape)
        shared = torch.cat([self.patch_embedding(patches).float(), e_t + self.time_tokens], dim=1)
        h = torch.cat([repeat_for_candidates(shared, classes), classes], dim=1)
        image_slice = slice(config.grid**2)
        context_length = config.time_tokens + config.class_tokens
        rotation = embeddings.get_rotary_table(
            config.grid, config.width // config.num_heads, x.device, after=context_length
        )
        for depth, block in enumerate(self.blocks, start=1):
            h = block(h, rotation)
            if depth == config.base_model_depth:
                base = F.silu(repeat_for_candidates(e_t, h) + h[:, image_slice])
        early = embeddings.unpatchify(self.early_head(base, base, None), 1)
        return self.run_wide_head(patches, e_t, h[:, image_slice], {}), early

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        """Return a pathway to the class tokens. The paper gives no sizes for it, so it has JiT's form."""
        return [build_embedding_pathway(dim, self.config.width, {"class_tokens": self.class_tokens.numel()})]
