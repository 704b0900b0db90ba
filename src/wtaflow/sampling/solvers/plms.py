"""The pseudo linear multistep rule (Liu et al., 2022), as in diffusers' PNDM with `skip_prk_steps`."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from wtaflow.sampling.solvers import InitialValueProblem, Velocity

ADAMS_BASHFORTH = ((1,), (3, -1), (23, -16, 5), (55, -59, 37, -9))
"""For each order, the unnormalised weights of the network's outputs, the newest first."""


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return steps + 1 if steps > 1 else 1


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step: an Euler step on a combination of up to four outputs.

    The first step has no earlier output, and averages its own with one at its end.
    """
    flow = problem.flow
    steps = problem.settings.steps
    x = problem.start
    times = flow.get_sampling_times(steps)

    def get_output(field: Velocity, x: Tensor, t: float) -> Tensor:
        return flow.to_output(field(x, t), x, x.new_full(x.shape[:1], t))

    def apply_output(output: Tensor, x: Tensor, t: float, t_next: float) -> Tensor:
        v = flow.to_velocity(output, x, x.new_full(x.shape[:1], t))
        return x + (t_next - t) * problem.clip_velocity(v, x, t)

    history: list[Tensor] = []
    for step, (t, t_next) in enumerate(pairwise(times)):
        field = problem.get_field(step, t)
        if step and problem.is_discontinuous(times[step - 1], t):
            history = []
        history = [get_output(field, x, t), *history[: len(ADAMS_BASHFORTH) - 1]]
        weights = ADAMS_BASHFORTH[len(history) - 1]
        terms = [weight / sum(weights) * output for weight, output in zip(weights, history, strict=True)]
        output = sum(terms[1:], terms[0])
        if step == 0 and steps > 1:
            output = (output + get_output(field, apply_output(output, x, t, t_next), t_next)) / 2
        x = apply_output(output, x, t, t_next)
        yield x
