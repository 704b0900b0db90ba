"""SiT's stochastic differential equation, by Euler-Maruyama with the diffusion w(t) = κ(1 − t)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from wtaflow.config import SamplingConfig
from wtaflow.core.diffusion import Diffusion
from wtaflow.core.flow import Flow
from wtaflow.sampling.solvers import InitialValueProblem


def count_evaluations(steps: int) -> int:
    """Return the number of velocity evaluations in `steps` steps."""
    return steps


def solve(problem: InitialValueProblem) -> Iterator[Tensor]:
    """Yield the batch's state after each step. The last step follows the drift and adds no noise."""
    x = problem.start
    settings = problem.settings
    times = _get_times(problem.flow, settings)
    diffusion = settings.sde_diffusion
    for step, (t, t_next) in enumerate(pairwise(times)):
        # v + w·score, with score = (t·v − x)/(1 − t)
        drift = (1 + diffusion * t) * problem.get_clipped_field(step, t)(x, t) - diffusion * x
        x = x + (t_next - t) * drift
        if step < len(times) - 2:
            x = x + math.sqrt(2 * diffusion * (1 - t) * (t_next - t)) * problem.draw_noise(step)
        yield x


def _get_times(flow: Flow, settings: SamplingConfig) -> list[float]:
    if isinstance(flow, Diffusion):  # Its own noise levels decide the last step too.
        return flow.get_sampling_times(settings.steps)
    return [*replace(flow, last_time=1 - settings.sde_last_step).get_sampling_times(settings.steps - 1), 1.0]
