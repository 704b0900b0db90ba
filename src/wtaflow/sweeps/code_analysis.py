"""`analyse_codes`: what the codes do to samples, on fixed noise (Figures 18, 19, 24 and 27)."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.config import SamplingConfig, validate_count
from wtaflow.config.commands import CodesConfig
from wtaflow.config.keywords import CodesKeywords
from wtaflow.core.model import require_image_format
from wtaflow.data.classes import resolve_labels
from wtaflow.errors import require
from wtaflow.evaluation.feature_spaces import FeatureSpace, expand_spaces, extract_features, get_default_space
from wtaflow.runtime.progress import show_progress, track_batches
from wtaflow.runtime.randomness import PerExampleRng, generate_permutation
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.sampling.guidance import check_guide
from wtaflow.sampling.output import make_grid
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.sampler import SamplerInputs
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.sweeps.signatures import Identification, identify_codes
from wtaflow.sweeps.space_labels import label_space

OUTPUT_NAMES = ("codes-by-class.png", "code-scales.png", "scale-and-guidance.png", "signatures.json")
GRID_CODE_COUNT = 4
GRID_CLASS_COUNT = 8
NOISES_PER_CELL = 4
CODE_SCALES = (-1.5, -1, -0.5, 0, 0.5, 1, 1.5)
GUIDED_CODE_SCALES = (0, -0.5, -1, -1.5)
GUIDANCES = (0, 0.75, 1.5)

Columns = Sequence[tuple[str, Sequence[Image.Image]]]


def analyse_codes(
    model: ModelSource,
    out: str | Path,
    *,
    classes: Sequence[str | int] = (),
    guide: ModelSource | None = None,
    protocol: str | None = None,
    space: str = "auto",
    overwrite: bool = False,
    **options: Unpack[CodesKeywords],
) -> Identification:
    """Show what a model's codes do on fixed noise, and test whether its samples identify a code.

    It writes three grids of samples and signatures.json. A code's signature is the mean shift that it
    gives to the features of samples.

    Args:
        model: A post-trained model, or anything that `load` takes.
        out: The output directory.
        classes: The classes in the grids; by default a random few. The λ and γ grids show the first.
        guide: The guiding prediction: "cfg" (the null label), "internal" (the early head), or a
            weaker model for AutoGuidance. By default the protocol's, or "cfg". Only the λ × γ grid uses it.
        protocol: The name of published sampler settings, such as "sit", which the other arguments override.
        space: The feature space of the signatures, such as "dinov2". "auto" takes the embedded classifier
            for 28 × 28 grey images, and DINOv2 for others.
        overwrite: Replace an earlier analysis in `out`.
        **options: Fields of `SignatureConfig` and `RuntimeConfig`.

    Returns:
        How often a sample's code is identified on held-out classes, with an interval and the chance level.

    Raises:
        WtaflowError: If the model has no codes or under two classes, a setting is wrong, or `out` is in use.

    Example:
        >>> found = wtaflow.analyse_codes("runs/mine", "runs/codes", codes=16, steps=8)
        >>> print(found.accuracy, found.chance)
    """
    model = ensure_model_loaded(model)
    guide, overrides = apply_protocol(model, protocol, guide, options, varies_point=True)
    config = CodesConfig.from_options(overrides)
    study = config.study
    outputs = OutputManifest(Path(out).expanduser(), "codes")
    outputs.check_writable(OUTPUT_NAMES, overwrite=overwrite)
    loaded_guide = resolve_guide(guide)
    require(model.code_dim, "This model has no codes. Post-train it first.")
    require(
        model.backbone.num_classes > 1,
        "Signatures are tested on held-out classes, so the model needs at least two classes.",
    )
    require(
        not study.resample_codes, "resample_codes must be False, because this analysis holds each code fixed."
    )
    check_guide(model, loaded_guide, study.guide_shares_code)
    test_labels = generate_permutation(study.seed, 0, model.backbone.num_classes)[
        : study.signature_classes
    ].tolist()
    grid_labels = resolve_labels(classes, model) or sorted(test_labels[:GRID_CLASS_COUNT])
    count = len(test_labels) * study.noises * study.codes
    validate_count(count, "signature_classes × noises × codes")
    generator = SampleGenerator(model, loaded_guide, config.runtime, count * study.steps)
    (name, *others) = expand_spaces(
        [get_default_space(require_image_format(generator.model)) if space == "auto" else space]
    )
    require(not others, f"Signatures use one feature space, and space={space!r} names several.")
    point = SamplingConfig(
        **{key: value for key, value in vars(study).items() if hasattr(SamplingConfig, key)}
    )

    tables = _build_tables(generator, point, grid_labels)
    with show_progress("Signatures", count, quiet=config.runtime.quiet) as advance:
        batches = track_batches(
            _generate_combinations(generator, point, test_labels, study.noises, study.codes), advance
        )
        features = extract_features([FeatureSpace(name, generator.model.device)], batches)[name, "features"]
    identification = identify_codes(
        features.unflatten(0, (len(test_labels), study.noises, study.codes)), study.seed
    )
    record = {
        **asdict(identification),
        "space": label_space(name),
        "classes": len(test_labels),
        "noises": study.noises,
        "codes": study.codes,
        "steps": study.steps,
        "seed": study.seed,
    }
    for file, columns in zip(OUTPUT_NAMES, tables, strict=False):
        with outputs.write_file(file) as temporary_path:
            _save_table(temporary_path, columns)
    outputs.write_text(OUTPUT_NAMES[3], json.dumps(record, indent=2) + "\n")
    return identification


def _generate_combinations(
    generator: SampleGenerator, point: SamplingConfig, labels: Sequence[int], noises: int, codes: int
) -> Iterator[Tensor]:
    """Yield an image for each label, noise and code, the code varying fastest. Noise differs by class."""
    model = generator.model
    code = PerExampleRng(point.seed, 0, codes).normal("code", model.code_dim).repeat(noises, 1)
    for label in labels:
        noise = PerExampleRng(point.seed, label * 2**20, noises).normal("noise", *model.backbone.shape)
        draws = PerExampleRng(point.seed, label * 2**20, len(code), model.device)
        starts = SamplerInputs(
            draws, torch.full((len(code),), label), noise.repeat_interleave(codes, dim=0), code
        )
        yield from (batch.cpu() for batch in generator.generate_from_inputs(starts, point))


def _build_tables(generator: SampleGenerator, point: SamplingConfig, labels: Sequence[int]) -> list[Columns]:
    def generate_cells(settings: SamplingConfig, label: int, noises: int = 1) -> list[Image.Image]:
        images = torch.cat(
            list(_generate_combinations(generator, settings, [label], noises, GRID_CODE_COUNT))
        )
        return [make_grid(cell) for cell in images.unflatten(0, (noises, GRID_CODE_COUNT)).unbind(1)]

    def generate_column(code_scale: float, guidance: float = 0) -> list[Image.Image]:
        return generate_cells(replace(point, code_scale=code_scale, guidance=guidance), labels[0])

    names = generator.model.class_names
    by_class = [
        (names[label] if names else f"class {label}", generate_cells(point, label, NOISES_PER_CELL))
        for label in labels
    ]
    return [
        by_class,
        [(f"λ = {scale:g}", generate_column(scale)) for scale in CODE_SCALES],
        [
            (f"γ = {guidance:g}\nλ = {scale:g}", generate_column(scale, guidance))
            for guidance in GUIDANCES
            for scale in GUIDED_CODE_SCALES
        ],
    ]


@mpl.rc_context({"text.parse_math": False})
def _save_table(path: Path, columns: Columns) -> None:
    """Save a figure with a titled column of images for each entry, and a row for each code."""
    cell_width = columns[0][1][0].width
    figure = Figure(
        figsize=(len(columns) + 0.7, GRID_CODE_COUNT + 0.5),
        dpi=min(max(cell_width, 112), 256),
        layout="constrained",
    )
    table = np.concatenate(
        [np.concatenate([np.asarray(image.convert("RGB")) for image in cells]) for _, cells in columns], 1
    )
    axes = figure.add_subplot()
    axes.imshow(
        table,
        extent=(0, len(columns), GRID_CODE_COUNT, 0),
        interpolation="nearest" if cell_width < 112 else "auto",
    )
    axes.set_xticks(np.arange(len(columns)) + 0.5, [title for title, _ in columns], fontsize=8)
    axes.set_yticks(
        np.arange(GRID_CODE_COUNT) + 0.5,
        [f"code {index + 1}" for index in range(GRID_CODE_COUNT)],
        fontsize=8,
    )
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.vlines(range(1, len(columns)), 0, GRID_CODE_COUNT, color="white", linewidth=3)
    axes.hlines(range(1, GRID_CODE_COUNT), 0, len(columns), color="white", linewidth=3)
    axes.set_frame_on(False)
    figure.savefig(path)
