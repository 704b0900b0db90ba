"""Nested conditions with strings among them, and a module that is not given its conditions."""

import json
from collections import UserDict

import pytest
import torch
from custom_policy import (
    ACTIONS,
    CONDITIONS,
    IS_PAD,
    NESTED_CONDITIONS,
    build_policy,
    wrap_policy,
    wrap_robot,
)
from helpers import has_same_weights, sample_normal

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.core.conditioning import flatten_to_tensors, get_row_counts, map_conditions

MIXED_CONDITIONS = {"obs": {"a.b": torch.arange(3)}, "task": ("pour", "lift", "pour")}


@pytest.mark.parametrize(
    "transform",
    [
        lambda values: values[1:],
        lambda values: values[torch.tensor([2, 1, 1])],
        lambda values: values[torch.tensor([False, True, True])],
        lambda values: torch.cat([values, values]),
        lambda values: values.repeat_interleave(2, dim=0).to("cpu"),
    ],
)
def test_map_conditions_reorders_strings_with_rows(transform):
    transformed = map_conditions(transform, MIXED_CONDITIONS)
    rows = transform(torch.arange(3))
    assert torch.equal(transformed["obs"]["a.b"], rows) and get_row_counts(transformed) == {len(rows)}
    assert transformed["task"] == [MIXED_CONDITIONS["task"][row] for row in rows]


def test_conditions_accept_non_dict_mappings():
    conditions = UserDict(tokens=UserDict(input_ids=torch.arange(3)))
    assert map_conditions(lambda values: values[1:], conditions)["tokens"]["input_ids"].tolist() == [1, 2]
    assert list(flatten_to_tensors(conditions)) == ["tokens/input_ids"]


def test_conditions_flatten_to_tensors_by_path():
    assert {path: rows.tolist() for path, rows in flatten_to_tensors(MIXED_CONDITIONS).items()} == {
        "obs/a.b": [0, 1, 2],
        "task": [1, 0, 1],
    }
    assert flatten_to_tensors(None) == {} and list(flatten_to_tensors(ACTIONS)) == ["labels"]


@pytest.mark.parametrize("leaf", ["lift", None, 3, [{"a": 1}] * 40, ["lift", 1] * 20])
def test_unsupported_leaf_type_raises(leaf):
    conditions = NESTED_CONDITIONS | {"more": {"odd": leaf}}
    with pytest.raises(WtaflowError, match="The condition 'more/odd' is of type"):
        wtaflow.wta_loss(wrap_robot(), ACTIONS, conditions)
    with pytest.raises(WtaflowError, match="The condition 'more/odd' is of type"):
        wtaflow.sample(wrap_robot(), labels=conditions, noise=ACTIONS)


def test_cfg_uses_nested_null_conditions():
    model = wrap_robot()
    noise = sample_normal(40, 6, 3)
    code = sample_normal(40, 8)
    options = {"noise": noise, "code": code, "steps": 1, "precision": "fp32", "batch_size": 7}
    null = {"obs": {"seen": torch.zeros(40, 5), "is_pad": IS_PAD}, "task": [""] * 40}
    v, v_null = (model.velocity(noise, 0.0, conditions, code) for conditions in (NESTED_CONDITIONS, null))
    guided = wtaflow.sample(model, labels=NESTED_CONDITIONS, guidance=2, **options)
    torch.testing.assert_close(guided, noise + v + 2 * (v - v_null))


@pytest.mark.parametrize(
    ("null", "message"),
    [
        ({"tusk": ""}, "null names the condition 'tusk'"),
        ({"task": torch.zeros(())}, "must be one string"),
        ({"obs": {"seen": ""}}, "must be a tensor"),
    ],
)
def test_invalid_null_raises(null, message):
    with pytest.raises(WtaflowError, match=message):
        wtaflow.wta_loss(wrap_robot(null=null), ACTIONS, NESTED_CONDITIONS)


def test_dict_batch_matches_pair_batch(train):
    batch = NESTED_CONDITIONS | {"action": ACTIONS}
    assert wrap_robot(example=batch).backbone.shape == (6, 3)
    trained = train(init=wrap_robot(), data=batch, steps=2)
    assert has_same_weights(
        trained, train("pair", init=wrap_robot(), data=(ACTIONS, NESTED_CONDITIONS), steps=2)
    )
    with pytest.raises(WtaflowError, match=r"holds another .* data"):
        train(init=wrap_robot(), data=batch | {"task": ["lift"] * 20 + [""] * 20}, steps=2)


@pytest.mark.parametrize("has_null", [True, False])
def test_missing_conditions_raise(tmp_path, has_null):
    example = (ACTIONS, CONDITIONS)
    model = (
        wrap_policy(example=example)
        if has_null
        else wtaflow.wrap(build_policy(), wtaflow.Flow(), "first", example=example)
    )
    for job in (
        lambda: wtaflow.sample(model, count=2),
        lambda: wtaflow.distill(model, tmp_path / "run", quiet=True),
        lambda: wtaflow.sweep(model, ACTIONS, tmp_path / "sweep", guidances=0, quiet=True),
    ):
        with pytest.raises(WtaflowError, match="conditions"):
            job()
    assert model.backbone.takes_conditions and not (tmp_path / "run").exists()
    with pytest.raises(WtaflowError, match=r"failed on the conditions seen \(TypeError.*'task'"):
        wtaflow.sample(model, labels={"seen": CONDITIONS["seen"]})


def test_takes_conditions_is_stored_and_older_config_keeps_fingerprint(tmp_path):
    model = wrap_policy()
    assert not model.backbone.takes_conditions
    wtaflow.wta_loss(model, ACTIONS, CONDITIONS)
    model.save(tmp_path)
    assert wtaflow.load(tmp_path, module=build_policy()).backbone.takes_conditions
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("target", "padding", "takes_conditions"):
        del config["backbone"][key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert compute_model_fingerprint(
        wtaflow.load(tmp_path, module=build_policy())
    ) == compute_model_fingerprint(model)
    assert compute_model_fingerprint(wrap_robot()) != compute_model_fingerprint(wrap_robot(padding=None))
