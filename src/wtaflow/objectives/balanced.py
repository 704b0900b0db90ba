"""Balanced competition: a pool of examples shares its candidates, and each candidate wins exactly once.

It is minibatch optimal transport within a class, with a model-aware cost, and is not in the paper. There
each example selects the best of its own K codes, which costs K passes and increases the weight of rare
modes. Here a candidate is a noise and a code, it needs one pass, and the winners follow the sampling prior.
"""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from wtaflow.config import SelectionConfig
from wtaflow.core.model import FlowModel
from wtaflow.objectives.batch import Batch, BatchLoader
from wtaflow.objectives.matching import Assignment, has_classes, split_pool, start_matching
from wtaflow.objectives.strategy import SelectionResult, Strategy
from wtaflow.objectives.targets import MAX_AUDIT_CANDIDATES
from wtaflow.runtime import linears
from wtaflow.runtime.modules import use_eval_mode
from wtaflow.runtime.randomness import PerExampleRng

DEFAULT_POOL_SIZE_PER_CLASS = 256
MAX_DEFAULT_POOL_SIZE = 65_536
MAX_PENDING_ASSIGNMENTS = 2
"""Each holds its distance matrices in host memory."""


class BalancedStrategy(Strategy):
    """Matches a whole pool before its first step, and keeps only the index of each example's candidate."""

    def __init__(self, config: SelectionConfig, seed: int) -> None:
        super().__init__(config, seed)
        self._pool_start = 0
        self._sources = np.empty(0, np.int64)
        """For each example of the pool, the index of its candidate in the data order."""
        self._match_gain = math.nan

    def count_forward_passes(self, candidates: int) -> float:
        return 1

    def describe_objective(self, candidates: int) -> str:
        return "balanced competition (wtaflow's objective)" + ("" if candidates else ", without codes")

    def plan_step(self, loader: BatchLoader, indices: range, chunk_size: int) -> None:
        if indices.start < self._pool_start + len(self._sources):
            return
        world = loader.world
        pool_size = self._compute_pool_size(loader.model, len(indices))
        pool = PerExampleRng(loader.recipe.seed, indices.start, pool_size, loader.device)
        example = loader.load_batch(replace(pool, count=1))
        classes = np.zeros(pool_size, np.int64)
        if has_classes(example.labels):
            classes = loader.load_class_labels(pool)
        groups = split_pool(classes, example)
        # Under FSDP2 every process must make the same calls, so groups are padded and repeated.
        padded_count = math.ceil(len(groups) / world.size) * world.size
        local_groups = [groups[index % len(groups)] for index in range(world.rank, padded_count, world.size)]
        rngs = [pool.select_examples(pool.start + np.resize(rows, len(groups[0]))) for rows in local_groups]
        batches = zip(loader.iterate_batches(rngs), (classes[rows] for rows in local_groups), strict=True)
        by_rank = world.gather_objects(_match_groups(loader.model, batches, chunk_size))
        assignments = world.run_on_main(lambda: list(chain.from_iterable(zip(*by_rank, strict=True))))
        self._pool_start = pool.start
        self._sources = pool.start + self._merge_assignments(groups, assignments[: len(groups)])

    def select_winners(self, model: FlowModel, batch: Batch, chunk_size: int) -> SelectionResult:
        if not len(self._sources):  # In `wta_loss`, the batch is the pool.
            return _select_first_candidates(model, self._match_batch(model, batch, chunk_size))
        # A process's shard may be padded past the end of the pool. Those rows have no effect.
        sources = self._sources.take(batch.rng.get_indices() - self._pool_start, mode="clip")
        return _select_first_candidates(model, batch.replace_candidates(batch.rng.select_examples(sources)))

    def compute_diagnostics(
        self, model: FlowModel, batch: Batch, winners: SelectionResult, chunk_size: int
    ) -> dict[str, Tensor]:
        metrics = {
            "winner_loss": winners.compute_losses(model),
            "mean_loss": _select_first_candidates(model, batch).compute_losses(model),
        }
        return metrics | (
            {} if winners.code is None else {"base_loss": winners.targets.compute_losses(model, None)}
        )

    def compute_validation_losses(self, model: FlowModel, batch: Batch, chunk_size: int) -> Tensor:
        # Training also adapts the model to matched noise, so its loss on one random noise rises.
        rngs = (replace(batch.rng, seed=batch.rng.seed + index) for index in range(MAX_AUDIT_CANDIDATES))
        candidates = (_select_first_candidates(model, batch.replace_candidates(rng)) for rng in rngs)
        return torch.stack([candidate.compute_losses(model) for candidate in candidates]).amin(0)

    def get_metrics(self) -> dict[str, float]:
        return {"match_gain": self._match_gain} if math.isfinite(self._match_gain) else {}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "first": torch.tensor(self._pool_start),
            "sources": torch.tensor(self._sources),
            "gain": torch.tensor(self._match_gain, dtype=torch.float64),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._pool_start = int(state["first"])
        self._sources = state["sources"].numpy().copy()
        self._match_gain = float(state["gain"])

    def _compute_pool_size(self, model: FlowModel, batch_size: int) -> int:
        default_size = min(
            DEFAULT_POOL_SIZE_PER_CLASS * max(1, model.backbone.num_classes), MAX_DEFAULT_POOL_SIZE
        )
        return math.ceil((self.config.pool or default_size) / batch_size) * batch_size

    def _match_batch(self, model: FlowModel, batch: Batch, chunk_size: int) -> Batch:
        classes = np.zeros(len(batch.data), np.int64)
        if has_classes(batch.labels):
            classes = cast(Tensor, batch.labels).numpy(force=True)
        groups = split_pool(classes, batch)
        batches = ((batch.select_rows(rows), classes[rows]) for rows in groups)
        assignments = _match_groups(model, batches, chunk_size)
        assigned = batch.select_rows(self._merge_assignments(groups, assignments))
        return replace(batch, noise=assigned.noise, codes=assigned.codes)

    def _merge_assignments(self, groups: list[np.ndarray], assignments: list[Assignment]) -> np.ndarray:
        """Return the sources of the whole pool, and record its `match_gain`."""
        sources = np.empty(sum(map(len, groups)), np.int64)
        for rows, assignment in zip(groups, assignments, strict=True):
            sources[rows] = rows[assignment.sources]
        initial = sum(float(assignment.initial_distance) for assignment in assignments)
        matched = sum(float(assignment.matched_distance) for assignment in assignments)
        self._match_gain = 1 - matched / initial if initial else math.nan
        return sources


def _select_first_candidates(model: FlowModel, batch: Batch) -> SelectionResult:
    return SelectionResult(
        batch.compute_targets(model.flow), None if batch.codes is None else batch.codes[:, 0]
    )


def _match_groups(
    model: FlowModel, groups: Iterable[tuple[Batch, np.ndarray]], chunk_size: int
) -> list[Assignment]:
    """Solve each group's assignment in a thread, while the device computes the next group's distances."""
    futures = []
    with (
        ThreadPoolExecutor(1) as executor,
        use_eval_mode(model),
        linears.substitute_weights(model, linears.freeze_linear_weights(model)),
    ):
        for batch, classes in groups:
            futures.append(executor.submit(start_matching(model, batch, classes, chunk_size)))
            if len(futures) > MAX_PENDING_ASSIGNMENTS:
                futures[-1 - MAX_PENDING_ASSIGNMENTS].result()
    return [future.result() for future in futures]


STRATEGY = BalancedStrategy
