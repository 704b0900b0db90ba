"""The size and structure of a transformer that is built from the shared layers."""

from functools import cached_property

import torch
from torch import Tensor, nn

from wtaflow.backbones.layers import Block
from wtaflow.core.profile import MIN_MATMUL_ROWS, Profile

MIN_BFLOAT16_ROWS = 1024
"""A CPU's bfloat16 products are so fast that copying larger outputs costs more than the weights do."""
ACTIVATIONS_PER_WIDTH = 32
"""A block saves about this many floats for the backward pass, per token and unit of width."""


class TransformerProfile(Profile):
    """The profile of a `network` whose blocks each process a sequence of about `tokens` tokens."""

    def __init__(self, network: nn.Module, tokens: int) -> None:
        super().__init__(network)
        self.tokens = tokens

    @cached_property
    def macs(self) -> int:
        return self.tokens * sum(
            layer.in_features * layer.out_features for layer in self.get_hidden_linears()
        )

    def estimate_activation_bytes(self, checkpointed: bool) -> int:
        widths = [block.width for block in self.get_blocks()]
        saved = (
            sum(widths) + ACTIVATIONS_PER_WIDTH * max(widths)
            if checkpointed
            else ACTIVATIONS_PER_WIDTH * sum(widths)
        )
        return 4 * self.tokens * saved

    def get_blocks(self) -> list[Block]:
        return [module for module in self.network.modules() if isinstance(module, Block)]

    def get_hidden_linears(self) -> list[nn.Linear]:
        parts = [part for block in self.get_blocks() for part in (block.attention, block.mlp)]
        return [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)]

    def get_hidden_matrices(self) -> list[tuple[Tensor, int]]:
        return [(layer.weight, getattr(layer, "pieces", 1)) for layer in self.get_hidden_linears()]

    def get_inference_batch_size(self, device: torch.device) -> int:
        is_cpu_bfloat16 = device.type == "cpu" and torch.is_autocast_enabled("cpu")
        rows = MIN_BFLOAT16_ROWS if is_cpu_bfloat16 else MIN_MATMUL_ROWS
        return max(super().get_inference_batch_size(device), rows // self.tokens)
