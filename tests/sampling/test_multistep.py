"""The multistep solver with guidance, windows and non-uniform grids."""

from types import SimpleNamespace

import pytest
import torch
from helpers import load_reference, randomize_weights, sample_normal

import wtaflow
from wtaflow.config import SamplingConfig
from wtaflow.sampling.solvers import InitialValueProblem, find_solver

UNDECODED_FP32 = {"decode": False, "precision": "fp32"}


def test_multistep_is_exact_for_linear_velocity_on_nonuniform_grid():
    times = [0, 0.1, 0.15, 0.5, 0.9, 1]
    grid = SimpleNamespace(first_accurate_time=0, get_sampling_times=lambda _: times)
    problem = InitialValueProblem(
        torch.zeros(1), lambda *_: lambda x, t: 0 * x + 2 * t, lambda *_: False, None, grid, SamplingConfig()
    )
    path = torch.cat(list(find_solver("multistep").solve(problem)))
    torch.testing.assert_close(path[1:4] - path[0], torch.tensor(times[2:5]) ** 2 - 0.1**2)


def test_multistep_runs_one_forward_pass_per_step(sit_with_codes):
    calls = []
    sit_with_codes.backbone.register_forward_hook(lambda *_: calls.append(1))
    wtaflow.sample(sit_with_codes, count=1, steps=7, solver="multistep", guidance=1, **UNDECODED_FP32)
    assert len(calls) == 7


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sit", {"guidance": 2, "time_shift": 3}),
        ("sit", {"guidance": 2, "guide": "weak"}),
        ("raev2", {"guidance": 0.5, "guide": "internal"}),
    ],
)
def test_multistep_has_lower_error_than_euler_with_every_guide(family, options):
    model = load_reference(family)
    if family == "raev2":  # Its own floor on 1 − t, and its random weights, make too rough a field.
        randomize_weights(model, deviation=0.1).flow = wtaflow.Flow()
    if options.get("guide") == "weak":
        options = options | {"guide": randomize_weights(load_reference(family), deviation=0.05)}

    def run_solver(solver, steps):
        return wtaflow.sample(model, count=2, solver=solver, steps=steps, **UNDECODED_FP32, **options)

    exact = run_solver("heun", 100)
    assert (run_solver("multistep", 24) - exact).norm() < 0.6 * (run_solver("euler", 24) - exact).norm()


@pytest.mark.parametrize(
    "options",
    [
        {"guidance": 3, "guidance_window": (0.2, 0.3)},
        {"guidance": 3, "guidance_window": (0.1, 0.5), "window_rule": "open"},
        {"guidance": 3, "guidance_window": (0.25, 0.4), "window_rule": "step-start"},
        {"internal_guidance": 3, "internal_window": (0.2, 0.3)},
        {"resample_codes": True},
    ],
)
def test_multistep_does_not_extrapolate_across_discontinuity(options):
    """Each of these changes the field before both of the middle steps, so all four are Euler's."""
    model = load_reference("raev2").add_codes()
    randomize_weights(model.conditioner)

    def run_solver(solver, **overrides):
        noise = sample_normal(2, *model.backbone.shape)
        return wtaflow.sample(
            model, noise=noise, steps=4, time_shift=1, solver=solver, **UNDECODED_FP32, **overrides
        )

    assert torch.equal(run_solver("multistep", **options), run_solver("euler", **options))
    assert not torch.equal(run_solver("multistep"), run_solver("euler"))
