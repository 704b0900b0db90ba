"""`sweep`: a λ × γ frontier on shared noise, with the pretrained model as the baseline."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from torch import Tensor, nn

from wtaflow.checkpoints.loading import (
    ModelSource,
    ensure_model_loaded,
    find_pretrained_directory,
    resolve_model_directory,
)
from wtaflow.config import GridConfig
from wtaflow.config.commands import SweepConfig
from wtaflow.config.keywords import SweepKeywords
from wtaflow.core.conditioning import Conditions
from wtaflow.core.model import FlowModel
from wtaflow.core.saving import GUIDE_DIRECTORY
from wtaflow.data.sources import ImageSource
from wtaflow.errors import require
from wtaflow.evaluation.model_evaluator import ModelEvaluator, open_reference
from wtaflow.evaluation.ranking import MetricFunction
from wtaflow.evaluation.scoring import Scorer
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.progress import show_progress
from wtaflow.sampling.guidance import Guide, check_guide
from wtaflow.sampling.guide_loading import load_guide
from wtaflow.sampling.protocols import apply_protocol
from wtaflow.storage.job_directory import open_job_directory
from wtaflow.sweeps.baseline_guide import has_post_trained_backbone, load_baseline_guide
from wtaflow.sweeps.budgeted_sweep import allocate_evaluations, search_and_confirm
from wtaflow.sweeps.named_model import NamedModel, can_be_guided
from wtaflow.sweeps.reporting import report
from wtaflow.sweeps.result_store import ResultStore, check_sweep_directory
from wtaflow.sweeps.rows import PRETRAINED, Row
from wtaflow.sweeps.sample_commands import ModelSources
from wtaflow.sweeps.verdict import POST_TRAINED
from wtaflow.wrappers.model_utils import get_user_objects

log = logging.getLogger(__name__)

SEARCH_RANGES: dict[str, Any] = {
    "code_scales": tuple(index / 4 for index in range(-10, 11)),
    "guidances": tuple(index / 20 for index in range(61)),
}
"""A search's default ranges, from the paper: λ within ±2.5, and γ up to 3 in increments of 0.05."""


