"""The table of built-in backbones, from which a saved model is rebuilt."""

from typing import Any

from wtaflow.backbones.jit import JiT, JiTConfig
from wtaflow.backbones.rae import RAE, RAEConfig
from wtaflow.backbones.raev2 import RAEv2, RAEv2Config
from wtaflow.backbones.sit import SiT, SiTConfig
from wtaflow.backbones.toy import ToyConfig, ToyMlp
from wtaflow.core.backbone import Backbone
from wtaflow.errors import require

BACKBONES: dict[str, tuple[Any, Any]] = {
    "sit": (SiT, SiTConfig),
    "jit": (JiT, JiTConfig),
    "rae": (RAE, RAEConfig),
    "raev2": (RAEv2, RAEv2Config),
    "toy": (ToyMlp, ToyConfig),
}
"""Each family's class, and the class of its config."""


def require_registered_backbone(backbone: Backbone) -> None:
    """Raise `WtaflowError` for a backbone that could be saved, but that `load` could not rebuild."""
    registered_class, _ = BACKBONES.get(backbone.family, (None, None))
    require(
        type(backbone) is registered_class,
        f"A saved {type(backbone).__name__} could not be loaded. Register it under its own family name "
        "in wtaflow.backbones.families.BACKBONES, or use wtaflow.wrap.",
    )
