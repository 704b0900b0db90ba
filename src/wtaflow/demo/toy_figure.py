"""The toy's five panels."""

from collections.abc import Mapping
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from wtaflow.config import SamplingConfig
from wtaflow.core.model import FlowModel
from wtaflow.demo.toy_target import HALF_WIDTH, MODE_CENTER, SAMPLING_STEPS, ToyExamples, compute_density
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.sampler import SamplerInputs, iterate_trajectory, sample

AXIS_LIMIT = 2.4
GREY = "#8a8f98"
BLUE = "#2a6fbb"
ORANGE = "#e08a1e"
RED = "#d1342f"


def draw_toy_figure(
    path: Path,
    pretrained: FlowModel,
    post_trained: FlowModel,
    balanced: FlowModel,
    samples: Mapping[str, Tensor],
    metrics: Mapping[str, Mapping[str, float]],
) -> None:
    """Save each model's trajectories from noise to data, beside its histogram and the target density."""
    figure = Figure(figsize=(16, 3.6), layout="constrained")
    axes = figure.subplots(1, 10, sharey=True, width_ratios=[3, 1.3] * 5)
    panels = axes[::2]
    margins = axes[1::2]
    noise = torch.special.ndtri(torch.linspace(0.02, 0.98, 25))[:, None]

    rng = PerExampleRng(0, 0, 80)
    _draw_trajectories(
        panels[0], torch.cat([rng.normal("noise", 1), ToyExamples().load_batch(rng)[0]], dim=1), GREY
    )
    _draw_trajectories(panels[1], _compute_trajectories(pretrained, noise), GREY)
    for code, color in zip(_select_quartile_codes(post_trained, noise), (ORANGE, BLUE), strict=True):
        _draw_trajectories(panels[2], _compute_trajectories(post_trained, noise, code), color)
    _draw_trajectories(panels[3], _compute_trajectories(post_trained, noise), GREY)
    _draw_trajectories(
        panels[4],
        _compute_trajectories(
            balanced, noise, PerExampleRng(0, 0, len(noise)).normal("code", balanced.code_dim)
        ),
        BLUE,
    )

    panels[0].set_title("(a) Source and target\nminor mode 25%", loc="left", fontsize=10)
    titles = {
        "fm": "(b) Flow matching",
        "code_on": "(c) The paper's objective, λ = 1",
        "code_off": "(d) The paper's objective, λ = 0",
        "balanced": "(e) Balanced competition",
    }
    for panel, margin, (name, title) in zip(panels[1:], margins[1:], titles.items(), strict=True):
        caption = f"off support {metrics[name]['off_support']:.1%}, minor {metrics[name]['minor_mode']:.0%}"
        panel.set_title(f"{title}\n{caption}", loc="left", fontsize=10)
        _draw_histogram(margin, samples[name])
    positions = torch.linspace(-AXIS_LIMIT, AXIS_LIMIT, 500)
    for panel, margin in zip(panels, margins, strict=True):
        panel.set(xlim=(0, 1), ylim=(-AXIS_LIMIT, AXIS_LIMIT), xticks=[0, 0.25, 0.5, 0.75, 1], xlabel="t")
        panel.set_xticklabels(["0", "", "0.5", "", "1"])
        panel.spines[["top", "right"]].set_visible(False)
        margin.plot(compute_density(positions), positions, color="black", linewidth=1, label="target")
        margin.set_axis_off()
        margin.set_xlim(0, max(other.dataLim.x1 for other in margins))
    panels[0].set_ylabel("x")
    margins[1].legend(frameon=False, fontsize=8, loc="upper left", handlelength=1)
    figure.savefig(path, dpi=130)


def _compute_trajectories(model: FlowModel, noise: Tensor, code: Tensor | None = None) -> Tensor:
    inputs = SamplerInputs(PerExampleRng(0, 0, len(noise)), noise=noise, code=code)
    settings = SamplingConfig(steps=SAMPLING_STEPS, code_scale=0 if code is None else 1)
    return torch.cat([noise, *iterate_trajectory(model, "cfg", inputs, settings)], dim=1)


def _select_quartile_codes(model: FlowModel, noise: Tensor) -> Tensor:
    """Return the lower and upper quartile of 64 random codes, ranked by their mean sample."""
    codes = PerExampleRng(0, 0, 64).normal("code", model.code_dim)
    sample_means = torch.stack(
        [sample(model, noise=noise, code=code, steps=SAMPLING_STEPS).mean() for code in codes]
    )
    return codes[sample_means.argsort()[[16, 48]]]


def _draw_trajectories(panel: Axes, states: Tensor, color: str) -> None:
    panel.plot(torch.linspace(0, 1, states.shape[1]), states.T, color=color, linewidth=0.8, alpha=0.7)


def _draw_histogram(margin: Axes, samples: Tensor) -> None:
    width = 0.05  # The supports begin and end on multiples of it.
    counts, edges = torch.histogram(
        samples, bins=round(2 * AXIS_LIMIT / width), range=(-AXIS_LIMIT, AXIS_LIMIT)
    )
    centers = edges[:-1] + width / 2
    heights = counts / (len(samples) * width)
    is_on_support = (centers.abs() - MODE_CENTER).abs() < HALF_WIDTH
    margin.barh(
        centers[is_on_support].numpy(),
        heights[is_on_support].numpy(),
        width,
        color="#a9c4e4",
        label="samples",
    )
    margin.barh(
        centers[~is_on_support].numpy(),
        heights[~is_on_support].numpy(),
        width,
        color=RED,
        label="off support",
    )
