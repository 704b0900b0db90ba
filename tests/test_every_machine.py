"""Each main job on each combination of device and precision, simulated where the hardware is absent.

The cases named "real" need a GPU. benchmarks/gpu.sh runs them.
"""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, NESTED_CONDITIONS, fill_padding, wrap_policy, wrap_robot
from helpers import (
    has_same_weights,
    randomize_weights,
    read_log,
    record_host_waits,
    sample_normal,
    wrap_train_step,
)
from PIL import Image
from simulated_cuda import simulate_cuda

import wtaflow
from wtaflow.codecs import codecs
from wtaflow.data.sources import open_images
from wtaflow.runtime import budgets
from wtaflow.sweeps.rows import read_rows

SELECTIONS = ("exact", "quantized", "screened", "balanced")
NOISE_PREDICTION = wtaflow.DiscreteDiffusion(
    prediction="noise", alphas_cumprod=(1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
)


@dataclass(frozen=True)
class Machine:
    device: str
    has_bfloat16: bool
    capability: tuple[int, int] | None = None
    """The compute capability of a simulated GPU."""

    @property
    def tolerance(self):
        return 0.05 if self.has_bfloat16 else 2e-3


MACHINES = {
    "cpu-float32": Machine("cpu", False),
    "cpu-bfloat16": Machine("cpu", True),
    "simulated-float32": Machine("cuda", False, (7, 5)),
    "simulated-bfloat16": Machine("cuda", True, (9, 0)),
    "real-bfloat16": Machine("cuda", True),
}
CPU_FLOAT32 = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch, fast_int8):
    """Make default settings take the code paths that a large model takes on each machine."""
    machine = MACHINES[request.param]
    if machine.device == "cuda" and not machine.capability and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr("wtaflow.runtime.precision.has_native_bfloat16", lambda _: machine.has_bfloat16)
    for name in ("CPU_BUDGET", "CUDA_BUDGET"):
        monkeypatch.setattr(budgets, name, replace(getattr(budgets, name), min_bfloat16_macs=0))
    with simulate_cuda(machine.capability) if machine.capability else nullcontext():
        yield machine
    codecs._load_cached_codec.cache_clear()  # It may hold simulated tensors.


@pytest.fixture
def runtime(machine):
    return {"device": machine.device, "precision": "auto", "quiet": True}


def assert_near(actual, expected, machine):
    actual, expected = (torch.as_tensor(values).cpu().float() for values in (actual, expected))
    assert (actual - expected).norm() <= machine.tolerance * expected.norm()


def sample_outputs(model):
    return wtaflow.sample(model, count=4, steps=2, decode=False, precision="fp32")


@pytest.mark.parametrize("selection", SELECTIONS)
def test_train_resumes_and_matches_cpu(machine, runtime, train, small_model, tmp_path, selection):
    options = {"selection": selection, "candidates": 3, "batch_size": 32, "cooldown": 0, "min_gain": -9}
    options |= {"steps": 5, "clip_norm": 1, "learning_rate": 1e-3, "code_rate_factor": 10, "pool": 64}
    train("reference", **options | CPU_FLOAT32)
    train(**options | runtime | {"steps": 3})
    resumed = train(**options | runtime)
    uninterrupted = train("uninterrupted", **options | runtime)
    torch.testing.assert_close(sample_outputs(resumed), sample_outputs(uninterrupted), atol=1e-3, rtol=0)
    assert not torch.allclose(sample_outputs(resumed), sample_outputs(small_model), atol=1e-3)
    actual, expected = (read_log(tmp_path / name)[-1] for name in ("uninterrupted", "reference"))
    assert_near(actual["loss"], expected["loss"], machine)
    assert actual.get("fell_back", 0) == 0 and actual["winner_loss"] < actual["mean_loss"]
    assert actual["base_loss"] != expected["base_loss"] or not machine.has_bfloat16


