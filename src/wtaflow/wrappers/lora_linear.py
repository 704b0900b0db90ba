"""A peft LoRA layer that also acts where its weight is read without a call. Importing it requires peft."""

from peft.tuners.lora import Linear
from torch import Tensor

from wtaflow.wrappers.lora_attention import ADAPTER_NAME, add_lora_update


class ReadableLoraLinear(Linear):
    """Its `weight` includes the LoRA update, whereas peft's is the base layer's weight alone.

    `nn.MultiheadAttention` never calls its `out_proj`, and the inference fast path of
    `nn.TransformerEncoderLayer` calls none of its linear layers.
    """

    @property
    def weight(self) -> Tensor:
        """The base weight plus B·A."""
        weight = self.get_base_layer().weight
        is_active = ADAPTER_NAME in self.active_adapters and not (self.disable_adapters or self.merged)
        return add_lora_update(weight, self) if is_active and ADAPTER_NAME in self.lora_A else weight
