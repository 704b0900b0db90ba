"""Tiny diffusion pipelines with random weights, of the classes that `load` takes."""

import json

import pytest

from wtaflow.runtime.randomness import use_seed

diffusers = pytest.importorskip("diffusers")


def build_unet(**options):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    sizes = {
        "sample_size": 8,
        "in_channels": 1,
        "out_channels": 1,
        "layers_per_block": 1,
        "norm_num_groups": 2,
    }
    with use_seed(0):
        return diffusers.UNet2DModel(**blocks | sizes | options).eval()


def build_dit_pipeline(classes=1000):
    """It has a learned variance, and a VAE that halves the side."""
    with use_seed(0):
        dit = diffusers.DiTTransformer2DModel(
            2, 8, out_channels=8, num_layers=2, sample_size=4, num_embeds_ada_norm=classes
        )
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 8],
            norm_num_groups=2,
        )
    return diffusers.DiTPipeline(dit.eval(), vae.eval(), diffusers.DDIMScheduler(clip_sample=False))


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
