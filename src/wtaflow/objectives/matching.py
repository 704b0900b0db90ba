"""The one-to-one assignment of candidates to examples, in groups of bounded size.

A candidate is a noise and a code. An assignment only permutes candidates among examples that have the same
conditions, or conditions that the network treats alike, so the candidates still follow the prior. Examples
whose strings or padding differ never share candidates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wtaflow.core.conditioning import (
    Conditions,
    flatten_to_tensors,
    flatten_with_paths,
    list_condition_tensors,
    map_conditions,
)
from wtaflow.core.model import FlowModel
from wtaflow.objectives.batch import Batch
from wtaflow.objectives.targets import compute_split_size, split_evenly
from wtaflow.runtime.devices import copy_to_device, start_copy_to_host
from wtaflow.runtime.precision import get_autocast_context
from wtaflow.runtime.randomness import hash_rows

MAX_GROUP_SIZE = 512
"""Solving an assignment takes time up to cubic in its size."""
MIN_GROUP_SIZE = 32
MAX_GROUP_VALUES = 2**25
"""A group of large examples is smaller, so that each of its tensors takes about 128 MiB."""
NOISE_WEIGHT = 0.5
"""The weight of an example's distance to a candidate's noise, relative to that to its prediction."""
CONDITION_WEIGHT = 400.0
"""The cost of a squared distance between two conditions' predictions, in units of the data's variance."""
PROBE_TIMES = (0.25, 0.5)
MAX_HASHED_VALUES = 4096
"""Duplicate examples are detected from this many of their values."""


@dataclass(frozen=True)
class Assignment:
    """The result of matching one group of n examples.

    Attributes:
        sources: [n]: example i trains with the candidate that was sampled for example `sources[i]`.
        initial_distance: The summed squared distance from each example to its own candidate's prediction.
        matched_distance: The same sum for the assigned candidates.
    """

    sources: np.ndarray
    initial_distance: float
    matched_distance: float


def has_classes(labels: Conditions) -> bool:
    """Return whether the conditions are class labels, which can be compared for equality."""
    return isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point()


def split_pool(classes: np.ndarray, example: Batch) -> list[np.ndarray]:
    """Split a pool whose examples have these `classes` [N] into groups of indices, sorted by class.

    Each example is as large as a row of `example`, with its conditions.
    """
    values_per_example = sum(
        rows[0].numel() for rows in (example.data, *list_condition_tensors(example.labels))
    )
    max_size = min(MAX_GROUP_SIZE, max(MIN_GROUP_SIZE, MAX_GROUP_VALUES // values_per_example))
    size = compute_split_size(len(classes), max_size)
    order = np.argsort(classes, kind="stable")
    return [order[start : start + size] for start in range(0, len(order), size)]


def start_matching(
    model: FlowModel, batch: Batch, classes: np.ndarray, chunk_size: int
) -> Callable[[], Assignment]:
    """Queue the device's part of matching a group, and return the function that does the host's part.

    Args:
        model: It predicts each candidate's sample, in one pass from pure noise.
        batch: The examples, each with the noise and the first code that make its candidate.
        classes: The sorted classes of the first rows. Any further rows are padding.
        chunk_size: How many rows to run through the model at once.
    """

    def flatten_unpadded(values: Tensor) -> Tensor:
        return model.backbone.zero_padded_values(values, batch.labels).flatten(1)

    t = model.flow.guess_time
    code = None if batch.codes is None else batch.codes[:, 0]
    noise = model.flow.compute_initial_state(batch.noise, t)
    predictions = flatten_unpadded(_predict_data(model, noise, t, batch.labels, code, chunk_size))
    data = batch.data.flatten(1)
    probe_pairs = []
    if batch.labels is not None and not has_classes(batch.labels):
        probes = [flatten_unpadded(probe) for probe in _probe_conditions(model, batch, chunk_size)]
        # Match only the residuals from the conditional mean.
        data = data - probes[0]
        predictions = predictions - probes[0]
        probe_pairs = [(probe, probe) for probe in probes]
    with get_autocast_context(data.device, "fp32"):
        pairs = [(data, predictions), (data, flatten_unpadded(noise)), *probe_pairs]
        distances = torch.stack([_compute_squared_distances(*pair) for pair in pairs])
        variance = data.nan_to_num().var(0, correction=0).sum()
    transfers = [
        start_copy_to_host(values) for values in (distances, variance, *_hash_examples(model, batch))
    ]
    return lambda: _solve_assignment(classes, *(transfer().numpy() for transfer in transfers))


def _hash_examples(model: FlowModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return two hashes [n] of each example: of its content, and of its kind (strings and padding)."""
    conditions = {
        path: copy_to_device(rows, batch.data.device)
        for path, rows in flatten_to_tensors(batch.labels).items()
    }
    content = [_subsample_values(rows).float() for rows in (batch.data, *conditions.values())]
    kind = [
        conditions[path]
        for path, leaf in flatten_with_paths(batch.labels).items()
        if not isinstance(leaf, Tensor)
    ]
    padding = model.backbone.get_padding_mask(batch.labels, batch.data)
    kind.append(torch.zeros_like(batch.t) if padding is None else padding.flatten(1))
    content_hashes = hash_rows(torch.cat(content, dim=1))
    kind_hashes = hash_rows(torch.column_stack([rows.float() for rows in kind]))
    return content_hashes, kind_hashes


