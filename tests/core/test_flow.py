"""Flow conventions, and the per-example random number generator."""

import numpy as np
import pytest
import torch
from helpers import sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st

from wtaflow import Flow
from wtaflow.runtime.randomness import PerExampleRng, generate_permutation

fast_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@fast_settings
@given(
    st.sampled_from([0, 1]), st.sampled_from(["velocity", "data"]), st.floats(0.01, 0.3), st.floats(0.5, 2)
)
def test_exact_prediction_has_zero_loss_in_every_convention(noise_at, prediction, floor, noise_scale):
    flow = Flow(noise_at=noise_at, prediction=prediction, floor=floor, noise_scale=noise_scale)
    data = sample_normal(9, 3)
    noise = sample_normal(9, 3, seed=1)
    t = torch.linspace(0, 1, 9)
    x_t, u_t = flow.interpolate(data, noise, t)
    perfect = data if prediction == "data" else (1 - 2 * noise_at) * (data - noise_scale * noise)
    torch.testing.assert_close(flow.to_velocity(perfect, x_t, t), u_t)
    torch.testing.assert_close(x_t[[0, -1]], torch.stack([noise_scale * noise[0], data[-1]]))
    assert flow.to_network_time(t)[0] == noise_at


def test_shift_moves_times_towards_noise():
    assert Flow(shift=3).get_sampling_times(2) == [0, 0.25, 1]
    median = Flow(logit_normal=(-0.8, 0.8)).compute_training_times(torch.tensor([0.5]))
    assert median.item() == pytest.approx(0.31, abs=1e-3)


@fast_settings
@given(
    st.integers(0, 2**63), st.integers(0, 10**12), st.integers(1, 20), st.integers(1, 20), st.integers(1, 11)
)
def test_random_values_are_independent_of_batch_split(seed, start, count, size, width):
    whole = PerExampleRng(seed, start, count)
    assert torch.equal(
        whole.uniform("u", width), torch.cat([part.uniform("u", width) for part in whole.split(size)])
    )
    assert torch.equal(
        whole.normal("n", width), torch.cat([part.normal("n", width) for part in whole.split(size)])
    )


def test_streams_are_independent_with_expected_distributions():
    draws = PerExampleRng(0, 0, 200_000)
    gaussians = [
        draws.normal("a"),
        draws.normal("b"),
        draws.normal("a", step=1),
        PerExampleRng(1, 0, 200_000).normal("a"),
    ]
    torch.testing.assert_close(torch.stack(gaussians).cov(), torch.eye(4), atol=0.015, rtol=0)
    for uniform in (draws.uniform("a"), torch.special.ndtr(gaussians[0])):
        assert uniform.min() > 0 and uniform.max() < 1
        assert (uniform.sort().values - torch.linspace(0, 1, 200_000)).abs().max() < 0.005


def test_permutation_differs_between_epochs():
    first, second = generate_permutation(0, 0, 100), generate_permutation(0, 1, 100)
    assert sorted(first) == sorted(second) == list(range(100))
    assert not np.array_equal(first, second)
