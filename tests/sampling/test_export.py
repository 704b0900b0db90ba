"""Exporting the sampler as a `torch.export` program or as ONNX."""

import copy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import assert_matches, has_same_weights, randomize_weights, sample_normal
from torch import nn

import wtaflow
from wtaflow.backbones import embeddings
from wtaflow.backbones.jit import JiT, JiTConfig
from wtaflow.backbones.rae import RAE, RAEConfig
from wtaflow.backbones.raev2 import RAEv2, RAEv2Config
from wtaflow.backbones.toy import ToyConfig, ToyMlp
from wtaflow.core.conditioning import map_conditions
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError
from wtaflow.sampling.export_formats import Pt2Format
from wtaflow.sampling.exporting import export

TINY = {"depth": 1, "width": 16, "num_heads": 2, "input_size": 4, "channels": 3, "num_classes": 4}
WIDE = {"wide_depth": 1, "wide_width": 16, "wide_heads": 2}
TASKS = ["lift", "push", ""]
BATCH = {
    "obs": {"state": sample_normal(5, 3), "speed": sample_normal(5, 3, seed=1)},
    "is_pad": sample_normal(5, 4) > 0,
    "about": {"task": ["lift", "push", "lift", "lift", "push"]},
}
TENSORS = {"obs": BATCH["obs"], "is_pad": BATCH["is_pad"]}
"""The entries of `BATCH` that are inputs of the program."""

STANDALONE_SCRIPT = """
import sys
import torch

sys.modules["wtaflow"] = None  # Importing it now fails.
for name, calls in torch.load("calls.pt").items():
    program = torch.export.load(name).module()
    for inputs, expected in calls:
        torch.testing.assert_close(program(*inputs), expected, atol=1e-4, rtol=1e-4)
        print(name, len(expected))
"""


class RobotPolicy(nn.Module):
    """A policy on nested conditions, written with `len` as users write it."""

    def __init__(self, reads_task):
        super().__init__()
        self.reads_task = reads_task
        self.task = nn.Embedding(len(TASKS), 2)
        self.context = nn.Linear(6, 48)
        self.first = nn.Linear(2, 48)
        self.second = nn.Linear(48, 48)
        self.last = nn.Linear(48, 2)

    def forward(self, x, t, obs, is_pad, about):
        tasks = torch.tensor([TASKS.index(task) for task in about["task"]]) if self.reads_task else None
        task = x.new_zeros(len(x), 2) if tasks is None else self.task(tasks)
        context = self.context(torch.cat([obs["state"] - 2 * obs["speed"], t.view(len(x), 1), task], dim=1))
        return self.last(self.second((self.first(x) + context[:, None]).tanh())) * ~is_pad[..., None]


class UnconditionalMlp(nn.Module):
    """An unconditional network, whose output goes through `output_fn`."""

    def __init__(self, output_fn):
        super().__init__()
        self.first = nn.Linear(2, 8)
        self.last = nn.Linear(8, 2)
        self.output_fn = output_fn

    def forward(self, x, t):
        return self.output_fn(self.last((self.first(x) + t[:, None]).tanh()))


def build_policy(reads_task=False):
    null = {"obs": {"state": torch.zeros(3)}, "about": {"task": ""}}
    example = (sample_normal(5, 4, 2), BATCH)
    return randomize_weights(
        wtaflow.wrap(RobotPolicy(reads_task), wtaflow.Flow(), "first", example=example, null=null)
    )


def build_mlp(output_fn):
    model = randomize_weights(
        wtaflow.wrap(UnconditionalMlp(torch.tanh), wtaflow.Flow(), "first", example=sample_normal(4, 2))
    )
    model.backbone.module.output_fn = output_fn
    return model


@pytest.fixture
def toy():
    return randomize_weights(FlowModel(ToyMlp(ToyConfig(depth=1, width=8)), wtaflow.Flow()))


