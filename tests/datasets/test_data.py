"""Image files, class names and batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.codecs.codecs import to_signed, to_uint8
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.classes import match_classes
from wtaflow.data.examples import ImageExamples
from wtaflow.data.preprocessing import center_crop, open_image
from wtaflow.data.sources import open_images
from wtaflow.runtime.randomness import PerExampleRng

GRAYSCALE = ImageFormat(size=8, channels=1)


def make_dataset(*class_names):
    return wtaflow.ImageArray(
        np.zeros((len(class_names), 1, 8, 8), np.uint8), np.arange(len(class_names)), class_names
    )


def test_directory_preserves_pixels_and_labels(image_directory, images):
    (image_directory / ".DS_Store").write_bytes(b"metadata")
    (image_directory / "cat/._0000.png").write_bytes(b"metadata")
    (image_directory / "cat/notes.txt").write_text("not an image")
    (image_directory / "dog/0001.png").rename(image_directory / "dog/0001.JPEG")
    opened = open_images(image_directory)
    order = np.argsort(images.labels, kind="stable")
    assert np.array_equal(opened.read_batch(np.arange(len(opened)), GRAYSCALE), images.pixels[order])
    assert np.array_equal(opened.labels, images.labels[order]) and opened.class_names == images.class_names


@pytest.mark.parametrize(
    ("name", "image", "color"),
    [
        ("grey.png", Image.new("L", (9, 9), 70), (70, 70, 70)),
        ("deep.png", Image.new("I;16", (9, 9), 70 * 257), (70, 70, 70)),
        ("print.tiff", Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
        ("clear.png", Image.new("RGBA", (9, 9), (200, 100, 0, 51)), (40, 20, 0)),
        ("palette.gif", Image.new("RGB", (9, 9), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_color_modes_convert_to_rgb(tmp_path, name, image, color):
    image.save(tmp_path / name)
    assert (color == center_crop(open_image(tmp_path / name), 4, 3).T).all()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert np.asarray(open_image(tmp_path / "turned.png")).tolist() == [[3, 1], [4, 2]]


def test_center_crop_downsamples_by_averaging():
    small = np.random.default_rng(0).integers(0, 256, (4, 7), dtype=np.uint8)
    large = Image.fromarray(small.repeat(4, axis=0).repeat(4, axis=1))
    assert np.array_equal(center_crop(large, 4, 1)[0], small[:, 1:5])


def test_pixel_codec_round_trips_every_byte():
    values = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_uint8(to_signed(values)), values)


def test_train_rejects_damaged_or_unlabeled_image(small_model, image_directory, tmp_path):
    damaged = image_directory / "owl/0002.png"
    damaged.write_bytes(damaged.read_bytes()[:60])
    with pytest.raises(WtaflowError, match=r"0002\.png cannot be read"):
        wtaflow.train(small_model, image_directory, tmp_path / "run")
    damaged.rename(image_directory / "stray.png")
    with pytest.raises(WtaflowError, match=r"outside any: 'stray\.png'"):
        wtaflow.train(small_model, image_directory, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("class_names", "labels"),
    [
        (("Dress", "ankle_boot"), [1, 2]),
        (("T-shirt_top", "ANKLE BOOT"), [0, 2]),
        (("tshirt",), [0]),
        (("2", "00"), [2, 0]),
        (("class_1", "class2"), [1, 2]),
        (("2_dress", "3_ankle-boot"), [1, 2]),
    ],
)
def test_class_matching_keeps_model_labels(small_model, class_names, labels):
    small_model.class_names = ("T-shirt/top", "Dress", "Ankle boot")
    assert match_classes(make_dataset(*class_names), small_model) == labels


def test_sorted_order_matching_requires_all_classes(small_model):
    small_model.class_names = None
    assert match_classes(make_dataset("n01", "n02", "n03"), small_model) == [0, 1, 2]
    with pytest.raises(WtaflowError, match="no class for 'n01', 'n03'"):
        match_classes(make_dataset("n01", "n03"), small_model)


def test_imagenet_ids_match_only_imagenet_names(small_model):
    dataset = make_dataset("n01440764", "n01443537", "n01484850")
    with pytest.raises(WtaflowError, match="no class for 'n01440764'"):
        match_classes(dataset, small_model)
    small_model.class_names = ("tench/Tinca tinca", "goldfish", "great white shark")
    assert match_classes(dataset, small_model) == [0, 1, 2]


def test_numeric_class_names_match_by_name(small_model):
    small_model.class_names = ("1", "10", "2")
    assert match_classes(make_dataset("2", "10", "01"), small_model) == [2, 1, 0]


@pytest.mark.parametrize(
    ("class_names", "message"), [(("cat", "dgo", "owl"), "'dgo'"), (("Cat", "cat"), "both mean")]
)
def test_unknown_or_duplicate_classes_are_rejected(small_model, class_names, message):
    with pytest.raises(WtaflowError, match=message):
        match_classes(make_dataset(*class_names), small_model)


def test_epoch_yields_each_labeled_example_once(images):
    data, labels = ImageExamples(images, [2, 0, 1], GRAYSCALE).load_batch(PerExampleRng(0, 0, 42))
    indices = torch.cdist(data.flatten(1), to_signed(torch.tensor(images.pixels)).flatten(1)).argmin(1)
    assert sorted(indices[:21]) == sorted(indices[21:]) == list(range(21))
    assert indices[:21].tolist() != indices[21:].tolist()
    assert torch.equal(labels, torch.tensor([2, 0, 1])[indices % 3])


def test_mirroring_flips_about_half_of_images(images):
    plain, mirrored = (
        ImageExamples(images, range(3), replace(GRAYSCALE, mirror=mirror)).load_batch(
            PerExampleRng(0, 0, 400)
        )[0]
        for mirror in (False, True)
    )
    kept, flipped = ((mirrored == other).flatten(1).all(1) for other in (plain, plain.flip(-1)))
    assert (kept ^ flipped).all() and 160 < flipped.sum() < 240


def test_uncached_dataset_matches_cached_batches(image_directory, monkeypatch):
    cached = ImageExamples(open_images(image_directory), range(3), GRAYSCALE).load_batch(
        PerExampleRng(0, 15, 10)
    )
    monkeypatch.setattr("wtaflow.data.examples.MAX_CACHE_BYTES", 0)
    monkeypatch.setattr("wtaflow.data.images.MIN_THREADED_PIXELS", 0)
    torch.testing.assert_close(
        ImageExamples(open_images(image_directory), range(3), GRAYSCALE).load_batch(PerExampleRng(0, 15, 10)),
        cached,
    )