def _predict_data(
    model: FlowModel, x: Tensor, t: float, labels: Conditions, code: Tensor | None, chunk_size: int
) -> Tensor:
    """Return the data [n, ...] that one Euler step predicts from states `x` at `t`, after any clipping."""
    chunks = []
    for rows in split_evenly(len(x), chunk_size):
        chunk_labels = map_conditions(lambda values, rows=rows: values[rows], labels)  # type: ignore[misc]
        offsets = model.compute_offsets(None if code is None else code[rows])
        velocity = model(x[rows], x.new_full((len(x[rows]),), t), chunk_labels, offsets)[0]
        chunks.append(x[rows] + (1 - t) * velocity)
    return model.flow.clip_data(torch.cat(chunks))


def _probe_conditions(model: FlowModel, batch: Batch, chunk_size: int) -> list[Tensor]:
    """Return the predictions at a few shared states under each example's conditions, the mean first.

    Conditions that give the same predictions have the same distribution of data, as far as the network
    knows, whichever of their numbers differ.
    """
    flow = model.flow
    origin = torch.zeros_like(batch.data)
    probes = [_predict_data(model, origin, flow.guess_time, batch.labels, None, chunk_size)]
    # Probe away from the origin too: there, symmetric distributions with one mean predict the same.
    for index, t in enumerate(map(flow.find_nearest_time, PROBE_TIMES)):
        row = index % len(batch.data)
        state = t * batch.data[row].nan_to_num() + (1 - t) * flow.noise_scale * batch.noise[row]
        probes.append(_predict_data(model, state.expand_as(batch.data), t, batch.labels, None, chunk_size))
    return probes


def _compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    center = rows.nanmean(0)  # A large common offset would cause cancellation errors.
    rows, columns = rows - center, columns - center
    return torch.addmm(
        rows.square().sum(1, keepdim=True) + columns.square().sum(1), rows, columns.T, alpha=-2
    )


def _subsample_values(rows: Tensor) -> Tensor:
    rows = rows.reshape(len(rows), -1)
    return rows[:, :: math.ceil(rows.shape[1] / MAX_HASHED_VALUES)]


def _solve_assignment(
    classes: np.ndarray, distances: np.ndarray, variance: np.ndarray, hashes: np.ndarray, kinds: np.ndarray
) -> Assignment:
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    sources = np.arange(len(classes))
    # A non-finite example or prediction keeps its own candidate, and its step is skipped later.
    valid = np.flatnonzero(np.isfinite(distances.diagonal(axis1=1, axis2=2)).all(0)[: len(classes)])
    valid = valid[np.lexsort((kinds[valid], classes[valid]))]
    is_last = (np.diff(classes[valid]) != 0) | (np.diff(kinds[valid]) != 0)
    for members in np.split(valid, np.flatnonzero(is_last) + 1):
        if len(members) > 1:
            member_distances = distances[:, members][:, :, members].astype(np.float64)
            to_prediction, to_noise, *probe_distances = member_distances
            cost = _standardize_cost(to_prediction) + NOISE_WEIGHT * _standardize_cost(to_noise)
            cost = _standardize_cost(cost)
            cost += CONDITION_WEIGHT * sum(probe_distances) / max(float(variance), 1e-30)
            assigned = members[linear_sum_assignment(cost)[1]]
            # Duplicate examples tie. Rounding must not decide which of them gets which candidate.
            member_hashes = hashes[members]
            ordered_members = members[np.argsort(member_hashes, kind="stable")]
            sources[ordered_members] = assigned[np.lexsort((assigned, member_hashes))]
    initial_distance = distances[0, valid, valid].sum()
    matched_distance = distances[0, valid, sources[valid]].sum()
    return Assignment(sources, initial_distance, matched_distance)


def _standardize_cost(cost: np.ndarray) -> np.ndarray:
    """Subtract the row and column means, which no assignment changes, and scale to unit variance."""
    cost = cost - cost.mean(0)
    cost -= cost.mean(1, keepdims=True)
    return cost / max(cost.std(), 1e-30)
