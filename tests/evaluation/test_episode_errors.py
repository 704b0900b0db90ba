"""Standard errors count an episode, and not each of its correlated frames, as one observation."""

import pytest
import torch
from helpers import sample_normal
from torch import nn

import wtaflow


class ZeroPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, x, t, state):
        return self.out(state)


@pytest.mark.parametrize("metric", [None, lambda samples, conditions: conditions["state"][:, 0]])
def test_standard_error_is_computed_over_episode_means(metric):
    episodes = torch.arange(100) // 20
    scores = torch.tensor([1.0, 2.0, 4.0, 8.0, 9.0])
    state = torch.column_stack([scores[episodes], sample_normal(100)])
    reference = {"data": state[:, :1], "state": state, "episode_index": episodes}
    model = wtaflow.wrap(ZeroPolicy(), wtaflow.Flow(prediction="data"), "out")
    result = wtaflow.evaluate(model, reference, count=400, steps=1, metric=metric, quiet=True)
    assert result.score == pytest.approx(float(scores.mean()), rel=1e-4)
    assert result.score_error == pytest.approx(float(scores.std()) / 5**0.5, rel=1e-4)
