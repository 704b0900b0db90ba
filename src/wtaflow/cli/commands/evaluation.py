"""The commands that measure and report."""

from pathlib import Path
from typing import Annotated

import wtaflow
from wtaflow.cli import arguments, flags, printing
from wtaflow.cli.flags import Options, derive_flags
from wtaflow.config import validate_count
from wtaflow.config.commands import CodesConfig, EvaluateConfig, SweepConfig
from wtaflow.errors import require
from wtaflow.runtime.rank import is_main_process
from wtaflow.storage.files import require_absent, write_atomically


def evaluate(
    samples: flags.Images,
    /,
    *,
    reference: list[str],
    space: tuple[str, ...] = ("auto",),
    out: Path | None = None,
    json: flags.Switch = False,
    overwrite: flags.Switch = False,
    count: int | None = None,
    protocol: flags.Protocol = None,
    metric: flags.Metric = None,
    guidance: arguments.GuideFlags,
    options: Annotated[Options, derive_flags(EvaluateConfig)],
) -> None:
    """Measure samples, stored or streamed from a model, against real data.

    Args:
        samples: A directory of images, an .npz, a NumPy file of floats, or a model.
        reference: Real images (a directory, an .npz or demo-reference), released statistics, or both. For
            samples that are not images, a file of floats.
        space: fashion, dinov2, inception, fd-r6, paper, dreamsim, timm/NAME, or a transformers model.
        out: Also write the scores to this JSON file.
        json: Print JSON instead of the table.
        overwrite: Replace that file.
        count: How many samples a model generates. Unset: 1000.
    """
    if count is not None:
        validate_count(count)
    if out is not None:
        require(not out.is_dir(), f"{out} is a directory. Set --out to a JSON file.")
        require_absent(out, overwrite=overwrite)
    source = arguments.resolve_model(samples, guidance.module)
    scores = wtaflow.evaluate(
        source,
        arguments.parse_reference(reference),
        space=space,
        count=count,
        guide=guidance.resolve_guide(source),
        protocol=protocol,
        metric=arguments.import_metric(metric),
        **options.to_keywords(),
    )
    if json:
        print(scores.to_json())
    else:
        printing.print_scores(scores)
    if out is not None and is_main_process():
        with write_atomically(out) as temporary_path:
            temporary_path.write_text(scores.to_json() + "\n")


def sweep(
    model: flags.Model,
    /,
    *,
    reference: list[str],
    out: Path,
    protocol: flags.Protocol = None,
    pretrained: str | None = None,
    pretrained_guide: str | None = None,
    name: str | None = None,
    space: tuple[str, ...] = ("auto",),
    metric: flags.Metric = None,
    overwrite: flags.Switch = False,
    guidance: arguments.GuideFlags,
    options: Annotated[Options, derive_flags(SweepConfig)],
) -> None:
    """Measure or search the λ × γ frontier, beside the pretrained model's. The same command resumes.

    Args:
        model: A run directory, which includes its pretrained model, or any other model.
        reference: As for evaluate.
        out: The directory for sweep.csv, sample grids and the report.
        pretrained: The baseline, where the model is not a run directory.
        pretrained_guide: If the guide is post-trained, the baseline's guide. Unset: the start of its run.
        name: The model's name in the rows.
        space: As for evaluate.
        overwrite: Discard the rows that the directory holds.
    """
    keywords = vars(guidance) | options.to_keywords()
    rows = wtaflow.sweep(
        model,
        arguments.parse_reference(reference),
        out,
        protocol=protocol,
        pretrained=pretrained,
        pretrained_guide=pretrained_guide,
        name=name,
        space=space,
        metric=arguments.import_metric(metric),
        overwrite=overwrite,
        **keywords,
    )
    printing.print_best_points(rows, keywords.get("min_recall"))
    print(f"Open {out / 'report.html'}")


def report(
    sweeps: list[Path],
    /,
    *,
    out: Path | None = None,
    min_recall: float | None = None,
    overwrite: flags.Switch = False,
) -> None:
    """Draw the figures and report.html from saved sweeps.

    Args:
        sweeps: Sweep directories, or their CSV files.
        out: The directory to write in. Unset: the first sweep's own.
        min_recall: Also show the best points at this recall or more. Unset: the unguided baseline's.
        overwrite: Replace a report in another directory.
    """
    print(f"Open {wtaflow.report(sweeps, out, min_recall=min_recall, overwrite=overwrite)}")


def codes(
    model: flags.Model,
    /,
    *,
    out: Path = Path("runs/codes"),
    classes: tuple[str, ...] = (),
    protocol: flags.Protocol = None,
    space: str = "auto",
    overwrite: flags.Switch = False,
    guidance: arguments.GuideFlags,
    options: Annotated[Options, derive_flags(CodesConfig)],
) -> None:
    """Draw code, λ and γ grids on fixed noise, and test whether codes have signatures.

    Args:
        model: A post-trained model or run.
        out: The directory to write in.
        classes: The classes in the grids. The λ and γ grids show the first.
        space: The signatures' features, as for evaluate.
        overwrite: Replace an earlier analysis there.
    """
    source = arguments.resolve_model(model, guidance.module)
    keywords = {"guide": guidance.resolve_guide(source), "protocol": protocol, **options.to_keywords()}
    result = wtaflow.analyse_codes(source, out, classes=classes, space=space, overwrite=overwrite, **keywords)
    print(
        f"Codes identified on held-out classes: {result.accuracy:.1%} (95% interval {result.low:.1%} to "
        f"{result.high:.1%}; chance {result.chance:.1%}).\nWrote {out}"
    )


def diversity(
    pipeline: str,
    /,
    *,
    adapter: str,
    prompts: list[str],
    out: Path,
    code_scales: tuple[float, ...] = (1.0,),
    count: int = 8,
    steps: int | None = None,
    image_size: int | None = None,
    space: str = "dinov2",
    seed: int = 0,
    device: str = "auto",
    overwrite: flags.Switch = False,
    quiet: flags.Switch = False,
) -> None:
    """Compare a pipeline's images of the same prompts, before and after an adapter.

    Args:
        pipeline: Its Hub id or directory.
        adapter: Its Hub id or directory.
        prompts: The prompts, each in quotes.
        out: The directory for report.html and diversity.json.
        code_scales: The values of λ.
        count: Images of each prompt.
        steps: Sampling steps. Unset: the pipeline's own.
        image_size: Unset: the pipeline's own.
        space: The features, as for evaluate.
        seed: The seed of each prompt's first image.
        device: Where the pipeline runs.
        overwrite: Replace an earlier report there.
        quiet: Show no progress bar.
    """
    pipeline_options = {"num_inference_steps": steps, "height": image_size, "width": image_size}
    scores = wtaflow.compare_diversity(
        pipeline,
        adapter,
        prompts,
        out,
        code_scales=code_scales,
        count=count,
        space=space,
        seed=seed,
        device=device,
        overwrite=overwrite,
        quiet=quiet,
        **{name: value for name, value in pipeline_options.items() if value is not None},
    )
    for name, by_prompt in scores.items():
        print(f"{name}: {sum(by_prompt.values()) / len(by_prompt):.3f}")
    print(f"Open {out / 'report.html'}")
