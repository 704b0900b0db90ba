"""Tests that need a CUDA GPU. benchmarks/gpu.sh runs these."""

import copy

import pytest
import torch
from helpers import read_log, sample_normal, wrap_train_step

import wtaflow
from wtaflow.runtime import eight_bit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
SELECTIONS = ("exact", "quantized", "screened", "balanced")
GPU_OPTIONS = {"device": "cuda", "precision": "bf16", "batch_size": 32, "cooldown": 0, "min_gain": -9}


@pytest.mark.parametrize("kernel", ["int8", "float8"])
@pytest.mark.parametrize("shape", [(3, 85, 30), (512, 1152, 1152)])
def test_8_bit_products_are_close(kernel, shape):
    if kernel == "float8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no float8 on this GPU")
    rows, inputs, outputs = shape
    weight, x = sample_normal(outputs, inputs).cuda(), sample_normal(inputs, rows, seed=1).cuda().T
    quantized = eight_bit.EightBitLinear(weight, kernel)(x, None)
    assert 0 < (quantized - x @ weight.T).norm() < 0.08 * quantized.norm()


@pytest.mark.parametrize("selection", SELECTIONS)
def test_training_step_never_synchronizes_with_gpu(train, monkeypatch, fast_int8, selection):
    checked_steps = []

    def forbid_sync(trainer, train_step):
        if trainer.global_step > 3:
            checked_steps.append(trainer.global_step)
            torch.cuda.set_sync_debug_mode("error")
        try:
            return train_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    wrap_train_step(monkeypatch, forbid_sync)
    train(selection=selection, clip_norm=1, **GPU_OPTIONS)
    assert checked_steps == [4, 5]


def test_compiled_training_with_checkpointing_matches_eager(train, tmp_path, fast_int8):
    train("eager", selection="quantized", **GPU_OPTIONS)
    train(selection="quantized", compile=True, activation_checkpointing=True, **GPU_OPTIONS)
    compiled, eager = (read_log(tmp_path / name)[-1]["loss"] for name in ("run", "eager"))
    assert compiled == pytest.approx(eager, rel=0.02)


def test_compiled_bfloat16_sampling_matches_cpu(sit_with_codes):
    options = {"count": 4, "steps": 4, "guidance": 1, "decode": False}
    actual = wtaflow.sample(copy.deepcopy(sit_with_codes).cuda().compile(), **options).cpu()
    expected = wtaflow.sample(sit_with_codes, precision="fp32", **options)
    assert (actual - expected).norm() < 0.05 * expected.norm()
