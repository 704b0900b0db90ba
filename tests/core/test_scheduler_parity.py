"""Default sampling against diffusers' own schedulers, on the configs of released models."""

import inspect

import pytest
import torch
from helpers import sample_normal
from torch import nn

import wtaflow
from wtaflow import WtaflowError
from wtaflow.objectives import matching
from wtaflow.objectives.batch import build_batch
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.export_formats import get_export_format

diffusers = pytest.importorskip("diffusers")

NOISE = sample_normal(4, 2, 3)
SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
# Released configs carry fields of other classes, which their own class does not read.
SD |= {"set_alpha_to_one": False, "skip_prk_steps": True, "clip_sample": False}
SDXL = SD | {"timestep_spacing": "leading", "interpolation_type": "linear", "sample_max_value": 1.0}
LEROBOT = {"num_train_timesteps": 100, "beta_schedule": "squaredcos_cap_v2", "clip_sample": True}
THRESHOLDING = {"thresholding": True, "dynamic_thresholding_ratio": 0.7, "sample_max_value": 1.5}
ZERO_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "prediction_type": "v_prediction"}
CONFIGS = {
    "ddpm": ("DDPM", {"variance_type": "fixed_large"}),
    "lerobot": ("DDPM", LEROBOT),
    "lerobot-ddim": ("DDIM", LEROBOT | {"clip_sample_range": 0.5}),
    "lerobot-sample": ("DDIM", LEROBOT | {"prediction_type": "sample"}),
    "ddim-thresholding": ("DDIM", THRESHOLDING),
    "ddim-linspace": ("DDIM", {"timestep_spacing": "linspace"}),
    "ddim-zero-snr": ("DDIM", SD | ZERO_SNR),
    "sd-1.5": ("PNDM", SD),
    "pndm-v": ("PNDM", SD | {"prediction_type": "v_prediction"}),
    "sd-2.1-v": ("DDIM", SD | {"prediction_type": "v_prediction"}),
    "sdxl": ("EulerDiscrete", SDXL),
    "sd-turbo": ("EulerDiscrete", SDXL | {"timestep_spacing": "trailing"}),
    "euler": ("EulerDiscrete", {"clip_sample": True, "final_sigmas_type": "sigma_min"}),
    "euler-karras": ("EulerDiscrete", SDXL | {"use_karras_sigmas": True}),
    "euler-zero-snr": ("EulerDiscrete", SD | ZERO_SNR),
    "dpm++": ("DPMSolverMultistep", SD),
    "dpm++-leading": ("DPMSolverMultistep", SDXL | {"final_sigmas_type": "sigma_min"}),
    "dpm++-karras": ("DPMSolverMultistep", SD | {"use_karras_sigmas": True}),
    "dpm++-first-order": ("DPMSolverMultistep", THRESHOLDING | {"solver_order": 1}),
    "dpm++-cosine": (
        "DPMSolverMultistep",
        THRESHOLDING | {"beta_schedule": "squaredcos_cap_v2", "lambda_min_clipped": -5.1},
    ),
    "edm-dpm++": ("EDMDPMSolverMultistep", THRESHOLDING),
}


class Denoiser(nn.Module):
    """A smooth function of the state and the timestep, whose predicted data leaves [-1, 1]."""

    def __init__(self):
        super().__init__()
        self.site = nn.Linear(3, 3)
        self.site.weight.data = 0.5 * sample_normal(3, 3, seed=1)
        self.site.bias.data = sample_normal(3, seed=2)

    def forward(self, x, t):
        return 0.7 * x + 0.3 * (self.site(x) + (t / 7).sin()[:, None, None]).tanh()


def create_scheduler(class_name, config):
    return getattr(diffusers, f"{class_name}Scheduler").from_config(config)


def wrap_denoiser(scheduler):
    return wtaflow.wrap(Denoiser(), scheduler, "site", example=NOISE)


@torch.no_grad()
def run_scheduler(scheduler, steps):
    scheduler.set_timesteps(steps)
    x = NOISE * scheduler.init_noise_sigma
    network = Denoiser()
    for t in scheduler.timesteps:
        output = network(scheduler.scale_model_input(x, t), t.float().expand(len(x)))
        x = scheduler.step(output, t, x).prev_sample
    return x


@torch.no_grad()
def run_ddim(scheduler, timesteps):
    """Run diffusers' DDIM step on `timesteps`, with the noise levels and clipping of `scheduler`."""
    own_fields = inspect.signature(type(scheduler)).parameters
    config = {name: scheduler.config[name] for name in own_fields} | {"set_alpha_to_one": True}
    ddim = diffusers.DDIMScheduler.from_config({"clip_sample": False} | config)
    x = NOISE
    network = Denoiser()
    for t, t_next in zip(timesteps, [*timesteps[1:], -1], strict=True):
        ddim.num_inference_steps = 1
        ddim.register_to_config(num_train_timesteps=t - t_next)  # Their quotient is its stride.
        x = ddim.step(network(x, torch.full((len(x),), float(t))), t, x).prev_sample
    return x


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 5e-4 * expected.norm()


@pytest.mark.parametrize("name", CONFIGS)
def test_default_sampling_matches_the_scheduler(name):
    scheduler = create_scheduler(*CONFIGS[name])
    model = wrap_denoiser(scheduler)
    assert wrap_denoiser(scheduler.config).flow == model.flow
    if isinstance(scheduler, diffusers.DDPMScheduler):  # DDIM is its deterministic form.
        scheduler = diffusers.DDIMScheduler.from_config(scheduler.config)
    for steps in (1, 2, 3, 4, 7, 10, 20, 50, 64, 100):
        samples = wtaflow.sample(model, noise=NOISE, steps=steps)
        flow = model.flow.adjust_for_steps(steps, NOISE[0].numel())
        if flow == model.flow:
            assert_near(samples, run_scheduler(scheduler, steps))
        else:  # The start was moved, and the steps are DDIM's from there.
            assert steps <= 2
            samples = wtaflow.sample(model, noise=NOISE, steps=steps, solver="euler")
            assert_near(samples, run_ddim(scheduler, flow.timesteps(steps)))


