"""Every way to improve the model, side by side at equal training time and equal network calls.

Usage: rivals.py JOB..., where a job is `table`, `stronger`, `short-runs`, or one model as `table:NAME`.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any
from unittest import mock

import models
import numpy as np
from measuring import CLASSIFIER, DINOV2, Point, Space, evaluate_point, find_best_point
from workbench import distill_model, read_training_seconds, save_table, train_model

import wtaflow
from wtaflow.config.recipes import BALANCED, SMALL
from wtaflow.objectives.batch import Batch
from wtaflow.objectives.matching import Assignment

NAMES = (
    "pretrained",
    "continued",
    "paper",
    "transport",
    "balanced-no-codes",
    "balanced",
    "distilled",
    "balanced-distilled",
)
PASSES = {"continued": 3.3, "paper": 11, "transport": 3.3, "balanced": 4.4, "distilled": 5.371}
"""What an example costs, in forward passes and with the optimizer's share. Equal time is equal passes."""
CALLS = (1, 2, 4, 8, 50)
TEACHER = {"guidance": 1.0}


@dataclass(frozen=True, eq=False)
class Base:
    """A pretrained model, and how many of the paper's updates set the time that each rival gets."""

    name: str
    updates: int

    def load_pretrained(self) -> tuple[wtaflow.FlowModel, wtaflow.FlowModel]:
        if self.name == "embedded":
            return models.get_model("pretrained"), models.get_guide("pretrained")
        return models.train_stronger_base(), models.train_stronger_guide()

    def count_steps(self, kind: str, share: float = 1.0) -> int:
        return round(share * self.updates * PASSES["paper"] / PASSES[kind])

    def get_run_name(self, name: str) -> str:
        shared = {"paper": "k8-seed0", "distilled": "default/distilled-0"} if self.name == "embedded" else {}
        return shared.get(name, f"rivals/{self.name}-{name}")


EMBEDDED = Base("embedded", 1000)
STRONGER = Base("stronger", 500)


def match_by_optimal_transport(
    _: object, batch: Batch, classes: np.ndarray, __: int
) -> Callable[[], Assignment]:
    """torchcfm's pairing of noise and data within each class, on the pools of balanced competition."""
    from torchcfm.optimal_transport import OTPlanSampler

    sources = np.arange(len(classes))
    for label in np.unique(classes):
        rows = np.flatnonzero(classes == label)
        sources[rows] = rows[OTPlanSampler("exact").get_map(batch.data[rows], batch.noise[rows]).argmax(1)]
    return lambda: Assignment(sources, 0, 0)


@cache
def train_variant(base: Base, name: str) -> tuple[wtaflow.FlowModel, wtaflow.FlowModel]:
    """Return a model and its guide. The paper's has a post-trained guide, whose time is not counted."""
    start, guide = base.load_pretrained()

    def train(recipe: wtaflow.Recipe, kind: str, share: float = 1.0, run: str = name) -> wtaflow.FlowModel:
        return train_model(
            base.get_run_name(run), start, recipe=recipe, steps=base.count_steps(kind, share), compile=True
        )

    if name == "pretrained":
        return start, guide
    if name == "paper" and base is EMBEDDED:
        return models.get_model("k8"), models.get_guide("k8")
    if name == "paper":
        steps = round(0.6 * base.updates)
        return train(SMALL, name), train_model(
            base.get_run_name("paper-guide"), guide, recipe=SMALL, steps=steps
        )
    if name == "continued":
        return train(replace(SMALL, candidates=0), name), guide
    if name == "transport":
        with mock.patch("wtaflow.objectives.balanced.start_matching", match_by_optimal_transport):
            return train(replace(BALANCED, candidates=0), name), guide
    if name.endswith("distilled"):
        share = 1.0 if name == "distilled" else 0.75
        teacher = start if name == "distilled" else train(BALANCED, "balanced", 1 - share, "teacher")
        settings = {"guide": guide, "steps": base.count_steps("distilled", share), "compile": True, **TEACHER}
        return distill_model(base.get_run_name(name), teacher, **settings), guide
    return train(replace(BALANCED, candidates=int(name == "balanced")), "balanced"), guide


