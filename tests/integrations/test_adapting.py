"""Stable Diffusion 1.5 and XL and Flux 2 Klein, and how every family's captions are encoded."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import read_log, sample_normal
from safetensors.torch import load_file, save_file

import wtaflow
from wtaflow import WtaflowError
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.specs import TEXT_KEY, TIME_IDS_KEY, get_network_spec

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
tiny = pytest.importorskip("tiny_pipelines")

CPU = torch.device("cpu")
SMALL_IMAGE_OPTIONS = {"height": 8, "width": 8, "output_type": "latent"}
SHORT_PROMPT_OPTIONS = {"klein": {"max_sequence_length": 8}}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd15", {"trains": "all", "selection": "balanced", "pool": 4, "candidates": 1}),
        ("sd15", {"sites": "modulation"}),
        ("sdxl", {}),
        ("klein", {"learning_rate": 2e-3}),
    ],
)
def test_adapter_trains_saves_reloads_and_generates(family, options, captioned_directory, tmp_path):
    pipeline = tiny.build_pipeline(family)
    call = SMALL_IMAGE_OPTIONS | SHORT_PROMPT_OPTIONS.get(family, {})
    stock = tiny.generate_images(pipeline, family, **call)
    adapter = wtaflow.adapt(pipeline, captioned_directory, tmp_path / "out", **tiny.TRAINING | options)
    assert read_log(tmp_path / "out/run")[-1]["loss"] > 0
    assert wtaflow.load(adapter, module=pipelines.get_network(pipeline)).code_dim == 8
    attachment = wtaflow.attach(pipeline, adapter, code_scale=20)
    coded = tiny.generate_images(pipeline, family, **call)
    torch.testing.assert_close(
        tiny.generate_images(pipeline, family, (1,), **call)[0], coded[1], atol=1e-3, rtol=1e-3
    )
    attachment.code_scale = 0
    uncoded = tiny.generate_images(pipeline, family, **call)
    assert not torch.allclose(coded, uncoded, atol=1e-4) and not torch.allclose(uncoded, stock, atol=1e-4)
    wtaflow.detach(pipeline)
    assert torch.equal(tiny.generate_images(pipeline, family, **call), stock)
    if "trains" not in options:  # Stock diffusers finds the LoRA in the adapter's directory.
        pipeline.load_lora_weights(adapter)
        torch.testing.assert_close(
            tiny.generate_images(pipeline, family, **call), uncoded, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_sampler_and_latents_match_pipeline_ddim(family, monkeypatch):
    pipeline = tiny.build_pipeline(family)
    noise = sample_normal(1, 4, 4, 8)
    decoded = []
    pipeline.scheduler = diffusers.DDIMScheduler(**tiny.BETAS, clip_sample=False, set_alpha_to_one=False)
    conditions = {name: rows[None] for name, rows in pipelines.encode_caption(pipeline, "a cat", CPU).items()}
    model = wtaflow.wrap(pipeline, example=(noise, conditions))
    actual = wtaflow.sample(model, labels=conditions, noise=noise, steps=3, solver="euler", precision="fp32")

    decode = pipeline.vae.decode
    sizes = {"original_size": (32, 64), "target_size": (32, 64)}
    monkeypatch.setattr(pipeline.vae, "decode", lambda z, **kwargs: decoded.append(z) or decode(z, **kwargs))
    call = {"height": 8, "width": 16, "num_inference_steps": 3} | (sizes if family == "sdxl" else {})
    pipeline("a cat", latents=noise, **call, **tiny.UNGUIDED[family])
    posterior = SimpleNamespace(latent_dist=SimpleNamespace(mode=lambda: decoded[0]))
    monkeypatch.setattr(pipeline.vae, "encode", lambda _: posterior)
    torch.testing.assert_close(
        get_network_spec(pipeline.unet).encode(pipeline.vae, noise), actual, atol=1e-3, rtol=1e-3
    )


def test_distilled_klein_trains_codes_only(captioned_directory, tmp_path):
    pipeline = tiny.build_pipeline("klein", is_distilled=True)
    adapter = wtaflow.adapt(pipeline, captioned_directory, tmp_path / "out", **tiny.TRAINING | {"steps": 1})
    assert json.loads((adapter / "config.json").read_text())["backbone"]["trains"] == "codes"
    assert json.loads((tmp_path / "out/run/run.json").read_text())["recipe"]["label_dropout"] == 0
    assert wtaflow.wrap(pipeline).backbone.config.trains == "codes"
    assert [path.name for path in adapter.glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("family", ["sana", "sd3", "sd15", "sdxl", "klein"])
def test_dropped_caption_matches_unconditional_embedding(family):
    pipeline = tiny.build_pipeline(family)
    embeddings = []
    pipelines.get_network(pipeline).register_forward_pre_hook(
        lambda _, __, kwargs: embeddings.extend(kwargs[TEXT_KEY]), with_kwargs=True
    )
    tiny.generate_images(pipeline, family, (0,), num_inference_steps=1, output_type="latent")
    positive, negative = embeddings if family == "klein" else reversed(embeddings)
    for caption, expected in (("a cat", positive), (None, negative)):
        torch.testing.assert_close(pipelines.encode_caption(pipeline, caption, CPU)[TEXT_KEY], expected)


def test_sdxl_time_ids_hold_image_size_and_crop(captioned_directory, tmp_path):
    wtaflow.adapt(
        tiny.build_pipeline("sdxl"),
        captioned_directory,
        tmp_path / "out",
        **tiny.TRAINING | {"crop": "square"},
    )
    cached = load_file(next((tmp_path / "out/cache").rglob("00000000.safetensors")))
    assert cached[TIME_IDS_KEY].tolist() == [20, 24, 0, 1, 8, 8]


def test_non_finite_encoding_raises_and_is_not_cached(captioned_directory, tmp_path):
    pipeline = tiny.build_pipeline("sd15")
    out = tmp_path / "out"
    pipeline.text_encoder.get_input_embeddings().weight.data[tiny.WORDS.index("owl")] = torch.inf
    with pytest.raises(WtaflowError, match="the caption 'owl' is not finite"):
        wtaflow.adapt(pipeline, captioned_directory, out, **tiny.TRAINING)
    assert all(
        rows.isfinite().all() for file in out.rglob("*.safetensors") for rows in load_file(file).values()
    )

    (captioned_directory / "3.txt").write_text("a cat")
    for file in out.glob("cache/*/text/*"):  # As an earlier release could leave them.
        save_file({name: rows * torch.inf for name, rows in load_file(file).items()}, file)
    with pytest.raises(WtaflowError, match=r"its caption in .*cache is not finite"):
        wtaflow.adapt(pipeline, captioned_directory, out, **tiny.TRAINING)
