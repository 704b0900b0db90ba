"""`distill`: compress one sampler setting into one or two network calls, by reflow."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.config import SamplingConfig, TeacherConfig, TrainingRuntimeConfig
from wtaflow.config.commands import DistillConfig, TrainConfig
from wtaflow.config.keywords import DistillKeywords
from wtaflow.core.batches import to_conditions
from wtaflow.core.conditioning import Conditions, get_row_counts
from wtaflow.core.labels import check_labels
from wtaflow.core.model import FlowModel
from wtaflow.data.tensors import TensorExamples
from wtaflow.errors import require
from wtaflow.migrations.distillation import restore_teacher_flow
from wtaflow.migrations.flows import read_version_3_student
from wtaflow.objectives.batch import sample_candidates
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.randomness import PerExampleRng, get_shuffled_indices
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.sampler import SamplerInputs, sample_batch, validate_sampling_config
from wtaflow.sampling.solvers import find_solver
from wtaflow.training import recipes
from wtaflow.training.checkpointing import read_default_recipe
from wtaflow.training.job import drop_untrained_codes, run_training
from wtaflow.wrappers.model_utils import copy_for_training
from wtaflow.wrappers.wrapped import WrappedBackbone

BATCHES_PER_ROUND = 32
PASSES_PER_ROUND = 8
"""Sampling a pair costs several times as much as training on it, so each round's pairs are reused."""
MAX_DATA_PREDICTION_STEPS = {"all": 2, "lora": 1, "codes": 0}
"""By which weights train, the most steps at which a noise predictor's student predicts the data.

For more steps, relearning the output costs more than it gains. docs/diffusion.md has the measurements.
"""


@track_rank_failure
def distill(
    model: ModelSource,
    out: str | Path,
    *,
    guide: ModelSource | None = None,
    labels: Conditions | Sequence[int] = None,
    **options: Unpack[DistillKeywords],
) -> FlowModel:
    """Train a copy of `model` to make in one or two Euler steps what `model` makes in many.

    This is reflow: the student learns its frozen teacher's own pairs of noise and sample. It needs no data,
    and the result needs no guide. The same call resumes, and under torchrun the processes share each batch.
    A model that `improve` wrote teaches at its own sampling settings, unless it is given others.

    Args:
        model: The teacher, or anything that `load` takes.
        out: The run directory.
        guide: The teacher's guide, if `guidance` is not 0: "cfg" by default, "internal", or a weaker model.
        labels: The labels or conditions to draw from, with a row for each. By default they are all the
            model's classes, equally often.
        **options: The teacher's `code_scale`, `guidance`, `solver` and `teacher_steps` and the other fields
            of `TeacherConfig`, `Recipe` and `TrainingRuntimeConfig`. `steps` counts training steps.

    Returns:
        The student's EMA weights, on the CPU. It stores `student_steps` as its default number of
        sampling steps. For one or two steps, a noise predictor's student predicts the clean sample.

    Raises:
        WtaflowError: If the settings do not suit the model or the run in `out`.

    Example:
        >>> fast = wtaflow.distill("demo", "runs/fast", guidance=1.0, guide="demo-guide")
        >>> images = wtaflow.sample(fast, count=16, steps=2)
    """
    init_distributed()  # Selects this process's GPU, on which the teacher must run too.
    config = DistillConfig.from_options(options)
    teacher = ensure_model_loaded(model)
    fallback = {
        "solver": TeacherConfig.solver,
        "steps": min(TeacherConfig.teacher_steps, teacher.flow.max_steps),
    }
    guide, defaults = apply_protocol(teacher, None, guide, fallback | teacher.sampling)
    defaults["teacher_steps"] = defaults.pop("steps")
    point = TeacherConfig(**defaults | dict(config.teacher_overrides)).to_sampling_config()
    directory = Path(out).expanduser()
    return run_distillation(teacher, guide, point, labels, directory, config.recipe_overrides, config.runtime)


class StoredPairs(TensorExamples):
    """A teacher's stored samples. Row i came from the noise and code of index i at the run's seed."""

    def get_paired_rng(self, draws: PerExampleRng) -> PerExampleRng:
        """Return the indices whose noise and code generated these examples."""
        return draws.select_examples(get_shuffled_indices(draws, len(self.data)))


def run_distillation(
    teacher: FlowModel,
    guide: ModelSource,
    point: SamplingConfig,
    source: Conditions | Sequence[int] | StoredPairs,
    output_directory: Path,
    recipe_overrides: Mapping[str, Any],
    runtime: TrainingRuntimeConfig,
) -> FlowModel:
    """Run `distill` from config dataclasses.

    `source` is the labels or conditions to sample `teacher` with, or else its stored samples at `point`.
    """
    resolved_guide = resolve_guide(guide) if point.guidance else "cfg"
    validate_sampling_config(teacher, resolved_guide, point)
    require(point.solver != "sde", "Distillation requires a deterministic solver, so not the SDE.")
    run = RunDirectory(output_directory)
    stored_recipe = read_default_recipe(run)
    recipe = recipes.resolve_recipe(
        stored_recipe or recipes.get_distillation_recipe(teacher), recipe_overrides
    )
    student = create_student(teacher, point.code_scale, recipe.student_steps, run)
    recipe = replace(recipe, candidates=int(student.code_dim > 0))
    require(
        any(weight.requires_grad for weight in student.parameters()),
        "The student has no trainable weights: the network is frozen and its codes have no effect. "
        "Wrap it with trains='all' or trains='lora'.",
    )
    require(
        recipe.student_steps <= student.flow.max_steps,
        f"student_steps must be at most {student.flow.max_steps} for this model, not {recipe.student_steps}.",
    )
    train_config = TrainConfig(recipe=recipe, runtime=runtime)
    if isinstance(source, StoredPairs):
        return run_training(student, source, output_directory, train_config)
    sample_count = recipes.Schedule(recipe, None).steps * recipe.batch_size // PASSES_PER_ROUND
    forward_passes = sample_count * find_solver(point.solver).count_evaluations(point.steps)
    generator = SampleGenerator(teacher, resolved_guide, runtime, forward_passes)
    pairs = TeacherPairs(generator, point, source, recipe.batch_size)
    if stored_recipe:
        stored_fingerprint = run.read_manifest()["data"]
        restore_teacher_flow(generator, lambda: pairs.compute_fingerprint() == stored_fingerprint)
    return run_training(student, pairs, output_directory, train_config)


