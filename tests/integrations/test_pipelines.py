"""diffusers' networks and pipelines: wrapping, post-training, and adapters on stock pipelines."""

import copy
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CAPTIONS, has_same_weights, randomize_weights, read_log, sample_normal

import wtaflow
from wtaflow import WtaflowError
from wtaflow.runtime.randomness import use_seed
from wtaflow.storage.tensor_files import read_tensors
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.specs import DIFFUSERS_NETWORKS, DIFFUSERS_PIPELINES, get_network_spec

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
tiny = pytest.importorskip("tiny_pipelines")

CPU = torch.device("cpu")
SHORT_RUN = {
    "steps": 2,
    "batch_size": 3,
    "candidates": 2,
    "image_size": 16,
    "precision": "fp32",
    "device": "cpu",
    "quiet": True,
}
HIGH_LEARNING_RATE_RUN = SHORT_RUN | {
    "learning_rate": 3e-3,
    "code_rate_factor": 1,
    "warmup_steps": 0,
    "cooldown": 0,
}
every_family = pytest.mark.parametrize("family", ["sd3", "flux", "flux2", "sana", "qwen"])
"""test_adapting.py has Stable Diffusion 1.5 and XL, and Klein."""


def encode_conditions(pipeline, count, caption="a cat"):
    encoded = pipelines.encode_caption(pipeline, caption, CPU)
    return {name: values.expand(count, *values.shape) for name, values in encoded.items()}


def save_random_adapter(family, directory, **options):
    model = wtaflow.wrap(tiny.build_pipeline(family).transformer, **{"trains": "codes"} | options)
    randomize_weights(model.conditioner)
    model.save(directory)
    return directory


@every_family
def test_sampler_and_latents_match_pipeline(family, monkeypatch):
    """The time's direction and scale, the shift, the packing, the prompt and the VAE's scaling."""
    pipeline = tiny.build_pipeline(family)
    steps = 50 if family == "flux2" else 3
    decoded = []
    shape = pipelines.get_latent_shape(pipeline, 32)
    spec = get_network_spec(pipeline.transformer)
    noise = sample_normal(1, *shape)
    conditions = encode_conditions(pipeline, 1)
    model = wtaflow.wrap(pipeline, example=(noise, conditions))
    actual = wtaflow.sample(model, labels=conditions, noise=noise, steps=steps, precision="fp32")

    decode = pipeline.vae.decode
    monkeypatch.setattr(pipeline.vae, "decode", lambda z, **kwargs: decoded.append(z) or decode(z, **kwargs))
    latents = noise.flatten(2).mT if family in ("flux", "qwen") else noise
    sigmas = np.linspace(1, 1 / steps, steps).tolist()
    pipeline(
        prompt="a cat",
        latents=latents,
        sigmas=sigmas,
        num_inference_steps=steps,
        **tiny.SIZE,
        **tiny.UNGUIDED[family],
    )
    posterior = SimpleNamespace(latent=decoded[0], latent_dist=SimpleNamespace(mode=lambda: decoded[0]))
    monkeypatch.setattr(pipeline.vae, "encode", lambda _: posterior)
    torch.testing.assert_close(spec.encode(pipeline.vae, noise), actual, atol=2e-4, rtol=1e-4)


@every_family
@pytest.mark.parametrize("trains", ["codes", "lora", "all"])
def test_pipeline_trains_saves_reloads_and_generates(family, trains, captioned_directory, tmp_path):
    pipeline = tiny.build_pipeline(family)
    stock = tiny.generate_images(pipeline, family)
    before = copy.deepcopy(pipeline.transformer)
    adapter = wtaflow.adapt(
        pipeline, captioned_directory, tmp_path / "out", trains=trains, lora_rank=2, **HIGH_LEARNING_RATE_RUN
    )
    assert read_log(tmp_path / "out/run")[-1]["spread"] > 0
    kinds = {
        "lora" if "lora_" in name else name.split(".")[0]
        for name in read_tensors(adapter / "model.safetensors")
    }
    assert kinds == {"conditioner"} | {"codes": set(), "lora": {"lora"}, "all": {"backbone"}}[trains]

    attachment = wtaflow.attach(pipeline, adapter)
    coded = tiny.generate_images(pipeline, family)
    assert torch.equal(coded, tiny.generate_images(pipeline, family)) and not torch.equal(coded, stock)
    attachment.code_scale = 0
    uncoded = tiny.generate_images(pipeline, family)
    assert torch.equal(uncoded, stock) == (trains == "codes")
    wtaflow.detach(pipeline)
    assert torch.equal(tiny.generate_images(pipeline, family), stock) and has_same_weights(
        pipeline.transformer, before
    )
    assert all(weight.requires_grad for weight in pipeline.transformer.parameters())
    if trains == "lora":  # Stock diffusers finds the LoRA in the adapter's directory.
        pipeline.load_lora_weights(adapter)
        torch.testing.assert_close(tiny.generate_images(pipeline, family), uncoded)


