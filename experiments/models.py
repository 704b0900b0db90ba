"""Every model that the claims measure. Each is trained when it is first asked for."""

from dataclasses import replace
from functools import cache

from workbench import train_model

import wtaflow
from wtaflow.backbones.jit import JiT, JiTConfig
from wtaflow.config.recipes import RECIPES
from wtaflow.demo.rebuild import ARCHITECTURES, CLASS_NAMES, PRETRAINING
from wtaflow.runtime.randomness import use_seed

SMALL = RECIPES["small"]
GUIDE_STEPS = 600
ESTIMATED_SELECTIONS = {
    "quantized": {"selection": "quantized"},
    "screened8": {"selection": "screened", "candidates": 8, "steps": 1650},
    "screened64": {"selection": "screened", "candidates": 64, "steps": 1650},
    "shortlist64": {"selection": "screened", "candidates": 64, "shortlist": 2, "steps": 1200},
}
"""With the number of updates that takes about as long as exact selection's."""
JIT = JiTConfig(
    depth=4,
    width=128,
    num_heads=4,
    input_size=28,
    channels=1,
    patch_size=7,
    num_classes=10,
    bottleneck=49,
    in_context_start=2,
    context_tokens=4,
)


@cache
def get_model(name: str, seed: int = 0) -> wtaflow.FlowModel:
    """pretrained; k0 (plain continued training), k1, k8 and so on; or one of ESTIMATED_SELECTIONS."""
    if name == "pretrained":
        return wtaflow.load("demo")
    settings = ESTIMATED_SELECTIONS.get(name) or {"candidates": int(name.removeprefix("k"))}
    return train_model(f"{name}-seed{seed}", recipe=replace(SMALL, seed=seed, **settings), compile=True)


@cache
def get_guide(name: str, seed: int = 0) -> wtaflow.FlowModel:
    """Post-trained as its model was. The cheaper selections share exact selection's."""
    if name == "pretrained":
        return wtaflow.load("demo-guide")
    candidates = 8 if name in ESTIMATED_SELECTIONS else int(name.removeprefix("k"))
    recipe = replace(SMALL, seed=seed, candidates=candidates, steps=GUIDE_STEPS)
    return train_model(f"guide-k{candidates}-seed{seed}", "demo-guide", recipe=recipe)


@cache
def get_jit_model(name: str) -> wtaflow.FlowModel:
    """pretrained, or k8."""
    if name != "pretrained":
        return train_model("jit-k8", get_jit_model("pretrained"), recipe=SMALL, compile=True)
    flow = wtaflow.Flow(prediction="data", floor=0.05, logit_normal=(-0.8, 0.8))
    with use_seed(0):
        start = wtaflow.FlowModel(JiT(JIT), flow, get_model("pretrained").image_format, CLASS_NAMES)
    return train_model(
        "jit", start, recipe="pretrain", steps=6000, learning_rate=2e-3, cooldown=0.7, compile=True
    )


@cache
def train_stronger_guide() -> wtaflow.FlowModel:
    """The guide with 49 tokens, which never sees the validation split."""
    settings = PRETRAINING | {"batch_size": 64, "steps": 3200}
    return train_model(
        "finer-guide", replace(ARCHITECTURES["demo-guide"], patch_size=4), **settings, compile=True
    )


@cache
def train_stronger_base() -> wtaflow.FlowModel:
    """The 49-token generator, pretrained with GMuon, which needs far fewer updates than AdamW."""
    settings = PRETRAINING | {"batch_size": 64, "steps": 7000, "optimizer": "gmuon", "learning_rate": 3e-3}
    return train_model("muon", replace(ARCHITECTURES["demo"], patch_size=4), **settings, compile=True)
