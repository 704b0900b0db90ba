"""Table 3, the schedules, GMuon and the compute estimate."""

import copy

import pytest
import torch
from helpers import load_reference, load_reference_tensors, sample_normal

import wtaflow
from wtaflow.config.recipes import RECIPES
from wtaflow.training.gmuon import GMuon
from wtaflow.training.recipes import Schedule, resolve_recipe
from wtaflow.training.trained_weights import TrainedWeights

IMAGENET_SIZE = 1_281_167
IO = load_reference_tensors("raev2_tiny_io")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sit", (256, 1e-4, 0.9999, 0, 0, (0.9, 0.999), "adamw")),
        ("sit-guide", (256, 1e-4, 0.9999, 0, 0, (0.9, 0.999), "adamw")),
        ("jit", (1024, 2e-4, 0.9999, 0, 0, (0.9, 0.95), "adamw")),
        ("rae", (1024, 2e-4, 0.9995, 1, 42, (0.9, 0.95), "adamw")),
        ("raev2", (1024, 5e-5, 0.9995, 1, 42, (0.9, 0.95), "gmuon")),
    ],
)
def test_recipes_match_paper_table_3(name, expected):
    recipe = RECIPES[name]
    decay = Schedule(recipe, IMAGENET_SIZE).get_ema_decay(0)
    assert (
        recipe.batch_size,
        recipe.learning_rate,
        decay,
        recipe.clip_norm,
        recipe.seed,
        recipe.betas,
        recipe.optimizer,
    ) == expected
    assert (recipe.epochs, recipe.candidates, recipe.code_dim, recipe.weight_decay, recipe.label_dropout) == (
        10,
        8,
        8,
        0,
        0.1,
    )


def test_schedules_match_paper():
    sit, jit, raev2 = (Schedule(RECIPES[name], IMAGENET_SIZE) for name in ("sit", "jit", "raev2"))
    assert sit.steps == 50_040 and {sit.get_learning_rate(step) for step in (0, 50_039)} == {1e-4}
    assert [jit.get_learning_rate(step) for step in (624, 1250, 12_509)] == pytest.approx(
        [1e-4, 2e-4, 2e-4], rel=1e-3
    )
    assert [raev2.get_learning_rate(step) for step in (0, 625, 6568, 12_509)] == pytest.approx(
        [5e-5, 5e-5, 3e-5, 1e-5], rel=1e-3
    )
    assert [raev2.get_code_learning_rate(step) for step in (249, 499, 12_509)] == pytest.approx(
        [5e-4, 1e-3, 2e-4], rel=1e-3
    )


def test_learning_rate_applies_warmup_changes_and_cooldown():
    recipe = wtaflow.Recipe(steps=10, learning_rate=1, warmup_steps=2, rate_changes=((4, 0.5),), cooldown=0.2)
    assert [Schedule(recipe, None).get_learning_rate(step) for step in range(10)] == [
        0.5,
        1,
        1,
        1,
        *[0.5] * 5,
        0.25,
    ]


def test_steps_override_replaces_epochs():
    schedule = Schedule(resolve_recipe("jit", {"steps": 7, "warmup_steps": 3}), IMAGENET_SIZE)
    assert (schedule.steps, schedule.warmup_steps) == (7, 3)


@pytest.mark.parametrize("steps", [100, 1000, 50_000])
def test_default_ema_scales_with_run_length(steps):
    schedule = Schedule(wtaflow.plan("SiT-S/2", steps=steps).recipe, None)
    average = 0.0
    for step in range(steps):
        average += (1 - schedule.get_ema_decay(step)) * (step + 1 - average)
    assert average / steps == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("shape", ["wide", "tall", "square"])
def test_gmuon_matches_reference_implementation(shape):
    start = IO[f"gmuon.{shape}.param"]
    weight = torch.nn.Parameter(start.clone())
    optimizer = GMuon([{"params": [weight]}], lr=0.01)
    for gradient, expected in zip(IO[f"gmuon.{shape}.grads"], IO[f"gmuon.{shape}.after"], strict=True):
        weight.grad = gradient
        optimizer.step()
        assert (weight - expected).norm() < 0.02 * (expected - start).norm()


def test_gmuon_updates_hidden_matrices_and_adamw_other_weights():
    model = load_reference("raev2").add_codes()
    before = copy.deepcopy(model).state_dict()
    for weight in model.parameters():
        weight.grad = sample_normal(*weight.shape).sign()
    key = torch.nn.Parameter(before["backbone.blocks.0.attention.qkv.weight"][40:80].clone())
    key.grad = model.backbone.blocks[0].attention.qkv.weight.grad[40:80]
    GMuon([{"params": [key]}], lr=0.01).step()
    recipe = wtaflow.Recipe(steps=1, optimizer="gmuon", learning_rate=0.01, code_rate_factor=20)
    weights = TrainedWeights(model, Schedule(recipe, None))
    weights.apply_gradients(0, weights.compute_gradient_norm(), is_skipped=torch.tensor(False))

    torch.testing.assert_close(model.backbone.blocks[0].attention.qkv.weight[40:80], key)
    for name, weight in model.named_parameters():
        # AdamW's first step moves every entry by exactly the learning rate.
        change = (weight - before[name]).abs()
        learning_rate = 0.2 if name.startswith("conditioner") else 0.01
        is_hidden = "blocks." in name and weight.ndim == 2 and "modulation" not in name
        assert torch.allclose(change, torch.tensor(learning_rate), atol=1e-5) != is_hidden, name


def test_dry_run_prints_paper_estimate_and_writes_nothing(run_cli, tmp_path):
    printed = run_cli("train --init SiT-XL/2 --recipe sit --out run --dry-run")
    assert all(value in printed for value in ("50,040", "118.621", "118.848", "3.674×", "2.63%", "0.9999"))
    assert not list(tmp_path.iterdir())
    assert "gmuon" in run_cli("train --init RAEv2 --candidates 16 --dry-run")
