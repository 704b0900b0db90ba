"""The plan of `improve`: its time allocation under a fake clock, `dry_run`, and exact repetition."""

import json
import time
from collections import Counter
from dataclasses import asdict, replace

import pytest
from helpers import has_same_weights, randomize_weights, sample_normal
from torch import nn

import wtaflow
from wtaflow.config import ComparisonConfig
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.jobs.planning import TIME_SHARES, Throughput, Workload, build_plan, check_minimum_duration
from wtaflow.sweeps.rows import read_rows
from wtaflow.training.distillation import TeacherPairs
from wtaflow.training.trainer import Trainer

WORKLOAD = Workload(
    example_count=100_000,
    reference_count=5000,
    search_calls=(2, 4, 8),
    points_per_search=6,
    many_steps=20,
    teacher_cost=4.0,
)
THROUGHPUT = Throughput(
    batch_size=64,
    step_seconds={"continued": 0.05, "post-trained": 0.1, "distilled": 0.05},
    point_seconds={32: 0.1, 64: 0.2},
    setup_seconds=0.0,
)
DATA = sample_normal(1000, 2)
OPTIONS = {"calls": 2, "batch_size": 8, "quiet": True, "device": "cpu"}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 2)

    def forward(self, x, t):
        return self.out(x)


def create_model():
    return wtaflow.wrap(randomize_weights(Network(), 0.3, 0), wtaflow.Flow(), "out", example=DATA)


@pytest.fixture
def clock(monkeypatch):
    """Seconds by activity. Time advances only with training steps, teacher samples and scored samples."""
    elapsed = Counter()

    def charge(owner, method_name, get_cost):
        method = getattr(owner, method_name)

        def call(*arguments, **keywords):
            activity, seconds = get_cost(*arguments)
            elapsed[activity] += seconds
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, method_name, call)

    def get_step_cost(trainer, *_):
        return "training", trainer.recipe.batch_size * (
            0.02 if trainer.recipe.selection == "balanced" else 0.01
        )

    monkeypatch.setattr(time, "monotonic", elapsed.total)
    charge(Trainer, "train_step", get_step_cost)
    charge(
        ModelEvaluator, "measure_point", lambda _, point, count, *__: ("scoring", 0.001 * count * point.steps)
    )
    # A forward pass costs a third of a training step.
    charge(
        TeacherPairs,
        "generate_samples",
        lambda pairs, draws: ("teacher", draws.count * pairs._point.steps * 0.01 / 3),
    )
    return elapsed


def test_stages_get_their_time_shares():
    plan = build_plan(ComparisonConfig(minutes=10), WORKLOAD, THROUGHPUT)
    assert plan.seconds == pytest.approx(600, rel=0.01)
    assert plan.continued_steps * 0.05 == pytest.approx(6 * TIME_SHARES["training"] / 2, rel=0.01)
    assert plan.post_trained_steps * 0.1 == pytest.approx(plan.continued_steps * 0.05, abs=0.1)
    assert 12 * 6 * plan.search_samples / 320 == pytest.approx(6 * TIME_SHARES["search"], rel=0.01)
    assert plan.continued_steps / 2 < plan.distilled_steps < plan.continued_steps
    assert plan.confirmation_samples > plan.search_samples


def test_setup_time_reduces_every_stage():
    expected = build_plan(ComparisonConfig(minutes=5), WORKLOAD, THROUGHPUT)
    plan = build_plan(ComparisonConfig(minutes=10), WORKLOAD, replace(THROUGHPUT, setup_seconds=300.0))
    assert plan.counts == expected.counts


def test_later_stages_absorb_unused_time():
    default = build_plan(ComparisonConfig(minutes=10), WORKLOAD, THROUGHPUT)
    plan = build_plan(
        ComparisonConfig(minutes=10, learning_rate=1e-3, search_samples=40), WORKLOAD, THROUGHPUT
    )
    assert plan.search_samples == 40
    assert plan.continued_steps > default.continued_steps
    assert plan.confirmation_samples > 1.5 * default.confirmation_samples


def test_counts_stay_within_their_limits():
    smallest = build_plan(ComparisonConfig(minutes=0.01), WORKLOAD, THROUGHPUT)
    assert list(smallest.counts.values()) == [64, 6, 8, 8, 32, 64, 8]
    small_data = replace(WORKLOAD, example_count=640, reference_count=100, teacher_cost=None)
    plan = build_plan(ComparisonConfig(minutes=1000), small_data, THROUGHPUT)
    assert (plan.trial_steps, plan.search_samples, plan.confirmation_samples) == (20, 400, 400)
    assert plan.distilled_steps is None


