"""Group keys: conditions such as `episode_index`, which identify related examples and are not inputs."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

GROUP_KEY_PATTERN = re.compile(
    r"episodes?|(episodes?|eps?|trajectory|traj|demonstration|demo|rollout)"
    r"(index|indices|indexes|idxs?|ids?|number|num|no)"
)


def is_group_key(path: str) -> bool:
    """Return whether the last key of a condition's path is a usual spelling of `episode_index`.

    Case and separators are ignored, so "episodeId", "ep_idx" and "meta.traj-id" all match.
    """
    name = re.split(r"[/.]", path.lower())
    return any(GROUP_KEY_PATTERN.fullmatch(re.sub(r"[\W_]", "", "".join(name[-count:]))) for count in (1, 2))


def accepts_keyword(module: nn.Module, name: str) -> bool:
    """Return whether `module.forward` has a parameter `name`, or takes any keyword argument."""
    parameters = inspect.signature(module.forward).parameters
    return name in parameters or any(value.kind is value.VAR_KEYWORD for value in parameters.values())


def select_keywords(module: nn.Module, conditions: Mapping[str, Any]) -> dict[str, Any]:
    """Return `conditions` without the group keys that `module.forward` has no parameter for."""
    return {
        name: value
        for name, value in conditions.items()
        if not is_group_key(name) or accepts_keyword(module, name)
    }
