"""Utilities for any `nn.Module`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def get_unique_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's state dict, with a tied weight under its first name only."""
    names: dict[Tensor, str] = {}
    for name, weight in module.state_dict(keep_vars=True).items():
        names.setdefault(weight, name)
    return {name: weight for weight, name in names.items()}


def alias_parameter(weight: nn.Parameter) -> nn.Parameter:
    """Return a parameter that shares the storage of `weight`, and can be moved or frozen independently.

    A quantised weight is returned itself: it has a class of its own, and scales that a copy would lose.
    """
    return nn.Parameter(weight.data, weight.requires_grad) if type(weight) is nn.Parameter else weight


@contextmanager
def use_eval_mode(root: nn.Module) -> Iterator[None]:
    """Put `root` in eval mode for the block, and then restore each submodule's own mode."""
    training = [module for module in root.modules() if module.training]
    for module in training:
        vars(module)["training"] = False  # `Module.__setattr__` is slow.
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
