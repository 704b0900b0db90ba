"""Fingerprints change with content and not with location, and version-1 fingerprints still match."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from helpers import DATA
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.config import AdapterConfig
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.examples import ImageExamples
from wtaflow.data.images import Subset
from wtaflow.data.sources import open_images
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.integrations.diffusers.captioned_examples import CaptionedExamples, is_cache_directory
from wtaflow.migrations.image_fingerprints import compute_examples_fingerprint, compute_images_fingerprint
from wtaflow.migrations.sweep_fingerprints import compute_reference_fingerprint
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng

GRAYSCALE = ImageFormat(size=8, channels=1)
SQUARE_CROP_SETTINGS = AdapterConfig(image_size=16, crop="square"), wtaflow.Recipe(steps=1, label_dropout=0)
VERSION_1_FINGERPRINTS = json.loads((DATA / "version-1/data/fingerprints.json").read_text())


@pytest.fixture
def version_1_data(tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.data.preparation.SHARD_SIZE", 4)
    return shutil.copytree(DATA / "version-1/data", tmp_path / "stored")


@pytest.fixture
def pipeline():
    return pytest.importorskip("tiny_pipelines").build_pipeline("sd3")


def encode_bmp(pixels):
    """A BMP file's size does not depend on its pixel values."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "bmp")
    return buffer.getvalue()


