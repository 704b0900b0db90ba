"""The networks, data and arguments of the jobs in tests/data/version-3. Changing one invalidates those."""

import numpy as np
import torch
from torch import nn

import wtaflow

RUNTIME = {"precision": "fp32", "device": "cpu", "quiet": True}
TRAINING = {"batch_size": 8, "learning_rate": 1e-2, "cooldown": 0, "keep_checkpoints": 1, **RUNTIME}
DISTILLATION = {"teacher_steps": 3, **TRAINING}
SWEEP = {"steps": 2, "code_scales": 1, "guidances": (0, 1), "count": 6, "space": "fashion", **RUNTIME}
IMPROVE = {"minutes": 0.01, "calls": 2, "batch_size": 8, "space": "fashion", "keep_checkpoints": 1, **RUNTIME}
IMAGES = wtaflow.ImageArray(
    np.random.default_rng(0).integers(0, 256, (60, 1, 8, 8), dtype=np.uint8),
    np.arange(60) % 3,
    ("cat", "dog", "owl"),
)
POINTS = torch.from_numpy(np.random.default_rng(1).standard_normal((40, 2), dtype=np.float32))


class Network(nn.Module):
    """Maps points [B, 2] and times [B] to [B, 2]. Every instance starts with the same weights."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(3, 4)
        self.out = nn.Linear(4, 2)
        generator = np.random.default_rng(2)
        for parameter in self.parameters():
            parameter.data = torch.from_numpy(generator.standard_normal(parameter.shape, dtype=np.float32))

    def forward(self, x, t):
        return self.out(self.hidden(torch.cat([x, t[:, None].sin()], dim=1)).tanh())


def wrap_frozen():
    return wtaflow.wrap(Network(), wtaflow.Flow(), "hidden", trains="lora", lora_rank=2, code_dim=2)


def wrap_diffusion():
    levels = np.linspace(0.99, 0.05, 20).round(4).tolist()
    flow = wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=levels, spacing="trailing")
    return wtaflow.wrap(Network(), flow, "hidden", example=POINTS[:2], code_dim=2)


def draw_samples(model, **options):
    return wtaflow.sample(model, count=3, decode=False, precision="fp32", **options)


RUNS = {
    "run": lambda out, steps: wtaflow.train("model", "shards", out, steps=steps, pool=24, **TRAINING),
    "distill-run": lambda out, steps: wtaflow.distill("model", out, steps=steps, **DISTILLATION),
    "diffusion-run": lambda out, steps: wtaflow.distill(wrap_diffusion(), out, steps=steps, **DISTILLATION),
}
"""Each trains in `out` up to `steps`. The working directory must be the fixture directory."""
