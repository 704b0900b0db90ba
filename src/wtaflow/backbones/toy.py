"""The scalar velocity predictor of the paper's one-dimensional toy."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.backbones.layers import init_zero_weights
from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Offsets, Pathway


@dataclass(frozen=True, kw_only=True)
class ToyConfig:
    """The toy's architecture: its hidden layers, their width, and the frequencies of its time features."""

    depth: int = 3
    width: int = 128
    frequencies: int = 8


class ToyMlp(Backbone):
    """An MLP from a scalar and the time to a velocity. The code scales and shifts each hidden layer."""

    family = "toy"
    config: ToyConfig

    def __init__(self, config: ToyConfig) -> None:
        super().__init__()
        self.config = config
        self.shape = (1,)
        input_widths = [2 + 2 * config.frequencies] + [config.width] * (config.depth - 1)
        self.hidden = nn.ModuleList(nn.Linear(input_width, config.width) for input_width in input_widths)
        self.out = nn.Linear(config.width, 1)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None, offsets: Offsets) -> tuple[Tensor]:
        angles = torch.pi * t[:, None] * torch.arange(1, self.config.frequencies + 1, device=t.device)
        h = torch.cat([x, t[:, None], angles.sin(), angles.cos()], dim=1)
        for index, layer in enumerate(self.hidden):
            a = layer(h)
            if offsets:  # Eq. 16
                a = torch.addcmul(a + offsets[f"shift.{index}"], a, offsets[f"scale.{index}"])
            h = F.silu(a)
        return (self.out(h),)

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        width = self.config.width
        sites = {
            f"{kind}.{index}": width for index in range(self.config.depth) for kind in ("scale", "shift")
        }
        embedding = nn.Sequential(nn.Linear(dim, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        return [Pathway(embedding, init_zero_weights(nn.Linear(width, sum(sites.values()))), sites)]
