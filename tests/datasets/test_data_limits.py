"""Oversized inputs are rejected before memory or disk space is allocated."""

import gzip
import io
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.data import array_files
from wtaflow.data.preprocessing import center_crop
from wtaflow.data.sources import open_images
from wtaflow.evaluation.image_reference import ImageReference

PIXELS = np.zeros((8, 4, 4), np.uint8)


@pytest.fixture(autouse=True)
def memory_limit():
    """On Linux, allow 1 GiB beyond what the process has, so that a missing check fails quickly."""
    if sys.platform != "linux":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def make_npy_bytes(shape, dtype="|u1"):
    np.lib.format.write_array_header_1_0(
        buffer := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue() + bytes(128)


@pytest.mark.parametrize("shape", [(10**6,) * 3, (10**30, 4, 4), (-8, 4, 4), (-1,), (9, 4, 4)])
@pytest.mark.parametrize("name", ["images.npy", "labels.npy"])
def test_oversized_npy_header_is_rejected(tmp_path, name, shape):
    np.save(tmp_path / "images.npy", PIXELS)
    (tmp_path / name).write_bytes(make_npy_bytes(shape))
    with pytest.raises(WtaflowError, match=f"{name} is not a valid"):
        open_images(tmp_path / "images.npy")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("name", ["arr_0", "arr_1", "class_names", "sigma"])
def test_oversized_npz_header_is_rejected(tmp_path, name, method):
    arrays = {"arr_0": make_npy_bytes((8, 4, 4)), "mu": make_npy_bytes((4,))} | {
        name: make_npy_bytes((10**5,) * 3)
    }
    with zipfile.ZipFile(tmp_path / "images.npz", "w", method) as archive:
        for key, content in arrays.items():
            archive.writestr(f"{key}.npy", content)
    with pytest.raises(WtaflowError, match=rf"{name} in .* header claims"):
        ImageReference(tmp_path / "images.npz")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("shape", [(2**32 - 1,) * 3, (9, 4, 4), (7, 4, 4), (8, 0, 0)])
def test_inconsistent_idx_header_is_rejected(tmp_path, suffix, shape):
    content = struct.pack(">4I", 0x803, *shape) + bytes(128)
    (path := tmp_path / f"images-idx3-ubyte{suffix}").write_bytes(
        gzip.compress(content) if suffix else content
    )
    with pytest.raises(WtaflowError, match=r"claims|is empty"):
        open_images(path)


def test_compression_bombs_are_rejected(tmp_path, monkeypatch):
    zeros = gzip.compress(bytes(2**24))
    for shape, cause in (((2**15, 2**8, 2**8), "limit is 200 times"), ((8, 4, 4), "more than its header")):
        (path := tmp_path / "idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, *shape)) + zeros * 128
        )
        with pytest.raises(WtaflowError, match=cause):
            open_images(path)
    monkeypatch.setattr(array_files, "MAX_UNCHECKED_BYTES", 2**20)
    for arrays in ((np.zeros((2**9, 64, 64), np.uint8),), (PIXELS, np.zeros(2**21, np.uint8))):
        np.savez_compressed(tmp_path / "bomb.npz", *arrays)
        with pytest.raises(WtaflowError, match="limit is 200 times"):
            open_images(tmp_path / "bomb.npz")


@pytest.mark.parametrize("shape", [(8, 0, 0), (8, 5, 0), (2, 1, 2_000_000)])
def test_empty_or_extremely_thin_arrays_are_rejected(tmp_path, shape):
    pixels = np.zeros(shape, np.uint8)
    np.save(tmp_path / "images.npy", pixels)
    np.savez(tmp_path / "images.npz", pixels)
    for source in (pixels, list(pixels), tmp_path / "images.npy", tmp_path / "images.npz"):
        with pytest.raises(WtaflowError, match="An image may have from 1 to"):
            wtaflow.prepare(source, tmp_path / "shards", quiet=True)
    assert not (tmp_path / "shards").exists()


def test_thin_image_is_rejected_or_cropped_within_memory_limit(image_directory, tmp_path):
    Image.new("L", (1, 2_000_000)).save(image_directory / "cat/strip.png")
    with pytest.raises(WtaflowError, match=r"strip\.png is 1 × 2,000,000 pixels"):
        wtaflow.prepare(image_directory, tmp_path / "shards", quiet=True)
    assert (
        len(open_images(wtaflow.prepare(image_directory, tmp_path / "shards", skip_damaged=True, quiet=True)))
        == 21
    )
    strip = Image.new("L", (1, 1000))
    strip.paste(200, (0, 490, 1, 510))
    assert (center_crop(strip, 1024, 3) == 200).all()


@pytest.mark.parametrize(
    "options",
    [{"image_size": 100_000}, {"image_size": 0}, {"channels": 2}, {"device": "cuda:99"}, {"codec": "rae"}],
)
def test_prepare_validates_options_before_writing(images, tmp_path, options):
    with pytest.raises(WtaflowError):
        wtaflow.prepare(images, tmp_path / "shards", **options)
    assert not (tmp_path / "shards").exists()


def test_prepare_ignores_manifest_without_shards(image_directory, tmp_path):
    (image_directory / "cat/empty.png").touch()
    with pytest.raises(WtaflowError, match="cannot be read"):
        wtaflow.prepare(image_directory, tmp_path / "shards", image_size=64, quiet=True)
    (image_directory / "cat/empty.png").unlink()
    assert open_images(wtaflow.prepare(image_directory, tmp_path / "shards", quiet=True)).format.size == 8


def test_prepare_preserves_foreign_manifest(images, tmp_path):
    (tmp_path / "shards.json").write_text('{"shards": 3}')
    with pytest.raises(WtaflowError, match="that wtaflow wrote"):
        wtaflow.prepare(images, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"shards": 3}']
