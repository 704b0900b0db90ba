"""diffusers' DPM-Solver++ beside a finished `improve` job on google/ddpm-cifar10-32.

Usage: python experiments/cifar.py runs/cifar

The solver's timesteps are chosen for the pretrained model, on the first noises of the job's search. Every
model is then measured with them, on the noise and count of the job's confirmation.
"""

import json
import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from diffusers import DPMSolverMultistepScheduler
from torch import Tensor
from workbench import save_table

import wtaflow
from wtaflow.codecs.codecs import to_signed, to_uint8
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.evaluation.scoring import Scorer, Scores
from wtaflow.jobs.synthetic_data import SAMPLING_STEPS, SYNTHETIC_DATA_DIRECTORY, load_synthetic_data
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import CPU, PerExampleRng
from wtaflow.sweeps.rows import CONFIRMED, PRETRAINED, Row, read_rows
from wtaflow.sweeps.verdict import VARIANT_NAMES, Findings

CALLS, BATCH, SHOWN, SEARCHED = 4, 12, 16, 96
LATE_STARTS = ((799, 1), (642, 1), (642, 1.5), (549, 1))
"""The first timestep, and the power of the curve on which the others fall."""
FIGURE_PATH = Path(__file__).parents[1] / "docs/images/cifar.png"


def build_power_schedule(first: int, power: float) -> dict[str, Any]:
    return {"timesteps": [round(first * (left / CALLS) ** power) for left in range(CALLS, 0, -1)]}


SCHEDULES = {
    "default": {},
    "Karras sigmas": {"use_karras_sigmas": True},
    **{f"from {first}, power {power}": build_power_schedule(first, power) for first, power in LATE_STARTS},
}


@torch.no_grad()
def sample_with_dpm_solver(
    model: wtaflow.FlowModel, schedule: str, draws: PerExampleRng, code_scale: float
) -> Tensor:
    """Return images from the noise and codes that wtaflow's sampler takes for these draws."""
    config = dict(SCHEDULES[schedule])
    timesteps = config.pop("timesteps", None)
    scheduler = DPMSolverMultistepScheduler(**config)  # Its default betas are this model's.
    scheduler.set_timesteps(None if timesteps else CALLS, timesteps=timesteps)
    x = draws.normal("noise", *model.backbone.shape)
    code = draws.normal("code", model.code_dim) if model.code_dim else None
    for timestep in scheduler.timesteps:
        level = model.flow.alphas_cumprod[timestep]
        scale = math.sqrt(level) + math.sqrt(1 - level)
        x_t, t = x / scale, math.sqrt(level) / scale
        noise = x_t - t * model.velocity(x_t, t, code=code, code_scale=code_scale)
        x = scheduler.step(noise, timestep, x).prev_sample
    return to_uint8(x)


@dataclass
class FinishedJob:
    directory: Path

    def __post_init__(self) -> None:
        manifest = json.loads((self.directory / "improve.json").read_text())
        model = self.load_model(PRETRAINED)
        self.examples, held_out = load_synthetic_data(
            model, self.directory / SYNTHETIC_DATA_DIRECTORY, manifest["plan"]["synthetic_samples"], CPU
        )
        scorer = Scorer(
            ImageReference(held_out), manifest["job"]["space"], model.image_format, CPU, World(), True
        )
        self.scorer = scorer.with_ranking(scorer.build_feature_energy_ranking())
        self.rows = read_rows(self.directory / "sweep.csv")

    def load_model(self, name: str) -> wtaflow.FlowModel:
        return wtaflow.load(self.directory / (name if name == PRETRAINED else f"runs/{name}"))

    @cached_property
    def confirmed(self) -> dict[str, Row]:
        return {row.model: row for row in self.rows if row.stage == CONFIRMED}

    def score_images(self, images: Tensor) -> Scores:
        scores = self.scorer.score_samples(lambda _: [images], len(images), None, None)
        return replace(scores, more=scores.more | {"pixel_deviation": float(to_signed(images).std())})

    def sample_images(self, name: str, schedule: str, seed: int, count: int) -> Tensor:
        model, code_scale = self.load_model(name), self.confirmed[name].code_scale
        batches = PerExampleRng(seed, 0, count).split(BATCH)
        return torch.cat([sample_with_dpm_solver(model, schedule, draws, code_scale) for draws in batches])


def format_row(model: str, sampler: str, stage: str, scores: Scores | Row) -> dict[str, Any]:
    metrics = {"energy": scores.score, "energy_error": scores.score_error, "fd": scores.fd}
    metrics |= {"fd_error": scores.more["fd_error"], "precision": scores.precision, "recall": scores.recall}
    metrics |= {"pixel_deviation": scores.more.get("pixel_deviation", math.nan)}
    line = {"model": model, "sampler": sampler, "stage": stage, "count": scores.count}
    line |= {name: float(f"{value:.4g}") for name, value in metrics.items()}
    print(*line.values(), sep="\t", flush=True)
    return line


def plot_samples(job: FinishedJob, schedule: str, seed: int) -> None:
    pretrained, (verdict,) = job.load_model(PRETRAINED), Findings.read_json(job.directory).verdicts
    strips = {
        "pretrained, 20 calls": wtaflow.sample(
            pretrained, count=SHOWN, seed=seed, steps=SAMPLING_STEPS, solver="multistep"
        ),
        "pretrained, DPM-Solver++ as it comes": job.sample_images(PRETRAINED, "default", seed, SHOWN),
        "pretrained, DPM-Solver++ tuned": job.sample_images(PRETRAINED, schedule, seed, SHOWN),
    }
    for name, result in verdict.results.items():
        strips[name] = wtaflow.sample(job.load_model(name), count=SHOWN, seed=seed, **result.settings)
    figure, axes = plt.subplots(len(strips), figsize=(12, 0.62 * len(strips)), layout="constrained")
    for axis, (title, images) in zip(axes, strips.items(), strict=True):
        axis.imshow(torch.cat(list(images), dim=2).permute(1, 2, 0), interpolation="nearest")
        axis.set(xticks=[], yticks=[], frame_on=False)
        axis.set_ylabel(title, rotation=0, ha="right", va="center")
    figure.savefig(FIGURE_PATH, dpi=110, bbox_inches="tight")


def main(directory: str) -> None:
    job = FinishedJob(Path(directory))
    first, last = job.rows[0], job.confirmed[PRETRAINED]
    table, searched = [], {}
    for name in SCHEDULES:
        scores = job.score_images(job.sample_images(PRETRAINED, name, first.seed, SEARCHED))
        table.append(format_row(PRETRAINED, f"DPM-Solver++, {name}", "search", scores))
        searched[name] = scores.score
    best = min(searched, key=searched.get)
    for name in VARIANT_NAMES:
        row = job.confirmed[name]
        table.append(format_row(name, f"{row.solver} {row.sampler}".strip(), CONFIRMED, row))
        scores = job.score_images(job.sample_images(name, best, last.seed, last.count))
        table.append(format_row(name, f"DPM-Solver++, {best}", CONFIRMED, scores))
    # The training examples were made as the reference was, so they show the scores of a perfect imitation.
    table.append(
        format_row(
            PRETRAINED, "20 calls", "floor", job.score_images(to_uint8(job.examples.data[: last.count]))
        )
    )
    save_table("cifar", table)
    plot_samples(job, best, last.seed)


if __name__ == "__main__":
    main(sys.argv[1])
