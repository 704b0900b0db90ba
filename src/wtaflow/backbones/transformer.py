"""The base class and config of the class-conditional image transformers."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from wtaflow.backbones.profile import TransformerProfile
from wtaflow.core.backbone import Backbone
from wtaflow.core.profile import Profile
from wtaflow.errors import WtaflowError, require


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The architecture of a class-conditional image transformer.

    Attributes:
        depth: The number of blocks.
        width: The size of a token.
        num_heads: The attention heads in each block.
        input_size: The height and width of an example in model space, in pixels or latents.
        channels: The channels of an example in model space.
        patch_size: The height and width of a patch, which becomes one token.
        num_classes: The number of classes.
        null_class: Whether there is one more label, which stands for "no class".
    """

    depth: int
    width: int
    num_heads: int
    input_size: int
    channels: int
    patch_size: int = 1
    num_classes: int = 1000
    null_class: bool = True

    def __post_init__(self) -> None:
        require(
            self.num_heads > 0 and self.width % self.num_heads == 0 and self.width % 4 == 0,
            f"width must be a multiple of 4 and of num_heads; got {self.width} with {self.num_heads} heads.",
        )
        require(
            self.input_size >= self.patch_size > 0 and self.input_size % self.patch_size == 0,
            f"input_size must be a multiple of patch_size; got {self.input_size} and {self.patch_size}.",
        )

    @property
    def grid(self) -> int:
        """The number of tokens along one side of an image."""
        return self.input_size // self.patch_size

    @property
    def patch_dim(self) -> int:
        """The number of values in one patch."""
        return self.channels * self.patch_size**2


class ImageTransformer(Backbone):
    """The base of SiT, JiT, RAE and RAEv2, which holds the config and the class embedding."""

    repeats_inputs_internally = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._set_config(config)
        self.class_embedding = nn.Embedding(config.num_classes + config.null_class, config.width)
        nn.init.normal_(self.class_embedding.weight, std=0.02)

    def embed_classes(self, labels: Tensor | None) -> Tensor:
        """Return the embeddings [B, 1, width] of labels [B]. Raise `WtaflowError` if there are no labels."""
        if labels is None:
            raise WtaflowError("This model is class-conditional, so it needs labels.")
        return self.class_embedding(labels)[:, None]

    def get_profile(self) -> Profile:
        return TransformerProfile(self, tokens=self.config.grid**2)

    def reset_classes(self, count: int) -> None:
        """Replace the classes by `count` new ones, each initialised to the null class's embedding."""
        weight = self.class_embedding.weight.detach()
        initial_embedding = weight.mean(0) if self.null_label is None else weight[self.null_label]
        self.class_embedding = nn.Embedding.from_pretrained(
            initial_embedding.repeat(count + 1, 1), freeze=False
        )
        self._set_config(replace(self.config, num_classes=count, null_class=True))

    def _set_config(self, config: TransformerConfig) -> None:
        self.config = config
        self.shape = (config.channels, config.input_size, config.input_size)
        self.num_classes = config.num_classes
        self.null_label = config.num_classes if config.null_class else None


def get_modulation_sites(stack: str, depth: int, width: int) -> dict[str, int]:
    """Return the name and offset width of each block's site, for `depth` modulated blocks called `stack`."""
    return {f"{stack}.{index}": 6 * width for index in range(depth)}
