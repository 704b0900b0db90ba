"""The energy score, and the user's own metric, in `evaluate` and `sweep`."""

import numpy as np
import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st

import wtaflow
from wtaflow.evaluation.ranking import EnergyRanking, assign_condition_ids
from wtaflow.evaluation.scoring import Scorer
from wtaflow.evaluation.tensor_reference import TensorReference
from wtaflow.metrics import energy_score
from wtaflow.runtime.distributed import World
from wtaflow.sweeps.rows import read_rows
from wtaflow.sweeps.verdict import Result

MAX_FD_BIAS = 0.25  # Above this, `improve` ranks by the energy distance.
GRID = {"steps": 2, "code_scales": 1, "guidances": (0, 1), "count": 40, "quiet": True}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 60), st.integers(0, 100), st.sampled_from([0.25, 1]))
def test_energy_score_matches_definition(group_count, seed, exponent):
    generator = torch.Generator().manual_seed(seed)
    real = sample_normal(90, 3, seed=seed)
    generated = 2 * sample_normal(600, 3, seed=seed + 1)
    real_groups, groups = (
        torch.randint(group_count, (len(each),), generator=generator) for each in (real, generated)
    )
    terms = []
    for group in groups.unique():
        x, y = generated[groups == group], real[real_groups == group]
        if len(x) > 1 and len(y):
            among_real = torch.pdist(y).pow(exponent).mean() if len(y) > 1 else 0
            terms += [
                float(
                    torch.cdist(x, y).pow(exponent).mean()
                    - (torch.pdist(x).pow(exponent).mean() + among_real) / 2
                )
            ] * len(x)
    assert energy_score(real, generated, real_groups, groups, exponent=exponent).score == pytest.approx(
        np.mean(terms), abs=1e-5
    )


def test_energy_standard_error_matches_std_over_seeds():
    ranking = EnergyRanking("energy distance", sample_normal(100, 2, seed=1), None)
    results = np.array(
        [ranking.score_samples(0.5 + sample_normal(400, 2, seed=seed), None) for seed in range(2, 62)]
    )
    assert results[:, 1].mean() == pytest.approx(results[:, 0].std(), rel=0.35)


def test_energy_distance_detects_outliers_between_narrow_modes():
    def sample_modes(seed, outlier_count=0):
        spread = torch.where(torch.arange(3000) < outlier_count, 0.6, 0.15)[:, None]
        return 3 * sample_normal(3000, 2, seed=seed).sign() + spread * sample_normal(3000, 2, seed=seed + 1)

    for name, is_significant in (("energy distance", True), ("energy score", False)):
        ranking = EnergyRanking(name, sample_modes(0), None)
        clean, with_outliers = (
            Result(*ranking.score_samples(sample_modes(2, outlier_count), None), {})
            for outlier_count in (0, 1200)
        )
        assert clean.is_significantly_better(with_outliers) == is_significant


def test_equal_low_variance_policies_rarely_differ_significantly():
    observations = sample_normal(200, 2)
    ranking = EnergyRanking("energy score", observations, observations)
    conditions = observations.repeat_interleave(4, dim=0)

    def score_policy(seed):
        bias = 0.1 * sample_normal(200, 2, seed=seed).repeat_interleave(4, dim=0)
        return Result(
            *ranking.score_samples(
                conditions + bias + 0.02 * sample_normal(800, 2, seed=1000 + seed), conditions
            ),
            {},
        )

    results = [score_policy(seed) for seed in range(1, 41)]
    assert np.mean([first.is_significantly_better(second) for first in results for second in results]) < 0.05


def test_evaluate_handles_large_examples_and_many_labels():
    real = sample_normal(12, 4, 64, 64)
    assert wtaflow.evaluate(real + 0.01, real, quiet=True).precision == 1
    labelled = (
        sample_normal(8000, 6, 3),
        {"seen": (torch.arange(8000) % 900.0)[:, None].expand(-1, 5), "task": torch.zeros(8000).long()},
    )
    assert wtaflow.evaluate(wrap_policy(), labelled, count=8, steps=1, quiet=True).metric == "energy distance"


@pytest.mark.usefixtures("no_report")
def test_sweep_resumes_with_nondeterministic_metric(tmp_path):
    def run_rollout(samples):
        return np.random.default_rng().random(len(samples))

    first, resumed = (
        wtaflow.sweep(wrap_policy(), (ACTIONS, CONDITIONS), tmp_path, metric=run_rollout, **GRID)
        for _ in range(2)
    )
    assert [row.score for row in first] == [row.score for row in resumed]


def test_energy_score_detects_swapped_conditions_unlike_fd():
    observations = sample_normal(300, 2)
    real = (observations + 0.1 * sample_normal(300, 2, seed=1), observations)
    conditions = observations.repeat(4, 1)
    samples = conditions + 0.1 * sample_normal(1200, 2, seed=2)
    matched, swapped = (
        wtaflow.evaluate((each, conditions), real, quiet=True) for each in (samples, samples.roll(1, 0))
    )
    assert swapped.fd == pytest.approx(matched.fd, abs=1e-4) and matched.metric == "energy score"
    assert swapped.score > 10 * matched.score > 0


