"""Output directories like those of `improve`, with synthetic scores, for the report's tests."""

import random
from dataclasses import replace
from itertools import product

from PIL import Image

from wtaflow.sweeps.frontier import select_best_row
from wtaflow.sweeps.rows import Row, write_rows
from wtaflow.sweeps.verdict import VARIANT_NAMES, Findings, Result, TrainingSummary, Verdict

UNSAFE_NAMES = [
    "=1+1",
    "'quoted",
    "</script><script>document.title='ran'</script>",
    '<a href="#ran">link</a> &amp; %{x} <br>',
    "\"><img src=x onerror=document.title='ran'>",
    r"_$\frac{$ [/bold]",
    "../../up" + "w" * 90,
]
FD_AT_TWO_CALLS = {
    "pretrained": 60,
    "continued": 55,
    "post-trained": 22,
    "distilled": 12,
    "paper's objective": 30,
}


def build_row(model, code_scale, guidance, steps, solver, stage):
    """Return a row whose FD is quadratic in γ and λ, and falls with `steps` unless it is distilled."""
    count = {"search": 300, "grid": 500, "confirmed": 2000}[stage]
    base_fd = FD_AT_TWO_CALLS[model] * (1 if model == "distilled" else 2 / min(steps, 4))
    fd = base_fd * (0.6 + 0.2 * (guidance - 1.4) ** 2 + 0.5 * (code_scale - 0.4) ** 2 * bool(code_scale))
    fd *= 1.1 if solver == "euler" else 1
    recall = 0.7 - base_fd / 150 + 0.06 * guidance + 0.07 * code_scale
    errors = {"fd_error": 1.5 * fd / count**0.5, "recall_error": 0.008, "precision_error": 0.006}
    point = f"--steps {steps} --solver {solver} --code-scale {code_scale} --guidance {guidance}"
    return Row(
        *(model, code_scale, guidance, steps, count, fd, 0.9 - 0.02 * guidance - 0.05 * code_scale, recall),
        guide="AutoGuidance w0123",
        solver=solver,
        space="fashion",
        seed=int(stage == "confirmed"),
        stage=stage,
        objective="balanced competition" if model == "post-trained" else "",
        command=f"wtaflow sample runs/mine {point} --guide runs/guide --count 100 --out grid.png",
        more=errors | {"diversity": 0.15 + 0.01 * guidance + 0.02 * code_scale},
    ).with_preview_id()


def write_improve_outputs(directory, with_grid=True):
    """Write the sweep.csv and verdict.json of a search at 2, 4 and 8 calls. Returns the rows and findings."""
    rng = random.Random(0)
    rows, verdicts = [], []
    for steps in (2, 4, 8):
        results = {}
        for model in VARIANT_NAMES:
            scales = (0.25, 0.5, 1.0) if model == "post-trained" else (0.0,)
            searched = [
                build_row(model, rng.choice(scales), guidance, steps, solver, "search")
                for solver in ("euler", "multistep")
                for guidance in (0.0, *rng.sample((0.5, 1.0, 1.5, 2.0, 2.5), 2))
            ]
            best = select_best_row(searched)
            row = build_row(model, best.code_scale, best.guidance, steps, best.solver, "confirmed")
            results[model] = Result(row.score, row.score_error, {}, row.preview_id)
            rows += [*searched, row]
        verdicts.append(Verdict(steps, results))
    grids = {
        "pretrained": [0.0],
        "post-trained": [-0.5, 0.25, 0.5, 1.0],
        "paper's objective": [-0.5, 0.25, 0.5, 1.0],
    }
    for model, scales in grids.items() if with_grid else ():
        points = product(scales, (0.0, 1.0, 2.0, 3.0))
        rows += [build_row(model, *point, 4, "euler", "grid") for point in points]
    findings = Findings(
        "fd", verdicts, {name: TrainingSummary(310, 29.5, 3e-4) for name in VARIANT_NAMES[1:]}
    )
    write_rows(directory / "sweep.csv", rows)
    findings.write_json(directory)
    return rows, findings


def write_previews(directory, rows):
    """Write a preview for each row. Its width, 100 plus the row's index, identifies it."""
    (directory / "samples").mkdir()
    for index, row in enumerate(rows):
        Image.new("L", (100 + index, 100 + index), 128).save(row.get_preview_path(directory))


def replace_metric(row, metric, value, error=0.01):
    """Return the row with `metric` as its ranking metric."""
    return replace(row, metric=metric, more=row.more | {"metric_value": value, "metric_error": error})
