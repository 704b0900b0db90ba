"""Photographs through the real Stable Diffusion VAE and back, and through RAE's real DINOv2 encoder.

Usage: python benchmarks/real_codecs.py DIRECTORY
"""

from pathlib import Path

import numpy as np
import torch
import tyro

from wtaflow.checkpoints.original.conventions import AUTOENCODERS
from wtaflow.codecs.codecs import SD_VAE, load_codec
from wtaflow.codecs.representation import RepresentationAutoencoder
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.sources import open_images
from wtaflow.runtime.randomness import CPU, PerExampleRng
from wtaflow.sampling.output import make_grid


@torch.no_grad()
def main(photos: Path, /, figure_path: Path | None = None) -> None:
    source, image_format = open_images(photos), ImageFormat(size=256, channels=3, codec=SD_VAE)
    images, vae = source.read_batch(np.arange(len(source)), image_format), load_codec(image_format, CPU)
    latents = vae.encode(images, PerExampleRng(0, 0, len(images)))
    decoded = vae.decode(latents)
    errors = decoded.float() - images
    psnr = 10 * torch.log10(255**2 / errors.square().mean((1, 2, 3)))
    print(f"VAE: latents {tuple(latents.shape)} with deviation {latents.std():.2f}")
    print(f"  PSNR {psnr.mean():.1f} dB ({psnr.min():.1f} to {psnr.max():.1f})")
    print(f"  mean absolute error {errors.abs().mean():.1f} of 255")
    if figure_path is not None:
        make_grid(torch.cat([images, decoded]), torch.arange(len(images))).save(figure_path)

    encoder = RepresentationAutoencoder(AUTOENCODERS["rae"], CPU)
    features, again = (encoder.extract_features(each / 255) for each in (images, decoded))
    similarity = torch.cosine_similarity(features[:, None], again[None], dim=2).mean((2, 3))
    others = similarity[~torch.eye(len(images), dtype=torch.bool)]
    print(f"DINOv2: {tuple(features.shape)}, mean {features.mean():.3f}, deviation {features.std():.3f}")
    print(f"  cosine to its reconstruction {similarity.diag().mean():.2f}, to others {others.mean():.2f}")


if __name__ == "__main__":
    tyro.cli(main)
