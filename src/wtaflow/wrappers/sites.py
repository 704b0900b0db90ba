"""Sites, the submodules of a wrapped module whose outputs get a code's offsets: lookup and hooks."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wtaflow.core.conditioning import Offsets, Pathway, build_modulation_pathway
from wtaflow.errors import WtaflowError, require

Sites = Mapping[str, Sequence[int]]
"""Maps a submodule's name to the feature count of its output and the feature axis."""

WIDTH_ATTRIBUTES = {
    "out_features": -1,
    "embedding_dim": -1,
    "out_channels": 1,
    "num_features": 1,
    "num_channels": 1,
}
"""The attributes that hold the output width of PyTorch's layers, with the feature axis of each."""
LIKELY_SITE_PATTERN = re.compile(r"time|t_emb|temb|cond|ada|modul|film", re.IGNORECASE)
MAX_SUGGESTIONS = 6
PATHWAY_WIDTH = 128


def find_sites(module: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Return the names of the submodules that match any of the patterns.

    In a pattern, * matches any part of one name between dots, and ** matches several names.

    Raises:
        WtaflowError: If a pattern matches nothing.
    """
    names = [name for name, _ in module.named_modules() if name]
    found = []
    for pattern in patterns:
        expression = re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
        matches = [name for name in names if re.fullmatch(expression, name)]
        if not matches:
            raise WtaflowError(f"The module has no submodule '{pattern}'. {suggest_sites(module, pattern)}")
        found += matches
    return list(dict.fromkeys(found))


def get_base_layer(module: nn.Module, name: str) -> Any:
    """Return the submodule `name` or, if peft has wrapped it, its base layer, which survives unwrapping."""
    layer: Any = module.get_submodule(name)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def suggest_sites(module: nn.Module, pattern: str = "") -> str:
    """Return a sentence of likely sites: names close to `pattern`, time embeddings, then hidden layers."""
    layers = [name for name, layer in module.named_modules() if name and _get_layer_width(layer)]
    close = difflib.get_close_matches(pattern, [name for name, _ in module.named_modules() if name], 2)
    likely = dict.fromkeys([*close, *filter(LIKELY_SITE_PATTERN.search, layers), *layers[:-1]])
    return f"Likely sites: {', '.join(list(likely)[:MAX_SUGGESTIONS]) or 'none'}."


def get_declared_width(site: nn.Module) -> tuple[int, int] | None:
    """Return the width and axis of the site's output, from its last layer that declares one, or None."""
    return next(filter(None, map(_get_layer_width, reversed(list(site.modules())))), None)


def _get_layer_width(layer: nn.Module) -> tuple[int, int] | None:
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.normalized_shape[-1], -1
    widths = ((getattr(layer, name, None), axis) for name, axis in WIDTH_ATTRIBUTES.items())
    return next(((width, axis) for width, axis in widths if isinstance(width, int)), None)


def get_main_output(output: Any) -> Tensor:
    """Return a module's output if it is a tensor, and otherwise its first element."""
    return output if isinstance(output, Tensor) else output[0]


def build_site_pathway(sites: Sites, code_dim: int) -> Pathway:
    """Return a new pathway from a code to the offsets of `sites`."""
    return build_modulation_pathway(
        code_dim, PATHWAY_WIDTH, {name: width for name, (width, _) in sites.items()}
    )


class OffsetInjector:
    """Hooks that add `offsets` [B, width] to the outputs of a module's sites. With none, they do nothing.

    With `repeats`, a site may get any number of rows, and row i takes the offset i modulo B.
    """

    def __init__(self, module: nn.Module, sites: Sites, *, repeats: bool = False) -> None:
        self.offsets: Offsets = {}
        self.repeats = repeats
        self.needs_gradients = False
        self._handles = [
            get_base_layer(module, name).register_forward_hook(_OffsetHook(self, name, axis))
            for name, (_, axis) in sites.items()
        ]

    @contextmanager
    def add_offsets(self, offsets: Offsets) -> Iterator[None]:
        """Add `offsets` to the sites' outputs in every forward pass within the block."""
        self.offsets = offsets
        self.needs_gradients = torch.is_grad_enabled() and any(
            offset.requires_grad for offset in offsets.values()
        )
        try:
            yield
        finally:
            self.offsets = {}
            self.needs_gradients = False

    def restore_in_backward(self, output: Tensor, offsets: Offsets) -> None:
        """Restore `offsets` while the gradient of `output` is computed.

        Activation checkpointing recomputes the sites then, possibly after other passes with other codes.
        """

        def restore_offsets(_: Tensor) -> None:
            self.offsets = offsets
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: setattr(self, "offsets", {}))

        if output.requires_grad:
            output.register_hook(restore_offsets)

    def remove(self) -> None:
        """Remove the hooks from the module."""
        for handle in self._handles:
            handle.remove()


def remove_injectors(module: nn.Module) -> None:
    """Remove all `OffsetInjector` hooks from `module`. A deep copy has those of its original."""
    for layer in module.modules():
        for key in [key for key, hook in layer._forward_hooks.items() if isinstance(hook, _OffsetHook)]:
            del layer._forward_hooks[key]


class _OffsetHook:
    """A class rather than a closure, so that a deep copy of the model gets its own hooks."""

    def __init__(self, injector: OffsetInjector, name: str, axis: int) -> None:
        self.injector = injector
        self.name = name
        self.axis = axis

    def __call__(self, site: nn.Module, inputs: Any, output: Any) -> Any:
        if not self.injector.offsets:
            return None
        offset = self.injector.offsets[self.name]
        values = get_main_output(output)
        if self.injector.repeats:
            offset = offset[torch.arange(len(values), device=offset.device) % len(offset)]
        require(
            torch.is_grad_enabled() or not self.injector.needs_gradients,
            f"The site '{self.name}' runs without gradients, so its codes could not learn. If the module "
            "uses activation checkpointing, pass use_reentrant=False.",
        )
        if (
            values.ndim < 2
            or values.shape[self.axis] != offset.shape[1]
            or offset.shape[0] not in (1, values.shape[0])
        ):
            raise WtaflowError(
                f"The site '{self.name}' returned {tuple(values.shape)}; expected {len(offset)} rows and "
                f"{offset.shape[1]} features on axis {self.axis}. Name a layer inside it, or give an example."
            )
        shape = [offset.shape[0]] + [1] * (values.ndim - 1)
        shape[self.axis] = -1
        values = values + offset.view(shape).to(values.device, values.dtype)
        return values if isinstance(output, Tensor) else (values, *output[1:])
