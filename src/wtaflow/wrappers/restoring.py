"""Rebuilding a wrapped backbone from the config in a model directory."""

import copy
from dataclasses import replace
from pathlib import Path

from wtaflow.core.saving import GUIDE_DIRECTORY
from wtaflow.errors import WtaflowError, import_extra
from wtaflow.wrappers.base_digests import check_base_digests
from wtaflow.wrappers.lora import remove_lora
from wtaflow.wrappers.sites import find_sites, remove_injectors
from wtaflow.wrappers.wrapped import UserObjects, WrappedBackbone, WrappedConfig, copy_with_shared_weights


def restore_wrapped(config: WrappedConfig, own_code: UserObjects | None, directory: Path) -> WrappedBackbone:
    """Return a backbone that is ready for the weights in `directory`, around a copy of the user's module.

    A diffusers network whose weights are all stored needs no `own_code`: a new one is built.

    Raises:
        WtaflowError: If the user's module is needed and missing, lacks one of the sites, or is a frozen
            base with other weights than the model was trained on.
    """
    if own_code is None and config.trains == "all" and config.network_spec:
        network_class = getattr(import_extra("diffusers", "adapters"), config.network)
        return WrappedBackbone(config, UserObjects(network_class.from_config(config.network_config)))
    if own_code is None:
        flag = "--guide-module" if directory.name == GUIDE_DIRECTORY else "--module"
        raise WtaflowError(
            f"{directory} needs its {config.network}. Name a function that returns one, with "
            f"{flag} package.file:factory. In Python: wtaflow.load(directory, module=...)"
        )
    original = own_code.module
    module = (
        copy.deepcopy(original)
        if config.trains == "all"
        else copy_with_shared_weights(original, shares_all=True)
    )
    remove_injectors(module)
    remove_lora(module)
    find_sites(module, list(config.sites))
    check_base_digests(module, config.base_digests or {}, directory)
    return WrappedBackbone(config, replace(own_code, module=module))
