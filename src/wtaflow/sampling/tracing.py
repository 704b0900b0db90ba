"""Tracing the sampler as a `torch.export` program that takes any batch size."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from wtaflow.errors import WtaflowError, get_first_line
from wtaflow.sampling.sampler_module import SamplerModule
from wtaflow.wrappers.wrapped import WrappedBackbone

TRACE_BATCH_SIZE = 2
MAX_UPSAMPLER_BATCH_SIZE = 63
"""Above this batch size, diffusers' `Upsample2D` takes a branch that only changes the layout in memory."""


def trace_sampler(sampler: SamplerModule) -> ExportedProgram:
    """Return the sampler as a program, which keeps the shapes of its example and none of the values.

    Raises:
        WtaflowError: If PyTorch cannot record the network, or only for some batch sizes.
    """
    has_upsampler = any(type(layer).__name__ == "Upsample2D" for layer in sampler.modules())
    batch = Dim("batch", min=1, max=MAX_UPSAMPLER_BATCH_SIZE if has_upsampler else None)
    inputs = sampler.build_inputs(TRACE_BATCH_SIZE)
    dynamic_shapes = tree_map(lambda _: {0: batch}, inputs)
    if not sampler.model.code_dim:
        dynamic_shapes[1][1] = Dim("code_width", min=0)
    try:
        with torch.no_grad(), _patch_len(sampler), _BroadcastCatMode():
            program = torch.export.export(sampler, inputs, dynamic_shapes=dynamic_shapes, strict=False)
    except WtaflowError:
        raise
    except Exception as error:  # A user's network may raise anything.
        raise WtaflowError(
            "torch.export cannot record this network for every batch size. It must not branch on a tensor's "
            f"values or the batch size, loop over the batch, or leave PyTorch: {get_first_line(error)}"
        ) from error
    if has_upsampler:
        for size, size_range in program.range_constraints.items():
            program.range_constraints[size] = ValueRanges(size_range.lower, int_oo)
    program.example_inputs = (tree_map(torch.zeros_like, inputs), {})  # They are saved, and may be private.
    return program


@contextmanager
def _patch_len(module: nn.Module) -> Iterator[None]:
    """Make `len(x)` mean `x.shape[0]` in the files that define wrapped networks, as `torch.fx.wrap` does.

    Python's own `len` must return a plain number, which would tie the program to one batch size.
    """
    scopes = []
    for backbone in module.modules():
        if isinstance(backbone, WrappedBackbone):
            for function in (backbone.custom_call, *(layer.forward for layer in backbone.module.modules())):
                scope = getattr(function and inspect.unwrap(function), "__globals__", None)
                if scope is not None and "len" not in scope and not scope["__name__"].startswith("torch."):
                    scope["len"] = _get_symbolic_len
                    scopes.append(scope)
    try:
        yield
    finally:
        for scope in scopes:
            del scope["len"]


def _get_symbolic_len(values: Any) -> int:
    return values.shape[0] if isinstance(values, Tensor) and values.ndim else len(values)


class _BroadcastCatMode(TorchFunctionMode):
    """Lets `torch.cat` join the features of one row to those of a batch, as a sum would broadcast them.

    A list cannot have a symbolic length, so a string that is built in reaches the network as a single row.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.concat) and args:
            parts, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            batches = [part for part in parts if isinstance(part.shape[0], torch.SymInt)]
            if batches and axis % batches[0].ndim:
                rows = batches[0].shape[0]
                parts = [part.expand(rows, *part.shape[1:]) if _has_one_row(part) else part for part in parts]
                args = (parts, *args[1:])
        return func(*args, **kwargs)


def _has_one_row(values: Tensor) -> bool:
    return isinstance(values.shape[0], int) and values.shape[0] == 1
