"""diffusers' DDPM, DDIM and DiT pipelines as models."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASSES, has_same_weights, sample_normal
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tiny_diffusion import build_dit_pipeline, build_unet, diffusers, edit_json

import wtaflow
from wtaflow import WtaflowError

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def create_generator():
    """Return a generator that gives a pipeline the same noise as `normal`."""
    return torch.Generator().manual_seed(0)


def assert_same_images(actual, expected):
    assert np.abs(actual.permute(0, 2, 3, 1).numpy() - 255 * expected).max() < 0.6 and expected.std() > 0.05


@pytest.fixture
def ddpm(tmp_path):
    diffusers.DDPMPipeline(build_unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path / "ddpm")
    return tmp_path / "ddpm"


@pytest.mark.parametrize("time_embedding", ["positional", "learned"])
def test_ddim_pipeline_matches_diffusers(tmp_path, time_embedding):
    network = build_unet(time_embedding_type=time_embedding, num_train_timesteps=1000)
    scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    (pipeline := diffusers.DDIMPipeline(network, scheduler)).save_pretrained(
        tmp_path, safe_serialization=False
    )
    expected = pipeline(2, create_generator(), num_inference_steps=4, output_type="np").images
    model = wtaflow.load(tmp_path)
    assert model.code_dim == 0 and not model.training
    for each in (model, wtaflow.wrap(pipeline)):
        assert_same_images(wtaflow.sample(each, noise=sample_normal(2, 1, 8, 8), steps=4), expected)


def test_dit_pipeline_matches_diffusers_from_directory_and_hub(tmp_path, hub_cache):
    pipeline = build_dit_pipeline()
    expected = pipeline([1, 0], 3.0, create_generator(), 4, output_type="np").images
    snapshot = hub_cache("someone/dit")
    for source, directory in ((tmp_path / "dit", tmp_path / "dit"), ("someone/dit", snapshot)):
        pipeline.save_pretrained(directory)
        edit_json(directory / "model_index.json", id2label={"0": "tench, Tinca tinca", "1": "goldfish"})
        # The class names of the released DiT.
        edit_json(directory / "model_index.json", transformer=["diffusers", "Transformer2DModel"])
        edit_json(directory / "transformer/config.json", _class_name="Transformer2DModel")
        wtaflow.load(source).save(tmp_path / "model", overwrite=True)
        model = wtaflow.load(tmp_path / "model")
        assert model.class_names[:2] == ("tench/Tinca tinca", "goldfish") and model.image_format.size == 8
        actual = wtaflow.sample(model, labels=[1, 0], noise=sample_normal(2, 4, 4, 4), steps=4, guidance=2)
        assert_same_images(actual, expected)


def test_dit_trains_on_images_without_internal_label_dropout(train, tmp_path):
    build_dit_pipeline(classes=3).save_pretrained(tmp_path / "dit")
    edit_json(tmp_path / "dit/model_index.json", id2label=dict(enumerate(CLASSES)))
    trained = train(init=tmp_path / "dit", steps=2, candidates=2)
    assert has_same_weights(trained, wtaflow.load(tmp_path / "run"))
    arguments = sample_normal(32, 4, 4, 4), 0.5, torch.arange(32) % 3
    assert torch.equal(trained.train().velocity(*arguments), trained.eval().velocity(*arguments))


def test_cli_trains_pipeline_and_samples_run(run_cli, ddpm, images, tmp_path):
    np.save(
        tmp_path / "images.npy", images.read_batch(np.arange(21), wtaflow.ImageFormat(size=8, channels=1))
    )
    for steps in (1, 2):  # The second call resumes.
        run_cli(f"train --init ddpm --data images.npy --out run --steps {steps} --batch-size 4 --pool 8")
    run_cli("sample run --out grid.png --count 2 --steps 2")
    assert wtaflow.load(tmp_path / "run").flow == wtaflow.load(ddpm).flow


@pytest.mark.parametrize("component_name", ["vqvae", "autoencoder"])
def test_pipeline_latents_are_not_returned_as_images(component_name):
    autoencoder = diffusers.VQModel(block_out_channels=[8], norm_num_groups=2, num_vq_embeddings=4)
    network = build_unet(in_channels=3, out_channels=3)
    pipeline = diffusers.LDMPipeline(None, network, diffusers.DDIMScheduler(clip_sample=False))
    pipeline.register_modules(**{component_name: autoencoder})
    model = wtaflow.wrap(pipeline)
    samples = wtaflow.sample(model, count=2, steps=2)
    assert model.image_format is None
    assert (samples.dtype, samples.shape) == (torch.float32, (2, 3, 8, 8))


def test_load_refuses_pipeline_with_unused_autoencoder(ddpm):
    edit_json(ddpm / "model_index.json", vqvae=["diffusers", "VQModel"])
    with pytest.raises(WtaflowError, match=r"components \['vqvae'\]"):
        wtaflow.load(ddpm)
    edit_json(ddpm / "model_index.json", _class_name="LDMPipeline")
    with pytest.raises(WtaflowError, match="is a LDMPipeline"):
        wtaflow.load(ddpm)


def test_wrap_requires_flow_for_bare_network():
    for network in (build_unet(), build_dit_pipeline(classes=3).transformer):
        with pytest.raises(WtaflowError, match="scheduler, give that as flow"):
            wtaflow.wrap(network)


def test_unet_variance_channels_are_dropped():
    scheduler = diffusers.DDPMScheduler(prediction_type="sample", clip_sample=False)
    model = wtaflow.wrap(network := build_unet(out_channels=2), scheduler)
    expected = network(noise := sample_normal(2, 1, 8, 8), 999).sample[:, :1]
    torch.testing.assert_close(wtaflow.sample(model, noise=noise, steps=1, decode=False), expected)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_load_runs_no_code_from_pipeline_directory(ddpm, tmp_path):
    (ddpm / WEIGHTS).unlink()
    torch.save({"conv_in.weight": Payload(tmp_path / "ran")}, (ddpm / WEIGHTS).with_suffix(".bin"))
    with pytest.raises(WtaflowError, match="cannot be loaded"):
        wtaflow.load(ddpm)
    (ddpm / "unet/mine.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    edit_json(ddpm / "model_index.json", unet=["mine", "UNet2DModel"])
    with pytest.raises(WtaflowError, match="not diffusers' own"):
        wtaflow.load(ddpm)
    assert not (tmp_path / "ran").exists()


def test_unsupported_or_damaged_pipeline_is_refused(ddpm):
    with pytest.raises(WtaflowError, match="takes no module"):
        wtaflow.load(ddpm, module=build_unet())
    save_file(dict(list(load_file(ddpm / WEIGHTS).items())[1:]), ddpm / "less.safetensors")
    (ddpm / "less.safetensors").replace(ddpm / WEIGHTS)
    with pytest.raises(WtaflowError, match="lack conv_in"):
        wtaflow.load(ddpm)
    edit_json(ddpm / "model_index.json", _class_name="StableDiffusionPipeline")
    with pytest.raises(WtaflowError, match="use adapt"):
        wtaflow.load(ddpm)
    (ddpm / "model_index.json").write_text("{")
    with pytest.raises(WtaflowError, match="not a JSON object"):
        wtaflow.load(ddpm)


@pytest.fixture
def cifar_repository(monkeypatch):
    """The released CIFAR-10 pipeline's Hub id. Its files are cached, and the Hub's client is then offline."""
    repository = "google/ddpm-cifar10-32"
    names = ("config.json", "model_index.json", "scheduler_config.json", Path(WEIGHTS).name)
    for name in names:
        try:
            hf_hub_download(repository, name)
        except Exception as error:  # Only the Hub's client runs here, and its errors share no other base.
            pytest.skip(f"{name} cannot be fetched from {repository}: {error!r}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository


@torch.no_grad()
def test_released_cifar_model_matches_ddim_and_one_step_prediction_correlates(cifar_repository):
    model = wtaflow.load(cifar_repository)
    scheduler = diffusers.DDIMScheduler(clip_sample=True)
    x = noise = sample_normal(2, 3, 32, 32)
    scheduler.set_timesteps(4)
    for timestep in scheduler.timesteps:
        x = scheduler.step(model.backbone.module(x, timestep).sample, timestep, x).prev_sample
    samples = wtaflow.sample(model, noise=noise, steps=4, decode=False, precision="fp32")
    torch.testing.assert_close(samples, x, atol=1e-3, rtol=0)
    assert samples.abs().max() < 1.2

    start = model.flow.compute_initial_state(noise, t := model.flow.guess_time)
    guess = start + (1 - t) * model.velocity(start, t)
    assert torch.corrcoef(torch.stack([guess.flatten(), samples.flatten()]))[0, 1] > 0.8
