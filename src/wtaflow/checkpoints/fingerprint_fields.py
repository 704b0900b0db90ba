"""The config fields that enter a model's fingerprint. These lists never change.

The fields of version 1 always do. A later field does only if it differs from its default, so adding one
leaves the fingerprints of stored models unchanged.
"""

from dataclasses import asdict, fields
from typing import Any

_TRANSFORMER = "depth width num_heads input_size channels patch_size num_classes null_class"
_RAE = f"{_TRANSFORMER} wide_depth wide_width wide_heads"
VERSION_1_FIELDS = {
    "flow": "noise_at time_scale prediction floor logit_normal first_training_time last_time "
    "shift noise_scale",
    "images": "size channels codec mirror encoder decoder statistics decoder_heads",
    "sit": f"{_TRANSFORMER} learn_sigma mlp_ratio",
    "jit": f"{_TRANSFORMER} bottleneck in_context_start context_tokens",
    "rae": _RAE,
    "raev2": f"{_RAE} base_model_depth time_tokens class_tokens",
    "toy": "depth width frequencies",
    "wrapped": "network network_config has_own_call sites trains lora_rank lora_targets shape num_classes "
    "null_label macs_per_value activations_per_value",
}
EXCLUDED_FIELDS = {"takes_conditions", "base_digests", "eval_modules"}
"""Later fields that change no output, and that an old run's model gains when the run resumes."""
REQUIRED_FIELDS = {"kind"}
"""The field that distinguishes a diffusion model's flow. A straight flow does not have it."""


def select_fingerprint_fields(config: Any, kind: str) -> dict[str, Any]:
    """Return a dataclass as a dict, without the later fields that have their default values.

    Args:
        config: A flow, an image format or a backbone's config.
        kind: "flow", "images", or the backbone's family.
    """
    required = {*VERSION_1_FIELDS.get(kind, "").split(), *REQUIRED_FIELDS}
    values = asdict(config)
    for field in fields(config):
        default = field.default_factory() if callable(field.default_factory) else field.default
        is_default = _convert_tuples(getattr(config, field.name)) == _convert_tuples(default)
        if field.name not in required and (is_default or field.name in EXCLUDED_FIELDS):
            del values[field.name]
    return values


def _convert_tuples(value: Any) -> Any:
    """JSON reads a tuple back as a list."""
    return [_convert_tuples(member) for member in value] if isinstance(value, tuple | list) else value
