"""Collective operations over the processes of a torchrun job, which also work in a single process."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from wtaflow.errors import WtaflowError

T = TypeVar("T")
P = ParamSpec("P")
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""The timeout of the default group, which carries GPU tensors, so that a hung rank ends the job."""
HOST_TIMEOUT = timedelta(hours=24)
"""The timeout of the host group, where the other ranks wait while rank 0 reads a reference or saves."""


@dataclass(frozen=True)
class World:
    """This process's `rank` among the `size` processes of a job. All must make each collective call."""

    rank: int = 0
    size: int = 1
    host_group: Callable[[], Any] = lambda: None
    """A weak reference to the group that carries Python objects and CPU tensors."""

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which reads and writes files for all ranks."""
        return self.rank == 0

    def get_local_range(self, count: int) -> range:
        """Return this rank's contiguous part of range(count). Parts are in rank order, unpadded."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather_objects(self, value: T) -> list[T]:
        """Return every process's `value` on the main one, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, group=self.host_group())
        return values

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Return the `rows` of all ranks, concatenated in rank order, on every rank."""
        if self.size == 1:
            return rows
        parts = self.gather_objects(rows.cpu())
        return self.run_on_main(lambda: torch.cat(parts)).to(rows.device)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the processes, in place, and return them."""
        if self.size > 1:
            dist.all_reduce(values, group=self.host_group() if values.is_cpu else None)
        return values

    def barrier(self) -> None:
        """Wait until every process has made this call. It must follow any long work of only some ranks."""
        self.all_reduce_sum(torch.zeros(1))

    def run_on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its result, `WtaflowError` or `OSError` to every rank."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = function()
            except (WtaflowError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self.host_group())
        if isinstance(outcome[0], WtaflowError | OSError):
            raise outcome[0]
        return outcome[0]


_world = World()
_has_failed = False


def init_distributed() -> World:
    """Return this process's `World`. Under torchrun or srun, the first call initializes the groups."""
    global _world
    if not dist.is_available() or (int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_initialized()):
        return World()
    if not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=COLLECTIVE_TIMEOUT)
        atexit.register(_destroy_default_group)
    if _world.host_group() is None:
        # A gloo thread that frees its last tensor while Python shuts down aborts the process. A group's
        # threads end with its last reference, and PyTorch keeps the default group's forever.
        group = weakref.ref(dist.new_group(backend="gloo", timeout=HOST_TIMEOUT))
        atexit.register(_destroy_group, group)
        _world = World(dist.get_rank(), dist.get_world_size(), group)
    return _world


def track_rank_failure(job: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that all ranks run together, so that a rank on which it fails exits at once."""

    @functools.wraps(job)
    def run_job(*args: P.args, **kwargs: P.kwargs) -> T:
        global _has_failed
        _has_failed = True  # Until it returns.
        result = job(*args, **kwargs)
        _has_failed = False
        return result

    return run_job


def _destroy_default_group() -> None:
    """Skip this after a failure: NCCL's shutdown waits for ranks that may be blocked in a collective.

    torchrun ends them only when this process exits.
    """
    if not _has_failed and getattr(sys, "last_value", None) is None:
        _destroy_group(lambda: dist.group.WORLD)


def _destroy_group(group: Callable[[], Any]) -> None:
    if dist.is_initialized() and group() is not None:  # The user's program may have destroyed it.
        dist.destroy_process_group(group())
