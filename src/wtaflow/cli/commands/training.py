"""The commands that train, and that prepare data for it."""

from pathlib import Path
from typing import Annotated, Any

import wtaflow
from wtaflow.cli import arguments, flags, printing
from wtaflow.cli.flags import Options, derive_flags
from wtaflow.config import Architecture
from wtaflow.config.commands import AdaptConfig, DistillConfig, ImproveConfig, TrainConfig
from wtaflow.errors import WtaflowError, require


def improve(
    model: flags.Model,
    /,
    *,
    data: str | None = None,
    out: Path,
    reference: tuple[str, ...] = (),
    group_by: str | None = None,
    pretrained_guide: str | None = None,
    space: str = "auto",
    metric: flags.Metric = None,
    new_classes: flags.Switch = False,
    overwrite: flags.Switch = False,
    dry_run: flags.Switch = False,
    guidance: arguments.GuideFlags,
    options: Annotated[Options, derive_flags(ImproveConfig)],
) -> None:
    """Post-train a model, test it against plain training for the same time, and write the winner. It resumes.

    Args:
        model: A model directory, a run, an original checkpoint, a preset, or demo.
        data: What to train on, as for train. Unset: the model's own many-step samples.
        out: The directory for the winning model, verdict.json and report.html.
        reference: Real data to score against, as for evaluate. None given: a fifth of the data is held out.
        group_by: The key of the data whose groups are held out whole. Unset: episode_index, if it has one.
        pretrained_guide: If the guide is post-trained, the baselines' guide. Unset: the start of its run.
        space: The features in which FD compares images, as for evaluate.
        new_classes: Replace the model's classes by the data's. If it knows none of them, that is automatic.
        overwrite: Discard the job that the directory holds.
        dry_run: Only measure throughput and print the plan: the step and sample counts that repeat the job.
    """
    keywords: dict[str, Any] = vars(guidance) | options.to_keywords() | {"dry_run": dry_run}
    result = wtaflow.improve(
        model,
        data,
        out,
        reference=arguments.parse_reference(reference),
        metric=arguments.import_metric(metric),
        group_by=group_by,
        pretrained_guide=pretrained_guide,
        space=space,
        new_classes=new_classes,
        overwrite=overwrite,
        **keywords,
    )
    if not dry_run:
        printing.print_improvement(result)


def train(
    *,
    init: flags.Model,
    data: str | None = None,
    out: Path | None = None,
    recipe: str | None = None,
    new_classes: flags.Switch = False,
    skip_damaged: flags.Switch = False,
    reference: str | None = None,
    module: flags.Module = None,
    dry_run: flags.Switch = False,
    options: Annotated[Options, derive_flags(TrainConfig)],
    scratch: Architecture,
) -> None:
    """Post-train a model with competing codes, or pretrain one. The same command resumes.

    Args:
        init: A model directory, a run, an original checkpoint, a preset, a DDPM, DDIM or DiT pipeline, demo,
            or scratch for a new SiT.
        data: A directory, a CSV or JSON Lines list, parquet, tar, IDX or NumPy files, shards, or demo.
            For a model that makes no images: floats in an .npy, .npz, .safetensors or .pt file.
        out: The run directory.
        recipe: sit, sit-guide, jit, jit-table2, rae, raev2 (the paper's); balanced or
            balanced-finetune (ours); small or finetune (the paper's objective on a small model); or pretrain.
            Unset: the paper's recipe for an image model of 10 million weights or more, and else balanced.
            Giving --candidates without --selection asks for the paper's objective.
        new_classes: Replace the model's classes by those of the data.
        skip_damaged: Read every image first, and leave out those that cannot be read.
        reference: Real images for --evaluate-every.
        dry_run: Print the settings and the compute estimate, and stop. Without data, it assumes ImageNet.
    """
    require(init == "scratch" or scratch == Architecture(), "The --scratch flags need --init scratch.")
    start = scratch if init == "scratch" else arguments.resolve_model(init, module)
    keywords = {"recipe": recipe, "new_classes": new_classes, **options.to_keywords()}
    if dry_run:
        printing.print_plan(wtaflow.plan(start, data, **keywords))
    elif data is None or out is None:
        raise WtaflowError("Training needs --data and --out.")
    else:
        wtaflow.train(start, data, out, skip_damaged=skip_damaged, reference=reference, **keywords)
        print(f"The model is in {out}")