def test_train_writes_previews_and_evaluations_with_gmuon(
    runtime, train, images, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("wtaflow.evaluation.scoring.get_default_space", lambda _: "fashion")
    monitoring = {"preview_every": 2, "evaluate_every": 2, "evaluate_count": 6, "reference": images}
    train(steps=2, optimizer="gmuon", activation_checkpointing=True, **monitoring, **runtime)
    assert "failed" not in caplog.text and math.isfinite(read_log(tmp_path / "run")[-1]["fd"])
    assert np.ptp(Image.open(tmp_path / "run/previews/step-00000002.png")) > 0


@pytest.mark.parametrize("selection", SELECTIONS)
def test_wrapped_module_loss_matches_cpu(machine, runtime, train, tmp_path, selection):
    options = {"data": (ACTIONS, CONDITIONS), "selection": selection, "candidates": 2, "steps": 2, "pool": 16}
    train("reference", init=wrap_policy(), **options | CPU_FLOAT32)
    train(init=wrap_policy(), **options | runtime)
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("run", "reference")), machine)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_padded_nested_conditions_match_cpu(machine, runtime, train, tmp_path, selection):
    options = {
        "data": (fill_padding(torch.nan), NESTED_CONDITIONS),
        "selection": selection,
        "steps": 2,
        "pool": 16,
    }
    train("reference", init=wrap_robot(), candidates=2, **options | CPU_FLOAT32)
    trained = train(init=wrap_robot(), candidates=2, **options | runtime)
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("run", "reference")), machine)
    guided = {"labels": NESTED_CONDITIONS, "steps": 2, "guidance": 1}
    expected = wtaflow.sample(trained, precision="fp32", **guided)
    assert_near(wtaflow.sample(trained.to(machine.device), **guided), expected, machine)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_wta_loss_matches_cpu(machine, sit_with_codes, selection):
    def compute_loss(device, precision):
        data, labels = sample_normal(8, 4, 8, 8).to(device), torch.arange(8, device=device)
        options = {"selection": wtaflow.Selector(selection), "generator": torch.Generator().manual_seed(0)}
        return wtaflow.wta_loss(sit_with_codes.to(device), data, labels, 3, precision=precision, **options)

    expected = compute_loss("cpu", "fp32").detach()
    actual = compute_loss(machine.device, "auto")
    actual.backward()
    assert_near(actual.detach(), expected, machine)
    assert all(weight.grad.any() for weight in sit_with_codes.conditioner.parameters())


@pytest.mark.parametrize("solver", ["euler", "multistep", "heun", "sde"])
def test_sample_matches_cpu(machine, sit_with_codes, solver):
    options = {
        "noise": sample_normal(3, 4, 8, 8),
        "steps": 3,
        "solver": solver,
        "guidance": 1,
        "decode": False,
    }
    expected = wtaflow.sample(sit_with_codes, precision="fp32", **options)
    assert_near(wtaflow.sample(sit_with_codes.to(machine.device), **options), expected, machine)


@pytest.mark.parametrize("name", ["samples", "samples.npz", "grid.png"])
def test_generate_matches_cpu(machine, runtime, small_model, tmp_path, name):
    def generate_pixels(directory, **options):
        path = wtaflow.generate(
            small_model, tmp_path / directory / name, count=5, steps=2, guidance=1, **options
        )
        if name == "grid.png":
            return np.array(Image.open(path))
        return open_images(path).read_batch(np.arange(5), small_model.image_format)

    assert_near(
        generate_pixels("actual", **runtime), generate_pixels("reference", quiet=True, **CPU_FLOAT32), machine
    )


