"""Training batches, with each example's sampled noise, time, label dropout and codes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from wtaflow.config import Recipe
from wtaflow.core.conditioning import Conditions, map_conditions
from wtaflow.core.flow import Flow
from wtaflow.core.labels import apply_null_conditions
from wtaflow.core.model import FlowModel
from wtaflow.data.examples import Examples, LabelledExamples, PairedExamples
from wtaflow.objectives.targets import Targets, compute_split_size
from wtaflow.runtime.devices import copy_to_device
from wtaflow.runtime.distributed import World
from wtaflow.runtime.precision import allow_tf32, get_autocast_context
from wtaflow.runtime.randomness import CPU, PerExampleRng

FEW_STEP_FRACTION = 0.9
"""The fraction of a student's examples that train at the times of its sampling steps."""
ONE_STEP_DATA_FRACTION = 0.98
"""A one-step data predictor then has about the error of plain regression from noise to sample."""


@dataclass(frozen=True)
class Batch:
    """B examples, before a strategy has selected among their candidates.

    Attributes:
        rng: The examples' indices in the data order, and their random streams.
        data: [B, ...], clean and in model space, with zeros in the padding.
        labels: The conditions, after label dropout.
        noise: Unit Gaussian noise like `data`.
        t: [B], the time that each example trains at.
        loss_weights: [B], the factors on the velocities' squared errors at those times.
        codes: [B, K, dim], or None for plain flow matching.
    """

    rng: PerExampleRng
    data: Tensor
    labels: Conditions
    noise: Tensor
    t: Tensor
    loss_weights: Tensor
    codes: Tensor | None

    def compute_targets(self, flow: Flow) -> Targets:
        """Return the noisy states, and the velocities that the network should predict at them (Eq. 1)."""
        x_t, u_t = flow.interpolate(self.data, self.noise, self.t)
        return Targets(x_t, self.t, self.labels, u_t, self.loss_weights)

    def select_rows(self, indices: np.ndarray) -> "Batch":
        """Return the examples at `indices` of the batch, with their candidates."""
        rows = copy_to_device(torch.from_numpy(indices), self.data.device)
        rng = self.rng.select_examples(self.rng.get_indices()[indices])
        labels = map_conditions(lambda values: values[indices if values.is_cpu else rows], self.labels)
        codes = None if self.codes is None else self.codes[rows]
        return Batch(
            rng, self.data[rows], labels, self.noise[rows], self.t[rows], self.loss_weights[rows], codes
        )

    def replace_candidates(self, rng: PerExampleRng) -> "Batch":
        """Return these examples with the noise and codes of the examples that `rng` indexes."""
        code_shape = (0, 0) if self.codes is None else self.codes.shape[1:]
        noise, codes = sample_candidates(rng, self.data.shape[1:], *code_shape)
        return replace(self, noise=noise, codes=codes)


def sample_candidates(
    rng: PerExampleRng, shape: Sequence[int], count: int, dim: int
) -> tuple[Tensor, Tensor | None]:
    """Return each example's noise [B, *shape], and its codes [B, count, dim] or None if there are none."""
    noise = rng.normal("training noise", *shape)
    codes = rng.normal("candidates", count, dim) if count and dim else None
    return noise, codes


def build_batch(
    model: FlowModel,
    data: Tensor,
    labels: Conditions,
    rng: PerExampleRng,
    *,
    candidates: int,
    label_dropout: float,
    noise: Tensor | None = None,
    t: Tensor | None = None,
    codes: Tensor | None = None,
) -> Batch:
    """Sample each example's label dropout and, unless given, its `noise`, `t` and `candidates` codes."""
    sampled_noise, sampled_codes = sample_candidates(rng, data.shape[1:], candidates, model.code_dim)
    noise = sampled_noise if noise is None else noise
    codes = sampled_codes if codes is None else codes
    if t is None:
        t = model.flow.compute_training_times(rng.uniform("time"))
    if labels is not None:
        labels = apply_null_conditions(model.backbone, labels, rng.sample_label_dropout(label_dropout))
    data = model.backbone.zero_padded_values(data, labels)
    return Batch(rng, data, labels, noise, t, model.flow.compute_loss_weights(t), codes)


def sample_few_step_times(flow: Flow, rng: PerExampleRng, steps: int) -> Tensor:
    """Return times [B], most of which are those at which `steps` Euler steps evaluate the network."""
    uniform = rng.uniform("kind of time")
    times = flow.compute_training_times(rng.uniform("time"))
    fraction = ONE_STEP_DATA_FRACTION if steps == 1 and flow.prediction == "data" else FEW_STEP_FRACTION
    for index, t in enumerate(flow.get_sampling_times(steps)[:-1]):
        times = times.masked_fill(uniform < fraction * (steps - index) / steps, t)
    return times


@dataclass(frozen=True)
class BatchLoader:
    """Loads a run's batches by their indices in the data order, so that a strategy can read ahead."""

    model: FlowModel
    examples: Examples
    recipe: Recipe
    world: World
    device: torch.device

    def load_batch(self, rng: PerExampleRng, candidates: int | None = None) -> Batch:
        """Return the examples that `rng` indexes, each with `candidates` codes, by default the recipe's."""
        recipe = self.recipe
        flow = self.model.flow
        with get_autocast_context(self.device, "fp32"), allow_tf32(self.device):  # For any codec.
            data, labels = self.examples.load_batch(rng)
        candidates = recipe.candidates if candidates is None else candidates
        t = None
        if recipe.times == "few-step":
            student_flow = flow.adjust_for_steps(recipe.student_steps, data[0].numel())
            t = sample_few_step_times(student_flow, rng, recipe.student_steps)
        batch = build_batch(
            self.model, data, labels, rng, candidates=candidates, label_dropout=recipe.label_dropout, t=t
        )
        if t is not None:
            batch = replace(batch, loss_weights=flow.compute_distillation_weights(t))
        if isinstance(self.examples, PairedExamples):
            batch = batch.replace_candidates(self.examples.get_paired_rng(rng))
            batch = replace(batch, noise=flow.compute_paired_noise(batch.noise, batch.data))
        return batch

    def iterate_batches(self, rngs: Sequence[PerExampleRng]) -> Iterator[Batch]:
        """Yield the batch of each of `rngs`, and prefetch the next one."""
        for index, rng in enumerate(rngs):
            self.examples.prefetch(rngs[index : index + 2])
            yield self.load_batch(rng)

    def load_class_labels(self, rng: PerExampleRng) -> np.ndarray:
        """Return the class labels that `rng` indexes, after label dropout, without reading the data."""
        host_rng = replace(rng, device=CPU)
        labels = cast(LabelledExamples, self.examples).get_conditions(host_rng)
        is_dropped = host_rng.sample_label_dropout(self.recipe.label_dropout)
        return cast(Tensor, apply_null_conditions(self.model.backbone, labels, is_dropped)).numpy()

    def split_microbatches(self, indices: range, max_size: int) -> list[PerExampleRng]:
        """Return this process's shard of `indices`, in microbatches of at most `max_size`.

        FSDP2 needs every process to make the same calls, so the last shards may be padded past the end.
        """
        count = math.ceil(len(indices) / self.world.size)
        shard = PerExampleRng(self.recipe.seed, indices.start + self.world.rank * count, count, self.device)
        return list(shard.split(compute_split_size(count, max_size)))
