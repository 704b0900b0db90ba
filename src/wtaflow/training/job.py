"""`train`: resolves the model, data and recipe of a run, and starts or resumes its trainer."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from wtaflow.backbones.families import require_registered_backbone
from wtaflow.backbones.transformer import ImageTransformer
from wtaflow.checkpoints.loading import ModelSource, create, find_pretrained_directory, load
from wtaflow.checkpoints.model_directory import load_model
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.config import Architecture, Recipe, TrainingRuntimeConfig
from wtaflow.config.commands import TrainConfig
from wtaflow.config.keywords import TrainKeywords
from wtaflow.config.recipes import RECIPES
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import should_drop_classes
from wtaflow.data.examples import PairedExamples
from wtaflow.data.images import ImageDataset
from wtaflow.data.sources import ImageSource
from wtaflow.errors import WtaflowError, import_extra, require
from wtaflow.objectives.estimated import check_shortlist
from wtaflow.objectives.selector import create_strategy
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.randomness import use_seed
from wtaflow.training import recipes
from wtaflow.training.checkpointing import open_run, read_default_recipe, roll_back_run, save_pretrained
from wtaflow.training.divergence import DivergenceDetector
from wtaflow.training.inputs import TrainingData, create_examples, get_class_names, open_source
from wtaflow.training.monitor import Monitor
from wtaflow.training.trainer import Trainer
from wtaflow.wrappers.model_utils import copy_for_training, get_user_objects

log = logging.getLogger(__name__)

MIN_EMA_PROGRESS = 0.5


def train(
    init: ModelSource | Architecture,
    data: TrainingData,
    out: str | Path,
    *,
    recipe: str | Recipe | None = None,
    new_classes: bool = False,
    skip_damaged: bool = False,
    reference: ImageSource | None = None,
    **options: Unpack[TrainKeywords],
) -> FlowModel:
    """Post-train a copy of `init` so that random codes compete for its targets. The same call resumes.

    The default is balanced competition, which is wtaflow's objective. An image model of 10 million parameters
    or more, or a call that gives `selection="exact"` or a number of `candidates`, gets the paper's, which
    gives rare modes extra weight.

    Under torchrun the processes share each batch. A stop signal saves, and raises KeyboardInterrupt.

    Args:
        init: A model, anything that `load` takes, or an `Architecture` to train from scratch.
        data: A directory, list, parquet, tar, IDX or NumPy file, prepared shards, a data set, or "demo".
            For a model without an image format: floats [N, ...], or a pair of those and their conditions.
        out: The run directory.
        recipe: A `Recipe`, or a name such as "sit" (the paper's). By default one that suits `init`.
        new_classes: Replace the model's classes by those of `data`.
        skip_damaged: Read every image first, and exclude those that cannot be read.
        reference: Real images for `evaluate_every`.
        **options: Fields of `Recipe`, which override it, and of `TrainingRuntimeConfig`.

    Returns:
        The exponential moving average (EMA) of the weights, on the CPU.

    Raises:
        WtaflowError: If the arguments conflict with each other or with the run in `out`, or if training
            diverges. Diverged weights are never saved.

    Example:
        >>> model = wtaflow.train("demo", "my-images", "runs/mine", steps=500)
    """
    config = TrainConfig.from_options(
        options, recipe=recipe, new_classes=new_classes, skip_damaged=skip_damaged
    )
    return run_training(init, data, Path(out).expanduser(), config, reference)


@track_rank_failure
def run_training(
    init: ModelSource | Architecture,
    data: TrainingData,
    output_directory: Path,
    config: TrainConfig,
    reference: ImageSource | None = None,
) -> FlowModel:
    """Run `train` with its settings in `config`."""
    runtime = config.runtime
    world = init_distributed()
    device = choose_device(runtime.device)
    run = RunDirectory(output_directory)
    defaults = read_default_recipe(run)
    if isinstance(init, Architecture):
        source = open_source(data, True, config.skip_damaged, world)
        defaults = defaults or RECIPES["pretrain"]
        recipe = recipes.resolve_recipe(config.recipe or defaults, config.recipe_overrides)
        model = create(init, get_class_names(source), seed=recipe.seed)
        pretrained = None
    else:
        model = copy_for_training(init) if isinstance(init, FlowModel) else load(init)
        source = open_source(data, model.image_format is not None, config.skip_damaged, world)
        new_classes = config.new_classes
        if isinstance(source, ImageDataset) and should_drop_classes(model, source):
            log.info("%s has no labels, so the model becomes unconditional.", source.name)
            new_classes = True
        if isinstance(source, PairedExamples):
            defaults = defaults or recipes.get_distillation_recipe(model)
        else:
            defaults = defaults or recipes.get_default_recipe(model, new_classes, config.recipe_overrides)
        recipe = recipes.resolve_recipe(config.recipe or defaults, config.recipe_overrides)
        if new_classes:
            replace_classes(model, get_class_names(source))
        pretrained = _find_baseline(init, model, new_classes)
    examples = create_examples(model, source, device)
    schedule = recipes.Schedule(recipe, examples.size)
    _check_settings(model, schedule, runtime)
    own_code = get_user_objects(init) if isinstance(init, FlowModel) else None
    monitor = Monitor(run, model, own_code, schedule, reference, runtime, world)

    with open_run(run, model, examples, recipe, defaults, world):
        world.run_on_main(lambda: save_pretrained(run, pretrained))
        set_objective(model, recipe, isinstance(examples, PairedExamples))
        # The trainer is a temporary, so that its optimizer state is freed before the result is loaded.
        _resume_and_train(run, Trainer(model, examples, recipe, runtime, world), monitor)
        return load_model(run.get_checkpoint_path(schedule.steps), own_code)


def _resume_and_train(run: RunDirectory, trainer: Trainer, monitor: Monitor) -> None:
    """Restore the newest valid checkpoint, if any, and train until the last step."""
    world = trainer.world
    total_steps = trainer.schedule.steps
    health = DivergenceDetector(run, trainer.loss, trainer.weights, trainer.loader, trainer.micro_batch_size)
    if step := world.run_on_main(lambda: roll_back_run(run)):
        trainer.load_checkpoint(run, step)
    if step == total_steps:
        health.check_finished_run()
        log.info("%s has already finished its %d steps.", run.path, total_steps)
        return
    action = f"Resuming {run.path} after step {step}" if step else f"Training {run.path}"
    devices = f"{world.size} × {trainer.device.type}" if world.size > 1 else trainer.device
    length = f"{total_steps} steps at batch size {trainer.recipe.batch_size}"
    log.info("%s: %s, %s, on %s.", action, trainer.model.objective, length, devices)
    trainer.run_loop(run, health, monitor)


def _check_settings(model: FlowModel, schedule: recipes.Schedule, runtime: TrainingRuntimeConfig) -> None:
    """Reject invalid settings, and warn of ineffective ones, before anything is written."""
    recipe = schedule.recipe
    if get_user_objects(model) is None:
        require_registered_backbone(model.backbone)
    require(
        not runtime.fsdp or create_strategy(recipe, recipe.seed).supports_sharding,
        f"selection={recipe.selection!r} needs the whole model on each device, so it does not support fsdp.",
    )
    check_shortlist(recipe.shortlist, recipe.candidates)
    require(
        recipe.optimizer != "gmuon" or model.backbone.get_profile().get_hidden_matrices(),
        "This model has no hidden matrices for optimizer='gmuon'.",
    )
    require(
        recipe.candidates or any(weight.requires_grad for weight in model.backbone.parameters()),
        "This model trains only its codes, so it needs candidates of at least 1; got 0.",
    )
    if recipe.selection == "balanced" and recipe.candidates > 1:
        log.warning(
            "Balanced competition uses one candidate for each example; got candidates=%d.", recipe.candidates
        )
    if recipe.selection != "balanced" and recipe.pool:
        log.warning("The pool is not used by %s selection. Add --selection balanced.", recipe.selection)
    if runtime.tensorboard:
        import_extra("torch.utils.tensorboard", "tensorboard")
    if (fraction := schedule.estimate_ema_progress()) < MIN_EMA_PROGRESS:
        log.warning(
            "A run returns the average of its weights (EMA). With ema_decay=%g, that will hold only about "
            "%.0f%% of what %d steps learn. Add --ema-ramp (ema_ramp=True) to fit it to the run's length.",
            *(recipe.ema_decay, 100 * fraction, schedule.steps),
        )


def replace_classes(model: FlowModel, names: tuple[str, ...]) -> None:
    """Replace the classes of `model` by `names`, in place."""
    if not isinstance(model.backbone, ImageTransformer):
        raise WtaflowError(f"A {model.backbone.family} model has no classes to replace.")
    model.class_names = names
    model.backbone.reset_classes(len(names))


def set_objective(model: FlowModel, recipe: Recipe, is_distilled: bool = False) -> None:
    """Prepare `model` for `recipe` in place, which may add or remove its codes."""
    # Stored sampling settings were tuned for the current weights. A student stores its step count.
    model.sampling = {"steps": recipe.student_steps} if is_distilled and recipe.times == "few-step" else {}
    objective = create_strategy(recipe, 0).describe_objective(recipe.candidates)
    model.objective = "distillation by reflow" if is_distilled else objective
    if recipe.times == "uniform":
        model.flow = replace(model.flow, logit_normal=None)
    if not recipe.candidates:
        model.conditioner = None  # Plain flow matching would leave any codes stale.
    elif not model.code_dim:
        with use_seed(recipe.seed):
            model.add_codes(recipe.code_dim, recipe.code_variant)


def drop_untrained_codes(model: FlowModel) -> FlowModel:
    """Return `model`, or a model with only its backbone if its codes have no effect yet."""
    if not model.code_dim:
        return model
    offsets = model.compute_offsets(torch.ones(model.code_dim, device=model.device))
    if any(offset.any() for offset in offsets.values()):
        return model
    return FlowModel(model.backbone, model.flow, model.image_format, model.class_names).train(model.training)


def _find_baseline(init: ModelSource, model: FlowModel, new_classes: bool) -> FlowModel | None:
    """Return the model before any post-training: `model` itself, or an earlier run's initial model."""
    if not (plain := drop_untrained_codes(model)).code_dim:
        return plain
    earlier = None if new_classes else find_pretrained_directory(init)
    return None if earlier is None else load(earlier)
