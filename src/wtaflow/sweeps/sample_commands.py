"""The command that reproduces a measured point's samples."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wtaflow.assets import MODELS
from wtaflow.config import SamplingConfig
from wtaflow.config.sampling import POINT_SETTINGS
from wtaflow.core.model import FlowModel
from wtaflow.sampling.guidance import SELF_GUIDES


@dataclass(frozen=True)
class ModelSources:
    """The sources of a model and its guide. Each is a path, a name or a Python object.

    Attributes:
        model: The source of the model.
        guide: The source of the guide, or "cfg" or "internal".
        module: The network or factory of a wrapped model.
        guide_module: The network or factory of a wrapped guide, if that is not `module`.
    """

    model: object
    guide: object
    module: object = None
    guide_module: object = None

    def build_command(
        self,
        model: FlowModel,
        point: SamplingConfig,
        count: int,
        classes: Sequence[str],
        precision: str,
        preview_name: str | None,
    ) -> str:
        """Return a shell command, or else a Python call, that writes a point's samples to `preview_name`.

        It includes every setting that a model may store, so that stored defaults cannot change its result.
        Its paths are absolute, for `rebase_command` to make relative.
        """
        settings = {
            "count": count,
            **point.get_non_defaults(always=(*POINT_SETTINGS, "seed")),
            "precision": precision,
        }
        guides = {"guide": self.guide} if point.guidance else {}
        modules = {"module": self.module, "guide_module": self.guide_module if point.guidance else None}
        modules = {name: module for name, module in modules.items() if module is not None}
        sources = (self.model, *guides.values(), *modules.values())
        if preview_name and all(isinstance(source, str | Path) for source in sources):
            source_flags = {name: _make_source_absolute(source) for name, source in guides.items()}
            source_flags |= {name: _make_module_absolute(str(module)) for name, module in modules.items()}
            flags = _format_flags(settings | source_flags | {"classes": tuple(classes), "out": preview_name})
            return shlex.join(["wtaflow", "sample", _make_source_absolute(self.model), *flags])

        arguments = [f"{name}={value!r}" for name, value in settings.items()]
        if point.guidance:
            if self.guide_module is None:
                guide = _format_load_call(self.guide, "guide", self.module, "network")
            else:
                guide = _format_load_call(self.guide, "guide", self.guide_module, "guide_network")
            arguments.append(f"guide={guide}")
        model_expression = _format_load_call(self.model, "model", self.module, "network")
        if preview_name:
            if classes:
                arguments.append(f"classes={list(classes)!r}")
            return f"wtaflow.generate({model_expression}, {preview_name!r}, {', '.join(arguments)})"
        if model.backbone.takes_conditions:  # The reader supplies them: there is no preview to match.
            arguments[0] = "labels=conditions"
        return f"wtaflow.sample({model_expression}, {', '.join(arguments)})"


def _format_load_call(source: object, variable: str, module: object, module_variable: str) -> str:
    """Return a Python expression for a model or guide. An object without a path is named by its variable."""
    if not isinstance(source, str | Path):
        return variable
    if source in SELF_GUIDES:
        return repr(source)
    network = repr(_make_module_absolute(module)) if isinstance(module, str) else module_variable
    return f"wtaflow.load({_make_source_absolute(source)!r}{'' if module is None else f', module={network}'})"


def _format_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        values = value if isinstance(value, tuple) else (value,)
        if values:
            words += [f"--{name.replace('_', '-')}", *(str(item) for item in values if item is not True)]
    return words


def _make_source_absolute(source: object) -> str:
    """Make a path absolute. The name of a model or of a guide stays as it is."""
    is_name = isinstance(source, str) and (source in MODELS or source in SELF_GUIDES)
    path = Path(str(source)).expanduser()
    return str(source) if is_name or not path.exists() else str(path.absolute())


def _make_module_absolute(spec: str) -> str:
    """Make a factory's file absolute, or prefix a dotted name with the directory that it is imported from."""
    location, _, factory = spec.rpartition(":")
    path = Path(location).expanduser()
    package = path.with_name(path.name.partition(".")[0] or path.name)
    is_local = location.endswith(".py") or package.is_dir() or package.with_suffix(".py").is_file()
    return f"{path.absolute().as_posix()}:{factory}" if is_local else spec
