"""Loading from and pushing to the Hub, against a mock."""

import copy
import json
import shutil

import pytest
import torch
from helpers import CLASSES, has_same_weights, load_reference, load_reference_tensors, sample_normal
from mock_hub import REPOSITORY
from safetensors.torch import save
from tiny_diffusion import build_dit_pipeline, diffusers, edit_json

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.codecs.codecs import load_codec


@pytest.fixture
def versions(hub, architecture, tmp_path):
    """Two models that were pushed in turn. The first commit has the tags v1 and refs/pr/1."""
    models = [wtaflow.create(architecture, CLASSES, seed=seed) for seed in (0, 1)]
    for model in models:
        model.save(tmp_path / "pushed", overwrite=True)
        wtaflow.push(tmp_path / "pushed", REPOSITORY)
    hub.refs["v1"] = hub.refs["refs/pr/1"] = next(iter(hub.commits))
    return models


@pytest.fixture
def project(tmp_path):
    """A directory with a model and its guide, whose local VAE records a path and has an unrelated file."""
    directory = tmp_path / "private-project"
    build_dit_pipeline(classes=3).save_pretrained(directory / "dit")
    edit_json(directory / "dit/vae/config.json", _name_or_path=str(directory / "vae-run"))
    (directory / "dit/vae/notes.txt").write_text("private-project")
    model = wtaflow.load(directory / "dit")
    model.sampling = {"guide": copy.deepcopy(model), "guidance": 1.0, "steps": 2}
    model.save(directory / "model")
    return directory


def test_load_uses_latest_commit_or_offline_cache(hub, versions, monkeypatch):
    latest = hub.refs["main"]
    hub.refs["main"] = hub.refs["v1"]
    assert has_same_weights(wtaflow.load(REPOSITORY), versions[0])
    hub.refs["main"] = latest
    for _ in range(2):
        assert has_same_weights(wtaflow.load(REPOSITORY), versions[1])
    assert hub.downloaded_names.count("model.safetensors") == 2
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert has_same_weights(wtaflow.load(REPOSITORY), versions[1])


def test_revision_selects_commit(hub, versions, run_cli, tmp_path):
    for revision in ("v1", "refs/pr/1", hub.refs["v1"]):
        assert has_same_weights(wtaflow.load(REPOSITORY, revision=revision), versions[0])
        assert has_same_weights(wtaflow.load(f"{REPOSITORY}@{revision}"), versions[0])
    run_cli(f"import {REPOSITORY} --revision v1 --out imported")
    assert has_same_weights(wtaflow.load(tmp_path / "imported"), versions[0])


def test_invalid_revision_is_refused(versions, tmp_path):
    with pytest.raises(WtaflowError, match="cannot be fetched"):
        wtaflow.load(REPOSITORY, revision="v9")
    with pytest.raises(WtaflowError, match="conflicts with revision='main'"):
        wtaflow.load(f"{REPOSITORY}@v1", revision="main")
    for source in ("demo", tmp_path / "pushed"):
        with pytest.raises(WtaflowError, match="needs a source on the Hub"):
            wtaflow.load(source, revision="v1")


def test_single_file_is_refreshed_and_accepts_revision(hub):
    address = f"hf://{REPOSITORY}/sit.safetensors"
    weights = load_reference_tensors("sit_tiny")
    first_commit = hub.commit_files({"sit.safetensors": save(weights)})
    first = wtaflow.load(address, num_heads=4)
    hub.commit_files({"sit.safetensors": save({name: 2 * tensor for name, tensor in weights.items()})})
    assert not has_same_weights(wtaflow.load(address, num_heads=4), first)
    assert has_same_weights(wtaflow.load(address, num_heads=4, revision=first_commit), first)


def test_revision_pins_pipeline_network_and_vae(hub, tmp_path):
    pipeline = build_dit_pipeline(classes=3)
    pipeline.save_pretrained(tmp_path / "dit")
    expected = wtaflow.sample(wtaflow.load(tmp_path / "dit"), count=2, steps=2)
    hub.refs["v1"] = hub.commit_directory(tmp_path / "dit")
    with torch.no_grad():
        pipeline.transformer.proj_out_2.bias += 1
        pipeline.vae.decoder.conv_out.bias += 1
    pipeline.save_pretrained(tmp_path / "dit")
    hub.commit_directory(tmp_path / "dit")
    wtaflow.load(REPOSITORY, revision="v1").save(tmp_path / "model")
    assert torch.equal(wtaflow.sample(wtaflow.load(tmp_path / "model"), count=2, steps=2), expected)
    assert wtaflow.load(REPOSITORY).image_format.codec == f"hf://{REPOSITORY}/vae"


def test_foreign_repository_is_refused_before_downloading_weights(hub):
    hub.commit_files({"config.json": b"{}", "model.safetensors": b"weights"})
    with pytest.raises(WtaflowError, match="not a wtaflow model or a pipeline"):
        wtaflow.load(REPOSITORY)
    assert hub.downloaded_names == ["config.json"]


