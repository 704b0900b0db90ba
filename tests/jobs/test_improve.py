"""`improve` from end to end, at its smallest size. No test depends on how fast the machine is."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import CLASSES, has_same_weights, randomize_weights, run_before_step, sample_normal
from PIL import Image
from torch import nn

import wtaflow
from wtaflow.errors import DivergedError
from wtaflow.jobs import variants
from wtaflow.objectives.batch import BatchLoader
from wtaflow.sweeps.rows import read_rows
from wtaflow.training.distillation import TeacherPairs

MINIMAL_OPTIONS = {"minutes": 0.01, "quiet": True, "device": "cpu", "precision": "fp32"}
OBSERVATIONS = sample_normal(200, 2)
PAIRS = (OBSERVATIONS.flip(1), {"seen": OBSERVATIONS})


class Copier(nn.Module):
    """The exact flow of `PAIRS`, in which each example follows from its condition. Nothing can improve it."""

    def __init__(self, error=0.0):
        super().__init__()
        self.out = nn.Linear(2, 2)
        with torch.no_grad():
            self.out.weight.copy_(torch.eye(2).flip(1))
            self.out.bias.fill_(error)

    def forward(self, x, t, seen):
        return self.out(seen)


def create_copier(error=0.0):
    return wtaflow.wrap(Copier(error), flow=wtaflow.Flow(prediction="data", floor=0.05), sites=["out"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a finished job on images, with a guiding model."""
    directory = tmp_path_factory.mktemp("improve")
    size = wtaflow.Architecture(depth=1, width=16, num_heads=2, patch_size=4, image_size=8, channels=1)
    for seed, name in enumerate(("start", "weak")):
        randomize_weights(wtaflow.create(size, CLASSES), 0.1, seed).save(directory / name)
    pixels = np.random.default_rng(0).integers(0, 256, (60, 1, 8, 8), dtype=np.uint8)
    images = wtaflow.ImageArray(pixels, np.arange(60) % 3, CLASSES)
    arguments = {
        "model": directory / "start",
        "data": images,
        "out": directory / "out",
        "guide": directory / "weak",
    }
    arguments |= {"calls": (2, 8), "space": "fashion", "batch_size": 8, **MINIMAL_OPTIONS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        wtaflow.improve(**arguments)
    return arguments


def raise_interrupt(*_):
    raise KeyboardInterrupt


def read_verdicts(directory):
    return json.loads((directory / "verdict.json").read_text())["verdicts"]


def test_search_and_confirmation_use_different_seeds(job):
    rows = read_rows(job["out"] / "sweep.csv")
    names = ["pretrained", "continued", "post-trained", "distilled"]
    assert [verdict["calls"] for verdict in read_verdicts(job["out"])] == [2, 8]
    for verdict in read_verdicts(job["out"]):
        assert verdict["best"] in names
        for name in names:
            variant_rows = [row for row in rows if (row.model, row.steps) == (name, verdict["calls"])]
            searched = [row for row in variant_rows if (row.stage, row.seed) == ("search", 0)]
            confirmed = [row for row in variant_rows if (row.stage, row.seed) == ("confirmed", 1)]
            chosen, reported = (min(part, key=lambda row: row.score) for part in (searched, confirmed))
            assert variant_rows == searched + confirmed and reported.score == verdict[name]["score"]
            assert len({row.guidance for row in searched}) > 1 and verdict[name]["error"] > 0
            for setting in ("solver", "code_scale", "guidance"):
                assert getattr(chosen, setting) == getattr(confirmed[0], setting)
                assert getattr(reported, setting) == verdict[name]["settings"][setting]
    assert len({row.count for row in rows if row.stage == "search"}) == 1


def test_saved_winner_reproduces_its_samples_without_flags(job, run_cli, tmp_path):
    rows = {row.preview_id: row for row in read_rows(job["out"] / "sweep.csv")}
    for verdict in read_verdicts(job["out"]):
        row = rows[verdict[verdict["best"]]["preview_id"]]
        moved = tmp_path / f"moved-{verdict['calls']}"
        shutil.copytree(job["out"] / verdict["model"], moved)
        classes = re.search("--classes[ 0-9]+|$", row.command)[0]
        run_cli(f"sample {moved} --out {moved}.png --seed 1 --count {row.count} {classes}")
        assert isinstance(wtaflow.load(moved).sampling["guide"], wtaflow.FlowModel)
        assert np.array_equal(Image.open(f"{moved}.png"), Image.open(row.get_preview_path(job["out"])))


def test_stored_command_reproduces_guided_samples(job, run_cli, tmp_path, monkeypatch):
    rows = read_rows(job["out"] / "sweep.csv")
    row = next(row for row in rows if row.model == "post-trained" and row.guidance)
    moved = shutil.copytree(job["out"], tmp_path / "moved")
    monkeypatch.chdir(moved)
    run_cli(shlex.join(shlex.split(row.command)[1:]))
    preview = row.get_preview_path(job["out"])
    assert np.array_equal(Image.open(moved / preview.name), Image.open(preview))


def test_finished_job_skips_training_and_scoring(job, monkeypatch):
    before = read_verdicts(job["out"])
    run_before_step(1, lambda: pytest.fail("A finished job samples a training step."), monkeypatch)
    monkeypatch.setattr(
        "wtaflow.evaluation.scoring.Scorer.score_samples",
        lambda *_: pytest.fail("A finished job scored samples."),
    )
    result = wtaflow.improve(**job)
    assert read_verdicts(job["out"]) == before and has_same_weights(
        result.model, wtaflow.load(job["out"] / "model")
    )


def test_rejects_a_different_job_and_never_overwrites_an_input(job):
    with pytest.raises(wtaflow.WtaflowError, match=r"differs in its calls.*; guide"):
        wtaflow.improve(**job | {"calls": 8, "guide": "cfg"})
    with pytest.raises(wtaflow.WtaflowError, match="differs in its numerics"):
        wtaflow.improve(**job | {"precision": "bf16"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(wtaflow.WtaflowError, match="minutes or more"):
        patch.setattr("wtaflow.jobs.planning.MIN_TRAINING_STEPS", 10**9)
        wtaflow.improve(**job | {"overwrite": True})
    with pytest.raises(wtaflow.WtaflowError, match="among what this job writes"):
        wtaflow.improve(**job | {"model": job["out"] / "model", "overwrite": True})
    assert (job["out"] / "model/model.safetensors").is_file()


def test_overwrite_removes_stale_winners_and_keeps_other_files(job, tmp_path):
    out = shutil.copytree(job["out"], tmp_path / "out")
    (out / "model/notes.txt").write_text("mine")
    renamed = wtaflow.ImageArray(job["data"].pixels, np.arange(60) % 2, ("ant", "bee"))
    result = wtaflow.improve(
        **job | {"out": out, "data": renamed, "guide": None, "calls": 8, "overwrite": True}
    )
    assert [path.name for path in out.glob("model*")] == ["model"] and (out / "model/notes.txt").is_file()
    assert result.model.class_names == wtaflow.load(out / "model").class_names == ("ant", "bee")
    assert "distilled" not in read_verdicts(out)[0] and {
        row.steps for row in read_rows(out / "sweep.csv")
    } == {
        8,
        20,
    }


def test_samples_match_reference_class_frequencies(small_model, tmp_path):
    def is_first_class(samples, labels):
        return labels == 0

    pixels = np.random.default_rng(0).integers(0, 256, (16, 1, 8, 8), dtype=np.uint8)
    skewed = wtaflow.ImageArray(pixels, np.array([0] * 12 + [2] * 4), CLASSES)
    options = {"calls": 8, "space": "fashion", "batch_size": 4, "learning_rate": 1e-4, **MINIMAL_OPTIONS}
    wtaflow.improve(small_model, skewed, tmp_path, reference=skewed, metric=is_first_class, **options)
    assert {row.score for row in read_rows(tmp_path / "sweep.csv")} == {0.75}


def test_optimal_pretrained_model_wins(tmp_path, monkeypatch):
    result = wtaflow.improve(create_copier(), PAIRS, tmp_path, calls=(1, 2), **MINIMAL_OPTIONS)
    assert result.findings.metric == "energy score"
    row = read_rows(tmp_path / "sweep.csv")[0]
    monkeypatch.chdir(tmp_path)  # Commands are relative to the job's directory.
    samples = eval(row.command, {"wtaflow": wtaflow, "network": Copier(), "conditions": PAIRS[1]})
    torch.testing.assert_close(samples, PAIRS[0])
    assert [verdict["best"] for verdict in read_verdicts(tmp_path)] == ["pretrained"] * 2
    assert all("nothing helped" in verdict["sentence"] for verdict in read_verdicts(tmp_path))
    torch.testing.assert_close(wtaflow.sample(result.model, labels=PAIRS[1]), PAIRS[0])


def test_plain_training_gain_is_not_credited_to_post_training(tmp_path):
    def has_overshoot(samples, conditions):
        return (samples - conditions["seen"].flip(1)).mean(dim=1) > 0.29

    result = wtaflow.improve(
        create_copier(0.3),
        PAIRS,
        tmp_path,
        calls=8,
        metric=has_overshoot,
        learning_rate=0.01,
        **MINIMAL_OPTIONS,
    )
    (verdict,) = result.findings.verdicts
    assert (result.findings.metric, verdict.best) == ("has_overshoot", "continued")
    assert [each.score for each in verdict.results.values()] == [1, 0, 0]


def test_interrupted_job_resumes_with_its_plan_and_learning_rates(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(variants, "run_distillation", raise_interrupt)
        wtaflow.improve(create_copier(0.3), PAIRS, tmp_path, calls=2, **MINIMAL_OPTIONS)
    interrupted = json.loads((tmp_path / "improve.json").read_text())
    rows = read_rows(tmp_path / "sweep.csv")
    monkeypatch.setattr(variants, "run_trial", lambda *_: pytest.fail("A resumed job ran a trial."))
    monkeypatch.setattr(
        "wtaflow.jobs.job.measure_throughput", lambda *_: pytest.fail("A resumed job planned.")
    )
    wtaflow.improve(create_copier(0.3), PAIRS, tmp_path, calls=2, **MINIMAL_OPTIONS)
    finished = json.loads((tmp_path / "improve.json").read_text())
    assert interrupted["plan"] == finished["plan"]
    assert interrupted["state"].items() < finished["state"].items()
    assert read_rows(tmp_path / "sweep.csv")[: len(rows)] == rows
    assert "distilled" in read_verdicts(tmp_path)[0]


def test_diverged_run_restarts_at_a_lower_learning_rate(tmp_path, monkeypatch):
    learning_rates = []
    run_training = variants.run_training

    def diverge_once(model, examples, directory, config):
        learning_rates.append(config.recipe.learning_rate)
        if len(learning_rates) == 1:
            raise DivergedError("It diverged.")
        return run_training(model, examples, directory, config)

    monkeypatch.setattr(variants, "run_training", diverge_once)
    result = wtaflow.improve(create_copier(0.3), PAIRS, tmp_path, calls=8, **MINIMAL_OPTIONS)
    assert result.findings.training["continued"].learning_rate == learning_rates[1] == learning_rates[0] / 4


def test_cli_accepts_a_module_tensor_data_and_a_metric(run_cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import runpy\nmake = runpy.run_path({__file__!r})['Copier']\n"
        "def size(samples):\n    return samples.std()\n"
    )
    create_copier().save(tmp_path / "start")
    np.savez(tmp_path / "pairs.npz", data=PAIRS[0], seen=OBSERVATIONS)
    np.savez(tmp_path / "seen.npz", seen=OBSERVATIONS[:5])
    command = "improve start --module mine.py:make --data pairs.npz --out out --minutes 0.01 --calls 8"
    assert "--search-samples 32" in run_cli(f"{command} --dry-run")
    assert not (tmp_path / "out").exists()
    printed = run_cli(f"{command} --search-samples 40 --metric mine.py:size")
    assert "At 8 calls, nothing helped, so keep the pretrained model: size" in printed
    run_cli("sample out/model --module mine.py:make --conditions seen.npz --count 10 --out mine.npy")
    np.testing.assert_allclose(np.load(tmp_path / "mine.npy"), PAIRS[0][:5].repeat(2, 1), atol=1e-5)
    assert "--module" in run_cli("sample out/model --out other.npy", status=1)
    run_cli(
        "sweep out/runs/post-trained --module mine.py:make --reference pairs.npz --out sweep "
        "--steps 2 --count 40"
    )
    assert {(row.model, row.guidance) for row in read_rows(tmp_path / "sweep/sweep.csv")} == {
        ("pretrained", 0),
        ("post-trained", 0),
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (PAIRS[0][:20], {"seen": OBSERVATIONS[:20]})}, "too few to hold some out"),
        ({"calls": ()}, "calls takes from 1"),
        ({"metric": lambda samples: samples}, "one number, or one for each"),
        ({"metric": "collisions"}, "must be a function"),
        ({"steps": 100}, "no setting 'steps'"),
        (
            {"model": wtaflow.wrap(Copier(), flow=wtaflow.Flow(), sites=["out"], trains="codes")},
            "codes alone",
        ),
    ],
)
def test_invalid_arguments_raise_before_any_write(tmp_path, changes, message):
    with pytest.raises(wtaflow.WtaflowError, match=message):
        wtaflow.improve(
            **{"model": create_copier(), "data": PAIRS, "out": tmp_path / "out"} | MINIMAL_OPTIONS | changes
        )
    assert not (tmp_path / "out").exists()


def test_insufficient_minutes_raise_before_any_write(tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(wtaflow.WtaflowError, match=r"needs \d+ minutes or more"),
    ):
        patch.setattr("wtaflow.jobs.planning.MIN_TRAINING_STEPS", 10**9)
        wtaflow.improve(create_copier(), PAIRS, tmp_path, **MINIMAL_OPTIONS)
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith(".")] == []


