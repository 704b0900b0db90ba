"""Every source of images preserves its pixels and labels, and so do prepared shards."""

import gzip
import io
import json
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from helpers import CLASSES, has_same_weights, write_image_directory
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.examples import ImageExamples
from wtaflow.data.preprocessing import open_image
from wtaflow.data.sources import open_images
from wtaflow.runtime.randomness import PerExampleRng

GRAYSCALE = ImageFormat(size=8, channels=1)
SHORT_TRAINING = {"steps": 3, "batch_size": 8, "precision": "fp32", "quiet": True}


def encode_image(image, kind="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def assert_source_equals(source, images, names=CLASSES):
    opened = open_images(source)
    assert np.array_equal(opened.read_batch(np.arange(len(opened))[::-1], GRAYSCALE), images.pixels[::-1])
    assert [opened.class_names[label] for label in opened.labels] == [names[label] for label in images.labels]
    return opened


@pytest.fixture
def rows(images, image_directory):
    return [
        (f"images/{CLASSES[label]}/{index:04d}.png", CLASSES[label])
        for index, label in enumerate(images.labels)
    ]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label\n", "{},{}\n"),
        ("\ufeffMy images;;\r\n\r\nFile Name;Class;Note\r\n", "{}; {};\r\n;;\r\n"),
        ("LABEL\tPATH\n", "{1}\t{0}\n"),
    ],
)
def test_csv_list_is_loaded(tmp_path, images, rows, header, line):
    text = header + "".join(line.format(file.replace("/", "\\"), label) for file, label in rows)
    (tmp_path / "list.CSV").write_text(text, encoding="utf-8", newline="")
    assert_source_equals(tmp_path / "list.CSV", images)


def test_label_spelling_variants_are_merged(tmp_path, rows):
    def read_class_names(*labels):
        lines = [f"{file};{label}" for (file, _), label in zip(rows, labels, strict=False)]
        (tmp_path / "list.csv").write_text("\n".join(["file;label", *lines]), encoding="utf-8")
        return open_images(tmp_path / "list.csv").class_names

    assert read_class_names("Cat", "cat", "cat", "dog") == ("cat", "dog")
    assert read_class_names("Ankle\xa0boot", "ankle boot", "ankle boot", "ankle  boot") == ("ankle boot",)
    assert read_class_names("café", "cafe\u0301", "café.", "\uff43afé", "café") == ("café",)
    assert read_class_names("C", "C++") == ("C", "C++")
    assert read_class_names("10", "2.0", "2,00", "2") == ("2", "10")


def test_ambiguous_directory_is_rejected(image_directory, tmp_path):
    (image_directory / "download.tar").touch()
    with pytest.raises(WtaflowError, match=r"both images and \.tar files"):
        open_images(image_directory)
    (image_directory / "download.tar").rename(image_directory / "stray.png")
    with pytest.raises(WtaflowError, match="outside any"):
        wtaflow.prepare(image_directory, tmp_path / "shards")


def test_json_lines_list_is_loaded_with_captions(tmp_path, images, rows):
    lines = [
        json.dumps({"file_name": file, "label": CLASSES.index(label), "text": f"a {label}"})
        for file, label in rows
    ]
    (tmp_path / "metadata.jsonl").write_text("\n\n".join(lines))
    assert assert_source_equals(tmp_path, images, "012").captions[:2] == ["a cat", "a dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nimages/cat/0000.png,cat\nnowhere.png,cat", "line 3: there is no file"),
        ("file,label\nimages/cat/0000.png,cat\nimages/dog/0001.png,", "line 3: some rows have a label"),
        ("file,label,class\nimages/cat/0000.png,1,cat", "both label and class"),
        ("images/cat/0000.png,cat", "no header"),
    ],
)
def test_invalid_list_is_rejected_with_line_number(tmp_path, image_directory, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(WtaflowError, match=message):
        open_images(tmp_path / "list.csv")


def test_parquet_files_are_loaded(tmp_path, images, monkeypatch):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    cells = [{"bytes": encode_image(images.load_image(index)), "path": None} for index in range(21)]
    names = json.dumps(
        {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["owl", "dog", "cat"]}}}}
    )
    table = arrow.table({"img": cells, "label": 2 - images.labels}, metadata={"huggingface": names})
    for name, part in (("train-0", table[:9]), ("train-1", table[9:]), ("test-0", table[:2])):
        parquet.write_table(part, tmp_path / f"{name}.parquet", row_group_size=4)
    opened = assert_source_equals(tmp_path / "train-*.parquet", images)
    with pytest.raises(WtaflowError, match="mixes the splits"):
        open_images(tmp_path)
    monkeypatch.setattr("wtaflow.data.examples.MAX_CACHE_BYTES", 0)
    with pytest.raises(WtaflowError, match="wtaflow prepare"):
        ImageExamples(opened, range(3), GRAYSCALE)


def test_webdataset_tars_are_loaded(tmp_path, images):
    for number, indices in enumerate((range(10), range(10, 21))):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for index in indices:
                label = (
                    {"cls": str(images.labels[index])}
                    if number
                    else {"json": f'{{"label": {images.labels[index]}}}'}
                )
                members = {"PNG": encode_image(images.load_image(index)), "txt": b"words"} | {
                    k: v.encode() for k, v in label.items()
                }
                for extension, content in members.items():
                    member = tarfile.TarInfo(f"part/{index}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    assert assert_source_equals(tmp_path, images, "012").captions == ["words"] * 21
    (tmp_path / "1.tar").write_bytes((tmp_path / "1.tar").read_bytes()[:4700])
    with pytest.raises(WtaflowError, match=r"1\.tar is not a valid"):
        open_images(tmp_path)


def test_idx_files_are_loaded(tmp_path, images):
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 21, 8, 8) + images.pixels.tobytes()))
    labels = struct.pack(">2I", 0x801, 21) + bytes(images.labels.tolist())
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    assert_source_equals(path, images, "012")


