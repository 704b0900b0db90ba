"""Feature spaces and references. All weights are random, and no test downloads any."""

import sys
import types

import numpy as np
import pytest
import torch
from helpers import load_reference_tensors
from torch.nn import functional as F

import wtaflow
from wtaflow import WtaflowError, metrics
from wtaflow.codecs.representation import get_imagenet_statistics
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.sources import open_images
from wtaflow.evaluation import encoders, image_features, image_reference
from wtaflow.evaluation.feature_spaces import R6_SPACES, FeatureSpace, expand_spaces
from wtaflow.evaluation.statistics_files import RELEASED_STATISTICS
from wtaflow.runtime.randomness import generate_permutation, use_seed

CPU = torch.device("cpu")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def create_pixels(count, size, seed=0, channels=3):
    return torch.from_numpy(
        np.random.default_rng(seed).integers(0, 256, (count, channels, size, size), dtype=np.uint8)
    )


def record_calls(module):
    calls = []
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    return calls


@pytest.fixture
def random_inception(monkeypatch):
    port = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    monkeypatch.setattr(port, "load_state_dict_from_url", lambda *_, **__: None)

    def initialize_weights(network, _):
        with use_seed(0):
            for weight in (weight for weight in network.parameters() if weight.ndim > 1):
                torch.nn.init.kaiming_normal_(weight)

    monkeypatch.setattr(port.FeatureExtractorInceptionV3, "load_state_dict", initialize_weights)


@pytest.fixture
def stub_features(monkeypatch):
    """Replace every encoder by a stub that returns a few pixels, to test the code after the encoder."""

    def build_encoder(space):
        def encode(images):
            values = images.flatten(1)[:, len(space.name) : len(space.name) + 8].float()
            return {"features": values[:, :4]} | (
                {"spatial": values[:, 4:], "logits": values / 50} if space.name == "inception" else {}
            )

        return encoders.Encoder(torch.nn.Identity(), encode)

    monkeypatch.setattr(FeatureSpace, "encoder", property(build_encoder))
    return lambda name, images, output="features": (
        FeatureSpace(name, CPU).encode(images)[name, output].double()
    )


@pytest.mark.parametrize(
    ("name", "size", "statistics", "dimensions", "tokens"),
    [
        ("r6-convnext", 224, IMAGENET, 1024, None),
        ("r6-dinov2", 256, IMAGENET, 1024, 362),
        ("r6-mae", 224, IMAGENET, 1024, 197),
        ("r6-siglip", 224, ((0.5,) * 3,) * 2, 1152, 196),
        ("r6-clip", 256, CLIP, 1024, 362),
    ],
)
def test_timm_spaces_match_published_preprocessing_and_pooling(
    monkeypatch, name, size, statistics, dimensions, tokens
):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    shallow = {"depth": 1} if tokens else {"depths": (1, 1, 1, 1)}
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda model, **options: create(model, **options | shallow | {"pretrained": False}),
    )
    space = FeatureSpace(name, CPU)
    images = create_pixels(1, 256)
    network = space.encoder.network
    input_calls = record_calls(network.patch_embed if tokens else network.stem)
    output_calls = record_calls(network.norm if tokens else network.stages)
    features = space.encode(images)[name, "features"]

    mean, std = torch.tensor(statistics)[..., None, None]
    torch.testing.assert_close(
        input_calls[0][0], (F.interpolate(images / 255, size, mode="bicubic", antialias=True) - mean) / std
    )
    hidden = output_calls[0][1]
    assert features.shape == (1, dimensions) and hidden.shape[1] == (tokens or dimensions)
    pool = {"r6-convnext": lambda: hidden.mean((2, 3)), "r6-siglip": lambda: network.attn_pool(hidden)}
    torch.testing.assert_close(features, pool.get(name, lambda: hidden[:, 0])())


def test_inception_resize_matches_tensorflow():
    port = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    io = load_reference_tensors("metrics_io")
    for expected in (io["resize.up"], io["resize.down"]):
        image = io["resize.image"].permute(0, 3, 1, 2).float()
        resized = port.interpolate_bilinear_2d_like_tensorflow1x(
            image, size=tuple(expected.shape[1:3]), align_corners=False
        )
        torch.testing.assert_close(resized.permute(0, 2, 3, 1), expected, atol=1e-3, rtol=0)


def test_inception_outputs_and_input_scaling_match_adm_and_fd_loss(random_inception):
    adm = FeatureSpace("inception", CPU)
    fd_loss = FeatureSpace("r6-inception", CPU)
    images = create_pixels(1, 299)
    first, other = (record_calls(space.encoder.network.Conv2d_1a_3x3.conv) for space in (adm, fd_loss))
    maps = record_calls(adm.encoder.network.Mixed_6d.branch1x1)
    outputs = {output: values for (_, output), values in adm.encode(images).items()}
    assert fd_loss.encode(images)["r6-inception", "features"].shape == outputs["features"].shape == (1, 2048)
    torch.testing.assert_close((first[0][0], other[0][0]), ((images - 128.0) / 128, images / 127.5 - 1))
    torch.testing.assert_close(outputs["logits"], outputs["features"] @ adm.encoder.network.fc.weight.T)
    assert (
        torch.equal(outputs["spatial"].view(17, 17, 7)[3, 5], maps[0][1][0, :7, 3, 5])
        and outputs["spatial"].any()
    )


