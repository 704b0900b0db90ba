"""Fault tolerance: signals, SIGKILL, corrupt checkpoints, a full disk and non-finite batches."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import has_same_weights, read_log, run_before_step

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.data.examples import ImageExamples
from wtaflow.storage.tensor_files import read_tensors

KILL_COUNT = int(os.environ.get("WTAFLOW_KILLS", 3))


def inject_nan_batches(steps, monkeypatch):
    batch = ImageExamples.load_batch

    def load_nan_batch(self, rng):
        data, labels = batch(self, rng)
        return data * torch.nan if rng.start // 8 + 1 in steps else data, labels

    monkeypatch.setattr(ImageExamples, "load_batch", load_nan_batch)


def test_resume_after_sigkill_is_bit_identical(small_model, image_directory, tmp_path):
    """Every step is saved, so about half of the kills land inside a save."""
    small_model.save(tmp_path / "start")
    line = f"train --init start --data images --steps {60 * KILL_COUNT} --batch-size 8 --device cpu --quiet"
    command = [sys.executable, "-m", "wtaflow", *line.split()]
    run = RunDirectory(tmp_path / "run")
    generator = random.Random(0)
    inside_saves = 0
    for _ in range(KILL_COUNT):
        before = run.list_saved_steps()
        with subprocess.Popen([*command, "--out", "run", "--checkpoint-every", "1"], cwd=tmp_path) as job:
            while run.list_saved_steps()[-1:] == before[-1:]:
                assert job.poll() is None
                time.sleep(0.005)
            time.sleep(generator.uniform(0, 0.05))
            job.kill()
        assert job.returncode == -signal.SIGKILL
        inside_saves += any(run.checkpoints.glob(".partial-*"))
    print(f"{inside_saves} of {KILL_COUNT} kills were inside a save")
    for out in ("run", "uninterrupted"):
        subprocess.run([*command, "--out", out], cwd=tmp_path, check=True)
    assert has_same_weights(wtaflow.load(run.path), wtaflow.load(tmp_path / "uninterrupted"))
    assert not any(run.checkpoints.glob(".partial-*"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_stop_signal_saves_checkpoint_after_current_step(train, tmp_path, monkeypatch, name):
    signal_number = getattr(signal, name)
    handler = signal.getsignal(signal_number)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_before_step(2, lambda: signal.raise_signal(signal_number), patch)
        train()
    assert (
        RunDirectory(tmp_path / "run").list_saved_steps() == [2]
        and signal.getsignal(signal_number) == handler
    )
    assert has_same_weights(train(), train("uninterrupted"))


@pytest.mark.parametrize("file", ["model.safetensors", "state.safetensors", "config.json"])
@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:100], lambda content: content[:-2] + b"\x7f\x7f"]
)
def test_corrupt_checkpoint_falls_back_with_warning(train, tmp_path, caplog, file, corrupt):
    expected = train(checkpoint_every=3)
    path = tmp_path / "run/checkpoints/step-00000006" / file
    path.write_bytes(corrupt(path.read_bytes()))
    assert has_same_weights(wtaflow.load(tmp_path / "run"), expected) == (file == "state.safetensors")
    assert has_same_weights(train(), expected) and "step-00000006 is damaged" in caplog.text


def test_resume_raises_if_every_checkpoint_is_corrupt(train, tmp_path):
    train()
    (tmp_path / "run/checkpoints/step-00000006/state.safetensors").unlink()
    with pytest.raises(WtaflowError, match="Every checkpoint"):
        train()


def test_full_disk_preserves_last_checkpoint(train, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    options = {"checkpoint_every": 2, "keep_checkpoints": 1}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot be written"):
        run_before_step(4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])), patch)
        try:
            train(**options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    assert has_same_weights(train(**options), train("uninterrupted"))


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_nan_batch_skips_optimizer_step(train, tmp_path, monkeypatch, optimizer):
    inject_nan_batches({3}, monkeypatch)
    train(checkpoint_every=1, keep_checkpoints=6, optimizer=optimizer, weight_decay=0.1)
    second, third, fourth = (
        wtaflow.load(RunDirectory(tmp_path / "run").get_checkpoint_path(step)) for step in (2, 3, 4)
    )
    assert has_same_weights(second, third) and not has_same_weights(third, fourth)
    assert read_log(tmp_path / "run")[-1]["skipped"] == 1
    states = (
        read_tensors(RunDirectory(tmp_path / "run").get_checkpoint_path(step) / "state.safetensors")
        for step in (2, 3)
    )
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_consecutive_nan_batches_save_checkpoint_and_raise(train, tmp_path, monkeypatch):
    good = train("good", steps=2, cooldown=0)
    inject_nan_batches(range(3, 100), monkeypatch)
    with pytest.raises(WtaflowError, match=r"by step 12.*Check the data.*step-00000012"):
        train(steps=50, cooldown=0)
    assert has_same_weights(wtaflow.load(tmp_path / "run"), good)


def test_train_rejects_previews_without_image_format(train, tmp_path):
    with pytest.raises(WtaflowError, match="need a model with an image format"):
        train(init=wrap_policy(), data=(ACTIONS, CONDITIONS), preview_every=5)
    assert not (tmp_path / "run").exists()


def test_training_continues_after_failed_preview_or_evaluation(train, images, monkeypatch, caplog):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("no memory")

    monkeypatch.setattr("wtaflow.evaluation.scoring.get_default_space", lambda _: "fashion")
    monkeypatch.setattr("wtaflow.sampling.sampler.iterate_trajectory", raise_out_of_memory)
    assert has_same_weights(train(preview_every=2, evaluate_every=3, reference=images), train("plain"))
    assert caplog.text.count("preview failed") == 3 and caplog.text.count("evaluation failed") == 2


def test_monitoring_and_activation_checkpointing_preserve_weights(train, images, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr("wtaflow.evaluation.scoring.get_default_space", lambda _: "fashion")
    monitoring_options = {
        "preview_every": 2,
        "evaluate_every": 3,
        "evaluate_count": 9,
        "reference": images,
        "tensorboard": True,
    }
    assert has_same_weights(
        train(**monitoring_options, log_every=1, activation_checkpointing=True), train("plain")
    )
    assert len(list((tmp_path / "run/previews").iterdir())) == 3
    distances = [line["fd"] for line in read_log(tmp_path / "run") if "fd" in line]
    board = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert len(distances) == 2 and [event.value for event in board.Scalars("fd")] == pytest.approx(distances)


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_lagged_step_results_only_delay_stop_signal(train, tmp_path, monkeypatch, optimizer):
    """As on a GPU, where the next step is queued first."""
    options = {"steps": 9, "optimizer": optimizer, "weight_decay": 0.1}
    inject_nan_batches({3}, monkeypatch)
    expected = train("immediate", **options)
    monkeypatch.setattr("wtaflow.training.trainer.is_asynchronous", lambda _: True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_before_step(5, lambda: signal.raise_signal(signal.SIGTERM), patch)
        train(**options)
    assert RunDirectory(tmp_path / "run").list_saved_steps() == [6]
    assert has_same_weights(train(**options), expected) and has_same_weights(
        train("lagged", **options), expected
    )
    lagged, immediate = (read_log(tmp_path / name)[-1] for name in ("lagged", "immediate"))
    assert (lagged["loss"], lagged["skipped"]) == (immediate["loss"], 1)
