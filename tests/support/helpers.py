import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import wtaflow
from wtaflow.training.trainer import Trainer

DATA = Path(__file__).parents[1] / "data"
REFERENCE_LOAD_OPTIONS = {
    "sit": {"num_heads": 4},
    "repa": {"num_heads": 4},
    "jit": {"in_context_start": 2},
    "rae": {},
    "raev2": {"base_model_depth": 2},
}
"""The `load` options that cannot be inferred from the tiny checkpoints' shapes."""
CLASSES = ("cat", "dog", "owl")
CAPTIONS = ["a cat", "a dog on the roof", "a cat", "owl"]


def load_reference_tensors(name):
    return load_file(DATA / f"{name}.safetensors")


def load_reference_json(name):
    return json.loads((DATA / f"{name}.json").read_text())


def load_reference(family, **options):
    return wtaflow.load(DATA / f"{family}_tiny.safetensors", **REFERENCE_LOAD_OPTIONS[family], **options)


def extract_prefixed(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_matches(actual, expected, atol=1e-4):
    """Compare within the tolerance of the reference data."""
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=atol, rtol=1e-4)


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def randomize_weights(module, deviation=0.2, seed=0):
    for index, weight in enumerate(module.parameters()):
        weight.copy_(deviation * sample_normal(*weight.shape, seed=1000 * seed + index))
    return module


def has_same_weights(first, second):
    first_state = first.state_dict()
    second_state = second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def write_image_directory(directory, images, count=None):
    for index in range(count or len(images)):
        class_directory = directory / images.class_names[images.labels[index]].replace("/", "_")
        class_directory.mkdir(parents=True, exist_ok=True)
        images.load_image(index).save(class_directory / f"{index:04d}.png")
    return directory


def wrap_train_step(monkeypatch, wrapper):
    """Have `wrapper(trainer, train_step)` run each training step, by calling `train_step()`."""
    train_step = Trainer.train_step

    def run_wrapped_step(trainer, **options):
        return wrapper(trainer, lambda: train_step(trainer, **options))

    monkeypatch.setattr(Trainer, "train_step", run_wrapped_step)


def record_host_waits(monkeypatch, gpu):
    """Return a list that gets the host's waits for the simulated `gpu` in each training step."""
    waits = []

    def run_and_record(trainer, run_step):
        gpu.waits.clear()
        result = run_step()
        waits.append(dict(gpu.waits))
        return result

    wrap_train_step(monkeypatch, run_and_record)
    return waits


def run_before_step(step, action, monkeypatch):
    def run_step(trainer, train_step):
        if trainer.global_step + 1 == step:
            action()
        return train_step()

    wrap_train_step(monkeypatch, run_step)


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
