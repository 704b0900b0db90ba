"""The examples run unchanged, and give the results that they describe."""

import runpy
from pathlib import Path

import pytest
from helpers import read_log

from wtaflow.sweeps.rows import read_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_mlp_example_reduces_off_support_mass(tmp_path):
    pytest.importorskip("torchcfm")
    # With every count fixed, the result does not depend on the clock.
    counts = {"batch_size": 64, "trial_steps": 6, "search_samples": 500, "confirmation_samples": 1000}
    counts |= {"continued_steps": 400, "post_trained_steps": 400, "distilled_steps": 400}
    main = runpy.run_path(str(EXAMPLES / "own_mlp.py"))["main"]
    before, after = main(tmp_path, minutes=0.01, calls=2, **counts)
    assert after < 0.6 * before


def test_unet_example_pretrains_post_trains_and_sweeps(tmp_path):
    pytest.importorskip("diffusers")
    runpy.run_path(str(EXAMPLES / "unet.py"))["main"](tmp_path)
    first, *_, pretrained = read_log(tmp_path / "pretrained")
    post_trained = read_log(tmp_path / "run")[-1]
    assert (
        pretrained["loss"] < 0.5 * first["loss"] and post_trained["winner_loss"] < post_trained["mean_loss"]
    )
    rows = read_rows(tmp_path / "sweep/sweep.csv")
    assert [row.model for row in rows] == ["pretrained", "post-trained", "post-trained"]
    assert len({row.fd for row in rows}) == 3