def test_evaluate_accepts_hub_id(versions, images):
    options = {"space": "fashion", "count": 8, "steps": 1, "quiet": True}
    expected = wtaflow.evaluate(versions[1], images, **options).score
    assert wtaflow.evaluate(REPOSITORY, images, **options).score == expected
    with pytest.raises(WtaflowError, match=r"no images at missing.samples\.npz"):
        wtaflow.evaluate("missing/samples.npz", images)


def test_evaluate_prefers_local_directory_to_hub_id(versions, images, image_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_directory, REPOSITORY)
    assert wtaflow.evaluate(REPOSITORY, images, space="fashion", quiet=True).count == len(images)


def test_push_to_public_repository_requires_public(hub, small_model, run_cli, tmp_path):
    small_model.save(tmp_path / "model")
    (tmp_path / "model/.partial-wtaflow-1-config.json").touch()
    hub.is_private = False
    assert "--public" in run_cli(f"push model {REPOSITORY}", status=1)
    assert not hub.commits
    run_cli(f"push model {REPOSITORY} --public")
    assert sorted(hub.files) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("public", [False, True])
def test_new_repository_is_private_unless_public(hub, small_model, tmp_path, public):
    small_model.save(tmp_path)
    wtaflow.push(tmp_path, REPOSITORY, public=public)
    assert hub.is_private is not public


@pytest.mark.parametrize("is_guide_external", [False, True])
def test_push_uploads_vae_and_guide_without_local_paths(hub, project, tmp_path, is_guide_external):
    if is_guide_external:
        model = wtaflow.load(project / "model")
        model.sampling["guide"].save(project / "weak")
        model.sampling["guide"] = project / "weak"
        shutil.rmtree(project / "model")
        model.save(project / "model")
    expected = wtaflow.sample(wtaflow.load(project / "model"), count=2)
    local_config = (project / "model/config.json").read_bytes()
    wtaflow.push(project / "model", REPOSITORY)
    assert (project / "model/config.json").read_bytes() == local_config
    assert not any(b"private-project" in content for content in hub.files.values())
    assert sum(name.startswith("codec_files/") for name in hub.files) == 2

    shutil.rmtree(project)
    loaded = wtaflow.load(REPOSITORY)
    assert torch.equal(wtaflow.sample(loaded, count=2), expected)
    loaded.save(tmp_path / "copy")
    assert torch.equal(wtaflow.sample(wtaflow.load(tmp_path / "copy"), count=2), expected)


def test_push_replaces_previous_codec_and_keeps_other_files(hub, project):
    hub.commit_files({"codec_files/0123/config.json": b"{}", "LICENSE": b"MIT"})
    wtaflow.push(project / "model", REPOSITORY)
    assert "LICENSE" in hub.files and "codec_files/0123/config.json" not in hub.files


@pytest.mark.parametrize("name", ["dit/vae", "model/guide"])
def test_push_refuses_missing_vae_or_guide_before_creating_repository(hub, project, name):
    shutil.rmtree(project / name)
    with pytest.raises(WtaflowError, match=name.partition("/")[2]):
        wtaflow.push(project / "model", REPOSITORY)
    assert hub.is_private is None


def test_push_keeps_hub_codec_and_guide_as_names(hub, sit, tmp_path):
    sit.sampling = {"guide": "SiT-B/2"}
    sit.save(tmp_path)
    wtaflow.push(tmp_path, REPOSITORY)
    assert json.loads(hub.files["config.json"]) == json.loads((tmp_path / "config.json").read_bytes())


@pytest.mark.parametrize("family", ["rae", "raev2"])
def test_pushed_representation_autoencoder_keeps_output(hub, autoencoders, tmp_path, monkeypatch, family):
    model = load_reference(family, **autoencoders[family])
    model.save(tmp_path / "model")
    wtaflow.push(tmp_path / "model", REPOSITORY)
    wtaflow.load(REPOSITORY).save(tmp_path / "copy")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert compute_model_fingerprint(wtaflow.load(REPOSITORY)) == compute_model_fingerprint(model)
    loaded = wtaflow.load(tmp_path / "copy")
    assert loaded.image_format.decoder != model.image_format.decoder
    assert compute_model_fingerprint(loaded) == compute_model_fingerprint(model)
    latents = sample_normal(1, 32, 4, 4)
    expected, actual = (
        load_codec(each.image_format, latents.device).decode(latents) for each in (model, loaded)
    )
    assert torch.equal(actual, expected)


def test_autoencoder_of_other_class_is_refused(tmp_path):
    diffusers.VQModel(block_out_channels=[8], norm_num_groups=2).save_pretrained(tmp_path)
    image_format = wtaflow.ImageFormat(size=8, channels=3, codec=str(tmp_path))
    with pytest.raises(WtaflowError, match="cannot be loaded"):
        load_codec(image_format, torch.device("cpu"))
