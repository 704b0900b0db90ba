"""Loading a wrapped model from a factory's import path, or from another wrapped model."""

import sys
from pathlib import Path

import pytest
import torch
from custom_policy import ACTIONS, NESTED_CONDITIONS, Robot, wrap_robot
from helpers import has_same_weights

import wtaflow
from wtaflow import WtaflowError

FACTORIES = """
from custom_policy import Robot, wrap_robot as robot
def broken(): raise OSError("no weights")
def text(): return "a network"
"""


@pytest.fixture
def saved_model(tmp_path, monkeypatch):
    """A model in the directory "model" of the working directory, beside the user's code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("my_robots").mkdir()
    Path("my_robots/nets.py").write_text(FACTORIES)
    model = wrap_robot(example=(ACTIONS, NESTED_CONDITIONS))
    model.save("model")
    yield model
    for name in ("my_robots", "my_robots.nets"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("location", ["my_robots.nets", "my_robots/nets.py"])
def test_factory_can_return_module_or_wrapped_model(saved_model, location):
    plain, wrapped = (wtaflow.load("model", module=f"{location}:{name}") for name in ("Robot", "robot"))
    assert has_same_weights(plain, saved_model) and plain.backbone.null_conditions is None
    assert torch.equal(
        *(
            wtaflow.sample(candidate, labels=NESTED_CONDITIONS, steps=1, guidance=1)
            for candidate in (wrapped, saved_model)
        )
    )


def test_load_reuses_call_of_wrapped_model_without_modifying_it(tmp_path):
    def call_negated(module, x, t, conditions):
        return -module(x, t, **conditions)

    model, other = wrap_robot(call=call_negated), wrap_robot(call=call_negated)
    model.save(tmp_path)
    other.backbone.module.last.weight.data.zero_()
    loaded = wtaflow.load(tmp_path, module=other, null={"task": "lift"})
    assert torch.equal(
        *(candidate.velocity(ACTIONS, 0.5, NESTED_CONDITIONS, torch.ones(8)) for candidate in (loaded, model))
    )
    assert loaded.backbone.null_conditions == {"task": "lift"} and not other.backbone.module.last.weight.any()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "--module package.file:factory"),
        (Robot, "must be an nn.Module"),
        ("my_robots.nets", "as package.file:"),
        ("my_robots.other:robot", "cannot be imported: ModuleNotFoundError"),
        ("other.py:robot", "no file at other.py"),
        ("my_robots.nets:other", "no function or class named 'other'"),
        ("my_robots.nets:broken", "OSError: no weights"),
        ("my_robots.nets:text", "returned a str"),
    ],
)
def test_invalid_module_argument_raises(saved_model, module, message):
    with pytest.raises(WtaflowError, match=message):
        wtaflow.load("model", module=module)


def test_load_rejects_built_in_model_as_module(saved_model, small_model):
    with pytest.raises(WtaflowError, match="is a sit model"):
        wtaflow.load("model", module=small_model)
