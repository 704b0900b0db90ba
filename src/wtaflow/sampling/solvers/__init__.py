"""Solvers, which turn noise into samples independently of the network.

A solver is a module that is named after its entry in `SolverName`, and defines `solve` and `calls`.
"""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, cast

from torch import Tensor

from wtaflow.config import SamplingConfig
from wtaflow.core.diffusion import Diffusion
from wtaflow.core.flow import Flow

Velocity = Callable[[Tensor, float], Tensor]
"""From a batch of states and their time, to their guided velocity."""


@dataclass(frozen=True)
class InitialValueProblem:
    """What a solver integrates, from t = 0 (noise) towards t = 1 (data).

    Attributes:
        start: The batch of states at t = 0.
        get_field: `get_field(i, t)` is the velocity for step i, which starts at t. So a code may change
            between steps, and never inside one. It is not clipped.
        is_discontinuous: `is_discontinuous(s, t)` says whether the field changes abruptly between steps that
            start at s and t, because guidance is switched on or off, or a new code is drawn.
        draw_noise: `draw_noise(i)` is new noise like `start` for step i.
        flow: The flow, which defines the time grid.
        settings: The number of steps, and any settings of the solver's own.
    """

    start: Tensor
    get_field: Callable[[int, float], Velocity]
    is_discontinuous: Callable[[float, float], bool]
    draw_noise: Callable[[int], Tensor]
    flow: Flow
    settings: SamplingConfig

    def clip_velocity(self, v: Tensor, x: Tensor, t: float) -> Tensor:
        """Return the velocity from `x` to the data that `v` predicts, after the flow's clipping."""
        if not (isinstance(self.flow, Diffusion) and self.flow.clips_data):
            return v
        return (self.flow.clip_data(x + (1 - t) * v) - x) / (1 - t)

    def get_clipped_field(self, step: int, start: float) -> Velocity:
        """Return `get_field(step, start)`, followed by `clip_velocity`."""
        field = self.get_field(step, start)
        return lambda x, t: self.clip_velocity(field(x, t), x, t)


class Solver(Protocol):
    """What a solver's module defines."""

    def solve(self, problem: InitialValueProblem) -> Iterator[Tensor]:
        """Yield the batch's state after each step."""

    def count_evaluations(self, steps: int) -> int:
        """Return the number of velocity evaluations in `steps` steps."""


def find_solver(name: str) -> Solver:
    """Return the solver that the `solver` setting names."""
    return cast(Solver, importlib.import_module(f"{__name__}.{name}"))
