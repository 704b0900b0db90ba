"""Irregular real-world files are read as intended, or rejected with the cause."""

import csv
import io
import json
import logging
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from helpers import CLASSES
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.run_directory import RUN_FORMAT
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.classes import match_classes
from wtaflow.data.examples import ImageExamples
from wtaflow.data.preprocessing import center_crop, open_image
from wtaflow.data.sources import open_images
from wtaflow.storage.csv_files import read_records
from wtaflow.storage.output_manifest import OutputManifest

RAMP = np.arange(256).reshape(16, 16)
FASHION_CLASSES = ("T-shirt/top", "Dress", "Ankle boot")


def round_trip_image(image, kind, channels=1, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return center_crop(open_image(buffer, "drawing"), image.width, channels)[0].astype(int)


def make_dataset(*names):
    return wtaflow.ImageArray(np.zeros((len(names), 1, 8, 8), np.uint8), np.arange(len(names)), names)


def list_image_classes(images):
    return [images.class_names[label] for label in images.labels]


def write_metadata_directory(directory, rows):
    directory.mkdir(parents=True)
    for row in rows:
        Image.new("L", (8, 8)).save(directory / row["file_name"])
    (directory / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_background_contrasts_with_foreground(mode):
    for shade in range(0, 256, 15):
        drawing = Image.new("RGBA", (16, 16), (shade, shade, shade, 0))
        drawing.paste((shade, shade, shade, 255), (4, 4, 12, 12))
        pixels = round_trip_image(drawing.quantize() if mode == "P" else drawing.convert(mode), "png")
        assert (pixels[8, 8], pixels[0, 0]) == (shade, 255 if shade < 56 else 0)


def test_mixed_foreground_gets_gray_background_and_zero_alpha_is_ignored():
    drawing = Image.new("LA", (16, 16))
    drawing.paste((0, 255), (2, 2, 6, 6))
    drawing.paste((255, 255), (10, 10, 14, 14))
    assert round_trip_image(drawing, "png")[[3, 8, 11], [3, 8, 11]].tolist() == [0, 128, 255]
    assert (round_trip_image(Image.new("RGBA", (4, 4), (90, 90, 90, 0)), "png") == 90).all()


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 257).astype("<u2"),
        (RAMP * 257).astype(">u2"),
        (RAMP * 16).astype("<u2"),
        RAMP.astype("<u2"),
        RAMP.astype("<i4"),
        (RAMP * 257).astype("<i4"),
        RAMP.astype("<f4"),
        (RAMP / 255).astype("<f4"),
    ],
)
def test_high_bit_depth_pixels_convert_to_8_bits(values):
    assert np.array_equal(round_trip_image(Image.fromarray(values), "tiff"), RAMP)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP - 9).astype("i4"),
        (RAMP << 20).astype("i4"),
        (RAMP / 99).astype("f4"),
        np.full((4, 4), np.nan, "f4"),
    ],
)
def test_ambiguous_pixel_range_is_rejected(values):
    with pytest.raises(WtaflowError, match=r"drawing has (32-bit|floating-point) pixels"):
        round_trip_image(Image.fromarray(values), "tiff")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pillow_mode_preserves_contrast(mode, channels):
    halves = Image.fromarray(np.where(RAMP < 128, 0, 255).astype(np.uint8))
    if mode.startswith("I;"):
        image = Image.frombytes(mode, halves.size, np.asarray(halves).repeat(2).tobytes())
    else:
        image = halves.convert("LA" if mode == "La" else "RGB").convert(mode)
    pixels = open_images([image]).read_batch(np.array([0]), ImageFormat(size=16, channels=channels))[0]
    assert pixels[:, :8].max() < 5 and pixels[:, 8:].min() > 250


def test_damaged_exif_warns_once(tmp_path):
    for index in range(4):
        exif = b"Exif\0\0II*\0\x08\0\0\0\x05\0" + bytes(index)
        Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.jpg", exif=exif)
    Image.new("RGB", (8, 8)).save(tmp_path / "0-empty-but-valid.jpg", exif=Image.Exif())
    command = [sys.executable, "-m", "wtaflow", "prepare", tmp_path, "--out", tmp_path / "shards", "--quiet"]
    (warning,) = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert "0.jpg has damaged EXIF" in warning


def test_outlier_image_does_not_change_inferred_format(tmp_path):
    pixels = open_images("demo").read_rows(np.arange(120))
    for index, image in enumerate(pixels[:60, 0]):
        Image.fromarray(image).save(tmp_path / f"{index:02d}.png")
    before = wtaflow.evaluate(tmp_path, pixels[60:], quiet=True)
    Image.fromarray(pixels[0, 0]).resize((8, 8)).save(tmp_path / "thumbnail.png")
    Image.merge("RGB", [Image.fromarray(image) for image in pixels[:3, 0]]).save(tmp_path / "colour.png")
    after = wtaflow.evaluate(tmp_path, pixels[60:], quiet=True)
    assert (after.space, after.reference) == (before.space, before.reference)
    assert after.fd == pytest.approx(before.fd, rel=0.15)
    assert open_images(wtaflow.prepare(tmp_path, tmp_path / "shards", quiet=True)).format.size == 28


