"""Padded elements affect neither the loss nor any selection."""

import pytest
import torch
from custom_policy import ACTIONS, IS_PAD, NESTED_CONDITIONS, fill_padding, wrap_robot
from helpers import has_same_weights, read_log, sample_normal

import wtaflow
from wtaflow import WtaflowError
from wtaflow.objectives.batch import build_batch
from wtaflow.objectives.selector import Selector
from wtaflow.runtime.randomness import PerExampleRng

SELECTIONS = ("exact", "quantized", "screened", "balanced")


def corrupt_padded_outputs(model):
    def corrupt_output(module, args, conditions, output):
        return output + 1e3 * conditions["obs"]["is_pad"][..., None] * output.detach().roll(1, dims=1)

    model.backbone.module.register_forward_hook(corrupt_output, with_kwargs=True)
    return model


def test_loss_averages_over_unpadded_elements():
    model = wrap_robot()
    noise = sample_normal(40, 6, 3, seed=2)
    t = torch.full((40,), 0.4)
    codes = sample_normal(40, 3, 8)
    x_t, u_t = model.flow.interpolate(fill_padding(0), noise, t)
    errors = torch.stack(
        [(model.velocity(x_t, t, NESTED_CONDITIONS, code) - u_t) ** 2 for code in codes.unbind(1)], 1
    )
    min_losses = [
        each[:, ~pad].mean((1, 2)).min() for each, pad in zip(errors, IS_PAD, strict=True) if not pad.all()
    ]
    given = {"noise": noise, "t": t, "codes": codes, "label_dropout": 0, "precision": "fp32"}
    torch.testing.assert_close(
        wtaflow.wta_loss(model, ACTIONS, NESTED_CONDITIONS, **given), sum(min_losses) / 40
    )


@pytest.mark.parametrize("selection", SELECTIONS)
def test_loss_and_gradients_ignore_padded_values(selection):
    def compute_losses_and_gradients(model, value):
        selector = Selector(selection, min_gain=-9)
        generator = torch.Generator().manual_seed(0)
        options = {"selection": selector, "generator": generator, "precision": "fp32"}
        losses = [
            wtaflow.wta_loss(model, fill_padding(value), NESTED_CONDITIONS, 4, **options) for _ in range(4)
        ]
        sum(losses).backward()
        assert selector.is_trusted == (selection in ("quantized", "screened"))
        return [*losses, *(weight.grad for weight in model.parameters())]

    expected = compute_losses_and_gradients(wrap_robot(), 0)
    assert all(values.isfinite().all() for values in expected)
    for model, value in (
        (wrap_robot(), torch.nan),
        (wrap_robot(), 1e30),
        (corrupt_padded_outputs(wrap_robot()), 0),
    ):
        torch.testing.assert_close(compute_losses_and_gradients(model, value), expected, atol=0, rtol=0)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_fully_padded_batch_has_zero_loss_and_gradient(selection):
    model = wrap_robot()
    conditions = NESTED_CONDITIONS | {
        "obs": NESTED_CONDITIONS["obs"] | {"is_pad": torch.ones(40, 6, 3).bool()}
    }
    loss = wtaflow.wta_loss(model, ACTIONS * torch.nan, conditions, selection=selection)
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


def test_matching_requires_equal_strings_and_masks():
    model = wrap_robot()
    model.backbone.module.task.weight.data.zero_()  # The network itself cannot tell the strings apart.
    conditions = NESTED_CONDITIONS | {"obs": {"seen": torch.zeros(40, 5), "is_pad": IS_PAD}}
    batch = build_batch(model, ACTIONS, conditions, PerExampleRng(0, 0, 40), candidates=1, label_dropout=0)
    with torch.no_grad():
        winners = Selector("balanced").strategy.select_winners(model, batch, 40)
    sources = torch.cdist(winners.code, batch.codes[:, 0]).argmin(1).tolist()
    assert sorted(sources) == list(range(40)) != sources
    assert (
        torch.equal(IS_PAD[sources], IS_PAD)
        and [NESTED_CONDITIONS["task"][row] for row in sources] == NESTED_CONDITIONS["task"]
    )


@pytest.mark.parametrize("selection", ["exact", "balanced"])
def test_resume_ignores_padded_values(train, tmp_path, selection):
    options = {"selection": selection, "cooldown": 0, "steps": 4}
    train(init=wrap_robot(), data=(fill_padding(torch.nan), NESTED_CONDITIONS), **options | {"steps": 2})
    resumed = train(init=wrap_robot(), data=(fill_padding(1e30), NESTED_CONDITIONS), **options)
    assert has_same_weights(
        resumed,
        train(
            "uninterrupted",
            init=corrupt_padded_outputs(wrap_robot()),
            data=(ACTIONS, NESTED_CONDITIONS),
            **options,
        ),
    )
    actual, expected = (read_log(tmp_path / name)[-1] for name in ("run", "uninterrupted"))
    assert actual["winner_loss"] == expected["winner_loss"]
    assert torch.equal(resumed.backbone.get_padding_mask(NESTED_CONDITIONS, ACTIONS), IS_PAD[..., None])


def test_distill_ignores_padding_and_sample_needs_no_mask(tmp_path):
    options = {
        "labels": NESTED_CONDITIONS,
        "steps": 2,
        "batch_size": 8,
        "teacher_steps": 1,
        "guidance": 1,
        "quiet": True,
    }
    teacher, corrupted = (wrap_robot(example=(fill_padding(torch.nan), NESTED_CONDITIONS)) for _ in range(2))
    student = wtaflow.distill(teacher, tmp_path / "plain", **options)
    assert has_same_weights(
        student, wtaflow.distill(corrupt_padded_outputs(corrupted), tmp_path / "other", **options)
    )
    assert not has_same_weights(student, teacher)
    unmasked = NESTED_CONDITIONS | {"obs": {"seen": NESTED_CONDITIONS["obs"]["seen"]}}
    assert student.backbone.get_padding_mask(unmasked, ACTIONS) is None
    assert torch.equal(
        *(wtaflow.sample(student, labels=each, steps=1) for each in (unmasked, NESTED_CONDITIONS))
    )


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"is_pad": IS_PAD.float()}, "must be a boolean tensor"),
        ({"is_pad": IS_PAD[:, :3]}, r"is \(2, 3\)\. That must be how the data's shape"),
        (
            {"pad": IS_PAD},
            "padding names the condition 'obs/is_pad', and the data has obs/seen, obs/pad, task",
        ),
    ],
)
def test_wta_loss_rejects_invalid_padding_mask(obs, message):
    with pytest.raises(WtaflowError, match=message):
        wtaflow.wta_loss(
            wrap_robot(),
            ACTIONS,
            NESTED_CONDITIONS | {"obs": {"seen": NESTED_CONDITIONS["obs"]["seen"]} | obs},
        )


def test_wrap_rejects_null_for_padding_mask():
    with pytest.raises(WtaflowError, match="cannot replace the padding mask"):
        wrap_robot(null={"obs": {"is_pad": IS_PAD[0]}})
