"""Time and peak memory of the metrics at the paper's size: 50,000 samples against 10,000 real images."""

import resource
import time

import torch
import tyro

from wtaflow import metrics


def main(samples: int = 50_000, references: int = 10_000, dimensions: int = 2048) -> None:
    torch.manual_seed(0)
    spectrum = torch.arange(1, dimensions + 1) ** -0.8
    real, generated = (
        metrics.FeatureSet(torch.randn(n, dimensions).mul_(spectrum)) for n in (references, samples)
    )
    start = time.perf_counter()
    print(f"FD {metrics.frechet_distance(real, generated):.4f}, {metrics.precision_recall(real, generated)}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    print(f"{time.perf_counter() - start:.0f} s; the process peaked at {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    tyro.cli(main)
