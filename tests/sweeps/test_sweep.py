"""Sweeping a grid, resuming it, and sampling at its best point."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import wtaflow
from wtaflow import WtaflowError
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.sweeps.frontier import group_rows
from wtaflow.sweeps.rows import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("no_report")

FAST = {"steps": 2, "precision": "fp32", "device": "cpu", "quiet": True}
GRID = {**FAST, "code_scales": (0, -1), "guidances": (0, 1), "count": 12, "space": "fashion"}


@pytest.fixture
def run_directory(small_model, images, tmp_path):
    wtaflow.train(small_model, images, tmp_path / "run", learning_rate=1e-3, warmup_steps=0, **FAST)
    return tmp_path / "run"


def test_sweep_row_matches_generate_then_evaluate(run_directory, image_directory, tmp_path):
    rows = wtaflow.sweep(run_directory, image_directory, tmp_path / "sweep", **GRID)
    points = [(row.model, row.code_scale, row.guidance) for row in rows]
    assert points == [("pretrained", 0, 0), ("pretrained", 0, 1)] + [
        ("post-trained", code_scale, guidance) for code_scale in (0, -1) for guidance in (0, 1)
    ]
    assert read_rows(tmp_path / "sweep/sweep.csv") == rows and len({row.fd for row in rows}) == 6
    point = {"count": 12, "code_scale": -1, "guidance": 1, **FAST}
    stored = [wtaflow.generate(run_directory, tmp_path / name, **point) for name in ("pngs", "samples.npz")]
    streamed = wtaflow.evaluate(run_directory, image_directory, space="fashion", **point)
    assert streamed.generation["weights"] == rows[-1].weights
    for scores in (
        streamed,
        *(wtaflow.evaluate(path, image_directory, space="fashion", quiet=True) for path in stored),
    ):
        assert scores.more == rows[-1].more
        assert (scores.fd, scores.precision, scores.recall) == (
            rows[-1].fd,
            rows[-1].precision,
            rows[-1].recall,
        )


def test_sweep_points_share_noise(small_model, images, tmp_path):
    """With untrained codes, only different noise could make two values of λ, or the two models, differ."""
    small_model.save(tmp_path / "start")
    rows = wtaflow.sweep(
        small_model.add_codes(), images, tmp_path / "sweep", pretrained=tmp_path / "start", **GRID
    )
    assert len({row.fd for row in rows if not row.guidance}) == 1


def test_baseline_uses_pretrained_model_of_guide_run(run_directory, images, tmp_path):
    """Here both are one run, so each model guides itself and γ does nothing at λ = 0."""
    rows = wtaflow.sweep(run_directory, images, tmp_path / "sweep", guide=run_directory, **GRID)
    assert rows[0].fd == rows[1].fd != rows[2].fd == rows[3].fd


def test_sweep_generates_only_reference_classes(small_model, images, tmp_path):
    label_batches = []
    small_model.backbone.register_forward_pre_hook(lambda _, inputs: label_batches.append(inputs[2]))
    reference = wtaflow.ImageArray(images.pixels, images.labels % 2, ["owl", "cat"])
    wtaflow.sweep(small_model, reference, tmp_path, **GRID | {"guidances": 0})
    assert torch.equal(label_batches[-1], torch.tensor([0, 2] * 6))


def test_interrupted_sweep_keeps_rows_and_resumes(run_directory, images, tmp_path, monkeypatch):
    expected = wtaflow.sweep(run_directory, images, tmp_path / "expected", **GRID)
    measure = ModelEvaluator.measure_point
    calls = []

    def interrupt_fourth_call(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(ModelEvaluator, "measure_point", interrupt_fourth_call)
    with pytest.raises(KeyboardInterrupt):
        wtaflow.sweep(run_directory, images, tmp_path / "sweep", **GRID)
    assert read_rows(tmp_path / "sweep/sweep.csv") == expected[:3]
    assert wtaflow.sweep(run_directory, images, tmp_path / "sweep", **GRID) == expected and len(calls) == 7


@pytest.mark.parametrize(
    "change",
    [{"count": 9}, {"seed": 1}, {"precision": "bf16"}, {"label_policy": "random"}, {"resample_codes": True}],
)
def test_changed_settings_add_rows_in_separate_series(small_model, images, tmp_path, change):
    for options in ({}, change):
        wtaflow.sweep(small_model, images, tmp_path, **GRID | options)
    groups = group_rows(read_rows(tmp_path / "sweep.csv"))
    assert [len(series.rows) for group in groups.values() for series in group] == [2, 2]


def test_search_respects_budget_and_confirms_with_new_seed(run_directory, images, tmp_path):
    options = {**FAST, "space": "fashion", "count": 20, "search_count": 10, "budget": 330}
    rows = wtaflow.sweep(run_directory, images, tmp_path, **options)
    assert sum(row.count for row in rows) <= 330
    assert {(row.stage, row.count, row.seed) for row in rows} == {("search", 10, 0), ("confirmed", 20, 1)}
    best = min(
        (row for row in rows if row.stage == "search" and row.model != "pretrained"), key=lambda row: row.fd
    )
    assert (best.model, best.code_scale, best.guidance) in [
        (row.model, row.code_scale, row.guidance) for row in rows if row.stage == "confirmed"
    ]
    expected_mtime = (tmp_path / "sweep.csv").stat().st_mtime_ns
    assert wtaflow.sweep(run_directory, images, tmp_path, **options) == rows
    assert (tmp_path / "sweep.csv").stat().st_mtime_ns == expected_mtime
    with pytest.raises(WtaflowError, match="It needs 280"):
        wtaflow.sweep(run_directory, images, tmp_path, **options | {"budget": 100})


def test_sample_best_of_uses_best_sweep_point(run_directory, small_model, images, tmp_path, run_cli):
    rows = wtaflow.sweep(
        run_directory, images, tmp_path / "sweep", guide=small_model, guidance_window=(0, 0.4), **GRID
    )
    rows[2:] = [
        replace(row, fd=fd, recall=recall)
        for row, fd, recall in zip(rows[2:], (4, 1, 2, 3), (0.9, 0.1, 0.5, 0.7), strict=True)
    ]
    write_rows(tmp_path / "sweep/sweep.csv", rows)
    small_model.save("guide")
    for flag, code_scale in (("", 0), ("--min-recall 0.6", -1)):
        run_cli(
            f"sample {run_directory} --out out.npz --overwrite --count 3 --best-of sweep --guide guide {flag}"
        )
        point = {
            "code_scale": code_scale,
            "guidance": 1,
            "guide": small_model,
            "guidance_window": (0, 0.4),
            "steps": 2,
        }
        expected = wtaflow.sample(wtaflow.load(run_directory), count=3, **point)
        assert np.array_equal(np.load("out.npz")["arr_0"][..., 0], expected[:, 0])
    assert "Give the sweep's guide" in run_cli(f"sample {run_directory} --out x --best-of sweep", status=1)
    assert "highest is 0.900" in run_cli(
        f"sample {run_directory} --out x --best-of sweep --min-recall 0.95", status=1
    )
    assert "no rows for these weights" in run_cli("sample demo --out x --best-of sweep", status=1)
