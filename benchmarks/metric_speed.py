"""wtaflow's metrics against SciPy and torch-fidelity, as ratios in one run. The reference is cached.

Usage: python benchmarks/metric_speed.py [--dimensions 2048] [--samples 5000].
"""

import time
from collections.abc import Callable

import numpy as np
import scipy.linalg
import torch
import tyro
from torch_fidelity.metric_fid import fid_statistics_to_metric
from torch_fidelity.metric_prc import calculate_precision_recall_full

from wtaflow import metrics


def measure_min_seconds(work: Callable[[], object], repeats: int) -> tuple[float, object]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def compare_implementations(title: str, contenders: dict[str, Callable[[], object]], repeats: int) -> None:
    print(title)
    timed = {name: measure_min_seconds(work, repeats) for name, work in contenders.items()}
    for name, (seconds, result) in timed.items():
        print(f"  {name:15} {seconds:7.2f} s {seconds / timed['wtaflow'][0]:6.1f}×   {np.round(result, 4)}")


def generate_features(count: int, dimensions: int, seed: int) -> torch.Tensor:
    """Non-negative, with a decaying spectrum, as a network's features are."""
    mixing = torch.randn(dimensions, dimensions, generator=torch.Generator().manual_seed(0))
    latent = torch.randn(count, dimensions, generator=torch.Generator().manual_seed(seed))
    return ((latent / torch.arange(1, dimensions + 1) ** 0.8) @ mixing + 0.1 * seed).relu()


def main(dimensions: int = 2048, samples: int = 5000, repeats: int = 3) -> None:
    real, generated = generate_features(samples, dimensions, 1), generate_features(samples, dimensions, 2)
    cached = metrics.FeatureSet(real)
    cached.state_dict()
    statistics = metrics.FeatureSet(generated).statistics
    (mu_r, sigma_r), (mu_g, sigma_g) = (
        [each.numpy() for each in pair] for pair in (cached.statistics, statistics)
    )

    def compute_with_sqrtm() -> float:
        root = scipy.linalg.sqrtm(sigma_r @ sigma_g).real
        return np.sum((mu_r - mu_g) ** 2) + np.trace(sigma_r + sigma_g - 2 * root)

    def compute_with_torch_fidelity() -> float:
        pair = {"mu": mu_r, "sigma": sigma_r}, {"mu": mu_g, "sigma": sigma_g}
        return fid_statistics_to_metric(*pair, verbose=False)["frechet_inception_distance"]

    distances = {
        "wtaflow": lambda: metrics.frechet_distance(cached, metrics.FeatureSet(statistics=statistics)),
        "torch-fidelity": compute_with_torch_fidelity,
        "SciPy sqrtm": compute_with_sqrtm,
    }
    compare_implementations(f"Fréchet distance from statistics, {dimensions} dimensions", distances, repeats)
    overlaps = {
        "wtaflow": lambda: metrics.precision_recall(cached, generated),
        "torch-fidelity": lambda: calculate_precision_recall_full(generated, real),
    }
    compare_implementations(f"Precision and recall, {samples} × {samples} × {dimensions}", overlaps, repeats)


if __name__ == "__main__":
    tyro.cli(main)
