"""The paper's claims on Fashion-MNIST: `python experiments/claims.py headline 1 2 ...`.

Each writes its table in results/, and resumes. The headline's points are chosen on the validation split.
The other grids are fixed here. All are reported on the test split.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import cache
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import torch
from models import ESTIMATED_SELECTIONS, get_guide, get_jit_model, get_model
from workbench import (
    RESULTS_DIRECTORY,
    WORK_DIRECTORY,
    get_split_path,
    read_training_seconds,
    save_rows,
    save_table,
    sweep_points,
)

import wtaflow
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sweeps.frontier import compute_pareto_frontier, select_best_row
from wtaflow.sweeps.rows import Row, read_rows

SEEDS, STEPS, PAPERS_STEPS = (0, 1, 2), (4, 8), 50
GUIDANCES = {4: (1.5, 2, 2.5, 3), 8: (1, 1.5, 2, 2.5)}
SCALES = (-0.5, 0, 0.25, 0.5, 0.75)
UNGUIDED = [(0, 0)]
NEAR_BEST = list(product((0.25, 0.5), (1.5, 2, 2.5)))
"""At 4 steps, for comparing one model or setting with another."""
HEADLINE_COUNT, DINOV2 = 5000, "dinov2@98"
DINOV2_GUIDANCES, DINOV2_SCALES = {4: (0, 0.25, 0.5, 1), 8: (0.5, 1, 1.5)}, (0.5, 1)


def sweep_with_guide(name: str, steps: int, points: list, seed: int = 0, **options: object) -> list[Row]:
    return sweep_points(
        name, get_model(name, seed), get_guide(name, seed), steps, points, seed=seed, **options
    )


def sweep_baseline(steps: int, guidances: tuple[float, ...], **options: object) -> list[Row]:
    return sweep_with_guide("pretrained", steps, [(0, guidance) for guidance in guidances], **options)


@cache
def sweep_validation_split(name: str, steps: int) -> list[Row]:
    """Both models get the same values of γ."""
    points = list(product(SCALES if name == "k8" else (0,), GUIDANCES[steps]))
    return sweep_with_guide(name, steps, points, against="validation")


@cache
def sweep_validation_split_in_dinov2(name: str, steps: int) -> list[Row]:
    """A smaller search: this space costs ten times what sampling does."""
    points = list(product(DINOV2_SCALES if name == "k8" else (0,), DINOV2_GUIDANCES[steps]))
    return sweep_with_guide(name, steps, points, against="half-validation", space=DINOV2, count=1000)


def list_points(rows: list[Row]) -> list[tuple[float, float]]:
    return sorted((row.code_scale, row.guidance) for row in rows)


def save_validation_rows() -> None:
    searches = product(
        (sweep_validation_split, sweep_validation_split_in_dinov2), ("pretrained", "k8"), STEPS
    )
    save_rows("validation", [row for search, name, steps in searches for row in search(name, steps)])


def measure_in_classifier_space(seed: int) -> list[Row]:
    rows, options = [], {"seed": seed, "count": HEADLINE_COUNT}
    for steps in STEPS:
        # The baseline keeps its whole grid, so that no choice can have gone against it.
        rows += sweep_baseline(steps, (0, *GUIDANCES[steps]), **options)
        rows += sweep_with_guide(
            "k8", steps, list_points(compute_pareto_frontier(sweep_validation_split("k8", steps))), **options
        )
        if seed == SEEDS[0]:
            rows += sweep_with_guide(
                "k1",
                steps,
                [(1, select_best_row(sweep_validation_split("pretrained", steps)).guidance)],
                **options,
            )
    return rows


def measure_in_dinov2_space(seed: int) -> list[Row]:
    """Each model's best point in this space and in the classifier's, and the unguided baseline."""
    rows, options = [], {"seed": seed, "space": DINOV2, "against": "half-test"}
    for steps in STEPS:
        rows += sweep_baseline(steps, (0,), **options) if seed == SEEDS[0] else []
        for name in ("pretrained", "k8") if seed == SEEDS[0] else ("k8",):
            best = [
                select_best_row(search(name, steps))
                for search in (sweep_validation_split, sweep_validation_split_in_dinov2)
            ]
            rows += sweep_with_guide(name, steps, sorted(set(list_points(best))), **options)
    return rows


def measure_headline() -> None:
    save_validation_rows()
    spaces = (measure_in_classifier_space, measure_in_dinov2_space)
    save_rows("fashion-mnist", [row for space, seed in product(spaces, SEEDS) for row in space(seed)])


def plot_frontiers() -> None:
    """The README's, from the stored table."""
    rows = [row for row in read_rows(RESULTS_DIRECTORY / "fashion-mnist.csv") if row.space == "fashion"]
    drawing, panels = plt.subplots(1, len(STEPS), figsize=(9, 3.4), layout="constrained")
    for steps, panel in zip(STEPS, panels, strict=True):
        for name, label, colour in (("pretrained", "Pretrained", "0.4"), ("k8", "Post-trained, K = 8", "C0")):
            for seed in SEEDS:
                points = [row for row in rows if (row.model, row.steps, row.seed) == (name, steps, seed)]
                front = compute_pareto_frontier(points)
                panel.plot(
                    [row.recall for row in points],
                    [row.fd for row in points],
                    "o",
                    color=colour,
                    ms=3,
                    alpha=0.5,
                )
                panel.plot(
                    [row.recall for row in front],
                    [row.fd for row in front],
                    "o-",
                    color=colour,
                    ms=4,
                    label=None if seed else label,
                )
        unguided = next(row for row in rows if row.steps == steps and not row.guidance)
        panel.annotate("unguided", (unguided.recall, unguided.fd), (18, -3), textcoords="offset points")
        panel.set(
            title=f"{steps} steps, AutoGuidance, 3 seeds", xlabel="Recall →", ylabel="← FD", yscale="log"
        )
        panel.set_yticks(ticks := [2, 3, 5, 10, 20, 30], map(str, ticks))
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="lower left")
    drawing.savefig(RESULTS_DIRECTORY.parent.parent / "docs/images/frontier.png", dpi=130)


