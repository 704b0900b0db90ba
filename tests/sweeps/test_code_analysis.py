"""Code grids and code signatures."""

import json

import pytest
import torch
from helpers import randomize_weights, sample_normal
from PIL import Image

from wtaflow.sweeps.signatures import identify_codes

SHAPE = (20, 4, 16, 32)  # Classes, noises, codes, dimensions.


def test_shared_signature_is_identified_despite_larger_class_effect():
    features = (
        10 * sample_normal(20, 4, 1, 32) + sample_normal(16, 32, seed=1) + 0.3 * sample_normal(*SHAPE, seed=2)
    )
    result = identify_codes(features)
    assert (result.accuracy, result.low, result.chance) == (1, 1, 1 / 16)


def test_class_specific_effects_give_chance_accuracy():
    result = identify_codes(sample_normal(20, 1, 16, 32) + 0.1 * sample_normal(*SHAPE, seed=1))
    assert result.low < result.chance < result.high


def test_bootstrap_interval_resamples_classes():
    """Half of the held-out classes have the signature and half its opposite: 10 observations, not 640."""
    signs = torch.tensor([1.0] * 15 + [-1.0] * 5)[:, None, None, None]
    result = identify_codes(signs * sample_normal(16, 32).expand(SHAPE))
    assert (result.accuracy, result.low, result.high) == pytest.approx((0.5, 0.2, 0.8))


def test_codes_command_writes_grids_and_signatures(run_cli, small_model, tmp_path):
    small_model.save("plain")
    assert "no codes" in run_cli("codes plain", status=1)
    randomize_weights(small_model.add_codes().conditioner, deviation=0.5)
    small_model.save("coded")
    assert "chance 12.5%" in run_cli(
        "codes coded --out codes --codes 8 --steps 2 --space fashion --classes owl"
    )
    assert json.loads((tmp_path / "codes/signatures.json").read_text())["low"] > 0.125
    assert [Image.open(path).height > 400 for path in (tmp_path / "codes").glob("*.png")] == [True] * 3
