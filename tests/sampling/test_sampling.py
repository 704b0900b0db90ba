"""Solvers, guidance and codes at sampling."""

import copy
import math

import pytest
import torch
from helpers import assert_matches, load_reference_tensors, randomize_weights, sample_normal

import wtaflow
from wtaflow import WtaflowError, sample
from wtaflow.config import SamplingConfig
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.sampler import SamplerInputs, iterate_trajectory
from wtaflow.sampling.solvers import InitialValueProblem, find_solver

IO = load_reference_tensors("sit_tiny_io")
NOISE = IO["sample_noise"]
LABELS = IO["sample_y"]
CODE = sample_normal(3, 8)
NATIVE_CFG = {"guidance": 1.5, "guided_channels": 3}


def run_sampler(model, **options):
    return sample(
        model, **{"labels": LABELS, "noise": NOISE, "decode": False, "precision": "fp32", **options}
    )


def record_network_calls(model):
    calls = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    return calls


@pytest.fixture
def recorded_sde_noise(monkeypatch):
    monkeypatch.setattr(PerExampleRng, "normal", lambda *_, step: IO["sde_noises"][step])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ode_euler", {"steps": 5}),
        ("ode_euler_cfg", {"steps": 5, **NATIVE_CFG}),
        ("ode_euler_49", {"steps": 49}),
        ("ode_euler_50", {}),
        ("sde_euler", {"steps": 6, "solver": "sde"}),
        ("sde_euler_cfg", {"steps": 6, "solver": "sde", **NATIVE_CFG}),
        ("sde_euler_alt", {"steps": 6, "solver": "sde", "sde_diffusion": 0.5, "sde_last_step": 0.1}),
    ],
)
def test_final_states_match_reference_implementation(sit, recorded_sde_noise, name, options):
    assert_matches(run_sampler(sit, **options), IO[name])


def test_sde_trajectory_matches_reference_implementation(sit, recorded_sde_noise):
    path = iterate_trajectory(
        sit,
        "cfg",
        SamplerInputs(PerExampleRng(0, 0, 3), LABELS, NOISE),
        SamplingConfig(steps=6, solver="sde"),
    )
    assert_matches(torch.stack(list(path)), IO["sde_euler_path"])


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2), ("multistep", 2)])
@pytest.mark.parametrize("shift", [1, 3])
def test_solver_converges_at_expected_order(solver, order, shift):
    def compute_error(steps):
        calls = []
        start = torch.ones(1).double()

        def compute_velocity(x, t):
            calls.append(t)
            return 2 * t * x

        problem = InitialValueProblem(
            start,
            lambda *_: compute_velocity,
            lambda *_: False,
            None,
            wtaflow.Flow(shift=shift),
            SamplingConfig(steps=steps),
        )
        *_, end = find_solver(solver).solve(problem)
        assert len(calls) == find_solver(solver).count_evaluations(steps)
        return abs(end.item() - math.e)

    assert compute_error(200) / compute_error(400) == pytest.approx(2**order, rel=0.05)


@pytest.mark.parametrize(("solver", "expected"), [("euler", 10), ("heun", 19), ("sde", 10)])
def test_unguided_solver_makes_expected_network_calls(sit, solver, expected):
    calls = record_network_calls(sit)
    run_sampler(sit, steps=10, solver=solver)
    assert len(calls) == expected


def test_cfg_shares_the_code_and_scale_and_guides_all_channels(sit_with_codes):
    v, v_null = (
        sit_with_codes.velocity(NOISE, 0, labels, CODE, -1.25) for labels in (LABELS, torch.full((3,), 10))
    )
    actual = run_sampler(sit_with_codes, steps=1, code=CODE, code_scale=-1.25, guidance=1.5, guide="cfg")
    assert_matches(actual, NOISE + v + 1.5 * (v - v_null))


