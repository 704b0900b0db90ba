"""Finding the `DistributedDataParallel` (DDP) wrapper that synchronises a module's gradients."""

from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from wtaflow.errors import require

_ddp_wrappers = WeakSet[DistributedDataParallel]()


def _record_ddp_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _ddp_wrappers.add(parent)


# A module has no reference to its wrapper, so wrappers are recorded as they are constructed.
register_module_module_registration_hook(_record_ddp_wrapper)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any DDP and `torch.compile` wrappers."""
    inner = (
        module.module if isinstance(module, DistributedDataParallel) else getattr(module, "_orig_mod", None)
    )
    return module if inner is None else unwrap_module(inner)


def find_synchronising_module(module: nn.Module) -> nn.Module:
    """Return what to call in place of `module`, so that DDP synchronises the gradients of that pass.

    That is its DDP wrapper, unless it has none, is one, or already runs inside a DDP forward pass.

    Raises:
        WtaflowError: If DDP wraps only a part of `module`, or a parent whose forward pass is not running.
    """
    model = unwrap_module(module)
    if model is not module and any(wrapper in _ddp_wrappers for wrapper in module.modules()):
        return module
    active_wrapper = DistributedDataParallel._get_active_ddp_module()
    if active_wrapper is not None and model in active_wrapper.modules():
        return module
    for wrapper in _ddp_wrappers:
        wrapped = unwrap_module(wrapper)
        if wrapped is model:
            return wrapper
        require(
            model not in wrapped.modules(),
            f"DistributedDataParallel wraps a {type(wrapped).__name__} that contains the model, and would "
            "not synchronise these gradients. Compute the loss in that module's forward, or wrap the model.",
        )
        require(
            wrapped not in model.modules(),
            f"DistributedDataParallel wraps only the model's {type(wrapped).__name__}, and would not "
            "synchronise these gradients. Wrap the whole model: DistributedDataParallel(model).",
        )
    return module
