"""Each command's config is built from the public function's keywords."""

import pytest

from wtaflow import WtaflowError
from wtaflow.config import RuntimeConfig, SamplingConfig
from wtaflow.config.commands import AdaptConfig, DistillConfig, GenerateConfig, ImproveConfig, TrainConfig


def test_from_options_assigns_each_keyword_to_its_group():
    config = GenerateConfig.from_options({"steps": 4, "device": "cpu"})
    assert config == GenerateConfig(sampling=SamplingConfig(steps=4), runtime=RuntimeConfig(device="cpu"))


def test_overrides_hold_only_given_keywords_even_at_their_defaults():
    config = TrainConfig.from_options({"batch_size": 256, "quiet": True}, recipe="small")
    assert config.recipe == "small"
    assert config.recipe_overrides == {"batch_size": 256}
    assert config.runtime.quiet


def test_distill_seed_reaches_teacher_and_recipe():
    config = DistillConfig.from_options({"seed": 3})
    assert config.teacher_overrides == config.recipe_overrides == {"seed": 3}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (command, name)
        for command in (AdaptConfig, DistillConfig, ImproveConfig)
        for name in sorted(command.unsupported)
    ],
)
def test_unsupported_setting_is_rejected(command, name):
    with pytest.raises(WtaflowError, match=f"takes no {name}"):
        command.from_options({name: 5})
