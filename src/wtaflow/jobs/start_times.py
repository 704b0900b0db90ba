"""The values of `first_time` that the search tries for a diffusion model."""

from wtaflow.config import SamplingConfig
from wtaflow.core.diffusion import Diffusion
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.sampling.sampler import get_sampling_flow

SCANNED_START_TIMES = (0.01, 0.02, 0.04, 0.07, 0.11, 0.16, 0.22, 0.3, 0.4, 0.5, 0.6)
"""All are measured, because the score has several local minima in the start time."""
START_TIMES = (0.0, *SCANNED_START_TIMES, 0.7, 0.8, 0.9)
"""The search continues to the outer values while the score falls."""


def can_start_at(flow: Flow, first_time: float | None, steps: int) -> bool:
    """Return whether enough timesteps follow `first_time` for `steps` steps. None is the default start."""
    return steps <= (flow if first_time is None else flow.replace_start_time(first_time)).max_steps


def list_start_times(flow: Flow, steps: int) -> list[float]:
    """Return the `START_TIMES` that fit `steps` and have distinct first timesteps, in ascending order."""
    if not isinstance(flow, Diffusion):
        return []
    by_timestep: dict[float, float] = {}
    for first_time in (*SCANNED_START_TIMES, *START_TIMES):
        if can_start_at(flow, first_time, steps):
            by_timestep.setdefault(flow.replace_start_time(first_time).get_sampling_times(1)[0], first_time)
    return sorted(by_timestep.values())


def translate_start_time(
    first_time: float | None, source: FlowModel, target: FlowModel, steps: int
) -> float | None:
    """Return the `first_time` at which `target` starts where `source` does. A student has its own default."""
    if first_time is not None or not isinstance(source.flow, Diffusion):
        return first_time
    times = _get_default_times(source, steps)
    if can_start_at(target.flow, None, steps) and times == _get_default_times(target, steps):
        return None
    return min(round(times[0], 6), START_TIMES[-1])


def _get_default_times(model: FlowModel, steps: int) -> list[float]:
    return get_sampling_flow(
        model.flow, SamplingConfig(steps=steps), model.backbone.shape
    ).get_sampling_times(steps)