def test_shift_terminal_stretches_a_flow_models_grid():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, shift_terminal=0.02)
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])  # As the pipelines that use the field do
    times = torch.tensor(wrap_denoiser(scheduler).flow.get_sampling_times(4))
    torch.testing.assert_close(1 - times, scheduler.sigmas)


@pytest.mark.parametrize("solver", ["euler", "multistep", "heun", "sde", "dpm", "plms"])
def test_every_solver_clips_its_predictions(solver):
    model = wrap_denoiser(create_scheduler("DDPM", LEROBOT | {"timestep_spacing": "trailing"}))
    states = []
    model.backbone.module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    assert wtaflow.sample(model, noise=NOISE, steps=10, solver=solver).abs().max() <= 1
    assert torch.stack(states).abs().max() < 5  # Unclipped, the second state is in the hundreds.
    assert model.velocity(NOISE, model.flow.get_sampling_times(10)[0]).abs().max() > 100


def test_matching_compares_examples_with_clipped_predictions():
    model = wrap_denoiser(create_scheduler("DDPM", LEROBOT))
    batch = build_batch(
        model, torch.zeros_like(NOISE), None, PerExampleRng(0, 0, 4), candidates=0, label_dropout=0
    )
    with torch.no_grad():
        assignment = matching.start_matching(model, batch, torch.zeros(4).long().numpy(), 4)()
    assert 0 < assignment.initial_distance <= NOISE.numel()  # From 0 to values in [-1, 1], squared


@pytest.mark.parametrize(
    ("name", "suffix"), [("lerobot", ".pt2"), ("sd-1.5", ".pt2"), ("dpm++-cosine", ".onnx")]
)
def test_export_matches_scheduler(name, suffix, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    class_name, config = CONFIGS[name]
    path = wtaflow.export(
        wrap_denoiser(create_scheduler(class_name, config)), tmp_path / f"x{suffix}", steps=3
    )
    samples = get_export_format(path).read(path)(NOISE, torch.zeros(4, 8))
    assert_near(samples, run_scheduler(create_scheduler(class_name.replace("DDPM", "DDIM"), config), 3))


def test_default_steps_fit_a_short_schedule():
    scheduler = diffusers.DDIMScheduler(num_train_timesteps=20, beta_schedule="squaredcos_cap_v2")
    assert_near(wtaflow.sample(wrap_denoiser(scheduler), noise=NOISE), run_scheduler(scheduler, 20))


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("EulerDiscrete", {"use_beta_sigmas": True}),
        ("EulerDiscrete", {"use_exponential_sigmas": True}),
        ("EulerDiscrete", {"interpolation_type": "log_linear"}),
        ("EulerDiscrete", {"timestep_type": "continuous"}),
        ("EulerDiscrete", {"sigma_max": 9.0, "use_karras_sigmas": True}),
        ("DPMSolverMultistep", {"use_lu_lambdas": True}),
        ("DPMSolverMultistep", {"use_karras_sigmas": True, "beta_schedule": "squaredcos_cap_v2"}),
        ("DPMSolverMultistep", {"lambda_min_clipped": -3.0, "timestep_spacing": "trailing"}),
        ("DPMSolverMultistep", {"prediction_type": "epsilon", "use_flow_sigmas": True}),
        ("FlowMatchEulerDiscrete", {"invert_sigmas": True}),
        ("FlowMatchEulerDiscrete", {"use_karras_sigmas": True}),
        ("DDIM", {"snr_shift_scale": 3.0}),
    ],
)
def test_unsupported_scheduler_field_raises_with_its_name(class_name, config):
    with pytest.raises(WtaflowError, match=next(iter(config))):
        wrap_denoiser({"_class_name": f"{class_name}Scheduler"} | config)


@pytest.mark.parametrize("class_name", ["DDIMInverse", "DPMSolverMultistepInverse", "CogVideoXDDIM", "LCM"])
def test_unknown_scheduler_class_raises_with_its_name(class_name):
    with pytest.raises(WtaflowError, match=f"{class_name}Scheduler"):
        wrap_denoiser(create_scheduler(class_name, {}))


class CustomStep(diffusers.DDIMScheduler):
    def step(self, *args):
        return super().step(*args, eta=1.0)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (diffusers.UniPCMultistepScheduler(), "UniPCMultistepScheduler"),
        (diffusers.DPMSolverMultistepScheduler(solver_order=3), "solver_order=3"),
        (diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"), "algorithm_type"),
        (diffusers.PNDMScheduler(), "skip_prk_steps=False"),
        (diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "stochastic_sampling=True"),
        (CustomStep(), "CustomStep.step"),
    ],
)
def test_unsupported_algorithm_requires_explicit_solver(scheduler, message):
    model = wrap_denoiser(scheduler)
    with pytest.raises(WtaflowError, match=message):
        wtaflow.sample(model, noise=NOISE, steps=4)
    assert wtaflow.sample(model, noise=NOISE, steps=4, solver="euler").isfinite().all()


def test_scheduler_fields_round_trip_through_save(tmp_path):
    model = wrap_denoiser(create_scheduler(*CONFIGS["dpm++-cosine"]))
    model.save(tmp_path)
    assert wtaflow.load(tmp_path, module=Denoiser()).flow == model.flow
