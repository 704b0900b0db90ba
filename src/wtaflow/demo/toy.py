"""The one-dimensional toy of Figure 2, through the same trainer and sampler as everything else."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from wtaflow.backbones.toy import ToyConfig, ToyMlp
from wtaflow.config import Recipe, validate_value
from wtaflow.config.keywords import RuntimeKeywords
from wtaflow.config.limits import MAX_SEED
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.demo.toy_figure import draw_toy_figure
from wtaflow.demo.toy_target import SAMPLING_STEPS, ToyExamples, compute_toy_metrics
from wtaflow.runtime.randomness import PerExampleRng, use_seed
from wtaflow.sampling.sampler import sample
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.training.job import train

SAMPLE_COUNT = 8192
METRICS_FILE = "metrics.json"
FIGURE_FILE = "figure.png"

# The paper trains for 50,000 steps and keeps the checkpoint at 45,000, so the rest is not run.
PRETRAINING = Recipe(
    steps=45_000,
    batch_size=1024,
    candidates=0,
    learning_rate=2e-4,
    rate_changes=((20_000, 1 / 4), (30_000, 1 / 20), (40_000, 1 / 40)),
    clip_norm=10,
    ema_decay=0,
)
POST_TRAINING = replace(
    PRETRAINING, steps=40_000, candidates=8, learning_rate=5e-5, rate_changes=((20_000, 1 / 5),)
)
QUICK_PRETRAINING = replace(PRETRAINING, steps=1500, learning_rate=3e-3, rate_changes=(), cooldown=0.8)
QUICK_POST_TRAINING = replace(QUICK_PRETRAINING, steps=5000, batch_size=256, candidates=8, learning_rate=1e-3)
BALANCED = replace(
    POST_TRAINING,
    selection="balanced",
    candidates=1,
    steps=10_000,
    batch_size=256,
    learning_rate=2e-4,
    rate_changes=(),
    cooldown=0.8,
)
QUICK_BALANCED = replace(BALANCED, steps=1000, learning_rate=1e-3)


def run_toy(
    out: str | Path, *, quick: bool = False, seed: int = 0, **runtime: Unpack[RuntimeKeywords]
) -> dict[str, dict[str, float]]:
    """Reproduce the paper's one-dimensional toy, with balanced competition beside it. The same call resumes.

    Args:
        out: The directory for the three runs, figure.png and metrics.json.
        quick: Use a short schedule that gives the same qualitative result.
        seed: For training and sampling.
        **runtime: Fields of `RuntimeConfig`, such as `device`.

    Returns:
        The fractions of samples off the support and in the minor mode, and the Wasserstein distance, for "fm"
        (pretrained), "code_on" and "code_off" (the paper's objective at λ = 1 and 0), and "balanced".

    Raises:
        WtaflowError: If `out` holds other files of those names, or runs with other settings.
    """
    directory = Path(out).expanduser()
    seed = validate_value("seed", seed, int, 0, MAX_SEED - 2)  # seed + 1 and seed + 2 are used too.
    outputs = OutputManifest(directory, "toy")
    outputs.check_writable([METRICS_FILE, FIGURE_FILE], overwrite=False, can_regenerate=True)
    pretraining_recipe, paper_recipe, balanced_recipe = (
        (QUICK_PRETRAINING, QUICK_POST_TRAINING, QUICK_BALANCED)
        if quick
        else (PRETRAINING, POST_TRAINING, BALANCED)
    )
    options: dict[str, Any] = {
        "precision": "fp32",
        "chunk_size": 1024,
        "log_every": 500,
        "checkpoint_every": 5000,
        **runtime,
    }
    with use_seed(seed):
        untrained = FlowModel(ToyMlp(ToyConfig()), Flow())
    pretrained = train(
        untrained, ToyExamples(), directory / "fm", recipe=pretraining_recipe, seed=seed, **options
    )
    # With the same seed, post-training would replay pretraining's examples.
    post_trained = train(
        pretrained, ToyExamples(), directory / "wta", recipe=paper_recipe, seed=seed + 1, **options
    )
    balanced = train(
        pretrained, ToyExamples(), directory / "balanced", recipe=balanced_recipe, seed=seed + 1, **options
    )

    def generate_samples(model: FlowModel, code_scale: float) -> Tensor:
        samples = sample(
            model,
            count=SAMPLE_COUNT,
            steps=SAMPLING_STEPS,
            code_scale=code_scale,
            seed=seed,
            precision="fp32",
        )
        return samples[:, 0]

    samples = {
        "fm": generate_samples(pretrained, 0),
        "code_on": generate_samples(post_trained, 1),
        "code_off": generate_samples(post_trained, 0),
        "balanced": generate_samples(balanced, 1),
    }
    target_samples = ToyExamples().load_batch(PerExampleRng(seed + 2, 0, SAMPLE_COUNT))[0][:, 0]
    metrics = {name: compute_toy_metrics(values, target_samples) for name, values in samples.items()}
    outputs.write_text(METRICS_FILE, json.dumps(metrics, indent=2) + "\n")
    with torch.no_grad(), outputs.write_file(FIGURE_FILE) as temporary_path:
        draw_toy_figure(temporary_path, pretrained, post_trained, balanced, samples, metrics)
    return metrics
