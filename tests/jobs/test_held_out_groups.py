"""Whole episodes are held out, and their key reaches only a network that takes it."""

import numpy as np
import pytest
import torch
from helpers import sample_normal
from torch import nn

import wtaflow
from wtaflow.core.group_keys import is_group_key
from wtaflow.data.tensors import open_tensors
from wtaflow.jobs.inputs import open_inputs
from wtaflow.jobs.splitting import MAX_HELD_OUT, split_indices

EPISODES = torch.arange(200) // 10
STATE = torch.column_stack([EPISODES / 20, sample_normal(200)])
"""The first column reveals each row's episode."""
ACTIONS = sample_normal(200, 2)
OPTIONS = {"minutes": 0.01, "calls": 8, "learning_rate": 1e-3, "quiet": True, "device": "cpu"}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 2)

    def forward(self, x, t, state):
        return self.out(torch.cat([x, state], dim=1))


class EpisodePolicy(Policy):
    def forward(self, x, t, state, episode_index):
        return super().forward(x, t, state) + episode_index[:, None]


class Frames(torch.utils.data.Dataset):
    def __len__(self):
        return len(ACTIONS)

    def __getitem__(self, index):
        return {"data": ACTIONS[index], "state": STATE[index], "meta": {"episodeId": f"e{index // 10}"}}


def wrap_policy(network=None, **options):
    return wtaflow.wrap(network or Policy(), flow=wtaflow.Flow(), sites="out", **options)


def list_episodes(examples):
    return set((20 * examples.conditions["state"][:, 0]).round().long().tolist())


def save_npz(directory, **groups):
    np.savez(directory / "frames.npz", data=ACTIONS, state=STATE, **groups)
    return directory / "frames.npz"


@pytest.mark.parametrize(
    ("create_data", "group_by"),
    [
        (lambda _: {"data": ACTIONS, "state": STATE, "episode_index": EPISODES}, None),
        (lambda _: (ACTIONS, {"state": STATE, "traj_id": EPISODES[:, None].expand(-1, 3)}), None),
        (lambda _: Frames(), None),
        (lambda directory: save_npz(directory, ep_idx=EPISODES.float()), None),
        (lambda directory: save_npz(directory, **{"info/scene": EPISODES}), "info/scene"),
        (lambda _: (ACTIONS, {"state": STATE, "scene": EPISODES, "episode": torch.arange(200)}), "scene"),
        (lambda _: (ACTIONS, {"state": STATE}), EPISODES.numpy()),
    ],
)
def test_splits_share_no_episode(tmp_path, create_data, group_by):
    training, held_out = open_inputs(wrap_policy(), create_data(tmp_path), None, False, group_by, 0, False)
    assert (training.size, held_out.size) == (160, 40)
    assert not list_episodes(training) & list_episodes(held_out)
    assert list(training.conditions) == list(held_out.conditions) == ["state"]


def test_images_are_split_by_their_group_ids(small_model):
    pixels = EPISODES.byte().view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    images = wtaflow.ImageArray(pixels, np.arange(200) % 3, small_model.class_names)
    parts = open_inputs(small_model, images, None, False, EPISODES, 0, False)
    training, held_out = (
        {part.load_image(index).getpixel((0, 0)) for index in range(len(part))} for part in parts
    )
    assert len(held_out) == 4 and len(training) == 16
    with pytest.raises(wtaflow.WtaflowError, match="one group id for each image"):
        open_inputs(small_model, images, None, False, "scene", 0, False)


@pytest.mark.parametrize("sizes", [[100, 100], [900, 30, 30, 40], [1] * 100, [3000] * 100])
def test_uneven_groups_give_nonempty_splits(sizes):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    training, held_out = split_indices(len(group_ids), group_ids, seed=3)
    assert not set(group_ids[training]) & set(group_ids[held_out])
    assert 10 <= len(held_out) <= min(len(training), MAX_HELD_OUT)
    assert len(set(group_ids[held_out])) >= len(sizes) // 5


def test_is_group_key_accepts_common_spellings():
    for path in ("episode_index", "episode", "Episode-ID", "meta/ep_idx", "episode.index", "trajectory_id"):
        assert is_group_key(path)
    for path in ("index", "task_index", "frame_index", "trajectory", "episode_return", "step_index", "eps"):
        assert not is_group_key(path)


@pytest.mark.parametrize(
    ("model", "is_kept"),
    [
        (wrap_policy(), False),
        (wrap_policy(EpisodePolicy()), True),
        (wrap_policy(call=lambda module, x, t, conditions: module(x, t, **conditions)), False),
        (
            wrap_policy(EpisodePolicy(), call=lambda module, x, t, conditions: module(x, t, **conditions)),
            True,
        ),
    ],
)
def test_group_key_is_passed_only_to_a_network_that_accepts_it(model, is_kept):
    examples = open_tensors({"data": ACTIONS, "state": STATE, "episode_index": EPISODES}, model)
    assert ("episode_index" in examples.conditions) == is_kept
    assert torch.equal(examples.group_ids, EPISODES)


@pytest.mark.parametrize(
    ("conditions", "group_by", "message"),
    [
        ({}, "scene", "not a key of the data"),
        ({}, [1, 2, 3], "one id for each of 200"),
        ({"episode_index": 0 * EPISODES}, None, "Cannot hold out whole groups"),
    ],
)
def test_invalid_groups_are_rejected(tmp_path, conditions, group_by, message):
    data = (ACTIONS, {"state": STATE} | conditions)
    with pytest.raises(wtaflow.WtaflowError, match=message):
        wtaflow.improve(wrap_policy(), data, tmp_path / "out", group_by=group_by, **OPTIONS)
    assert not (tmp_path / "out").exists()


def test_cli_scores_only_held_out_episodes(run_cli, tmp_path, monkeypatch):
    episodes_by_mode = {True: set(), False: set()}
    forward = Policy.forward

    def record_episodes(network, x, t, state):
        if len(x) > 2:  # The checks run on two examples of each split.
            episodes_by_mode[network.training].update((20 * state[:, 0]).round().long().tolist())
        return forward(network, x, t, state)

    def record_scored_episodes(samples, conditions):
        scored_episodes.update((20 * conditions["state"][:, 0]).round().long().tolist())
        return samples.norm(dim=1)

    scored_episodes = set()
    monkeypatch.setattr(Policy, "forward", record_episodes)
    monkeypatch.setattr("wtaflow.cli.arguments.import_metric", lambda _: record_scored_episodes)
    monkeypatch.setattr("wtaflow.wrappers.factories.build_from_factory", lambda _: Policy())
    wrap_policy().save(tmp_path / "start")
    save_npz(tmp_path, scene=EPISODES)
    run_cli(
        "improve start --module m:f --data frames.npz --group-by scene --out out --minutes 0.01 --calls 8"
    )
    assert len(scored_episodes) == 4 and episodes_by_mode[True] == set(range(20)) - scored_episodes


def test_version_2_job_resumes_with_its_row_split(tmp_path, monkeypatch, caplog, downgrade_manifest):
    model = wrap_policy(EpisodePolicy())
    data = (ACTIONS, {"state": STATE, "episode_index": EPISODES})
    with monkeypatch.context() as patch:
        patch.setattr("wtaflow.data.tensors.find_group_ids", lambda *_: None)
        expected = wtaflow.improve(model, data, tmp_path, **OPTIONS).findings
    downgrade_manifest(tmp_path)
    assert wtaflow.improve(model, data, tmp_path, **OPTIONS).findings == expected
    assert "whole episodes held out" in caplog.text
