"""Metrics on features [count, dimensions], given as tensors or NumPy arrays."""

from wtaflow.metrics.diversity import inception_score, within_class_diversity
from wtaflow.metrics.energy import energy_score
from wtaflow.metrics.feature_set import FeatureSet
from wtaflow.metrics.frechet import fd_r6, frechet_distance
from wtaflow.metrics.neighbours import density_coverage, precision_recall

__all__ = [
    "FeatureSet",
    "density_coverage",
    "energy_score",
    "fd_r6",
    "frechet_distance",
    "inception_score",
    "precision_recall",
    "within_class_diversity",
]
