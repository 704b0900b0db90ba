"""`adapt`'s aspect-ratio buckets, float8 and offloaded bases, and memory estimates."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import has_same_weights, sample_normal, wrap_train_step
from PIL import Image
from safetensors.torch import load_file
from simulated_cuda import simulate_cuda
from torch import nn

import wtaflow
from wtaflow import WtaflowError
from wtaflow.data.preprocessing import center_crop
from wtaflow.integrations.diffusers import adapting, device_placement
from wtaflow.integrations.diffusers.base_network import copy_network
from wtaflow.integrations.diffusers.buckets import BucketOrder, find_nearest_bucket, list_bucket_sizes
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import PerExampleRng, get_shuffled_indices
from wtaflow.storage.job_directory import open_job_directory
from wtaflow.wrappers.diffusers.pipelines import get_network

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
tiny = pytest.importorskip("tiny_pipelines")

CPU = torch.device("cpu")


def test_buckets_preserve_area_and_minimize_cropping():
    buckets = list_bucket_sizes(1024, 16)
    assert all(abs(w * h / 1024**2 - 1) < 0.02 and w % 16 == h % 16 == 0 for w, h in buckets)
    assert [find_nearest_bucket(size, buckets) for size in ((50, 50), (1920, 1080), (400, 600))] == [
        (1024, 1024),
        (1360, 768),
        (832, 1248),
    ]
    ramp = np.tile(np.arange(12, dtype=np.uint8), (4, 1))
    assert np.array_equal(center_crop(Image.fromarray(ramp), (8, 4), 1)[0], ramp[:, 2:10])


def test_bucket_order_is_uniform_with_one_bucket_per_step():
    buckets = np.array(list("aabacaab"))
    order = BucketOrder(buckets.tolist(), 3)
    batches = [order.get_indices(PerExampleRng(4, 3 * step, 3)) for step in range(16)]
    assert all(len(set(buckets[indices])) == 1 for indices in batches)
    assert Counter(np.concatenate(batches).tolist()) == dict.fromkeys(range(8), 6)
    assert order.get_indices(PerExampleRng(4, 31, 2)).tolist() == batches[10][1:].tolist()
    assert np.array_equal(
        BucketOrder([()] * 8, 3).get_indices(PerExampleRng(4, 7, 9)),
        get_shuffled_indices(PerExampleRng(4, 7, 9), 8),
    )


@pytest.fixture
def train_adapter(captioned_directory, tmp_path):
    """Post-train a pipeline, and return the adapter's weights."""

    def run_adapt(pipeline, name="out", **options):
        adapter = wtaflow.adapt(pipeline, captioned_directory, tmp_path / name, **tiny.TRAINING | options)
        return load_file(adapter / "model.safetensors")

    return run_adapt


def test_training_uses_buckets_and_resume_keeps_crop_mode(
    train_adapter, captioned_directory, tmp_path, monkeypatch
):
    Image.new("RGB", (10, 20), "red").save(captioned_directory / "0.png")
    Image.new("RGB", (20, 10), "blue").save(captioned_directory / "1.png")
    pipeline = tiny.build_pipeline("sd15")
    shapes = set()

    def record_shape(trainer, run_step):
        shapes.add(trainer.loader.load_batch(trainer.prefetch_microbatches()[0]).data.shape[2:])
        return run_step()

    wrap_train_step(monkeypatch, record_shape)
    train_adapter(pipeline, steps=4)
    assert shapes == {(6, 3), (3, 6), (4, 4)}
    shapes.clear()
    train_adapter(pipeline, "square", steps=1, crop="square")
    train_adapter(pipeline, "square", steps=4)
    assert shapes == {(4, 4)}
    with pytest.raises(WtaflowError, match=r"holds another .* data"):
        train_adapter(pipeline, "square", steps=4, crop="buckets")


@pytest.fixture(scope="module")
def sd15():
    return tiny.build_pipeline("sd15")


def test_offloading_and_fusing_preserve_trained_weights(train_adapter, sd15):
    expected = train_adapter(sd15, steps=1)
    sequential = copy.deepcopy(sd15)
    grouped = copy.deepcopy(sd15)
    sequential.fuse_qkv_projections(vae=False)
    tiny.offload_sequentially(sequential)
    grouped.enable_group_offload(CPU, offload_type="leaf_level")
    for name, pipeline in (("sequential", sequential), ("grouped", grouped)):
        torch.testing.assert_close(train_adapter(pipeline, name, steps=1), expected, atol=0, rtol=0)
    assert sequential.unet.conv_in.weight.is_meta
    assert tiny.generate_images(sequential, "sd15", height=8, width=8).isfinite().all()


