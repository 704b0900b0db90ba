"""The fast paths give the plain path's results."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import has_same_weights, randomize_weights, read_log, sample_normal, wrap_train_step
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_cuda import CUDA, simulate_cuda
from torch import nn

import wtaflow
from wtaflow.runtime import eight_bit, linears
from wtaflow.runtime.compilation import can_compile
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.precision import get_autocast_context

CPU = torch.device("cpu")
ACCELERATOR = choose_device()


def compute_loss_and_gradients(model):
    data = sample_normal(4, 4, 8, 8).to(model.device)
    labels = torch.arange(4, device=model.device)
    loss = wtaflow.wta_loss(
        model, data, labels, 3, precision="fp32", generator=torch.Generator().manual_seed(0)
    )
    return [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss, list(model.parameters())))]


def test_compiled_blocks_keep_names_losses_and_gradients(sit_with_codes):
    if not can_compile(CPU):
        pytest.skip("no C++ compiler")
    compiled = copy.deepcopy(sit_with_codes).compile()
    assert compiled.state_dict().keys() == sit_with_codes.state_dict().keys()
    torch.testing.assert_close(
        compute_loss_and_gradients(compiled), compute_loss_and_gradients(sit_with_codes), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("is_fast", [False, True])
def test_auto_precision_uses_bfloat16_only_on_fast_devices(monkeypatch, is_fast):
    monkeypatch.setattr("wtaflow.runtime.precision.has_native_bfloat16", lambda _: is_fast)
    with get_autocast_context(CPU, "auto"):
        assert (torch.eye(2) @ torch.eye(2)).dtype == (torch.bfloat16 if is_fast else torch.float32)


def test_auto_precision_uses_bfloat16_only_for_large_models(monkeypatch, small_model):
    monkeypatch.setattr("wtaflow.runtime.precision.has_native_bfloat16", lambda _: True)
    for model, uses_bfloat16 in ((small_model, False), (wtaflow.load("demo"), True)):
        auto, float32_result = (
            wtaflow.sample(model, count=1, steps=1, decode=False, precision=p) for p in ("auto", "fp32")
        )
        assert torch.equal(auto, float32_result) != uses_bfloat16


@pytest.fixture
def matmul_backend():
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("fp32_precision", "none"),
        ("fp32_precision", "ieee"),
        ("fp32_precision", "tf32"),
        ("allow_tf32", True),
    ],
)
def test_tf32_is_enabled_for_training_and_disabled_for_features(
    train, small_model, images, monkeypatch, matmul_backend, flag, value
):
    monkeypatch.setattr("wtaflow.evaluation.scoring.get_default_space", lambda _: "fashion")
    setattr(matmul_backend, flag, value)
    records = set()

    def record_flags(module, _):
        records.add((type(module).__name__, matmul_backend.fp32_precision == "tf32", torch.is_grad_enabled()))

    with simulate_cuda(), nn.modules.module.register_module_forward_pre_hook(record_flags):
        train(steps=1, device="cuda", evaluate_every=1, evaluate_count=4, reference=images)
    assert {is_tf32 for name, is_tf32, is_training in records if name == "SiT" and is_training} == {True}
    assert {is_tf32 for name, is_tf32, _ in records if name == "Conv2d"} == {False}  # The classifier's
    assert getattr(matmul_backend, flag) == value


def test_nonfinite_step_is_skipped_when_kernel_ignores_found_inf(train, monkeypatch):
    """Older MPS builds ignore it."""
    fused = torch._fused_adamw_
    expected = train("expected", steps=2, cooldown=0)

    def inject_nan(gradient):
        return gradient * (torch.nan if next(calls) == 3 else 1)

    def register_gradient_hook(trainer, train_step):
        if not trainer.global_step:
            trainer.model.backbone.head.out.weight.register_hook(inject_nan)
        return train_step()

    calls = itertools.count(1)
    wrap_train_step(monkeypatch, register_gradient_hook)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: fused(*a, **k | {"found_inf": None}))
    assert has_same_weights(train(steps=3, cooldown=0), expected)


@pytest.mark.parametrize(("kernel", "tolerance"), [("int8", 0.02), ("float8", 0.08)])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(rows=st.integers(4, 40), inputs=st.integers(8, 70), outputs=st.integers(8, 40), bias=st.booleans())
def test_8_bit_products_are_close_at_any_shape(kernel, tolerance, rows, inputs, outputs, bias):
    layer = randomize_weights(nn.Sequential(nn.Linear(inputs, outputs, bias)))
    x = sample_normal(2, rows, inputs)
    x[0] *= 1000  # An outlier token must not reduce the precision of the others.
    with torch.no_grad():
        with linears.substitute_weights(layer, linears.quantize_linear_weights(layer, list(layer), kernel)):
            quantized = layer(x)
        for actual, exact in zip(quantized, layer(x), strict=True):
            assert 0 < (actual - exact).norm() < tolerance * exact.norm()


def test_float8_accepts_transposed_input():
    """Sana's layers get one at a chunk size of 1."""
    weight = sample_normal(32, 32)
    x = sample_normal(1, 32, 48, seed=1).mT
    with simulate_cuda():
        quantized = eight_bit.EightBitLinear(weight.to(CUDA), "float8")(x.to(CUDA), None).cpu()
    assert (quantized - x @ weight.T).norm() < 0.08 * quantized.norm()


