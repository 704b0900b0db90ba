"""Exceptions for errors that the user can fix."""

import importlib
from types import ModuleType


class WtaflowError(ValueError):
    """A problem that the user can fix. Its message names the cause; the command line prints only that."""


class DamagedImageError(WtaflowError):
    """One image cannot be read. The rest of its dataset may be fine."""


class DivergedError(WtaflowError):
    """Training diverged. A lower learning rate may succeed."""


def require(condition: object, message: str) -> None:
    """Raise `WtaflowError` with `message` unless `condition` is true."""
    if not condition:
        raise WtaflowError(message)


def get_first_line(error: Exception) -> str:
    """Return the first line of a library's error message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise WtaflowError(
            f"This needs {error.name}. In wtaflow's directory, run: pip install '.[{extra}]'"
        ) from error
