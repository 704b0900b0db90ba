"""The keys and shapes that the original checkpoints have for wtaflow's weights."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from wtaflow.backbones.transformer import ImageTransformer

# Key components, replaced in this order. A tuple names several tensors that wtaflow concatenates.
KeyMap = dict[str, str | tuple[str, ...]]
SHARED_KEY_MAP: KeyMap = {
    "positions": "pos_embed",
    "class_embedding": "y_embedder.embedding_table",
    "attention.qkv": "attn.qkv",
    "attention.query_norm": "attn.q_norm",
    "attention.key_norm": "attn.k_norm",
    "attention.out": "attn.proj",
    "head.out": "head.linear",
    "head.norm": "head.norm_final",
    "early_head": "base_final_layer",
    "head": "final_layer",
    "modulation": "adaLN_modulation.1",
    "mlp.up": "mlp.w12",
    "mlp.down": "mlp.w3",
}
RAE_KEY_MAP: KeyMap = {
    "time_embedding.frequencies": "t_embedder.W",
    "time_embedding": "t_embedder",
    "patch_embedding": "s_embedder.proj",
    "wide_embedding": "x_embedder.proj",
    "widen": "s_projector",
}
FAMILY_KEY_MAPS: dict[str, KeyMap] = {
    "sit": {
        "patch_embedding": "x_embedder.proj",
        "time_embedding": "t_embedder.mlp",
        "mlp.up": "mlp.fc1",
        "mlp.down": "mlp.fc2",
    },
    "jit": {
        "patch_embedding.0": "x_embedder.proj1",
        "patch_embedding.1": "x_embedder.proj2",
        "time_embedding": "t_embedder.mlp",
        "context_positions": "in_context_posemb",
    },
    "rae": RAE_KEY_MAP,
    "raev2": {
        **RAE_KEY_MAP,
        "time_tokens": "t_embedder.learnable_tokens",
        "class_tokens": "ctx_embedder.learnable_tokens",
        "class_embedding": "ctx_embedder.embedding_table",
        "attention.qkv": ("attn.q", "attn.k", "attn.v"),
        "mlp.up": ("mlp.w1", "mlp.w2"),
        "head.norm": "final_layer.norm",
        "early_head.out": "early_head.linear",
        "modulation": "adaln_modulation.1",
    },
}


def get_original_keys(backbone: ImageTransformer, name: str) -> list[str]:
    """Return the original checkpoint's keys for the weight `name`: several if wtaflow concatenates them."""
    # The originals keep both stacks in one list.
    names = [
        re.sub(r"^wide_blocks\.(\d+)", lambda match: f"blocks.{backbone.config.depth + int(match[1])}", name)
    ]
    for component, original in [*FAMILY_KEY_MAPS[backbone.family].items(), *SHARED_KEY_MAP.items()]:
        pattern = re.compile(rf"(?<![^.]){re.escape(component)}(?![^.])")
        if pattern.search(names[0]):
            names = [
                pattern.sub(new, old)
                for old in names
                for new in ([original] if isinstance(original, str) else original)
            ]
    return names


def get_original_shapes(backbone: ImageTransformer) -> dict[str, tuple[int, ...]]:
    """Return the keys and shapes of the original checkpoint that fits this network."""
    config = backbone.config
    shapes = _get_rotary_buffer_shapes(backbone)
    for name, tensor in backbone.state_dict().items():
        keys = get_original_keys(backbone, name)
        for key in keys:
            shapes[key] = (len(tensor) // len(keys), *tensor.shape[1:])
            if re.fullmatch(r"[xs]_embedder\.proj\d?\.weight", key):  # Originally a convolution.
                side = 1 if "proj2" in key else config.patch_size
                shapes[key] = (len(tensor), tensor.shape[1] // side**2, side, side)
    return shapes


def convert_state_dict(backbone: ImageTransformer, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return an original checkpoint's weights under the backbone's names, and in its shapes."""

    def concatenate_weights(keys: list[str]) -> Tensor:
        return weights[keys[0]] if len(keys) == 1 else torch.cat([weights[key] for key in keys])

    targets = backbone.state_dict()
    return {
        name: concatenate_weights(get_original_keys(backbone, name)).reshape(targets[name].shape)
        for name in targets
    }


def _get_rotary_buffer_shapes(backbone: ImageTransformer) -> dict[str, tuple[int, ...]]:
    """RAE and RAEv2 store these constants. Their shapes are checked, and their values are recomputed."""
    config = backbone.config
    if backbone.family not in ("rae", "raev2"):
        return {}
    rope = "feat_rope" if backbone.family == "rae" else "rope"
    context = 0 if backbone.family == "rae" else config.time_tokens + config.class_tokens
    tables = {
        "enc": (config.grid**2 + context, config.width // config.num_heads),
        "dec": (config.grid**2, config.wide_width // config.wide_heads),
    }
    return {
        f"{stack}_{rope}.freqs_{kind}": shape for stack, shape in tables.items() for kind in ("cos", "sin")
    }