@pytest.mark.parametrize(("cost", "is_used"), [(0.5, True), (0.9, False), (6500, False)])
def test_8_bit_kernel_is_used_only_if_faster(train, monkeypatch, caplog, cost, is_used):
    """With a fake clock, the unquantized product takes 1 second and the 8-bit one takes `cost`."""
    multiply = eight_bit.multiply_matrices
    clock = SimpleNamespace(now=0.0)
    sizes = []

    def advance_clock():
        clock.now += 1
        return clock.now

    def multiply_with_cost(rows, weight):
        clock.now += cost - 1
        sizes.append(len(weight))
        return multiply(rows, weight)

    monkeypatch.setattr(eight_bit, "time", SimpleNamespace(perf_counter=advance_clock))
    monkeypatch.setattr(eight_bit, "multiply_matrices", multiply_with_cost)
    monkeypatch.setattr(eight_bit, "BENCHMARK_SIZES", {"cpu": 80})
    monkeypatch.setattr(eight_bit, "select_kernel", eight_bit.select_kernel.__wrapped__)
    quantized = train(selection="quantized", steps=1 if cost > 1 else 3)
    assert (set(sizes) != {80}) == is_used
    assert cost < 1 or len(sizes) == 2  # The benchmark stops early for a very slow kernel.
    assert is_used or has_same_weights(quantized, train("exact", steps=1 if cost > 1 else 3))


def test_disabled_autocast_uses_original_weights():
    model = randomize_weights(nn.Sequential(nn.Linear(8, 8)))
    x = sample_normal(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        weights = linears.freeze_linear_weights(model)
        bfloat16_result = model(x)
        with linears.substitute_weights(model, weights):
            assert torch.equal(model(x), bfloat16_result)
    expected = model(x)
    with linears.substitute_weights(model, weights):
        assert torch.equal(model(x), expected)


def test_only_long_jobs_compile_by_default(small_model):
    should_compile = small_model.backbone.get_profile().should_compile
    assert should_compile(None, CPU, 1e12) and not should_compile(None, CPU, 1e8)
    assert should_compile(True, CPU, 1) and not should_compile(False, CPU, 1e15)


def test_bfloat16_training_keeps_float32_weights_and_similar_loss(small_model, images, tmp_path):
    for precision in ("bf16", "fp32"):
        trained = wtaflow.train(
            small_model, images, tmp_path / precision, steps=5, precision=precision, quiet=True
        )
        assert {weight.dtype for weight in trained.parameters()} == {torch.float32}
    bfloat16_result, float32_result = (
        read_log(tmp_path / precision)[-1]["loss"] for precision in ("bf16", "fp32")
    )
    assert bfloat16_result != float32_result and bfloat16_result == pytest.approx(float32_result, rel=0.01)


@pytest.mark.skipif(ACCELERATOR == CPU, reason="no GPU")
def test_gpu_matches_cpu(sit_with_codes):
    moved = copy.deepcopy(sit_with_codes).to(ACCELERATOR)
    torch.testing.assert_close(
        compute_loss_and_gradients(moved), compute_loss_and_gradients(sit_with_codes), atol=1e-3, rtol=1e-3
    )
    options = {"count": 4, "steps": 4, "solver": "sde", "guidance": 1, "decode": False, "precision": "fp32"}
    actual = wtaflow.sample(moved, **options).cpu()
    expected = wtaflow.sample(sit_with_codes, **options)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
