"""One config for each command. The public function builds it from its keywords and passes it inward.

The command's flags and its typed keywords in `keywords.py` are derived from the same class.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self

from wtaflow.config.base import Settings, split_options
from wtaflow.config.comparison import ComparisonConfig
from wtaflow.config.runtime import RuntimeConfig, TrainingRuntimeConfig
from wtaflow.config.sampling import GridConfig, SamplingConfig, SignatureConfig, TeacherConfig
from wtaflow.config.training import UNSUPPORTED_DISTILL_SETTINGS, AdapterConfig, Recipe
from wtaflow.errors import require

EVALUATION_SETTINGS = frozenset(["evaluate_every", "evaluate_count"])
"""The fields of `TrainingRuntimeConfig` that need the `reference` argument, which only `train` has."""


@dataclass(frozen=True, kw_only=True)
class CommandConfig:
    """The groups of settings that one command takes.

    A field holds an instance of its group or, where the defaults depend on the model, a dict of the keywords
    that the caller gave. The metadata of such an `_overrides` field names the group.
    """

    unsupported: ClassVar[frozenset[str]] = frozenset()
    """Settings of those groups that the command rejects, and that therefore get no flag."""

    @classmethod
    def get_groups(cls) -> dict[str, type[Settings]]:
        """Return the class of each group of settings, by field name."""
        entries = (entry for entry in fields(cls) if entry.default is MISSING)
        return {entry.name: entry.metadata.get("group", entry.type) for entry in entries}

    @classmethod
    def from_options(cls, options: Mapping[str, Any], **arguments: Any) -> Self:
        """Build the config from a public function's `**options`. `arguments` are its other fields.

        Raises:
            WtaflowError: If an option is unknown, has the wrong type or is out of range.
        """
        groups = cls.get_groups()
        for name, values in zip(groups, split_options(options, *groups.values()), strict=True):
            arguments[name] = values if name.endswith("_overrides") else groups[name](**values)
        return cls(**arguments)


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(CommandConfig):
    """The settings of `generate`."""

    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(CommandConfig):
    """The settings of `evaluate`."""

    sampling_overrides: Mapping[str, Any] = field(default_factory=dict, metadata={"group": SamplingConfig})
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(CommandConfig):
    """The settings of `sweep`."""

    grid: GridConfig = field(default_factory=GridConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


@dataclass(frozen=True, kw_only=True)
class CodesConfig(CommandConfig):
    """The settings of `analyse_codes`."""

    study: SignatureConfig = field(default_factory=SignatureConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(CommandConfig):
    """The settings of `train` and `plan`. The first three fields are `train`'s keywords of those names."""

    recipe: str | Recipe | None = None
    new_classes: bool = False
    skip_damaged: bool = False
    recipe_overrides: Mapping[str, Any] = field(default_factory=dict, metadata={"group": Recipe})
    runtime: TrainingRuntimeConfig = field(default_factory=TrainingRuntimeConfig)


@dataclass(frozen=True, kw_only=True)
class DistillConfig(CommandConfig):
    """The settings of `distill`."""

    unsupported = EVALUATION_SETTINGS | UNSUPPORTED_DISTILL_SETTINGS

    teacher_overrides: Mapping[str, Any] = field(default_factory=dict, metadata={"group": TeacherConfig})
    recipe_overrides: Mapping[str, Any] = field(default_factory=dict, metadata={"group": Recipe})
    runtime: TrainingRuntimeConfig = field(default_factory=TrainingRuntimeConfig)

    def __post_init__(self) -> None:
        _reject_evaluation_settings(self.runtime, "distill")
        names = ", ".join(
            sorted(UNSUPPORTED_DISTILL_SETTINGS & {*self.teacher_overrides, *self.recipe_overrides})
        )
        require(not names, f"Distillation trains on the teacher's own pairs, so it takes no {names}.")


@dataclass(frozen=True, kw_only=True)
class ImproveConfig(CommandConfig):
    """The settings of `improve`."""

    unsupported = EVALUATION_SETTINGS

    job: ComparisonConfig = field(default_factory=ComparisonConfig)
    runtime: TrainingRuntimeConfig = field(default_factory=TrainingRuntimeConfig)

    def __post_init__(self) -> None:
        _reject_evaluation_settings(self.runtime, "improve")


@dataclass(frozen=True, kw_only=True)
class AdaptConfig(CommandConfig):
    """The settings of `adapt` and `estimate_memory`."""

    unsupported = EVALUATION_SETTINGS | {"preview_every"}

    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    recipe_overrides: Mapping[str, Any] = field(default_factory=dict, metadata={"group": Recipe})
    runtime: TrainingRuntimeConfig = field(default_factory=TrainingRuntimeConfig)

    def __post_init__(self) -> None:
        adapter = self.adapter
        _reject_evaluation_settings(self.runtime, "adapt")
        require(
            not self.runtime.preview_every,
            f"adapt does not decode samples, so it takes no preview_every={self.runtime.preview_every}.",
        )
        require(
            adapter.trains != "all" or not (adapter.quantize or adapter.offload),
            "Only frozen weights can be quantised or offloaded. Choose --trains lora.",
        )
        require(
            not (adapter.offload and self.runtime.fsdp),
            "fsdp keeps its shards on the GPUs, so it cannot offload.",
        )


def _reject_evaluation_settings(runtime: TrainingRuntimeConfig, function_name: str) -> None:
    changed = runtime.get_non_defaults()
    given = ", ".join(f"{name}={value}" for name, value in changed.items() if name in EVALUATION_SETTINGS)
    require(not given, f"{function_name} has no reference data to evaluate against, so it takes no {given}.")
