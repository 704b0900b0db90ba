"""A model's stored sampling settings and guide."""

import copy

import pytest
import torch
from helpers import randomize_weights, read_log

import wtaflow

POINT = {"steps": 3, "solver": "multistep", "guidance": 1.5}


@pytest.fixture
def guide_model(small_model):
    return randomize_weights(copy.deepcopy(small_model), 0.1, seed=1)


@pytest.fixture
def saved_model(small_model, guide_model, tmp_path):
    model = copy.deepcopy(small_model)
    model.sampling = POINT | {"guide": guide_model}
    model.save(tmp_path / "saved")
    return wtaflow.load(tmp_path / "saved")


@pytest.mark.parametrize("overrides", [{}, {"steps": 5}, {"guidance": 0}, {"guide": "cfg"}])
def test_stored_settings_apply_unless_overridden(saved_model, small_model, guide_model, overrides):
    expected = wtaflow.sample(
        small_model, count=3, decode=False, **POINT | {"guide": guide_model} | overrides
    )
    assert torch.equal(wtaflow.sample(saved_model, count=3, decode=False, **overrides), expected)


def test_train_drops_stored_settings_and_distill_uses_them(
    saved_model, small_model, guide_model, train, tmp_path
):
    assert train(init=saved_model).sampling == {}
    options = {"steps": 2, "batch_size": 4, "quiet": True}
    assert wtaflow.distill(saved_model, tmp_path / "own", **options).sampling == {"steps": 2}
    wtaflow.distill(
        small_model, tmp_path / "given", guide=guide_model, guidance=1.5, teacher_steps=3, **options
    )
    assert read_log(tmp_path / "own")[-1]["loss"] == read_log(tmp_path / "given")[-1]["loss"]


def test_missing_stored_guide_raises_without_fallback(saved_model, tmp_path):
    (tmp_path / "saved/guide/config.json").unlink()
    model = wtaflow.load(tmp_path / "saved")
    assert len(wtaflow.sample(model, count=2, guidance=0)) == 2
    with pytest.raises(wtaflow.WtaflowError, match="guide is not a model"):
        wtaflow.sample(model, count=2)
