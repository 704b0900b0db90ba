"""Validating a wrapped module on two examples, before training starts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Conditions, Offsets, map_conditions
from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.runtime.modules import use_eval_mode
from wtaflow.wrappers.sites import Sites, get_main_output

ACTIVATIONS_PER_OUTPUT = 4
"""About how many floats the backward pass keeps for each output of a linear layer or a convolution."""
CALL_HINT = "If it does not take (x, t, conditions), pass call=lambda module, x, t, conditions: ..."


def check_wrapping(backbone: Backbone, sites: Sites, x: Tensor, labels: Conditions) -> dict[str, Any]:
    """Validate a wrapped backbone on two examples of `x`, and return its costs as `WrappedConfig` fields.

    Raises:
        WtaflowError: If the module fails, its output has another shape, is not finite or is random, or no
            gradient reaches a site.
    """
    x, labels = _take_two_examples(backbone, x, labels)
    costs = {"macs_per_value": 1e-9, "activations_per_value": 0.0}

    def add_costs(layer: Any, _: Any, output: Tensor) -> None:
        costs["macs_per_value"] += output.numel() * layer.weight[0].numel() / x.numel()
        costs["activations_per_value"] += ACTIVATIONS_PER_OUTPUT * output.numel() / x.numel()

    matmul_types = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    layers = [layer for layer in backbone.modules() if isinstance(layer, matmul_types)]
    with torch.no_grad(), register_forward_hooks(layers, add_costs):
        expected = _run_backbone(backbone, x, labels, {})
    require(
        expected.shape == x.shape,
        f"The module maps x of {tuple(x.shape)} to {tuple(expected.shape)}. It must predict the same shape.",
    )
    require(expected.isfinite().all(), "The module's output is not finite.")
    offsets = {name: x.new_zeros(len(x), width, requires_grad=True) for name, (width, _) in sites.items()}
    with torch.enable_grad(), use_eval_mode(backbone):
        output = _run_backbone(backbone, x, labels, offsets)
        # PyTorch uses other kernels without gradients, so the outputs agree only up to rounding.
        tolerance = 4 * torch.finfo(expected.dtype).eps ** 0.5 if expected.itemsize == 4 else 0.05
        require(
            (output - expected).float().norm() <= tolerance * expected.float().norm(),
            "The module's output is not deterministic in eval mode, so the winning code would be random.",
        )
        # The empty term gives the sum a graph even if no site does.
        total = output.float().square().sum() + 0 * next(iter(offsets.values()))[:0].sum()
        gradients = torch.autograd.grad(total, list(offsets.values()), allow_unused=True)
    is_zero = not expected.any()  # A zero-initialised last layer passes no gradient yet.
    unused = [
        name
        for name, gradient in zip(sites, gradients, strict=True)
        if gradient is None or not (is_zero or gradient.any())
    ]
    require(
        not unused, f"No gradient reaches the codes at {', '.join(unused)}: the output does not depend on it."
    )
    return costs


def measure_site_shapes(
    backbone: Backbone, sites: Mapping[str, nn.Module], x: Tensor, labels: Conditions
) -> dict[str, torch.Size]:
    """Run `backbone` on two examples of `x`, and return the output shape of each site that ran."""
    shapes = {}

    def record_shape(site: nn.Module, inputs: Any, output: Any) -> None:
        shapes[site] = get_main_output(output).shape

    with torch.no_grad(), register_forward_hooks(sites.values(), record_shape):
        _run_backbone(backbone, *_take_two_examples(backbone, x, labels), {})
    return {name: shapes[site] for name, site in sites.items() if site in shapes}


@contextmanager
def register_forward_hooks(layers: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Register `hook` as a forward hook of each of `layers`, for the duration of the block."""
    with ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(hook))
        yield


def _take_two_examples(backbone: Backbone, x: Tensor, labels: Conditions) -> tuple[Tensor, Conditions]:
    device = next(backbone.parameters()).device
    rows = torch.arange(2) % len(x)
    labels = map_conditions(lambda values: values[rows].to(device), labels)
    return backbone.zero_padded_values(x[rows].detach().float().to(device), labels), labels


def _run_backbone(backbone: Backbone, x: Tensor, labels: Conditions, offsets: Offsets) -> Tensor:
    try:
        with use_eval_mode(backbone), torch.compiler.set_stance("force_eager"):
            return backbone(x, x.new_full((2,), 0.5), labels, offsets)[0]
    except (RuntimeError, IndexError) as error:
        raise WtaflowError(
            f"The module failed on x of {tuple(x.shape)} and t of (2,): {get_first_line(error)}. {CALL_HINT}"
        ) from error
