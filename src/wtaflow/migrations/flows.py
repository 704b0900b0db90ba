"""Resuming runs from before model format 4, when most of a scheduler's sampling fields were dropped."""

import copy
import json
from dataclasses import fields, replace
from pathlib import Path

from wtaflow.checkpoints.model_directory import build_flow, compute_model_fingerprint, read_config
from wtaflow.checkpoints.run_directory import RUN_FORMAT, RunDirectory
from wtaflow.core.discrete_diffusion import MIN_ALPHA_CUMPROD, DiscreteDiffusion
from wtaflow.core.flow import Flow
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import CONFIG_NAME, MODEL_FORMAT

VERSION_4_FIELDS = (
    "solver",
    "last_call_time",
    "clip_range",
    "threshold_quantile",
    "threshold_max",
    "grid",
    "karras_sigmas",
)


def list_version_3_flows(flow: Flow) -> list[Flow]:
    """Return the flows that version 3 may have made of the scheduler that now gives `flow`."""
    defaults = {field.name: field.default for field in fields(flow) if field.name in VERSION_4_FIELDS}
    base_flow = replace(flow, **defaults)  # type: ignore[arg-type]
    if not (isinstance(base_flow, DiscreteDiffusion) and isinstance(flow, DiscreteDiffusion)):
        return [base_flow]
    # It read every class as DDIM: by `set_alpha_to_one`, and with "leading" as the default spacing.
    spacings = {flow.spacing}
    if flow.grid in ("euler", "dpm"):
        spacings.add("leading")
        *levels, last = flow.alphas_cumprod
        last = 0.0 if last == MIN_ALPHA_CUMPROD and flow.prediction != "noise" else last
        base_flow = replace(base_flow, alphas_cumprod=(*levels, last), first_timestep=None)
    return [
        replace(base_flow, spacing=spacing, ends_clean=ends_clean)
        for spacing in spacings
        for ends_clean in (True, False)
    ]


def replace_flow(model: FlowModel, flow: Flow) -> FlowModel:
    """Return a model with `flow` that shares the weights of `model`."""
    model = copy.copy(model)
    model.flow = flow
    return model


def read_version_3_student(teacher_flow: Flow, run: RunDirectory) -> tuple[Flow, bool] | None:
    """Return the flow of the student in `run` and whether it has codes, if version 3 would have made it.

    Such a student kept its teacher's prediction type and untrained codes.
    """
    if not (RUN_FORMAT.is_format_of(run.manifest) and (step := run.find_latest_valid_step([]))):
        return None
    config = read_config(run.get_checkpoint_path(step))
    stored = build_flow(**config["flow"])
    expected = [
        replace(flow.build_student_flow(), prediction=flow.prediction)
        for flow in list_version_3_flows(teacher_flow)
    ]
    return (stored, bool(config["codes"])) if stored in expected else None


def compute_version_3_fingerprint(model: FlowModel, checkpoint: Path) -> str:
    """Return the fingerprint that `model` had in the release that wrote `checkpoint`."""
    if (
        MODEL_FORMAT.is_format_of(checkpoint / CONFIG_NAME)
        and json.loads((checkpoint / CONFIG_NAME).read_bytes())["version"] <= 3
    ):
        stored = build_flow(**read_config(checkpoint)["flow"])
        for flow in list_version_3_flows(model.flow):
            if stored in (flow, replace(flow, logit_normal=None)):  # The second is times="uniform".
                return compute_model_fingerprint(replace_flow(model, flow))
    return compute_model_fingerprint(model)
