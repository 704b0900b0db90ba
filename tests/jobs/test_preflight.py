"""A rejected job does no work and changes no file, and `overwrite` deletes only what the job wrote."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import has_same_weights, randomize_weights, sample_normal
from torch import nn

import wtaflow
from wtaflow.sweeps.rows import read_rows
from wtaflow.training.distillation import TeacherPairs
from wtaflow.training.recipes import get_default_recipe
from wtaflow.training.trainer import Trainer

DATA = sample_normal(100, 2)
OPTIONS = {
    "minutes": 0.01,
    "calls": 8,
    "learning_rate": 1e-3,
    "batch_size": 16,
    "quiet": True,
    "device": "cpu",
}


def create_network(width=8, size=2):
    return Network(width, size)


class Network(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.hidden = nn.Linear(size, width)
        self.out = nn.Linear(width, size)

    def forward(self, x, t):
        return self.out(self.hidden(x).tanh())


def create_model(width=8, size=2, flow=None):
    network = randomize_weights(create_network(width, size), 0.3, width)
    return wtaflow.wrap(network, flow or wtaflow.Flow(), "hidden", example=sample_normal(2, size))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", autouse=True)
def few_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wtaflow.jobs.synthetic_data.MAX_SHARDS", 2)
        yield


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory, few_shards):
    directory = tmp_path_factory.mktemp("finished")
    wtaflow.improve(create_model(), None, directory, **OPTIONS)
    return directory


@pytest.fixture
def output_directory(finished_job, tmp_path):
    return shutil.copytree(finished_job, tmp_path / "out")


FEW_TIMESTEPS = wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=torch.linspace(0.99, 0.01, 6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": "dinvo2"}, "Feature spaces are for images"),
        ({"model": "demo", "space": "dinvo2"}, "no space 'dinvo2'"),
        ({"metric": lambda samples: samples[:, 0] * torch.nan}, "not finite"),
        ({"metric": lambda samples: samples}, "one number"),
        ({"guide": "internal"}, "no early head"),
        ({"guide": "no/such/guide.pt"}, "no model at"),
        ({"guide": create_model(size=3), "data": DATA}, "module failed on x"),
        ({"guide": create_model(size=3)}, "module failed on x"),
        ({"data": sample_normal(100, 5)}, "module failed on x"),
        ({"reference": sample_normal(100, 5)}, "module failed on x"),
        ({"data": DATA, "reference": sample_normal(100, 3, 2)}, "same shape"),
        ({"model": create_model(flow=FEW_TIMESTEPS)}, "at most 6 steps"),
        ({"data": DATA, "synthetic_samples": 200}, "only to a job without data"),
        ({"overwrite": False, "seed": 0, "data": DATA}, "differs in its has_data"),
        ({"evaluate_every": 5}, "evaluate_every"),
        ({"overwrite": False}, "differs in its seed"),
    ],
)
def test_invalid_job_is_rejected_before_any_work(output_directory, monkeypatch, changes, message):
    monkeypatch.setattr(
        TeacherPairs, "generate_samples", lambda *_: pytest.fail("A rejected job generated samples.")
    )
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("A rejected job made a training step."))
    expected = read_files(output_directory)
    with pytest.raises(wtaflow.WtaflowError, match=message):
        wtaflow.improve(
            **{"model": create_model(), "out": output_directory, "overwrite": True, "seed": 1}
            | OPTIONS
            | changes
        )
    assert read_files(output_directory) == expected


def test_synthetic_data_is_replaced_only_by_an_accepted_job(output_directory, monkeypatch):
    expected = read_files(output_directory)
    with monkeypatch.context() as patch, pytest.raises(wtaflow.WtaflowError, match="minutes or more"):
        patch.setattr("wtaflow.jobs.planning.MIN_TRAINING_STEPS", 10**9)
        wtaflow.improve(create_model(), None, output_directory, overwrite=True, seed=1, **OPTIONS)
    assert read_files(output_directory) == expected

    findings = wtaflow.improve(
        create_model(), None, output_directory, overwrite=True, seed=1, **OPTIONS
    ).findings
    replaced = read_files(output_directory)
    assert all(replaced[path] != expected[path] for path in expected if path.match("own-samples/samples*"))
    monkeypatch.setattr(
        TeacherPairs, "generate_samples", lambda *_: pytest.fail("A resumed job regenerated its samples.")
    )
    assert wtaflow.improve(create_model(), None, output_directory, seed=1, **OPTIONS).findings == findings


def test_overwrite_keeps_the_users_copies(output_directory):
    names = ("model-16-calls", "model-8-calls", "model-2-keep-calls")
    expected = read_files(output_directory / "model")
    for name in names:
        shutil.copytree(output_directory / "model", output_directory / name)
    with pytest.raises(wtaflow.WtaflowError, match=r"model-\d+-calls/config.json is in the way"):
        wtaflow.improve(
            create_model(), DATA, output_directory, overwrite=True, **OPTIONS | {"calls": (8, 16)}
        )
    wtaflow.improve(create_model(width=4), DATA, output_directory, overwrite=True, **OPTIONS)
    assert (
        all(read_files(output_directory / name) == expected for name in names)
        and read_files(output_directory / "model") != expected
    )


def test_overwrite_keeps_a_model_that_no_job_wrote(tmp_path):
    create_model().save(tmp_path / "model")
    with pytest.raises(wtaflow.WtaflowError, match="is in the way"):
        wtaflow.improve(create_model(), DATA, tmp_path, overwrite=True, **OPTIONS)


@pytest.mark.parametrize("is_object", [True, False])
def test_post_trained_guide_is_not_used_for_the_baselines(tmp_path, is_object):
    guide = wtaflow.train(create_model(width=4), DATA, tmp_path / "guide", steps=3, quiet=True)
    options = (
        {"guide": guide} if is_object else {"guide": tmp_path / "guide", "guide_module": create_network(4)}
    )
    wtaflow.improve(create_model(), DATA, tmp_path / "out", **options, **OPTIONS)
    guides = {row.model: row.guide for row in read_rows(tmp_path / "out/sweep.csv")}
    assert guides["pretrained"] == guides["continued"] != guides["post-trained"]
    baseline_guide = wtaflow.load(tmp_path / "out/pretrained/guide", module=create_network(4))
    assert has_same_weights(baseline_guide.backbone, create_model(width=4).backbone)
    assert has_same_weights(
        wtaflow.load(tmp_path / "out/post-trained-guide", module=create_network(4)), guide
    )


def test_only_large_image_models_default_to_the_papers_objective(small_model, monkeypatch):
    assert get_default_recipe(small_model, False, {}).selection == "balanced"
    monkeypatch.setattr("wtaflow.training.recipes.MAX_SMALL_MODEL_PARAMETERS", 0)
    assert get_default_recipe(small_model, False, {}).selection == "exact"
    assert get_default_recipe(create_model(), False, {}).selection == "balanced"
    assert get_default_recipe(create_model(), False, {"candidates": 4}).selection == "exact"


def test_plan_rejects_a_wrapped_model_with_dict_data():
    with pytest.raises(wtaflow.WtaflowError, match="wrapped model"):
        wtaflow.plan(create_model(), {"data": DATA})


def test_version_2_job_resumes_without_clip_sample(tmp_path, caplog, downgrade_manifest):
    options = OPTIONS | {"calls": 6}
    expected = wtaflow.improve(create_model(flow=FEW_TIMESTEPS), DATA, tmp_path, **options).findings
    clipped = create_model(flow=replace(FEW_TIMESTEPS, clip_range=1.0))
    with pytest.raises(wtaflow.WtaflowError, match="differs in its model"):
        wtaflow.improve(clipped, DATA, tmp_path, **options)
    downgrade_manifest(tmp_path)
    assert wtaflow.improve(clipped, DATA, tmp_path, **options).findings == expected
    assert "clip_sample" in caplog.text and clipped.flow.clip_range == 1
