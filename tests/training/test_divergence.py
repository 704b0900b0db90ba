"""Diverged weights are never saved or returned, and `train` never changes the user's files."""

import json
import shutil

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import has_same_weights, run_before_step, sample_normal, wrap_train_step

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.training import divergence, recipes


def perturb_output_bias(monkeypatch, offsets):
    """After each step in `offsets`, add its offset to the online model's output bias."""

    def run_perturbed_step(trainer, train_step):
        result = train_step()
        trainer.model.backbone.head.out.bias.data += offsets.get(trainer.global_step, 0)
        return result

    wrap_train_step(monkeypatch, run_perturbed_step)


@pytest.mark.parametrize("steps", [3, 12])
def test_high_learning_rate_raises_and_saves_no_checkpoint(run_cli, tmp_path, steps):
    line = f"train --init demo --data demo --out run --learning-rate 0.1 --steps {steps} --batch-size 4"
    message = run_cli(f"{line} --precision fp32", status=1)
    assert "likely cause is the learning rate, 0.1" in message and "Check the data" not in message
    assert "good weights are in run/pretrained" in message
    with pytest.raises(WtaflowError, match="no checkpoint"):
        wtaflow.load(tmp_path / "run")


def test_pruning_keeps_last_checkpoint_before_divergence(train, tmp_path, monkeypatch):
    good = train("good", steps=2, cooldown=0)
    perturb_output_bias(monkeypatch, {3: 3.0})
    with pytest.raises(WtaflowError, match=r"has risen from .* good weights are in .*step-00000002"):
        train(cooldown=0, checkpoint_every=1, keep_checkpoints=1)
    assert has_same_weights(wtaflow.load(tmp_path / "run"), good)


def test_check_detects_diverged_online_weights_with_slow_ema(train, monkeypatch):
    perturb_output_bias(monkeypatch, {3: 3.0})
    with pytest.raises(WtaflowError, match="has risen"):
        train(ema_ramp=False)


def test_check_detects_diverged_ema_after_weights_recover(train, monkeypatch):
    perturb_output_bias(monkeypatch, {2: 30.0, 5: -30.0})
    with pytest.raises(WtaflowError, match="has risen"):
        train()


def test_transient_loss_spike_skips_checkpoint_and_continues(train, tmp_path, monkeypatch):
    perturb_output_bias(monkeypatch, {2: 3.0, 3: -3.0})
    train(checkpoint_every=1, keep_checkpoints=9, ema_decay=0)
    assert RunDirectory(tmp_path / "run").list_saved_steps() == [1, 4, 5, 6]


def test_run_fails_after_max_recovery_steps(train, monkeypatch):
    monkeypatch.setattr(divergence, "MAX_RECOVERY_STEPS", 4)
    perturb_output_bias(monkeypatch, {1: 3.0})
    with pytest.raises(WtaflowError, match="diverged by step 6"):
        train(steps=1000, checkpoint_every=2)


def test_finished_run_with_diverged_checkpoint_raises(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(divergence, "LOSS_TOLERANCE", 1e9)
        perturb_output_bias(patch, {3: 3.0})
        train()
    with pytest.raises(WtaflowError, match="holds diverged weights"):
        train()


def test_slow_ema_warns_before_first_step(train, monkeypatch, caplog):
    train("ramped")
    assert "EMA" not in caplog.text
    run_before_step(1, lambda: pytest.fail("stop here"), monkeypatch)
    with pytest.raises(pytest.fail.Exception):
        train(recipe="sit", steps=1000)
    assert "only about 5% of what 1000 steps learn" in caplog.text
    assert recipes.Schedule(recipes.SIT, 1_281_167).estimate_ema_progress() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("label", [-1, 4, 7])
def test_every_entry_point_rejects_out_of_range_label(train, small_model, tmp_path, label):
    data = sample_normal(3, 1, 8, 8)
    labels = torch.tensor([0, 3, label])
    small_model.add_codes().image_format = None
    for call in (
        lambda: wtaflow.wta_loss(small_model, data, labels),
        lambda: wtaflow.sample(small_model, labels=labels),
        lambda: small_model.velocity(data, 0.5, labels),
        lambda: train(data=(data, labels)),
    ):
        with pytest.raises(WtaflowError, match=f"from 0 to 2, not {label}"):
            call()
    assert not (tmp_path / "run").exists()


def test_train_rejects_directory_with_foreign_run_json(train, tmp_path):
    files = {"run.json": '{"experiment": 1}', "log.jsonl": "mine", "pretrained/config.json": "{}"}
    (tmp_path / "run/pretrained").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "run" / name).write_text(text)
    with pytest.raises(WtaflowError, match="holds other files"):
        train()
    assert {name: (tmp_path / "run" / name).read_text() for name in files} == files


def test_pruning_keeps_checkpoints_with_user_files(train, tmp_path):
    run = RunDirectory(tmp_path / "run")
    train(steps=2, cooldown=0)
    (run.get_checkpoint_path(2) / "notes.txt").write_text("the good one")
    shutil.copytree(run.get_checkpoint_path(2), run.checkpoints / "step-2")
    train(cooldown=0, checkpoint_every=1, keep_checkpoints=1)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == [
        "step-00000002",
        "step-00000006",
        "step-2",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": "screened", "fsdp": True}, "does not support fsdp"),
        ({"optimizer": "gmuon"}, "no hidden matrices"),
        ({"evaluate_every": 2}, "evaluate_every and reference"),
        ({"candidates": 0}, "needs candidates"),
    ],
)
def test_train_rejects_incompatible_settings_before_writing(train, tmp_path, options, message):
    with pytest.raises(WtaflowError, match=message):
        train(init=wrap_policy(trains="codes"), data=(ACTIONS, CONDITIONS), **options)
    assert not (tmp_path / "run").exists()


def test_resume_uses_stored_defaults(train, tmp_path, monkeypatch):
    uninterrupted = train("uninterrupted", cooldown=0)
    manifest = tmp_path / "run/run.json"
    train(steps=3, cooldown=0)
    stored = json.loads(manifest.read_text())
    for entry in ("recipe", "defaults"):
        del stored[entry]["weight_decay"]
    manifest.write_text(json.dumps(stored))
    monkeypatch.setitem(recipes.RECIPES, "small", recipes.RECIPES["finetune"])
    assert has_same_weights(train(cooldown=0), uninterrupted)
    with pytest.raises(WtaflowError, match=r"cooldown \(stored 0, now 0\.5\)"):
        train()
