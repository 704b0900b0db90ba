"""Diffusion models as flows, against diffusers' schedulers and against data with closed-form solutions."""

from dataclasses import replace

import pytest
import torch
from helpers import randomize_weights, sample_normal
from torch import nn

import wtaflow
from wtaflow import EDM, DiscreteDiffusion, Flow, WtaflowError
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.config.recipes import DISTILL
from wtaflow.data.tensors import TensorExamples
from wtaflow.objectives.batch import BatchLoader, sample_few_step_times
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng

diffusers = pytest.importorskip("diffusers")

NOISE = sample_normal(6, 3)
DATA = sample_normal(6, 3, seed=1)
ALPHAS_CUMPROD = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
ZERO_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
STABLE_DIFFUSION = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    "set_alpha_to_one": False,
}


class Net(nn.Module):
    """It depends strongly on its time, so that a timestep that is off by one shows."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 16)
        self.out = nn.Linear(16, 3)
        self.times = []
        randomize_weights(self, deviation=0.4)

    def forward(self, x, t):
        self.times.append(t)
        return self.out(self.hidden(torch.cat([x, t[:, None].sin()], dim=1)).tanh())


def wrap_network(flow):
    model = wtaflow.wrap(Net(), flow, "hidden", example=DATA)
    model.backbone.module.times.clear()
    return model


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


@torch.no_grad()
def run_scheduler(scheduler, steps):
    scheduler.set_timesteps(steps)
    x = NOISE * scheduler.init_noise_sigma
    net = Net()
    for t in scheduler.timesteps:
        x = scheduler.step(net(scheduler.scale_model_input(x, t), t.float().expand(len(x))), t, x).prev_sample
    return x


@pytest.mark.parametrize(
    ("prediction", "options"),
    [
        (prediction, options)
        for prediction in ("epsilon", "v_prediction", "sample")
        for options in (
            {},
            {"timestep_spacing": "trailing"},
            {"beta_schedule": "squaredcos_cap_v2", "num_train_timesteps": 100},
            STABLE_DIFFUSION,
            ZERO_SNR,
        )
        if (prediction, options) != ("epsilon", ZERO_SNR)
    ],
)
def test_euler_solver_matches_ddim(prediction, options):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False, **options)
    for steps in (3, 4, 10):
        assert_near(
            wtaflow.sample(wrap_network(scheduler), noise=NOISE, steps=steps), run_scheduler(scheduler, steps)
        )


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_network_receives_scheduler_timesteps(spacing):
    scheduler = diffusers.DDIMScheduler(timestep_spacing=spacing)
    for steps in (3, 7, 48):
        wtaflow.sample(model := wrap_network(scheduler.config), count=1, steps=steps)
        scheduler.set_timesteps(steps)
        assert torch.cat(model.backbone.module.times).tolist() == scheduler.timesteps.tolist()[:steps]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prediction_type": "v_prediction", "sigma_data": 1.5},
        {"sigma_schedule": "exponential", "final_sigmas_type": "sigma_min", "sigma_min": 0.1},
    ],
)
def test_euler_solver_matches_edm_scheduler(options):
    scheduler = diffusers.EDMEulerScheduler(**options)
    assert_near(wtaflow.sample(wrap_network(scheduler), noise=NOISE, steps=6), run_scheduler(scheduler, 6))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_loss_is_mse_of_network_output(prediction):
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction)
    timesteps = torch.tensor([0, 1, 300, 650, 998, 999])
    alpha, sigma = (levels[timesteps].double().sqrt() for levels in (ALPHAS_CUMPROD, 1 - ALPHAS_CUMPROD))
    target = {
        "epsilon": NOISE,
        "v_prediction": scheduler.get_velocity(DATA, NOISE, timesteps),
        "sample": DATA,
    }
    expected = (
        Net()(scheduler.add_noise(DATA, NOISE, timesteps), timesteps.float()) - target[prediction]
    ) ** 2
    loss = wtaflow.wta_loss(wrap_network(scheduler), DATA, noise=NOISE, t=(alpha / (alpha + sigma)).float())
    assert_near(loss, expected.mean())


def test_denoiser_uses_edm_loss_and_noise_levels():
    sigma = torch.tensor([0.02, 0.1, 0.5, 1, 4, 20])[:, None]
    weights = (sigma**2 + 0.5**2) / (0.5 * sigma) ** 2
    expected = weights * (Net()(DATA + sigma * NOISE, sigma[:, 0]) - DATA) ** 2
    assert_near(
        wtaflow.wta_loss(wrap_network(EDM()), DATA, noise=NOISE, t=1 / (1 + sigma[:, 0])), expected.mean()
    )
    logs = (
        EDM().to_network_time(EDM().compute_training_times(PerExampleRng(0, 0, 20_000).uniform("time"))).log()
    )
    assert (logs.mean(), logs.std()) == pytest.approx((-1.2, 1.2), abs=0.03)


def test_training_timesteps_are_uniform():
    flow = DiscreteDiffusion(prediction="noise", alphas_cumprod=ALPHAS_CUMPROD)
    timesteps = flow.to_network_time(flow.compute_training_times((torch.arange(2000) + 0.5) / 2000))
    assert timesteps.flip(0).tolist() == torch.arange(1000).repeat_interleave(2).tolist()
    assert flow.to_network_time(flow.compute_training_times(torch.tensor([0.0, 1.0]))).tolist() == [999, 0]


class GaussianNoise(nn.Module):
    """The exact noise predictor for data with mean 1 and deviation 0.5."""

    def __init__(self, flow):
        super().__init__()
        self.is_edm = isinstance(flow, EDM)
        self.site = nn.Linear(1, 1)

    def forward(self, x, t):
        level = ALPHAS_CUMPROD[t.long()][:, None]
        alpha, sigma = (1, t[:, None]) if self.is_edm else (level.sqrt(), (1 - level).sqrt())
        return sigma * (x - alpha) / (0.25 * alpha**2 + sigma**2)


@pytest.mark.parametrize("solver", ["euler", "heun", "multistep", "sde"])
@pytest.mark.parametrize(
    "flow", [DiscreteDiffusion(prediction="noise", alphas_cumprod=ALPHAS_CUMPROD), EDM(prediction="noise")]
)
def test_every_solver_recovers_gaussian_moments(flow, solver):
    model = wtaflow.wrap(GaussianNoise(flow), flow, "site")
    samples = wtaflow.sample(model, noise=sample_normal(16, 500), steps=100, solver=solver)
    assert (samples.mean(), samples.std()) == pytest.approx((1, 0.5), abs=0.03)


@pytest.mark.parametrize("teacher", [diffusers.DDIMScheduler(), EDM()])
def test_student_path_connects_initial_state_and_sample(teacher):
    flow = wrap_network(teacher).flow.build_student_flow()
    first, middle, _ = flow.get_sampling_times(2)
    assert flow.get_sampling_times(1) == [first, 1] and first == pytest.approx(0.11, abs=0.002)
    times = sample_few_step_times(flow, PerExampleRng(0, 0, 1000), 2)
    assert (times == first).sum() > 400 and (times == middle).sum() > 400
    times = sample_few_step_times(flow, PerExampleRng(0, 0, 1000), 4)
    assert all(190 < (times == t).sum() < 260 for t in flow.get_sampling_times(4)[:-1])
    x_t, u_t = flow.interpolate(DATA, flow.compute_paired_noise(NOISE, DATA), torch.full((6,), first))
    assert_near(x_t, flow.compute_initial_state(NOISE, first))
    assert_near(x_t + (1 - first) * u_t, DATA)


def test_few_step_noise_loss_gives_first_step_unit_weight():
    model = wrap_network(wrap_network(diffusers.DDIMScheduler()).flow.replace_start_time(0.11))
    feed = BatchLoader(
        model, TensorExamples(DATA), replace(DISTILL, candidates=0), World(), torch.device("cpu")
    )
    targets = feed.load_batch(PerExampleRng(0, 0, 300)).compute_targets(model.flow)[:200]
    errors = targets.compute_errors(model, targets.u_t + 1)
    is_late = targets.t >= model.flow.guess_time
    assert_near(errors[is_late], torch.ones_like(errors[is_late]))
    assert errors[~is_late].max() < 1 and errors.min() < 0.1  # Near pure noise, errors are magnified.


def test_flows_round_trip_with_distinct_fingerprints(tmp_path):
    discrete = DiscreteDiffusion(prediction="data", alphas_cumprod=ALPHAS_CUMPROD)
    flows = [Flow(prediction="data", logit_normal=(1.2, 1.2)), EDM(), EDM(sigma_data=1.0), discrete]
    flows += [replace(discrete, spacing="trailing"), replace(discrete, alphas_cumprod=ALPHAS_CUMPROD[:-1])]
    fingerprints = []
    for index, flow in enumerate(flows):
        (model := wrap_network(flow)).save(tmp_path / str(index))
        loaded = wtaflow.load(tmp_path / str(index), module=Net())
        assert loaded.flow == flow and compute_model_fingerprint(loaded) == compute_model_fingerprint(model)
        fingerprints.append(compute_model_fingerprint(model))
    assert len(set(fingerprints)) == len(flows)


@pytest.mark.parametrize("name", ["DDPM", "PNDM", "HeunDiscrete", "DPMSolverMultistep", "EulerDiscrete"])
def test_scheduler_and_config_give_same_flow(name):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    flow = wrap_network(scheduler).flow
    assert flow == wrap_network(scheduler.config).flow
    assert list(flow.alphas_cumprod) == scheduler.alphas_cumprod.tolist()


def test_flow_match_scheduler_gives_straight_flow():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    expected = Flow(noise_at=1, time_scale=1000, logit_normal=(0, 1), shift=3)
    assert wrap_network(scheduler).flow == wrap_network(scheduler.config).flow == expected


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Flow(prediction="noise"), "give its scheduler"),
        (lambda: EDM(prediction="velocity"), "must be 'noise' or"),
        (lambda: EDM(sigma_min=100), "above sigma_min"),
        (lambda: DiscreteDiffusion(prediction="v", alphas_cumprod=ALPHAS_CUMPROD.flip(0)), "must fall"),
        (
            lambda: DiscreteDiffusion(prediction="v", alphas_cumprod=ALPHAS_CUMPROD, spacing="even"),
            "spacing must",
        ),
        (lambda: wrap_network(diffusers.DDIMScheduler(**ZERO_SNR)), "must predict v or the data"),
        (lambda: wrap_network(diffusers.ScoreSdeVeScheduler()), "ScoreSdeVeScheduler was trained"),
        (lambda: wrap_network(diffusers.CMStochasticIterativeScheduler()), "does not know"),
        (lambda: wrap_network({"steps": 3}), "config needs one of"),
        (lambda: wrap_network({"beta_schedule": "steep"}), "betas are unknown"),
        (lambda: wrap_network({"shift": 1, "use_dynamic_shifting": True}), "count of tokens"),
        (lambda: wtaflow.sample(wrap_network(EDM()), count=1, time_shift=2), "takes no shift"),
        (
            lambda: wtaflow.sample(wrap_network({"beta_schedule": "linear"}), count=1, steps=1001),
            "at most 1000",
        ),
    ],
)
def test_invalid_flow_arguments_raise(invalid_call, message):
    with pytest.raises(WtaflowError, match=message):
        invalid_call()


@pytest.mark.parametrize(("prediction", "equals_euler"), [("noise", True), ("v", False)])
def test_multistep_does_not_extrapolate_from_noise_predicted_on_pure_noise(prediction, equals_euler):
    model = wrap_network(
        DiscreteDiffusion(prediction=prediction, alphas_cumprod=ALPHAS_CUMPROD, spacing="trailing")
    )
    samples = (wtaflow.sample(model, noise=NOISE, steps=3, solver=name) for name in ("euler", "multistep"))
    assert torch.equal(*samples) == equals_euler


def test_frozen_bfloat16_network_receives_unrounded_timesteps():
    timesteps = []

    def call_network(net, x, t, _):
        timesteps.append(t.long().item())
        return net(x, t.to(x))

    flow = DiscreteDiffusion(prediction="v", alphas_cumprod=ALPHAS_CUMPROD, spacing="trailing")
    model = wtaflow.wrap(Net().bfloat16(), flow, "hidden", call=call_network, trains="codes")
    wtaflow.sample(model, noise=NOISE[:1], steps=2)
    assert timesteps == [999, 499]


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_few_steps_denoise_with_an_imperfect_noise_predictor(spacing, steps, caplog):
    flow = DiscreteDiffusion(prediction="noise", alphas_cumprod=ALPHAS_CUMPROD, spacing=spacing)
    model = wtaflow.wrap(GaussianNoise(flow), flow, "site", call=lambda net, x, t, _: net(x, t) + 0.02)
    samples = wtaflow.sample(model, noise=sample_normal(2000, 2), steps=steps)
    assert samples.mean() == pytest.approx(1, abs=0.25) and samples.std() < 0.5
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "value_count", "expected"),
    [
        ({"prediction": "noise"}, 3072, [[662], [758, 379]]),
        ({"prediction": "noise"}, 16, [[338], [338, 169]]),
        ({"prediction": "noise", "first_timestep": 199}, 16, [[199], [199, 99]]),
        ({"prediction": "noise", "first_timestep": 999, "spacing": "trailing"}, 16, [[999], [999, 499]]),
        ({"prediction": "v"}, 16, [[999], [999, 499]]),
        ({"prediction": "data", "spacing": "linspace"}, 16, [[999], [999, 0]]),
    ],
)
def test_few_step_start_depends_on_prediction_and_example_size(options, value_count, expected):
    flow = DiscreteDiffusion(alphas_cumprod=ALPHAS_CUMPROD, **options)
    assert [flow.adjust_for_steps(steps, value_count).timesteps(steps) for steps in (1, 2)] == expected
    assert flow.adjust_for_steps(3, value_count) == flow
