"""Which examples are held out to score against: single rows, or whole groups such as episodes."""

import logging

import numpy as np

from wtaflow.errors import require
from wtaflow.runtime.randomness import generate_permutation

log = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.2
MIN_HELD_OUT = 10
MAX_HELD_OUT = 5000
MIN_HELD_OUT_GROUPS = 20
"""Long episodes reach `MAX_HELD_OUT` in a few groups, so up to this many are held out and subsampled."""


def count_held_out(size: int) -> int:
    """Return how many of `size` examples are held out as the reference."""
    return min(round(HELD_OUT_FRACTION * size), MAX_HELD_OUT)


def split_indices(size: int, group_ids: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted training indices and held-out indices. No group has examples in both.

    Args:
        size: The number of examples.
        group_ids: [size], from 0 upwards, or None if the examples are independent.
        seed: Determines which are held out.

    Raises:
        WtaflowError: If there are too few examples or groups.
    """
    target_count = count_held_out(size)
    require(
        target_count >= MIN_HELD_OUT,
        f"{size} examples are too few to hold some out for scoring. "
        f"Pass {MIN_HELD_OUT / HELD_OUT_FRACTION:.0f} or more, or a reference.",
    )
    shuffled = generate_permutation(seed, 0, size)
    if group_ids is None:
        log.info("%s of the %s examples are held out, to score against.", f"{target_count:,}", f"{size:,}")
        return np.sort(shuffled[target_count:]), np.sort(shuffled[:target_count])
    groups = _choose_groups(np.bincount(group_ids), target_count, seed)
    is_held_out = np.isin(group_ids, groups)
    log.info(
        "%d of the %d groups (%s of the %s examples) are held out, to score against.",
        *(len(groups), group_ids.max() + 1, f"{is_held_out.sum():,}", f"{size:,}"),
    )
    return np.flatnonzero(~is_held_out), np.sort(shuffled[is_held_out[shuffled]][:MAX_HELD_OUT])


def _choose_groups(sizes: np.ndarray, target_count: int, seed: int) -> np.ndarray:
    """Return random groups with about `target_count` examples in all. A majority group is never chosen."""
    order = generate_permutation(seed, 0, len(sizes))
    order = order[2 * sizes[order] <= sizes.sum()]
    totals = sizes[order].cumsum()
    require(
        len(order) and totals[-1] >= MIN_HELD_OUT,
        f"Cannot hold out whole groups: one of the {len(sizes)} groups has {sizes.max()} of the "
        f"{sizes.sum()} examples. Pass more episodes, another group_by, or a reference.",
    )
    group_count = max(
        int(np.abs(totals - target_count).argmin()) + 1,
        int(np.searchsorted(totals, MIN_HELD_OUT)) + 1,
        min(MIN_HELD_OUT_GROUPS, int(HELD_OUT_FRACTION * len(sizes))),
    )
    return order[:group_count]