def take_rows(count, conditions):
    return map_conditions(lambda values: values[:count], conditions)


def build_test_case(model, count, conditions=None, tensors=None, **options):
    """Return a program's inputs for `count` samples, and the output of `sample` for them."""
    noise, code = (
        sample_normal(count, *model.backbone.shape, seed=7),
        sample_normal(count, model.code_dim, seed=8),
    )
    keywords = {
        "labels": take_rows(count, conditions),
        "noise": noise,
        "code": code if model.code_dim else None,
    }
    inputs = (noise, code) if conditions is None else (noise, code, take_rows(count, tensors or conditions))
    return inputs, wtaflow.sample(model, **keywords, decode=False, precision="fp32", **options)


def assert_reproduces(path, *arguments, **options):
    inputs, expected = build_test_case(*arguments, **options)
    assert_matches(torch.export.load(path).module()(*inputs), expected)


def open_onnx_session(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.fixture
def needs_onnx():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")


def test_programs_run_at_any_batch_size_without_wtaflow(small_model, toy, tmp_path):
    labels = torch.tensor([2, 0, 1, 3, 1])
    cases = {
        "images.pt2": (
            randomize_weights(small_model.add_codes()),
            labels,
            None,
            {"steps": 1, "guidance": 1.5},
        ),
        "robot.pt2": (build_policy(), BATCH, TENSORS, {"steps": 2, "solver": "heun", "code_scale": -0.5}),
        "toy.pt2": (toy, None, None, {"steps": 3, "solver": "multistep", "time_shift": 2}),
    }
    calls = {}
    for name, (model, conditions, tensors, options) in cases.items():
        export(model, tmp_path / name, conditions=tensors and conditions, **options)
        calls[name] = [build_test_case(model, count, conditions, tensors, **options) for count in (1, 2, 5)]
    torch.save(calls, tmp_path / "calls.pt")
    result = subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [f"{name} {count}" for name in cases for count in (1, 2, 5)], (
        result.stderr
    )


@pytest.mark.parametrize(
    ("backbone", "config", "options"),
    [
        (JiT, JiTConfig(**TINY, patch_size=2, bottleneck=4, in_context_start=0, context_tokens=2), {}),
        (RAE, RAEConfig(**TINY, **WIDE), {}),
        (
            RAEv2,
            RAEv2Config(**TINY, **WIDE, base_model_depth=1),
            {"protocol": "raev2", "guidance": 1.0, "guided_channels": 2},
        ),
    ],
    ids=["jit", "rae", "raev2"],
)
def test_every_backbone_exports_and_still_samples(backbone, config, options, tmp_path):
    model = randomize_weights(
        FlowModel(backbone(config), wtaflow.Flow(prediction="data", floor=0.05)).add_codes()
    )
    embeddings.get_rotary_table.cache_clear()  # Tracing must not leave tables without values in the cache.
    path = export(model, tmp_path / "sampler.pt2", steps=1, **options)
    assert_reproduces(path, model, 4, torch.tensor([3, 1, 0, 2]), steps=1, **options)


def test_export_defaults_to_stored_settings_and_guide(toy, tmp_path):
    guide = randomize_weights(copy.deepcopy(toy).add_codes(), seed=1)
    model = randomize_weights(toy.add_codes())
    options = {"guide": guide, "guidance": 2.0, "guidance_window": (0.2, 0.6), "guide_shares_code": True}
    model.sampling = options | {"steps": 50, "solver": "multistep"}
    path = export(model, tmp_path / "sampler.pt2", steps=3)
    model.sampling = {}
    assert_reproduces(path, model, 4, steps=3, solver="multistep", **options)


def test_lora_export_does_not_modify_model(tmp_path):
    pytest.importorskip("peft")
    model = randomize_weights(wrap_policy(example=(ACTIONS, CONDITIONS), trains="lora", lora_rank=2)).train()
    before = copy.deepcopy(model)
    path = export(model, tmp_path / "sampler.pt2", conditions=take_rows(1, CONDITIONS), steps=1, guidance=1.0)
    assert has_same_weights(model, before) and model.training
    assert [w.requires_grad for w in model.parameters()] == [w.requires_grad for w in before.parameters()]
    assert_reproduces(path, model, 6, CONDITIONS, steps=1, guidance=1.0)


def test_diffusers_upsampler_does_not_limit_batch_size(tmp_path):
    class Upsampling(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Conv2d(1, 1, 2, stride=2)
            self.up = pytest.importorskip("diffusers.models.upsampling").Upsample2D(1)

        def forward(self, x, t):
            return self.up(self.down(x))

    model = randomize_weights(
        wtaflow.wrap(Upsampling(), wtaflow.Flow(), "down", example=sample_normal(2, 1, 4, 4))
    )
    assert_reproduces(export(model, tmp_path / "sampler.pt2", steps=1), model, 70, steps=1)


def test_model_without_codes_ignores_code_of_any_width(toy, tmp_path):
    program = torch.export.load(export(toy, tmp_path / "sampler.pt2", steps=1)).module()
    (noise, _), expected = build_test_case(toy, 4, steps=1)
    for width in (0, 1, 8, 11):
        assert_matches(program(noise, sample_normal(4, width)), expected)


def test_string_conditions_are_constants_or_rejected(tmp_path):
    model = build_policy(reads_task=True)
    path = tmp_path / "sampler.pt2"
    with pytest.raises(WtaflowError, match="depend on the strings in about/task"):
        export(model, path, conditions=BATCH, steps=1)
    push_batch = BATCH | {"about": {"task": ["push"] * 5}}
    export(model, path, conditions=push_batch, steps=1, guidance=1.0)
    assert_reproduces(path, model, 4, push_batch, TENSORS, steps=1, guidance=1.0)
    assert "len" not in globals()


def test_export_contains_no_local_paths_or_example_values(tmp_path):
    path = export(build_policy(), tmp_path / "sampler.pt2", conditions=BATCH, steps=1)
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for private in (Path(__file__).parent, Path(wtaflow.__file__).parent, Path(torch.__file__).parent):
        assert str(private).encode() not in content
    assert BATCH["obs"]["state"][0].numpy().tobytes() not in content


@pytest.mark.usefixtures("needs_onnx")
def test_onnx_runtime_runs_a_guided_transformer_without_codes(small_model, tmp_path):
    session = open_onnx_session(export(small_model, tmp_path / "sampler.onnx", steps=1, guidance=1.0))
    for count, width in ((1, 0), (5, 8)):
        (noise, _, labels), expected = build_test_case(
            small_model, count, torch.arange(5) % 3, steps=1, guidance=1.0
        )
        inputs = {"noise": noise, "code": sample_normal(count, width), "conditions": labels}
        (samples,) = session.run(["samples"], {name: values.numpy() for name, values in inputs.items()})
        assert_matches(torch.from_numpy(samples), expected)


@pytest.mark.usefixtures("needs_onnx")
def test_onnx_names_nested_conditions_and_stores_each_weight_once(tmp_path):
    model = build_policy()
    path = export(model, tmp_path / "sampler.onnx", conditions=BATCH, steps=2)
    (noise, code, _), expected = build_test_case(model, 5, BATCH, steps=2)
    inputs = {"noise": noise, "code": code, "conditions.is_pad": BATCH["is_pad"]}
    inputs |= {f"conditions.obs.{name}": values for name, values in BATCH["obs"].items()}
    session = open_onnx_session(path)
    (samples,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    assert_matches(torch.from_numpy(samples), expected)
    assert {input_info.shape[0] for input_info in session.get_inputs()} == {"batch"}
    content = path.read_bytes()
    weight = model.backbone.module.second.weight.detach()
    assert content.count(weight[0, 0].numpy().tobytes()) == 1
    assert Path(__file__).name.encode() not in content


@pytest.mark.usefixtures("needs_onnx")
def test_large_onnx_weights_use_external_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    model = build_mlp(torch.tanh)
    path = export(model, tmp_path / "sampler.onnx", steps=1)
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"sampler.onnx", "sampler.onnx.data"}
    (noise, code), expected = build_test_case(model, 4, steps=1)
    (samples,) = open_onnx_session(path).run(None, {"noise": noise.numpy(), "code": code.numpy()})
    assert_matches(torch.from_numpy(samples), expected)


@pytest.mark.parametrize(
    ("output_fn", "message"),
    [
        (lambda v: v + torch.randn_like(v), "does not give the samples of wtaflow.sample"),
        (lambda v: v if v.sum() > 0 else -v, "cannot record this network"),
        (lambda v: torch.stack(list(v)), "cannot record this network"),
        (lambda v: v / 0, "not finite"),
    ],
    ids=["random", "branching", "looping", "infinite"],
)
def test_failed_export_leaves_no_file(output_fn, message, tmp_path):
    with pytest.raises(WtaflowError, match=message):
        export(build_mlp(output_fn), tmp_path / "sampler.pt2", steps=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("needs_onnx")
def test_onnx_error_names_unsupported_operator(tmp_path):
    with pytest.raises(WtaflowError, match=r"cannot be written as ONNX.*i0"):
        export(build_mlp(torch.i0), tmp_path / "sampler.onnx", steps=1)
    assert not list(tmp_path.iterdir())


def test_invalid_export_arguments_raise(small_model, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript.optimizer", None)
    for model, name, options, message in [
        (small_model, "a.pt", {}, "must end in .pt2"),
        (small_model, "a.onnx", {}, r"pip install '\.\[onnx\]'"),
        (small_model, "a.pt2", {"solver": "sde"}, "draws new noise"),
        (small_model, "a.pt2", {"protocol": "sit"}, "draws new noise"),
        (small_model, "a.pt2", {"resample_codes": True}, "draws a code"),
        (small_model, "a.pt2", {"conditions": [0, 1, 2, 9]}, "from 0 to 2"),
        (small_model, "a.pt2", {"guide": "internal", "guidance": 1.0}, "no early head"),
        (toy, "a.pt2", {"guidance": 1.0}, "no null label"),
        (toy, "a.pt2", {"conditions": [0]}, "takes no conditions"),
        (wrap_policy(), "a.pt2", {}, "shape of this model's samples"),
        (build_policy(), "a.pt2", {}, "Give an example batch"),
        (
            build_policy(),
            "a.pt2",
            {"conditions": BATCH | {"is_pad": BATCH["is_pad"][:2]}},
            r"have \[2, 5\] rows",
        ),
    ]:
        with pytest.raises(WtaflowError, match=message):
            export(model, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_write_error_keeps_previous_export(toy, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    path = export(toy, tmp_path / "toy.pt2", steps=1)
    previous_bytes = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = Pt2Format.write

    def write_with_size_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_bytes) // 2, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(Pt2Format, "write", write_with_size_limit)
    with pytest.raises(OSError, match="File too large"):
        export(toy, path, steps=2, overwrite=True)
    assert path.read_bytes() == previous_bytes and not list(tmp_path.glob(".partial*"))


def test_overwrite_replaces_only_previous_export(toy, tmp_path):
    path = export(toy, tmp_path / "sampler.pt2", steps=1)
    with pytest.raises(WtaflowError, match="already exists"):
        export(toy, path, steps=2)
    assert_reproduces(export(toy, path, steps=2, overwrite=True), toy, 4, steps=2)
    path.write_text("mine")
    with pytest.raises(WtaflowError, match="did not write it"):
        export(toy, path, steps=1, overwrite=True)
    assert path.read_text() == "mine"
