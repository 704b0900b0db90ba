"""Wrapping, training, sampling and evaluating a user's module."""

import copy
from types import MethodType

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, build_policy, wrap_policy
from helpers import has_same_weights, randomize_weights, sample_normal
from torch import nn
from torch.nn import functional as F

import wtaflow
from wtaflow import Flow, WtaflowError
from wtaflow.runtime.randomness import use_seed
from wtaflow.storage.tensor_files import read_tensors
from wtaflow.wrappers.model_utils import register_batch
from wtaflow.wrappers.profile import WrappedProfile


def wrap_with_random_codes(module=None, **options):
    model = wrap_policy(module, **options)
    randomize_weights(model.conditioner, deviation=0.1)
    return model


def compute_loss(model, seed=0, **options):
    with use_seed(seed):
        return wtaflow.wta_loss(
            model, ACTIONS, CONDITIONS, **{"candidates": 4, "precision": "fp32"} | options
        )


def test_wrap_preserves_output_and_weight_names():
    module = build_policy().eval()
    t = torch.full((40,), 0.3)
    expected = module(ACTIONS, t, **CONDITIONS)
    names = list(module.state_dict())
    model = wrap_policy(module).eval()
    assert model.backbone.config.sites == {"first": (16, 1), "blocks.0.0": (32, -1), "blocks.1.0": (32, -1)}
    assert torch.equal(model.velocity(ACTIONS, t, CONDITIONS, sample_normal(40, 8)), expected)
    randomize_weights(model.conditioner)
    assert not torch.equal(model.velocity(ACTIONS, t, CONDITIONS, sample_normal(40, 8)), expected)
    compute_loss(model).backward()
    assert torch.equal(module(ACTIONS, t, **CONDITIONS), expected) and list(module.state_dict()) == names


def test_scoring_disables_dropout_and_batch_norm_updates():
    model = wrap_with_random_codes()
    fixed = {
        "codes": sample_normal(40, 4, 8),
        "noise": sample_normal(40, 6, 3, seed=2),
        "t": torch.full((40,), 0.4),
    }
    register_batch(model, ACTIONS, CONDITIONS)
    winners = []
    model.conditioner.register_forward_pre_hook(
        lambda _, inputs: winners.append(inputs[0]) if torch.is_grad_enabled() else None
    )
    for seed, mode in enumerate((False, True)):
        compute_loss(model.train(mode), seed, label_dropout=0, **fixed)
    assert torch.equal(*winners) and model.backbone.module.norm.num_batches_tracked == 1


