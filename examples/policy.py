"""An action-chunk policy for a point robot, which must pass an obstacle on either side to reach its goal.

The demonstrations go left or right. In few network calls a flow policy averages the two, and drives into the
obstacle. This script pretrains a policy in plain PyTorch, improves it by its own metric, and exports it.
With `--predicts noise` the policy is a diffusion model with LeRobot's default scheduler: a cosine schedule of
100 timesteps, which clips the predicted actions to ±1.

On the command line, load any model that it leaves with `--module examples/policy.py:wrapped_policy`, or with
`wrapped_noise_policy` for the diffusion model.
"""

import math
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

import wtaflow

HORIZON = 10
"""A chunk has this many moves, in units of `STRIDE`. A near goal needs fewer, and the rest are padding."""
STRIDE = 0.5
DETOUR = 1.0
GOAL_RADIUS = 0.3
OBSTACLE_RADIUS = 0.5
"""The obstacle is a disc at the origin."""
FRAMES_PER_EPISODE = 4
FRAME_DISTANCE = 0.1
"""How far the robot advances between an episode's frames, whose chunks are therefore similar."""
COSINE_LEVELS = torch.cos((torch.linspace(0, 1, 101).double() + 0.008) / 1.008 * math.pi / 2).square()
ALPHAS_CUMPROD = (COSINE_LEVELS[1:] / COSINE_LEVELS[:-1]).clamp(min=0.001).cumprod(0).float()
"""The diffusion policy's noise levels: the fraction of the signal's variance at each of its timesteps."""

Predicts = Literal["velocity", "noise"]


