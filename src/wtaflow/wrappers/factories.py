"""Resolving the `module` argument of `load`: a module, a wrapped model, or the import path of a factory."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.wrappers.diffusers.specs import ForwardFunction
from wtaflow.wrappers.model_utils import get_user_objects
from wtaflow.wrappers.wrapped import UserObjects


def resolve_user_objects(
    module: nn.Module | str, call: ForwardFunction | None, null: Mapping[str, Any] | None
) -> UserObjects:
    """Return the user's objects for loading a wrapped model, from the arguments of `load`.

    A wrapped model as `module` supplies the defaults for `call` and `null`.
    """
    module = build_from_factory(module) if isinstance(module, str) else module
    require(
        isinstance(module, nn.Module),
        f"module must be an nn.Module or 'package.file:factory', not a {type(module).__name__}.",
    )
    if not isinstance(module, FlowModel):
        return UserObjects(module, call, null)
    if (stored := get_user_objects(module)) is None:
        raise WtaflowError(f"module is a {module.backbone.family} model. Pass your own network, or wrap it.")
    return UserObjects(stored.module, call or stored.call, stored.null if null is None else null)


def build_from_factory(spec: str) -> nn.Module:
    """Import a function or class, call it without arguments, and return the module that it builds.

    Args:
        spec: "package.file:factory", with the working directory on the import path;
            "directory/package.file:factory", which imports from that directory; or
            "path/to/file.py:factory", with the file's directory on the import path too.

    Raises:
        WtaflowError: If the factory is not found, fails, or returns something other than an `nn.Module`.
    """
    factory = import_function(spec)
    with _convert_errors(f"{spec} failed when it was called without arguments"):
        module = factory()
    require(isinstance(module, nn.Module), f"{spec} returned a {type(module).__name__}, not an nn.Module.")
    return module


def import_function(spec: str) -> Any:
    """Import the function or class that `spec` names as for `build_from_factory`, or raise `WtaflowError`."""
    location, _, name = spec.rpartition(":")
    require(
        location and name, f"Name the function as package.file:name or path/to/file.py:name, not '{spec}'."
    )
    _add_import_path(Path.cwd())
    with _convert_errors(f"{location} cannot be imported"):
        source = _import_file(location) if location.endswith(".py") else _import_dotted(location)
    factory: Any = getattr(source, name, None)
    require(
        callable(factory) and not isinstance(factory, nn.Module),
        f"{location} has no function or class named '{name}'.",
    )
    return factory


def _import_dotted(location: str) -> ModuleType:
    """Import "package.file", or "directory/package.file" from that directory."""
    directory, _, name = location.rpartition("/")
    if directory:
        _add_import_path(Path(directory).expanduser().resolve())
    return importlib.import_module(name)


def _import_file(location: str) -> ModuleType:
    path = Path(location).expanduser()
    require(path.is_file(), f"There is no file at {path}.")
    _add_import_path(path.resolve().parent)
    name = f"wtaflow_factory_{path.stem}"  # The bare stem could shadow an installed package.
    spec: Any = importlib.util.spec_from_file_location(name, path)
    source = importlib.util.module_from_spec(spec)
    sys.modules[name] = source  # Dataclasses and pickle look it up there.
    spec.loader.exec_module(source)
    return source


def _add_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


@contextmanager
def _convert_errors(prefix: str) -> Iterator[None]:
    """Convert any exception from the user's code to a one-line `WtaflowError` that starts with `prefix`."""
    try:
        yield
    except WtaflowError:
        raise
    except Exception as error:
        raise WtaflowError(f"{prefix}: {type(error).__name__}: {get_first_line(error)}") from error
