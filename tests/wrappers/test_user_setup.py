"""A wrapped network trains with the layers, dtypes, modes and base weights that the user set up."""

import copy
import json
import pickle

import pytest
import torch
from helpers import has_same_weights, randomize_weights, record_host_waits, sample_normal
from simulated_cuda import simulate_cuda
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import wtaflow
from wtaflow import WtaflowError
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.runtime.randomness import use_seed
from wtaflow.wrappers.lora import get_lora_weights

FLOW = wtaflow.Flow(noise_at=0, prediction="velocity")
DATA = sample_normal(16, 4, 2)
TIMES = torch.linspace(0.013, 0.987, 16)


class Network(nn.Module):
    """Runs `trunk` between an embedding, where codes enter, and an output layer."""

    def __init__(self, trunk):
        super().__init__()
        self.embedding = nn.Linear(3, 8)
        self.trunk = trunk
        self.head = nn.Linear(8, 2)

    def forward(self, x, t):
        time_feature = torch.sin(1000 * t)[:, None, None].expand(-1, x.shape[1], 1)
        return self.head(self.trunk(self.embedding(torch.cat([x, time_feature], dim=-1))))


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True)

    def forward(self, h):
        return self.attention(h, h[..., :4], h[..., 4:])[0]


class FunctionalLinear(nn.Module):
    """Calls its layer once, and also reads the layer's weight."""

    def __init__(self):
        super().__init__()
        self.attention_output = nn.Linear(8, 8)

    def forward(self, h):
        return F.linear(self.attention_output(h).tanh(), self.attention_output.weight)


def build_mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())


def build_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)


def build_batch_norm_trunk():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(4, affine=False), nn.Dropout(0.2))


def build_network(build_trunk=build_mlp, seed=0):
    with use_seed(seed):
        return Network(build_trunk())


def wrap_network(network, **options):
    return wtaflow.wrap(network, FLOW, "embedding", example=DATA, lora_rank=2, **options)


def wrap_with_random_lora(network):
    model = wrap_network(network, trains="lora")
    randomize_weights(model.conditioner)
    for index, weight in enumerate(get_lora_weights(network).values()):
        weight.data.copy_(0.2 * sample_normal(*weight.shape, seed=index))
    return model


def compute_loss(model, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return wtaflow.wta_loss(model, DATA, candidates=1, generator=generator, **{"precision": "fp32"} | options)


def get_gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("build_trunk", "target_count"), [(build_encoder, 4), (CrossAttention, 4), (FunctionalLinear, 1)]
)
def test_lora_applies_to_directly_read_weights(build_trunk, target_count, tmp_path):
    network, merged = build_network(build_trunk), build_network(build_trunk).eval()
    model = wrap_with_random_lora(network)
    weights, targets = get_lora_weights(network), model.backbone.config.lora_targets
    assert len(targets) == target_count
    for target in targets:
        name = f"{target}.weight" if f"{target}.weight" in merged.state_dict() else f"{target}_weight"
        down, up = (weights[f"{target}.lora_{letter}.wtaflow.weight"] for letter in "AB")
        merged.get_parameter(name).data += up @ down
    model.save(tmp_path)
    copies = [wtaflow.load(tmp_path, module=module) for module in (model, build_network(build_trunk))]
    for candidate in (model, pickle.loads(pickle.dumps(model)), *copies):
        for has_gradients in (True, False):  # Without gradients, PyTorch takes its fused fast path.
            with torch.set_grad_enabled(has_gradients):
                torch.testing.assert_close(candidate.velocity(DATA, TIMES), merged(DATA, TIMES))
    compute_loss(model).backward()
    assert all(weight.grad.any() for weight in weights.values())


def test_export_includes_attention_lora(tmp_path):
    model = wrap_with_random_lora(build_network(build_encoder).bfloat16())
    program = torch.export.load(wtaflow.export(model, tmp_path / "sampler.pt2", steps=1, code_scale=0))
    expected = wtaflow.sample(model.float(), noise=DATA, steps=1, code_scale=0, precision="fp32")
    torch.testing.assert_close(program.module()(DATA, sample_normal(16, 8)), expected)