def test_default_duration_grows_for_a_slow_model():
    assert build_plan(ComparisonConfig(), WORKLOAD, THROUGHPUT).seconds == pytest.approx(120, rel=0.02)
    slow = replace(THROUGHPUT, step_seconds=dict.fromkeys(THROUGHPUT.step_seconds, 10.0))
    assert build_plan(ComparisonConfig(), WORKLOAD, slow).post_trained_steps == pytest.approx(100, abs=2)


def test_minimum_duration_warns_and_then_raises(caplog):
    check_minimum_duration(ComparisonConfig(minutes=0.1), WORKLOAD, THROUGHPUT)
    assert "longer than 0.1 minutes" in caplog.text
    with pytest.raises(wtaflow.WtaflowError, match="needs 4 minutes or more"):
        check_minimum_duration(
            ComparisonConfig(minutes=0.1), WORKLOAD, replace(THROUGHPUT, setup_seconds=200.0)
        )


@pytest.mark.parametrize("data", [DATA, None], ids=["data", "synthetic"])
def test_default_job_takes_two_minutes_on_a_fake_clock(tmp_path, clock, data):
    result = wtaflow.improve(create_model(), data, tmp_path, **OPTIONS)
    assert 90 < clock.total() < 125
    assert 110 < result.plan.seconds < 121  # A small reference limits the sample counts.
    assert result.plan.continued_steps == pytest.approx(2 * result.plan.post_trained_steps, abs=2)
    if data is None:
        assert 0.25 * 120 < result.plan.synthetic_samples * 20 * 0.01 / 3 <= 0.35 * 120


@pytest.mark.parametrize(("minutes", "expected"), [(4, 8), (30, 64), (1000, 256)])
def test_large_model_batch_size_leaves_enough_steps(
    small_model, images, tmp_path, clock, monkeypatch, minutes, expected
):
    monkeypatch.setattr("wtaflow.training.recipes.MAX_SMALL_MODEL_PARAMETERS", 0)
    monkeypatch.setattr("wtaflow.jobs.throughput.TINY_MODEL_MACS", 0)
    monkeypatch.setattr("wtaflow.jobs.throughput.MAX_PROBE_SECONDS", 0)
    options = {"minutes": minutes, "calls": 8, "space": "fashion", "device": "cpu"}
    plan = wtaflow.improve(small_model, images, tmp_path, reference=images, dry_run=True, **options)
    assert plan.batch_size == expected


@pytest.mark.parametrize("data", [DATA, None], ids=["data", "synthetic"])
def test_dry_run_prints_the_plan_and_writes_nothing(tmp_path, clock, capsys, data):
    plan = wtaflow.improve(create_model(), data, tmp_path / "out", dry_run=True, **OPTIONS)
    assert f"--continued-steps {plan.continued_steps}\n" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("data", [DATA, None], ids=["data", "synthetic"])
def test_plan_counts_repeat_a_job_exactly(tmp_path, data):
    options = {"calls": 2, "quiet": True, "device": "cpu"}
    counts = {"batch_size": 8, "trial_steps": 7, "continued_steps": 11, "post_trained_steps": 10}
    counts |= {"distilled_steps": 9, "search_samples": 40, "confirmation_samples": 50}
    counts |= {"synthetic_samples": 150} if data is None else {}
    first = wtaflow.improve(create_model(), data, tmp_path / "first", minutes=0.01, **counts, **options)
    assert first.plan.counts == counts
    assert json.loads((tmp_path / "first/improve.json").read_text())["plan"] == asdict(first.plan)
    assert [summary.updates for summary in first.findings.training.values()] == [11, 10, 9]
    assert {row.count for row in read_rows(tmp_path / "first/sweep.csv")} == {40, 50}

    second = wtaflow.improve(create_model(), data, tmp_path / "second", minutes=0.1, **counts, **options)
    assert second.findings.verdicts == first.findings.verdicts
    assert has_same_weights(second.model, first.model)
    with pytest.raises(wtaflow.WtaflowError, match="differs in its search_samples"):
        wtaflow.improve(create_model(), data, tmp_path / "first", minutes=0.01, search_samples=41, **options)