def test_string_conditions_get_same_ids_across_sets():
    first, second = assign_condition_ids({"task": ["b", "a", "c"]}, {"task": ["c", "b"]})
    assert second.tolist() == [first[2], first[0]] and len(first.unique()) == 3


@pytest.mark.parametrize("name", ["samples.npy", "SAMPLES.NPZ"])
def test_evaluate_command_reads_float_files(run_cli, tmp_path, name):
    real = sample_normal(200, 2)
    samples = 1 + sample_normal(100, 2, seed=1)
    np.save(tmp_path / "real.npy", real)
    with (tmp_path / name).open("wb") as file:
        (np.save if name.endswith("y") else np.savez)(file, samples)
    assert f"{energy_score(real, samples, exponent=0.25).score:.4f}" in run_cli(
        f"evaluate {name} --reference real.npy"
    )
    np.save(tmp_path / "wider.npy", sample_normal(200, 3))
    assert "Each sample is (2,)" in run_cli(f"evaluate {name} --reference wider.npy", status=1)


def test_custom_metric_returns_per_sample_or_aggregate_values(images):
    per_sample, aggregate = (
        wtaflow.evaluate(images, images, space="fashion", metric=metric, quiet=True)
        for metric in (lambda x, labels: x.float().mean((1, 2, 3)) + labels, lambda x: x.float().mean() + 1)
    )
    assert per_sample.score == pytest.approx(images.pixels.mean() + 1) == aggregate.score
    assert per_sample.score_error == pytest.approx(aggregate.score_error, rel=0.5)


@pytest.mark.usefixtures("no_report")
def test_sweep_ranks_by_custom_metric_and_detects_edits(tmp_path):
    model = wrap_policy()
    for sign in (1, 1, -1):
        rows = wtaflow.sweep(
            model,
            (ACTIONS, CONDITIONS),
            tmp_path / f"{sign}",
            metric=lambda x, sign=sign: sign * x.std(),
            **GRID,
        )
        best = wtaflow.best_setting(tmp_path / f"{sign}", model)
        assert best["guidance"] == min(rows, key=lambda row: row.score).guidance
    edited = wtaflow.sweep(model, (ACTIONS, CONDITIONS), tmp_path / "1", metric=lambda x: -x.std(), **GRID)
    assert [row.score for row in edited] == [row.score for row in rows]
    assert len(read_rows(tmp_path / "1/sweep.csv")) == 4


@pytest.mark.usefixtures("no_report")
def test_sweep_requires_conditions_and_best_setting_requires_steps(tmp_path):
    model = wrap_policy()
    with pytest.raises(wtaflow.WtaflowError, match="conditions"):
        wtaflow.sweep(model, ACTIONS, tmp_path, **GRID)
    wtaflow.sweep(model, (ACTIONS, CONDITIONS), tmp_path, **GRID | {"steps": (2, 3)})
    with pytest.raises(wtaflow.WtaflowError, match="at 2, 3 steps"):
        wtaflow.best_setting(tmp_path, model)
    assert wtaflow.best_setting(tmp_path, model, steps=2)["steps"] == 2


def test_feature_energy_ranking_avoids_small_sample_bias_of_fd():
    default_scorer = Scorer(
        TensorReference(sample_normal(100, 200)), "auto", None, torch.device("cpu"), World(), True
    )
    scorer = default_scorer.with_ranking(default_scorer.build_feature_energy_ranking())
    assert (default_scorer.ranking.feature_space, scorer.ranking.feature_space) == (None, "data")
    samples = sample_normal(50, 200, seed=1)
    perfect, narrow = (
        scorer.score_samples(lambda _, x=x: [x], 50, None, None) for x in (samples, 0.7 * samples)
    )
    assert narrow.fd < perfect.fd and scorer.estimate_fd_bias(50) > MAX_FD_BIAS
    assert perfect.metric == "energy distance" and abs(perfect.score) < 0.1 * narrow.score


@pytest.mark.parametrize(("metric", "expected_count"), [(None, 1), (lambda x: x.float().mean(), 0)])
def test_evaluate_warns_of_bias_only_if_fd_ranks(images, caplog, metric, expected_count):
    wtaflow.evaluate(images, images, space="fashion", metric=metric, quiet=True)
    assert caplog.text.count("With 21 samples in 128 dimensions") == expected_count


def test_fd_bias_is_small_with_enough_examples():
    scorer = Scorer(
        TensorReference(sample_normal(3000, 20)), "auto", None, torch.device("cpu"), World(), True
    )
    assert scorer.estimate_fd_bias(1000) < 0.1 * MAX_FD_BIAS < scorer.estimate_fd_bias(30)