def distill(
    model: flags.Model,
    /,
    *,
    out: Path,
    conditions: Path | None = None,
    point: arguments.PointFlags,
    options: Annotated[Options, derive_flags(DistillConfig)],
) -> None:
    """Distill one sampling setting into one or two network calls, with no data. The same command resumes.

    Args:
        model: The teacher: a model directory, a run, an original checkpoint, a preset, or demo.
        out: The run directory.
        conditions: For a wrapped model, a file of the conditions to draw from.
    """
    loaded = wtaflow.load(model, module=point.module)
    keywords = options.to_keywords()
    teacher = point.resolve_point(loaded, keywords.get("teacher_steps"))
    if "steps" in teacher:
        teacher["teacher_steps"] = teacher.pop("steps")
    wtaflow.distill(loaded, out, labels=arguments.load_conditions(conditions), **teacher | keywords)
    print(f"The model is in {out}")


def adapt(
    pipeline: str,
    /,
    *,
    data: str | None = None,
    out: Path | None = None,
    dry_run: flags.Switch = False,
    gpu_memory: float | None = None,
    options: Annotated[Options, derive_flags(AdaptConfig)],
) -> None:
    """Post-train a text-to-image pipeline on captioned images, into an adapter. The same command resumes.

    Args:
        pipeline: The Hub id or directory of a Stable Diffusion 1.5, XL or 3, Flux, Flux 2, Flux 2 Klein,
            Sana or Qwen-Image pipeline.
        data: A directory with a .txt for each image or a metadata.csv, or a list, parquet or tar with
            captions.
        out: The directory for the run, the cached embeddings and the adapter.
        dry_run: Estimate the GPU memory that the job needs, without fetching any weights, and stop.
        gpu_memory: For --dry-run, the GB of the GPU to plan for. Unset: this machine's.
    """
    require(dry_run or gpu_memory is None, "--gpu-memory needs --dry-run.")
    if dry_run:
        print(wtaflow.estimate_memory(pipeline, gpu_memory=gpu_memory, **options.to_keywords()))
    elif data is None or out is None:
        raise WtaflowError("Training needs --data and --out.")
    else:
        print(f"The adapter is in {wtaflow.adapt(pipeline, data, out, **options.to_keywords())}")


def prepare(
    data: flags.Images,
    /,
    *,
    out: Path,
    model: str | None = None,
    image_size: int | None = None,
    channels: int | None = None,
    codec: str | None = None,
    skip_damaged: flags.Switch = False,
    device: str = "auto",
    quiet: flags.Switch = False,
) -> None:
    """Decode, crop and encode images once, into shards. The same command resumes.

    Args:
        data: Any source of images that train takes.
        out: The directory of shards.
        model: Prepare for this model: its size, and its VAE's latents if it has one.
        image_size: Without a model, the side in pixels. Unset: the images' own, up to 256.
        channels: Without a model, 1 or 3. Unset: the images' own.
        codec: Without a model, pixels or a VAE's Hub id or directory.
        skip_damaged: Leave out the images that cannot be read, and count them.
        device: Where a VAE runs.
        quiet: Show no progress bar.
    """
    wtaflow.prepare(
        data,
        out,
        model=model,
        image_size=image_size,
        channels=channels,
        codec=codec,
        skip_damaged=skip_damaged,
        device=device,
        quiet=quiet,
    )
    print(f"Wrote {out}")
