"""Pipelines that are named by a directory or a Hub id."""

import pytest
import tiny_pipelines as tiny
import torch
import transformers
from mock_hub import REPOSITORY
from tiny_diffusion import edit_json

from wtaflow import WtaflowError
from wtaflow.integrations.diffusers.meta_pipeline import load_meta_pipeline
from wtaflow.wrappers.diffusers.pipelines import load_pipeline


@pytest.fixture
def sd15_directory(tmp_path):
    """Like the Stable Diffusion 1.x repositories, it names a class that transformers has removed."""
    pipeline = tiny.build_pipeline("sd15")
    pipeline.register_modules(feature_extractor=transformers.CLIPImageProcessor())
    pipeline.save_pretrained(tmp_path)
    edit_json(tmp_path / "model_index.json", feature_extractor=["transformers", "CLIPFeatureExtractor"])
    return tmp_path


def test_meta_pipeline_accepts_clip_feature_extractor(sd15_directory):
    pipeline = load_meta_pipeline(sd15_directory, torch.float32)
    assert pipeline.unet.device.type == "meta"
    assert type(pipeline.feature_extractor).__name__.startswith("CLIPImageProcessor")


def test_unknown_component_class_raises_with_its_name(sd15_directory):
    edit_json(sd15_directory / "model_index.json", feature_extractor=["transformers", "UnknownProcessor"])
    with pytest.raises(WtaflowError, match="UnknownProcessor"):
        load_meta_pipeline(sd15_directory, torch.float32)


@pytest.mark.parametrize("load", [load_meta_pipeline, load_pipeline])
def test_pipeline_hub_id_accepts_revision(hub, sd15_directory, load):
    edit_json(sd15_directory / "unet/config.json", sample_size=6)
    hub.refs["v1"] = hub.commit_directory(sd15_directory)
    edit_json(sd15_directory / "unet/config.json", sample_size=10)
    hub.commit_directory(sd15_directory)
    assert load(f"{REPOSITORY}@v1", torch.float32).unet.config.sample_size == 6
    assert load(REPOSITORY, torch.float32).unet.config.sample_size == 10
