"""Exact, quantized and screened selection, and their audits."""

import copy

import pytest
import torch
from helpers import has_same_weights, load_reference, randomize_weights, read_log, sample_normal

import wtaflow
from wtaflow import Selector, WtaflowError
from wtaflow.data.sources import open_images
from wtaflow.objectives.screened import Screen
from wtaflow.objectives.targets import Targets, score_candidates
from wtaflow.runtime.distributed import World

FAMILIES = ("sit", "jit", "rae", "raev2")
ESTIMATED_SELECTIONS = ("quantized", "screened")
pytestmark = pytest.mark.usefixtures("fast_int8")


def load_model_with_codes(family):
    model = load_reference(family).add_codes()
    randomize_weights(model.conditioner, deviation=0.1)
    return model


def create_targets(model, count, seed=0):
    data, noise = (sample_normal(count, *model.backbone.shape, seed=seed + each) for each in (0, 1000))
    t = 0.05 + 0.8 * sample_normal(count, seed=seed).sigmoid()
    x_t, u_t = model.flow.interpolate(data, noise, t)
    return Targets(x_t, t, torch.arange(count) % 10, u_t)


def run_selection_step(selector, model, targets, codes):
    selector.strategy.begin_step(model, codes.shape[1])
    result = selector.strategy.select_codes(model, targets, codes, 256)
    selector.strategy.end_step(World(), len(codes))
    return result


def compute_gain(model, targets, codes, winners):
    scores = score_candidates(model, targets, codes, 256)
    chosen = targets.compute_losses(model, winners).detach()
    return float((scores.mean(1) - chosen).sum() / (scores.mean(1) - scores.amin(1)).sum())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chunk_size", [2, 5, 100])
def test_chunked_scores_match_per_candidate_losses(family, chunk_size):
    model = load_model_with_codes(family)
    codes = sample_normal(3, 5, 8)
    targets = create_targets(model, 3)
    expected = torch.stack([targets.compute_losses(model, code) for code in codes.unbind(1)], dim=1)
    torch.testing.assert_close(score_candidates(model, targets, codes, chunk_size), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("selection", "min_gain"), [("quantized", 0.9), ("screened", 0.7)])
def test_estimates_keep_most_of_the_gain_in_every_family(family, selection, min_gain):
    model = load_model_with_codes(family)
    selector = Selector(selection, min_gain=0.5, audit_every=1000)
    for seed in range(4):
        assert not selector.is_trusted
        run_selection_step(
            selector, model, create_targets(model, 16, seed), sample_normal(16, 8, 8, seed=seed)
        )
    targets = create_targets(model, 32, 9)
    codes = sample_normal(32, 8, 8, seed=9)
    result = run_selection_step(selector, model, targets, codes)
    assert selector.is_trusted and result.scores is None and selector.strategy.audit.example_count == 64
    assert compute_gain(model, targets, codes, result.code) > min_gain
    assert all(weight.grad is None for weight in model.parameters())


def test_first_order_score_correlates_with_loss(sit_with_codes, monkeypatch):
    """For a weak pathway, the loss is nearly linear in the offsets."""
    with torch.no_grad():
        sit_with_codes.conditioner.pathways[0].projection.weight.mul_(0.01)
    targets = create_targets(sit_with_codes, 6)
    codes = sample_normal(6, 70, 8)
    estimates, _ = Screen(8, 0, torch.device("cpu")).estimate_scores(sit_with_codes, targets, codes)
    for each, exact in zip(estimates, score_candidates(sit_with_codes, targets, codes, 256), strict=True):
        assert torch.corrcoef(torch.stack([each, exact]))[0, 1] > 0.99


def test_full_shortlist_matches_exact_selection(sit_with_codes):
    selector = Selector("screened", shortlist=5, audit_every=1000)
    run_selection_step(selector, sit_with_codes, create_targets(sit_with_codes, 64), sample_normal(64, 5, 8))
    targets = create_targets(sit_with_codes, 8, 1)
    codes = sample_normal(8, 5, 8, seed=1)
    result = run_selection_step(selector, sit_with_codes, targets, codes)
    assert result.scores is None and selector.gain_kept == pytest.approx(1)
    assert torch.equal(result.code, run_selection_step(Selector(), sit_with_codes, targets, codes).code)


@pytest.mark.parametrize("selection", ESTIMATED_SELECTIONS)
def test_audit_falls_back_to_exact_scoring_and_recovers(sit_with_codes, monkeypatch, selection):
    selector = Selector(selection, audit_every=2, min_gain=0.6)
    estimate = selector.strategy.estimate_scores
    targets = create_targets(sit_with_codes, 128)
    codes = sample_normal(128, 4, 8)
    exact = run_selection_step(Selector(), sit_with_codes, targets, codes).code

    def negate_estimates(*arguments):
        estimates, features = estimate(*arguments)
        return -estimates, features

    run_selection_step(selector, sit_with_codes, targets, codes)
    assert selector.is_trusted
    with monkeypatch.context() as patch:
        patch.setattr(selector.strategy, "estimate_scores", negate_estimates)
        assert not torch.equal(run_selection_step(selector, sit_with_codes, targets, codes).code, exact)
        for _ in range(3):
            assert torch.equal(run_selection_step(selector, sit_with_codes, targets, codes).code, exact)
            assert not selector.is_trusted and selector.gain_kept < 0
    for _ in range(8):
        run_selection_step(selector, sit_with_codes, targets, codes)
    assert selector.is_trusted


