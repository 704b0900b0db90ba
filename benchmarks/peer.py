"""The baselines: diffusers' DiT, with best-of-K training and guided sampling as one would write them."""

import copy

import torch
from diffusers import DiTTransformer2DModel
from timing import DEVICE
from torch import Tensor, nn

from wtaflow.backbones.sit import SiTConfig

CODE_DIM = 8


class Peer(nn.Module):
    """Its code is only added to the patch tokens, which costs less than the paper's pathway."""

    def __init__(self, config: SiTConfig, is_tuned: bool, has_bfloat16: bool) -> None:
        super().__init__()
        self.channels, self.null_label = config.channels, config.num_classes
        self.uses_bfloat16 = is_tuned and has_bfloat16
        self.dit = DiTTransformer2DModel(
            num_attention_heads=config.num_heads,
            attention_head_dim=config.width // config.num_heads,
            num_layers=config.depth,
            in_channels=config.channels,
            out_channels=2 * config.channels,
            sample_size=config.input_size,
            patch_size=config.patch_size,
        ).eval()  # In training mode each block would drop labels on its own.
        self.embed_code = nn.Sequential(
            nn.Linear(CODE_DIM, config.width), nn.SiLU(), nn.Linear(config.width, config.width)
        )
        self.dit.pos_embed.register_forward_hook(lambda _, __, tokens: tokens + self.offset)
        for block in self.dit.transformer_blocks if is_tuned else ():
            block.compile(dynamic=False)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, code: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.uses_bfloat16):
            self.offset = self.embed_code(code)[:, None]
            return self.dit(x, t, labels).sample[:, : self.channels].float()

    @torch.no_grad()
    def sample(self, x: Tensor, labels: Tensor, steps: int, guidance: float) -> Tensor:
        both = torch.cat([labels, torch.full_like(labels, self.null_label)])
        code = torch.randn(len(x), CODE_DIM, device=DEVICE).repeat(2, 1)
        for step in range(steps):
            v, v_null = self(torch.cat([x, x]), x.new_full(both.shape, step / steps), both, code).chunk(2)
            x = x + (v + guidance * (v - v_null)) / steps
        return x


class PeerTrainer:
    def __init__(self, peer: Peer, is_tuned: bool) -> None:
        self.peer, self.weights = peer, list(peer.parameters())
        self.averages = copy.deepcopy([weight.detach() for weight in self.weights])
        self.optimizer = torch.optim.AdamW(self.weights, 1e-4, weight_decay=0, fused=is_tuned or None)

    def train_step(self, data: Tensor, labels: Tensor, candidates: int) -> None:
        noise, t = torch.randn_like(data), torch.rand(len(data), device=DEVICE)
        x_t = torch.lerp(noise, data, t[:, None, None, None])
        codes = torch.randn(candidates, len(data), CODE_DIM, device=DEVICE)

        def compute_losses(code: Tensor) -> Tensor:
            return (self.peer(x_t, t, labels, code) - (data - noise)).square().mean((1, 2, 3))

        with torch.no_grad():
            winners = torch.stack([compute_losses(code) for code in codes]).argmin(0)
        compute_losses(codes[winners, torch.arange(len(data), device=DEVICE)]).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.weights, 1e-4)
