"""The two-step Adams-Bashforth rule: second order, with one velocity per step."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from wtaflow.sampling.solvers import InitialValueProblem


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return steps


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step.

    Each step extrapolates the last two velocities to its own midpoint. It is Euler's where there is no
    accurate earlier velocity, or where the field is discontinuous. So is the last, which then ends on the
    network's prediction of the data and leaves no noise in the sample.
    """
    x = problem.start
    times = problem.flow.get_sampling_times(problem.settings.steps)
    v_previous = x
    for step, (t, t_next) in enumerate(pairwise(times)):
        v = slope = problem.get_clipped_field(step, t)(x, t)
        t_previous = times[step - 1]
        is_usable = 0 < step < len(times) - 2 and t_previous >= problem.flow.first_accurate_time
        if is_usable and not problem.is_discontinuous(t_previous, t):
            slope = v + (v - v_previous) * ((t_next - t) / (2 * (t - t_previous)))
        x = x + (t_next - t) * slope
        v_previous = v
        yield x
