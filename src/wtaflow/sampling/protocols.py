"""The published sampling protocols, by name. Each family's time grid comes with its Flow."""

from collections.abc import Mapping
from typing import Any, get_args

from torch import nn

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.config import SamplingConfig, SolverName
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.errors import require
from wtaflow.sampling.guidance import SELF_GUIDES, Guide

PROTOCOLS: dict[str, dict[str, Any]] = {
    "controlled": {"solver": "euler", "steps": 50, "time_shift": 1},
    "sit": {"solver": "sde", "steps": 250},
    "sit-cfg3": {"solver": "sde", "steps": 250, "guided_channels": 3},
    "repa": {"solver": "sde", "steps": 250, "guidance_window": (0.3, 1), "window_rule": "step-start"},
    "jit": {"solver": "heun", "steps": 50, "guidance_window": (0.1, 1), "window_rule": "open"},
    "rae": {"solver": "euler", "steps": 49},  # Its "50 steps" are 50 grid points.
    "raev2": {"solver": "euler", "steps": 50, "guide": "internal", "guidance_window": (0, 0.9)},
}


def apply_protocol(
    model: FlowModel,
    protocol: str | None,
    guide: ModelSource | None,
    options: Mapping[str, Any],
    *,
    varies_point: bool = False,
) -> tuple[ModelSource, dict[str, Any]]:
    """Return the guide and the sampling options: the caller's, else the protocol's, else the model's own.

    With `varies_point`, the model's own λ and γ are left out, as the job sweeps over them.

    Raises:
        WtaflowError: If there is no protocol of that name, or no solver is named and the scheduler's own
            is not implemented.
    """
    require(
        protocol is None or protocol in PROTOCOLS,
        f"There is no protocol '{protocol}'. The protocols are {', '.join(PROTOCOLS)}.",
    )
    swept_names = ("code_scale", "guidance") if varies_point else ()
    stored_options = {name: value for name, value in model.sampling.items() if name not in swept_names}
    merged_options = {"guide": "cfg", **stored_options, **PROTOCOLS.get(protocol or "", {}), **options}
    merged_options = _add_flow_defaults(model.flow, merged_options)
    default_guide = merged_options.pop("guide")
    return (default_guide if guide is None else guide), merged_options


def _add_flow_defaults(flow: Flow, options: dict[str, Any]) -> dict[str, Any]:
    """Add the scheduler's own solver, and fewer default steps if it has too few timesteps."""
    require(
        "solver" in options or flow.solver in get_args(SolverName),
        f"wtaflow does not implement the solver of this model's scheduler, {flow.solver}. "
        f"Set solver to one of {', '.join(get_args(SolverName))}.",
    )
    defaults: dict[str, Any] = {}
    if flow.solver != SamplingConfig.solver:
        defaults["solver"] = flow.solver
    if flow.max_steps < SamplingConfig.steps:
        defaults["steps"] = flow.max_steps
    return defaults | options


def resolve_guide(guide: ModelSource, module: nn.Module | str | None = None) -> Guide:
    """Return "cfg" or "internal" unchanged, and load anything else as a guide model, around `module`."""
    return guide if isinstance(guide, str) and guide in SELF_GUIDES else ensure_model_loaded(guide, module)
