"""The rules by which `improve` selects learning rates and winners."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wtaflow.jobs.trials import Trial, search_learning_rate
from wtaflow.sweeps.verdict import VARIANT_NAMES, Findings, Result, Verdict

NOISE = np.random.default_rng(0).normal(size=(2, 50))


def create_verdict(scores, error=1.0, calls=4):
    return Verdict(
        calls, {name: Result(score, error, {}) for name, score in zip(VARIANT_NAMES, scores, strict=False)}
    )


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((79.8, 5.82, 5.59), "continued"),
        ((10, 9, 8), "pretrained"),
        ((10, 10, 5, 4), "post-trained"),
        ((10, 10, 9, 4), "distilled"),
        ((10, 8, 6), "continued"),
    ],
)
def test_tie_selects_the_simpler_model(scores, expected):
    assert create_verdict(scores).best == expected


def test_summary_claims_a_gain_only_if_it_is_significant():
    assert "all that helped" in create_verdict((80, 6, 5)).sentence("fd")
    assert "the gaps are small" in create_verdict((10, 8, 6)).sentence("fd")


@settings(derandomize=True)
@given(st.lists(st.floats(-100, 100), min_size=3, max_size=4), st.floats(0, 10))
def test_winner_is_the_simplest_model_that_is_not_significantly_worse(scores, error):
    verdict = create_verdict(scores, error)
    for name, result in verdict.results.items():
        assert any(other.is_significantly_better(result) for other in verdict.results.values()) == (
            name != verdict.best
        )
        if name == verdict.best:
            break


def test_output_model_has_the_fewest_calls_among_ties(tmp_path):
    verdicts = [
        create_verdict(scores, calls=calls)
        for calls, scores in {2: (40, 40, 20), 4: (9, 9, 5), 8: (4, 4, 4)}.items()
    ]
    findings = Findings("fd", verdicts, {})
    assert [findings.get_model_directory_name(each) for each in verdicts] == [
        "model-2-calls",
        "model",
        "model-8-calls",
    ]
    findings.write_json(tmp_path)
    assert Findings.read_json(tmp_path) == findings


@pytest.mark.parametrize("expected", [1 / 16, 1, 4, 64])
def test_learning_rate_search_finds_the_lowest_loss(expected):
    rate = search_learning_rate(lambda rate: Trial(10 + NOISE[0] + abs(np.log(rate / expected)), 1.0), 1.0)
    assert rate == expected


def test_learning_rate_is_kept_without_a_significant_gain():
    def run_trial(rate):
        return Trial(10 + NOISE[0] if rate == 1 else 9.95 + NOISE[1], 1.0)

    assert search_learning_rate(run_trial, 1.0) == 1


def test_learning_rate_is_lowered_until_the_loss_is_finite():
    def run_trial(rate):
        return Trial(NOISE[0] + (10 if rate < 0.1 else np.nan), 1.0)

    assert search_learning_rate(run_trial, 1.0) == 1 / 16
