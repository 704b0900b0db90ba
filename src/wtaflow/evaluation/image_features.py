"""The features and statistics of real images, and their cache on disk."""

import hashlib
import logging
from itertools import product

import numpy as np
import torch
from torch import Tensor

from wtaflow.core.image_format import ImageFormat
from wtaflow.data.images import ImageDataset
from wtaflow.errors import WtaflowError, require
from wtaflow.evaluation.base_reference import MAX_NEIGHBOUR_EXAMPLES, RealFeatures
from wtaflow.evaluation.feature_spaces import R6_SPACES, FeatureSpace, extract_features
from wtaflow.evaluation.statistics_files import Statistics
from wtaflow.metrics.feature_set import FeatureSet, Moments
from wtaflow.metrics.frechet import frechet_distance
from wtaflow.runtime.progress import show_progress, track_batches
from wtaflow.runtime.randomness import generate_permutation
from wtaflow.storage.files import get_cache_directory
from wtaflow.storage.tensor_files import read_tensors, write_tensors

log = logging.getLogger(__name__)

CACHE_VERSION = 2
"""Increment this whenever a change to image decoding gives other pixels."""
HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT_IMAGES = 50_000
CHUNK_SIZE = 1000


def load_image_features(
    images: ImageDataset,
    space: FeatureSpace,
    image_format: ImageFormat,
    known_statistics: dict[str, Statistics],
    quiet: bool,
    cache_key: str | None,
) -> RealFeatures:
    """Return the images' features in one space, from the cache if it has them.

    Args:
        images: The real images.
        space: The feature space.
        image_format: The size and channel count that the images are converted to.
        known_statistics: Statistics that replace the images' own, by the encoder's output.
        quiet: Show no progress bar.
        cache_key: The reference's fingerprint, which keys the cache. None uses no cache.

    Raises:
        WtaflowError: If there are under 4 images, or `known_statistics` has other dimensions than the space.
    """
    images.log_conversion(image_format)
    if cache_key is None:
        return _load_state(_compute_state(images, space, image_format, known_statistics, quiet), space.device)
    key = repr((cache_key, images.compute_digest(), space.compute_fingerprint(), space.device.type))
    digest = hashlib.sha256(key.encode()).hexdigest()
    path = get_cache_directory() / f"references-v{CACHE_VERSION}" / f"{digest[:24]}.safetensors"
    try:
        return _load_state(read_tensors(path), space.device)
    except WtaflowError:  # Not cached yet, or damaged.
        state = _compute_state(images, space, image_format, known_statistics, quiet)
    try:
        write_tensors(state, path)
    except OSError as error:
        log.warning("The reference's features are not cached: %s", error)
    return _load_state(state, space.device)


def _compute_state(
    images: ImageDataset,
    space: FeatureSpace,
    image_format: ImageFormat,
    known_statistics: dict[str, Statistics],
    quiet: bool,
) -> dict[str, Tensor]:
    """Compute, in one pass with bounded memory, all the images' moments and a random subset's features."""
    count = len(images)
    require(count > 3, f"The metrics need over 3 images; {images.name} has {count}.")
    positions = torch.from_numpy(generate_permutation(0, 0, count))
    is_in_subset = positions < MAX_NEIGHBOUR_EXAMPLES
    is_held_out = positions >= count - min(HELD_OUT_FRACTION * count, MAX_HELD_OUT_IMAGES)
    subset_features: list[Tensor] = []
    moments: dict[tuple[str, bool], Moments] = {}
    with show_progress(f"Reference ({space.name})", count, quiet=quiet) as advance:
        for start in range(0, count, CHUNK_SIZE):
            indices = np.arange(start, min(start + CHUNK_SIZE, count))
            batches = track_batches(images.iter_batches(image_format, space.batch_size, indices), advance)
            outputs = {output: values for (_, output), values in extract_features([space], batches).items()}
            subset_features.append(outputs["features"][is_in_subset[indices]])
            for output, held in product(outputs.keys() - {"logits"}, (False, True)):
                part = Moments.from_features(outputs[output][is_held_out[indices] == held])
                moments[output, held] = moments[output, held] + part if (output, held) in moments else part

    state: dict[str, Tensor] = {}
    for output in {output for output, _ in moments}:
        total = moments[output, False] + moments[output, True]
        statistics = known_statistics.get(output) or total.to_statistics()
        features = torch.cat(subset_features).to(space.device) if output == "features" else None
        real = FeatureSet(features, statistics)
        require(
            len(statistics[0]) == len(total.mean),
            f"The reference's statistics have {len(statistics[0])} dimensions, unlike {space.name}.",
        )
        state |= {f"{output}/{name}": values for name, values in real.state_dict().items()}
    if space.name in R6_SPACES and moments["features", True].count > 1:
        rest, held_out = (
            FeatureSet(statistics=moments["features", held].to_statistics()) for held in (False, True)
        )
        state["normaliser"] = torch.tensor(frechet_distance(rest, held_out), dtype=torch.float64)
    return state


def _load_state(state: dict[str, Tensor], device: torch.device) -> RealFeatures:
    outputs = {key.split("/")[0] for key in state if "/" in key}
    sets = {
        output: FeatureSet.from_state_dict(
            {key.split("/")[1]: values for key, values in state.items() if key.startswith(f"{output}/")},
            device,
        )
        for output in outputs
    }
    return RealFeatures(sets, float(state["normaliser"]) if "normaliser" in state else None)
