"""What wtaflow 0.4.0 stored opens whole, gives the recorded samples, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import version_3 as jobs
from helpers import DATA, assert_matches, read_log, wrap_train_step
from safetensors.torch import load_file

import wtaflow
from wtaflow.data.sources import open_images
from wtaflow.sweeps.rows import read_rows
from wtaflow.sweeps.verdict import Findings

SAMPLES = load_file(DATA / "version-3/samples.safetensors")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "version-3", tmp_path / "project"))
    monkeypatch.setattr("wtaflow.jobs.job.report", lambda out, **_: out / "report.html")


def load_model(name):
    is_wrapped = name.startswith(("frozen", "diffusion"))
    return wtaflow.load(name, module=jobs.Network() if is_wrapped else None)


def read_files(directory, pattern):
    return {path: path.read_bytes() for path in Path(directory).glob(pattern)}


@pytest.mark.parametrize("name", ["model", "frozen", *jobs.RUNS])
def test_model_gives_recorded_samples_before_and_after_resaving(name):
    model = load_model(name)
    assert_matches(jobs.draw_samples(model, steps=2), SAMPLES[name])
    model.save(f"{name}-saved")
    assert_matches(jobs.draw_samples(load_model(f"{name}-saved"), steps=2), SAMPLES[name])


def test_diffusion_model_gives_recorded_samples():
    assert_matches(jobs.draw_samples(load_model("diffusion-run/pretrained"), steps=4), SAMPLES["diffusion"])


@pytest.mark.parametrize("name", jobs.RUNS)
def test_unfinished_run_resumes_to_recorded_samples(name):
    first_line = read_log(Path(name))[0]
    for _ in range(2):  # The second call reads the upgraded manifest.
        resumed = jobs.RUNS[name](name, 4)
        assert_matches(jobs.draw_samples(resumed, steps=2), SAMPLES[f"{name}/continued"])
    assert read_log(Path(name))[0] == first_line
    assert not torch.allclose(SAMPLES[name], SAMPLES[f"{name}/continued"], atol=1e-3)


def test_prepare_reuses_stored_shards():
    shards = open_images("shards")
    indices = np.arange(len(jobs.IMAGES))
    assert np.array_equal(shards.read_rows(indices), jobs.IMAGES.read_rows(indices))
    assert np.array_equal(shards.labels, jobs.IMAGES.labels)
    inode = Path("shards/shard-00000.npy").stat().st_ino
    wtaflow.prepare(jobs.IMAGES, "shards", quiet=True)
    assert Path("shards/shard-00000.npy").stat().st_ino == inode


def test_sweep_resumes_without_measuring(no_report):
    table = Path("sweep/sweep.csv")
    stored_rows = read_rows(table)
    assert len(stored_rows) == 4
    assert wtaflow.sweep("run", jobs.IMAGES, "sweep", guide="model", **jobs.SWEEP) == stored_rows
    assert read_rows(table) == stored_rows


def test_verdict_loads_and_winner_uses_stored_settings():
    stored = json.loads(Path("improved/verdict.json").read_text())["verdicts"][0]
    (verdict,) = Findings.read_json(Path("improved")).verdicts
    assert (verdict.calls, verdict.best) == (2, stored["best"])
    for name in ("pretrained", "continued", "post-trained", "distilled"):
        result = verdict.results[name]
        assert {field: getattr(result, field) for field in stored[name]} == stored[name]
    assert_matches(jobs.draw_samples(wtaflow.load("improved/model")), SAMPLES["improved"])


def test_finished_improve_job_resumes_without_training_or_losing_rows(monkeypatch):
    wrap_train_step(monkeypatch, lambda *_: pytest.fail("A finished job made a training step."))
    stored_rows = read_rows(Path("improved/sweep.csv"))
    weights = read_files("improved/runs", "**/*.safetensors")
    result = wtaflow.improve("model", jobs.IMAGES, "improved", **jobs.IMPROVE)
    assert read_rows(Path("improved/sweep.csv"))[: len(stored_rows)] == stored_rows
    assert weights and read_files("improved/runs", "**/*.safetensors") == weights
    assert_matches(jobs.draw_samples(wtaflow.load("improved/model")), jobs.draw_samples(result.model))


def test_improve_without_data_reuses_synthetic_data(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def list_inodes():
        return {path: path.stat().st_ino for path in Path("without-data/own-samples").glob("*.safetensors")}

    wrap_train_step(monkeypatch, interrupt)
    inodes = list_inodes()
    with pytest.raises(KeyboardInterrupt):
        wtaflow.improve("model", None, "without-data", **jobs.IMPROVE)
    assert len(inodes) == 2 and list_inodes() == inodes
