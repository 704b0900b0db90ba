"""Balanced competition: a pool shares its candidates, and each wins exactly once."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import has_same_weights, load_reference, read_log, run_before_step, sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import wtaflow
from wtaflow.data.tensors import TensorExamples
from wtaflow.objectives import matching
from wtaflow.objectives.batch import BatchLoader
from wtaflow.objectives.selector import create_strategy
from wtaflow.objectives.targets import Targets
from wtaflow.runtime.distributed import World
from wtaflow.runtime.randomness import CPU, PerExampleRng, use_seed


def match_pool(model, data, labels, pool, candidates=1, chunk_size=16):
    """Return the pool's batch, the index of each example's candidate, and the winners."""
    recipe = wtaflow.Recipe(steps=1, batch_size=pool, pool=pool, selection="balanced", candidates=candidates)
    loader = BatchLoader(model, TensorExamples((data, labels)), recipe, World(), CPU)
    strategy = create_strategy(recipe, 0)
    with torch.no_grad():
        strategy.plan_step(loader, range(pool), chunk_size)
        batch = loader.load_batch(PerExampleRng(0, 0, pool))
        winners = strategy.select_winners(model, batch, chunk_size)
    return batch, strategy.state_dict()["sources"], winners


@pytest.mark.parametrize("family", ["sit", "jit", "rae", "raev2"])
@pytest.mark.parametrize(
    ("labels", "pool"),
    [([0] * 30 + [1] * 9 + [2], 40), (list(range(10)) * 4, 6), ([0, 1, 1], 24)],
    ids=["unequal classes", "more classes than the pool", "less data than the pool"],
)
def test_each_candidate_wins_once_within_its_class(family, labels, pool, monkeypatch):
    monkeypatch.setattr(matching, "MAX_GROUP_SIZE", 16)
    model = load_reference(family).add_codes()
    data = sample_normal(len(labels), *model.backbone.shape)
    batch, sources, winners = match_pool(model, data, torch.tensor(labels), pool)
    assert sorted(sources.tolist()) == list(range(pool))
    assert pool == 6 or sources.tolist() != list(range(pool))
    assert torch.equal(batch.labels[sources], batch.labels) and winners.targets.labels is batch.labels
    assert torch.equal(winners.code, batch.codes[sources, 0])
    assert torch.equal(
        winners.targets.x_t, model.flow.interpolate(batch.data, batch.noise[sources], batch.t)[0]
    )


def test_assignment_minimizes_cost_over_permutations(sit_with_codes, monkeypatch):
    monkeypatch.setattr(matching, "NOISE_WEIGHT", 0)
    sit_with_codes.backbone.null_label = None
    batch, sources, _ = match_pool(
        sit_with_codes, sample_normal(6, 4, 8, 8), torch.zeros(6, dtype=torch.long), 6, chunk_size=4
    )
    predictions = batch.noise + sit_with_codes.velocity(batch.noise, 0.0, batch.labels, batch.codes[:, 0])
    best = min(
        itertools.permutations(range(6)),
        key=lambda order: (predictions[list(order)] - batch.data).square().sum(),
    )
    assert tuple(sources.tolist()) == best


def test_assignment_of_duplicates_is_independent_of_rounding(sit_with_codes):
    data = sample_normal(3, 4, 8, 8)
    labels = torch.zeros(3, dtype=torch.long)
    expected = match_pool(sit_with_codes, data, labels, 48)[1]
    sit_with_codes.backbone.head.out.weight.data *= 1 + 1e-6
    assert torch.equal(match_pool(sit_with_codes, data, labels, 48, chunk_size=5)[1], expected)


def test_nan_example_does_not_affect_other_losses(sit_with_codes):
    data = sample_normal(8, 4, 8, 8)
    labels = torch.zeros(8, dtype=torch.long)
    data[3, 0, 0, 0] = torch.nan
    losses = []
    compute_losses_at = Targets.compute_losses_at

    def record_losses(*arguments):
        losses.append(compute_losses_at(*arguments))
        return losses[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Targets, "compute_losses_at", record_losses)
        wtaflow.wta_loss(sit_with_codes, data, labels, selection=(selector := wtaflow.Selector("balanced")))
    assert losses[0].isnan().tolist() == [index == 3 for index in range(8)]
    assert selector.strategy.get_metrics()["match_gain"] > 0


@settings(max_examples=25, deadline=None, derandomize=True)
@given(indices=st.lists(st.integers(0, 3000), min_size=1, max_size=5), width=st.sampled_from([1, 3, 8, 501]))
def test_scattered_rng_matches_per_index_rng(indices, width):
    scattered = PerExampleRng(7, 0, 0).select_examples(np.array(indices))
    expected = torch.cat([PerExampleRng(7, index, 1).normal("noise", width) for index in indices])
    assert torch.equal(torch.cat([part.normal("noise", width) for part in scattered.split(3)]), expected)


@pytest.mark.parametrize("candidates", [0, 1])
def test_resume_within_pool_is_bit_identical(train, tmp_path, monkeypatch, candidates):
    def raise_interrupt():
        raise KeyboardInterrupt

    options = {
        "selection": "balanced",
        "candidates": candidates,
        "pool": 30,
        "steps": 11,
        "learning_rate": 3e-3,
    }
    uninterrupted = train("uninterrupted", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_before_step(7, raise_interrupt, patch)
        train(checkpoint_every=3, **options)
    assert has_same_weights(train(**options), uninterrupted) and uninterrupted.code_dim == 8 * candidates
    assert not has_same_weights(train("other pool", **options | {"pool": 16}), uninterrupted)
    resumed, expected = (read_log(tmp_path / name)[-1] for name in ("run", "uninterrupted"))
    assert (
        resumed["match_gain"] == expected["match_gain"] > 0 and resumed["winner_loss"] < resumed["mean_loss"]
    )


@pytest.mark.parametrize("trains", ["all", "lora", "codes"])
def test_wrapped_model_result_is_independent_of_microbatch_size(train, trains):
    options = {"data": (ACTIONS, CONDITIONS), "selection": "balanced", "pool": 64}
    unsplit = train(init=wrap_policy(trains=trains), **options)
    assert unsplit.compute_offsets(sample_normal(1, 8))["first"].any()
    if trains != "all":  # Batch norm sees its own microbatch.
        split = train("split", init=wrap_policy(trains=trains), micro_batch_size=3, chunk_size=5, **options)
        torch.testing.assert_close(
            split.get_stored_weights(), unsplit.get_stored_weights(), atol=1e-5, rtol=0
        )


def test_wta_loss_uses_batch_as_pool(sit_with_codes):
    data = sample_normal(12, 4, 8, 8)
    labels = torch.arange(12) % 2
    given = {
        "noise": sample_normal(12, 4, 8, 8, seed=1),
        "codes": sample_normal(12, 1, 8),
        "t": torch.full((12,), 0.2),
    }
    seen = []
    sit_with_codes.conditioner.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    balanced = wtaflow.wta_loss(sit_with_codes, data, labels, selection="balanced", label_dropout=0, **given)
    sources = torch.cdist(seen[-1], given["codes"][:, 0]).argmin(1)
    assert sorted(sources.tolist()) == list(range(12)) and torch.equal(labels[sources], labels)
    permuted = given | {"noise": given["noise"][sources], "codes": given["codes"][sources]}
    assert balanced == wtaflow.wta_loss(sit_with_codes, data, labels, label_dropout=0, **permuted)
    assert balanced < wtaflow.wta_loss(sit_with_codes, data, labels, label_dropout=0, **given)


def test_matching_memory_is_bounded_for_large_pools(small_model):
    small_model.add_codes()
    rows = []
    peaks = []
    small_model.backbone.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for pool in (2048, 2048, 16384):
        recipe = wtaflow.Recipe(steps=1, batch_size=8, pool=pool, selection="balanced")
        examples = TensorExamples((sample_normal(999, 1, 8, 8), torch.arange(999) % 3))
        tracemalloc.start()
        with torch.no_grad():
            create_strategy(recipe, 0).plan_step(
                BatchLoader(small_model, examples, recipe, World(), CPU), range(8), 10**6
            )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(rows) == matching.MAX_GROUP_SIZE
    assert peaks[2] < 16384**2 * 4 / 20 and peaks[2] < 4 * peaks[1]


@pytest.mark.parametrize(
    ("options", "selection", "candidates", "objective"),
    [
        ({}, "balanced", 1, "balanced competition"),
        ({"new_classes": True}, "balanced", 1, "balanced competition"),
        ({"selection": "balanced", "candidates": 0}, "balanced", 0, "without codes"),
        ({"selection": "exact"}, "exact", 8, "the paper's objective, K = 8"),
        ({"candidates": 4}, "exact", 4, "the paper's objective, K = 4"),
        ({"candidates": 0}, "exact", 0, "plain flow matching"),
        ({"recipe": "sit"}, "exact", 8, "the paper's objective"),
        ({"recipe": "balanced", "selection": "exact"}, "exact", 8, "the paper's objective"),
        ({"recipe": "sit", "selection": "balanced"}, "balanced", 1, "balanced competition"),
    ],
)
def test_train_resolves_objective_from_options(
    small_model, images, tmp_path, options, selection, candidates, objective
):
    model = wtaflow.train(small_model, images, tmp_path, steps=1, batch_size=8, quiet=True, **options)
    recipe = json.loads((tmp_path / "run.json").read_text())["recipe"]
    assert (recipe["selection"], recipe["candidates"]) == (selection, candidates)
    assert objective in model.objective


def test_large_model_defaults_to_exact_selection():
    assert wtaflow.plan("SiT-S/2").recipe.selection == "exact"


def test_report_names_training_objective(small_model, images, tmp_path):
    wtaflow.train(small_model, images, tmp_path / "run", steps=1, quiet=True)
    grid = {"code_scales": 1, "guidances": 0, "steps": 1, "count": 6, "space": "fashion", "quiet": True}
    wtaflow.sweep(tmp_path / "run", images, tmp_path / "sweep", **grid)
    page = wtaflow.report(tmp_path / "sweep").read_text(encoding="utf-8")
    assert "<b>post-trained</b> was trained with balanced competition" in page


class ConditionalVarianceNet(nn.Module):
    """Its first condition sets the data's spread and never its mean, and it ignores the second."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        nn.init.eye_(self.layer.weight)

    def forward(self, x, t, seen):
        return self.layer(x) * (4 * t[:, None] * seen[:, :1] - 0.5)


