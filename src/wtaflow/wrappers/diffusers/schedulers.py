"""From a diffusers scheduler, or its config, to the `Flow` that trains and samples as it does."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wtaflow.core.discrete_diffusion import MIN_ALPHA_CUMPROD, DiscreteDiffusion
from wtaflow.core.edm import EDM
from wtaflow.core.flow import Flow, Prediction
from wtaflow.core.timestep_grids import Grid
from wtaflow.errors import WtaflowError, get_first_line, import_extra, require
from wtaflow.wrappers.diffusers.pipelines import get_patch_size
from wtaflow.wrappers.diffusers.scheduler_config import Scheduler as Scheduler
from wtaflow.wrappers.diffusers.scheduler_config import SchedulerConfig, read_scheduler
from wtaflow.wrappers.diffusers.specs import get_diffusers_class_name, get_network_spec, is_flow_network

DISCRETE_PREDICTIONS: dict[str, Prediction] = {"epsilon": "noise", "v_prediction": "v", "sample": "data"}
EDM_PREDICTIONS: dict[str, Prediction] = {"epsilon": "raw", "v_prediction": "v"}
BETA_FIELDS = "num_train_timesteps beta_start beta_end beta_schedule trained_betas rescale_betas_zero_snr"
GRIDS: dict[Grid, tuple[str, ...]] = {
    "ddpm": ("DDPM", "PNDM"),
    "ddim": ("DDIM",),
    "euler": ("Euler", "Heun", "LMS", "KDPM2", "DPMSolverSDE"),
    "dpm": ("DPMSolver", "DEIS", "UniPC", "SASolver"),
}
"""The prefixes of the class names that use each grid. The first match counts."""
SOLVERS = {
    "euler": ("DDPM", "DDIM", "Euler", "EDMEuler", "FlowMatchEuler"),
    "heun": ("FlowMatchHeun",),
    "plms": ("PNDM",),
    "dpm": ("DPMSolverMultistep", "EDMDPMSolverMultistep"),
}
"""The prefixes of the class names whose deterministic step each solver reproduces."""
FIXED_GRID_FIELDS = {
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "interpolation_type": "linear",
}
"""Fields of which only one value is implemented."""


def build_flow(
    network: Any, scheduler: Scheduler, shape: tuple[int, ...], *, for_training: bool = False
) -> Flow:
    """Return the flow of any module that was trained with `scheduler`, for examples of `shape`.

    With `for_training`, the scheduler itself will sample, so no sampling field is rejected.

    Raises:
        WtaflowError: If the scheduler is of an unknown class or not the kind that the network needs, or has
            a field that is unknown or not implemented.
    """
    config = read_scheduler(scheduler)
    name = config.class_name
    fields = config.fields
    require(
        not config.unknown_fields,
        f"The {name} config has unknown fields: {', '.join(config.unknown_fields)}. Remove them if they do "
        "not affect the result, or give wrap a Flow, a DiscreteDiffusion or an EDM.",
    )
    _require_values(config, {"timestep_type": "discrete", "invert_sigmas": False})
    if name.startswith("FlowMatch") or fields.get("use_flow_sigmas"):
        flow = build_straight_flow(network, fields, shape)
        fixed = {"use_karras_sigmas": False, "thresholding": False, "final_sigmas_type": "zero"}
        fixed |= {"prediction_type": "flow_prediction"}
    else:
        require(
            not is_flow_network(network),
            f"{name} is not set up for flow matching, so this is not a flow model.",
        )
        flow, fixed = (_build_edm(fields), {}) if name.startswith("EDM") else _build_discrete_flow(config)
    if not for_training:
        _require_values(config, FIXED_GRID_FIELDS | fixed)
    return replace(flow, solver=_get_solver(config))


def build_straight_flow(network: Any, config: Mapping[str, Any], shape: tuple[int, ...]) -> Flow:
    """Return diffusers' flow, with the shift that a scheduler's config gives for examples of `shape`."""
    time_scale = config.get("num_train_timesteps", 1000)
    if get_diffusers_class_name(network):
        time_scale *= network.config.get("timestep_scale", 1)
        time_scale = time_scale / 1000 if get_network_spec(network).takes_sigma else time_scale
    shift = _compute_shift(network, config, shape)
    terminal = config.get("shift_terminal")
    return Flow(
        noise_at=1,
        time_scale=time_scale,
        logit_normal=(0.0, 1.0),
        shift=shift,
        last_call_time=1 - terminal if terminal else None,
    )


def _describe_mismatches(config: SchedulerConfig, expected: Mapping[str, Any]) -> str:
    """Return "name=value" for each field that the scheduler has with another value than `expected`."""
    return ", ".join(
        f"{name}={config.fields[name]!r}"
        for name, value in expected.items()
        if config.fields.get(name, value) != value
    )


def _require_values(config: SchedulerConfig, expected: Mapping[str, Any]) -> None:
    mismatches = _describe_mismatches(config, expected)
    require(
        not mismatches,
        f"wtaflow does not implement {config.class_name} with {mismatches}. If the network does not depend "
        "on that, give a scheduler without it.",
    )


def _get_solver(config: SchedulerConfig) -> str:
    """The solver that reproduces the scheduler or, if none does, the class and fields that prevent it."""
    fields = config.fields
    solver = next(
        (name for name, prefixes in SOLVERS.items() if config.class_name.startswith(prefixes)), None
    )
    if solver is None or config.override:
        return config.override or config.class_name
    expected: dict[str, Any] = {"algorithm_type": "dpmsolver++", "stochastic_sampling": False}
    if solver == "plms":
        expected |= {"skip_prk_steps": True, "timestep_spacing": "leading"}
    elif fields.get("solver_order") == 1:
        solver = "euler"
    elif solver == "dpm":
        expected |= {"solver_order": 2, "solver_type": "midpoint"}
        if fields["final_sigmas_type"] != "zero":  # Otherwise the last step is always first order.
            expected |= {"lower_order_final": True, "euler_at_final": False}
    mismatches = _describe_mismatches(config, expected)
    return f"{config.class_name} with {mismatches}" if mismatches else solver


def _build_discrete_flow(config: SchedulerConfig) -> tuple[DiscreteDiffusion, dict[str, Any]]:
    """The flow, and the values that further fields must have for it to sample as the scheduler does."""
    fields = config.fields
    grid = next(name for name, prefixes in GRIDS.items() if config.class_name.startswith(prefixes))
    levels = _get_alphas_cumprod(fields)
    if grid in ("euler", "dpm") and fields.get("rescale_betas_zero_snr"):
        levels[-1] = MIN_ALPHA_CUMPROD
    spacing = fields.get("timestep_spacing", "linspace")
    is_karras = bool(fields.get("use_karras_sigmas"))
    fixed: dict[str, Any] = {"sigma_min": None, "sigma_max": None} if is_karras else {}
    if grid == "dpm" and fields["beta_schedule"] == "squaredcos_cap_v2":
        fixed["use_karras_sigmas"] = False  # diffusers then truncates the timesteps, and not the sigmas.
    if spacing == "trailing":
        fixed["lambda_min_clipped"] = -math.inf
    # λ = ln(α ÷ σ), so this is the minimum ᾱ that `lambda_min_clipped` admits.
    min_level = (1 + math.tanh(fields.get("lambda_min_clipped", -math.inf))) / 2
    usable_count = int((levels >= min_level).sum())
    flow = DiscreteDiffusion(
        prediction=_get_prediction(fields, DISCRETE_PREDICTIONS),
        alphas_cumprod=levels.tolist(),
        spacing=spacing,
        steps_offset=fields.get("steps_offset", 0),
        first_timestep=None if is_karras or usable_count == len(levels) else usable_count - 1,
        ends_clean=fields.get("set_alpha_to_one", fields.get("final_sigmas_type", "zero") == "zero"),
        grid="ddpm" if grid == "ddim" and spacing == "leading" else grid,  # With leading, they agree.
        karras_sigmas=is_karras,
        **_get_clipping(fields),
    )
    return flow, fixed


def _get_alphas_cumprod(fields: Mapping[str, Any]) -> np.ndarray:
    ddpm_class = import_extra("diffusers", "vae").DDPMScheduler  # It has every schedule of betas.
    try:
        ddpm = ddpm_class(**{name: fields[name] for name in BETA_FIELDS.split() if name in fields})
    except NotImplementedError as error:
        raise WtaflowError(f"The scheduler's betas are unknown: {get_first_line(error)}") from error
    return np.array(ddpm.alphas_cumprod.tolist())


def _get_clipping(fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("thresholding"):
        return {
            "threshold_quantile": fields["dynamic_thresholding_ratio"],
            "threshold_max": fields["sample_max_value"],
        }
    return {"clip_range": fields["clip_sample_range"]} if fields.get("clip_sample") else {}


def _build_edm(fields: Mapping[str, Any]) -> EDM:
    return EDM(
        prediction=_get_prediction(fields, EDM_PREDICTIONS),
        scales_inputs=True,
        spacing=fields["sigma_schedule"],
        ends_clean=fields["final_sigmas_type"] == "zero",
        **{name: fields[name] for name in ("sigma_data", "sigma_min", "sigma_max", "rho")},
        **_get_clipping(fields),
    )


def _get_prediction(config: Mapping[str, Any], known: Mapping[str, Prediction]) -> Prediction:
    name = config.get("prediction_type", "epsilon")
    require(name in known, f"The scheduler's prediction_type must be one of {tuple(known)}, not {name!r}.")
    return known[name]


def _compute_shift(network: Any, config: Mapping[str, Any], shape: tuple[int, ...]) -> float:
    if not config.get("use_dynamic_shifting"):
        return config["flow_shift"] if config.get("use_flow_sigmas") else config.get("shift", 1.0)
    require(
        is_flow_network(network),
        "This scheduler's shift depends on a count of tokens that wtaflow cannot compute for this network. "
        "Give flow=wtaflow.Flow(noise_at=1, time_scale=1000, shift=...).",
    )
    tokens = math.prod(shape[1:]) // get_patch_size(network) ** 2
    if get_diffusers_class_name(network) == "Flux2Transformer2DModel":  # Its pipeline has a rule of its own.
        flux2 = import_extra("diffusers.pipelines.flux2.pipeline_flux2", "adapters")
        mu = flux2.compute_empirical_mu(tokens, 50)
    else:
        base_length = config["base_image_seq_len"]
        fraction = (tokens - base_length) / (config["max_image_seq_len"] - base_length)
        mu = config["base_shift"] + fraction * (config["max_shift"] - config["base_shift"])
    return mu if config.get("time_shift_type") == "linear" else math.exp(mu)
