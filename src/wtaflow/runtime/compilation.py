"""Compiling a network's blocks, where the machine has a compiler."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from wtaflow.errors import get_first_line

log = logging.getLogger(__name__)
MIN_RECOMPILE_LIMIT = 64
"""All blocks share one function, which is recompiled for each width, batch size and gradient mode."""


def compile_blocks(
    blocks: Sequence[torch.nn.Module], device: torch.device, *args: Any, **kwargs: Any
) -> None:
    """Compile each block in place, with `torch.compile`'s arguments, if this machine can compile."""
    if blocks and can_compile(device):
        config: Any = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, MIN_RECOMPILE_LIMIT)
        for block in blocks:
            block.compile(*args, **kwargs)


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether a test function compiles. A compiler, Python's headers or Triton may each be missing."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(16, device=device))
    except Exception as error:
        log.warning("Running without compilation, which fails here: %s", get_first_line(error))
        return False
    return True