@pytest.mark.parametrize("family", ["sd15", "sana"])
def test_float8_base_matches_layerwise_casting_outputs_and_gradients(family):
    network = get_network(tiny.build_pipeline(family))
    before, cast = copy.deepcopy(network), copy.deepcopy(network)
    cast.enable_layerwise_casting()
    rounded = copy.deepcopy(network)
    rounded.load_state_dict(cast.state_dict())

    def run_network(module, x):
        return module(x, encoder_hidden_states=sample_normal(1, 4, 16), timestep=torch.tensor([300.0])).sample

    x = sample_normal(1, 4, 4, 4).requires_grad_()
    expected = torch.autograd.grad(run_network(rounded, x).square().sum(), x)
    for source, in_float8 in ((network, True), (cast, False)):
        base = copy_network(source, in_float8=in_float8, on_host=False).requires_grad_(False)
        assert device_placement.count_weight_bytes(base) < 0.7 * device_placement.count_weight_bytes(network)
        assert torch.equal(run_network(base, x), run_network(cast, x))
        torch.testing.assert_close(torch.autograd.grad(run_network(base, x).square().sum(), x), expected)
    assert has_same_weights(network, before)


def test_quantized_weights_keep_class_and_scale(train_adapter):
    class Quantised(nn.Parameter):
        """Integers with a scale, as bitsandbytes keeps them."""

    class QuantisedLinear(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * self.weight.scale, self.bias)

    plain, quantised = tiny.build_pipeline("sana"), tiny.build_pipeline("sana")
    for layer, plain_layer in zip(quantised.transformer.modules(), plain.transformer.modules(), strict=True):
        if type(layer) is nn.Linear:
            layer.__class__ = QuantisedLinear
            layer.weight = Quantised((128 * layer.weight).to(torch.int8), False)
            layer.weight.scale = 1 / 128
            plain_layer.weight.data = layer.weight / 128
    quantised.transformer.is_quantized = True
    options = {"trains": "lora", "steps": 1}
    torch.testing.assert_close(train_adapter(quantised, **options), train_adapter(plain, "plain", **options))
    with pytest.raises(WtaflowError, match="cannot also be cast, offloaded or sharded"):
        train_adapter(quantised, offload=True)


def test_adapt_rejects_locked_output_directory_before_encoding(train_adapter, sd15, tmp_path):
    with open_job_directory(tmp_path / "out", World()), pytest.raises(WtaflowError, match="Another job"):
        train_adapter(sd15)
    assert not (tmp_path / "out/cache").exists()


def test_adapt_rejects_incompatible_settings(train_adapter, sd15, tmp_path):
    for options, message in (
        ({"trains": "all", "quantize": "float8"}, "Only frozen weights"),
        ({"offload": True, "fsdp": True}, "cannot offload"),
        ({"selection": "balanced", "crop": "buckets"}, "needs square crops"),
        ({"quantize": "nf4"}, "as it is loaded"),
    ):
        with pytest.raises(WtaflowError, match=message):
            train_adapter(sd15, **options)
    pipeline = copy.deepcopy(sd15)
    wtaflow.attach(pipeline, tiny.save_random_adapter("sd15", tmp_path / "adapter", trains="codes"))
    with pytest.raises(WtaflowError, match="detach"):
        train_adapter(pipeline)
    wtaflow.detach(pipeline)
    pipeline.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.raises(WtaflowError, match="unload_lora_weights"):
        train_adapter(pipeline)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"quantize": "float8"}, {"offload": True}], ids=str)