def test_evaluate_and_sweep_match_cpu(
    machine, runtime, small_model, images, image_directory, tmp_path, no_report
):
    randomize_weights(small_model.add_codes().conditioner)
    options = {"space": "fashion", "count": 12, "steps": 2}
    expected = wtaflow.evaluate(small_model, image_directory, quiet=True, **options, **CPU_FLOAT32)
    assert_near(wtaflow.evaluate(small_model, image_directory, **options, **runtime).fd, expected.fd, machine)
    assert wtaflow.evaluate(images, image_directory, space="fashion", **runtime).recall == 1
    rows = wtaflow.sweep(
        small_model,
        image_directory,
        tmp_path / "sweep",
        code_scales=1,
        guidances=(0, 1),
        **options,
        **runtime,
    )
    assert_near(rows[0].fd, expected.fd, machine)
    assert {row.numerics for row in rows} == {"bf16" if machine.has_bfloat16 else "fp32"}


def test_prepared_latents_match_online_encoding(machine, runtime, train, image_directory, vae, tmp_path):
    def prepare_moments(name, device):
        shards = wtaflow.prepare(
            image_directory, tmp_path / name, image_size=16, codec=vae, device=device, quiet=True
        )
        return open_images(shards).read_rows(np.arange(21))

    assert_near(prepare_moments("shards", machine.device), prepare_moments("reference", "cpu"), machine)
    architecture = wtaflow.Architecture(
        depth=1, width=16, num_heads=2, patch_size=1, image_size=16, codec=vae
    )
    for name, data in (("prepared", tmp_path / "shards"), ("online", image_directory)):
        train(name, init=replace(architecture, mirror=True), data=data, steps=2, **runtime)
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("prepared", "online")), machine)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd3", {"trains": "lora"}),
        ("flux", {"trains": "codes", "selection": "screened"}),
        ("sana", {"trains": "all", "selection": "quantized", "chunk_size": 1}),
    ],
)
def test_attach_changes_output_and_detach_restores_it(
    machine, runtime, captioned_directory, tmp_path, family, options
):
    tiny = pytest.importorskip("tiny_pipelines")
    options = options | {"steps": 1, "batch_size": 2, "candidates": 2, "image_size": 16, "warmup_steps": 0}
    options |= {"learning_rate": 1e-3, "code_rate_factor": 10}
    adapter = wtaflow.adapt(
        pipeline := tiny.build_pipeline(family), captioned_directory, tmp_path / "out", **options, **runtime
    )
    pipeline.to(machine.device, torch.bfloat16 if machine.has_bfloat16 else torch.float32)
    call_options = {"seeds": (0,), "num_inference_steps": 1, "output_type": "latent"}
    stock = tiny.generate_images(pipeline, family, **call_options)
    wtaflow.attach(pipeline, adapter, code_scale=20)
    adapted = tiny.generate_images(pipeline, family, **call_options)
    assert adapted.isfinite().all() and not torch.equal(adapted, stock)
    wtaflow.detach(pipeline)
    assert torch.equal(tiny.generate_images(pipeline, family, **call_options), stock)


def test_distill_loss_matches_cpu(machine, runtime, small_model, tmp_path):
    randomize_weights(small_model.add_codes().conditioner)
    options = {
        "steps": 2,
        "batch_size": 4,
        "teacher_steps": 3,
        "guidance": 1,
        "guide": copy.deepcopy(small_model),
    }
    wtaflow.distill(small_model, tmp_path / "reference", quiet=True, **options, **CPU_FLOAT32)
    assert not torch.equal(
        sample_outputs(wtaflow.distill(small_model, tmp_path / "run", **options, **runtime)),
        sample_outputs(small_model),
    )
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("run", "reference")), machine)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_diffusion_training_loss_matches_cpu(machine, runtime, train, small_model, tmp_path, selection):
    small_model.flow = NOISE_PREDICTION
    options = {"selection": selection, "candidates": 2, "steps": 2, "pool": 16}
    train("reference", **options | CPU_FLOAT32)
    train(**options | runtime)
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("run", "reference")), machine)


