"""The metrics that need no reference: Inception Score and within-class diversity."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wtaflow.errors import require
from wtaflow.metrics.feature_set import as_tensor


def inception_score(logits: Tensor | np.ndarray, chunk_size: int = 5000) -> float:
    """Return the Inception Score as ADM computes it: the mean over consecutive chunks. Higher is better.

    Args:
        logits: A classifier's logits [N, classes]. Rows that are sorted by class deflate the score.
        chunk_size: The number of rows in each chunk.

    Example:
        >>> inception_score(torch.zeros(100, 10))
        1.0
    """

    def score_chunk(chunk: Tensor) -> Tensor:
        p = chunk.cpu().double().softmax(dim=1)
        return (torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp()

    return float(torch.stack([score_chunk(chunk) for chunk in as_tensor(logits).split(chunk_size)]).mean())


def within_class_diversity(embeddings: Tensor | np.ndarray, labels: Tensor | np.ndarray) -> float:
    """Return the mean cosine distance between two images of a class, with equal weight for every class.

    Args:
        embeddings: One row for each image, [N, D]. Each is centred on its own mean, as DreamSim's are.
        labels: Each image's class [N]. Classes of one image are ignored.

    Raises:
        WtaflowError: If no class has two images.

    Example:
        >>> diversity = within_class_diversity(torch.randn(100, 64), torch.arange(100) % 10)
    """
    vectors = as_tensor(embeddings).cpu().double()
    unit_vectors = F.normalize(vectors - vectors.mean(1, keepdim=True), dim=1)
    _, classes, counts = as_tensor(labels).cpu().unique(return_inverse=True, return_counts=True)
    require((counts > 1).any(), "Diversity needs a class with at least two images.")
    sums = unit_vectors.new_zeros(len(counts), unit_vectors.shape[1]).index_add_(0, classes, unit_vectors)
    distances = 1 - (sums.square().sum(1) - counts) / (counts * (counts - 1))
    return float(distances[counts > 1].mean())
