"""Random numbers as a function of (seed, stream, global example index).

Example i gets the same numbers whatever batch, microbatch or process it falls in. That gives exact
resumption, and the same noise and code at every point of a sweep.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from wtaflow.runtime.devices import copy_to_device

CPU = torch.device("cpu")
WORDS_PER_COUNTER = 8  # Philox makes 256 bits for each value of its counter.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
HASH_CHUNK_SIZE = 2**22
WORDS_PER_SEEK = 4096  # Creating a generator at a new offset costs about as much as this many words.


def _create_philox(seed: int, stream: str, position: int, step: int) -> np.random.Philox:
    key = np.array([seed % 2**64, zlib.crc32(stream.encode())], dtype=np.uint64)
    return np.random.Philox(key=key, counter=np.array([position, 0, step, 0], dtype=np.uint64))


@dataclass(frozen=True)
class PerExampleRng:
    """A stateless random number generator for the examples `start` to `start + count`, on `device`.

    A `stream` is a name, such as "time", that selects an independent sequence for each example.
    """

    seed: int
    start: int
    count: int
    device: torch.device = CPU

    def uniform(self, stream: str, *shape: int) -> Tensor:
        """Return numbers [count, *shape] that are uniform, and strictly between 0 and 1."""
        return ((self._generate_words(stream, shape, 0) >> 9) + (2**22 + 0.5)) / 2**23

    def normal(self, stream: str, *shape: int, step: int = 0) -> Tensor:
        """Return unit Gaussian numbers [count, *shape]. Each `step` gives independent ones."""
        # By the inverse CDF, which unlike rejection takes one word for each number.
        symmetric = ((self._generate_words(stream, shape, step) >> 8) + 0.5) / 2**23
        return math.sqrt(2) * symmetric.erfinv()

    def sample_label_dropout(self, probability: float) -> Tensor:
        """Return booleans [count] that say which examples train without their label or caption."""
        return self.uniform("label drop") < probability

    def get_indices(self) -> np.ndarray:
        """Return the examples' indices [count] in the data order."""
        return np.arange(self.start, self.start + self.count)

    def select_examples(self, positions: np.ndarray) -> "PerExampleRng":
        """Return a generator for the examples at `positions`, with the numbers that any range gives them."""
        return IndexedRng(self.seed, 0, len(positions), self.device, tuple(positions.tolist()))

    def split(self, size: int) -> Iterator["PerExampleRng"]:
        """Yield generators for consecutive chunks of at most `size` examples."""
        for offset in range(0, self.count, size):
            yield replace(self, start=self.start + offset, count=min(size, self.count - offset))

    def _generate_words(self, stream: str, shape: tuple[int, ...], step: int) -> Tensor:
        words = self._generate_host_words(stream, math.prod(shape), step)
        return copy_to_device(torch.from_numpy(words), self.device).view(self.count, *shape)

    def _generate_host_words(self, stream: str, per_example: int, step: int) -> np.ndarray:
        position, skipped = divmod(self.start * per_example, WORDS_PER_COUNTER)
        end = skipped + self.count * per_example
        words = _create_philox(self.seed, stream, position, step).random_raw(math.ceil(end / 2))
        return words.view(np.int32)[skipped:end]


@dataclass(frozen=True)
class IndexedRng(PerExampleRng):
    """A generator for the examples at `indices` in the data order, which need not be contiguous."""

    indices: tuple[int, ...] = ()

    def get_indices(self) -> np.ndarray:
        return np.array(self.indices[self.start : self.start + self.count])

    def _generate_host_words(self, stream: str, per_example: int, step: int) -> np.ndarray:
        positions = self.get_indices()
        span = PerExampleRng(self.seed, int(positions.min()), int(np.ptp(positions)) + 1)
        if span.count * per_example <= self.count * (per_example + WORDS_PER_SEEK):
            words = span._generate_host_words(stream, per_example, step)
            return words.reshape(span.count, -1)[positions - span.start]
        rows = (PerExampleRng(self.seed, position, 1) for position in positions.tolist())
        return np.stack([row._generate_host_words(stream, per_example, step) for row in rows])


@dataclass(frozen=True)
class KeyedRng(PerExampleRng):
    """A generator in which example i's numbers depend on the int64 `keys[i]`, and not on its index.

    It uses SplitMix64, which runs on the device and takes a key for each row.
    """

    keys: Tensor = field(default=torch.empty(0), compare=False)

    def _generate_words(self, stream: str, shape: tuple[int, ...], step: int) -> Tensor:
        salt = int(_create_philox(self.seed, stream, 0, step).random_raw(1).view(np.int64)[0])
        keys = _mix_bits(copy_to_device(self.keys[self.start : self.start + self.count], self.device) ^ salt)
        counters = torch.arange(1, math.prod(shape) + 1, device=self.device)
        return (_mix_bits(keys[:, None] + SPLITMIX_INCREMENT * counters) >> 32).int().view(self.count, *shape)


def compute_content_keys(rows: Tensor) -> Tensor:
    """Return an int64 key [N] on the CPU for each of `rows` [N, ...], from its float32 values.

    Equal rows get different keys, in the order that they appear.
    """
    rows = rows.detach().reshape(len(rows), -1)
    chunks = rows.split(max(1, HASH_CHUNK_SIZE // rows.shape[1]))
    keys = torch.cat([hash_rows(chunk.cpu()) for chunk in chunks])
    sorted_keys, order = keys.sort(stable=True)
    repeats = torch.arange(len(keys)) - torch.searchsorted(sorted_keys, sorted_keys)
    return _mix_bits(keys).index_add(0, order, repeats)


def hash_rows(rows: Tensor) -> Tensor:
    """Return an int64 hash [N] of the float32 values of each of `rows` [N, width], on their device."""
    factors = _mix_bits(SPLITMIX_INCREMENT * torch.arange(1, rows.shape[1] + 1, device=rows.device)) | 1
    return (rows.float().contiguous().view(torch.int32) * factors).sum(1)


def _mix_bits(z: Tensor) -> Tensor:
    """Apply SplitMix64's finalizer. int64 products wrap around, and the masks make the shifts unsigned."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        z = (z ^ ((z >> shift) & (2 ** (64 - shift) - 1))) * factor
    return z


def generate_permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    """Return the order of a dataset in one epoch. Unlike NumPy's shuffles, it is stable across versions."""
    return np.argsort(_create_philox(seed, "order", 0, epoch).random_raw(size), kind="stable")


_get_cached_permutation = lru_cache(maxsize=2)(generate_permutation)


def get_shuffled_indices(rng: PerExampleRng, size: int) -> np.ndarray:
    """Return these examples' indices in a shuffled dataset of `size`. Each epoch has its own order."""
    epochs, offsets = np.divmod(rng.get_indices(), size)
    indices = np.empty(rng.count, np.int64)
    for epoch in np.unique(epochs):
        in_epoch = epochs == epoch
        indices[in_epoch] = _get_cached_permutation(rng.seed, int(epoch), size)[offsets[in_epoch]]
    return indices


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed PyTorch's global generator for the block, and then restore its previous state."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if is_cuda else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield
