"""Hints on a network's size and structure, which determine batch sizes, compilation and optimisers."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from wtaflow.runtime.budgets import fit_batch_size, get_compute_budget
from wtaflow.runtime.linears import find_plain_linears

MIN_MATMUL_ROWS = 2048
"""With fewer tokens or pixels than this at once, a layer spends much of its time reading weights."""


def count_parameters(module: nn.Module) -> int:
    """Return the number of values in the parameters of `module`."""
    return sum(weight.numel() for weight in module.parameters())


class Profile:
    """The default hints for `network`, which a backbone may override. They affect only speed and memory.

    Attributes:
        compiles_by_default: Whether a long job compiles the blocks if `compile` is unset.
        may_have_dropout: Whether the network may draw random numbers in training mode.
        may_have_unused_weights: Whether a loss may leave some weights without a gradient.
    """

    compiles_by_default = True
    may_have_dropout = False
    may_have_unused_weights = False

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    @cached_property
    def macs(self) -> int:
        """About how many multiply-accumulates one example's forward pass takes."""
        return count_parameters(self.network)

    def estimate_activation_bytes(self, checkpointed: bool) -> int:
        """Return the approximate bytes that one example keeps for the backward pass."""
        return 4 * self.macs

    def get_blocks(self) -> Sequence[nn.Module]:
        """Return the repeated modules, each of which is compiled and checkpointed as one unit."""
        return ()

    def get_sharding_units(self) -> Sequence[nn.Module]:
        """Return the modules that FSDP2 shards separately."""
        return self.get_blocks()

    def get_hidden_linears(self) -> list[nn.Linear]:
        """Return the layers that 8-bit scoring speeds up. The first and the last are too small for that."""
        return list(find_plain_linears(self.network).values())[1:-1]

    def get_hidden_matrices(self) -> list[tuple[Tensor, int]]:
        """Return the weights that GMuon may train, each with the number of matrices that it stacks."""
        return []

    def get_inference_batch_size(self, device: torch.device) -> int:
        """Return the batch size for forward passes without gradients."""
        return fit_batch_size(get_compute_budget(device).inference_batch_macs, self.macs)

    def should_compile(self, requested: bool | None, device: torch.device, passes: float) -> bool:
        """Return `requested` or, if that is None, whether compiling pays off for `passes` forward passes."""
        if requested is not None:
            return requested
        return self.compiles_by_default and passes * self.macs >= get_compute_budget(device).min_compile_macs