def test_prepare_keeps_color_of_single_image(tmp_path):
    pixels = np.zeros((300, 3, 4, 4), np.uint8)
    pixels[1, 0] = 200
    assert np.array_equal(
        open_images(wtaflow.prepare(pixels, tmp_path, quiet=True)).read_rows(np.arange(300)), pixels
    )


@pytest.mark.parametrize(
    "rest",
    [
        '"a cat\n{1},a dog\n{2},an owl\n',
        '"a cat\n{1},"a dog"\n{2},an owl\n',
        '"a cat\n{1},a ruler of 12"\n{2},an owl\n',
        '"a cat\n' + "{1},a dog\n" * 9000,
    ],
    ids=["open to the end", "closed by a later cell", "closed by a stray quote", "long"],
)
def test_unclosed_quote_is_rejected_with_line_number(image_directory, rest):
    text = "file_name,text\n{0},fine\n{0}," + rest
    (image_directory / "metadata.csv").write_text(text.format("cat/0000.png", "dog/0001.png", "owl/0002.png"))
    with pytest.raises(WtaflowError, match=r"metadata\.csv, line 3 .*quote"):
        open_images(image_directory)


@pytest.mark.parametrize("separator", ",;\t|")
def test_quoted_csv_cells_round_trip(tmp_path, separator):
    rng = np.random.default_rng(0)
    texts = ["x" + "".join(rng.choice(list('a ,;\t|"\n'), 8)) + "x" for _ in range(200)]
    with (tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("file", "text"), *enumerate(texts)])
    assert [record["text"] for _, record in read_records(tmp_path / "list.csv", ["file"])] == texts


def test_split_directory_keeps_captions_and_labels(tmp_path):
    rows = [{"file_name": f"{name}.png", "text": f"a {name}", "label": name} for name in ("cat", "dog")]
    write_metadata_directory(tmp_path / "train", rows)
    images = open_images(tmp_path)
    assert (images.captions, list_image_classes(images)) == (["a cat", "a dog"], ["cat", "dog"])
    write_metadata_directory(tmp_path / "test", rows)
    with pytest.raises(WtaflowError, match=r"splits test, train, which are not classes.*train\.$"):
        open_images(tmp_path)


def test_split_name_is_class_only_among_other_classes(image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path / "data/train")
    assert open_images(tmp_path / "data").class_names == CLASSES
    (image_directory / "owl").rename(image_directory / "train")
    assert open_images(image_directory).class_names == ("cat", "dog", "train")


def test_per_class_metadata_keeps_classes_and_captions(tmp_path):
    for name in ("cat", "dog"):
        write_metadata_directory(tmp_path / name, [{"file_name": "0.png", "text": f"a {name}"}])
    images = open_images(tmp_path)
    assert (images.captions, list_image_classes(images)) == (["a cat", "a dog"], ["cat", "dog"])
    (tmp_path / "cat/metadata.csv").write_text("file_name\n0.png")
    with pytest.raises(WtaflowError, match=r"both cat/metadata\.csv and cat/metadata\.jsonl"):
        open_images(tmp_path)