@pytest.mark.parametrize("selection", ESTIMATED_SELECTIONS)
def test_resume_restores_audit_state(train, tmp_path, selection):
    options = {"selection": selection, "batch_size": 24, "cooldown": 0, "audit_every": 3, "min_gain": 0.1}
    uninterrupted = train("uninterrupted", steps=12, log_every=1, **options)
    for steps in (1, 2, 7):
        train(steps=steps, **options)
    assert has_same_weights(train(steps=12, **options), uninterrupted)
    log = read_log(tmp_path / "uninterrupted")
    assert log[1]["fell_back"] == 1 and log[-1]["fell_back"] == 0 and log[-1]["gain_kept"] > 0.5
    assert read_log(tmp_path / "run")[-1]["gain_kept"] == log[-1]["gain_kept"]
    with pytest.raises(WtaflowError, match=r"selection \(stored \w+, now exact\)"):
        train(steps=13, **options | {"selection": "exact"})


@pytest.mark.parametrize("selection", ESTIMATED_SELECTIONS)
def test_selector_keeps_audits_and_restores_state_dict(sit_with_codes, selection):
    def compute_loss(selector, seed):
        data = sample_normal(64, 4, 8, 8, seed=seed)
        labels = torch.arange(64) % 10
        generator = torch.Generator().manual_seed(seed)
        return wtaflow.wta_loss(sit_with_codes, data, labels, selection=selector, generator=generator)

    original = Selector(selection)
    restored = Selector(selection)
    assert compute_loss(original, 0) == compute_loss(selection, 0) == compute_loss("exact", 0)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    assert restored.gain_kept == original.gain_kept > 0
    assert compute_loss(original, 1) == compute_loss(selection, 1) == compute_loss(restored, 1)
    compute_loss(original, 2).backward()
    assert all(weight.grad.any() for weight in sit_with_codes.conditioner.parameters())


def test_estimates_reach_expected_gain_on_demo_model(tmp_path):
    options = {"steps": 60, "learning_rate": 1e-4, "code_rate_factor": 100, "batch_size": 16, "quiet": True}
    model = wtaflow.train("demo", "demo", tmp_path, candidates=4, **options)
    images = open_images("demo-reference")
    data = images.read_batch(torch.arange(512).numpy(), model.image_format) / 127.5 - 1
    labels = images.labels
    gains = {}
    for selection, candidates, count in (("quantized", 8, 128), ("screened", 64, 512)):
        selector = Selector(selection, audit_every=1)
        generator = torch.Generator().manual_seed(0)
        for rows in torch.arange(count).split(32):
            with torch.no_grad():
                batch_labels = torch.as_tensor(labels)[rows]
                wtaflow.wta_loss(
                    model, data[rows], batch_labels, candidates, selection=selector, generator=generator
                )
        gains[selection] = selector.gain_kept
    assert gains["quantized"] >= 0.99 and gains["screened"] >= 1


def test_compiled_blocks_use_new_weights_without_recompiling(sit_with_codes):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    def compute_loss(model):
        generator = torch.Generator().manual_seed(0)
        selector = Selector("quantized", min_gain=-1)
        data = sample_normal(64, 4, 8, 8)
        labels = torch.arange(64) % 10
        return [
            wtaflow.wta_loss(model, data, labels, 3, selection=selector, generator=generator)
            for _ in range(2)
        ]

    torch.compiler.reset()
    compiled = copy.deepcopy(sit_with_codes)
    for block in compiled.backbone.blocks:
        block.compile(backend=record_graph, dynamic=False, fullgraph=True)
    assert compute_loss(compiled) == compute_loss(sit_with_codes)
    count = len(graphs)
    assert (
        compute_loss(randomize_weights(compiled, seed=1))
        == compute_loss(randomize_weights(sit_with_codes, seed=1))
        and len(graphs) == count > 1
    )


def test_invalid_selection_settings_raise(train, sit_with_codes):
    with pytest.raises(WtaflowError, match="selection must be one of"):
        Selector("fast")
    with pytest.raises(WtaflowError, match="does not support fsdp"):
        train(selection="screened", fsdp=True)
    with pytest.raises(WtaflowError, match="shortlist of 9"):
        train("other", selection="quantized", shortlist=9)
    with pytest.raises(WtaflowError, match="one for each of the 2"):
        sit_with_codes.velocity(sample_normal(2, 4, 8, 8), 0.5, torch.arange(2), sample_normal(4, 8))


def test_screened_selection_defaults_to_64_candidates():
    assert wtaflow.Recipe(steps=1, selection="screened").candidates == 64
    assert wtaflow.plan("demo", "demo", selection="screened").recipe.candidates == 64
    assert wtaflow.plan("demo", "demo", selection="screened", candidates=8).cost_ratio < 2