def test_run_without_input_projection_lora_resumes(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("wtaflow.wrappers.lora.list_input_projections", lambda layer: [])
        earlier = wrap_network(build_network(build_encoder), trains="lora")
    train(init=earlier, data=DATA, steps=2)
    resumed = train(init=wrap_network(build_network(build_encoder), trains="lora"), data=DATA, steps=3)
    assert list(resumed.backbone.config.lora_targets) == earlier.backbone.config.lora_targets


@pytest.mark.parametrize("build_trunk", [build_mlp, build_encoder])
@pytest.mark.parametrize("loss_factor", [1e-7, 1e7])
def test_float16_gradients_equal_float32_gradients_at_any_loss_scale(build_trunk, loss_factor):
    gradients = []
    for dtype in (torch.float32, torch.float16):
        model = wrap_with_random_lora(build_network(build_trunk).half().to(dtype))
        penalty = sum(weight.square().sum() for weight in model.parameters() if weight.requires_grad)
        # The two passes get different scales, and the penalty gets none.
        (loss_factor * (compute_loss(model) + 8 * compute_loss(model, seed=1) + 1e-3 * penalty)).backward()
        gradients.append(get_gradients(model) / loss_factor)
    expected, actual = gradients
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_float16_module_keeps_dtype_under_bfloat16_autocast():
    model = wrap_with_random_lora(build_network(build_encoder).half())
    torch.testing.assert_close(compute_loss(model, precision="bf16"), compute_loss(model), atol=0, rtol=0.01)


def test_float16_training_step_has_no_host_sync(train, monkeypatch):
    model = wrap_network(build_network(CrossAttention).half(), trains="lora")
    with simulate_cuda() as gpu:
        waits = record_host_waits(monkeypatch, gpu)
        train(init=model, data=DATA, steps=3, device="cuda", activation_checkpointing=True)
    assert waits[1] == {}


def test_float16_with_reentrant_checkpointing_is_rejected():
    network = build_network().half()
    model = wrap_network(network, trains="lora")
    forward = network.trunk.forward
    network.trunk.forward = lambda h: checkpoint(forward, h, use_reentrant=True)
    with pytest.raises(WtaflowError, match="use_reentrant=False"):
        compute_loss(model)


@pytest.mark.parametrize("trains", ["codes", "lora", "all"])
@pytest.mark.parametrize("low_precision_part", ["", "embedding", "trunk"])
def test_time_is_not_rounded_to_the_dtype_of_the_weights(trains, low_precision_part):
    network = build_network()
    network.get_submodule(low_precision_part).bfloat16()
    expected = copy.deepcopy(network).float()(DATA, TIMES)
    times = []
    network.register_forward_pre_hook(lambda _, inputs: times.append(inputs[1]))
    actual = wrap_network(network, trains=trains).velocity(DATA, TIMES)
    assert times[-1].dtype == torch.float32
    assert torch.equal(times[-1], TIMES)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


def test_mixed_dtype_policy_keeps_output_and_trains(train):
    def call_policy(network, x, t, conditions):
        return network.head(network.embedding(F.pad(x, (0, 1)).bfloat16()).float() + conditions["state"])

    network = build_network()
    conditions = {"state": sample_normal(16, 4, 8)}
    network.embedding.bfloat16()
    expected = call_policy(network, DATA, TIMES, conditions)
    options = {"flow": FLOW, "sites": "embedding", "call": call_policy, "example": (DATA, conditions)}
    frozen = wtaflow.wrap(copy.deepcopy(network), trains="codes", **options)
    assert torch.equal(frozen.velocity(DATA, TIMES, conditions), expected)
    trained = train(init=wtaflow.wrap(network, **options), data=(DATA, conditions), steps=2)
    assert not torch.equal(trained.backbone.module.embedding.weight, network.embedding.weight)


@pytest.mark.parametrize(
    ("configure", "batch_count", "has_dropout"),
    [
        (lambda network: network, 2, True),
        (lambda network: network.eval(), 2, True),
        (lambda network: network.trunk.eval(), 0, False),
        (lambda network: network.trunk.requires_grad_(False), 0, True),
        (lambda network: network.eval().trunk.requires_grad_(False), 0, False),
    ],
    ids=["training", "all in eval mode", "part in eval mode", "part frozen", "part frozen in eval mode"],
)
def test_frozen_statistics_and_eval_modes_survive_training(train, configure, batch_count, has_dropout):
    network = build_network(build_batch_norm_trunk)
    configure(network)
    trained = train(init=wrap_network(network), data=DATA, steps=2, micro_batch_size=64)
    trunk = trained.train().backbone.module.trunk
    assert trunk[1].num_batches_tracked == batch_count
    assert trunk[2].training == has_dropout


def test_eval_mode_set_after_wrap_is_stored_and_keeps_fingerprint(tmp_path):
    network = build_network(build_batch_norm_trunk)
    model = wrap_network(network)
    expected = compute_model_fingerprint(model)
    network.trunk.eval()
    model.eval().save(tmp_path)
    loaded = wtaflow.load(tmp_path, module=build_network(build_batch_norm_trunk)).train()
    assert loaded.backbone.module.head.training
    assert not loaded.backbone.module.trunk[1].training
    assert compute_model_fingerprint(loaded) == expected


def test_wta_loss_preserves_frozen_batch_norm_statistics():
    network = build_network(build_batch_norm_trunk)
    model = wrap_network(network, trains="codes")
    compute_loss(model)
    network.train()
    compute_loss(model)
    assert network.trunk[1].num_batches_tracked == 0


@pytest.mark.parametrize("trains", ["codes", "lora"])
@pytest.mark.parametrize("changed_name", ["head.weight", "trunk.1.running_mean"])
def test_load_rejects_a_frozen_base_with_other_weights(tmp_path, trains, changed_name):
    model = wrap_network(build_network(build_batch_norm_trunk), trains=trains)
    expected = compute_model_fingerprint(model)
    model.save(tmp_path)
    other = build_network(build_batch_norm_trunk)
    other.state_dict()[changed_name].view(-1)[-1] += 1e-4
    with pytest.raises(WtaflowError, match="differ from those of the frozen base"):
        wtaflow.load(tmp_path, module=other)

    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("base_digests", "eval_modules"):  # Earlier releases did not store these.
        del config["backbone"][key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        compute_model_fingerprint(wtaflow.load(tmp_path, module=build_network(build_batch_norm_trunk)))
        == expected
    )


@pytest.mark.parametrize(
    ("stored_dtype", "loaded_dtype"), [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_load_accepts_same_base_in_other_dtype(train, tmp_path, stored_dtype, loaded_dtype):
    network = build_network(seed=1).to(stored_dtype)
    model = wrap_network(network, trains="codes")
    network.load_state_dict(build_network().state_dict())  # The weights at training time are what counts.
    trained = train(init=model, data=DATA, steps=2)
    loaded = wtaflow.load(tmp_path / "run", module=build_network().to(loaded_dtype))
    assert has_same_weights(loaded.conditioner, trained.conditioner)
    with pytest.raises(WtaflowError, match="frozen base"):
        wtaflow.load(tmp_path / "run", module=build_network(seed=1).to(loaded_dtype))


def build_stack():
    return nn.Sequential(build_batch_norm_trunk(), build_batch_norm_trunk())


@pytest.mark.parametrize(
    ("build_trunk", "block_names"),
    [
        (build_encoder, ["trunk.layers.0", "trunk.layers.1"]),
        (build_stack, ["trunk.0", "trunk.1"]),
        (FunctionalLinear, ["trunk"]),
        (nn.Tanh, [""]),
    ],
)
def test_blocks_are_compiled_and_recomputed_without_a_top_level_list(train, build_trunk, block_names):
    network = build_network(build_trunk)
    model = wrap_network(network)
    assert model.backbone.get_profile().get_blocks() == [network.get_submodule(name) for name in block_names]

    calls = []
    hook = network.get_submodule(block_names[0]).register_forward_pre_hook(lambda *_: calls.append(None))
    expected = train("plain", init=model, data=DATA, steps=2, micro_batch_size=64)
    plain_call_count = len(calls)
    options = {"steps": 2, "micro_batch_size": 64, "activation_checkpointing": True}
    actual = train("recomputed", init=model, data=DATA, **options)
    assert len(calls) == 2 * plain_call_count + 2
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    hook.remove()

    graphs = []
    torch.compiler.reset()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    compute_loss(model).backward()
    assert any(node.target is F.linear for graph in graphs for node in graph.graph.nodes)


def test_data_of_another_width_is_rejected_before_training(train, tmp_path):
    with pytest.raises(WtaflowError, match=r"failed on x of \(2, 4, 5\)"):
        train(init=wrap_network(build_network()), data=sample_normal(16, 4, 5))
    assert not (tmp_path / "run").exists()
