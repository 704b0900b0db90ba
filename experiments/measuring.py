"""Single scores that are kept on disk, and the search for sampling settings that every model gets."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench import RUNTIME, WORK_DIRECTORY, get_directory_lock, get_split_path

import wtaflow
from wtaflow.checkpoints.model_directory import compute_model_fingerprint

Point = dict[str, Any]
"""Keyword arguments of `wtaflow.sample`."""


@dataclass(frozen=True)
class Space:
    """A feature space, with the reference and the number of samples for choosing and for reporting."""

    name: str
    validation: tuple[str, int]
    test: tuple[str, int]
    first_guidance: float
    """Where the search for γ starts. That changes only how long it takes."""


CLASSIFIER = Space("fashion", ("validation", 1000), ("test", 2000), 1.0)
DINOV2 = Space("dinov2@98", ("small-validation", 400), ("small-test", 600), 0.0)
GUIDANCE_STEP, MAX_GUIDANCE = 0.5, 4.0


def evaluate_point(
    model: wtaflow.FlowModel, guide: wtaflow.FlowModel, space: Space, against: tuple[str, int], point: Point
) -> dict[str, float]:
    """Return FD, its standard error, precision and recall at one point."""
    point = {"solver": "euler", "code_scale": 1.0, "guidance": 0.0, "seed": 0} | point
    weights = [compute_model_fingerprint(each) for each in (model, guide)[: 2 if point["guidance"] else 1]]
    numbers = {name: value if isinstance(value, str) else float(value) for name, value in point.items()}
    key = json.dumps([weights, space.name, against, numbers], sort_keys=True)
    path = WORK_DIRECTORY / "scores" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
    with get_directory_lock(path):
        if not path.exists():
            options = {"space": space.name, "count": against[1], "guide": guide, **point, **RUNTIME}
            path.write_text(wtaflow.evaluate(model, get_split_path(against[0]), **options).to_json())
    scores = json.loads(path.read_text())
    return {name: round(scores[name], 3) for name in ("fd", "fd_error", "precision", "recall")}


def find_best_point(
    model: wtaflow.FlowModel, guide: wtaflow.FlowModel, space: Space, starts: Iterable[Point]
) -> Point:
    """Return the best point on the validation split. From each start, γ walks downhill in steps of 0.5."""

    def compute_fd(point: Point) -> float:
        return evaluate_point(model, guide, space, space.validation, point)["fd"]

    def descend(point: Point) -> Point:
        for direction in (GUIDANCE_STEP, -GUIDANCE_STEP):
            start = point
            while 0 <= (guidance := point["guidance"] + direction) <= MAX_GUIDANCE:
                if compute_fd(neighbour := point | {"guidance": guidance}) >= compute_fd(point):
                    break
                point = neighbour
            if point is not start:
                break
        return point

    return min((descend({"guidance": space.first_guidance} | start) for start in starts), key=compute_fd)