def test_memory_estimate_matches_gpu_weights(train_adapter, sd15, monkeypatch, options):
    gpu_bytes = Counter()

    def count_gpu_bytes(trainer, run_step):
        for weight in trainer.model.parameters():
            gpu_bytes[weight.requires_grad] += weight.nbytes * weight.is_cuda
        raise torch.OutOfMemoryError

    wrap_train_step(monkeypatch, count_gpu_bytes)
    monkeypatch.setattr("wtaflow.training.job.DivergenceDetector", lambda *_: None)
    with simulate_cuda(), pytest.raises(WtaflowError, match=r"ran out of memory\. \w"):
        train_adapter(sd15, device="cuda", **options)
    estimate = wtaflow.estimate_memory(sd15, **tiny.TRAINING | options)
    assert (estimate.frozen * 1e9, estimate.trained * 1e9) == pytest.approx(
        (gpu_bytes[False], 5 * gpu_bytes[True]), rel=0.01
    )


def test_blocks_stay_on_host_until_sharded(train_adapter, sd15, monkeypatch):
    class Started(Exception):
        pass

    def capture_model(model, *_, **__):
        raise Started(model)

    monkeypatch.setattr(adapting, "run_training", capture_model)
    monkeypatch.setattr(adapting, "init_distributed", lambda: World(size=2))
    monkeypatch.setattr(World, "run_on_main", lambda _, work: work())
    monkeypatch.setattr(World, "barrier", lambda _: None)
    with simulate_cuda():
        with pytest.raises(Started) as start:
            train_adapter(sd15, device="cuda", fsdp=True, crop="square")
        blocks = start.value.args[0].backbone.get_profile().get_blocks()
        matrices = [w for block in blocks for w in block.parameters() if w.ndim > 1 and not w.requires_grad]
        assert matrices and not any(weight.is_cuda for weight in matrices)


@pytest.fixture(scope="module")
def flux_configs(tmp_path_factory):
    """A pipeline's directory without weights, whose transformer has the size of FLUX.1's."""
    tiny.build_pipeline("flux").save_pretrained(directory := tmp_path_factory.mktemp("flux"))
    for weights in directory.rglob("*.safetensors"):
        weights.unlink()
    (directory / "transformer/config.json").write_text(json.dumps({"guidance_embeds": True}))
    return directory


def test_oversized_job_lists_alternatives_before_reading_weights(
    flux_configs, run_cli, captioned_directory, monkeypatch
):
    job = f"adapt {flux_configs} --trains lora --image-size 256"  # The tiny VAE makes that 4,096 tokens.
    printed = run_cli(f"{job} --dry-run --gpu-memory 24")
    assert "23.8 GB" in printed.splitlines()[0]
    assert "should fit: --quantize float8 (" in printed and "--offload (" in printed
    monkeypatch.setattr(adapting, "get_total_memory", lambda _: 16e9)
    error = run_cli(f"{job} --data captioned --out out --precision bf16", status=1)
    assert "there are 16.0 GB" in error and "--offload" in error and "float8" not in error


@pytest.mark.parametrize(
    ("memory_ratio", "hook"), [(1.1, None), (0.9, "CpuOffload"), (0.01, "AlignDevicesHook")]
)
def test_place_pipeline_selects_fastest_offloading_that_fits(memory_ratio, hook, sd15, tmp_path, monkeypatch):
    pipeline = copy.deepcopy(sd15)
    call = {"height": 8, "width": 8, "num_inference_steps": 1, "seeds": (0,)}
    wtaflow.attach(pipeline, tiny.save_random_adapter("sd15", tmp_path, trains="lora"))
    expected = tiny.generate_images(pipeline, "sd15", **call)
    size = device_placement.count_weight_bytes(pipeline.unet, pipeline.vae, pipeline.text_encoder)
    monkeypatch.setattr(
        device_placement,
        "get_total_memory",
        lambda _: memory_ratio * size / device_placement.MAX_WEIGHT_FRACTION,
    )
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    with simulate_cuda():
        device_placement.place_pipeline(pipeline, torch.device("cuda", 0))
        assert type(getattr(pipeline.unet, "_hf_hook", None)).__name__ == (hook or "NoneType")
        torch.testing.assert_close(tiny.generate_images(pipeline, "sd15", **call).cpu(), expected)


def test_oversized_text_encoders_use_sequential_offload(train_adapter, sd15, monkeypatch):
    expected = train_adapter(sd15, "whole", steps=1)
    pipeline = copy.deepcopy(sd15)
    monkeypatch.setattr(device_placement, "get_total_memory", lambda _: 0)
    torch.testing.assert_close(train_adapter(pipeline, steps=1), expected, atol=0, rtol=0)
    assert has_same_weights(pipeline.text_encoder, sd15.text_encoder)
