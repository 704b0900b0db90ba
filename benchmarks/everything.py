"""The rest of the product, through Python and the command line: the other backbones, and each stage."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from subjects import create_random_model, measure_step_time
from timing import DEVICE, measure_matmul_flops, measure_seconds

import wtaflow
from wtaflow.backbones import jit, rae, raev2
from wtaflow.codecs.codecs import SD_VAE, load_codec
from wtaflow.evaluation.feature_spaces import FeatureSpace
from wtaflow.runtime.precision import has_native_bfloat16
from wtaflow.training.trainer import count_forward_passes

REDUCED_SIZES = {"depth": 2, "wide_depth": 1, "wide_width": 1024}
BACKBONES = {
    "JiT-B/16, 3 blocks": lambda: jit.JiT(
        jit.JiTConfig(**jit.SIZES["B"] | {"depth": 3, "in_context_start": 1})
    ),
    "RAE-S, 2 + 1 blocks": lambda: rae.RAE(rae.RAEConfig(**rae.SIZES["S"] | REDUCED_SIZES)),
    "RAEv2, width 720, 2 + 1 blocks": lambda: raev2.RAEv2(
        raev2.RAEv2Config(width=720, num_heads=10, base_model_depth=1, **REDUCED_SIZES)
    ),
}
"""Cut short so that a CPU can time them. Every kind of block is there."""
COMMANDS = (
    "--help",
    "sample demo --out one.png --count 1 --steps 8",
    "sample demo --out many --count 2000 --steps 8",
    "evaluate many --reference demo-reference",
    "train --init demo --data demo --out first --steps 1",
    "train --init demo --data demo --out balanced --steps 200",
    "train --init demo --data demo --out exact --steps 200 --selection exact",
    "train --init demo --data demo --out screened --steps 200 --selection screened",
    "distill demo --out distilled --steps 50",
    "sweep exact --reference demo-reference --out sweep --steps 4 --code-scales 0 1 --guidances 0 1",
)


def time_backbones() -> None:
    peak = measure_matmul_flops(torch.bfloat16 if has_native_bfloat16(DEVICE) else torch.float32)
    exact = wtaflow.Recipe(steps=1, batch_size=2)
    for name, build in BACKBONES.items():
        flops = 2 * create_random_model(build()).count_macs()
        for recipe in (exact, replace(exact, selection="screened", candidates=64)):
            rate = recipe.batch_size / measure_step_time(
                create_random_model(build()), recipe, 2, compile=False
            )
            share = rate * count_forward_passes(recipe) * flops / peak
            print(
                f"{name}, {recipe.selection}, eager: {rate:.2f} images/s, {share:.0%} of the peak", flush=True
            )


@torch.no_grad()
def time_stages(directory: Path) -> None:
    demo, images = wtaflow.load("demo").to(DEVICE), torch.randint(256, (16, 3, 224, 224), dtype=torch.uint8)
    codec = load_codec(wtaflow.ImageFormat(size=256, channels=3, codec=SD_VAE), DEVICE)
    large = create_random_model(jit.JiT(jit.JiTConfig(**jit.SIZES["B"])))
    for name, work in {
        "load demo": partial(wtaflow.load, "demo"),
        "sample demo, 2,000 in 8 steps": partial(wtaflow.sample, demo, count=2000, steps=8),
        "decode one 256-pixel image": partial(codec.decode, torch.randn(1, 4, 32, 32, device=DEVICE)),
        "DINOv2-small features of 16 images": partial(FeatureSpace("dinov2", DEVICE).encode, images),
        "save JiT-B, 0.5 GB": partial(large.save, directory / "large", overwrite=True),
        "load it": partial(wtaflow.load, directory / "large"),
    }.items():
        print(f"{name}: {min(measure_seconds(work) for _ in range(2)):.2f} s", flush=True)


def time_commands(directory: Path) -> None:
    run = partial(
        subprocess.run,
        cwd=directory,
        env=os.environ | {"XDG_CACHE_HOME": str(directory)},
        check=True,
        capture_output=True,
    )
    for line in COMMANDS:
        duration = measure_seconds(partial(run, [sys.executable, "-m", "wtaflow", *line.split()]))
        print(f"wtaflow {line}: {duration:.1f} s", flush=True)


if __name__ == "__main__":
    time_backbones()
    with tempfile.TemporaryDirectory() as scratch:
        time_stages(Path(scratch))
        time_commands(Path(scratch))
