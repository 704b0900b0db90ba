"""Flags: those that are derived from a command's config, and those that several commands share."""

from dataclasses import Field, field, fields, make_dataclass, replace
from typing import Annotated, Any

from tyro.conf import FlagCreatePairsOff, OmitArgPrefixes, arg

from wtaflow.config import Recipe, Settings
from wtaflow.config.commands import AdaptConfig, CommandConfig, DistillConfig, TrainConfig
from wtaflow.config.recipes import BALANCED, DISTILL, RECIPES, SIT

Switch = Annotated[bool, FlagCreatePairsOff]
Model = Annotated[str, arg(metavar="MODEL")]
Images = Annotated[str, arg(metavar="IMAGES")]
Protocol = Annotated[
    str | None, arg(help="Published settings: controlled, sit, sit-cfg3, repa, jit, rae or raev2.")
]
Revision = Annotated[
    str | None, arg(help="For a model on the Hub, a branch, tag or commit hash. Unset: the latest commit.")
]
Module = Annotated[
    str | None,
    arg(
        metavar="FILE:FACTORY",
        help="For a wrapped model, the function that builds its network, as package.file:factory.",
    ),
]
Metric = Annotated[
    str | None,
    arg(
        metavar="FILE:FUNCTION",
        help="Score by your own function of the samples, as package.file:function. Lower is better.",
    ),
]

DEFAULT_RECIPES = {
    TrainConfig: (BALANCED, replace(SIT, ema_ramp=True)),
    DistillConfig: (DISTILL,),
    AdaptConfig: (RECIPES["adapter"],),
}
"""The recipe whose values a command's help shows as defaults and, if it differs, that of a large SiT."""


class Options:
    """Parsed flags of settings. All default to None, so that only the user's override a model or recipe."""

    def to_keywords(self) -> dict[str, Any]:
        """Return the flags that the user gave, as the public function's keyword arguments."""
        keywords: dict[str, Any] = {}
        for name, value in vars(self).items():
            if value is not None:
                keywords |= value.to_keywords() if isinstance(value, Options) else {name: value}
        return keywords


def derive_flags(config: type[CommandConfig] | type[Settings]) -> object:
    """Return the annotation that gives an `Options` parameter a flag for each setting of `config`."""
    if issubclass(config, Settings):
        return arg(constructor=_build_group(config, (config,), set()), prefix_name=False)
    groups: list[tuple[str, Any]] = []
    excluded = set(config.unsupported)
    for name, group in reversed(config.get_groups().items()):  # The last group declares a shared setting.
        defaults = DEFAULT_RECIPES[config] if group is Recipe else (group,)
        groups.insert(0, (name.removesuffix("_overrides"), _build_group(group, defaults, excluded)))
        excluded.update(setting.name for setting in fields(group))
    return arg(constructor=make_dataclass(config.__name__, groups, bases=(Options,)), name="")


def _build_group(group: type[Settings], defaults: tuple[object, ...], excluded: set[str]) -> Any:
    flags = [_build_flag(setting, defaults) for setting in fields(group) if setting.name not in excluded]
    options = make_dataclass(group.__name__, flags, bases=(Options,), namespace={"__doc__": group.__doc__})
    return Annotated[options, OmitArgPrefixes]


def _build_flag(setting: Field[Any], defaults: tuple[object, ...]) -> tuple[str, Any, Any]:
    values = list(dict.fromkeys(_format_value(getattr(source, setting.name)) for source in defaults))
    text = "; for a large SiT, ".join(value or "unset" for value in values)
    hint = arg(help_behavior_hint=f"(default: {text})" if any(values) else "")
    annotation: Any = setting.type
    return setting.name, Annotated[annotation | None, hint], field(default=None, metadata=setting.metadata)


def _format_value(value: object) -> str:
    return " ".join(
        str(item) for item in (value if isinstance(value, tuple) else (value,)) if item is not None
    )
