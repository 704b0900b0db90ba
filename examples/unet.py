"""A diffusers UNet2DModel on the embedded images: pretrain it, post-train it, and sweep the two.

The defaults take about a minute on a CPU, and are too short for good samples.
"""

from pathlib import Path

import torch
import tyro
from diffusers import FlowMatchEulerDiscreteScheduler, UNet2DModel

import wtaflow


def main(out: Path = Path("runs/unet"), pretraining: int = 150, post_training: int = 30) -> None:
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=28,
        in_channels=1,
        out_channels=1,
        block_out_channels=(8, 16, 16),
        down_block_types=["DownBlock2D"] * 3,
        up_block_types=["UpBlock2D"] * 3,
        layers_per_block=1,
        norm_num_groups=4,
        num_class_embeds=11,
    )
    class_names = wtaflow.load("demo").class_names
    scheduler = FlowMatchEulerDiscreteScheduler()  # For a pretrained UNet, the one that it was trained with.
    model = wtaflow.wrap(unet, scheduler, classes=class_names, null=10)  # The eleventh label stands for none.

    # With a pretrained UNet, skip this and post-train `model`.
    pretrained = wtaflow.train(
        model, "demo", out / "pretrained", candidates=0, steps=pretraining, batch_size=16, learning_rate=5e-3
    )
    wtaflow.train(pretrained, "demo", out / "run", steps=post_training, batch_size=16)

    grid = {"steps": 4, "code_scales": (0, 1), "guidances": 0, "count": 200}
    for row in wtaflow.sweep(out / "run", "demo-reference", out / "sweep", **grid):
        print(f"{row.model}, λ = {row.code_scale:g}: FD {row.fd:.1f}, recall {row.recall:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
