"""What wtaflow 0.1.0 to 0.3.0 stored opens, gives the recorded samples, and resumes."""

import json
import shutil

import numpy as np
import pytest
import torch
from custom_policy import NULL_CONDITIONS, build_policy, wrap_policy
from helpers import DATA, assert_matches, extract_prefixed, read_log
from safetensors.torch import load_file

import wtaflow
from wtaflow.data.sources import open_images
from wtaflow.evaluation.model_evaluator import compute_weights_id
from wtaflow.sweeps.rows import read_rows

SAMPLES = load_file(DATA / "version-1/samples.safetensors")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(DATA / "version-1", tmp_path / "stored")


def draw_samples(model):
    return wtaflow.sample(model, count=3, steps=2, decode=False, precision="fp32")


def test_version_1_run_loads_and_resumes(stored):
    assert_matches(draw_samples(wtaflow.load(stored / "run")), SAMPLES["stored"])
    options = {"recipe": "sit", "batch_size": 8, "learning_rate": 1e-2, "ema_decay": 0.5, "precision": "fp32"}
    resumed = wtaflow.train(stored / "run/pretrained", stored / "shards", stored / "run", steps=5, **options)
    assert_matches(draw_samples(resumed), SAMPLES["continued"])
    assert not torch.allclose(SAMPLES["stored"], SAMPLES["continued"], atol=1e-2)


def test_version_1_run_resumes_with_stored_defaults(stored):
    start = stored / "run/pretrained"
    shards = stored / "shards"
    wtaflow.train(start, shards, stored / "default-run", steps=3, batch_size=8)
    assert read_log(stored / "default-run")[0]["learning_rate"] == pytest.approx(1e-3 / 20)
    assert read_log(stored / "default-run")[-1]["learning_rate"] == pytest.approx(3 / 20 * 1e-3 / 1.5)
    with pytest.raises(wtaflow.WtaflowError, match="holds another job"):
        wtaflow.train(start, shards, stored / "default-run", steps=4, batch_size=8, candidates=2)


@pytest.mark.parametrize("selection", ["exact", "screened"])
def test_version_1_interrupted_run_resumes_to_same_weights(stored, selection):
    run = stored / "half-finished" / selection
    start = stored / "run/pretrained"
    options = {"steps": 8, "batch_size": 24, "new_classes": True, "precision": "fp32", "device": "cpu"}
    halfway, expected = (wtaflow.load(path) for path in (run, f"{run}-finished"))
    for _ in range(2):  # The second time, from the upgraded manifest.
        resumed = wtaflow.train(start, stored / "data/folder", run, selection=selection, **options)
    # Adam turns rounding noise into whole steps in the keys' bias, which has no effect.
    for name, weight in expected.state_dict().items():
        assert "qkv.bias" in name or torch.allclose(resumed.state_dict()[name], weight, atol=1e-5), name
    assert not torch.allclose(draw_samples(halfway), draw_samples(expected), atol=1e-4)


def test_version_1_shards_keep_their_images(stored, images):
    shards = open_images(stored / "shards")
    indices = np.array([20, 3, 3, 0])
    assert np.array_equal(shards.read_rows(indices), images.read_rows(indices))
    assert np.array_equal(shards.labels, images.labels) and shards.class_names == images.class_names


def test_version_1_sweep_fingerprints_match_models(stored):
    models = (wtaflow.load(stored / name) for name in ("run/pretrained", "run"))
    assert [row.weights for row in read_rows(stored / "sweep.csv")] == [
        compute_weights_id(model) for model in models
    ]


def test_version_1_wrapped_run_resumes_with_screen_state(stored):
    saved = load_file(stored / "wrapped.safetensors")
    module = build_policy()
    run = stored / "wrapped-run"
    module.load_state_dict(extract_prefixed("module.", saved))
    conditions = extract_prefixed("conditions.", saved)

    def sample_actions(model):
        return wtaflow.sample(model, labels=conditions, steps=2, precision="fp32")

    assert_matches(sample_actions(wtaflow.load(run, module=module, null=NULL_CONDITIONS)), saved["stored"])
    start = wrap_policy(module, sites=["first"], trains="lora", lora_rank=2, code_dim=2)
    recipe = wtaflow.Recipe(**json.loads((run / "run.json").read_text())["recipe"])
    resumed = wtaflow.train(start, (saved["data"], conditions), run, recipe=recipe, steps=4, precision="fp32")
    assert_matches(sample_actions(resumed), saved["continued"], atol=1e-3)
    assert not torch.allclose(saved["stored"], saved["continued"], atol=1e-2)
    assert read_log(run)[-1]["fell_back"] == 0  # A new screen would not be trusted yet.


def test_version_2_run_and_sweep_resume(stored, images, tmp_path, no_report):
    directory = shutil.copytree(DATA / "version-2", tmp_path / "second")
    expected = load_file(directory / "samples.safetensors")
    before = read_rows(directory / "sweep/sweep.csv")
    assert_matches(draw_samples(wtaflow.load(directory / "run")), expected["stored"])
    grid = {"steps": 2, "code_scales": 1, "guidances": 0, "count": 6, "space": "fashion", "precision": "fp32"}
    assert wtaflow.sweep(directory / "run", images, directory / "sweep", **grid) == before
    options = {
        "steps": 4,
        "batch_size": 8,
        "learning_rate": 1e-2,
        "cooldown": 0,
        "pool": 24,
        "precision": "fp32",
    }
    resumed = wtaflow.train(stored / "run/pretrained", images, directory / "run", **options)
    assert_matches(draw_samples(resumed), expected["continued"])


def test_version_1_adapter_attaches(stored):
    tiny = pytest.importorskip("tiny_pipelines")
    pipeline = tiny.build_pipeline("sd3")
    loaded = wtaflow.load(stored / "adapter", module=pipeline.transformer).get_stored_weights()
    torch.testing.assert_close(loaded, load_file(stored / "adapter/model.safetensors"), atol=0, rtol=0)
    base_images = tiny.generate_images(pipeline, "sd3")
    wtaflow.attach(pipeline, stored / "adapter")
    assert not np.allclose(tiny.generate_images(pipeline, "sd3"), base_images, atol=1e-3)
