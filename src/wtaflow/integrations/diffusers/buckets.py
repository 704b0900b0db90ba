"""Aspect-ratio buckets: the sizes that images are cropped to, and a data order with one size per step."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from wtaflow.runtime.randomness import PerExampleRng, get_shuffled_indices

ASPECT_RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2)
"""Each bucket's longer side divided by its shorter side."""

Size = tuple[int, int]
"""A width and a height in pixels."""


def list_bucket_sizes(side: int, multiple: int) -> list[Size]:
    """Return the buckets, which have about `side`² pixels and sides that are multiples of `multiple`."""

    def round_length(length: float) -> int:
        return multiple * max(1, round(length / multiple))

    landscape = [
        (round_length(side * ratio**0.5), round_length(side / ratio**0.5)) for ratio in ASPECT_RATIOS
    ]
    return list(dict.fromkeys([*landscape, *((height, width) for width, height in landscape)]))


def find_nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """Return the bucket that crops the least from an image of this size."""
    return min(buckets, key=lambda bucket: abs(math.log(bucket[0] * size[1] / (bucket[1] * size[0]))))


class BucketOrder:
    """A data order with one bucket per step of `batch_size` examples. `buckets` lists each image's bucket.

    Every image is drawn equally often, whatever the size of its bucket. With one bucket, this is `shuffled`.
    """

    def __init__(self, buckets: Sequence[Hashable], batch_size: int) -> None:
        bucket_ids = {bucket: index for index, bucket in enumerate(dict.fromkeys(buckets))}
        self._buckets = np.array([bucket_ids[bucket] for bucket in buckets])
        self._batch_size = batch_size

    def get_indices(self, draws: PerExampleRng) -> np.ndarray:
        """Return the image index of each example, from the bucket of the first example's step."""
        count = len(self._buckets)
        positions = draws.get_indices()
        step = int(positions[0]) // self._batch_size
        # In each cycle of `count` steps, every image determines the bucket of one step.
        cycle, offset = divmod(step, count)
        *earlier, bucket = self._buckets[
            get_shuffled_indices(PerExampleRng(draws.seed, step - offset, offset + 1), count)
        ]
        members = np.flatnonzero(self._buckets == bucket)
        bucket_step = cycle * len(members) + earlier.count(bucket)
        return members[
            get_shuffled_indices(
                draws.select_examples(positions + (bucket_step - step) * self._batch_size), len(members)
            )
        ]
