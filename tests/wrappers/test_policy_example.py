"""The parts of examples/policy.py that its results depend on."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import has_same_weights
from torch.utils.data import default_collate

import wtaflow
from wtaflow.runtime.randomness import use_seed

PATH = Path(__file__).parents[2] / "examples/policy.py"
EXAMPLE = runpy.run_path(str(PATH))


def test_collision_metric_requires_avoiding_obstacle_and_reaching_goal():
    batch = default_collate(list(EXAMPLE["Demonstrations"](64)))
    action = batch.pop("action")
    obs = batch["obs"]
    assert batch["action_is_pad"].any() and not EXAMPLE["collisions"](action, batch).any()
    staying, jumping = torch.zeros_like(action), torch.zeros_like(action)
    jumping[:, 0] = (obs["goal"] - obs["position"]) / EXAMPLE["STRIDE"]
    for samples in (staying, jumping, action * torch.nan):
        assert EXAMPLE["collisions"](samples, batch).all()


@pytest.mark.parametrize("factory", ["wrapped_policy", "wrapped_noise_policy"])
def test_example_factories_load_run(train, tmp_path, factory):
    trained = train(init=EXAMPLE[factory](), data=EXAMPLE["Demonstrations"](16), steps=2)
    assert has_same_weights(trained, wtaflow.load(tmp_path / "run", module=f"{PATH}:{factory}"))


def test_wrapped_noise_policy_matches_pretraining_loss():
    network = EXAMPLE["Policy"]("noise")
    batch = default_collate(list(EXAMPLE["Demonstrations"](256)))
    with use_seed(0):
        EXAMPLE["pretrain"](network, EXAMPLE["Demonstrations"](256), steps=200)
        x, timesteps, noise = EXAMPLE["add_noise"](batch["action"], "noise")
    is_real = ~batch["action_is_pad"]
    level = EXAMPLE["ALPHAS_CUMPROD"][timesteps]
    errors = (network(x, timesteps, batch["obs"], ~is_real) - noise).square().mean(-1)
    expected = ((errors * is_real).sum(1) / is_real.sum(1)).mean()
    t = level.sqrt() / (level.sqrt() + (1 - level).sqrt())
    loss = wtaflow.wta_loss(EXAMPLE["wrapped"](network), batch, candidates=0, noise=noise, t=t)
    torch.testing.assert_close(loss, expected)
    assert loss < 0.5


def test_noise_policy_uses_clipped_cosine_schedule():
    diffusers = pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2")
    flow = EXAMPLE["wrapped_noise_policy"]().flow
    torch.testing.assert_close(torch.tensor(flow.alphas_cumprod), scheduler.alphas_cumprod, rtol=1e-4, atol=0)
    batch = default_collate(list(EXAMPLE["Demonstrations"](1000)))
    assert batch["action"].abs().max() <= flow.clip_range == scheduler.config.clip_sample_range
    assert batch["episode_index"].bincount().tolist() == [EXAMPLE["FRAMES_PER_EPISODE"]] * 250
