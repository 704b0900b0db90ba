"""Model directories, and checkpoints of the original SiT."""

import argparse
import json
import os

import pytest
import torch
from helpers import assert_matches, has_same_weights, load_reference_tensors

import wtaflow
from wtaflow import WtaflowError

WEIGHTS = load_reference_tensors("sit_tiny")
IO = load_reference_tensors("sit_tiny_io")


@pytest.fixture
def load_saved(tmp_path):
    def save_and_load(content, **options):
        torch.save(content, tmp_path / "checkpoint.pt")
        return wtaflow.load(tmp_path / "checkpoint.pt", **{"num_heads": 4, "family": "sit", **options})

    return save_and_load


def test_model_directory_round_trips(sit_with_codes, tmp_path):
    sit_with_codes.class_names = tuple("αβγδεζηθικ")
    sit_with_codes.save(tmp_path)
    loaded = wtaflow.load(tmp_path)
    assert has_same_weights(loaded, sit_with_codes) and not loaded.training
    assert all(weight.requires_grad for weight in loaded.parameters())
    assert (loaded.flow, loaded.image_format, loaded.class_names) == (
        sit_with_codes.flow,
        sit_with_codes.image_format,
        sit_with_codes.class_names,
    )


def test_save_requires_overwrite_to_replace_model(sit, small_model, tmp_path):
    sit.save(tmp_path)
    with pytest.raises(WtaflowError, match="already exists"):
        small_model.save(tmp_path)
    small_model.save(tmp_path, overwrite=True)
    assert has_same_weights(wtaflow.load(tmp_path), small_model)


def test_load_reports_truncated_weights_and_newer_version(sit, tmp_path):
    sit.save(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(WtaflowError, match="truncated"):
        wtaflow.load(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"version": 99}))
    with pytest.raises(WtaflowError, match="version 99"):
        wtaflow.load(tmp_path)


def test_training_checkpoint_loads_ema_weights(load_saved, sit):
    raw = {name: torch.zeros_like(tensor) for name, tensor in WEIGHTS.items()}
    ema = {f"_orig_mod.module.{name}": tensor for name, tensor in WEIGHTS.items()}
    assert has_same_weights(
        load_saved({"model": raw, "ema": ema, "args": argparse.Namespace(model="SiT-S/2")}), sit
    )


def test_head_without_variance_channels_is_detected(load_saved):
    keys = ("final_layer.linear.weight", "final_layer.linear.bias")
    model = load_saved(
        WEIGHTS | {key: WEIGHTS[key].unflatten(0, (4, 8))[:, :4].flatten(0, 1) for key in keys}, family="sit"
    )
    assert not model.backbone.config.learn_sigma
    assert_matches(model.velocity(IO["x"], IO["t"], IO["y"]), IO["out"])


def test_half_precision_loads_as_float32(load_saved):
    model = load_saved({name: tensor.half() for name, tensor in WEIGHTS.items()})
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {key: value for key, value in WEIGHTS.items() if key != "blocks.1.attn.proj.bias"},
            "proj.bias is missing",
        ),
        (WEIGHTS | {"blocks.0.attn.q_norm.weight": torch.ones(8)}, "q_norm.weight is not expected"),
        (
            WEIGHTS | {"blocks.2.mlp.fc2.weight": torch.ones(128, 32)},
            r"fc2.weight is \[128, 32\], not \[32, 128\]",
        ),
        ({"ema": WEIGHTS, "args": argparse.Namespace(model="DiT-S/2")}, "not a flow"),
        ({"ema": WEIGHTS, "args": argparse.Namespace(path_type="GVP")}, "path_type GVP"),
        ({"weight": torch.ones(3)}, "not a .* checkpoint"),
        ([1, 2], "not a state dict"),
    ],
)
def test_import_refuses_mismatched_checkpoint(load_saved, content, message):
    with pytest.raises(WtaflowError, match=message):
        load_saved(content)


def test_unpublished_size_requires_num_heads(load_saved):
    with pytest.raises(WtaflowError, match="num_heads"):
        load_saved(WEIGHTS, num_heads=None)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_class_is_refused_without_running(tmp_path, is_zip):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "checkpoint.pt"
    torch.save({"ema": WEIGHTS, "extra": MkdirPayload()}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(WtaflowError, match="refused"):
        wtaflow.load(path)
    assert not (tmp_path / "ran").exists()


def test_load_reports_missing_or_corrupt_file(tmp_path):
    path = tmp_path / "model.pt"
    with pytest.raises(WtaflowError, match="no model at"):
        wtaflow.load(path)
    with pytest.raises(WtaflowError, match="not a model or a run"):
        wtaflow.load(tmp_path)
    torch.save(WEIGHTS, path)
    os.truncate(path, 100_000)
    with pytest.raises(WtaflowError, match="truncated"):
        wtaflow.load(path)
    path.write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(WtaflowError, match="web page"):
        wtaflow.load(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("DiT-XL-2-256x256.pt", WEIGHTS),
        ("checkpoint.pt", WEIGHTS),
        ("site.pt", {"ema": WEIGHTS}),
        ("last.pt", WEIGHTS | {"projectors.0.0.weight": torch.ones(2, 2)}),
    ],
)
def test_checkpoint_that_could_be_dit_is_refused(tmp_path, name, content):
    torch.save(content, tmp_path / name)
    with pytest.raises(WtaflowError, match="could be DiT"):
        wtaflow.load(tmp_path / name, num_heads=4)


def test_sit_is_identified_by_file_name_arguments_or_untrained_variance(tmp_path, sit):
    head = WEIGHTS["final_layer.linear.weight"].clone()
    head.unflatten(0, (4, 8))[:, 4:] = 0
    for name, content in {
        "SiT-XL-2-256x256.pt": WEIGHTS,
        "0050000.pt": {"ema": WEIGHTS, "args": argparse.Namespace(model="SiT-S/2")},
        "ema.pt": WEIGHTS | {"final_layer.linear.weight": head},
    }.items():
        torch.save(content, tmp_path / name)
        model = wtaflow.load(tmp_path / name, num_heads=4)
        assert model.flow == sit.flow
        assert_matches(model.velocity(IO["x"], IO["t"], IO["y"]), IO["out"])


def test_legacy_format_checkpoint_loads_unless_truncated(tmp_path, sit):
    path = tmp_path / "sit.pt"
    content = {"ema": WEIGHTS, "args": argparse.Namespace(model="SiT-S/2")}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    assert has_same_weights(wtaflow.load(path, num_heads=4), sit)
    for size in (100_000, 2000, 1001, 30, 1, 0):
        os.truncate(path, size)
        with pytest.raises(WtaflowError, match="truncated"):
            wtaflow.load(path, num_heads=4)