@pytest.mark.parametrize("kind", ["list", "tar with json", "tar with text", "parquet", "dataset"])
def test_all_sources_and_shards_parse_annotations_identically(kind, tmp_path):
    labels = ["cat", " Cat", "cat", "3.0"]
    captions = [["one", "x"], ["", " two\n"], ["\ufeffthree"], ["четыре"]]
    rows = [{"Label": label, "Text": text} for label, text in zip(labels, captions, strict=True)]
    Image.new("L", (8, 8)).save(png := io.BytesIO(), "png")
    source = tmp_path / "source"
    if kind == "list":
        write_metadata_directory(
            source, [row | {"file_name": f"{index}.png"} for index, row in enumerate(rows)]
        )
    elif kind == "dataset":
        source = [{"image": Image.open(png), "label": row["Label"], "text": row["Text"]} for row in rows]
    elif kind == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(
            [row | {"image": png.getvalue()} for row in rows]
        )
        pytest.importorskip("pyarrow.parquet").write_table(table, source := tmp_path / "0.parquet")
    else:
        with tarfile.open(source := tmp_path / "0.tar", "w") as archive:
            for index, row in enumerate(rows):
                plain = {"cls": row["Label"], "txt": next(filter(None, row["Text"])).lstrip("\ufeff")}
                texts = {"json": json.dumps(row)} if kind == "tar with json" else plain
                members = {"png": png.getvalue()} | {
                    key: text.encode("utf-8-sig") for key, text in texts.items()
                }
                for extension, content in members.items():
                    member = tarfile.TarInfo(f"{index}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    for images in map(open_images, (source, wtaflow.prepare(source, tmp_path / "shards", quiet=True))):
        assert images.captions == ["one", "two", "three", "четыре"]
        assert list_image_classes(images) == ["cat", "cat", "cat", "3"]


def test_multi_label_image_is_rejected(tmp_path):
    write_metadata_directory(tmp_path / "data", [{"file_name": "0.png", "label": ["cat", "dog"]}])
    with pytest.raises(WtaflowError, match="line 1 has 2 labels"):
        open_images(tmp_path / "data")


def test_captions_stay_aligned_when_shards_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.data.preparation.SHARD_SIZE", 2)
    write_metadata_directory(
        data := tmp_path / "data", [{"file_name": f"{n}.png", "text": f"no. {n}"} for n in range(5)]
    )
    for index in (0, 1, 3):
        (data / f"{index}.png").unlink()
        (data / f"{index}.png").symlink_to("nowhere")
    shards = open_images(wtaflow.prepare(data, tmp_path / "shards", skip_damaged=True, quiet=True))
    assert (len(shards), shards.captions) == (2, ["no. 2", "no. 4"])


def test_tar_truncated_between_samples_is_rejected(image_directory, tmp_path):
    with tarfile.open(path := tmp_path / "0.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(image_directory / "cat", "cat")
    with tarfile.open(path) as archive:
        cut = archive.getmembers()[4].offset + 100
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(WtaflowError, match="truncated at byte"):
        open_images(path)


def test_class_and_pixel_conversions_are_logged_once(small_model, caplog):
    caplog.set_level(logging.INFO, "wtaflow")
    demo = open_images("demo")
    model = wtaflow.load("demo")
    ImageExamples(demo, match_classes(demo, model), model.image_format)
    assert not caplog.messages
    small_model.class_names = FASHION_CLASSES
    photos = wtaflow.ImageArray(
        np.arange(2 * 3 * 20 * 30).astype(np.uint8).reshape(2, 3, 20, 30), np.array([0, 2])
    )
    for _ in range(2):
        ImageExamples(photos, match_classes(photos, small_model), small_model.image_format)
    assert caplog.messages == [
        "Classes of the image array: '0' is 'T-shirt/top', '2' is 'Ankle boot'.",
        "Pixels of the image array: colour images of 30 × 20 become 8 × 8 grey.",
    ]


def test_class_name_contradicting_its_number_is_rejected(small_model):
    small_model.class_names = FASHION_CLASSES
    assert match_classes(make_dataset("0_tshirts", "1-dresses", "2 boots"), small_model) == [0, 1, 2]
    with pytest.raises(WtaflowError, match=r"'1_cat' .* number of the model's class 'Dress'"):
        match_classes(make_dataset("0_tshirt", "1_cat"), small_model)
    small_model.class_names = None
    assert match_classes(make_dataset("1_cat"), small_model) == [1]


def test_symlinked_directories_are_visited_once(image_directory, tmp_path):
    expected = open_images(image_directory).compute_fingerprint()
    (image_directory / "dog").rename(tmp_path / "elsewhere")
    links = {
        "dog": tmp_path / "elsewhere",
        "cat/again": ".",
        "cat/top": "..",
        "up": "..",
        "alias": "owl",
        "loop": "loop",
    }
    for name, target in links.items():
        (image_directory / name).symlink_to(target)
    assert open_images(image_directory).compute_fingerprint() == expected


def test_broken_symlink_counts_as_damaged_image(train, image_directory, caplog):
    (image_directory / "cat/gone.png").symlink_to("nowhere.png")
    with pytest.raises(WtaflowError, match=r"gone\.png cannot be read"):
        train(data=image_directory)
    train(data=image_directory, skip_damaged=True, steps=1)
    assert "Skipped 1 damaged" in caplog.text


def test_skipped_files_are_logged(image_directory, caplog):
    (image_directory / "cat/photo.HEIC").touch()
    (image_directory / "fox").symlink_to("unmounted")
    assert len(open_images(image_directory)) == 21
    assert "'cat/photo.HEIC'" in caplog.text and "fox is a broken symbolic link" in caplog.text


def test_unfinished_sample_directory_is_rejected(image_directory, images):
    (image_directory / "cat/.unfinished").mkdir()
    for samples, reference in ((image_directory / "cat", images), (images, image_directory)):
        with pytest.raises(WtaflowError, match="cat is not finished"):
            wtaflow.evaluate(samples, reference, space="fashion", quiet=True)


def test_generated_figures_and_runs_are_excluded(image_directory, images):
    expected = open_images(image_directory).compute_fingerprint()
    for directory, name in (
        (image_directory, "frontier.png"),
        (image_directory, "samples/grid.png"),
        (image_directory / "cat/sweep", "a.png"),
    ):
        with OutputManifest(directory, "report").write_file(name) as temporary_path:
            images.load_image(0).save(temporary_path)
    RUN_FORMAT.write(image_directory / "run/run.json", {})
    images.load_image(0).save(image_directory / "run/preview.png")
    (image_directory / "dog/run.json").write_text("{}")
    assert open_images(image_directory).compute_fingerprint() == expected
