"""Whether post-training keeps the modes' shares: small MLPs on data with known shares, in three seeds."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from workbench import WORK_DIRECTORY, save_table

import wtaflow
from wtaflow.runtime.randomness import PerExampleRng, use_seed

EXAMPLES, SAMPLES, WIDTH = 100_000, 10_000, 128
PRETRAINING = {"candidates": 0, "steps": 4000, "batch_size": 256, "learning_rate": 4e-3, "cooldown": 0.9}
OBJECTIVES = {"continued": {"candidates": 0}, "paper": {"selection": "exact"}, "balanced": {}}


@dataclass(frozen=True)
class Task:
    """Three clusters in a plane or, with `conditions`, paths of 16 numbers to either side of an obstacle."""

    name: str
    conditions: int = 0

    def get_modes(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's modes [n, modes, numbers] and their shares [n, modes]."""
        if not self.conditions:
            centres = torch.tensor([[-2.0, 0], [2, 0], [0, 3]])
            return centres.expand(len(seen), 3, 2), torch.tensor([0.65, 0.27, 0.08]).expand(len(seen), 3)
        # Only two conditions count: the first sets the minor side's share, and the second tilts the path.
        along, minor = torch.linspace(0, 1, 16), torch.where(seen[:, :1] > 0, 0.4, 0.1)
        sides = torch.tensor([[-1.5], [1.5]]) * torch.sin(torch.pi * along)
        return sides + 0.5 * seen[:, 1:2, None] * along, torch.cat([minor, 1 - minor], dim=1)

    def draw(self, draws: PerExampleRng) -> tuple[Tensor, Tensor]:
        seen = draws.normal("conditions", max(self.conditions, 1))
        centres, shares = self.get_modes(seen)
        mode = (draws.uniform("mode", 1) > shares.cumsum(1)[:, :-1]).sum(1)
        return centres[torch.arange(len(seen)), mode] + 0.1 * draws.normal("scatter", centres.shape[2]), seen


class Mlp(nn.Module):
    def __init__(self, numbers: int, conditions: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(numbers + 1 + conditions, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, numbers))

    def forward(self, x: Tensor, t: Tensor, *seen: Tensor) -> Tensor:
        return self.rest(
            self.second(nn.functional.silu(self.first(torch.cat([x, 4 * t[:, None], *seen], 1))))
        )


def measure_mode_weights(task: Task, model: wtaflow.FlowModel, steps: int) -> dict[str, float]:
    """Return the largest error in a mode's share, in points, and the percentage of samples between modes."""
    _, seen = task.draw(PerExampleRng(99, 0, SAMPLES))
    centres, shares = task.get_modes(seen)
    samples = wtaflow.sample(model, labels=seen if task.conditions else None, count=SAMPLES, steps=steps)
    distances, nearest = (samples[:, None] - centres).square().mean(2).sqrt().min(1)
    errors = nn.functional.one_hot(nearest, shares.shape[1]) - shares
    worst = max(errors[shares[:, 0] == share].mean(0).abs().max() for share in shares[:, 0].unique())
    return {
        "share_error": round(100 * float(worst), 1),
        "between": round(100 * float((distances > 0.35).float().mean()), 1),
    }


def main() -> None:
    rows = []
    for task in (Task("clusters"), Task("4 conditions", 4), Task("64 conditions", 64)):
        points, seen = task.draw(PerExampleRng(0, 0, EXAMPLES))
        data, directory = (points, seen if task.conditions else None), WORK_DIRECTORY / "shares" / task.name
        with use_seed(0):
            start = wtaflow.wrap(Mlp(points.shape[1], task.conditions), wtaflow.Flow(), ["first", "second"])
        base = wtaflow.train(start, data, directory / "pretrained", quiet=True, **PRETRAINING)
        for name, settings in OBJECTIVES.items():
            for seed in (1, 2, 3):
                model = wtaflow.train(
                    base, data, directory / f"{name}-{seed}", seed=seed, quiet=True, **settings
                )
                for steps in (2, 4, 50):
                    rows.append({"data": task.name, "model": name, "seed": seed, "steps": steps})
                    rows[-1] |= measure_mode_weights(task, model, steps)
                    print(rows[-1], flush=True)
    save_table("shares", rows)


if __name__ == "__main__":
    main()
