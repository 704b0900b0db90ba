"""The experiments' workbench: Fashion-MNIST's splits, runs and sweeps that resume, and result tables."""

import csv
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import wtaflow
from wtaflow.checkpoints.loading import ModelSource
from wtaflow.demo.rebuild import CLASS_NAMES, read_split
from wtaflow.storage.files import write_atomically
from wtaflow.sweeps.rows import Row, write_rows

SOURCE = Path("/usr/share/datasets/fashion-mnist")
WORK_DIRECTORY = Path(os.environ.get("WTAFLOW_WORK", "runs/experiments"))
RESULTS_DIRECTORY = Path(__file__).parent / "results"
SPLITS = {
    "train": ("train", slice(50_000)),
    "validation": ("train", slice(50_000, None)),
    "test": ("t10k", slice(None)),
    "half-validation": ("train", slice(50_000, 55_000)),
    "half-test": ("t10k", slice(5000)),
    "small-validation": ("train", slice(50_000, 51_000)),
    "small-test": ("t10k", slice(2000)),
}
COUNT = 2000
RUNTIME = {"precision": "fp32", "compile": False, "quiet": True}

Points = Iterable[tuple[float, float]]
"""λ and γ."""


@cache
def get_split_path(name: str) -> Path:
    path, (files, rows) = WORK_DIRECTORY / f"{name}.npz", SPLITS[name]
    if not path.exists():
        images, labels = read_split(SOURCE, files)
        with write_atomically(path) as temporary_path:
            np.savez(
                temporary_path, images[rows, :, :, None], labels[rows], class_names=np.array(CLASS_NAMES)
            )
    return path


def get_directory_lock(directory: Path) -> FileLock:
    """So that several claims can run at once, and share their models."""
    return FileLock(directory.with_name(f".{directory.name}.lock"))


def train_model(
    name: str, init: ModelSource | wtaflow.Architecture = "demo", **settings: Any
) -> wtaflow.FlowModel:
    return _run_timed(
        name,
        lambda: wtaflow.train(init, get_split_path("train"), WORK_DIRECTORY / name, quiet=True, **settings),
    )


def distill_model(name: str, teacher: ModelSource, **settings: Any) -> wtaflow.FlowModel:
    return _run_timed(name, lambda: wtaflow.distill(teacher, WORK_DIRECTORY / name, quiet=True, **settings))


def _run_timed(name: str, job: Callable[[], wtaflow.FlowModel]) -> wtaflow.FlowModel:
    with get_directory_lock(WORK_DIRECTORY / name):
        start = time.process_time()
        model = job()
        if not (seconds_path := WORK_DIRECTORY / name / "seconds.txt").exists():
            seconds_path.write_text(f"{time.process_time() - start:.0f}")
    return model


def read_training_seconds(name: str) -> float:
    """Of processor time, in the process that finished the run."""
    return float((WORK_DIRECTORY / name / "seconds.txt").read_text())


def sweep_points(
    name: str,
    model: ModelSource,
    guide: ModelSource,
    steps: int,
    points: Points,
    against: str = "test",
    **options: Any,
) -> list[Row]:
    """A sweep takes a whole grid, so there is one for each set of γ."""
    guidances: dict[float, list[float]] = {}
    for code_scale, guidance in points:
        guidances.setdefault(code_scale, []).append(guidance)
    rows, directory = [], WORK_DIRECTORY / "sweeps" / against / f"{name}-{options.get('seed', 0)}-{steps}"
    for shared in dict.fromkeys(map(tuple, guidances.values())):
        scales = [code_scale for code_scale, values in guidances.items() if tuple(values) == shared]
        grid = {"steps": steps, "code_scales": scales, "guidances": shared, "count": COUNT} | options
        with get_directory_lock(directory):
            rows += wtaflow.sweep(
                model, get_split_path(against), directory, guide=guide, name=name, **RUNTIME, **grid
            )
    for row in rows:
        point = f"{row.steps} steps, λ {row.code_scale:g}, γ {row.guidance:g}, seed {row.seed}, {row.space}"
        print(f"{name}, {point}: FD {row.fd:.2f}, P {row.precision:.3f}, R {row.recall:.3f}", flush=True)
    return rows


def save_rows(name: str, rows: Sequence[Row]) -> None:
    def round_row(row: Row) -> Row:
        results = {key: round(getattr(row, key), 4) for key in ("fd", "precision", "recall")}
        return replace(row, **results, more={key: round(value, 4) for key, value in row.more.items()})

    write_rows(RESULTS_DIRECTORY / f"{name}.csv", [round_row(row) for row in rows])


def save_table(name: str, records: Sequence[Mapping[str, Any]]) -> None:
    with (RESULTS_DIRECTORY / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