class Stochastic(nn.Module):
    """Applies one common kind of dropout, in training mode only."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first = nn.Linear(3, 8)
        self.last = nn.Linear(8, 3)
        self.blocks = nn.ModuleList(
            [nn.TransformerEncoderLayer(8, 2, 8, 0.5 * (kind == "block"), batch_first=True)]
        )

    def forward(self, x, t):
        h = self.blocks[0](self.first(x))
        if self.kind == "depth" and self.training:
            h = h * h.new_empty(len(h), 1, 1).bernoulli_(0.5) / 0.5
        if self.kind in ("dropout", "dropout1d"):
            h = getattr(F, self.kind)(h, 0.5, self.training)
        return self.last(h)


@pytest.mark.parametrize("kind", ["dropout", "dropout1d", "depth", "block"])
def test_dropout_is_active_and_independent_of_microbatch_size(train, kind):
    def train_last_layer(name, kind, **options):
        with use_seed(0):
            model = wtaflow.wrap(Stochastic(kind), Flow(), "first")
        return train(
            name, init=model, data=ACTIONS, steps=3, learning_rate=0.01, **options
        ).backbone.module.last.weight

    whole = train_last_layer("whole", kind)
    torch.testing.assert_close(
        train_last_layer("split", kind, micro_batch_size=3, activation_checkpointing=True), whole
    )
    assert not torch.allclose(train_last_layer("without", "none"), whole, atol=1e-4)


def test_module_checkpointing_preserves_gradients():
    def compute_gradients(model):
        (compute_loss(model) + compute_loss(model, 1)).backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(
        compute_gradients(wrap_with_random_codes(build_policy(reentrant=False))),
        compute_gradients(wrap_with_random_codes()),
        atol=0,
        rtol=0,
    )
    with pytest.raises(WtaflowError, match="use_reentrant=False"):
        compute_loss(wrap_with_random_codes(build_policy(reentrant=True)))


@pytest.mark.parametrize("trains", ["all", "lora", "codes"])
@pytest.mark.parametrize("selection", ["exact", "quantized", "screened"])
def test_wrapped_model_trains_resumes_and_reloads(train, tmp_path, trains, selection):
    model = wrap_policy(trains=trains)
    before = copy.deepcopy(model)
    options = {
        "init": model,
        "data": (ACTIONS, CONDITIONS),
        "selection": selection,
        "batch_size": 32,
        "cooldown": 0,
    }
    train(steps=2, **options)
    trained = train(steps=5, **options | {"init": wrap_policy(trains=trains)})
    assert has_same_weights(trained, train("whole", steps=5, activation_checkpointing=True, **options))
    assert has_same_weights(trained, wtaflow.load(tmp_path / "run", module=build_policy()))
    assert has_same_weights(model, before)
    trained_module, original_module = trained.backbone.module, model.backbone.module
    for name in ("first.weight", "norm.running_mean"):
        assert torch.equal(trained_module.state_dict()[name], original_module.state_dict()[name]) == (
            trains != "all"
        )
    assert trained_module.blocks[0][0].weight is trained_module.blocks[1][0].weight
    assert trained.compute_offsets(sample_normal(1, 8))["first"].any()


def test_bfloat16_module_trains_in_float32(train, tmp_path):
    for trains in ("all", "codes"):
        trained = train(
            trains, init=wrap_policy(build_policy().bfloat16(), trains=trains), data=(ACTIONS, CONDITIONS)
        )
        assert trained.backbone.module.last.weight.dtype == (
            torch.float32 if trains == "all" else torch.bfloat16
        )
        stored = read_tensors(tmp_path / trains / "checkpoints/step-00000006/model.safetensors").values()
        assert {tensor.dtype for tensor in stored if tensor.is_floating_point()} == {torch.float32}


def test_sample_supports_dict_conditions_any_length_and_cfg():
    model = wrap_with_random_codes()
    noise = sample_normal(40, 9, 3)
    options = {
        "labels": CONDITIONS,
        "noise": noise,
        "code": sample_normal(40, 8),
        "steps": 1,
        "precision": "fp32",
    }
    guided = wtaflow.sample(model, guidance=2, batch_size=7, **options)
    assert model.backbone.module.training
    v, v_null = (
        model.eval().velocity(noise, 0.0, conditions, options["code"])
        for conditions in (CONDITIONS, CONDITIONS | {"seen": torch.zeros(40, 5)})
    )
    torch.testing.assert_close(guided, noise + v + 2 * (v - v_null))
    with pytest.raises(WtaflowError, match="not known yet"):
        wtaflow.sample(model, labels=CONDITIONS)


def test_sweep_scores_raw_samples(tmp_path):
    model = wrap_with_random_codes()
    reference = (ACTIONS, CONDITIONS)
    options = {"steps": 2, "count": 40, "precision": "fp32", "quiet": True}
    (off, on) = wtaflow.sweep(model, reference, tmp_path, code_scales=(0, 1), guidances=1, **options)
    assert (
        (off.space, on.code_scale) == ("data", 1) and off.fd != on.fd and (tmp_path / "report.html").exists()
    )
    assert wtaflow.evaluate(model, reference, guidance=1, **options).fd == on.fd
    shifted = wtaflow.evaluate(model, (ACTIONS + 100, CONDITIONS), guidance=1, **options)
    assert shifted.recall == 0 and shifted.fd == pytest.approx(18 * 100**2, rel=0.05)


def test_wrap_supports_custom_call_and_reversed_time(tmp_path):
    def call_module(module, x, t, _):
        return module(torch.cat([x, t[:, None]], dim=1))

    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    x = sample_normal(5, 2)
    model = wtaflow.wrap(module, Flow(noise_at=1, time_scale=10), "1", example=x, call=call_module)
    torch.testing.assert_close(model.velocity(x, 0.25), -call_module(module, x, torch.full((5,), 7.5), None))
    model.save(tmp_path)
    assert has_same_weights(wtaflow.load(tmp_path, module=module, call=call_module), model)
    with pytest.raises(WtaflowError, match="Give it again"):
        wtaflow.load(tmp_path, module=module)
    with pytest.raises(WtaflowError, match="needs its Sequential"):
        wtaflow.load(tmp_path)
    with pytest.raises(WtaflowError, match="pass call="):
        wtaflow.wrap(module, Flow(), "0", example=x)


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.good = nn.Linear(2, 2)
        self.side = nn.Linear(2, 2)

    def forward(self, x, t):
        return self.fault(self.good(x), self.side(x))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda good, side: good + side.detach(), "No gradient reaches the codes at side"),
        (lambda good, side: good + 0 * side, "No gradient reaches the codes at side"),
        (lambda good, side: F.dropout(good + side), "not deterministic"),
        (lambda good, side: (good + side)[:, :1], "same shape"),
    ],
)
@pytest.mark.parametrize("has_example", [True, False])
def test_validation_detects_invalid_wrapping(fault, message, has_example):
    with pytest.raises(WtaflowError, match=message), use_seed(0):
        model = wtaflow.wrap(
            Faulty(fault), Flow(), ["good", "side"], example=sample_normal(3, 2) if has_example else None
        )
        wtaflow.wta_loss(model, sample_normal(3, 2))


def test_invalid_wrap_arguments_raise():
    with pytest.raises(WtaflowError, match="State how the module was trained"):
        wtaflow.wrap(build_policy(), sites=["first"])
    with pytest.raises(WtaflowError, match=r"no submodule 'time_emb'\. Likely sites: time_mlp"):
        wrap_policy(sites=["time_emb"])
    with pytest.raises(WtaflowError, match="'spare' never runs"):
        wrap_policy(sites=["spare"], example=(ACTIONS, CONDITIONS))
    with pytest.raises(WtaflowError, match="Give an example"):
        wrap_policy(sites=["blocks.0.1"])
    with pytest.raises(WtaflowError, match="one label for each"):
        wtaflow.wta_loss(wrap_policy(), ACTIONS[:3], CONDITIONS)


def test_activation_checkpointing_keeps_replaced_forward(train):
    def run_doubled(block, h):
        return 2 * nn.Sequential.forward(block, h)

    module = build_policy()
    module.blocks[0].forward = MethodType(run_doubled, module.blocks[0])
    options = {"init": wrap_policy(module), "data": (ACTIONS, CONDITIONS), "steps": 2}
    assert has_same_weights(train(activation_checkpointing=True, **options), train("plain", **options))


def test_wrap_supports_transformer_encoder_with_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    batch = sample_normal(2, 3, 4), {"is_pad": torch.arange(3).expand(2, 3) > 1}
    model = wtaflow.wrap(
        encoder,
        wtaflow.Flow(),
        "layers.0.linear1",
        call=lambda module, x, t, conditions: module(x, src_key_padding_mask=conditions["is_pad"]),
        padding="is_pad",
        example=batch,
    )
    randomize_weights(model.conditioner)
    plain, coded = (wtaflow.sample(model, labels=batch[1], steps=2, code_scale=scale) for scale in (0, 1))
    assert not torch.allclose(plain, coded)


@pytest.mark.parametrize(("macs_per_weight", "batch"), [(170, 12), (4096, 1), (5, 16)])
def test_inference_batch_size_amortizes_weight_reads(macs_per_weight, batch):
    network = nn.Linear(6000, 6000, bias=False, device="meta")
    profile = WrappedProfile(network, macs_per_weight * 6000**2, 0)
    assert profile.get_inference_batch_size(torch.device("cpu")) == batch
