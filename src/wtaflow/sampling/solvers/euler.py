"""Euler's rule: first order, with one velocity per step."""

import math
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from wtaflow.core.discrete_diffusion import DiscreteDiffusion
from wtaflow.sampling.solvers import InitialValueProblem


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return steps


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step."""
    if isinstance(problem.flow, DiscreteDiffusion) and problem.flow.grid != "dpm":
        yield from _solve_ddim(problem, problem.flow)
        return
    x = problem.start
    times = problem.flow.get_sampling_times(problem.settings.steps)
    for step, (t, t_next) in enumerate(pairwise(times)):
        x = x + (t_next - t) * problem.get_clipped_field(step, t)(x, t)
        yield x


def _solve_ddim(problem: InitialValueProblem, flow: DiscreteDiffusion) -> Iterator[Tensor]:
    """Euler's rule as diffusers' DDIM applies it: the predicted data is clipped, and the noise is not."""
    x = problem.start
    steps = problem.settings.steps
    intervals = zip(pairwise(flow.get_sampling_times(steps)), flow.get_target_times(steps), strict=True)
    for step, ((t, t_next), target) in enumerate(intervals):
        v = problem.get_field(step, t)(x, t)
        if flow.clips_data:
            x = target * flow.clip_data(x + (1 - t) * v) + (1 - target) * (x - t * v)
        else:
            x = x + (target - t) * v
        if target != t_next:  # The network's input is the same, and it is read as being at `t_next`.
            x = x * (math.hypot(t_next, 1 - t_next) / math.hypot(target, 1 - target))
        yield x
