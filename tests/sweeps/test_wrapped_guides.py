"""A guide whose wrapped network differs from the model's, and the guide that a baseline gets."""

import numpy as np
import pytest
import torch
from helpers import sample_normal
from torch import nn

import wtaflow
from wtaflow.cli import main
from wtaflow.evaluation.model_evaluator import compute_guide_id
from wtaflow.runtime.randomness import use_seed

DATA = sample_normal(64, 2)
GRID = {"steps": 2, "count": 16, "code_scales": 1, "guidances": 1, "quiet": True}


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(2, width)
        self.head = nn.Linear(width, 2)

    def forward(self, x, t):
        return self.head((self.hidden(x) + t[:, None]).tanh())


def build_wide_network():
    return Network(16)


def build_narrow_network():
    return Network(4)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A directory with the post-training runs "wide" and "narrow"."""
    directory = tmp_path_factory.mktemp("runs")
    for name, build_network in (("wide", build_wide_network), ("narrow", build_narrow_network)):
        with use_seed(0):
            model = wtaflow.wrap(build_network(), wtaflow.Flow(), "hidden", example=DATA)
        wtaflow.train(model, DATA, directory / name, steps=3, candidates=2, device="cpu", quiet=True)
    return directory


def sweep_guide_names(runs, output_directory, **options):
    rows = wtaflow.sweep(runs / "wide", DATA, output_directory, module=build_wide_network(), **GRID | options)
    return {row.model: row.guide for row in rows}


@pytest.mark.parametrize("is_object", [False, True])
def test_baseline_uses_pretrained_model_of_wrapped_guide(runs, tmp_path, is_object):
    guide = wtaflow.load(runs / "narrow", module=build_narrow_network())
    pretrained_guide = wtaflow.load(runs / "narrow" / "pretrained", module=build_narrow_network())
    options = (
        {"guide": guide} if is_object else {"guide": runs / "narrow", "guide_module": build_narrow_network()}
    )
    expected = {"pretrained": compute_guide_id(pretrained_guide), "post-trained": compute_guide_id(guide)}
    assert len(set(expected.values())) == 2
    assert sweep_guide_names(runs, tmp_path, **options) == expected


def test_post_trained_guide_without_run_requires_pretrained_guide(runs, tmp_path):
    directory = runs / "wide" / "copies" / "guide"  # Inside another model's run, but not a checkpoint of it.
    wtaflow.load(runs / "narrow", module=build_narrow_network()).save(directory)
    guide = wtaflow.load(directory, module=build_narrow_network())
    with pytest.raises(wtaflow.WtaflowError, match="set pretrained_guide"):
        sweep_guide_names(runs, tmp_path, guide=guide)
    source = runs / "narrow" / "pretrained"
    names = sweep_guide_names(runs, tmp_path, guide=guide, pretrained_guide=source)
    assert names["pretrained"] == compute_guide_id(wtaflow.load(source, module=build_narrow_network()))


@pytest.mark.parametrize("is_stored", [False, True])
def test_cli_accepts_guide_module(runs, tmp_path, is_stored):
    model = wtaflow.load(runs / "wide", module=build_wide_network())
    guide = wtaflow.load(runs / "narrow", module=build_narrow_network())
    model.sampling = {"guide": guide} if is_stored else {}
    model.save(tmp_path / "model")
    arguments = ["sample", str(tmp_path / "model"), "--out", str(tmp_path / "samples.npy")]
    arguments += ["--count", "4", "--steps", "2", "--guidance", "1", "--device", "cpu"]
    arguments += [
        "--module",
        f"{__file__}:build_wide_network",
        "--guide-module",
        f"{__file__}:build_narrow_network",
    ]
    main(arguments if is_stored else [*arguments, "--guide", str(runs / "narrow")])
    expected = wtaflow.sample(model, count=4, steps=2, guidance=1, guide=guide)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "samples.npy")), expected)


def test_guide_module_without_guide_is_rejected(runs, tmp_path):
    with pytest.raises(wtaflow.WtaflowError, match="guide_module requires guide"):
        sweep_guide_names(runs, tmp_path, guide_module=build_narrow_network())
