"""Declaring a setting, and checking a value against its declaration."""

import math
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin

from wtaflow.config.limits import (
    MAX_MAGNITUDE,
    MAX_SAMPLES,
)
from wtaflow.errors import WtaflowError, require

T = TypeVar("T")


def declare_option(default: T, help: str, *, min: float = -MAX_MAGNITUDE, max: float = MAX_MAGNITUDE) -> T:
    """Return a dataclass field with its help text and the range of its numeric values."""
    return field(default=default, metadata={"help": help, "range": (min, max)})


def validate_value(
    name: str, value: Any, annotation: Any, min: float = -MAX_MAGNITUDE, max: float = MAX_MAGNITUDE
) -> Any:
    """Return an argument as plain Python values, once its type and range have been checked.

    A list, an array or one number may stand for a tuple, and a NumPy or PyTorch scalar for a number.

    Args:
        name: The argument's name, for error messages.
        value: The value that the caller passed.
        annotation: Its type: bool, int, float, str, a Literal, a tuple of these, or one of them `| None`.
        min: The minimum of each number in it.
        max: The maximum of each number in it.

    Raises:
        WtaflowError: If the value is of another type, or out of range.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):  # A Literal with None is the second.
        (required,) = set(members) - {NoneType}
        return None if value is None else validate_value(name, value, required, min, max)
    if origin is Literal:
        require(value in members, f"{name} must be one of {members}, not {value!r}.")
        return members[members.index(value)]
    if origin is tuple:
        is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
        values = tuple(value) if is_iterable else () if value is None else (value,)
        annotations = members[:1] * len(values) if members[-1] is ... else members
        require(
            len(values) == len(annotations),
            f"{name} takes {len(annotations)} numbers together, not {value!r}.",
        )
        return tuple(validate_value(name, *pair, min, max) for pair in zip(values, annotations, strict=True))
    if annotation is bool:
        require(value in (True, False), f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if annotation is str:
        require(isinstance(value, str | os.PathLike), f"{name} must be text, not {value!r}.")
        return os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, Integral if annotation is int else Real):
        raise WtaflowError(f"{name} must be a {'whole ' if annotation is int else ''}number, not {value!r}.")
    number: Any = value
    require(isinstance(number, Integral) or math.isfinite(number), f"{name} must be finite, not {number}.")
    require(number >= min, f"{name} must be at least {min:,}, not {number}.")
    require(number <= max, f"{name} must be at most {max:,}, not {number}.")
    return number


def validate_count(count: int, name: str = "count", *, min: int = 1) -> None:
    """Validate that a sample count is an integer from `min` to `MAX_SAMPLES`.

    Raises:
        WtaflowError: With a message that calls the number `name`.
    """
    validate_value(name, count, int, min, MAX_SAMPLES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, each of which is checked against its annotation and its range."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = validate_value(
                setting.name, getattr(self, setting.name), setting.type, *setting.metadata["range"]
            )
            object.__setattr__(self, setting.name, value)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build the settings from keyword arguments. Raise `WtaflowError` if one is unknown or invalid."""
        return cls(**split_options(options, cls)[0])

    def get_non_defaults(self, *, always: Container[str] = (), never: Container[str] = ()) -> dict[str, Any]:
        """Return the settings that differ from their defaults, with those in `always` and none in `never`."""
        return {
            setting.name: getattr(self, setting.name)
            for setting in fields(self)
            if setting.name not in never
            and (setting.name in always or getattr(self, setting.name) != setting.default)
        }


def split_options(options: Mapping[str, Any], *groups: type[Settings]) -> list[dict[str, Any]]:
    """Return the keyword arguments that belong to each group of settings. Reject any that none has."""
    names = [{setting.name for setting in fields(group)} for group in groups]
    known = set().union(*names)
    for name in options:
        require(name in known, f"There is no setting '{name}'. The settings are: {', '.join(sorted(known))}.")
    return [{name: value for name, value in options.items() if name in group_names} for group_names in names]
