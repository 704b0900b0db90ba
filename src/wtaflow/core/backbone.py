"""The interface that a network must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from wtaflow.core.conditioning import Conditions, Offsets, Pathway
from wtaflow.core.profile import Profile
from wtaflow.runtime.modules import get_unique_weights


class Backbone(nn.Module, ABC):
    """A network in its own conventions of time and prediction, with no randomness or guidance inside.

    A subclass defines `forward` and `build_code_pathways`, and sets `family`, `config` and `shape`.

    Attributes:
        family: The name under which a model directory stores it.
        config: A dataclass from which the constructor rebuilds the network.
        shape: The shape of one example, without the batch axis.
        num_classes: The number of classes, or 0 for a network that takes no labels.
        null_label: The unconditional label in label dropout and classifier-free guidance.
        null_conditions: If the conditions are a dict, one example's unconditional values.
        target: The key that holds the data in a batch that is one dict, if the network names one.
        code_variants: The supported values of `variant` in `add_codes`.
        shares_work: Whether `forward` takes an example once for all its codes, and calls
            `repeat_for_candidates` itself.
    """

    family: ClassVar[str]
    config: Any
    shape: tuple[int, ...]
    num_classes: int = 0
    null_label: int | None = None
    null_conditions: Mapping[str, Any] | None = None
    target: str | None = None
    code_variants: ClassVar[tuple[str, ...]] = ("standard",)
    repeats_inputs_internally: ClassVar[bool] = False

    @abstractmethod
    def forward(self, x: Tensor, t: Tensor, labels: Any, offsets: Offsets) -> tuple[Tensor, ...]:
        """Return the prediction for states `x` at the network's own times `t` [B], then any early head's.

        `offsets` holds what to add at each site that `build_code_pathways` named, or is empty.
        """

    @abstractmethod
    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        """Return new pathways from a code of dimension `dim` to this network's sites. They output zero."""

    @property
    def takes_conditions(self) -> bool:
        """Whether the network takes labels or, if it is wrapped, was last given conditions."""
        return self.num_classes > 0

    def get_padding_mask(self, conditions: Conditions, like: Tensor) -> Tensor | None:
        """Return a boolean mask that broadcasts to the batch `like`, and is True at padded positions.

        It is None if the network has no padding, or if these conditions do not hold its mask.
        """
        return None

    def zero_padded_values(self, values: Tensor, conditions: Conditions) -> Tensor:
        """Return a batch with zeros at its padded positions, even where it held NaN."""
        padding = self.get_padding_mask(conditions, values)
        return values if padding is None else values.masked_fill(padding, 0)

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        """Return whether the network can run on examples of this shape."""
        return tuple(shape) == self.shape

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that a model directory holds."""
        return get_unique_weights(self)

    def record_frozen_weights(self) -> None:
        """Record in `config` what identifies the current weights that `get_stored_weights` leaves out."""

    def get_profile(self) -> Profile:
        """Return the network's performance hints. The default suits a small, plain network."""
        return Profile(self)
