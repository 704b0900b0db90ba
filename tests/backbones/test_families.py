"""REPA, JiT, RAE and RAEv2 against the original implementations' outputs."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    assert_matches,
    extract_prefixed,
    load_reference,
    load_reference_tensors,
    randomize_weights,
    sample_normal,
)

import wtaflow
from wtaflow.backbones import embeddings
from wtaflow.objectives.targets import Targets
from wtaflow.runtime.randomness import PerExampleRng

FAMILIES = ("repa", "jit", "rae", "raev2")
REFERENCE_IO = {family: load_reference_tensors(f"{family}_tiny_io") for family in FAMILIES}
JIT_CFG = {"solver": "heun", "guidance": 1.2, "window_rule": "open"}
REPA_WINDOW = {"guidance": 0.8, "guidance_window": (0.3, 0.75), "window_rule": "step-start"}
RAE_WINDOW = {"guidance_window": (0.05, 0.3)}
INTERNAL = {"protocol": "raev2", "guidance": 0.78}


def convert_time(family, t):
    return t if family == "jit" else 1 - t


def get_inputs(family):
    return (
        REFERENCE_IO[family]["x"],
        convert_time(family, REFERENCE_IO[family]["t"]),
        REFERENCE_IO[family]["y"],
    )


def sample_final_state(model, family, **options):
    io = REFERENCE_IO[family]
    return wtaflow.sample(
        model, labels=io["sample_y"], noise=io["sample_noise"], decode=False, precision="fp32", **options
    )


@pytest.fixture
def rae_guide(tmp_path):
    torch.save(extract_prefixed("guide.", REFERENCE_IO["rae"]), tmp_path / "guide.pt")
    return wtaflow.load(tmp_path / "guide.pt")


@pytest.mark.parametrize("family", FAMILIES)
def test_network_outputs_match_reference(family):
    io = REFERENCE_IO[family]
    outputs = load_reference(family).backbone(io["x"], io["t"], io["y"], {})
    for actual, name in zip(outputs, ["out", "out_base"] if family == "raev2" else ["out"], strict=True):
        assert_matches(actual, io[name])


@pytest.mark.parametrize("family", ["repa", "jit"])
def test_intermediate_activations_match_reference(family):
    model = load_reference(family)
    io = REFERENCE_IO[family]
    calls = []
    for block in model.backbone.blocks:
        block.register_forward_hook(lambda _, arguments, output: calls.append((arguments, output)))
    assert_matches(model.velocity(*get_inputs(family)), io["velocity"] if family == "jit" else -io["out"])
    assert_matches(embeddings.compute_time_features(io["t"]), io["t_freq"])
    assert_matches(embeddings.build_position_table(4, 32), io["pos_embed_init"], atol=1e-6)
    assert_matches(calls[0][0][0], io["tokens_in"], atol=1e-5)
    assert_matches(calls[0][0][1][:, 0], io["cond"])
    for index, (_, output) in enumerate(calls):
        assert_matches(output, io[f"block_out.{index}"], atol=1e-5)


def test_rotary_tables_match_reference():
    cpu = torch.device("cpu")
    stored = load_reference_tensors("raev2_tiny")
    tables = [
        *embeddings.get_rotary_table(4, 16, cpu, before=3),
        *embeddings.get_rotary_table(4, 8, cpu, after=12),
    ]
    expected = [
        REFERENCE_IO["jit"]["rope_cos"],
        REFERENCE_IO["jit"]["rope_sin"],
        stored["enc_rope.freqs_cos"],
        stored["enc_rope.freqs_sin"],
    ]
    for actual_table, expected_table in zip(tables, expected, strict=True):
        assert_matches(actual_table.repeat_interleave(2, dim=1), expected_table, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_match_reference(family):
    model = load_reference(family)
    io = REFERENCE_IO[family]
    data, noise = io["loss_x0"], io["loss_noise"]
    t = convert_time(family, io["loss_t"])
    labels = io.get("loss_y", io["y"])
    expected = io.get("loss_per_sample", io["loss"])
    x_t, u_t = model.flow.interpolate(data, noise, t)
    assert_matches(Targets(x_t, t, labels, u_t).compute_losses(model, None), expected)
    fixed = {"noise": noise, "t": t, "label_dropout": 0, "precision": "fp32"}
    assert_matches(wtaflow.wta_loss(model.add_codes(), data, labels, **fixed), io["loss"].mean())
    velocities = model(x_t, t, labels, {})
    if family == "raev2":
        for v, name in zip(velocities, ("loss_main", "loss_base"), strict=True):
            assert_matches((v - u_t).square().mean((1, 2, 3)), io[name])
    elif family == "rae":
        assert_matches(-velocities[0], io["loss_pred"])
    else:
        assert_matches(x_t, io["loss_xt"])


def test_training_times_match_reference():
    rae, raev2 = load_reference("rae").flow, load_reference("raev2").flow
    assert_matches(
        1 - rae.compute_training_times(1 - REFERENCE_IO["rae"]["time_u"]), REFERENCE_IO["rae"]["time_t"]
    )
    assert_matches(
        1 - raev2.compute_training_times(torch.special.ndtr(-REFERENCE_IO["raev2"]["time_n"].double())),
        REFERENCE_IO["raev2"]["time_t"],
    )


@pytest.mark.parametrize(
    ("family", "name", "steps"),
    [
        ("rae", "sample_grid", 5),
        ("rae", "sample_grid_50", 49),
        ("raev2", "sample_grid", 6),
        ("raev2", "sample_grid_50", 50),
    ],
)
def test_time_grids_match_reference(family, name, steps):
    assert_matches(
        1 - torch.tensor(load_reference(family).flow.get_sampling_times(steps)),
        REFERENCE_IO[family][name],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("repa", "ode_euler", {"steps": 5}),
        ("repa", "ode_euler_cfg", {"steps": 5, "guidance": 0.8}),
        ("repa", "ode_euler_cfg_interval", {"steps": 5, **REPA_WINDOW}),
        ("repa", "ode_heun", {"steps": 5, "solver": "heun"}),
        ("repa", "ode_heun_cfg_interval", {"steps": 5, "solver": "heun", **REPA_WINDOW}),
        ("repa", "sde_euler", {"protocol": "repa", "steps": 6}),
        ("repa", "sde_euler_cfg_interval", {"protocol": "repa", "steps": 6, **REPA_WINDOW}),
        ("jit", "ode_euler", {"steps": 5}),
        ("jit", "ode_heun", {"steps": 5, "solver": "heun"}),
        ("jit", "ode_heun_cfg", {"steps": 5, **JIT_CFG}),
        ("jit", "ode_heun_cfg_interval", {"steps": 10, "guidance_window": (0.1, 0.5), **JIT_CFG}),
        ("jit", "ode_heun_50", {"protocol": "jit"}),
        ("jit", "ode_heun_50_cfg", {"protocol": "jit", "guidance": 1.2}),
        ("rae", "sample_unguided", {"steps": 5}),
        ("rae", "sample_unguided_50", {"protocol": "rae"}),
        ("rae", "sample_cfg", {"steps": 5, "guidance": 1, **RAE_WINDOW}),
        ("raev2", "sample_unguided", {"steps": 6}),
        ("raev2", "sample_unguided_50", {"protocol": "raev2"}),
        ("raev2", "sample_ig", {"steps": 6, **INTERNAL}),
        ("raev2", "sample_ig_window", {"steps": 6, **INTERNAL, **RAE_WINDOW}),
        ("raev2", "sample_ig_200", {"steps": 200, **INTERNAL}),
        ("raev2", "sample_cfg", {"steps": 6, "guidance": 1, **RAE_WINDOW}),
        ("raev2", "sample_ig_cfg", {"steps": 6, "guidance": 1, "internal_guidance": 0.78, **RAE_WINDOW}),
    ],
)
def test_samples_match_reference(monkeypatch, family, name, options):
    monkeypatch.setattr(PerExampleRng, "normal", lambda *_, step: REFERENCE_IO[family]["sde_noises"][step])
    actual = sample_final_state(load_reference(family), family, **options)
    assert_matches(actual, REFERENCE_IO[family][name], atol=1e-3 if family.startswith("rae") else 1e-4)


def test_jit_noise_scale_matches_reference():
    model = load_reference("jit")
    model.flow = replace(model.flow, noise_scale=2)
    assert_matches(
        sample_final_state(model, "jit", steps=5, solver="heun"), REFERENCE_IO["jit"]["ode_heun_noise2"]
    )


@pytest.mark.parametrize(("name", "window"), [("sample_ag", {}), ("sample_ag_window", RAE_WINDOW)])
def test_rae_autoguidance_matches_reference(rae_guide, name, window):
    assert_matches(-rae_guide.velocity(*get_inputs("rae")), REFERENCE_IO["rae"]["guide_out"])
    actual = sample_final_state(
        load_reference("rae"), "rae", steps=5, guidance=0.42, guide=rae_guide, **window
    )
    assert_matches(actual, REFERENCE_IO["rae"][name], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("repa", {"protocol": "sit"}, 250),
        ("jit", {"protocol": "jit"}, 99),
        ("rae", {"protocol": "rae"}, 49),
        ("raev2", INTERNAL, 50),
    ],
)
def test_protocol_makes_expected_network_calls(family, options, expected):
    model = load_reference(family)
    calls = []
    model.backbone.register_forward_pre_hook(lambda *_: calls.append(1))
    sample_final_state(model, family, **options)
    assert len(calls) == expected


def test_controlled_protocol_uses_uniform_time_grid():
    model = load_reference("raev2")
    times = []
    model.backbone.register_forward_pre_hook(lambda _, arguments: times.append(1 - arguments[1][0].item()))
    sample_final_state(model, "raev2", protocol="controlled")
    assert times == pytest.approx([index / 50 for index in range(50)], abs=1e-6)


@pytest.mark.parametrize(
    ("family", "variant"), [*((name, "standard") for name in FAMILIES), ("jit", "patch-tokens")]
)
def test_codes_initialise_to_zero_receive_gradients_and_round_trip(family, variant, tmp_path):
    model = load_reference(family)
    code = sample_normal(4, 8)
    before = model.velocity(*get_inputs(family))
    model.add_codes(variant=variant)
    assert torch.equal(model.velocity(*get_inputs(family), code), before)
    wtaflow.wta_loss(model, REFERENCE_IO[family]["loss_x0"], REFERENCE_IO[family]["y"]).backward()
    assert all(pathway.embedding[2].weight.grad.any() for pathway in model.conditioner.pathways)
    randomize_weights(model.conditioner)
    model.save(tmp_path)
    after = wtaflow.load(tmp_path).velocity(*get_inputs(family), code)
    assert torch.equal(after, model.velocity(*get_inputs(family), code)) and not torch.allclose(after, before)
    assert torch.equal(model.velocity(*get_inputs(family), code, code_scale=0), before)


@pytest.mark.parametrize(
    ("family", "variant"),
    [("jit", "standard"), ("jit", "patch-tokens"), ("rae", "standard"), ("raev2", "standard")],
)
@torch.no_grad()
def test_offsets_match_paper_equations(family, variant):
    """Eq. 11 to 13, rebuilt by moving one code's offsets into the native weights."""
    model = load_reference(family).add_codes(variant=variant)
    code = sample_normal(8)
    network = model.backbone
    pathways = randomize_weights(model.conditioner).pathways
    with_code = model.velocity(*get_inputs(family), code, code_scale=-0.5)
    offsets = -0.5 * torch.cat([pathway.projection(pathway.embedding(code)) for pathway in pathways])
    if family == "jit":
        network.time_embedding[2].bias += offsets
        network.context_positions += offsets
        network.positions += offsets * (variant == "patch-tokens")
    elif family == "raev2":
        network.class_tokens += offsets.view(8, -1)
    else:
        assert [pathway.embedding[2].out_features for pathway in pathways] == [32, 48]
        biases = [layer.modulation.bias for layer in (*network.blocks, *network.wide_blocks, network.head)]
        for bias, offset in zip(biases, offsets.split([len(bias) for bias in biases]), strict=True):
            bias += offset
    assert_matches(with_code, model.velocity(*get_inputs(family)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_scoring_and_recomputation_agree_in_training_mode(family, precision):
    model = load_reference(family).add_codes().train()
    io = REFERENCE_IO[family]
    randomize_weights(model.conditioner)
    codes = sample_normal(1, 3, 8)
    options = {"noise": io["loss_noise"][:1], "t": torch.tensor([0.4]), "label_dropout": 0}

    def compute_loss(codes):
        return wtaflow.wta_loss(
            model, io["loss_x0"][:1], io["y"][:1], codes=codes, precision=precision, **options
        )

    assert compute_loss(codes) == min(compute_loss(code) for code in codes.split(1, dim=1))
