"""Every job on a noise predictor, which was pretrained on two narrow modes."""

import copy
import json
import math
from dataclasses import replace

import pytest
import torch
from helpers import read_log, sample_normal
from torch import nn

import wtaflow
from wtaflow.config import RuntimeConfig, TeacherConfig
from wtaflow.core.diffusion import Diffusion
from wtaflow.errors import DivergedError, WtaflowError
from wtaflow.migrations.flows import replace_flow
from wtaflow.runtime.randomness import PerExampleRng, use_seed
from wtaflow.sampling.generation import SampleGenerator
from wtaflow.training.distillation import TeacherPairs, create_student

ALPHAS_CUMPROD = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
FLOW = wtaflow.DiscreteDiffusion(prediction="noise", alphas_cumprod=ALPHAS_CUMPROD)
DATA = sample_normal(2048, 1).sign() + 0.05 * sample_normal(2048, 1, seed=1)
NOISE = sample_normal(1000, 1, seed=2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 48)
        self.second = nn.Linear(48, 48)
        self.out = nn.Linear(48, 1)

    def forward(self, x, timestep):
        h = nn.functional.silu(self.first(torch.cat([x, timestep[:, None] / 250 - 2], dim=1)))
        return self.out(nn.functional.silu(self.second(h)))


@pytest.fixture(scope="module")
def pretrained():
    with use_seed(0):
        optimizer = torch.optim.Adam((net := Net()).parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 800)
        for timesteps in torch.randint(1000, (800, 256)):
            level = ALPHAS_CUMPROD[timesteps, None]
            noise = torch.randn(256, 1)
            x = level.sqrt() * DATA[torch.randint(2048, (256,))] + (1 - level).sqrt() * noise
            (net(x, timesteps) - noise).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return wtaflow.wrap(net, FLOW, ["first", "second"], example=DATA)


def compute_mode_distance(model, **options):
    """Return the mean distance from a sample to the nearer mode."""
    return (wtaflow.sample(model, noise=NOISE, **options).abs() - 1).abs().mean()


def test_balanced_competition_improves_few_step_samples(pretrained, train, tmp_path):
    options = {"data": DATA, "steps": 150, "batch_size": 128, "learning_rate": 1e-3}
    trained = train(init=pretrained, selection="balanced", **options)
    assert read_log(tmp_path / "run")[-1]["match_gain"] > 0.3
    assert compute_mode_distance(trained, steps=3) < 0.5 * compute_mode_distance(pretrained, steps=3)


def test_student_reproduces_teacher_samples_in_one_step(pretrained, tmp_path):
    options = {"steps": 256, "batch_size": 128, "learning_rate": 3e-3, "quiet": True}
    student = wtaflow.distill(pretrained, tmp_path / "run", **options)
    assert wtaflow.load(tmp_path / "run", module=Net()).flow == FLOW.build_student_flow()
    teacher_samples = wtaflow.sample(pretrained, noise=NOISE, steps=20)
    undistilled = wtaflow.wrap(Net(), FLOW.replace_start_time(FLOW.guess_time), "first")
    undistilled.backbone.module.load_state_dict(pretrained.backbone.module.state_dict())
    for steps in (1, 2):
        before, after = (
            (wtaflow.sample(model, noise=NOISE, steps=steps) - teacher_samples).abs().mean()
            for model in (undistilled, student)
        )
        assert after < 0.5 * before