@pytest.mark.parametrize("flow", [NOISE_PREDICTION, wtaflow.EDM(prediction="raw", scales_inputs=True)])
def test_diffusion_sampling_and_distillation_match_cpu(machine, runtime, small_model, tmp_path, flow):
    small_model.flow = flow
    options = {"steps": 1, "batch_size": 4, "teacher_steps": 3, "guidance": 1}
    wtaflow.distill(small_model, tmp_path / "reference", quiet=True, **options, **CPU_FLOAT32)
    wtaflow.distill(small_model, tmp_path / "run", **options, **runtime)
    assert_near(*(read_log(tmp_path / name)[-1]["loss"] for name in ("run", "reference")), machine)
    options = {"count": 3, "steps": 3, "solver": "heun", "guidance": 1, "decode": False}
    expected = wtaflow.sample(small_model.cpu(), precision="fp32", **options)
    assert_near(wtaflow.sample(small_model.to(machine.device), **options), expected, machine)


def test_improve_scores_match_cpu_evaluation(machine, runtime, small_model, images, tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.jobs.job.report", lambda *_, **__: None)
    monkeypatch.setattr("wtaflow.jobs.job_context.MIN_TEACHER_CALLS", 2)
    monkeypatch.setattr("wtaflow.jobs.planning.MAX_OVERRUN_SECONDS", math.inf)  # Simulation is slow.
    options = {"minutes": 0.01, "calls": 2, "batch_size": 4, "learning_rate": 1e-3, "space": "fashion"}
    result = wtaflow.improve(
        small_model,
        images,
        tmp_path,
        reference=images,
        guide=copy.deepcopy(small_model),
        **options,
        **runtime,
    )
    (verdict,) = result.findings.verdicts
    reevaluated = wtaflow.evaluate(
        result.model, images, space="fashion", count=64, seed=1, quiet=True, **CPU_FLOAT32
    )
    assert len(verdict.results) == 4 and result.model.device.type == "cpu"
    winner = verdict.results[verdict.best]
    (row,) = (row for row in read_rows(tmp_path / "sweep.csv") if row.preview_id == winner.preview_id)
    assert_near(row.fd, reevaluated.fd, machine)
    assert (row.metric, row.score) == ("energy distance", winner.score)  # The images are too few for FD.
    assert row.numerics == ("bf16" if machine.has_bfloat16 else "fp32")


@pytest.mark.parametrize(("capability", "kernel"), [((8, 0), "_int_mm"), ((9, 0), "_scaled_mm")])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_training_step_does_not_synchronize_with_gpu(
    train, monkeypatch, fast_int8, capability, kernel, selection
):
    options = {"selection": selection, "candidates": 3, "batch_size": 32, "min_gain": -9, "clip_norm": 1}
    with simulate_cuda(capability) as gpu:
        waits = record_host_waits(monkeypatch, gpu)
        train(steps=5, device="cuda", precision="bf16", **options)
    assert waits[-2:] == [{}, {}]
    assert bool(waits[1]) == (selection in ("quantized", "screened"))  # Audits synchronise.
    assert bool(gpu.operators[kernel]) == (selection == "quantized")


def test_timestep_lookup_does_not_synchronize_with_gpu():
    with simulate_cuda() as gpu:
        uniform = torch.linspace(0, 1, 5).to("cuda")
        gpu.waits.clear()
        timesteps = NOISE_PREDICTION.to_network_time(NOISE_PREDICTION.compute_training_times(uniform))
        assert not gpu.waits and timesteps.cpu().tolist() == [999, 750, 500, 250, 0]


def test_gpu_skips_step_with_non_finite_gradient(train, monkeypatch):
    def corrupt_last_gradient(trainer, run_step):
        if trainer.global_step == 2:
            trainer.model.backbone.head.out.weight.register_hook(lambda gradient: gradient * torch.nan)
        return run_step()

    wrap_train_step(monkeypatch, corrupt_last_gradient)
    with simulate_cuda():
        runs = (train(str(steps), steps=steps, cooldown=0, device="cuda") for steps in (2, 3))
        assert has_same_weights(*runs)