def measure_code_scales() -> None:
    rows = sweep_baseline(8, (0,)) + sweep_with_guide("k8", 8, [(scale / 2, 0) for scale in range(-3, 4)])
    rows += sweep_baseline(PAPERS_STEPS, (0,)) + sweep_with_guide(
        "k8", PAPERS_STEPS, [(-1, 0), (0, 0), (1, 0)]
    )
    save_rows("1-code-scale", rows)


def measure_guided_frontiers() -> None:
    rows, guidances = [], (0.5, 1, 2)
    for steps in STEPS:
        rows += sweep_points(
            "pretrained", get_model("pretrained"), "cfg", steps, product((0,), (0, *guidances))
        )
        rows += sweep_points("k8", get_model("k8"), "cfg", steps, product((-1, 1, 1.5), guidances))
    save_rows("2-cfg", rows)
    save_rows(
        "2-diversity",
        sweep_baseline(8, (0, 1, 2, 3)) + sweep_with_guide("k8", 8, list(product((0.5,), (0, 1, 2, 3)))),
    )
    rows = sweep_with_guide("k8", 4, NEAR_BEST)
    rows += sweep_points("k8, pretrained guide", get_model("k8"), get_guide("pretrained"), 4, NEAR_BEST)
    rows += sweep_points(
        "k8, shared code", get_model("k8"), get_guide("k8"), 4, NEAR_BEST, guide_shares_code=True
    )
    save_rows("2-guides", rows)
    rows = sweep_baseline(PAPERS_STEPS, (0, 0.5, 1)) + sweep_with_guide(
        "k8", PAPERS_STEPS, list(product((0.25,), (0.5, 1)))
    )
    save_rows("2-fifty-steps", rows)


def measure_controls() -> None:
    guidances = (0, 1.5, 2, 2.5)
    rows = sweep_baseline(4, guidances) + sweep_with_guide("k8", 4, [(0.5, 0), *NEAR_BEST])
    rows += sweep_with_guide("k0", 4, list(product((0,), guidances))) + sweep_with_guide(
        "k1", 4, list(product((0, 1), guidances))
    )
    save_rows("3-controls", rows)


