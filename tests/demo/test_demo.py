"""The embedded assets, the demo and the toy. The last two are shortened here."""

import gzip
import json
import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import wtaflow
from wtaflow import assets
from wtaflow.data.sources import open_images
from wtaflow.demo import demo, rebuild, toy, toy_target
from wtaflow.evaluation import encoders
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sweeps.rows import read_rows


def read_all_images(source):
    images = open_images(source)
    return images.read_rows(np.arange(len(images)))


def test_assets_are_small_and_reference_is_disjoint():
    assert sum(path.stat().st_size for path in assets.DIRECTORY.rglob("*") if path.is_file()) < 15_000_000
    training, reference = ({image.tobytes() for image in read_all_images(name)} for name in assets.IMAGES)
    assert len(reference) > 4000 and not training & reference


def test_embedded_model_follows_labels_and_has_lower_fd_than_its_guide():
    samples = {name: wtaflow.sample(wtaflow.load(name), count=300, steps=8) for name in assets.MODELS}
    predictions = encoders.load_fashion_encoder().network(samples["demo"]).argmax(dim=1)
    assert (predictions == torch.arange(300) % 10).float().mean() > 0.75
    model_fd, guide_fd = (
        wtaflow.evaluate(images, "demo-reference", quiet=True).fd for images in samples.values()
    )
    assert model_fd < guide_fd


def test_demo_writes_all_outputs(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "improve", partial(wtaflow.improve, minutes=0.01, calls=2))
    monkeypatch.setattr(demo, "FRONTIER_GRID", demo.FRONTIER_GRID | {"count": 20, "guidances": 1})
    assert "At 2 calls" in run_cli("demo --out demo")
    rows = read_rows(tmp_path / "demo/sweep.csv")
    assert {row.model for row in rows if row.stage == "grid"} == {
        "pretrained",
        "post-trained",
        demo.PAPER_OBJECTIVE_NAME,
    }
    assert len({row.objective for row in rows}) == 5
    assert all(row.get_preview_path(tmp_path / "demo").is_file() for row in rows)
    for name in ("frontier.png", "report.html", "verdict.json", "model/config.json"):
        assert (tmp_path / "demo" / name).is_file()
    assert "holds another job" in run_cli("demo --out demo --seed 1", status=1)
    assert "cannot be used" in run_cli("demo --out demo --overwrite --device cuda:99", status=1)
    assert (
        read_rows(tmp_path / "demo/sweep.csv") == rows and wtaflow.load(tmp_path / "demo/runs/paper").code_dim
    )


def test_rebuild_assets_writes_every_asset(run_cli, tmp_path):
    for split, name in (("train", "demo"), ("t10k", "demo-reference")):
        images = read_all_images(name)[:50].tobytes()
        labels = bytes(range(10)) * 5
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, 50, 28, 28) + images)
        )
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 50) + labels)
        )
    run_cli("rebuild-assets --source . --out new --length 0.0001")
    for name, path in assets.MODELS.items():
        model = wtaflow.load(tmp_path / "new" / path.name)
        assert (model.backbone.config, model.class_names) == (
            wtaflow.load(name).backbone.config,
            rebuild.CLASS_NAMES,
        )
    for name, path in assets.IMAGES.items():
        assert np.array_equal(read_all_images(tmp_path / "new" / path.name), read_all_images(name)[:50])
    assert (tmp_path / "new" / assets.CLASSIFIER.name).stat().st_size == assets.CLASSIFIER.stat().st_size


def test_toy_samples_match_the_target_density():
    samples = toy_target.ToyExamples().load_batch(PerExampleRng(0, 0, 200_000))[0][:, 0]
    heights, edges = torch.histogram(samples, bins=60, range=(-1.5, 1.5), density=True)
    torch.testing.assert_close(heights, toy_target.compute_density(edges[:-1] + 0.025), atol=0.03, rtol=0)
    metrics = toy_target.compute_toy_metrics(samples, samples)
    assert metrics == pytest.approx({"off_support": 0, "minor_mode": 0.25, "wasserstein": 0}, abs=0.003)


def test_toy_codes_change_the_minor_mode_weight(run_cli, tmp_path, monkeypatch):
    for name in ("QUICK_PRETRAINING", "QUICK_POST_TRAINING", "QUICK_BALANCED"):
        monkeypatch.setattr(toy, name, replace(getattr(toy, name), steps=1200, batch_size=128))
    run_cli("toy --quick --out toy")
    metrics = json.loads((tmp_path / "toy/metrics.json").read_text())
    assert metrics["code_off"]["minor_mode"] < 0.25 < metrics["code_on"]["minor_mode"]
    assert metrics["balanced"]["minor_mode"] == pytest.approx(0.25, abs=0.05)
    assert metrics["balanced"]["off_support"] < metrics["fm"]["off_support"]
    assert metrics.keys() == {"fm", "code_on", "code_off", "balanced"}
    assert Image.open(tmp_path / "toy/figure.png").width > 1000