@every_family
@pytest.mark.parametrize("trains", ["codes", "lora"])
def test_untrained_adapter_reproduces_stock_images(family, trains, tmp_path):
    wtaflow.wrap(tiny.build_pipeline(family).transformer, trains=trains).save(tmp_path)
    pipeline = tiny.build_pipeline(family)
    stock = tiny.generate_images(pipeline, family)
    wtaflow.attach(pipeline, tmp_path, code_scale=-2)
    assert torch.equal(tiny.generate_images(pipeline, family), stock)


@every_family
def test_image_code_is_independent_of_batch_and_guidance_branch(family, tmp_path):
    pipeline = tiny.build_pipeline(family)
    seen = []
    attachment = wtaflow.attach(pipeline, save_random_adapter(family, tmp_path))
    site = get_network_spec(pipeline.transformer).time_site
    pipeline.transformer.get_submodule(site).register_forward_hook(
        lambda *call: seen.extend(call[2].split(2))
    )
    pipeline.transformer.get_submodule(site).register_forward_hook(
        lambda *call: seen.extend(call[2].split(2)), prepend=True
    )
    extra = {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 1} if family == "sd3" else {}
    pair = tiny.generate_images(pipeline, family, (5, 6), **extra)
    assert len(seen) == {"flux2": 4, "sd3": 10}.get(family, 8)
    offsets = attachment._conditioner(attachment.codes[:2])[site]
    width = 2 if family in ("sd3", "sana") else 1  # Pairs of rows in each call, but for SD3's last.
    for start in range(0, len(seen), 2 * width):
        call = seen[start : start + 2 * width]
        for plain, coded in zip(call[: len(call) // 2], call[len(call) // 2 :], strict=True):
            torch.testing.assert_close(coded - plain, offsets)
    assert not torch.allclose(*offsets)
    torch.testing.assert_close(
        tiny.generate_images(pipeline, family, (6,), **extra)[0], pair[1], atol=1e-4, rtol=0
    )


@every_family
@pytest.mark.parametrize("selection", ["exact", "quantized", "screened"])
def test_activation_checkpointing_preserves_gradients(family, selection):
    pipeline = tiny.build_pipeline(family)
    sites = "modulation" if get_network_spec(pipeline.transformer).modulation_sites else None
    model = wtaflow.wrap(pipeline.transformer, sites=sites, trains="all")
    randomize_weights(model.conditioner, deviation=0.1)
    conditions = {
        name: values[:, :4] if "encoder" in name else values
        for name, values in encode_conditions(pipeline, 2).items()
    }

    def compute_gradients():
        generator = torch.Generator().manual_seed(0)
        selector = wtaflow.Selector(selection)
        batches = (sample_normal(2, model.backbone.shape[0], 4, 4, seed=seed) for seed in (0, 1))
        # Two passes before one backward: each must be recomputed with its own codes.
        losses = [
            wtaflow.wta_loss(model, batch, conditions, 3, selection=selector, generator=generator)
            for batch in batches
        ]
        return torch.autograd.grad(sum(losses), list(model.parameters()), allow_unused=True)

    plain = compute_gradients()
    pipeline.transformer.enable_gradient_checkpointing()
    torch.testing.assert_close(compute_gradients(), plain, atol=0, rtol=0)
    assert plain[-1].any() and not model.backbone.injector.offsets


def test_tiny_pipelines_cover_all_specs():
    built = [tiny.build_pipeline(family) for family in tiny.BUILDERS]
    assert {type(pipeline).__name__ for pipeline in built} == DIFFUSERS_PIPELINES.keys()
    tested = {type(pipelines.get_network(pipeline)).__name__ for pipeline in built}
    assert tested | {"UNet2DModel", "DiTTransformer2DModel"} == DIFFUSERS_NETWORKS.keys()
    with pytest.raises(WtaflowError, match="share one modulation"):
        wtaflow.wrap(tiny.build_pipeline("sana").transformer, sites="modulation")


@pytest.mark.parametrize(("family", "trains"), [("flux", "codes"), ("flux2", "codes"), ("sd3", "lora")])
def test_distilled_network_trains_codes_only_by_default(family, trains, captioned_directory, tmp_path):
    adapter = wtaflow.adapt(tiny.build_pipeline(family), captioned_directory, tmp_path / "out", **SHORT_RUN)
    assert json.loads((adapter / "config.json").read_text())["backbone"]["trains"] == trains
    dropout = json.loads((tmp_path / "out/run/run.json").read_text())["recipe"]["label_dropout"]
    assert dropout == (0 if trains == "codes" else 0.1)


def test_bfloat16_base_has_float32_trainable_weights(captioned_directory, tmp_path):
    pipeline = tiny.build_pipeline("qwen").to(torch.bfloat16)
    adapter = wtaflow.adapt(pipeline, captioned_directory, tmp_path / "out", **HIGH_LEARNING_RATE_RUN)
    for file in (
        adapter / "model.safetensors",
        tmp_path / "out/run/checkpoints/step-00000002/state.safetensors",
    ):
        assert {weight.dtype for weight in read_tensors(file).values()} == {torch.float32}
    assert {weight.dtype for weight in pipeline.transformer.parameters()} == {torch.bfloat16}
    stock = tiny.generate_images(pipeline, "qwen")
    wrapped = wtaflow.wrap(copy.deepcopy(pipeline.transformer), trains="lora")
    assert all((weight.dtype == torch.float32) == weight.requires_grad for weight in wrapped.parameters())
    wtaflow.attach(pipeline, adapter)
    assert not torch.equal(tiny.generate_images(pipeline, "qwen"), stock)


def test_embeddings_are_cached_and_resume_is_exact(captioned_directory, tmp_path, monkeypatch):
    pipeline = tiny.build_pipeline("qwen")
    encoded = []
    encode = pipelines.encode_caption
    monkeypatch.setattr(pipelines, "encode_caption", lambda *args: encoded.append(args[1]) or encode(*args))
    wtaflow.adapt(pipeline, captioned_directory, tmp_path / "out", **HIGH_LEARNING_RATE_RUN)
    (tmp_path / "out/adapter/README.md").write_text("My own card")
    resumed = wtaflow.adapt(
        pipeline, captioned_directory, tmp_path / "out", **HIGH_LEARNING_RATE_RUN | {"steps": 4}
    )
    assert Counter(encoded) == Counter({None, *CAPTIONS})
    assert (resumed / "README.md").read_text() == "My own card"
    whole = wtaflow.adapt(
        pipeline, captioned_directory, tmp_path / "whole", **HIGH_LEARNING_RATE_RUN | {"steps": 4}
    )
    assert has_same_weights(
        *(wtaflow.load(directory, module=pipeline.transformer) for directory in (resumed, whole))
    )
    (captioned_directory / "0.txt").write_text("a owl")
    with pytest.raises(WtaflowError, match=r"holds another .* data"):
        wtaflow.adapt(
            pipeline, captioned_directory, tmp_path / "out", **HIGH_LEARNING_RATE_RUN | {"steps": 5}
        )
    (captioned_directory / "0.txt").unlink()
    with pytest.raises(WtaflowError, match=r"'0\.png' .* has no \.txt"):
        wtaflow.adapt(pipeline, captioned_directory, tmp_path / "other", **HIGH_LEARNING_RATE_RUN)


def test_adapter_keeps_user_lora_active(tmp_path):
    pipeline = tiny.build_pipeline("sd3")
    config = peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False)
    plain = tiny.generate_images(pipeline, "sd3")
    pipeline.transformer.add_adapter(config, "style")
    styled = tiny.generate_images(pipeline, "sd3")
    wtaflow.attach(pipeline, save_random_adapter("sd3", tmp_path, trains="lora"), code_scale=0)
    assert torch.equal(tiny.generate_images(pipeline, "sd3"), styled) and not torch.equal(styled, plain)
    wtaflow.detach(pipeline)
    assert torch.equal(tiny.generate_images(pipeline, "sd3"), styled)
    assert pipeline.transformer.active_adapters() == ["style"]


def test_cli_adapts_pushes_and_reports_diversity(run_cli, captioned_directory, tmp_path, hub):
    tiny.build_pipeline("sd3").save_pretrained(tmp_path / "base")
    run_cli("adapt base --data captioned --out mine --steps 2 --learning-rate 0.01 --sites modulation")
    files = {path.name: path.read_bytes() for path in (tmp_path / "mine/adapter").iterdir()}
    assert b"StableDiffusion3Pipeline" in files["README.md"]
    assert not any(
        secret in content for content in files.values() for secret in (bytes(tmp_path), b"on the roof")
    )

    run_cli("push mine/adapter me/model")
    assert hub.is_private
    assert sorted(hub.files) == [
        "README.md",
        "config.json",
        "model.safetensors",
        "pytorch_lora_weights.safetensors",
    ]
    assert not any(bytes(tmp_path) in content for content in hub.files.values())

    line = "diversity base --adapter me/model --prompts 'a <b>cat' owl --out seen --count 3"
    printed = run_cli(f"{line} --steps 2 --space fashion --code-scales 0 1")
    means = json.loads((tmp_path / "seen/diversity.json").read_text())["mean"]
    assert len(set(means.values())) == 3 and f"stock: {means['stock']:.3f}" in printed
    assert "a &lt;b&gt;cat" in (tmp_path / "seen/report.html").read_text()
    assert "already exists" in run_cli(line, status=1)
    assert "no captions" in run_cli("adapt base --data demo --out other", status=1)
    assert "multiple of 4" in run_cli("adapt base --data captioned --out other --image-size 18", status=1)
    assert "needs its SD3Transformer2DModel" in run_cli("sample mine/adapter --out x.png", status=1)


def test_second_pipeline_on_same_network_gets_new_codes(tmp_path):
    pipeline = tiny.build_pipeline("sana")
    wtaflow.attach(pipeline, save_random_adapter("sana", tmp_path))
    scheduler = diffusers.DPMSolverMultistepScheduler(
        use_flow_sigmas=True, flow_shift=3, prediction_type="flow_prediction"
    )
    other = type(pipeline)(**pipeline.components | {"scheduler": scheduler})
    second = [tiny.generate_images(other, "sana", (seed,)) for seed in (0, 1)][1]
    wtaflow.attach(other, tmp_path)
    assert torch.equal(tiny.generate_images(other, "sana", (1,)), second)
    wtaflow.detach(pipeline)
    assert wtaflow.wrap(other).flow.shift == 3


def test_attach_rejects_adapter_of_other_network(tmp_path):
    with pytest.raises(WtaflowError, match="not an adapter for FluxTransformer2DModel"):
        wtaflow.attach(tiny.build_pipeline("flux"), save_random_adapter("sd3", tmp_path))
    with pytest.raises(WtaflowError, match="it is a sit model"):
        wtaflow.attach(tiny.build_pipeline("flux"), "demo")


def build_unet(**options):
    with use_seed(0):
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        return diffusers.UNet2DModel(
            8, 1, 1, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks, **options
        )


@pytest.mark.parametrize("sites", [None, "modulation"])
def test_unet_trains_on_images_and_reloads_without_module(train, run_cli, tmp_path, sites):
    model = wtaflow.wrap(
        build_unet(num_class_embeds=4, dropout=0.2), diffusers.DDPMScheduler(), sites, null=3
    )
    options = {"init": model, "steps": 3, "learning_rate": 1e-2}
    trained = train(**options, activation_checkpointing=True, preview_every=3)
    assert has_same_weights(trained, wtaflow.load(tmp_path / "run"))
    assert has_same_weights(trained, train("plain", **options))
    run_cli("sample run --out grid.png --count 3 --steps 2 --guidance 1")
    assert wtaflow.load(tmp_path / "run/pretrained").code_dim == 0


def test_attach_supports_unconditional_unet_pipeline(train, tmp_path):
    pipeline = diffusers.DDPMPipeline(build_unet(), diffusers.FlowMatchEulerDiscreteScheduler())
    wtaflow.wrap(build_unet(), pipeline.scheduler).save(tmp_path / "untrained")
    train(init=wtaflow.wrap(build_unet(), pipeline.scheduler, trains="codes"), learning_rate=1e-2)

    def generate_images():
        return pipeline(2, torch.Generator().manual_seed(0), 2, output_type="np").images

    stock = generate_images()
    wtaflow.attach(pipeline, tmp_path / "untrained")
    assert np.array_equal(generate_images(), stock)
    wtaflow.attach(pipeline, tmp_path / "run")
    assert not np.array_equal(generate_images(), stock)