def test_matching_crosses_only_ignored_conditions():
    seen = torch.stack([torch.arange(64) % 2 * 1.0, sample_normal(64)], dim=1)
    model = wtaflow.wrap(ConditionalVarianceNet(), wtaflow.Flow(), "layer")
    batch, sources, _ = match_pool(model, sample_normal(64, 2, seed=1) * (1 + seen[:, :1]), seen, 64)
    assert torch.equal(batch.labels[sources, 0], batch.labels[:, 0])
    assert (sources != torch.arange(64)).sum() > 48


class ConditionalMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 64)
        self.rest = nn.Sequential(
            nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def forward(self, x, t, seen):
        return self.rest(self.first(torch.cat([x, 4 * t[:, None], seen], dim=1)))


def test_balanced_preserves_conditional_mode_weights_unlike_exact(tmp_path):
    """The minor side has 10% or 40%, by the first of four conditions."""
    seen = torch.cat([sample_normal(20_000, 1).sign(), sample_normal(20_000, 3, seed=1)], dim=1)
    minor_weights = torch.where(seen[:, 0] > 0, 0.4, 0.1)
    sides = torch.where(torch.special.ndtr(sample_normal(20_000, seed=2)) < minor_weights, -1.5, 1.5)
    data = (sides[:, None] + 0.1 * sample_normal(20_000, 2, seed=3), {"seen": seen})
    with use_seed(0):
        start = wtaflow.wrap(ConditionalMlp(), wtaflow.Flow(), ["first", "rest.1"])

    def train_model(name, init, **options):
        return wtaflow.train(init, data, tmp_path / name, quiet=True, **options)

    def compute_errors(model, steps):
        x = wtaflow.sample(model, labels=data[1], steps=steps)[:, 0]
        weight_errors = [
            abs((x[minor_weights == weight] < 0).float().mean() - weight) for weight in (0.1, 0.4)
        ]
        return max(weight_errors), (x.abs() < 1).float().mean()

    base = train_model("base", start, candidates=0, steps=1200, batch_size=256, learning_rate=5e-3)
    balanced = train_model("balanced", base)
    exact = train_model("exact", base, selection="exact", steps=400)
    assert max(compute_errors(balanced, steps)[0] for steps in (4, 50)) < 0.05 < compute_errors(exact, 50)[0]
    assert compute_errors(balanced, 2)[1] < 0.6 * compute_errors(base, 2)[1]