def test_job_without_data_trains_and_distills_on_synthetic_data(small_model, tmp_path, monkeypatch):
    seen = {}
    read_batch = BatchLoader.load_batch

    def record_batch(feed, *arguments):
        batch = read_batch(feed, *arguments)
        seen[feed.recipe.times, feed.recipe.selection] = batch
        return batch

    monkeypatch.setattr(BatchLoader, "load_batch", record_batch)
    options = {"out": tmp_path, "calls": 2, "space": "fashion", "batch_size": 8, **MINIMAL_OPTIONS}
    wtaflow.improve(small_model, **options)
    assert {row.steps for row in read_rows(tmp_path / "sweep.csv")} == {
        2,
        20,
    } and "distilled" in read_verdicts(tmp_path)[0]
    assert len(seen) == 3
    for (times, _), batch in seen.items():
        samples = wtaflow.sample(
            small_model, noise=batch.noise, labels=batch.labels, steps=20, solver="multistep", decode=False
        )
        assert torch.allclose(samples, batch.data, atol=1e-4) == (times == "few-step")

    monkeypatch.setattr(
        TeacherPairs, "generate_samples", lambda *_: pytest.fail("A resumed job regenerated its samples.")
    )
    wtaflow.improve(small_model, **options)
    with pytest.raises(wtaflow.WtaflowError, match="holds another job"):
        wtaflow.improve(small_model, seed=1, **options)