def count_teacher_batches(steps: int) -> int:
    """Return how many batches the teacher samples for a distillation run of `steps` training steps."""
    round_count, remainder = divmod(steps, BATCHES_PER_ROUND * PASSES_PER_ROUND)
    return round_count * BATCHES_PER_ROUND + min(remainder, BATCHES_PER_ROUND)


class TeacherPairs:
    """An endless stream of a teacher's samples, each made from the noise and code that it will train with."""

    size: int | None = None

    def __init__(
        self,
        teacher: SampleGenerator,
        point: SamplingConfig,
        labels: Conditions | Sequence[int],
        batch_size: int,
    ) -> None:
        self._teacher = teacher
        self._point = point
        self._round_size = batch_size * BATCHES_PER_ROUND
        self._cache: dict[PerExampleRng, tuple[Tensor, Conditions]] = {}
        backbone = teacher.model.backbone
        require(backbone.shape, "The shape of this model's samples is not known. Wrap it with an example.")
        if labels is None and backbone.num_classes:
            labels = range(backbone.num_classes)
        conditions = to_conditions(labels)
        check_labels(backbone, conditions)
        self._conditions = TensorExamples(
            (torch.zeros(max(get_row_counts(conditions), default=1), 1), conditions)
        )

    def compute_fingerprint(self) -> str:
        """Return a digest of the teacher, its guide, its sampler settings and the conditions."""
        networks = (self._teacher.model, self._teacher.guide)
        names = [
            compute_model_fingerprint(network) if isinstance(network, FlowModel) else network
            for network in networks
        ]
        identity = ascii((names, self._point.get_non_defaults(), self._conditions.compute_fingerprint()))
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    def prefetch(self, upcoming: Sequence[PerExampleRng]) -> None:
        """Do nothing, because the pairs are generated on demand."""

    def get_paired_rng(self, draws: PerExampleRng) -> PerExampleRng:
        """Return the indices in the data order at which these examples' pairs were first used."""
        round_start = draws.start - draws.start % (self._round_size * PASSES_PER_ROUND)
        return replace(draws, start=round_start + draws.start % self._round_size)

    def load_batch(self, draws: PerExampleRng) -> tuple[Tensor, Conditions]:
        """Return the teacher's samples for these indices in the data order, and their conditions."""
        first = self.get_paired_rng(draws)
        if first not in self._cache:
            self._cache = {
                key: batch
                for key, batch in self._cache.items()
                if abs(first.start - key.start) < self._round_size
            }
            self._cache[first] = self.generate_samples(first)
        return self._cache[first]

    def generate_samples(self, draws: PerExampleRng) -> tuple[Tensor, Conditions]:
        """Generate samples from the noise and codes of exactly these indices, with their conditions."""
        teacher = self._teacher
        labels = self._conditions.get_conditions(draws)
        noise, codes = sample_candidates(draws, teacher.model.backbone.shape, 1, teacher.model.code_dim)
        inputs = SamplerInputs(draws, labels, noise, None if codes is None else codes[:, 0])
        samples = [
            sample_batch(teacher.model, teacher.guide, batch, self._point, teacher.precision, decode=False)
            for batch in inputs.split(teacher.batch_size)
        ]
        return torch.cat(samples), labels


@torch.no_grad()
def create_student(
    teacher: FlowModel, code_scale: float, steps: int = 2, run: RunDirectory | None = None
) -> FlowModel:
    """Return a copy to distill for `steps` steps. Its codes at λ = 1 are the teacher's at `code_scale`.

    It has no codes if the teacher's have no effect. A `run` of an earlier release keeps its student.
    """
    stored = None if run is None else read_version_3_student(teacher.flow, run)
    has_codes = code_scale != 0 and (stored[1] if stored else drop_untrained_codes(teacher).code_dim > 0)
    student = copy_for_training(teacher)
    trains = student.backbone.config.trains if isinstance(student.backbone, WrappedBackbone) else "all"
    if trains == "all" and not any(weight.requires_grad for weight in student.backbone.parameters()):
        if has_codes:
            trains = "codes"
        else:  # The caller froze the teacher, and the student would have nothing to train.
            student = copy.deepcopy(teacher).requires_grad_()
    student.flow = stored[0] if stored else teacher.flow.build_student_flow()
    if steps > MAX_DATA_PREDICTION_STEPS[trains]:
        student.flow = replace(student.flow, prediction=teacher.flow.prediction)
    if not has_codes:
        student.conditioner = None
    for pathway in student.conditioner.pathways if student.conditioner else ():
        *_, last = (layer for layer in pathway.modules() if isinstance(layer, nn.Linear))
        for weight in last.parameters():
            weight.mul_(code_scale)
    return student