@pytest.mark.parametrize(("shares_code", "guide_scale"), [(False, 0), (True, -0.5)])
def test_autoguidance_keeps_the_label_and_shares_the_code_only_if_enabled(
    sit_with_codes, shares_code, guide_scale
):
    guide = randomize_weights(copy.deepcopy(sit_with_codes), seed=1)
    v = sit_with_codes.velocity(NOISE, 0, LABELS, CODE, -0.5)
    v_guide = guide.velocity(NOISE, 0, LABELS, CODE, guide_scale)
    actual = run_sampler(
        sit_with_codes,
        steps=1,
        code=CODE,
        code_scale=-0.5,
        guidance=2,
        guide=guide,
        guide_shares_code=shares_code,
    )
    assert_matches(actual, NOISE + v + 2 * (v - v_guide))


def test_guide_runs_only_inside_closed_window(sit):
    guide = copy.deepcopy(sit)
    calls = record_network_calls(guide)
    run_sampler(sit, steps=10, guidance=0, guide=guide)
    run_sampler(sit, steps=10, guidance=1, guide=guide, guidance_window=(0.1, 0.3))
    assert [t[0].item() for _, t, _, _ in calls] == pytest.approx([0.1, 0.2, 0.3])


@pytest.mark.parametrize(("resample", "pattern"), [(False, [0, 0, 0, 0, 0]), (True, [0, 0, 2, 2, 4])])
def test_resample_codes_draws_one_code_per_step(sit_with_codes, resample, pattern):
    calls = record_network_calls(sit_with_codes)
    run_sampler(sit_with_codes, steps=3, solver="heun", resample_codes=resample, batch_size=3)
    offsets = [call[3]["head"].tolist() for call in calls]
    assert [offsets.index(offset) for offset in offsets] == pattern
    assert offsets[0][0] != offsets[0][1]


def test_zero_code_scale_matches_base_model(sit_with_codes):
    assert_matches(run_sampler(sit_with_codes, steps=5, code_scale=0), IO["ode_euler"])


@pytest.mark.parametrize("options", [{}, {"solver": "sde", "resample_codes": True}])
def test_sample_does_not_depend_on_batch_size_or_count(sit_with_codes, options):
    def draw_samples(**overrides):
        return sample(sit_with_codes, steps=3, decode=False, precision="fp32", **options, **overrides)

    assert_matches(draw_samples(count=7, batch_size=2)[:5], draw_samples(count=5))
    assert not torch.allclose(draw_samples(count=5, seed=1), draw_samples(count=5), atol=0.1)


def test_decode_returns_uint8(small_model):
    x = sample(small_model, count=4, steps=2, decode=False)
    assert torch.equal(sample(small_model, count=4, steps=2), (127.5 * x + 128).clamp(0, 255).to(torch.uint8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1, "solver": "sde"}, "at least 2 steps"),
        ({"solver": "rk4"}, "solver must be one of"),
        ({"guidance": math.nan}, "finite"),
        ({"guidance_window": (0.8, 0.2)}, "after its end"),
        ({"guidance": 1, "guide": "internal"}, "no early head"),
        ({"labels": [0, 1, 11]}, "0 to 9"),
        ({"count": 4}, "disagree"),
        ({"noise": sample_normal(3, 4, 4, 4)}, r"\(4, 8, 8\)"),
        ({"cfg_scale": 2}, "no setting 'cfg_scale'"),
    ],
)
def test_invalid_arguments_raise(sit, options, message):
    with pytest.raises(WtaflowError, match=message):
        run_sampler(sit, **options)


def test_incompatible_guide_raises(sit_with_codes, small_model):
    with pytest.raises(WtaflowError, match="guide works on"):
        run_sampler(sit_with_codes, guidance=1, guide=small_model)
    plain = copy.deepcopy(sit_with_codes)
    plain.conditioner = None
    with pytest.raises(WtaflowError, match="needs codes"):
        run_sampler(sit_with_codes, guidance=1, guide=plain, guide_shares_code=True)
