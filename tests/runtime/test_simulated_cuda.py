"""The simulated GPU computes real values, and raises the errors that a real one would."""

import pytest
import torch
from helpers import sample_normal
from simulated_cuda import CUDA, simulate_cuda

import wtaflow
from wtaflow.runtime import eight_bit, randomness

INVALID_OPERATIONS = {
    "sum": lambda gpu, host: gpu + host,
    "product": lambda gpu, host: gpu @ host,
    "layer": lambda gpu, host: torch.nn.Linear(16, 16)(gpu),
    "new tensor": lambda gpu, host: gpu * torch.ones(16),
    "cat": lambda gpu, host: torch.cat([gpu, host]),
    "stack of numbers": lambda gpu, host: torch.stack([gpu.sum(), host.sum()]),
    "in place": lambda gpu, host: host.sum().add_(gpu.sum()),
    "index": lambda gpu, host: host[gpu.argmax(1)],
    "numpy": lambda gpu, host: gpu.numpy(),
    "generator": lambda gpu, host: torch.randn(2, device="cuda", generator=torch.Generator()),
    "few int8 rows": lambda gpu, host: eight_bit.multiply_matrices(gpu.char(), gpu.char()),
    "column-major float8": lambda gpu, host: eight_bit.multiply_matrices(
        *[gpu.to(torch.float8_e4m3fn).T] * 2
    ),
}
SYNCHRONIZING_OPERATIONS = {
    "item": lambda gpu: gpu.sum().item(),
    "bool": lambda gpu: bool(gpu.any()),
    "cpu": lambda gpu: gpu.cpu(),
    "tolist": lambda gpu: gpu.tolist(),
    "mask": lambda gpu: gpu[gpu > 0],
    "upload": lambda gpu: torch.tensor([1.0], device="cuda"),
}


@pytest.mark.parametrize("name", INVALID_OPERATIONS)
def test_invalid_operation_raises(name):
    with simulate_cuda(), pytest.raises((RuntimeError, TypeError), match=r"cuda:0|cuBLAS"):
        INVALID_OPERATIONS[name](sample_normal(16, 16).cuda(), sample_normal(16, 16))


@pytest.mark.parametrize("name", SYNCHRONIZING_OPERATIONS)
def test_synchronization_is_counted_at_call_site(name):
    with simulate_cuda() as gpu:
        values = sample_normal(4, 4).pin_memory().to(CUDA, non_blocking=True) * torch.tensor(2.0)
        assert values.device == CUDA and not gpu.waits
        SYNCHRONIZING_OPERATIONS[name](values)
    assert [(file, count) for (_, file, _), count in gpu.waits.items()] == [("test_simulated_cuda.py", 1)]


def test_values_match_cpu_and_patches_are_removed(small_model):
    options = {"count": 3, "steps": 2, "decode": False, "precision": "fp32"}
    expected = wtaflow.sample(small_model, **options)
    with simulate_cuda():
        samples = wtaflow.sample(small_model.cuda(), **options)
        assert samples.is_cuda and torch.allclose(samples.cpu(), expected, atol=1e-5)
    assert samples.is_cpu


def test_injected_device_mismatch_is_detected(train, monkeypatch):
    monkeypatch.setattr(randomness, "copy_to_device", lambda values, _: values)
    train("fine on a CPU", steps=1)
    with simulate_cuda(), pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        train(steps=1, device="cuda")
