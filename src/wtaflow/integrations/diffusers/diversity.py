"""`compare_diversity`: a pipeline's images of the same prompts and seeds, before and after an adapter."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtaflow import metrics
from wtaflow.checkpoints.loading import resolve_model_directory
from wtaflow.config import validate_value
from wtaflow.config.limits import MAX_IMAGE_SIZE, MAX_SEED, MAX_SOLVER_STEPS
from wtaflow.data.preprocessing import center_crop
from wtaflow.errors import require
from wtaflow.evaluation.feature_spaces import FeatureSpace, expand_spaces
from wtaflow.integrations.diffusers.attaching import attach, detach
from wtaflow.integrations.diffusers.device_placement import place_pipeline
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.progress import show_progress
from wtaflow.sampling.output import MAX_GRID_PIXELS, make_grid
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.sweeps.reporting import REPORT_PAGE_NAME, encode_thumbnail, render_template
from wtaflow.wrappers.diffusers.pipelines import PipelineSource, get_weight_dtype, load_pipeline

SCORES_FILE = "diversity.json"
STOCK = "stock"
IMAGE_SIZE = 256
"""The size in pixels to which images are resized and cropped, for features and for grids."""
MAX_CALL_ARGUMENTS = {
    "num_inference_steps": MAX_SOLVER_STEPS,
    "height": MAX_IMAGE_SIZE,
    "width": MAX_IMAGE_SIZE,
}


def compare_diversity(
    pipeline: PipelineSource,
    adapter: str | Path,
    prompts: str | Sequence[str],
    out: str | Path,
    *,
    code_scales: Sequence[float] = (1.0,),
    count: int = 8,
    space: str = "dinov2",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    quiet: bool = False,
    **call: Any,
) -> dict[str, dict[str, float]]:
    """Measure the diversity of a pipeline's images for each prompt, with and without an adapter.

    Diversity is the mean cosine distance between two images of one prompt. It does not measure quality.
    The scores go to diversity.json, and with the images to report.html.

    Args:
        pipeline: A diffusers pipeline, which is left with no adapter; or its directory or Hub id.
        adapter: An adapter's directory or Hub id, or a run directory.
        prompts: One prompt, or several.
        out: The output directory.
        code_scales: The values of λ to compare with the stock pipeline.
        count: The number of images per prompt, at least 2.
        space: The name of the feature space in which distances are measured.
        seed: The seed of each prompt's first image. The others use consecutive seeds.
        device: The device for the features, and for a pipeline given by directory or Hub id. One that
            does not fit there is offloaded.
        overwrite: Replace an earlier report.
        quiet: Show no progress bar.
        **call: Arguments for each call of the pipeline, such as `num_inference_steps` and `height`.

    Returns:
        Each prompt's diversity, under the name of each setting: "stock", "λ = 1" and so on.

    Raises:
        WtaflowError: If a setting is out of range, the adapter does not match the pipeline, or `out` holds
            a report that may not be replaced.

    Example:
        >>> scores = wtaflow.compare_diversity(pipeline, "runs/photos/adapter", "a lighthouse", "diversity")
        >>> gain = scores["λ = 1"]["a lighthouse"] - scores["stock"]["a lighthouse"]
    """
    prompts = list(dict.fromkeys([prompts] if isinstance(prompts, str) else prompts))
    out = Path(out).expanduser()
    require(prompts, "prompts must contain at least one prompt.")
    count = validate_value("count", count, int, 2, MAX_GRID_PIXELS // IMAGE_SIZE**2)
    seed = validate_value("seed", seed, int, 0, MAX_SEED)
    code_scales = validate_value("code_scales", code_scales, tuple[float, ...])
    for name, maximum in MAX_CALL_ARGUMENTS.items():
        validate_value(name, call.get(name), int | None, 1, maximum)
    outputs = OutputManifest(out, "diversity")
    outputs.check_writable([REPORT_PAGE_NAME, SCORES_FILE], overwrite=overwrite)
    features = FeatureSpace(expand_spaces([space])[0], choose_device(device))
    adapter = resolve_model_directory(adapter)
    if isinstance(pipeline, str | Path):
        pipeline = load_pipeline(pipeline, get_weight_dtype(features.device, "auto"))
        place_pipeline(pipeline, features.device)
        pipeline.set_progress_bar_config(disable=True)
    scales = {f"λ = {scale:g}": scale for scale in code_scales}
    scores: dict[str, dict[str, float]] = {name: {} for name in (STOCK, *scales)}
    thumbnails: dict[tuple[str, str], str] = {}

    def measure_setting(name: str) -> None:
        for prompt in prompts:
            seeds = range(seed, seed + count)
            images = torch.stack([_generate_image(pipeline, prompt, value, call) for value in seeds])
            vectors = features.encode(images)[features.name, "features"]
            scores[name][prompt] = metrics.within_class_diversity(vectors, torch.zeros(count))
            thumbnails[name, prompt] = encode_thumbnail(make_grid(images))
            advance(count)

    with show_progress("Sampling", count * len(prompts) * len(scores), quiet=quiet) as advance:
        attachment = attach(pipeline, adapter)  # First, so that a wrong adapter costs no sampling.
        try:
            for name, scale in scales.items():
                attachment.code_scale = scale
                measure_setting(name)
        finally:
            detach(pipeline)
        measure_setting(STOCK)

    means = {name: float(np.mean(list(by_prompt.values()))) for name, by_prompt in scores.items()}
    settings = {"space": space, "count": count, "seed": seed}
    summary = settings | {"mean": means, "by_prompt": scores}
    outputs.write_text(SCORES_FILE, json.dumps(summary, indent=2) + "\n")
    page = render_template(
        "diversity.html.jinja", prompts=prompts, scores=scores, means=means, pictures=thumbnails, **settings
    )
    outputs.write_text(REPORT_PAGE_NAME, page)
    return scores


def _generate_image(pipeline: Any, prompt: str, seed: int, call: dict[str, Any]) -> Tensor:
    (image,) = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **call).images
    return torch.from_numpy(center_crop(image, IMAGE_SIZE, 3).copy())
