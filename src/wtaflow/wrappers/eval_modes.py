"""Which submodules of a wrapped module stay in eval mode while the others train."""

from collections.abc import Collection

from torch import nn


def list_eval_modules(module: nn.Module) -> tuple[str, ...] | None:
    """Return the names of the submodules in eval mode, or None if the whole module is, as after `eval()`."""
    submodules = dict(module.named_modules())
    names = tuple(name for name, submodule in submodules.items() if not submodule.training)
    return None if len(names) == len(submodules) else names


def list_frozen_modules(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the submodules in every subtree that has parameters, of which none trains."""
    names = (
        name
        for prefix, subtree in module.named_modules()
        if _is_frozen(subtree)
        for name, _ in subtree.named_modules(prefix=prefix)
    )
    return tuple(dict.fromkeys(names))


def apply_eval_modes(module: nn.Module, names: Collection[str]) -> None:
    """Put the submodules `names` in eval mode, and also every frozen layer that has running statistics."""
    kept = set(names)
    frozen = set(list_frozen_modules(module))
    for name, submodule in module.named_modules():
        if name in kept or (name in frozen and getattr(submodule, "track_running_stats", False)):
            submodule.training = False


def _is_frozen(module: nn.Module) -> bool:
    has_parameters = next(module.parameters(), None) is not None
    return has_parameters and not any(weight.requires_grad for weight in module.parameters())