@track_rank_failure
def sweep(
    model: ModelSource,
    reference: ImageSource | Sequence[ImageSource] | tuple[Tensor, Conditions],
    out: str | Path,
    *,
    guide: ModelSource | None = None,
    protocol: str | None = None,
    pretrained: ModelSource | None = None,
    pretrained_guide: ModelSource | None = None,
    name: str | None = None,
    space: str | Sequence[str] = "auto",
    metric: MetricFunction | None = None,
    module: nn.Module | str | None = None,
    guide_module: nn.Module | str | None = None,
    overwrite: bool = False,
    **options: Unpack[SweepKeywords],
) -> list[Row]:
    """Measure a model over a grid of code scales λ and guidances γ, and write sweep.csv and its report.

    With a `budget` it searches the grid instead of measuring every point. Points that `out` already holds
    are not measured again, so the same call resumes.

    Args:
        model: A model, or anything that `load` takes. A run directory also supplies the baseline.
        reference: Real images, ADM's `.npz`, or a list of images and statistics files. If the images have
            classes, the samples take just those. For a model without an image format: floats [N, ...], or
            a pair of those and their conditions.
        out: The output directory.
        guide: The guiding prediction: "cfg" (the null label), "internal" (the early head), or a
            weaker model for AutoGuidance. By default the protocol's, or "cfg". If it is a run, or a
            post-trained model that came from one, that run's pretrained model guides the baseline.
        protocol: The name of published sampler settings, such as "sit", which the other arguments override.
        pretrained: The baseline, where `model` is not a run directory.
        pretrained_guide: The baseline's guide. It is required if `guide` is post-trained and has no run.
        name: The name of `model` in the rows.
        space: One or more feature spaces, such as "dinov2" or "inception". "auto" takes those of the
            reference's statistics, if it has any; else the embedded classifier for 28 × 28 grey images, and
            DINOv2 for others.
        metric: Your own `metric(samples, conditions)`, which returns one number, or one for each sample. It
            ranks the points, lowest first, in place of FD for images and the energy score for all else.
        module: For a wrapped model that is given by its directory, its network, as for `load`.
        guide_module: The same for a wrapped guide. By default it is `module`.
        overwrite: Discard the rows that `out` holds.
        **options: Fields of `GridConfig`, such as `budget`, and of `RuntimeConfig`.

    Returns:
        A row for each point that this call measured or found stored, with its score, FD and recall.

    Raises:
        WtaflowError: If a setting is wrong, the reference has only statistics, a file that wtaflow did not
            write would be replaced, or another job is writing in `out`.

    Example:
        >>> rows = wtaflow.sweep("runs/mine", "photos", "runs/sweep", code_scales=(0, 1), guidances=(0, 1))
        >>> best = min(rows, key=lambda row: row.score)
    """
    swept_model = ensure_model_loaded(model, module)
    guide, overrides = apply_protocol(swept_model, protocol, guide, options, varies_point=True)
    config = SweepConfig.from_options((SEARCH_RANGES if overrides.get("budget") else {}) | overrides)
    grid = config.grid
    runtime = config.runtime
    world = init_distributed()
    directory = Path(out).expanduser()

    swept = _load_swept_model(swept_model, model, guide, module, guide_module)
    if (
        baseline_source := find_pretrained_directory(model) if pretrained is None else pretrained
    ) is not None:
        require(name != PRETRAINED, f"name must not be '{PRETRAINED}', which is reserved for the baseline.")
        baseline = _load_baseline(swept, baseline_source, guide, pretrained_guide, module, guide_module, grid)
        loaded_models = {PRETRAINED: baseline, name or POST_TRAINED: swept}
    elif swept_model.code_dim:
        log.warning("There is no baseline to compare with. Sweep a run directory, or set pretrained.")
        loaded_models = {name or POST_TRAINED: swept}
    else:
        loaded_models = {name or PRETRAINED: swept}
    world.run_on_main(lambda: check_sweep_directory(directory, overwrite))
    real = open_reference(reference, swept_model)

    grid_sample_count = grid.count * len(grid.code_scales) * len(grid.guidances)
    forward_count = sum(grid.steps) * min(grid_sample_count, grid.budget or grid_sample_count) // world.size
    models = [
        NamedModel(
            label, ModelEvaluator(loaded.model, loaded.guide, real, runtime, forward_count), loaded.sources
        )
        for label, loaded in loaded_models.items()
    ]
    if "guidances" not in overrides and not can_be_guided(swept.model, swept.guide):
        grid = replace(grid, guidances=(0.0,))
    point_count = 0
    for variant in models:
        points = variant.list_points(grid, min(grid.steps))
        point_count += len(points)
        if any(grid.guidances):
            check_guide(variant.measured.model, variant.measured.guide, points[0].guide_shares_code)
    evaluation_counts = allocate_evaluations(models, grid)
    device = choose_device(runtime.device)
    scorer = Scorer(real, space, swept_model.image_format, device, world, runtime.quiet, metric)
    scorer.require_real_features()
    scorer.warn_if_biased(grid.effective_search_count if grid.budget else grid.count)

    total = sum(grid.steps) * (grid.budget or grid.count * point_count)
    with open_job_directory(directory, world):
        with show_progress("Sweeping", total, quiet=runtime.quiet, percent=True) as advance:
            measured_models = [variant.measured for variant in models]
            store = ResultStore(directory, scorer, measured_models, overwrite=overwrite, advance=advance)
            for steps in grid.steps:
                if grid.budget:
                    search_and_confirm(models, evaluation_counts, grid, steps, store)
                    continue
                for variant in models:
                    for point in variant.list_points(grid, steps):
                        store.measure_point(variant, point, grid.count, "grid")
        world.run_on_main(lambda: report(directory, min_recall=grid.min_recall, overwrite=overwrite))
    return store.used_rows


class _LoadedModel(NamedTuple):
    model: FlowModel
    guide: Guide
    sources: ModelSources


def _load_swept_model(
    model: FlowModel,
    source: ModelSource,
    guide: ModelSource,
    module: nn.Module | str | None,
    guide_module: nn.Module | str | None,
) -> _LoadedModel:
    is_stored = guide is model.sampling.get("guide") and isinstance(guide, FlowModel)
    guide_source = (
        resolve_model_directory(source) / GUIDE_DIRECTORY
        if is_stored and not isinstance(source, FlowModel)
        else guide
    )
    sources = ModelSources(source, guide_source, module, guide_module)
    return _LoadedModel(model, load_guide(guide, module, guide_module), sources)


def _load_baseline(
    swept: _LoadedModel,
    source: ModelSource,
    guide: ModelSource,
    pretrained_guide: ModelSource | None,
    module: nn.Module | str | None,
    guide_module: nn.Module | str | None,
    grid: GridConfig,
) -> _LoadedModel:
    baseline = ensure_model_loaded(source, module)
    formats = (swept.model.image_format, baseline.image_format)
    require(
        len({images and (images.size, images.channels) for images in formats}) == 1,
        "model and pretrained generate images of different sizes or channel counts.",
    )
    is_post_trained = isinstance(swept.guide, FlowModel) and has_post_trained_backbone(swept.guide)
    if pretrained_guide is None and is_post_trained and guide is swept.model.sampling.get("guide"):
        pretrained_guide = baseline.sampling.get("guide")
    baseline_guide = swept.guide
    guide_source = None
    if any(grid.guidances) or pretrained_guide or find_pretrained_directory(guide):
        baseline_guide, guide_source = load_baseline_guide(guide, swept.guide, pretrained_guide)
    if guide_source and isinstance(guide, FlowModel) and not (guide_module or module):
        guide_module = (
            guide if get_user_objects(guide) else None
        )  # The row's command needs a module to load it.
    sources = ModelSources(source, guide_source or swept.sources.guide, module, guide_module)
    return _LoadedModel(baseline, baseline_guide, sources)