def measure_candidate_counts() -> None:
    rows, signatures = [], []
    for name in ("pretrained", "k1", "k4", "k8", "k16"):
        for steps in (*STEPS, PAPERS_STEPS):
            points = UNGUIDED if name == "pretrained" or steps == PAPERS_STEPS else [(0, 0), (1, 0)]
            # Nothing is guided here, but naming the same guide shares the rows of the first claim.
            rows += sweep_points(
                name, get_model(name), get_guide(name if name == "k8" else "pretrained"), steps, points
            )
        if name != "pretrained":
            scores = wtaflow.analyse_codes(
                get_model(name), WORK_DIRECTORY / "codes" / name, steps=8, overwrite=True, quiet=True
            )
            metrics = {key: round(getattr(scores, key), 4) for key in ("accuracy", "low", "high", "chance")}
            signatures.append({"model": name, **metrics})
    save_rows("4-candidates", rows)
    save_table("4-signatures", signatures)


def measure_code_policies() -> None:
    rows = sweep_with_guide("k8", 4, NEAR_BEST + [(-scale, guidance) for scale, guidance in NEAR_BEST])
    rows += sweep_points("k8, resampled", get_model("k8"), get_guide("k8"), 4, NEAR_BEST, resample_codes=True)
    save_rows("5-codes", rows)


def measure_jit() -> None:
    rows = []
    for steps in STEPS:
        rows += sweep_points(
            "pretrained", get_jit_model("pretrained"), "cfg", steps, product((0,), (0, 0.5, 1))
        )
        rows += sweep_points("jit-k8", get_jit_model("k8"), "cfg", steps, product((0, 0.5, 1), (0, 0.5, 1)))
    save_rows("6-jit", rows)


@torch.no_grad()
def compute_early_gain(trained: wtaflow.FlowModel, t: float = 0.1, count: int = 1000) -> float:
    """The share of the loss at λ = 0 that the exact best of 8 codes removes, where little is decided yet."""
    real, draws = np.load(get_split_path("validation")), PerExampleRng(0, 0, count)
    data = torch.tensor(real["arr_0"][:count]).permute(0, 3, 1, 2) / 127.5 - 1
    labels, noise = torch.tensor(real["arr_1"][:count]).long(), draws.normal("noise", *data.shape[1:])

    def compute_losses(code: torch.Tensor | None) -> torch.Tensor:
        return (
            (trained.velocity(noise.lerp(data, t), t, labels, code) - data + noise).square().mean((1, 2, 3))
        )

    best = torch.stack(
        [compute_losses(code) for code in draws.normal("code", 8, trained.code_dim).unbind(1)]
    ).amin(0)
    return float(1 - best.mean() / compute_losses(None).mean())


def measure_estimated_selections() -> None:
    rows, runs = [], []
    for name, seed in product(("k8", *ESTIMATED_SELECTIONS), SEEDS):
        if seed and name in ("quantized", "screened8"):
            continue
        rows += sweep_with_guide(name, 4, [*NEAR_BEST, (1, 0), (1, 1.5), (1, 2)], seed)
        run = f"{name}-seed{seed}"
        log = [json.loads(line) for line in (WORK_DIRECTORY / run / "log.jsonl").read_text().splitlines()]
        audited = [line for line in log if "gain_kept" in line] or [{"gain_kept": 1, "fell_back": 0}]
        means = {
            key: round(statistics.mean(line[key] for line in audited), 4)
            for key in ("gain_kept", "fell_back")
        }
        runs.append(
            {
                "model": name,
                "seed": seed,
                "updates": log[-1]["step"],
                "seconds": read_training_seconds(run),
                **means,
                "early_gain": round(compute_early_gain(get_model(name, seed)), 4),
            }
        )
    save_rows("7-selection", rows)
    save_table("7-training", runs)


COMMANDS: dict[str, Callable[[], None]] = {
    "headline": measure_headline,
    "figure": plot_frontiers,
    "1": measure_code_scales,
    "2": measure_guided_frontiers,
    "3": measure_controls,
    "4": measure_candidate_counts,
    "5": measure_code_policies,
    "6": measure_jit,
    "7": measure_estimated_selections,
}

if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= COMMANDS.keys():
        sys.exit(f"Name one or more of: {' '.join(COMMANDS)}")
    for command in sys.argv[1:]:
        COMMANDS[command]()
