"""The trainer, its recipes and its run directory."""

import copy

import pytest
import torch
from helpers import CLASSES, has_same_weights, read_log, run_before_step, sample_normal

import wtaflow
from wtaflow import WtaflowError
from wtaflow.runtime.distributed import World
from wtaflow.storage.job_directory import open_job_directory
from wtaflow.storage.tensor_files import read_tensors


def interrupt_after_step(step, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    run_before_step(step + 1, raise_interrupt, monkeypatch)


def test_train_returns_saved_ema_and_preserves_initial_model(train, small_model, tmp_path):
    before = copy.deepcopy(small_model)
    trained = train()
    assert has_same_weights(trained, wtaflow.load(tmp_path / "run"))
    assert has_same_weights(small_model, before) and has_same_weights(
        before, wtaflow.load(tmp_path / "run/pretrained")
    )
    x = sample_normal(2, 1, 8, 8)
    labels = torch.tensor([0, 1])
    assert not torch.equal(
        trained.velocity(x, 0.3, labels, sample_normal(2, 8)), trained.velocity(x, 0.3, labels)
    )


def test_log_shows_growing_candidate_spread(train, tmp_path):
    train(steps=60, log_every=30, learning_rate=3e-3)
    first, _, last = read_log(tmp_path / "run")
    assert first["spread"] < 1e-6 and first["winner_loss"] == pytest.approx(first["base_loss"])
    assert last["spread"] > 1e-3 and last["winner_loss"] < last["mean_loss"] - 1e-3


def test_train_supports_controls_and_pretraining(train, architecture, tmp_path):
    assert train("control", candidates=1).code_dim == 8
    assert all(line["spread"] == 0 for line in read_log(tmp_path / "control"))
    assert train("plain", candidates=0).code_dim == 0
    scratch = train("scratch", init=architecture, steps=40, warmup_steps=0, learning_rate=1e-2)
    assert (scratch.code_dim, scratch.class_names) == (0, CLASSES)
    first, last = read_log(tmp_path / "scratch")
    assert last["loss"] < 0.95 * first["loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_resume_after_interrupt_is_bit_identical(train, tmp_path, monkeypatch, optimizer):
    options = {"optimizer": optimizer, "steps": 9, "checkpoint_every": 2, "log_every": 1}
    uninterrupted = train("uninterrupted", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_step(5, patch)
        train(**options)
    assert has_same_weights(train(**options), uninterrupted)
    losses = [[line["loss"] for line in read_log(tmp_path / name)] for name in ("run", "uninterrupted")]
    assert losses[0] == losses[1]
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == [
        "step-00000008",
        "step-00000009",
    ]


def test_larger_step_count_extends_run(train):
    train(steps=3, cooldown=0)
    assert has_same_weights(train(steps=6, cooldown=0), train("uninterrupted", steps=6, cooldown=0))


def test_microbatching_chunking_and_logging_preserve_result(train, small_model):
    initial = small_model.add_codes()
    torch.nn.init.constant_(initial.conditioner.pathways[0].embedding[2].weight, 0.5)
    unsplit = train(init=initial)
    split = train("split", init=initial, micro_batch_size=3, chunk_size=5, log_every=1)
    x = sample_normal(2, 1, 8, 8)
    labels = torch.tensor([0, 1])
    code = sample_normal(2, 8)
    torch.testing.assert_close(unsplit.velocity(x, 0.3, labels, code), split.velocity(x, 0.3, labels, code))


def test_resume_rejects_changed_experiment_and_names_difference(train, small_model, images):
    train()
    with pytest.raises(WtaflowError, match=r"candidates \(stored 8, now 4\)"):
        train(candidates=4)
    with pytest.raises(WtaflowError, match="differs in its data"):
        train(data=wtaflow.ImageArray(255 - images.pixels, images.labels, CLASSES))
    with pytest.raises(WtaflowError, match="already finished 6"):
        train(steps=5)
    with torch.no_grad(), pytest.raises(WtaflowError, match="differs in its init"):
        small_model.backbone.head.out.bias += 1
        train()


def test_train_rejects_unloadable_backbone(train, small_model, tmp_path):
    class Variant(type(small_model.backbone)):
        pass

    small_model.backbone = Variant(small_model.backbone.config)
    with pytest.raises(WtaflowError, match="A saved Variant could not be loaded"):
        train()
    assert not (tmp_path / "run").exists()


def test_train_rejects_locked_or_foreign_directory(train, tmp_path):
    with open_job_directory(tmp_path / "busy", World()), pytest.raises(WtaflowError, match="Another job"):
        train("busy")
    (tmp_path / "busy/notes.txt").write_text("mine")
    with pytest.raises(WtaflowError, match="holds other files"):
        train("busy")


def test_diverged_weights_do_not_replace_last_checkpoint(train, tmp_path):
    with pytest.raises(WtaflowError, match=r"diverged by step 3.*lower learning_rate.*step-00000002"):
        train(rate_changes=((2, 1e35),), checkpoint_every=1, keep_checkpoints=1)
    assert wtaflow.sample(wtaflow.load(tmp_path / "run"), count=2, steps=2, decode=False).isfinite().all()


@pytest.mark.parametrize(("recipe", "fraction"), [("sit", 1 - 0.9999), ("small", 1)])
def test_first_step_updates_ema_by_its_decay(train, small_model, tmp_path, recipe, fraction):
    ema = train(
        recipe=recipe, steps=1, learning_rate=0.05, code_rate_factor=1, warmup_steps=0
    ).backbone.head.out.weight
    raw = read_tensors(tmp_path / "run/checkpoints/step-00000001/state.safetensors")[
        "weights/backbone.head.out.weight"
    ]
    initial = small_model.backbone.head.out.weight
    torch.testing.assert_close(ema - initial, fraction * (raw - initial), rtol=1e-2, atol=1e-7)


def test_new_classes_are_initialized_from_null_class(train, small_model, images, tmp_path):
    relabeled = wtaflow.ImageArray(images.pixels, images.labels % 2, ["fox", "elk"])
    with pytest.raises(WtaflowError, match=r"no class for 'fox', 'elk'.*--new-classes"):
        train(data=relabeled)
    assert train(data=relabeled, new_classes=True).class_names == ("fox", "elk")
    initial = wtaflow.load(tmp_path / "run/pretrained")
    x = sample_normal(2, 1, 8, 8)
    assert torch.equal(
        initial.velocity(x, 0.5, torch.tensor([0, 1])), small_model.velocity(x, 0.5, torch.tensor([3, 3]))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "steps or epochs"),
        ({"batch_size": 0}, "at least 1"),
        ({"recipe": "fast"}, "no recipe 'fast'"),
        ({"lr": 1}, "no setting 'lr'"),
        ({"device": "warp"}, "device 'warp'"),
    ],
)
def test_train_rejects_invalid_options_before_writing(train, tmp_path, options, message):
    with pytest.raises(WtaflowError, match=message):
        train(**options)
    assert not (tmp_path / "run").exists()
