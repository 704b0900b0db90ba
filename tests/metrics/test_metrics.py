"""The metrics against ADM's evaluator."""

import numpy as np
import pytest
import torch
from helpers import load_reference_json, load_reference_tensors, sample_normal

from wtaflow import WtaflowError, metrics
from wtaflow.metrics.feature_set import Moments
from wtaflow.metrics.frechet import FrechetPair
from wtaflow.metrics.neighbours import compute_overlap

FEATURES = load_reference_tensors("metrics_io")
CASES = load_reference_json("metrics")


@pytest.fixture(params=[None, 28], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    if request.param:
        for module in ("feature_set", "frechet"):
            monkeypatch.setattr(f"wtaflow.metrics.{module}.BLOCK_SIZE", request.param)


@pytest.mark.parametrize("name", ["full", "lowrank_one_side", "lowrank_both", "lowrank_self", "offset"])
def test_frechet_distance_matches_reference(block_size, name):
    case = CASES["frechet"][name]
    distance = metrics.frechet_distance(real=FEATURES[case["real"]], generated=FEATURES[case["fake"]].numpy())
    assert distance == pytest.approx(case["expected"], abs=case["atol"])


@pytest.mark.parametrize("name", ["pr", "pr_ties"])
def test_precision_recall_matches_reference(block_size, name):
    case = CASES["precision_recall"][name]
    result = metrics.precision_recall(
        real=FEATURES[case["real"]], generated=FEATURES[case["fake"]], k=case["k"]
    )
    assert result._asdict() == pytest.approx(case["expected"], abs=case["atol"])


def test_squared_radii_match_reference(block_size):
    radii = metrics.FeatureSet(FEATURES["pr.real"]).get_squared_radii(3)
    torch.testing.assert_close(radii, FEATURES["pr.real_sq_radii"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_precision_recall_matches_brute_force_far_from_origin(seed):
    real, generated = (
        1000 + sample_normal(70, 5, seed=seed),
        1000.3 + 0.7 * sample_normal(50, 5, seed=seed + 10),
    )

    def compute_fraction_inside(points, centres):
        radii = torch.cdist(centres.double(), centres.double()).sort().values[:, 3]
        return (torch.cdist(points.double(), centres.double()) <= radii).any(1).double().mean().item()

    assert metrics.precision_recall(real, generated) == pytest.approx(
        (compute_fraction_inside(generated, real), compute_fraction_inside(real, generated))
    )


def test_precision_recall_ignores_autocast():
    real, generated = FEATURES["pr.real"], FEATURES["pr.fake"]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = metrics.precision_recall(real, generated)
    assert result == metrics.precision_recall(real, generated)


@pytest.mark.parametrize(
    ("generated", "message"),
    [
        (sample_normal(9, 5), "4 dimensions, generated 5"),
        (sample_normal(3, 4), "3 samples"),
        (sample_normal(9, 4) / 0, "not finite"),
    ],
)
def test_precision_recall_rejects_invalid_features(generated, message):
    with pytest.raises(WtaflowError, match=message):
        metrics.precision_recall(sample_normal(9, 4), generated)


@pytest.mark.parametrize("name", ["pr_k3", "pr_k5", "pr_ties_k3", "pr_ties_k5"])
def test_density_coverage_matches_reference(block_size, name):
    case = CASES["density_coverage"][name]
    result = metrics.density_coverage(FEATURES[case["real"]], FEATURES[case["fake"]], k=case["k"])
    assert result._asdict() == pytest.approx(case["expected"], abs=case["atol"])


def test_inception_score_matches_reference():
    cases = CASES["inception_score"]
    logits = FEATURES["is.logits"]
    by_class = logits[FEATURES["is.labels"].argsort(stable=True)]
    for name, rows in (
        ("adm_one_chunk", logits),
        ("adm_chunks", logits),
        ("adm_chunks_class_sorted", by_class),
    ):
        score = metrics.inception_score(rows, cases[name]["chunk_size"])
        assert score == pytest.approx(cases[name]["expected"], rel=cases["rtol"])
    case = cases["fd_loss_and_torch_fidelity"]
    shuffled = logits[np.random.RandomState(2020).permutation(len(logits))]
    splits = case["splits"]
    ends = [index * len(logits) // splits for index in range(1, splits)]
    scores = [metrics.inception_score(split) for split in shuffled.tensor_split(ends)]
    assert (np.mean(scores), np.std(scores)) == pytest.approx(
        (case["expected"], case["expected_std"]), rel=cases["rtol"]
    )


def test_within_class_diversity_matches_reference():
    case = CASES["within_class_diversity"]
    embeddings, labels = FEATURES[case["embeddings"]], FEATURES[case["labels"]]
    assert metrics.within_class_diversity(embeddings, labels) == pytest.approx(
        case["expected"], abs=case["atol"]
    )
    for label, expected in case["per_class"].items():
        in_class = labels == int(label)
        assert metrics.within_class_diversity(embeddings[in_class], labels[in_class]) == pytest.approx(
            expected, abs=case["atol"]
        )


# Six raw distances and the printed FD_r6. MixFlow's two rows are inconsistent in the paper.
TABLE_1 = """
    3.30 85.58 51.49 0.13 5.06 58.31 4.86     3.84 225.73 135.82 0.24 10.91 106.67 9.84
    4.79 132.70 52.50 0.19 5.69 60.93 5.65    6.42 302.84 171.30 0.37 14.43 136.53 13.13
    6.37 147.99 55.50 0.18 6.05 60.74 5.94    7.63 400.46 197.52 0.35 16.29 143.51 14.51
    5.47 140.84 52.32 0.18 5.75 60.29 5.72    7.45 360.07 188.04 0.38 15.46 142.35 14.14
    5.64 143.20 52.50 0.19 5.84 60.50 5.83    7.16 359.93 186.26 0.38 15.47 139.92 14.00
    7.26 170.67 73.12 0.28 9.50 71.03 7.99    9.81 551.60 256.33 0.49 22.97 160.22 18.81
    6.52 150.02 62.21 0.20 6.53 64.86 6.40    11.17 572.67 275.86 0.47 21.39 177.22 19.22
    2.13 85.92 50.46 0.11 5.26 52.29 4.53
    2.29 77.44 46.13 0.13 5.24 49.06 4.44     2.20 122.93 69.43 0.20 6.72 61.19 5.91
"""


def test_fd_r6_reproduces_table_1():
    spaces = ("inception", "convnext", "dinov2", "mae", "siglip", "clip")
    for *distances, expected in torch.tensor([float(cell) for cell in TABLE_1.split()]).view(17, 7).tolist():
        # The tolerance covers the table's rounding to two decimals.
        assert metrics.fd_r6(dict(zip(spaces, distances, strict=True))) == pytest.approx(expected, abs=0.028)


def test_moments_add_without_cancellation():
    features = FEATURES["fd_offset.real"]
    first, empty, second = (Moments.from_features(part) for part in features.split([100, 0, 160]))
    torch.testing.assert_close(
        (first + empty + second).to_statistics()[1], features.double().T.cov(), rtol=1e-9, atol=0
    )


def test_statistics_only_set_supports_distance_but_not_recall():
    real, generated = FEATURES["fd_full.real"].double(), FEATURES["fd_full.fake"]
    statistics = metrics.FeatureSet(statistics=(real.mean(0), real.T.cov()))
    assert metrics.frechet_distance(statistics, generated) == pytest.approx(
        CASES["frechet"]["full"]["expected"]
    )
    with pytest.raises(WtaflowError, match="only their mean and covariance"):
        metrics.precision_recall(statistics, generated)


def test_standard_errors_match_empirical_standard_deviation():
    real = metrics.FeatureSet(sample_normal(1000, 8))
    sample_sets = [0.3 + 0.7 * sample_normal(500, 8, seed=seed) for seed in range(1, 61)]
    distances = torch.tensor([metrics.frechet_distance(real, samples) for samples in sample_sets])
    assert FrechetPair(real, sample_sets[0]).compute_influences().std() / 500**0.5 == pytest.approx(
        distances.std(), rel=0.25
    )
    overlaps = [compute_overlap(real, samples, 3, 3) for samples in sample_sets]
    estimate = torch.stack([result.exclusive_recalls.std() * 500**0.5 for result in overlaps]).mean()
    assert estimate == pytest.approx(torch.tensor([result.recall for result in overlaps]).std(), rel=0.25)