def write_source(kind, directory, pixels):
    directory.mkdir(exist_ok=True)
    files = {f"{index:03d}.bmp": encode_bmp(image) for index, image in enumerate(pixels)}
    if kind in ("directory", "list"):
        for name, content in files.items():
            (directory / name).write_bytes(content)
        (directory / "list.csv").write_text("\n".join(["file", *files]))
        return directory if kind == "directory" else directory / "list.csv"
    if kind == "tar":
        with tarfile.open(directory / "0.tar", "w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    elif kind == "parquet":
        table = pytest.importorskip("pyarrow").table({"image": list(files.values())})
        pytest.importorskip("pyarrow.parquet").write_table(table, directory / "0.parquet")
    elif kind == "shards":
        shutil.rmtree(directory)
        wtaflow.prepare(pixels, directory, quiet=True)
    elif kind == "dataset":
        return [Image.fromarray(image) for image in pixels]
    else:
        (np.save if kind == "npy" else np.savez)(directory / f"images.{kind}", pixels)
        return directory / f"images.{kind}"
    return directory


@pytest.mark.parametrize("kind", ["directory", "list", "tar", "parquet", "npy", "npz", "shards", "dataset"])
def test_fingerprint_depends_on_pixels_not_location(kind, tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (210, 4, 4), dtype=np.uint8)
    results = {
        open_images(write_source(kind, tmp_path / name, pixels)).compute_fingerprint()
        for name in ("here", "there")
    }
    assert len(results) == 1
    for index in 2 * rng.integers(105, size=3) + 1:  # Version 1 read only the even ones.
        pixels[index, 2, 2] ^= 1
        results.add(open_images(write_source(kind, tmp_path / "here", pixels)).compute_fingerprint())
    assert len(results) == 4


def test_prepare_rejects_resume_after_source_edit(image_directory, images, tmp_path):
    wtaflow.prepare(image_directory, tmp_path / "shards", quiet=True)
    images.load_image(1).save(image_directory / "cat/0000.png")
    with pytest.raises(WtaflowError, match="differs in its source"):
        wtaflow.prepare(image_directory, tmp_path / "shards", quiet=True)


@pytest.mark.parametrize("name", ["folder", "list.jsonl", "images.tar", "images.parquet", "images.npz"])
def test_version_1_fingerprints_match_for_files(version_1_data, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    examples = ImageExamples(open_images(version_1_data / name), None, GRAYSCALE)
    assert compute_examples_fingerprint(examples) == VERSION_1_FINGERPRINTS[name]


def test_version_1_fingerprints_match_for_other_sources(version_1_data):
    source = open_images(version_1_data / "folder")
    assert compute_images_fingerprint(Subset(source, np.array([1, 4]))) == VERSION_1_FINGERPRINTS["subset"]
    dataset = open_images([source.load_image(i) for i in range(6)])
    assert compute_images_fingerprint(dataset) == VERSION_1_FINGERPRINTS["data set"]
    reference = ImageReference(version_1_data / "folder")
    assert compute_reference_fingerprint(reference, GRAYSCALE) == VERSION_1_FINGERPRINTS["reference"]
    demo = open_images("demo")
    assert demo.compute_fingerprint() == compute_images_fingerprint(demo) == VERSION_1_FINGERPRINTS["demo"]


@pytest.mark.parametrize("name", ["list.jsonl", "images.tar", "images.parquet"])
def test_version_1_fingerprints_match_for_captioned_examples(version_1_data, pipeline, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    examples = CaptionedExamples(
        open_images(version_1_data / name), pipeline, *SQUARE_CROP_SETTINGS, version_1_data / "cache"
    )
    assert compute_examples_fingerprint(examples) == VERSION_1_FINGERPRINTS[f"captioned {name}"]


def test_version_1_prepare_resumes_with_same_size_and_fingerprint(version_1_data):
    first = version_1_data / "unfinished-shards/shard-00000.npy"
    mtime = first.stat().st_mtime_ns
    source = open_images(version_1_data / "folder")
    for _ in range(2):
        shards = open_images(wtaflow.prepare(version_1_data / "folder", first.parent, quiet=True))
        assert (
            shards.compute_fingerprint()
            == compute_images_fingerprint(shards)
            == VERSION_1_FINGERPRINTS["unfinished-shards"]
        )
    assert first.stat().st_mtime_ns == mtime
    assert np.array_equal(
        shards.read_rows(np.arange(6)), source.read_batch(np.arange(6), ImageFormat(size=6, channels=1))
    )


def test_stale_version_1_shards_are_rewritten_or_rejected(version_1_data):
    out = version_1_data / "unfinished-shards"
    manifest = (out / "shards.json").read_bytes()
    stale = 255 - np.load(out / "shard-00000.npy")
    np.save(out / "shard-00000.npy", stale)
    shards = open_images(wtaflow.prepare(version_1_data / "folder", out, quiet=True))
    assert np.array_equal(shards.read_rows(np.arange(4)), 255 - stale)
    assert shards.compute_fingerprint() != VERSION_1_FINGERPRINTS["unfinished-shards"]

    (out / "shards.json").write_bytes(manifest)  # Runs may depend on finished shards.
    np.save(out / "shard-00000.npy", stale)
    with pytest.raises(WtaflowError, match="does not hold the images"):
        wtaflow.prepare(version_1_data / "folder", out, quiet=True)
    assert open_images(out).compute_fingerprint() == VERSION_1_FINGERPRINTS["unfinished-shards"]
    assert np.array_equal(np.load(out / "shard-00000.npy"), stale)


def test_shards_identify_local_vae_by_digest(vae, images, tmp_path):
    first = shutil.copytree(vae, tmp_path / "first")
    shards = wtaflow.prepare(images, tmp_path / "shards", image_size=16, codec=str(first), quiet=True)
    moved = first.rename(tmp_path / "moved")
    open_images(shards).check_format(ImageFormat(size=16, channels=3, codec=str(moved)))
    wtaflow.prepare(images, shards, image_size=16, codec=str(moved), quiet=True)
    weights = next(moved.rename(first).glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80?")
    with pytest.raises(WtaflowError, match="has changed since"):
        open_images(shards).check_format(ImageFormat(size=16, channels=3, codec=str(first)))


def test_latent_cache_is_invalidated_by_image_or_vae_change(version_1_data, pipeline):
    def load_latents():
        examples = CaptionedExamples(
            open_images(version_1_data / "list.jsonl"),
            pipeline,
            *SQUARE_CROP_SETTINGS,
            version_1_data / "cache",
        )
        examples.fill_cache(torch.device("cpu"), World(), quiet=True)
        return examples.load_batch(PerExampleRng(0, 0, 6))[0]

    results = [load_latents()]
    assert torch.equal(load_latents(), results[0]) and is_cache_directory(version_1_data / "cache")
    Image.new("L", (8, 8)).save(version_1_data / "folder/cat/1.png")
    results.append(load_latents())
    pipeline.vae.register_to_config(scaling_factor=7.0)
    results.append(load_latents())
    pipeline.vae.encoder.conv_in.weight.data[-1] += 1
    results.append(load_latents())
    assert len(torch.stack(results).unique(dim=0)) == 4


def test_foreign_cache_directory_is_rejected(version_1_data, pipeline):
    (version_1_data / "cache/v1").mkdir(parents=True)
    (version_1_data / "cache/cache.json").write_text("{}")
    with pytest.raises(WtaflowError, match="no cache that wtaflow wrote"):
        CaptionedExamples(
            open_images(version_1_data / "list.jsonl"),
            pipeline,
            *SQUARE_CROP_SETTINGS,
            version_1_data / "cache",
        )
    (version_1_data / "cache/cache.json").unlink()
    assert not is_cache_directory(version_1_data / "cache")
    (version_1_data / "cache/v1/latents").mkdir()
    assert is_cache_directory(version_1_data / "cache")