def test_insufficient_minutes_raise_before_generating_synthetic_data(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.jobs.synthetic_data.measure_seconds", lambda *_: 105.0)
    with pytest.raises(wtaflow.WtaflowError, match="needs 80 minutes or more"):
        wtaflow.improve(small_model, out=tmp_path, **MINIMAL_OPTIONS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_resume_generates_only_missing_synthetic_shards(small_model, tmp_path, monkeypatch):
    options = {"out": tmp_path, "calls": 8, "space": "fashion", "batch_size": 8, **MINIMAL_OPTIONS}
    options["synthetic_samples"] = 128  # Two shards, whatever the speed of the machine.
    monkeypatch.setattr("wtaflow.jobs.job.run_stages", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        wtaflow.improve(small_model, **options)
    kept, deleted = sorted(tmp_path.glob("own-samples/*.safetensors"))
    inode = kept.stat().st_ino
    expected = deleted.read_bytes()
    deleted.unlink()
    with pytest.raises(KeyboardInterrupt):
        wtaflow.improve(small_model, **options)
    assert kept.stat().st_ino == inode
    assert deleted.read_bytes() == expected


@pytest.mark.parametrize("calls", [(4, 8), (1, 2)])
def test_student_steps_equal_the_minimum_calls(tmp_path, calls):
    wtaflow.improve(create_copier(0.3), PAIRS, tmp_path, calls=calls, **MINIMAL_OPTIONS)
    recipe = json.loads((tmp_path / "runs/distilled/run.json").read_text())["recipe"]
    assert recipe["student_steps"] == calls[0]


def test_small_job_ranks_by_energy_distance(job):
    assert {row.metric for row in read_rows(job["out"] / "sweep.csv")} == {"energy distance"}


def test_version_1_job_keeps_ranking_by_fd(job, tmp_path, monkeypatch, downgrade_manifest):
    arguments = job | {"out": tmp_path, "calls": 8, "guide": None, "learning_rate": 1e-4}
    with monkeypatch.context() as patch:
        patch.setattr("wtaflow.jobs.sampler_search.MAX_FD_BIAS", float("inf"))
        expected = wtaflow.improve(**arguments).findings
    downgrade_manifest(tmp_path, version=1)
    (tmp_path / "verdict.json").unlink()
    assert wtaflow.improve(**arguments).findings == expected
    assert expected.metric == "fd"


def test_start_time_is_searched_for_every_diffusion_variant(tmp_path):
    alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    model = wtaflow.wrap(
        Copier(), wtaflow.DiscreteDiffusion(prediction="data", alphas_cumprod=alphas_cumprod), "out"
    )
    assert model.flow.replace_start_time(0.11).timesteps(2) == [642, 321]
    wtaflow.improve(model, PAIRS, tmp_path, calls=2, **MINIMAL_OPTIONS)
    searched_models = {row.model for row in read_rows(tmp_path / "sweep.csv") if "first_time" in row.sampler}
    assert len(searched_models) == 4 and read_verdicts(tmp_path)[0]["best"] == "pretrained"
    with pytest.raises(wtaflow.WtaflowError, match="for diffusion models"):
        wtaflow.sample(create_copier(), labels=PAIRS[1], noise=OBSERVATIONS, first_time=0.1)