def test_one_step_student_matches_regression_and_exports(pretrained, tmp_path):
    def sample_teacher(noise):
        return wtaflow.sample(pretrained, noise=noise, steps=8, solver="multistep")

    options = {"steps": 256, "batch_size": 128, "learning_rate": 3e-3, "quiet": True}
    student = wtaflow.distill(pretrained, tmp_path / "run", student_steps=1, **options)
    baseline = copy.deepcopy(pretrained.backbone.module)
    timesteps = torch.full((1000,), 642.0)
    optimizer = torch.optim.Adam(baseline.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 20, 2 - step / 128)
    )
    noise = sample_normal(256 * 128, 1, seed=3)
    for inputs, targets in zip(noise.split(128), sample_teacher(noise).split(128), strict=True):
        optimizer.zero_grad()
        (baseline(inputs, timesteps[:128]) - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
    expected = sample_teacher(NOISE)
    samples = wtaflow.sample(student, noise=NOISE)
    assert (samples - expected).square().mean() < 1.25 * (
        baseline(NOISE, timesteps) - expected
    ).square().mean()

    loaded = wtaflow.load(tmp_path / "run", module=Net())
    assert (loaded.sampling, loaded.code_dim, loaded.flow.prediction) == ({"steps": 1}, 0, "data")
    torch.testing.assert_close(samples, student.backbone.module(NOISE, timesteps))
    program = torch.export.load(wtaflow.export(loaded, tmp_path / "student.pt2")).module()
    torch.testing.assert_close(program(NOISE, torch.zeros(1000, 0)), samples)


def test_distillation_clips_teacher_and_student_samples(pretrained):
    teacher = replace_flow(pretrained, replace(FLOW, clip_range=0.5))
    pairs = TeacherPairs(
        SampleGenerator(teacher, "cfg", RuntimeConfig(), 0), TeacherConfig().to_sampling_config(), None, 8
    )
    assert pairs.load_batch(PerExampleRng(0, 0, 64))[0].abs().max() == 0.5
    assert create_student(teacher, 1).flow.clip_range == 0.5


@pytest.mark.parametrize(
    ("trains", "expected"), [("all", ["data", "data", "noise"]), ("lora", ["data", "noise", "noise"])]
)
def test_student_prediction_type_depends_on_steps_and_trained_weights(trains, expected):
    teacher = wtaflow.wrap(Net(), FLOW, "first", example=DATA, trains=trains)
    assert [create_student(teacher, 1, steps).flow.prediction for steps in (1, 2, 4)] == expected


def test_distill_rejects_student_without_trainable_weights(tmp_path):
    with pytest.raises(WtaflowError, match="no trainable weights"):
        wtaflow.distill(wtaflow.wrap(Net(), FLOW, "first", example=DATA, trains="codes"), tmp_path)


@pytest.mark.parametrize("job", ["train", "distill"])
def test_version_3_run_resumes_with_clipping_scheduler(job, pretrained, tmp_path, monkeypatch):
    def run_job(flow, steps):
        arguments = (DATA, tmp_path) if job == "train" else (tmp_path,)
        return getattr(wtaflow, job)(replace_flow(pretrained, flow), *arguments, steps=steps, quiet=True)

    with monkeypatch.context() as patch:
        patch.setattr(Diffusion, "build_student_flow", lambda flow: flow.replace_start_time(flow.guess_time))
        run_job(FLOW, 2)
    (path,) = tmp_path.glob("checkpoints/*/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    clipped = replace(FLOW, clip_range=1.0)
    with pytest.raises(WtaflowError, match="holds another job"):
        run_job(replace(clipped, alphas_cumprod=ALPHAS_CUMPROD[:-1]), 3)
    for steps in (3, 4):
        run_job(clipped, steps)
    assert read_log(tmp_path)[-1]["step"] == 4


def test_divergence_check_stops_diffusion_run(pretrained, train):
    with pytest.raises(DivergedError, match="fixed examples"):
        train(init=pretrained, data=DATA, learning_rate=0.3, warmup_steps=0)


def test_improve_scores_all_four_variants(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.jobs.job.report", lambda *_, **__: None)
    monkeypatch.setattr("wtaflow.jobs.planning.MAX_OVERRUN_SECONDS", math.inf)  # So that no clock decides.
    options = {"minutes": 0.01, "calls": 2, "learning_rate": 1e-3, "quiet": True}
    (verdict,) = wtaflow.improve(pretrained, DATA, tmp_path, **options).findings.verdicts
    assert len(verdict.results) == 4 and all(math.isfinite(each.score) for each in verdict.results.values())
    assert wtaflow.load(tmp_path / "model", module=Net()).flow in (FLOW, FLOW.build_student_flow())


@pytest.mark.parametrize("flow", [FLOW, wtaflow.EDM(prediction="raw", scales_inputs=True)])
def test_exported_sampler_matches_sample(flow, tmp_path):
    with use_seed(0):
        model = wtaflow.wrap(Net(), flow, "first", example=DATA)
    wtaflow.export(model, tmp_path / "sampler.pt2", steps=3, solver="multistep")
    samples = torch.export.load(tmp_path / "sampler.pt2").module()(NOISE, torch.zeros(1000, 8))
    torch.testing.assert_close(samples, wtaflow.sample(model, noise=NOISE, steps=3, solver="multistep"))
