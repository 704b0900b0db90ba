"""The autoencoders, and every family from image files to images."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    DATA,
    REFERENCE_LOAD_OPTIONS,
    assert_matches,
    load_reference_json,
    load_reference_tensors,
    sample_normal,
    write_image_directory,
)

import wtaflow
from wtaflow import WtaflowError
from wtaflow.codecs.codecs import load_codec, to_signed, to_uint8
from wtaflow.codecs.representation import RepresentationAutoencoder, load_decoder, load_dinov3
from wtaflow.core.image_format import ImageFormat
from wtaflow.errors import import_extra
from wtaflow.runtime.randomness import PerExampleRng

CPU = torch.device("cpu")
IO = load_reference_tensors("rae_decoder_tiny_io")


def create_random_images(count, side):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (count, 3, side, side), dtype=np.uint8))


@pytest.mark.parametrize("family", ["rae", "raev2"])
def test_representation_autoencoder_matches_original(autoencoders, family):
    image_format = ImageFormat(size=64, channels=3, codec=family, **autoencoders[family])
    autoencoder = RepresentationAutoencoder(image_format, CPU)
    assert_matches(autoencoder.to_latents(IO["images"]), IO[f"{family}_latent"])
    assert_matches(autoencoder.to_images(IO["z"]), IO[f"{family}_decoded"])
    assert_matches(autoencoder._decoder(IO["tokens"]).logits, IO["logits"])
    decoded = load_codec(image_format, CPU).decode(IO["z"])
    assert (decoded - 255 * IO[f"{family}_decoded"].clamp(0, 1)).abs().max() < 0.51


@pytest.mark.parametrize("name", ["rae_decoder", "raev2_decoder", "dinov3_vitl16"])
def test_full_size_part_requires_original_keys(autoencoders, name):
    meta = torch.device("meta")
    shapes = load_reference_json("rae_decoder_keys")["models"][name]["keys"]
    weights = {key: torch.empty(shape, device=meta) for key, shape in shapes.items()}

    def load_part():
        return (
            load_dinov3(weights, Path(name), meta)
            if "dino" in name
            else load_decoder(weights, Path(name), 16, 16)
        )

    part = load_part()
    if "dino" in name:
        assert part(torch.empty(1, 3, 256, 256, device=meta)).shape == (1, 256, 1024)
    del weights[next(key for key in weights if ".7." in key)]
    with pytest.raises(WtaflowError, match="is missing"):
        load_part()


def test_vae_samples_posterior_with_configured_scale_and_shift(vae):
    codec = load_codec(ImageFormat(size=16, channels=3, codec=vae), CPU)
    images = create_random_images(2, 16)
    posterior = codec.vae.encode(to_signed(images)).latent_dist
    latents = codec.encode(images, PerExampleRng(0, 0, 2))
    assert_matches(
        (latents / 0.5 + 0.25 - posterior.mean) / posterior.std,
        PerExampleRng(0, 0, 2).normal("posterior", 4, 2, 2),
    )
    assert not torch.equal(latents, codec.encode(images, PerExampleRng(0, 2, 2)))
    assert torch.equal(codec.decode(latents), to_uint8(codec.vae.decode(latents / 0.5 + 0.25).sample))


def test_missing_extra_reports_install_command():
    with pytest.raises(WtaflowError, match=r"pip install .*\[rae\]"):
        import_extra("a_package_that_is_absent", "rae")


@pytest.mark.parametrize("family", ["sit", "jit", "rae", "raev2"])
def test_cli_imports_trains_and_samples_each_family(run_cli, tmp_path, autoencoders, vae, family):
    weights = load_reference_tensors(f"{family}_tiny")
    options = dict(REFERENCE_LOAD_OPTIONS[family])
    if family == "sit":
        options |= {"vae": vae, "family": "sit"}
    elif family != "jit":  # The tiny generators have 12 channels, and the tiny autoencoders 32.
        options |= autoencoders[family]
        for name, tensor in weights.items():
            if "embedder.proj.weight" in name:
                weights[name] = 0.1 * sample_normal(len(tensor), 32, 1, 1)
            elif "final_layer.linear" in name:
                weights[name] = 0.1 * sample_normal(32, *tensor.shape[1:])
    torch.save({"ema": weights}, "original.pt")
    write_image_directory(
        tmp_path / "photos", wtaflow.ImageArray(create_random_images(6, 70), np.arange(6) % 2 * 7)
    )

    def sample_images(model, code_scale):
        point = f"--protocol {family} --steps 3 --code-scale {code_scale}"
        run_cli(f"sample {model} --out x.npz --overwrite --count 2 {point}")
        with np.load("x.npz") as archive:
            return archive["arr_0"]

    flags = shlex.join(f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    run_cli(f"import original.pt --out imported {flags}")
    wtaflow.load("imported").add_codes().save("untrained")
    side = 16 if family == "jit" else 64
    assert sample_images("imported", 0).shape == (2, side, side, 3)
    assert np.array_equal(sample_images("untrained", 1), sample_images("imported", 0))
    short = "--steps 4 --batch-size 4 --learning-rate 0.01 --warmup-steps 0 --code-warmup-steps 0 --ema-ramp"
    run_cli(f"train --init imported --data photos --out run --recipe {family} {short}")
    assert not np.array_equal(sample_images("run", 1), sample_images("run", 0))


def test_sampling_without_codec_is_refused(run_cli):
    source = shlex.quote(str(DATA / "rae_tiny.safetensors"))
    assert "makes no images" in run_cli(f"sample {source} --out x", status=1)
