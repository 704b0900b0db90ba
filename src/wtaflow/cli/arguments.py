"""From the strings of a command line to the objects that the public functions take.

The imports are inside the functions, because they load PyTorch, which `--help` does not need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import OmitArgPrefixes, arg, configure

import wtaflow
from wtaflow.cli import flags
from wtaflow.errors import require


@configure(OmitArgPrefixes)
@dataclass(frozen=True)
class GuideFlags:
    """The guide, and the networks of wrapped models."""

    guide: str | None = None
    """cfg, internal, or a weaker model for AutoGuidance. Unset: the protocol's, the model's own, or cfg."""
    module: flags.Module = None
    guide_module: Annotated[str | None, arg(metavar="FILE:FACTORY")] = None
    """For a wrapped guide, the function that builds its network. Unset: the same as --module."""

    def resolve_guide(self, model: Any) -> Any:
        """Return the guide that --guide names or, given only --guide-module, the one that `model` stores."""
        from wtaflow.checkpoints.loading import ensure_model_loaded
        from wtaflow.sampling.guide_loading import load_guide

        guide = self.guide
        if guide is None and self.guide_module is not None:
            guide = ensure_model_loaded(model).sampling.get("guide", "cfg")
        if guide is None or not (self.module or self.guide_module):
            return guide
        return load_guide(guide, self.module, self.guide_module)


@configure(OmitArgPrefixes)
@dataclass(frozen=True)
class PointFlags(GuideFlags):
    """The guide, the networks of wrapped models, and a sweep that supplies the sampling settings."""

    best_of: Path | None = None
    """A sweep of this model, whose best point gives λ, γ, the solver and its steps."""
    min_recall: float = 0.0
    """Take its best point at this recall or more."""

    def resolve_point(self, model: "wtaflow.FlowModel", steps: int | None) -> dict[str, Any]:
        """Return the sampling keywords that --best-of and --guide stand for."""
        require(self.best_of or not self.min_recall, "--min-recall needs --best-of.")
        guide = self.resolve_guide(model)
        if self.best_of is None:
            return {"guide": guide}
        return wtaflow.best_setting(self.best_of, model, min_recall=self.min_recall, steps=steps, guide=guide)


def resolve_model(source: str, module: str | None) -> Any:
    """Return a wrapped model, loaded around its --module. Any other source is returned unchanged."""
    return source if module is None else wtaflow.load(source, module=module)


def parse_reference(sources: Sequence[str]) -> Any:
    """Return the one source of --reference, a list of several, or None."""
    return sources[0] if len(sources) == 1 else list(sources) or None


def import_metric(name: str | None) -> Any:
    """Return the function that --metric names."""
    from wtaflow.wrappers.factories import import_function

    return name and import_function(name)


def load_conditions(path: Path | None) -> Any:
    """Return the contents of the --conditions file."""
    from wtaflow.data.tensor_files import read_conditions

    return path and read_conditions(path)
