"""A user's own module, and data for it."""

import torch
from helpers import randomize_weights, sample_normal
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import wtaflow
from wtaflow.runtime.randomness import use_seed

ACTIONS = sample_normal(40, 6, 3)
CONDITIONS = {"seen": sample_normal(40, 5, seed=1), "task": torch.arange(40) % 2}
NULL_CONDITIONS = {"seen": torch.zeros(5)}


class Policy(nn.Module):
    """Robot actions [steps, joints] from named conditions, with dropout, batch norm and tied weights."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.time_mlp = nn.Linear(1, 16)
        self.seen = nn.Linear(5, 16)
        self.task = nn.Embedding(2, 16)
        self.first = nn.Conv1d(3, 16, 3, padding=1)
        self.norm = nn.BatchNorm1d(16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Dropout(0.3), nn.Linear(32, 16)) for _ in range(2)
        )
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.spare = nn.Linear(2, 2)
        self.last = nn.Linear(16, 3)

    def forward(self, x, t, seen, task):
        context = self.time_mlp(t[:, None]) + self.seen(seen) + self.task(task)
        h = F.silu(self.norm(self.first(x.mT))).mT + context[:, None]
        for block in self.blocks:
            h = h + (
                block(h) if self.reentrant is None else checkpoint(block, h, use_reentrant=self.reentrant)
            )
        return self.last(h)


IS_PAD = torch.arange(6) >= torch.tensor([6, 6, 4, 0] * 10)[:, None]
"""Every fourth example is all padding."""
NESTED_CONDITIONS = {
    "obs": {"seen": CONDITIONS["seen"], "is_pad": IS_PAD},
    "task": ["lift"] * 20 + ["pour"] * 20,
}
TASKS = ["", "lift", "pour"]


class Robot(nn.Module):
    """Takes nested conditions and strings. Every step of a chunk affects the others, padded or not."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(18, 16)
        self.seen = nn.Linear(5, 16)
        self.task = nn.Embedding(3, 16)
        self.hidden = nn.Linear(16, 16)
        self.last = nn.Linear(16, 18)

    def forward(self, x, t, obs, task):
        assert isinstance(task, list) and len(task) == len(x)
        tasks = self.task(torch.tensor([TASKS.index(each) for each in task]).to(x.device))
        h = self.first(x.flatten(1)) + self.seen(obs["seen"]) + tasks + t[:, None]
        return self.last(self.hidden(h.tanh()).tanh()).view_as(x)


def wrap_robot(**options):
    """A wrapped `Robot` whose codes already affect its output."""
    options = {
        "target": "action",
        "padding": "obs/is_pad",
        "null": {"obs": NULL_CONDITIONS, "task": ""},
    } | options
    with use_seed(0):
        model = wtaflow.wrap(Robot(), wtaflow.Flow(), "first", **options)
    randomize_weights(model.conditioner, deviation=0.1)
    return model


def fill_padding(value):
    return ACTIONS.masked_fill(IS_PAD[..., None], value)


def build_policy(**options):
    with use_seed(0):
        return Policy(**options)


def wrap_policy(module=None, sites=("first", "blocks.*.0"), **options):
    return wtaflow.wrap(
        module or build_policy(), flow=wtaflow.Flow(), sites=sites, null=NULL_CONDITIONS, **options
    )
