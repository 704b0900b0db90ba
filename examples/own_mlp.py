"""Your own network: an MLP that torchcfm pretrains on eight Gaussians, then wrapped and improved.

In few steps a flow model leaves samples between the modes. `improve` finds what removes that mass.
Needs `pip install torchcfm`, and about two minutes on a CPU.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchcfm.conditional_flow_matching import ConditionalFlowMatcher

import wtaflow

ANGLES = torch.arange(8) * math.pi / 4
MODES = 3 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)
MODE_STD = 0.15


class Mlp(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(inputs, width) for inputs in (3, width, width))
        self.out = nn.Linear(width, 2)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = torch.cat([x, t[:, None]], dim=1)
        for layer in self.hidden:
            h = nn.functional.silu(layer(h))
        return self.out(h)


def sample_mixture(count: int) -> Tensor:
    return MODES[torch.randint(len(MODES), (count,))] + MODE_STD * torch.randn(count, 2)


def pretrain(network: Mlp, steps: int) -> None:
    """Train by ordinary flow matching, without wtaflow."""
    matcher = ConditionalFlowMatcher(sigma=0.0)
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        t, x_t, u_t = matcher.sample_location_and_conditional_flow(torch.randn(256, 2), sample_mixture(256))
        (network(x_t, t) - u_t).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def compute_off_support_fraction(samples: Tensor) -> float:
    """Return the fraction of samples over 3 standard deviations from every mode (1% of real data)."""
    return float((torch.cdist(samples, MODES).amin(dim=1) > 3 * MODE_STD).float().mean())


def main(out: Path = Path("runs/own-mlp"), **options: Any) -> tuple[float, float]:
    torch.manual_seed(0)
    network = Mlp()
    pretrain(network, steps=4000)

    flow = wtaflow.Flow(noise_at=0, prediction="velocity")  # torchcfm's conventions
    model = wtaflow.wrap(network, flow=flow, sites=["hidden.*"])
    result = wtaflow.improve(model, sample_mixture(20_000), out, **options)
    for verdict in result.findings.verdicts:
        print(verdict.sentence(result.findings.metric))

    noise = torch.randn(8000, 2)
    verdict = result.findings.shipped
    before = compute_off_support_fraction(
        wtaflow.sample(model, noise=noise, **verdict.results["pretrained"].settings)
    )
    after = compute_off_support_fraction(wtaflow.sample(result.model, noise=noise))
    print(f"Off the support at {verdict.calls} calls: {before:.1%} before, {after:.1%} after.")
    print(f"Open {result.report}")
    return before, after


if __name__ == "__main__":
    main()
