"""SiT against the original implementation's outputs, and its code pathway against the paper."""

import math

import pytest
import torch
from helpers import assert_matches, load_reference_tensors, sample_normal
from torch.nn import functional as F

from wtaflow import Flow, FlowModel, WtaflowError
from wtaflow.backbones import embeddings, layers
from wtaflow.backbones.sit import SIZES, SiT, SiTConfig

REFERENCE_IO = load_reference_tensors("sit_tiny_io")
INPUTS = REFERENCE_IO["x"], REFERENCE_IO["t"], REFERENCE_IO["y"]


def build_meta_model(size, **options):
    with torch.device("meta"):
        return FlowModel(SiT(SiTConfig(**SIZES[size], **options)), Flow())


def test_output_and_activations_match_reference(sit):
    calls = []
    for block in [*sit.backbone.blocks, sit.backbone.head]:
        block.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
    assert_matches(sit.velocity(*INPUTS), REFERENCE_IO["out"])
    assert_matches(embeddings.compute_time_features(REFERENCE_IO["t"]), REFERENCE_IO["t_freq"])
    assert_matches(calls[0][0][0], REFERENCE_IO["tokens_in"], atol=1e-5)
    assert_matches(calls[0][0][1][:, 0], REFERENCE_IO["cond"])
    assert_matches(embeddings.unpatchify(calls[3][1], 2), REFERENCE_IO["out_full"])
    for index in range(3):
        assert_matches(calls[index][1], REFERENCE_IO[f"block_out.{index}"], atol=1e-5)


def test_new_model_has_reference_positions_and_zero_output(sit):
    new_model = FlowModel(SiT(sit.backbone.config), Flow())
    assert_matches(new_model.backbone.positions, REFERENCE_IO["pos_embed_init"], atol=1e-6)
    assert not new_model.velocity(*INPUTS).any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tanh_gelu_matches_pytorch(requires_grad):
    x = torch.linspace(-30, 30, 2001, requires_grad=requires_grad)
    with torch.set_grad_enabled(requires_grad):
        actual, expected = layers.apply_tanh_gelu(x), F.gelu(x, approximate="tanh")
    torch.testing.assert_close(actual, expected)
    if requires_grad:
        torch.testing.assert_close(
            torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x)
        )


@pytest.mark.parametrize(
    ("size", "macs"),
    [("S", 6_055_673_856), ("B", 23_005_102_080), ("L", 80_697_622_528), ("XL", 118_621_421_568)],
)
def test_mac_count_matches_reference(size, macs):
    assert build_meta_model(size).count_macs() == macs


def test_xl_mac_count_with_codes_matches_paper():
    model = build_meta_model("XL")
    with torch.device("meta"):
        model.add_codes()
    assert round(model.count_macs() / 1e9, 3) == 118.848


@pytest.mark.parametrize("code_scale", [1, -2.5])
def test_add_codes_leaves_output_unchanged(sit, code_scale):
    before = sit.velocity(*INPUTS)
    sit.add_codes(dim=5)
    assert torch.equal(sit.velocity(*INPUTS, code=sample_normal(4, 5), code_scale=code_scale), before)


def test_pathway_initialisation_matches_paper():
    width = 128
    model = FlowModel(SiT(SiTConfig(depth=3, width=width, num_heads=2)), Flow()).add_codes()
    (pathway,) = model.conditioner.pathways
    first, _, second, _ = pathway.embedding
    assert first.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert not any(
        tensor.any() for tensor in (first.bias, second.weight, second.bias, pathway.projection.bias)
    )
    sites = pathway.projection.weight.split([6 * width] * 3 + [2 * width])
    for site in sites:
        assert site.abs().max().item() == pytest.approx(math.sqrt(6 / sum(site.shape)), rel=0.01)


def test_zero_code_scale_ignores_code(sit_with_codes):
    assert not torch.allclose(
        sit_with_codes.velocity(*INPUTS, code=sample_normal(4, 8)), REFERENCE_IO["out"], atol=1e-2
    )
    for code in (sample_normal(4, 8), torch.full((4, 8), torch.nan)):
        assert torch.equal(
            sit_with_codes.velocity(*INPUTS, code=code, code_scale=0), sit_with_codes.velocity(*INPUTS)
        )


@pytest.mark.parametrize("code_scale", [1, 0.5, -1.25])
def test_scaled_offsets_are_added_to_each_modulation(sit_with_codes, code_scale):
    """Eq. 6, 8 and 9, rebuilt by moving one code's offsets into the native biases."""
    code = sample_normal(8)
    (pathway,) = sit_with_codes.conditioner.pathways
    first, _, second, _ = pathway.embedding
    with torch.no_grad():
        with_code = sit_with_codes.velocity(*INPUTS, code=code, code_scale=code_scale)
        offsets = pathway.projection(F.silu(second(F.silu(first(code))))).split([192, 192, 192, 64])
        for layer, offset in zip(
            [*sit_with_codes.backbone.blocks, sit_with_codes.backbone.head], offsets, strict=True
        ):
            layer.modulation.bias += code_scale * offset
    assert_matches(with_code, sit_with_codes.velocity(*INPUTS))


def test_invalid_code_usage_raises_error(sit):
    with pytest.raises(WtaflowError, match="add_codes"):
        sit.velocity(*INPUTS, code=sample_normal(4, 8))
    with pytest.raises(WtaflowError, match="8 numbers, not 4"):
        sit.add_codes().velocity(*INPUTS, code=sample_normal(4, 4))
    with pytest.raises(WtaflowError, match="already has codes"):
        sit.add_codes()