@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x[:, 0], lambda x: x.transpose(0, 2, 3, 1).repeat(3, 3)]
)
def test_numpy_arrays_are_loaded(tmp_path, images, layout):
    np.save(tmp_path / "images.npy", layout(images.pixels))
    np.save(tmp_path / "labels.npy", 5 + images.labels)
    assert_source_equals(tmp_path / "images.npy", images, "567")
    assert np.array_equal(
        open_images(layout(images.pixels)).read_batch(np.arange(21), GRAYSCALE), images.pixels
    )


def test_pytorch_datasets_are_loaded(images):
    floats = torch.tensor(images.pixels) / 255
    labels = torch.tensor(images.labels)
    assert_source_equals(torch.utils.data.TensorDataset(floats, labels), images, "012")
    assert_source_equals(
        [{"image": images.load_image(i), "label": CLASSES[labels[i]]} for i in range(21)], images
    )
    with pytest.raises(WtaflowError, match="Do not normalise"):
        open_images(torch.utils.data.TensorDataset(2 * floats - 1, labels)).load_image(0)


def test_flat_directory_trains_unconditional_model(small_model, images, tmp_path):
    (tmp_path / "flat").mkdir()
    for index, name in enumerate(["猫.WEBP", "собака.png", "بومة.Tiff"]):
        (tmp_path / "flat" / name).write_bytes(
            encode_image(images.load_image(index), name.split(".")[1], lossless=True)
        )
    opened = open_images(tmp_path / "flat")
    assert opened.labels is None and np.array_equal(
        opened.read_batch(np.arange(3), GRAYSCALE), images.pixels[[1, 2, 0]]
    )
    assert (
        wtaflow.train(small_model, tmp_path / "flat", tmp_path / "run", **SHORT_TRAINING).backbone.num_classes
        == 1
    )


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
@pytest.mark.parametrize("kind", ["png", "webp"])
def test_damaged_exif_preserves_pixels(images, exif, kind):
    image = open_image(io.BytesIO(encode_image(images.load_image(0), kind, exif=exif, lossless=True)))
    assert np.array_equal(image.convert("L"), images.pixels[0, 0])


def test_oversized_image_is_rejected_from_header():
    content = bytearray(encode_image(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">2I", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(WtaflowError, match="exceeds limit of 178956970"):
        open_image(io.BytesIO(content))


def test_skip_damaged_skips_and_counts_images(small_model, images, image_directory, tmp_path, caplog):
    (image_directory / "cat/empty.png").touch()
    (image_directory / "owl/cut.jpg").write_bytes(
        encode_image(Image.effect_noise((64, 64), 50), "jpeg")[:900]
    )
    with pytest.raises(WtaflowError, match=r"empty\.png cannot be read"):
        wtaflow.prepare(image_directory, tmp_path / "shards")
    wtaflow.prepare(image_directory, tmp_path / "shards", skip_damaged=True)
    trained = [
        wtaflow.train(small_model, data, tmp_path / f"run-{data.name}", skip_damaged=True, **SHORT_TRAINING)
        for data in (image_directory, tmp_path / "shards")
    ]
    assert caplog.text.count("Skipped 2 damaged images") == 2 and "cut.jpg" in caplog.text
    clean = wtaflow.train(
        small_model, write_image_directory(tmp_path / "clean", images), tmp_path / "run", **SHORT_TRAINING
    )
    assert all(has_same_weights(each, clean) for each in trained)


def test_prepare_resumes_and_rejects_mismatch(run_cli, small_model, images, tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.data.preparation.SHARD_SIZE", 8)
    shards = wtaflow.prepare(images, tmp_path / "shards")
    mtime = (shards / "shard-00000.npy").stat().st_mtime_ns
    (shards / "shard-00001.npy").unlink()
    with pytest.raises(WtaflowError, match="not finished"):
        open_images(shards)
    assert_source_equals(wtaflow.prepare(images, shards, model=small_model), images)
    assert (shards / "shard-00000.npy").stat().st_mtime_ns == mtime
    with pytest.raises(WtaflowError, match=r"differs in its size \(stored 8, now 4\)"):
        wtaflow.prepare(images, shards, image_size=4)
    assert "8-pixel grey images in pixels, and this needs 28" in run_cli(
        "train --init demo --data shards --out x --new-classes", 1
    )


def test_prepared_moments_match_on_the_fly_encoding(vae, images, tmp_path):
    latent = ImageFormat(size=16, channels=3, codec=vae, mirror=True)
    shards = open_images(wtaflow.prepare(images, tmp_path / "shards", image_size=16, codec=vae))
    prepared, direct = (
        ImageExamples(source, range(3), latent).load_batch(PerExampleRng(0, 10, 42))
        for source in (shards, images)
    )
    torch.testing.assert_close(prepared, direct, atol=1e-4, rtol=1e-4)
    assert len(prepared[0].flatten(1).unique(dim=0)) == 42  # Each image is sampled twice.
    with pytest.raises(WtaflowError, match="this needs 16-pixel colour images in another/vae"):
        ImageExamples(shards, range(3), ImageFormat(size=16, channels=3, codec="another/vae"))
