"""The winner-take-all loss."""

from math import inf, nan

import pytest
import torch
from helpers import assert_matches, load_reference_tensors, sample_normal

from wtaflow import WtaflowError, wta_loss
from wtaflow.objectives.targets import Targets, score_candidates, select_best_codes

IO = load_reference_tensors("sit_tiny_io")
DATA = IO["loss_x0"]
NOISE = IO["loss_noise"]
T = IO["loss_t"]
LABELS = IO["loss_y"]
CODES = sample_normal(4, 6, 8)
FIXED = {"noise": NOISE, "t": T, "label_dropout": 0}


def compute_gradients(model, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


def compute_naive_losses(model, codes):
    """Return the losses [B, K], with every candidate's graph kept."""
    t = T[:, None, None, None]
    velocities = [model.velocity(t * DATA + (1 - t) * NOISE, T, LABELS, code) for code in codes.unbind(1)]
    return torch.stack([(v - (DATA - NOISE)).square().mean((1, 2, 3)) for v in velocities], dim=1)


def test_plain_flow_matching_matches_reference_implementation(sit):
    x_t, u_t = sit.flow.interpolate(DATA, NOISE, T)
    assert_matches(x_t, IO["loss_xt"])
    assert_matches(Targets(x_t, T, LABELS, u_t).compute_losses(sit, None), IO["loss_per_sample"])
    assert_matches(wta_loss(sit, DATA, LABELS, candidates=0, precision="fp32", **FIXED), IO["loss"])


@pytest.mark.parametrize("candidates", [1, 6])
def test_gradients_match_naive_minimum_in_float32(sit_with_codes, candidates):
    codes = CODES[:, :candidates]
    expected = compute_naive_losses(sit_with_codes, codes).min(dim=1).values.mean()
    actual = wta_loss(sit_with_codes, DATA, LABELS, codes=codes, precision="fp32", **FIXED)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(sit_with_codes, actual), compute_gradients(sit_with_codes, expected)
    )


def test_winners_differ_between_examples(sit_with_codes):
    assert len(compute_naive_losses(sit_with_codes, CODES).argmin(dim=1).unique()) > 1


@pytest.mark.parametrize("caller_enters_autocast", [True, False])
def test_gradients_match_naive_minimum_under_autocast(sit_with_codes, caller_enters_autocast):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        expected = compute_naive_losses(sit_with_codes, CODES).min(dim=1).values.mean()
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=caller_enters_autocast):
        precision = "auto" if caller_enters_autocast else "bf16"
        actual = wta_loss(sit_with_codes, DATA, LABELS, codes=CODES, precision=precision, **FIXED)
    assert actual.dtype == torch.float32
    assert actual != wta_loss(sit_with_codes, DATA, LABELS, codes=CODES, precision="fp32", **FIXED)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    weights = list(sit_with_codes.parameters())
    for gradient, expected_gradient in zip(
        torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights), strict=True
    ):
        # The naive way sums K rounded gradients, so the two differ by a few of bfloat16's 2⁻⁸ steps.
        assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_fp32_disables_caller_autocast(sit_with_codes):
    expected = wta_loss(sit_with_codes, DATA, LABELS, codes=CODES, precision="fp32", **FIXED)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert wta_loss(sit_with_codes, DATA, LABELS, codes=CODES, precision="fp32", **FIXED) == expected


@pytest.mark.parametrize("chunk_size", [1, 5, 7, 1000])
def test_chunk_size_preserves_loss_and_gradients(sit_with_codes, chunk_size):
    def compute_loss(size):
        generator = torch.Generator().manual_seed(3)
        return wta_loss(sit_with_codes, DATA, LABELS, chunk_size=size, generator=generator, precision="fp32")

    assert compute_loss(chunk_size) == compute_loss(None)
    assert torch.equal(
        compute_gradients(sit_with_codes, compute_loss(chunk_size)),
        compute_gradients(sit_with_codes, compute_loss(None)),
    )


def test_scores_are_float32_under_autocast(sit_with_codes):
    x_t, u_t = sit_with_codes.flow.interpolate(DATA, NOISE, T)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        scores = score_candidates(sit_with_codes, Targets(x_t, T, LABELS, u_t), CODES, 5)
    assert scores.dtype == torch.float32
    assert (scores != scores.bfloat16()).all()


def test_passes_share_inputs_and_only_last_tracks_gradients(sit_with_codes):
    passes = []
    sit_with_codes.backbone.register_forward_pre_hook(
        lambda _, inputs: passes.append((inputs[:3], torch.is_grad_enabled()))
    )
    labels = torch.zeros(64, dtype=torch.long)
    wta_loss(
        sit_with_codes,
        sample_normal(64, 4, 8, 8),
        labels,
        4,
        label_dropout=0.5,
        generator=torch.Generator().manual_seed(0),
    )
    *scoring, (final, has_graph) = passes
    assert has_graph and not any(graph for _, graph in scoring)
    for index, shared in enumerate(final):
        assert torch.equal(torch.cat([inputs[index] for inputs, _ in scoring]), shared)
    assert set(final[2].tolist()) == {0, 10}
    assert not labels.any()


def test_selection_ignores_nan_scores(sit_with_codes):
    scores = torch.tensor([[nan, 2, 1], [1, nan, 2], [nan, inf, nan]])
    assert select_best_codes(torch.arange(3).expand(3, 3)[..., None], scores)[:, 0].tolist() == [2, 0, 1]
    codes_with_nan = torch.cat([torch.full((4, 1, 8), nan), CODES], dim=1)
    loss = wta_loss(sit_with_codes, DATA, LABELS, codes=codes_with_nan, precision="fp32", **FIXED)
    assert loss == wta_loss(sit_with_codes, DATA, LABELS, codes=CODES, precision="fp32", **FIXED)
    assert compute_gradients(sit_with_codes, loss).isfinite().all()


def test_new_code_pathway_receives_gradients(sit):
    wta_loss(sit.add_codes(), DATA, LABELS).backward()
    assert sit.conditioner.pathways[0].embedding[2].weight.grad.any()


def test_wta_loss_rejects_invalid_arguments(sit):
    with pytest.raises(WtaflowError, match="add_codes"):
        wta_loss(sit, DATA, LABELS)
    with pytest.raises(WtaflowError, match=r"\(4, 8, 8\), not \(3, 8, 8\)"):
        wta_loss(sit.add_codes(), DATA[:, :3], LABELS)
    with pytest.raises(WtaflowError, match="precision"):
        wta_loss(sit, DATA, LABELS, precision="fp16")