class Demonstrations(Dataset):
    """`count` frames of paths around the obstacle. Each item is a dict, as in most robot data sets."""

    def __init__(self, count: int = 4000, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.episode = torch.arange(count) // FRAMES_PER_EPISODE
        frame = torch.arange(count) % FRAMES_PER_EPISODE
        episode_count = math.ceil(count / FRAMES_PER_EPISODE)
        start, goal = (torch.rand(2, episode_count, 2, generator=generator) - 0.5)[:, self.episode]
        self.start = start * torch.tensor([0.7, 0.4]) - torch.tensor([2.15, 0.0])
        self.start[:, 0] += FRAME_DISTANCE * frame
        self.goal = goal * torch.tensor([1.0, 0.4]) + torch.tensor([2.0, 0.0])
        self.side = (torch.randint(2, (episode_count,), generator=generator) * 2 - 1)[self.episode]

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = self.start[index]
        goal = self.goal[index]
        steps = math.ceil((goal[0] - start[0]) / STRIDE)
        progress = torch.arange(HORIZON + 1) / steps
        waypoints = start + progress[:, None] * (goal - start)
        waypoints[:, 1] += self.side[index] * DETOUR * torch.sin(math.pi * progress)
        is_pad = torch.arange(HORIZON) >= steps
        return {
            "action": (waypoints.diff(dim=0) / STRIDE).masked_fill(is_pad[:, None], 0),
            "action_is_pad": is_pad,
            "obs": {"position": start, "goal": goal},
            "task": "go round the obstacle",
            # improve holds out whole episodes. The policy does not receive this key.
            "episode_index": self.episode[index],
        }


class Policy(nn.Module):
    """Predicts the velocity or the noise of a noisy chunk [B, HORIZON, 2]. It ignores the task."""

    def __init__(self, predicts: Predicts = "velocity", width: int = 128) -> None:
        super().__init__()
        self.predicts = predicts
        self.hidden = nn.ModuleList(nn.Linear(inputs, width) for inputs in (2 * HORIZON + 5, width, width))
        self.out = nn.Linear(width, 2 * HORIZON)

    def forward(
        self, x: Tensor, t: Tensor, obs: dict[str, Tensor], action_is_pad: Tensor, task: Any = None
    ) -> Tensor:
        # No loss trains the padded positions, so they drift in sampling, and must not affect the others.
        x = x.masked_fill(action_is_pad[..., None], 0)
        t = t / len(ALPHAS_CUMPROD) if self.predicts == "noise" else t
        h = torch.cat([x.flatten(1), t[:, None], obs["position"], obs["goal"]], dim=1)
        for layer in self.hidden:
            h = nn.functional.silu(layer(h))
        return self.out(h).view_as(x)


def add_noise(action: Tensor, predicts: Predicts) -> tuple[Tensor, Tensor, Tensor]:
    """Return noisy chunks, their times, and what the network should predict for them."""
    noise = torch.randn_like(action)
    if predicts == "velocity":
        t = torch.rand(len(action))
        return noise.lerp(action, t[:, None, None]), t, action - noise
    timesteps = torch.randint(len(ALPHAS_CUMPROD), (len(action),))
    level = ALPHAS_CUMPROD[timesteps, None, None]
    return level.sqrt() * action + (1 - level).sqrt() * noise, timesteps, noise


def pretrain(network: Policy, dataset: Demonstrations, steps: int = 3000) -> None:
    """Train by ordinary flow matching or diffusion, without wtaflow."""
    examples = default_collate([dataset[index] for index in range(len(dataset))])
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for indices in torch.randint(len(dataset), (steps, 128)):
        action = examples["action"][indices]
        is_pad = examples["action_is_pad"][indices]
        obs = {name: values[indices] for name, values in examples["obs"].items()}
        x, t, target = add_noise(action, network.predicts)
        errors = network(x, t, obs, is_pad) - target
        errors[~is_pad].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def collisions(samples: Tensor, conditions: dict[str, Any]) -> Tensor:
    """Return [B]: 0 for a chunk that reaches its goal untouched, and 1 for any other.

    Missing the goal counts as a collision, or a robot that never moved would score best.
    """
    obs = conditions["obs"]
    is_pad = conditions["action_is_pad"]
    moves = STRIDE * samples.masked_fill(is_pad[..., None], 0)
    ends = obs["position"][:, None] + moves.cumsum(dim=1)
    origins = ends - moves
    # Each move's nearest point to the obstacle, so that a robot cannot jump over it.
    along = (-(origins * moves).sum(-1) / moves.square().sum(-1).clamp(min=1e-12)).clamp(0, 1)
    is_clear = (origins + along[..., None] * moves).norm(dim=-1) > OBSTACLE_RADIUS
    has_arrived = (ends[:, -1] - obs["goal"]).norm(dim=-1) < GOAL_RADIUS
    return 1 - (is_clear.all(dim=1) & has_arrived).float()


def wrapped_policy() -> wtaflow.FlowModel:
    """Return an untrained policy with codes. `--module` and `wtaflow.load` fill it with stored weights."""
    return wrapped(Policy())


def wrapped_noise_policy() -> wtaflow.FlowModel:
    """Return an untrained diffusion policy with codes, to fill with stored weights."""
    return wrapped(Policy("noise"))


def wrapped(network: Policy) -> wtaflow.FlowModel:
    """Tell wtaflow how the network was trained, where codes enter it, and how to read a batch."""
    flow = wtaflow.Flow(noise_at=0, prediction="velocity")
    if network.predicts == "noise":  # If you trained with a diffusers scheduler, that can be the flow.
        flow = wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=ALPHAS_CUMPROD, clip_range=1.0)
    return wtaflow.wrap(network, flow=flow, sites="hidden.*", target="action", padding="action_is_pad")


def main(out: str | Path = "runs/policy", predicts: Predicts = "velocity", **options: Any) -> Any:
    """Pretrain, improve and export a policy into `out`. Return the result of `improve` with `options`."""
    torch.manual_seed(0)
    out = Path(out)
    network = Policy(predicts)
    dataset = Demonstrations()
    pretrain(network, dataset)

    result = wtaflow.improve(wrapped(network), dataset, out, metric=collisions, **options)
    for verdict in result.findings.verdicts:
        print(verdict.sentence(result.findings.metric))
    print(*result.findings.notes, sep="\n")

    # An exported program takes tensors only, so the task is left out.
    batch = default_collate([dataset[0], dataset[1]])
    conditions = {name: batch[name] for name in ("obs", "action_is_pad")}
    wtaflow.export(result.model, out / "policy.pt2", conditions=conditions, overwrite=True)
    return result


def run_cli(out: Path = Path("runs/policy"), predicts: Predicts = "velocity") -> None:
    """Pretrain, improve and export a policy whose network predicts a flow's velocity, or the noise."""
    main(out, predicts)


if __name__ == "__main__":
    tyro.cli(run_cli)
