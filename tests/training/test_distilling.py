"""`distill`: a student learns its frozen teacher's pairs of noise and sample."""

import copy

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import has_same_weights, randomize_weights, wrap_train_step

import wtaflow
from wtaflow import WtaflowError
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.training import distillation

OPTIONS = {
    "steps": 4,
    "batch_size": 6,
    "teacher_steps": 3,
    "precision": "fp32",
    "device": "cpu",
    "quiet": True,
}
UNDECODED = {"decode": False, "precision": "fp32"}


@pytest.fixture
def teacher(small_model):
    randomize_weights(small_model.add_codes().conditioner)
    return small_model


def test_targets_are_teacher_samples_from_the_batch_noise_and_codes(teacher, tmp_path, monkeypatch):
    batches = []
    before = copy.deepcopy(teacher)
    wrap_train_step(
        monkeypatch,
        lambda trainer, update: batches.append(trainer.loader.load_batch(PerExampleRng(0, 6, 6))) or update(),
    )
    point = {"code_scale": -0.5, "guidance": 1.5}
    wtaflow.distill(teacher, tmp_path, **point, **OPTIONS)
    inputs = {"labels": batches[0].labels, "noise": batches[0].noise, "code": batches[0].codes[:, 0]}
    expected = wtaflow.sample(teacher, steps=3, solver="multistep", **inputs, **point, **UNDECODED)
    torch.testing.assert_close(batches[-1].data, expected)  # The teacher is frozen.
    assert sorted(batches[0].labels.tolist()) == [0, 0, 1, 1, 2, 2] and has_same_weights(teacher, before)


@pytest.mark.parametrize("code_scale", [0, -0.5, 1])
def test_student_initialization_folds_in_code_scale(teacher, tmp_path, code_scale):
    student = wtaflow.distill(teacher, tmp_path, code_scale=code_scale, learning_rate=0, **OPTIONS)
    expected = wtaflow.sample(teacher, count=3, steps=2, code_scale=code_scale, **UNDECODED)
    torch.testing.assert_close(wtaflow.sample(student, count=3, steps=2, **UNDECODED), expected)
    assert bool(student.code_dim) == bool(code_scale) and student.objective == "distillation by reflow"


def test_one_step_student_approximates_the_guided_teacher(tmp_path):
    teacher = wtaflow.load("demo-guide")
    point = {"guidance": 1.0, "solver": "multistep"}
    student = wtaflow.distill(teacher, tmp_path, **point, **OPTIONS | {"steps": 80, "batch_size": 16})
    expected = wtaflow.sample(teacher, count=50, steps=3, **point, **UNDECODED)
    before, after = (
        (wtaflow.sample(model, count=50, steps=1, **UNDECODED) - expected).square().mean()
        for model in (teacher, student)
    )
    assert after < 0.6 * before


def test_resume_is_exact_and_rejects_other_teacher_settings(teacher, tmp_path):
    options = OPTIONS | {"cooldown": 0, "guidance": 1}
    wtaflow.distill(teacher, tmp_path / "run", **options | {"steps": 2})
    assert has_same_weights(
        *(wtaflow.distill(teacher, tmp_path / name, **options) for name in ("run", "uninterrupted"))
    )
    with pytest.raises(WtaflowError, match="holds another"):
        wtaflow.distill(teacher, tmp_path / "run", **options | {"guidance": 2})


def test_wrapped_teacher_requires_only_conditions(tmp_path):
    teacher = wrap_policy(example=(ACTIONS, CONDITIONS))
    student = wtaflow.distill(teacher, tmp_path / "run", labels=CONDITIONS, guidance=1, **OPTIONS)
    assert not torch.equal(student.backbone.module.last.weight, teacher.backbone.module.last.weight)
    with pytest.raises(WtaflowError, match="failed without conditions"):
        wtaflow.distill(teacher, tmp_path / "none", **OPTIONS)
    assert not (tmp_path / "none").exists()


def test_frozen_teacher_is_not_modified(tmp_path):
    teacher = wrap_policy(example=(ACTIONS, CONDITIONS)).requires_grad_(False)
    before = copy.deepcopy(teacher)
    student = wtaflow.distill(teacher, tmp_path, labels=CONDITIONS, code_scale=0.5, **OPTIONS)
    assert has_same_weights(teacher, before) and not has_same_weights(student.backbone, teacher.backbone)


def test_pairs_are_reused_with_the_same_noise_at_new_times(teacher, tmp_path, monkeypatch):
    batches = []

    def record_batch(trainer, update):
        batches.append(trainer.loader.load_batch(PerExampleRng(0, 6 * len(batches), 6)))
        return update()

    monkeypatch.setattr(distillation, "BATCHES_PER_ROUND", 2)
    monkeypatch.setattr(distillation, "PASSES_PER_ROUND", 2)
    wrap_train_step(monkeypatch, record_batch)
    wtaflow.distill(teacher, tmp_path, **OPTIONS | {"steps": 5})
    for part in ("data", "noise", "codes"):
        same = [torch.equal(getattr(batch, part), getattr(batches[0], part)) for batch in batches]
        assert same == [True, False, True, False, False]
    assert not torch.equal(batches[0].t, batches[2].t)


def test_cli_distills_the_best_point_of_a_sweep(run_cli, teacher, images, tmp_path, no_report):
    teacher.save(tmp_path / "teacher")
    point = {"code_scale": 0.5, "guidance": 2, "solver": "heun"}
    grid = {"code_scales": 0.5, "guidances": 2, "solver": "heun", "steps": 3, "count": 6, "space": "fashion"}
    wtaflow.sweep(teacher, images, tmp_path / "sweep", quiet=True, **grid)
    run_cli(
        "distill teacher --out run --best-of sweep --steps 4 --batch-size 6 --precision fp32 --device cpu"
    )
    assert has_same_weights(
        wtaflow.load(tmp_path / "run"), wtaflow.distill(teacher, tmp_path / "same", **point, **OPTIONS)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "sde"}, "not the SDE"),
        ({"selection": "exact"}, "no selection"),
        ({"labels": torch.tensor([9]).numpy()}, "not 9"),
    ],
)
def test_invalid_arguments_raise_before_any_write(teacher, tmp_path, options, message):
    with pytest.raises(WtaflowError, match=message):
        wtaflow.distill(teacher, tmp_path / "run", **OPTIONS | options)
    assert not (tmp_path / "run").exists()
