"""The main job, offline, on the embedded model and images."""

from pathlib import Path
from typing import Any, Unpack

from wtaflow.checkpoints.run_directory import RUN_FORMAT, RunDirectory
from wtaflow.config import RuntimeConfig
from wtaflow.config.keywords import RuntimeKeywords
from wtaflow.config.recipes import BALANCED, SMALL
from wtaflow.core.saving import GUIDE_DIRECTORY
from wtaflow.jobs.job import Improvement, improve
from wtaflow.jobs.job_context import RUNS_DIRECTORY
from wtaflow.runtime.distributed import init_distributed
from wtaflow.storage.output_manifest import require_owned_directory
from wtaflow.sweeps.rows import PRETRAINED
from wtaflow.sweeps.sweeping import sweep
from wtaflow.sweeps.verdict import POST_TRAINED
from wtaflow.training.checkpointing import discard_checkpoints
from wtaflow.training.job import train
from wtaflow.training.trainer import count_forward_passes

PAPER_OBJECTIVE_NAME = "paper's objective"
FRONTIER_GRID: dict[str, Any] = {"steps": 4, "code_scales": (0, 0.5, 1), "guidances": (0, 1, 2), "count": 300}


def run_demo(
    out: str | Path, *, seed: int = 0, overwrite: bool = False, **runtime: Unpack[RuntimeKeywords]
) -> Improvement:
    """Run `improve` on the embedded model, and then draw the paper's λ × γ frontier beside wtaflow's.

    It needs no network, and takes under three minutes on two cores. The same call resumes.

    Args:
        out: The directory for all that `improve` writes, and for the run of the paper's objective.
        seed: For training and sampling.
        overwrite: Replace an earlier demo there.
        **runtime: Fields of `RuntimeConfig`, such as `device` and `precision`.

    Returns:
        What `improve` returned.

    Raises:
        WtaflowError: If another program's files or, without `overwrite`, another job are in `out`.
    """
    directory = Path(out).expanduser()
    RuntimeConfig.from_options(runtime)  # Rejects unknown keywords, which `improve` would accept.
    world = init_distributed()
    paper_run = RunDirectory(directory / RUNS_DIRECTORY / "paper")
    pretrained = directory / PRETRAINED
    world.run_on_main(lambda: require_owned_directory(paper_run.manifest, RUN_FORMAT))
    result = improve(
        "demo",
        "demo",
        directory,
        reference="demo-reference",
        guide="demo-guide",
        seed=seed,
        overwrite=overwrite,
        **runtime,
    )

    if overwrite:
        discard_checkpoints(paper_run, world)
    balanced_steps = result.findings.training[POST_TRAINED].updates
    equal_cost_steps = round(balanced_steps * count_forward_passes(BALANCED) / count_forward_passes(SMALL))
    train(pretrained, "demo", paper_run.path, selection="exact", steps=equal_cost_steps, seed=seed, **runtime)
    options = {
        "guide": pretrained / GUIDE_DIRECTORY,
        "pretrained": pretrained,
        "seed": seed,
        **FRONTIER_GRID,
        **runtime,
    }
    runs = {POST_TRAINED: directory / RUNS_DIRECTORY / POST_TRAINED, PAPER_OBJECTIVE_NAME: paper_run.path}
    for name, run in runs.items():
        sweep(run, "demo-reference", directory, name=name, **options)
    return result
