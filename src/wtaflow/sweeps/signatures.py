"""Identify a code from its samples, on classes that were held out from its signature (Figure 19)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

BOOTSTRAP_RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Identification:
    """The fraction of samples whose code was identified, and the chance level."""

    accuracy: float
    low: float
    """With `high`, a 95% bootstrap interval that resamples classes, and noises within them."""
    high: float
    chance: float


def identify_codes(features: Tensor, seed: int = 0) -> Identification:
    """Return how often a code is identified from features [classes, noises, codes, dimensions].

    The first half of the classes fit the signatures, and the rest test them. `seed` seeds the bootstrap.

    The paper subtracts the sample without a code, and then the mean over codes. The second removes the
    first, so that sample is not needed. It does not say what "nearest" means; here it is by cosine.
    """
    centered = features - features.mean(dim=2, keepdim=True)
    fitting, held_out = centered.tensor_split([len(features) // 2])
    signatures = F.normalize(fitting.mean(dim=(0, 1)), dim=1)
    predictions = (held_out @ signatures.T).argmax(dim=-1).numpy()
    accuracies = (predictions == np.arange(len(signatures))).mean(axis=-1)

    rng = np.random.default_rng(seed)
    classes = rng.integers(len(accuracies), size=(BOOTSTRAP_RESAMPLE_COUNT, len(accuracies), 1))
    noises = rng.integers(accuracies.shape[1], size=(BOOTSTRAP_RESAMPLE_COUNT, *accuracies.shape))
    low, high = np.quantile(accuracies[classes, noises].mean(axis=(1, 2)), [0.025, 0.975])
    return Identification(float(accuracies.mean()), float(low), float(high), 1 / len(signatures))
