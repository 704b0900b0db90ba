"""The commands that work on the embedded models and data."""

from pathlib import Path
from typing import Annotated

import wtaflow
from wtaflow.cli import flags, printing
from wtaflow.cli.flags import Options, derive_flags
from wtaflow.config import RuntimeConfig


def demo(
    *,
    out: Path = Path("runs/demo"),
    seed: int = 0,
    overwrite: flags.Switch = False,
    runtime: Annotated[Options, derive_flags(RuntimeConfig)],
) -> None:
    """Run improve on the embedded model, beside the paper's objective: under 3 minutes on 2 cores, offline.

    Args:
        out: The directory to write in. The same command resumes.
        seed: For training and sampling.
        overwrite: Replace an earlier demo there.
    """
    printing.print_improvement(wtaflow.run_demo(out, seed=seed, overwrite=overwrite, **runtime.to_keywords()))


def toy(
    *,
    out: Path = Path("runs/toy"),
    quick: flags.Switch = False,
    seed: int = 0,
    runtime: Annotated[Options, derive_flags(RuntimeConfig)],
) -> None:
    """Reproduce the paper's one-dimensional toy (Figure 2).

    Args:
        out: The directory to write in. The same command resumes.
        quick: A short schedule that shows the same result.
        seed: For training and sampling.
    """
    printing.print_toy(wtaflow.run_toy(out, quick=quick, seed=seed, **runtime.to_keywords()))
    print(f"Open {out / 'figure.png'}")


def rebuild_assets(
    *,
    out: Path,
    source: Path = Path("/usr/share/datasets/fashion-mnist"),
    work: Path = Path("runs/assets"),
    length: float = 1.0,
    overwrite: flags.Switch = False,
    runtime: Annotated[Options, derive_flags(RuntimeConfig)],
) -> None:
    """Rebuild the embedded models, images and classifier from Fashion-MNIST.

    Args:
        out: Where to write them: src/wtaflow/assets in a checkout.
        source: The directory of the four IDX files.
        work: The directory for the pretraining runs, which resume.
        length: A factor on the number of pretraining steps.
        overwrite: Replace the assets there.
    """
    from wtaflow.demo import rebuild

    rebuild.rebuild_assets(source, out, work, length=length, overwrite=overwrite, **runtime.to_keywords())
    print(f"Wrote {out}")
