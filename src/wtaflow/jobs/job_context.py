"""The immutable inputs that every stage of a job shares, and the variants that the stages compare."""

from dataclasses import dataclass
from pathlib import Path

from wtaflow.config import ComparisonConfig, SamplingConfig, TrainingRuntimeConfig
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import GUIDE_DIRECTORY
from wtaflow.evaluation.base_reference import BaseReference
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.evaluation.ranking import MetricFunction
from wtaflow.runtime.distributed import World
from wtaflow.sampling.guidance import Guide
from wtaflow.sweeps.named_model import NamedModel
from wtaflow.sweeps.rows import PRETRAINED
from wtaflow.sweeps.sample_commands import ModelSources

RUNS_DIRECTORY = "runs"
POST_TRAINED_GUIDE_DIRECTORY = "post-trained-guide"
"""The baseline's guide is stored with the pretrained model instead."""
MAX_DISTILLED_CALLS = 4
MIN_TEACHER_CALLS = 8
MIN_MANY_STEPS = 20


@dataclass(frozen=True, eq=False)
class Variant:
    """One of the models that a job compares, with the guide that it samples with."""

    name: str
    model: FlowModel
    guide: Guide


@dataclass(frozen=True)
class JobContext:
    """A job's validated arguments, other than its data.

    Attributes:
        initial_model: The model that training starts from.
        baseline: `initial_model` without untrained codes. The continued model shares its guide.
        guide: The post-trained model's guide. It differs from the baseline's only if it is post-trained.
        base_point: The sampler settings that the search does not vary, with the seed of the search's noise.
        module: The source of a wrapped model's network, for the commands in the report.
        guide_module: The same for a wrapped guide, if it differs.
        has_data: False if the job trains on synthetic data.
        is_legacy: Whether the job began before version 3 of improve.json.
    """

    directory: Path
    config: ComparisonConfig
    runtime: TrainingRuntimeConfig
    world: World
    initial_model: FlowModel
    baseline: Variant
    guide: Guide
    base_point: SamplingConfig
    module: object
    guide_module: object
    space: str
    metric: MetricFunction | None
    has_data: bool
    is_legacy: bool

    @property
    def has_distillation(self) -> bool:
        """Whether so few calls are requested that a distilled model may win."""
        return min(self.config.calls) <= MAX_DISTILLED_CALLS

    @property
    def teacher_calls(self) -> int:
        """The number of calls at which the distillation teacher is selected and sampled."""
        large_calls = (calls for calls in self.config.calls if calls >= MIN_TEACHER_CALLS)
        return min(min(large_calls, default=MIN_TEACHER_CALLS), self.initial_model.flow.max_steps)

    @property
    def search_calls(self) -> tuple[int, ...]:
        """The numbers of calls at which every variant but the distilled one is searched."""
        if self.has_distillation and self.has_data:
            return tuple(sorted({*self.config.calls, self.teacher_calls}))
        return self.config.calls

    @property
    def many_steps(self) -> int:
        """The sampling steps of the pretrained model's many-step score."""
        return min(max(MIN_MANY_STEPS, 2 * max(self.config.calls)), self.initial_model.flow.max_steps)

    def get_model_directory(self, name: str) -> Path:
        """Return the model or run directory of the variant `name`."""
        return self.directory / name if name == PRETRAINED else self.directory / RUNS_DIRECTORY / name


def prepare_for_evaluation(context: JobContext, variant: Variant, reference: BaseReference) -> NamedModel:
    """Return `variant` in measurable form. Its weights stay on the device while the result is referenced."""
    guide_source: str | Path = context.directory / POST_TRAINED_GUIDE_DIRECTORY
    if isinstance(variant.guide, str):
        guide_source = variant.guide
    elif variant.guide is context.baseline.guide:
        guide_source = context.directory / PRETRAINED / GUIDE_DIRECTORY
    directory = context.get_model_directory(variant.name)
    sources = ModelSources(directory, guide_source, context.module, context.guide_module)
    measured = ModelEvaluator(variant.model, variant.guide, reference, context.runtime, 0)
    return NamedModel(variant.name, measured, sources)
