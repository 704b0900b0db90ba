"""The released models at full size, on the meta device, and the names that fetch them."""

import argparse
from pathlib import Path

import pytest
import torch
from helpers import (
    DATA,
    REFERENCE_LOAD_OPTIONS,
    has_same_weights,
    load_reference,
    load_reference_json,
    load_reference_tensors,
)

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.original.importing import import_checkpoint
from wtaflow.checkpoints.original.key_maps import get_original_shapes
from wtaflow.checkpoints.presets import PRESETS
from wtaflow.config import ImportConfig

RELEASED = [
    *(("sit", name, name) for name in load_reference_json("sit_keys")["models"] if name in PRESETS),
    ("repa", "SiT-XL/2", "REPA-XL/2"),
    ("jit", "JiT-H/16", "JiT-H/16"),
    ("rae", "DiTDH-XL", "RAE-XL"),
    ("rae", "DiTDH-S", "RAE-S"),
    ("raev2", "imagenet-dinov3l-k7", "RAEv2"),
]


@pytest.mark.parametrize(("family", "name", "preset"), RELEASED)
def test_full_size_checkpoint_imports_without_options(family, name, preset):
    reference = load_reference_json(f"{family}_keys")["models"][name]
    state = {key: torch.empty(shape, device="meta") for key, shape in reference["keys"].items()}
    model = import_checkpoint(state, Path(PRESETS[preset].source), ImportConfig())
    expected = {
        key.removeprefix("net."): tuple(shape)
        for key, shape in reference["keys"].items()
        if "projectors" not in key
    }
    assert get_original_shapes(model.backbone) == expected
    assert model.backbone.config == PRESETS[preset].config
    assert (model.image_format.size, model.image_format.mirror) == (256, family != "raev2")
    assert model.flow == load_reference(family).flow
    if family in ("sit", "jit"):
        assert model.count_macs() == reference["forward_macs"]
    if family.startswith("rae"):
        assert sum(weight.numel() for weight in model.parameters()) == reference["num_parameters"]


@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "_orig_mod.module."])
def test_jit_checkpoint_loads_first_ema_and_noise_scale(tmp_path, prefix):
    weights = {prefix + name: tensor for name, tensor in load_reference_tensors("jit_tiny").items()}
    other = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    arguments = argparse.Namespace(model="JiT-B/32", noise_scale=2.0)
    torch.save(
        {"model": other, "model_ema1": weights, "model_ema2": other, "args": arguments}, tmp_path / "last.pth"
    )
    model = wtaflow.load(tmp_path / "last.pth", in_context_start=2)
    assert has_same_weights(model, load_reference("jit")) and model.flow.noise_scale == 2


def test_repa_checkpoint_loads_with_old_keys_or_without_projectors(tmp_path):
    path = tmp_path / "last.pt"
    weights = load_reference_tensors("repa_tiny")
    torch.save(
        {name.replace("blocks.2.", "decoder_blocks.0."): tensor for name, tensor in weights.items()}, path
    )
    assert has_same_weights(wtaflow.load(path, num_heads=4), load_reference("repa"))
    torch.save({name: tensor for name, tensor in weights.items() if "projectors" not in name}, path)
    assert wtaflow.load(path, num_heads=4, family="repa").flow.noise_at == 1
    with pytest.raises(WtaflowError, match="could be SiT or REPA"):
        wtaflow.load(path, num_heads=4)


@pytest.mark.parametrize("family", REFERENCE_LOAD_OPTIONS)
def test_any_missing_key_is_refused(family):
    weights = load_reference_tensors(f"{family}_tiny")
    for missing in (name for name in weights if not name.startswith("projectors") and "blocks.1" not in name):
        remaining = {name: tensor for name, tensor in weights.items() if name != missing}
        with pytest.raises(WtaflowError, match="do not fit the model"):
            import_checkpoint(remaining, Path(f"{family}.pt"), ImportConfig(**REFERENCE_LOAD_OPTIONS[family]))


def test_options_are_checked_against_shapes():
    assert load_reference("rae", num_heads=(4, 3)).backbone.config.wide_heads == 3
    with pytest.raises(WtaflowError, match=r"show num_heads \[4, 3\]"):
        load_reference("rae", num_heads=(2, 3))
    with pytest.raises(WtaflowError, match="keys of repa, not of sit"):
        wtaflow.load(DATA / "repa_tiny.safetensors", family="sit")


def test_cached_preset_loads_offline_and_logs_licence(hub_cache, sit, caplog):
    with pytest.raises(WtaflowError, match="cannot be fetched from nyu-visionx/SiT-collections"):
        wtaflow.load("SiT-B/2")
    torch.save(
        load_reference_tensors("sit_tiny"), hub_cache("nyu-visionx/SiT-collections") / "SiT-B-2-256.pt"
    )
    with caplog.at_level("INFO", "wtaflow"):
        assert has_same_weights(wtaflow.load("sit-b-2", num_heads=4), sit)
    assert "MIT" in caplog.text and "3 blocks of width 32" in caplog.text


def test_hub_id_loads_model_directory(hub_cache, sit_with_codes):
    sit_with_codes.save(hub_cache("someone/model"))
    assert has_same_weights(wtaflow.load("someone/model"), sit_with_codes)
    with pytest.raises(WtaflowError, match=r"no file or directory at someone/other, and .* the Hub"):
        wtaflow.load("someone/other")


def test_preset_outside_hub_reports_its_source():
    with pytest.raises(WtaflowError, match="LTH14/JiT"):
        wtaflow.load("JiT-H/16")
