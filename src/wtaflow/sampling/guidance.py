"""Guidance (Eq. 7), written once for every kind of guide."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wtaflow.config import SamplingConfig
from wtaflow.core.conditioning import (
    Conditions,
    Offsets,
    flatten_to_tensors,
    flatten_with_paths,
    map_conditions,
)
from wtaflow.core.labels import apply_null_conditions
from wtaflow.core.model import FlowModel
from wtaflow.errors import require

Guide = FlowModel | str
"""What supplies v_G: a weaker model, "cfg" for the null label, or "internal" for the early head."""

SELF_GUIDES = ("cfg", "internal")
TIME_TOLERANCE = 1e-6  # A float32 grid time must count as inside a window that ends on it.


def check_guide(model: FlowModel, guide: Guide, shares_code: bool) -> None:
    """Raise a WtaflowError unless `guide` can guide `model`, taking the model's code if `shares_code`."""
    if not isinstance(guide, FlowModel):
        has_null_label = model.backbone.null_label is not None or model.backbone.null_conditions
        require(
            guide != "cfg" or has_null_label,
            "This model has no null label for CFG. Set guide to a weaker model.",
        )
        return
    backbone = model.backbone
    guide_backbone = guide.backbone
    require(
        guide_backbone.accepts_shape(backbone.shape),
        f"The guide works on {guide_backbone.shape}, and the model on {backbone.shape}.",
    )
    names = (model.class_names, guide.class_names)
    require(
        backbone.num_classes == guide_backbone.num_classes and (None in names or names[0] == names[1]),
        "The guide's classes are not the model's. Train a guide on the same classes, or use CFG.",
    )
    require(
        not shares_code or guide.code_dim == model.code_dim,
        f"With guide_shares_code, the guide needs codes of dimension {model.code_dim}, not {guide.code_dim}.",
    )


def apply_guidance(v: Tensor, v_guide: Tensor, guidance: float, channels: int | None = None) -> Tensor:
    """Return v + γ(v − v_G), Eq. 7, for velocities [B, C, ...]. `channels` limits it to the leading ones."""
    delta = guidance * (v - v_guide)
    if channels is not None:
        delta[:, channels:] = 0
    return v + delta


def is_in_window(t: float, window: tuple[float, float], rule: str = "closed") -> bool:
    """Return whether time `t` lies in the window, without its ends if the rule is "open"."""
    start, end = window
    if rule == "open":  # JiT leaves out both ends, unless the window starts at 0.
        return (start == 0 or t > start + TIME_TOLERANCE) and t < end - TIME_TOLERANCE
    return start - TIME_TOLERANCE <= t <= end + TIME_TOLERANCE


class GuidedVelocity:
    """The guided velocity v_λ + γ(v_λ − v_G) of one batch, as the function of state and time for a solver.

    Args:
        model: The model that gives v_λ.
        guide: What supplies v_G.
        labels: The batch's labels [B] or other conditions.
        code: The batch's codes [B, code_dim], whose offsets are computed once, or None.
        settings: λ, γ, and where guidance applies.
    """

    def __init__(
        self,
        model: FlowModel,
        guide: Guide,
        labels: Conditions,
        code: Tensor | None,
        settings: SamplingConfig,
    ) -> None:
        self.guide = guide
        self.settings = settings
        self.cfg_inputs: tuple[FlowModel, Conditions, Offsets] | None = None
        self.model_inputs = (model, labels, model.compute_offsets(code, settings.code_scale))
        if settings.guidance and isinstance(guide, FlowModel):
            self.guide_inputs = (
                guide,
                labels,
                guide.compute_offsets(code, settings.code_scale if settings.guide_shares_code else 0),
            )
        elif settings.guidance and guide == "cfg":
            require(labels is not None, "CFG needs the conditions that it guides towards.")
            if torch.compiler.is_exporting() and get_string_conditions(labels):
                # One string then stands for a whole batch, so the null strings need a call of their own.
                self.guide_inputs = (
                    model,
                    apply_null_conditions(model.backbone, labels, torch.tensor([True])),
                    self.model_inputs[2],
                )
            else:
                self.cfg_inputs = (model, *_build_cfg_batch(model, labels, self.model_inputs[2]))

    def __call__(self, x: Tensor, t: float, step_start: float) -> Tensor:
        """Return the velocity at states `x` and time `t`, in a solver step that begins at `step_start`."""
        settings = self.settings
        window_time = step_start if settings.window_rule == "step-start" else t
        if not settings.guidance or not is_in_window(
            window_time, settings.guidance_window, settings.window_rule
        ):
            return self._evaluate_heads(x, t, *self.model_inputs)[0]
        if self.cfg_inputs:  # One forward pass, as small batches underuse a device.
            v, v_guide = self._evaluate_heads(torch.cat([x, x]), t, *self.cfg_inputs)[0].unflatten(0, (2, -1))
        else:
            v, *early = self._evaluate_heads(x, t, *self.model_inputs)
            v_guide = (
                _get_early_head(early)
                if self.guide == "internal"
                else self._evaluate_heads(x, t, *self.guide_inputs)[0]
            )
        return apply_guidance(v, v_guide, settings.guidance, settings.guided_channels)

    def _evaluate_heads(
        self, x: Tensor, t: float, model: FlowModel, labels: Conditions, offsets: Offsets
    ) -> list[Tensor]:
        v, *early = model(x, x.new_full(x.shape[:1], t), labels, offsets)
        if self.settings.internal_guidance and is_in_window(t, self.settings.internal_window):
            v = apply_guidance(v, _get_early_head(early), self.settings.internal_guidance)
        return [v, *early]


def get_string_conditions(conditions: Conditions) -> dict[str, Sequence[str]]:
    """Return the conditions that are lists of strings, by their paths."""
    return {
        path: leaf for path, leaf in flatten_with_paths(conditions).items() if not isinstance(leaf, Tensor)
    }


def _build_cfg_batch(model: FlowModel, labels: Conditions, offsets: Offsets) -> tuple[Conditions, Offsets]:
    """Return the batch twice with the same codes: first with its conditions, and then with null ones."""
    count = next(iter(flatten_to_tensors(labels).values())).shape[0]
    is_null = torch.arange(2 * count, device=model.device) >= count
    return (
        apply_null_conditions(
            model.backbone, map_conditions(lambda values: torch.cat([values, values]), labels), is_null
        ),
        {name: offset.expand(2, count, -1).flatten(0, 1) for name, offset in offsets.items()},
    )


def _get_early_head(early: list[Tensor]) -> Tensor:
    require(early, "This model has no early head for internal guidance. RAEv2 has one.")
    return early[0]
