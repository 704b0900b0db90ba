"""Runs that started before the LoRA covered the input projections of `nn.MultiheadAttention`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wtaflow.core.model import FlowModel
from wtaflow.wrappers.lora import is_input_projection
from wtaflow.wrappers.lora_attention import remove_projection_loras
from wtaflow.wrappers.wrapped import WrappedBackbone


def match_stored_lora(model: FlowModel, stored_config: Mapping[str, Any]) -> None:
    """Remove the LoRA on attention input projections in place, if `stored_config` has none there."""
    if not isinstance(backbone := model.backbone, WrappedBackbone):
        return
    targets = backbone.config.lora_targets
    linears = [target for target in targets if not is_input_projection(backbone.module, target)]
    if linears == stored_config.get("lora_targets"):
        remove_projection_loras(backbone.module)
        backbone.config = replace(backbone.config, lora_targets=linears)
