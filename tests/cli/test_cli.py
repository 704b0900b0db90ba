"""The commands, as a user types them."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from helpers import DATA, has_same_weights, read_log, write_image_directory

import wtaflow
from wtaflow.cli import main
from wtaflow.data.sources import open_images
from wtaflow.sweeps.rows import read_rows


def test_train_sample_evaluate_sweep_and_report_on_image_directory(run_cli, tmp_path):
    write_image_directory(tmp_path / "clothes", open_images("demo"), count=60)
    run_cli(
        "train --init demo --data clothes --out run --steps 3 --batch-size 4 --precision fp32 --no-compile"
    )
    assert read_log(tmp_path / "run")[-1]["step"] == 3
    run_cli("sample run --out samples --count 20 --steps 2 --code-scale -0.5 --guidance 1 --guide demo-guide")
    scores = json.loads(run_cli("evaluate samples --reference clothes --json"))
    assert "precision" in run_cli("evaluate samples --reference clothes --out scores.json")
    assert json.loads((tmp_path / "scores.json").read_text()) == scores

    grid = "--count 20 --steps 2 --code-scales -0.5 0 --guidances 0 1 --guide demo-guide"
    assert "[bold]k8" in run_cli(f"sweep run --reference clothes --out sweep --name '[bold]k8' {grid}")
    row = read_rows(tmp_path / "sweep/sweep.csv")[3]
    assert (row.code_scale, row.guidance, row.fd) == (-0.5, 1, pytest.approx(scores["fd"]))
    run_cli("report sweep --out page")
    assert f"{row.fd:.2f}" in (tmp_path / "page/report.html").read_text(encoding="utf-8")


def test_train_from_scratch_applies_recipe_overrides(run_cli, image_directory, tmp_path):
    network = "--scratch.depth 1 --scratch.width 24 --scratch.image-size 8"
    run_cli(f"train --init scratch --data images --out run --epochs 2 --batch-size 7 --no-ema-ramp {network}")
    recipe = json.loads((tmp_path / "run/run.json").read_text())["recipe"]
    assert (recipe["candidates"], recipe["ema_ramp"], recipe["clip_norm"]) == (0, False, 1)
    assert read_log(tmp_path / "run")[-1]["step"] == 6
    assert wtaflow.sample(wtaflow.load("run"), count=2, steps=1).shape == (2, 3, 8, 8)


def test_import_preserves_weights(run_cli, sit):
    run_cli(f"import {shlex.quote(str(DATA / 'sit_tiny.safetensors'))} --out model --num-heads 4")
    assert has_same_weights(wtaflow.load("model"), sit)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample nowhere --out x", "no model at nowhere"),
        ("sample demo --out x --steps 0", "steps must be at least 1"),
        ("sample demo --out x.jpg", "not written as .jpg"),
        ("sample demo --out x.png --count 10000000", "A grid holds"),
        ("train --init demo --data nowhere --out x", "no images at nowhere"),
        ("train --init demo --data . --out x", "no images in ."),
        ("train --init demo --data demo --out x --steps 1 --epochs 1", "not both"),
        ("train --init demo --data demo --out x --scratch.depth 2", "need --init scratch"),
        ("report nowhere", "no sweep at nowhere"),
        ("rebuild-assets --source nowhere --out x", "dataset-fashion-mnist"),
    ],
)
def test_user_error_prints_one_line(run_cli, tmp_path, line, message):
    (printed,) = run_cli(line, status=1).splitlines()
    assert message in printed and not list(tmp_path.iterdir())


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "wtaflow", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rsplit("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "sweep" in result.stdout and "tyro" in imported and not imported & {"torch", "numpy", "matplotlib"}


def test_every_public_name_exists():
    assert all(getattr(wtaflow, name) for name in wtaflow.__all__)


def test_train_falls_back_to_eager_without_compiler(tmp_path):
    line = "train --init demo-guide --data demo --out run --steps 2 --batch-size 2 --compile --device cpu"
    environment = os.environ | {
        "CXX": str(tmp_path / "absent"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-m", "wtaflow", *line.split()]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert "Running without compilation" in result.stderr
    assert read_log(tmp_path / "run")[-1]["step"] == 2


def test_only_given_flags_become_keywords(run_cli, monkeypatch):
    calls = []
    monkeypatch.setattr(wtaflow, "adapt", lambda *_, **keywords: calls.append(keywords))
    run_cli("adapt pipeline --data photos --out run --lora-rank 16 --steps 3 --no-compile")
    assert calls == [{"lora_rank": 16, "steps": 3, "compile": False}]


def test_unsupported_settings_have_no_flag(capsys):
    with pytest.raises(SystemExit):
        main(["distill", "--help"])
    text = capsys.readouterr().out
    assert "--teacher-steps" in text
    assert "--candidates" not in text
    assert "--evaluate-every" not in text
