"""Reading a diffusers scheduler's config: its class, and the fields that this class uses."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wtaflow.errors import WtaflowError, import_extra, require

Scheduler = Any
"""One of diffusers' schedulers, or its config."""

CLASS_NAME = "_class_name"
_CLASS_PREFIXES = """
    DDPM DDIM DDPMParallel DDIMParallel PNDM EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete
    KDPM2Discrete KDPM2AncestralDiscrete DPMSolverMultistep DPMSolverSinglestep DPMSolverSDE DEISMultistep
    UniPCMultistep SASolver EDMEuler EDMDPMSolverMultistep FlowMatchEulerDiscrete FlowMatchHeunDiscrete
    FlowMatchLCM
"""
SCHEDULER_CLASSES = tuple(f"{prefix}Scheduler" for prefix in _CLASS_PREFIXES.split())
"""The classes whose training convention is known. A config without a class gets the first that fits."""
IDENTIFYING_FIELDS = ("shift", "sigma_schedule", "beta_schedule", "trained_betas")
_FIELD_GROUPS = {
    "honoured, or rejected by value": """
        num_train_timesteps beta_start beta_end beta_schedule trained_betas rescale_betas_zero_snr
        prediction_type timestep_spacing steps_offset set_alpha_to_one final_sigmas_type lambda_min_clipped
        clip_sample clip_sample_range thresholding dynamic_thresholding_ratio sample_max_value
        use_karras_sigmas use_exponential_sigmas use_beta_sigmas use_lu_lambdas interpolation_type
        timestep_type sigma_min sigma_max sigma_data sigma_schedule rho
        shift flow_shift use_flow_sigmas use_dynamic_shifting base_shift max_shift base_image_seq_len
        max_image_seq_len time_shift_type shift_terminal invert_sigmas stochastic_sampling
        solver_order solver_type algorithm_type lower_order_final euler_at_final skip_prk_steps
    """,
    "of solvers that are rejected as a whole": """
        predict_x0 disable_corrector solver_p predictor_order corrector_order tau_func noise_sampler_seed
        scale_factors upscale_mode
    """,
    "of DDPM's ancestral noise, which DDIM does not draw": "variance_type",
    "left in released configs, and read by no known class": """
        tensor_format timestep_values original_inference_steps timestep_scaling
    """,
}
KNOWN_FIELDS = frozenset(name for group in _FIELD_GROUPS.values() for name in group.split())
SAMPLING_METHODS = ("step", "set_timesteps", "scale_model_input")


@dataclass(frozen=True)
class SchedulerConfig:
    """A scheduler as data.

    Attributes:
        class_name: The diffusers class that it is, or derives from.
        fields: Every argument of that class. A config may hold others, which diffusers ignores.
        unknown_fields: The config's keys that are not in `KNOWN_FIELDS`.
        override: Any sampling method that a subclass replaces, as "Class.method".
    """

    class_name: str
    fields: Mapping[str, Any]
    unknown_fields: tuple[str, ...]
    override: str | None


def read_scheduler(scheduler: Scheduler) -> SchedulerConfig:
    """Return the class and fields of a scheduler or of its config.

    Raises:
        WtaflowError: If the class is unknown, or cannot be identified.
    """
    config = scheduler if isinstance(scheduler, Mapping) else scheduler.config
    keys = [key for key in config if not key.startswith("_")]
    override = None
    if isinstance(scheduler, Mapping):
        class_name = config.get(CLASS_NAME) or _identify_class(keys)
    else:
        own_class = type(scheduler)
        base = next((cls for cls in own_class.__mro__ if cls.__module__.startswith("diffusers.")), own_class)
        class_name = base.__name__
        for method in SAMPLING_METHODS:
            if getattr(own_class, method, None) is not getattr(base, method, None):
                override = f"{own_class.__name__}.{method}"
    defaults = _get_defaults(class_name) if class_name in SCHEDULER_CLASSES else {}
    require(
        defaults,
        f"wtaflow does not know how a network with this {class_name} was trained. It knows flow matching, "
        "DDPM's discrete timesteps and EDM's sigmas.",
    )
    fields = {name: config.get(name, default) for name, default in defaults.items()}
    return SchedulerConfig(class_name, fields, tuple(sorted({*keys, *fields} - KNOWN_FIELDS)), override)


def _get_defaults(class_name: str) -> dict[str, Any]:
    """The constructor's arguments. diffusers' placeholder for a class with a missing dependency has none."""
    parameters = inspect.signature(getattr(import_extra("diffusers", "vae"), class_name)).parameters
    return {name: value.default for name, value in parameters.items() if value.default is not value.empty}


def _identify_class(keys: list[str]) -> str:
    """The class of a config that was never saved, and so has no `_class_name`."""
    require(
        set(keys) & set(IDENTIFYING_FIELDS),
        f"A scheduler's config needs one of {', '.join([CLASS_NAME, *IDENTIFYING_FIELDS])}.",
    )
    arguments = {name: set(_get_defaults(name)) for name in SCHEDULER_CLASSES}
    # A scheduler's own config lists all its arguments first, then any that `from_config` carried over.
    complete = [name for name, own in arguments.items() if len(own) > 2 and own == set(keys[: len(own)])]
    if complete:
        return max(complete, key=lambda name: len(arguments[name]))
    for name, own in arguments.items():
        if own >= set(keys) & KNOWN_FIELDS:
            return name
    raise WtaflowError(f"No known scheduler has all the fields {', '.join(keys)}. Add {CLASS_NAME}.")
