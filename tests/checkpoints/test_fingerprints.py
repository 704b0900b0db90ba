"""A model's fingerprint depends on its content and its codec's, and not on their paths."""

import shutil
from dataclasses import field, make_dataclass, replace
from pathlib import Path

import pytest
import torch
from helpers import CLASSES, DATA, has_same_weights, load_reference, randomize_weights
from safetensors.torch import load_file, save_file

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.codecs.codecs import load_codec
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.examples import ImageExamples
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.migrations.fingerprints import compute_version_1_fingerprint
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.output import SampleWriter
from wtaflow.storage.tensor_files import compute_weights_digest
from wtaflow.sweeps.frontier import group_rows
from wtaflow.sweeps.rows import read_rows

pytestmark = pytest.mark.usefixtures("no_report")

FAST = {"steps": 2, "precision": "fp32", "device": "cpu", "quiet": True}
GRID = {**FAST, "guidances": 0, "count": 9, "space": "fashion"}
CPU = torch.device("cpu")


def change_last_values(directory):
    """Edit the weights in place, keeping the file size and each tensor's first 16 values."""
    (path,) = Path(directory).glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for tensor in weights.values():
        tensor.view(-1)[16:] *= 1.5
    save_file(weights, path, {"format": "pt"})


@pytest.fixture
def project(tmp_path, vae):
    root = tmp_path / "project"
    codec = str(shutil.copytree(vae, root / "vae"))
    architecture = wtaflow.Architecture(
        depth=1, width=8, num_heads=2, patch_size=1, image_size=16, codec=codec
    )
    randomize_weights(wtaflow.create(architecture, CLASSES)).save(root / "model")
    return root


def draw_samples(source):
    return wtaflow.sample(wtaflow.load(source), count=2, steps=2, precision="fp32")


def train_project(root, images, steps):
    return wtaflow.train(root / "model", images, root / "run", batch_size=2, **FAST | {"steps": steps})


def test_moved_project_samples_and_resumes(project, images, tmp_path, monkeypatch):
    train_project(project, images, 2)
    rows = wtaflow.sweep(project / "model", images, project / "sweep", **GRID)
    before = draw_samples(project / "run")
    in_place = shutil.copytree(project, tmp_path / "copy")
    moved = project.rename(tmp_path / "moved")
    assert torch.equal(draw_samples(moved / "run"), before)
    assert has_same_weights(train_project(moved, images, 3), train_project(in_place, images, 3))
    monkeypatch.setattr(ModelEvaluator, "measure_point", None)
    assert wtaflow.sweep(moved / "model", images, moved / "sweep", **GRID) == rows


def test_copied_project_uses_copied_vae_and_copied_model_uses_original(project, tmp_path):
    before = draw_samples(project / "model")
    copy = shutil.copytree(project, tmp_path / "copy")
    assert compute_model_fingerprint(wtaflow.load(copy / "model")) == compute_model_fingerprint(
        wtaflow.load(project / "model")
    )
    assert torch.equal(draw_samples(shutil.copytree(project / "model", tmp_path / "far/away/model")), before)
    change_last_values(project / "vae")
    assert torch.equal(draw_samples(copy / "model"), before) and not torch.equal(
        draw_samples(project / "model"), before
    )


def test_missing_vae_is_reported_and_not_substituted(project, tmp_path):
    change_last_values((project / "vae").rename(tmp_path / "vae"))
    with pytest.raises(WtaflowError, match="VAE is no longer at"):
        draw_samples(project / "model")


def test_replaced_vae_is_detected(project, images, monkeypatch):
    def write_and_interrupt(self, start, batch, write=SampleWriter.write):
        write(self, start, batch)
        raise KeyboardInterrupt

    train_project(project, images, 2)
    (first,) = wtaflow.sweep(project / "model", images, project / "sweep", **GRID)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SampleWriter, "write", write_and_interrupt)
        wtaflow.generate(project / "model", project / "pngs", count=4, micro_batch_size=2, **FAST)
    change_last_values(project / "vae")
    with pytest.raises(WtaflowError, match="holds another job"):
        train_project(project, images, 3)
    with pytest.raises(WtaflowError, match="holds another job"):
        wtaflow.generate(project / "model", project / "pngs", count=4, **FAST)
    (second,) = wtaflow.sweep(project / "model", images, project / "sweep", **GRID)
    assert second.weights != first.weights and second.fd != first.fd


