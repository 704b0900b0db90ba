"""Codes derived from the caller's noise, and thread safety of sampling."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import randomize_weights, sample_normal
from scipy import stats

import wtaflow
from wtaflow.runtime.randomness import KeyedRng, compute_content_keys

FAST_OPTIONS = {"steps": 2, "decode": False, "precision": "fp32"}


def record_codes(model, noise, **options):
    codes = []
    with model.conditioner.register_forward_pre_hook(lambda _, inputs: codes.append(inputs[0])):
        wtaflow.sample(model, noise=noise, **FAST_OPTIONS | options)
    return torch.cat(codes)


def test_codes_derived_from_noise_do_not_depend_on_batching(sit_with_codes):
    noise = sample_normal(5, 4, 8, 8)
    batch_codes = record_codes(sit_with_codes, noise, batch_size=2)
    assert torch.equal(torch.cat([record_codes(sit_with_codes, row[None]) for row in noise]), batch_codes)
    assert len(batch_codes.unique(dim=0)) == 5
    assert not torch.equal(record_codes(sit_with_codes, noise, seed=1), batch_codes)


def test_repeated_noise_in_a_batch_gets_distinct_codes(sit_with_codes):
    assert (
        len(record_codes(sit_with_codes, sample_normal(1, 4, 8, 8).expand(4, -1, -1, -1)).unique(dim=0)) == 4
    )


@pytest.mark.parametrize("width", [1, 50])
def test_codes_are_gaussian_and_uncorrelated_with_noise(width):
    noise = sample_normal(20_000, width)
    codes = KeyedRng(0, 0, len(noise), keys=compute_content_keys(noise)).normal("code", 8)
    assert stats.kstest(codes.flatten(), "norm").pvalue > 0.01
    variables = torch.cat([codes, noise[:, :1], noise[:, :1].abs()], dim=1)
    assert (torch.corrcoef(variables.T) - torch.eye(10)).abs().max() < 0.03


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_sample_is_thread_safe(sit_with_codes, is_wrapped):
    """In different precisions, and from a module that is in training mode, with dropout."""
    model = sit_with_codes
    inputs = {"count": 2}
    if is_wrapped:
        model = wrap_policy()
        inputs = {"labels": CONDITIONS, "noise": ACTIONS}
        randomize_weights(model.conditioner)

    def sample_with_seed(seed):
        return wtaflow.sample(
            model, seed=seed, **inputs, **FAST_OPTIONS | {"precision": ("bf16", "fp32")[seed % 2]}
        )

    expected = [sample_with_seed(seed) for seed in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            torch.testing.assert_close(list(pool.map(sample_with_seed, range(24))), expected, atol=0, rtol=0)
    finally:
        sys.setswitchinterval(interval)
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
