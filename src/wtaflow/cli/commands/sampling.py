"""The commands that sample, export, convert and upload a model."""

from pathlib import Path
from typing import Annotated

import wtaflow
from wtaflow.cli import arguments, flags
from wtaflow.cli.flags import Options, derive_flags
from wtaflow.config import ImportConfig, SamplingConfig
from wtaflow.config.commands import GenerateConfig


def sample(
    model: flags.Model,
    /,
    *,
    out: Path,
    count: int = 100,
    classes: tuple[str, ...] = (),
    protocol: flags.Protocol = None,
    conditions: Path | None = None,
    revision: flags.Revision = None,
    overwrite: flags.Switch = False,
    point: arguments.PointFlags,
    options: Annotated[Options, derive_flags(GenerateConfig)],
) -> None:
    """Generate samples. A model that improve wrote has its measured settings in place of the defaults below.

    Args:
        model: A model directory, a run, an original checkpoint, a preset, a Hub id, or demo.
        out: A grid if it ends in .png, ADM's layout if in .npz, else a directory of PNGs. A model that
            makes no images writes an .npy.
        count: The number of samples.
        classes: Names or numbers of the classes to cycle through. Unset: all.
        conditions: For a wrapped model, a file of conditions to cycle through.
        overwrite: Replace earlier samples there.
    """
    loaded = wtaflow.load(model, revision=revision, module=point.module)
    keywords = options.to_keywords()
    keywords = point.resolve_point(loaded, keywords.get("steps")) | keywords
    keywords["conditions"] = arguments.load_conditions(conditions)
    wtaflow.generate(
        loaded, out, count=count, classes=classes, protocol=protocol, overwrite=overwrite, **keywords
    )
    print(f"Wrote {out}")


def export(
    model: flags.Model,
    /,
    *,
    out: Path,
    protocol: flags.Protocol = None,
    conditions: Path | None = None,
    revision: flags.Revision = None,
    overwrite: flags.Switch = False,
    point: arguments.PointFlags,
    sampling: Annotated[Options, derive_flags(SamplingConfig)],
) -> None:
    """Write the whole sampler as one program that runs without wtaflow, at any batch size.

    Args:
        model: A model directory, a run, an original checkpoint, a preset, a Hub id, or demo.
        out: A .pt2 file for torch.export, or an .onnx file.
        conditions: For a wrapped model, a file with an example batch of its conditions.
        overwrite: Replace an earlier export there.
    """
    loaded = wtaflow.load(model, revision=revision, module=point.module)
    keywords = sampling.to_keywords()
    keywords = point.resolve_point(loaded, keywords.get("steps")) | keywords
    keywords["conditions"] = arguments.load_conditions(conditions)
    print(f"Wrote {wtaflow.export(loaded, out, protocol=protocol, overwrite=overwrite, **keywords)}")


def import_(
    source: flags.Model,
    /,
    *,
    out: Path,
    revision: flags.Revision = None,
    module: flags.Module = None,
    overwrite: flags.Switch = False,
    checkpoint: Annotated[Options, derive_flags(ImportConfig)],
) -> None:
    """Turn an original checkpoint, a preset or a run's newest EMA into a model directory.

    Args:
        source: A file of SiT, REPA, JiT, RAE or RAEv2, a preset such as SiT-XL/2, or a run directory.
        out: The model directory.
        overwrite: Replace a model there.
    """
    model = wtaflow.load(source, revision=revision, module=module, **checkpoint.to_keywords())
    model.save(out, overwrite=overwrite)
    print(f"Wrote {out}")


def push(folder: Path, repository: str, /, *, public: flags.Switch = False) -> None:
    """Upload an adapter or a model directory to the Hugging Face Hub.

    Args:
        folder: The directory that holds config.json and model.safetensors.
        repository: Such as you/my-adapter.
        public: Create a public repository, or allow an upload to an existing public one.
    """
    print(f"Pushed to {wtaflow.push(folder, repository, public=public)}")
