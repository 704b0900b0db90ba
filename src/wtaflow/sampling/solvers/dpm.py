"""DPM-Solver++(2M) (Lu et al., 2022, Algorithm 2): second order, with one velocity per step."""

import math
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from wtaflow.sampling.solvers import InitialValueProblem

MIN_STEPS_FOR_SECOND_ORDER_FINAL = 15
"""With fewer steps the last step is first order, as under diffusers' `lower_order_final`."""


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return steps


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step.

    Each step extrapolates the last two predictions of the data to its midpoint in log SNR. It is first
    order where either end has an infinite log SNR, or where the field is discontinuous.
    """
    steps = problem.settings.steps
    x = problem.start
    times = problem.flow.get_sampling_times(steps)
    previous_data = x
    for step, (t, t_next) in enumerate(pairwise(times)):
        data = estimate = problem.flow.clip_data(x + (1 - t) * problem.get_field(step, t)(x, t))
        t_previous = times[step - 1] if step else 0.0
        is_short_final = step == steps - 1 and steps < MIN_STEPS_FOR_SECOND_ORDER_FINAL
        if (
            0 < t_previous < t
            and t_next < 1
            and not is_short_final
            and not problem.is_discontinuous(t_previous, t)
        ):
            step_ratio = (_compute_logit(t_next) - _compute_logit(t)) / (
                _compute_logit(t) - _compute_logit(t_previous)
            )
            estimate = data + step_ratio / 2 * (data - previous_data)
        x = estimate + (1 - t_next) / (1 - t) * (x - estimate)
        previous_data = data
        yield x


def _compute_logit(t: float) -> float:
    return math.log(t / (1 - t))
