"""Heun's rule: second order, with two velocities per step."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from wtaflow.sampling.solvers import InitialValueProblem


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return 2 * steps - 1


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step. The last step is Euler's, as in JiT and REPA."""
    x = problem.start
    times = problem.flow.get_sampling_times(problem.settings.steps)
    for step, (t, t_next) in enumerate(pairwise(times)):
        velocity = problem.get_clipped_field(step, t)
        v = velocity(x, t)
        if step < len(times) - 2:
            v = (v + velocity(x + (t_next - t) * v, t_next)) / 2
        x = x + (t_next - t) * v
        yield x