def test_vae_replaced_during_sampling_stops_job(project, monkeypatch):
    monkeypatch.setattr(SampleWriter, "write", lambda *_: change_last_values(project / "vae"))
    with pytest.raises(WtaflowError, match="replaced while this job ran"):
        wtaflow.generate(project / "model", project / "pngs", count=4, micro_batch_size=2, **FAST)


def test_training_keeps_initial_vae(project, images):
    examples = ImageExamples(images, None, wtaflow.load(project / "model").image_format)
    before = examples.load_batch(PerExampleRng(0, 0, 2))[0]
    change_last_values(project / "vae")
    assert torch.equal(examples.load_batch(PerExampleRng(0, 0, 2))[0], before)


def test_replaced_rae_part_is_reloaded(autoencoders, tmp_path):
    statistics = shutil.copy(autoencoders["rae"]["statistics"], tmp_path)
    image_format = ImageFormat(
        size=64, channels=3, codec="rae", **autoencoders["rae"] | {"statistics": statistics}
    )
    first = load_codec(image_format, CPU)
    assert load_codec(image_format, CPU) is first
    shutil.copy(autoencoders["raev2"]["statistics"], statistics)
    assert load_codec(image_format, CPU) is not first


def test_replaced_feature_encoder_starts_new_frontier(small_model, images, autoencoders, tmp_path):
    encoder = shutil.copytree(autoencoders["rae"]["encoder"], tmp_path / "encoder")
    options = GRID | {"space": str(encoder)}
    (first,) = wtaflow.sweep(small_model, images, tmp_path / "sweep", **options)
    change_last_values(encoder)
    (second,) = wtaflow.sweep(small_model, images, tmp_path / "sweep", **options)
    assert second.fd != first.fd and len(group_rows(read_rows(tmp_path / "sweep/sweep.csv"))) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_digest_covers_last_value(dtype):
    layers = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9)).to(dtype)
    before = compute_weights_digest("", layers)
    layers[0].weight.data[-1, -1] += 1
    assert compute_weights_digest("", layers) != before


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("sit", "8456e873e18cab4c"),
        ("repa", "c64ffa6d15ea9c30"),
        ("jit", "70716eac25fb82d9"),
        ("rae", "225bb0170eef03b8"),
        ("raev2", "7b4986029d5d4006"),
    ],
)
def test_fingerprints_match_version_1(family, expected):
    assert compute_model_fingerprint(load_reference(family)) == expected


@pytest.mark.parametrize("name", ["flow", "image_format", "config"])
def test_new_field_changes_fingerprint_only_if_not_default(small_model, name):
    owner = small_model.backbone if name == "config" else small_model
    before = compute_model_fingerprint(small_model)
    value = getattr(owner, name)
    extended_class = make_dataclass(
        "Later", [("added", tuple, field(default=(1, 2)))], bases=(type(value),), frozen=True, kw_only=True
    )
    setattr(owner, name, extended_class(**vars(value), added=[1, 2]))
    assert compute_model_fingerprint(small_model) == before
    setattr(owner, name, replace(getattr(owner, name), added=(3, 4)))
    assert compute_model_fingerprint(small_model) != before


def test_moved_version_1_project_resumes_sweep(vae, image_directory, tmp_path, monkeypatch):
    root = shutil.copytree(DATA / "version-1/outputs/project", tmp_path / "elsewhere")
    shutil.copytree(vae, root / "vae")
    model = wtaflow.load(root / "model")
    (before,) = read_rows(root / "sweep/sweep.csv")
    assert (
        f"w{compute_version_1_fingerprint(model)}" == before.weights != f"w{compute_model_fingerprint(model)}"
    )
    assert wtaflow.best_setting(root / "sweep", model)["steps"] == 2

    monkeypatch.setattr(ModelEvaluator, "measure_point", None)
    (row,) = wtaflow.sweep(model, image_directory, root / "sweep", **GRID)
    assert row.fd == before.fd and row.get_preview_path(root / "sweep").is_file()
    assert (
        read_rows(root / "sweep/sweep.csv") == [row] and row.weights == f"w{compute_model_fingerprint(model)}"
    )
