import shlex

import numpy as np
import pytest
import torch
from helpers import (
    CAPTIONS,
    CLASSES,
    extract_prefixed,
    load_reference,
    load_reference_json,
    load_reference_tensors,
    randomize_weights,
    write_image_directory,
)
from PIL import Image
from safetensors.torch import save_file

import wtaflow
from wtaflow.cli import main
from wtaflow.runtime import eight_bit
from wtaflow.runtime.randomness import use_seed


@pytest.fixture
def sit():
    """The tiny original SiT: every weight is random, so that no output is trivially zero."""
    return load_reference("sit")


@pytest.fixture
def sit_with_codes(sit):
    """The tiny SiT with a code pathway that has an effect."""
    randomize_weights(sit.add_codes().conditioner)
    return sit


@pytest.fixture
def architecture():
    return wtaflow.Architecture(depth=1, width=16, num_heads=2, patch_size=4, image_size=8, channels=1)


@pytest.fixture
def small_model(architecture):
    """A random model of 8 × 8 grey images in three classes."""
    return randomize_weights(wtaflow.create(architecture, CLASSES), deviation=0.1)


@pytest.fixture
def images():
    pixels = np.random.default_rng(0).integers(0, 256, (21, 1, 8, 8), dtype=np.uint8)
    return wtaflow.ImageArray(pixels, np.arange(21) % 3, CLASSES)


@pytest.fixture
def image_directory(images, tmp_path):
    return write_image_directory(tmp_path / "images", images)


@pytest.fixture
def captioned_directory(tmp_path):
    (directory := tmp_path / "captioned").mkdir()
    for index, caption in enumerate(CAPTIONS):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        (directory / [f"{index}.txt", f"{index}.TXT", f"{index}.png.txt"][index % 3]).write_text(
            f"\ufeff{caption}\r\n"
        )
    return directory


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run a command line in `tmp_path`. Returns its stdout, or its stderr if `status` is not 0."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        actual = main(shlex.split(line))
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run_command


@pytest.fixture(scope="session")
def autoencoders(tmp_path_factory):
    """The tiny reference autoencoders, saved as their authors publish the real ones."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    pytest.importorskip("timm")
    directory = tmp_path_factory.mktemp("autoencoders")
    io = load_reference_tensors("rae_decoder_tiny_io")
    torch.save(load_reference_tensors("rae_decoder_tiny"), directory / "decoder.pt")
    torch.save({"mean": None, "var": io["stat_var"]}, directory / "rae.pt")
    torch.save({"mean": io["stat_mean"], "var": io["stat_var"]}, directory / "raev2.pt")
    torch.save(extract_prefixed("dinov3.", io), directory / "dinov3.pth")
    config = transformers.Dinov2WithRegistersConfig(
        **load_reference_json("rae_decoder_tiny")["dinov2_config"]
    )
    config.save_pretrained(directory / "dinov2")
    save_file(extract_prefixed("dinov2.", io), directory / "dinov2/model.safetensors")
    return {
        family: {
            "encoder": str(directory / encoder),
            "decoder": str(directory / "decoder.pt"),
            "statistics": str(directory / f"{family}.pt"),
            "decoder_heads": 4,
        }
        for family, encoder in (("rae", "dinov2"), ("raev2", "dinov3.pth"))
    }


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    """The directory of a tiny VAE with Stable Diffusion's layout, and a shift."""
    diffusers = pytest.importorskip("diffusers")
    directory = tmp_path_factory.mktemp("vae")
    with use_seed(0):
        diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[8] * 4,
            norm_num_groups=2,
            scaling_factor=0.5,
            shift_factor=0.25,
        ).save_pretrained(directory)
    return str(directory)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


@pytest.fixture
def no_report(monkeypatch):
    """For tests of what a sweep measures: rendering the report would dominate their time."""
    monkeypatch.setattr("wtaflow.sweeps.sweeping.report", lambda *_, **__: None)


@pytest.fixture
def fast_int8(monkeypatch):
    """Use the 8-bit kernel, however slow it is on this machine."""
    monkeypatch.setattr(eight_bit, "measure_speedup", lambda *_: 2.0)
    eight_bit.select_kernel.cache_clear()
    yield
    eight_bit.select_kernel.cache_clear()


@pytest.fixture
def train(small_model, images, tmp_path):
    """Train briefly, with the paper's objective unless told otherwise."""

    def run_training(name="run", init=small_model, data=images, **options):
        defaults = {"steps": 6, "batch_size": 8, "precision": "fp32", "device": "cpu", "quiet": True}
        defaults |= {} if "recipe" in options else {"selection": "exact"}
        return wtaflow.train(init, data, tmp_path / name, **(defaults | options))

    return run_training