def test_dreamsim_uses_package_preprocessing(monkeypatch):
    """It uses a stub, because the package cannot be built without its downloads."""

    class Network(torch.nn.Module):
        def embed(self, images):
            return images.flatten(1)

    def build_dreamsim(device, cache_dir):
        torch.hub.set_dir(cache_dir)
        return Network(), lambda image: torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255

    monkeypatch.setitem(sys.modules, "dreamsim", types.SimpleNamespace(dreamsim=build_dreamsim))
    hub_directory = torch.hub.get_dir()
    images = create_pixels(8, 4)
    labels = np.arange(8) % 2
    scores = wtaflow.evaluate(
        wtaflow.ImageArray(images, labels), images, space=["fashion", "dreamsim"], quiet=True
    )
    assert scores.more["dreamsim"] == pytest.approx(metrics.within_class_diversity(images.flatten(1), labels))
    assert torch.hub.get_dir() == hub_directory


def test_rgb_images_default_to_dinov2(autoencoders, monkeypatch):
    monkeypatch.setattr("wtaflow.evaluation.feature_spaces.DINOV2", autoencoders["rae"]["encoder"])
    images = create_pixels(8, 20)
    same, darker = (wtaflow.evaluate(samples, images, quiet=True) for samples in (images, images // 4))
    assert (same.space, same.recall) == ("dinov2", 1) and darker.fd > 100 * abs(same.fd)


@pytest.mark.parametrize("kind", ["ViT", "ViTMAE", "CLIPVision"])
def test_transformers_encoder_is_deterministic(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = getattr(transformers, f"{kind}Config")(image_size=16, patch_size=4, **sizes)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(tmp_path)
    first, second = (
        FeatureSpace(str(tmp_path), CPU).encode(create_pixels(3, 20))[str(tmp_path), "features"]
        for _ in range(2)
    )
    assert first.shape == (3, 8)
    torch.testing.assert_close(first, second)


def test_identical_sets_get_perfect_scores(image_directory, images):
    scores = wtaflow.evaluate(image_directory, images, space="fashion", quiet=True)
    assert (scores.precision, scores.recall, scores.count) == (1, 1, 21)
    assert scores.fd == pytest.approx(0, abs=1e-2)


def test_adm_reference_uses_statistics_for_fid_and_images_for_recall(stub_features, tmp_path):
    real = create_pixels(300, 4)
    samples = create_pixels(50, 4, seed=1)
    pool, spatial = (stub_features("inception", real, output) for output in ("features", "spatial"))
    statistics = {
        "mu": pool.mean(0),
        "sigma": pool.T.cov(),
        "mu_s": spatial.mean(0),
        "sigma_s": spatial.T.cov(),
    }
    np.savez_compressed(tmp_path / "batch.npz", real[:40].permute(0, 2, 3, 1), **statistics)
    np.savez(tmp_path / "statistics.npz", **statistics)

    scores = wtaflow.evaluate(samples, tmp_path / "batch.npz", quiet=True)
    generated = stub_features("inception", samples)
    assert scores.space == "inception" and scores.fd == scores.more["fid"] == pytest.approx(
        metrics.frechet_distance(pool, generated)
    )
    assert scores.more["sfid"] == pytest.approx(
        metrics.frechet_distance(spatial, stub_features("inception", samples, "spatial"))
    )
    assert scores.more["inception_score"] == metrics.inception_score(
        stub_features("inception", samples, "logits")
    )
    assert (scores.precision, scores.recall) == metrics.precision_recall(pool[:40], generated)
    statistics_only = wtaflow.evaluate(samples, tmp_path / "statistics.npz", quiet=True)
    assert (statistics_only.fd, statistics_only.recall) == (scores.fd, None)


def test_sweep_rejects_statistics_only_reference(small_model, tmp_path):
    np.savez(tmp_path / "statistics.npz", mu=np.zeros(128), sigma=np.eye(128))
    with pytest.raises(WtaflowError, match="only their mean and covariance"):
        wtaflow.sweep(small_model, tmp_path / "statistics.npz", tmp_path / "sweep", space="fashion")
    with pytest.raises(WtaflowError, match="which space"):
        wtaflow.evaluate(create_pixels(9, 8), tmp_path / "statistics.npz")


def test_published_normalisers_apply_only_to_released_statistics(stub_features, tmp_path):
    real = create_pixels(40, 256)
    samples = create_pixels(12, 256, seed=1)
    for file, name in RELEASED_STATISTICS.items():
        np.savez(
            tmp_path / file, mu=stub_features(name, real).mean(0), sigma=stub_features(name, real).T.cov()
        )
    distances = {
        name: metrics.frechet_distance(stub_features(name, real), stub_features(name, samples))
        for name in R6_SPACES
    }

    released = wtaflow.evaluate(samples, tmp_path, quiet=True)
    expected = metrics.fd_r6({name.removeprefix("r6-"): distance for name, distance in distances.items()})
    assert (released.space, released.fd) == ("fd_r6", pytest.approx(expected))
    with_images = wtaflow.evaluate(samples, [tmp_path, real[:9]], space="paper", quiet=True)
    assert (with_images.space, with_images.fd) == (
        "fd_r6+inception",
        released.fd,
    ) and with_images.recall is not None

    relative = wtaflow.evaluate(samples, real, space="fd-r6", quiet=True)
    is_held_out = torch.from_numpy(generate_permutation(0, 0, 40) >= 32)
    normalisers = {
        name: metrics.frechet_distance(
            stub_features(name, real[~is_held_out]), stub_features(name, real[is_held_out])
        )
        for name in R6_SPACES
    }
    assert relative.space.startswith("fd_heldout6") and relative.fd == pytest.approx(
        metrics.fd_r6(distances, normalisers)
    )
    with pytest.raises(WtaflowError, match="256-pixel"):
        wtaflow.evaluate(create_pixels(9, 8), tmp_path)


def test_large_reference_keeps_full_statistics_and_feature_subset(stub_features, monkeypatch):
    monkeypatch.setattr(image_features, "MAX_NEIGHBOUR_EXAMPLES", 30)
    monkeypatch.setattr(image_features, "CHUNK_SIZE", 17)
    images = create_pixels(100, 4)
    real = (
        image_reference.ImageReference(images)
        .load_features(FeatureSpace("dinov2", CPU), ImageFormat(size=4, channels=3), True)
        .sets["features"]
    )
    assert len(real.features) == 30
    torch.testing.assert_close(real.statistics[1], stub_features("dinov2", images).T.cov())


def test_reference_cache_is_rebuilt_after_edit_or_corruption(
    image_directory, images, private_cache, monkeypatch
):
    builds = []
    build = image_features._compute_state
    monkeypatch.setattr(
        image_features, "_compute_state", lambda *arguments: builds.append(1) or build(*arguments)
    )

    def compute_fd():
        return wtaflow.evaluate(
            create_pixels(9, 8, channels=1), image_directory, space="fashion", quiet=True
        ).fd

    first = compute_fd()
    assert (compute_fd(), len(builds)) == (first, 1)
    next(private_cache.rglob("*.safetensors")).write_bytes(b"damaged")
    assert (compute_fd(), len(builds)) == (first, 2)
    images.load_image(1).save(image_directory / "cat/0000.png")
    assert compute_fd() != first


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_archive_supports_random_access(tmp_path, save):
    images = create_pixels(9, 4)
    save(tmp_path / "images.npz", before=np.zeros(3), arr_0=images.permute(0, 2, 3, 1))
    read = open_images(tmp_path / "images.npz").read_batch(
        np.array([8, 0, 3]), ImageFormat(size=4, channels=3)
    )
    assert torch.equal(read, images[[8, 0, 3]])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "images.npz").read_bytes()[:300])
    with pytest.raises(WtaflowError, match=r"not a valid \.npz"):
        open_images(tmp_path / "cut.npz")


@pytest.mark.parametrize("kind", ["ViT", "ViTMAE", "DeiT", "CLIP", "CLIPVision", "Siglip", "SiglipVision"])
def test_size_suffix_interpolates_position_embeddings(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    has_text_encoder = kind in ("CLIP", "Siglip")
    arguments = {"vision_config": vision, "text_config": sizes} if has_text_encoder else vision
    config = getattr(transformers, f"{kind}Config")(**arguments)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(tmp_path)
    for size in (8, 24):
        space = FeatureSpace(f"{tmp_path}@{size}", CPU)
        images = create_pixels(2, size).expand(-1, 3, -1, -1)
        mean, std = get_imagenet_statistics(CPU)
        output = space.encoder.network((images / 255 - mean) / std, interpolate_pos_encoding=True)
        is_pooled = kind.startswith(("CLIP", "Siglip"))
        expected = output.pooler_output if is_pooled else output.last_hidden_state[:, 0]
        torch.testing.assert_close(space.encode(images)[space.name, "features"], expected)


def test_size_below_patch_size_is_rejected(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=16)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    with pytest.raises(WtaflowError, match="fails on images of 10 pixels"):
        FeatureSpace(f"{tmp_path}@10", CPU).encode(create_pixels(2, 10))


def test_size_suffix_sets_encoder_input_size(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    (name,) = expand_spaces([f"{tmp_path}@28"])
    input_sizes = []
    space = FeatureSpace(name, torch.device("cpu"))
    space.encoder.network.register_forward_pre_hook(lambda _, inputs: input_sizes.append(inputs[0].shape[-1]))
    assert space.encode(torch.zeros(2, 1, 8, 8, dtype=torch.uint8))[name, "features"].shape == (
        2,
        16,
    ) and input_sizes == [28]
    with pytest.raises(WtaflowError, match="fixed image size"):
        expand_spaces(["inception@98"])