def choose_point(base: Base, name: str, space: Space, calls: int) -> Point:
    """Return a model's best sampling setting for this many calls, as the validation split has it."""
    model, guide = train_variant(base, name)
    if calls == 50:  # A search there would take longer than all the rest.
        return choose_point(base, name, space, 8) | {"steps": calls}
    if calls < 4 and space is DINOV2:
        return {"steps": calls}
    # In two steps the multistep solver is Euler's. The costly space takes the classifier's solver and λ.
    starts: list[Point] = [{"steps": calls, "solver": "euler"}]
    if space is DINOV2:
        starts = [choose_point(base, name, CLASSIFIER, calls) | {"guidance": space.first_guidance}]
    elif calls > 2:
        starts.append({"steps": calls, "solver": "multistep"})
    best = find_best_point(model, guide, space, starts)
    if model.code_dim and space is CLASSIFIER:
        best = find_best_point(model, guide, space, [best, best | {"code_scale": 0.5}])
    return best


def measure_row(
    model: wtaflow.FlowModel, guide: wtaflow.FlowModel, space: Space, point: Point
) -> dict[str, Any]:
    against = (space.test[0], min(space.test[1], 1000)) if point["steps"] == 50 else space.test
    setting = {"solver": "euler", "code_scale": 1.0, "guidance": 0.0} | point
    named = {"space": space.name, "count": against[1], "calls": setting["steps"]}
    named |= {key: setting[key] for key in ("solver", "code_scale", "guidance")}
    return named | evaluate_point(model, guide, space, against, point)


def generate_rows(base: Base, name: str) -> Iterator[dict[str, Any]]:
    for space in (CLASSIFIER, DINOV2):
        for calls in CALLS:
            if calls < 50 or not name.endswith("distilled"):
                measured = measure_row(
                    *train_variant(base, name), space, choose_point(base, name, space, calls)
                )
                runs = [] if name == "pretrained" else [name, "teacher"][: 1 + (name == "balanced-distilled")]
                row = {
                    "model": name,
                    "seconds": sum(read_training_seconds(base.get_run_name(run)) for run in runs),
                } | measured
                print(row, flush=True)
                yield row


def compare_short_runs() -> Iterator[dict[str, Any]]:
    """Yield rows for 250 default steps and the paper's 1,000, in three seeds. Seed 0 chooses the settings."""

    @cache
    def train_with_guide(name: str, seed: int) -> tuple[wtaflow.FlowModel, wtaflow.FlowModel]:
        if name == "paper":
            return models.get_model("k8", seed), models.get_guide("k8", seed)
        return train_model(f"default/250-{seed}", steps=250, seed=seed), models.get_guide("pretrained")

    starts = [{"steps": 4, "solver": "euler", "code_scale": code_scale} for code_scale in (1.0, 0.5)]
    for seed, space, name in product(range(3), (CLASSIFIER, DINOV2), ("paper", "default-250")):
        for point in (find_best_point(*train_with_guide(name, 0), space, starts), {"steps": 4}):
            scores = measure_row(*train_with_guide(name, seed), space, point | {"seed": seed})
            row = {"model": name, "seed": seed} | scores
            print(row, flush=True)
            yield row


def main(job: str) -> None:
    kind, _, only = job.partition(":")
    if kind == "short-runs":
        save_table("short-runs", list(compare_short_runs()))
        return
    base = {"table": EMBEDDED, "stronger": STRONGER}[kind]
    rows = [row for name in ([only] if only else NAMES) for row in generate_rows(base, name)]
    if not only:
        save_table(f"rivals-{base.name}", rows)


if __name__ == "__main__":
    for job in sys.argv[1:]:
        main(job)
