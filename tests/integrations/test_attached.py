"""An attached adapter gives the same images after any diffusers method on its pipeline, or raises."""

import copy
from functools import cache

import pytest
import torch
from helpers import has_same_weights, sample_normal

import wtaflow
from wtaflow import WtaflowError

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
tiny = pytest.importorskip("tiny_pipelines")

CPU = torch.device("cpu")
build_cached_pipeline = cache(tiny.build_pipeline)


def copy_pipeline(family="flux"):
    return copy.deepcopy(build_cached_pipeline(family))


def generate_latents(pipeline, seed=0, **options):
    """Generate from fixed embeddings, because the text encoders would take most of the time."""
    config = pipeline.transformer.config
    embeddings = {
        "prompt_embeds": sample_normal(1, 4, config.joint_attention_dim).to(pipeline.transformer.dtype),
        "pooled_prompt_embeds": sample_normal(1, config.pooled_projection_dim).to(pipeline.transformer.dtype),
    }
    defaults = {
        "height": 8,
        "width": 8,
        "num_inference_steps": 2,
        "guidance_scale": 1,
        "output_type": "latent",
    }
    return pipeline(generator=torch.Generator().manual_seed(seed), **embeddings | defaults | options).images


def assert_latents_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    @cache
    def save_adapter(trains, family="flux"):
        return tiny.save_random_adapter(
            family, tmp_path_factory.mktemp(trains), trains=trains, sites="modulation"
        )

    return save_adapter


def load_user_lora(pipeline, strength=0.0):
    """Load a user LoRA on one of the adapter's LoRA targets and on one of its sites."""
    weights = {}
    for name in ("transformer_blocks.0.attn.to_q", "transformer_blocks.0.norm1.linear"):
        outputs, inputs = pipeline.transformer.get_submodule(name).weight.shape
        weights[f"transformer.{name}.lora_A.weight"] = sample_normal(2, inputs)
        weights[f"transformer.{name}.lora_B.weight"] = strength * sample_normal(outputs, 2)
    pipeline.load_lora_weights(weights, adapter_name="style")


def with_user_lora(*methods):
    def apply_methods(pipeline):
        load_user_lora(pipeline)
        for method in methods:
            method(pipeline)

    return apply_methods


def make_group_offload(**options):
    return lambda pipeline: pipeline.enable_group_offload(CPU, **options)


PIPELINE_METHODS = {
    "load_lora_weights": with_user_lora(),
    "set_adapters": with_user_lora(lambda pipeline: pipeline.set_adapters("style", 0.5)),
    "disable_lora": with_user_lora(lambda pipeline: pipeline.disable_lora()),
    "delete_adapters": with_user_lora(lambda pipeline: pipeline.delete_adapters("style")),
    "unload_lora_weights": with_user_lora(lambda pipeline: pipeline.unload_lora_weights()),
    "unfuse_lora": with_user_lora(
        lambda pipeline: pipeline.fuse_lora(), lambda pipeline: pipeline.unfuse_lora()
    ),
    "model_offload": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    "sequential_offload": tiny.offload_sequentially,
    "block_offload": make_group_offload(num_blocks_per_group=1, low_cpu_mem_usage=True),
    "leaf_offload": make_group_offload(offload_type="leaf_level"),
    "fuse_qkv_projections": lambda pipeline: pipeline.transformer.fuse_qkv_projections(),
    "attention_backend": lambda pipeline: pipeline.transformer.set_attention_backend("native"),
    "cache": lambda pipeline: pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.0)),
}


@pytest.fixture(scope="module")
def expected(adapter):
    @cache
    def generate_expected(trains=None, family="flux"):
        pipeline = copy_pipeline(family)
        if trains:
            wtaflow.attach(pipeline, adapter(trains, family))
        return generate_latents(pipeline)

    return generate_expected


@pytest.mark.parametrize("trains", ["lora", "all"])
@pytest.mark.parametrize("change", PIPELINE_METHODS)
def test_pipeline_method_commutes_with_attach(change, trains, adapter, expected):
    assert not torch.allclose(expected(trains), expected(), atol=1e-2)
    before, after = copy_pipeline(), copy_pipeline()
    PIPELINE_METHODS[change](before)
    for pipeline in (before, after):
        wtaflow.attach(pipeline, adapter(trains))
    generate_latents(after)
    PIPELINE_METHODS[change](after)
    for pipeline in (before, after):
        assert_latents_close(generate_latents(pipeline), expected(trains))
        wtaflow.detach(pipeline)
        assert_latents_close(generate_latents(pipeline), expected())


@pytest.mark.parametrize("trains", ["lora", "all"])
@pytest.mark.parametrize(
    "cast",
    [
        lambda pipeline: pipeline.to(torch.bfloat16),
        lambda pipeline: pipeline.transformer.enable_layerwise_casting(),
    ],
    ids=["to", "layerwise"],
)
def test_casting_and_attaching_commute(cast, trains, adapter):
    before, after = copy_pipeline(), copy_pipeline()
    cast(before)
    stock = generate_latents(before)
    for pipeline in (before, after):
        wtaflow.attach(pipeline, adapter(trains))
    cast(after)
    assert torch.equal(generate_latents(before), generate_latents(after)) and not torch.equal(
        generate_latents(after), stock
    )
    wtaflow.detach(after)
    assert torch.equal(generate_latents(after), stock)


def test_sd3_fused_projections_keep_lora(adapter, expected):
    pipeline = copy_pipeline("sd3")
    wtaflow.attach(pipeline, adapter("lora", "sd3"))
    for method in (pipeline.transformer.fuse_qkv_projections, pipeline.transformer.unfuse_qkv_projections):
        method()
        assert_latents_close(generate_latents(pipeline), expected("lora", "sd3"))


def test_unet_keeps_adapter_after_slicing_or_fusing(adapter):
    pipeline = copy_pipeline("sd15")
    call = {"height": 8, "width": 8, "seeds": (0,), "output_type": "latent"}
    wtaflow.attach(pipeline, adapter("lora", "sd15"))
    plain = tiny.generate_images(pipeline, "sd15", **call)
    for method in (pipeline.enable_attention_slicing, pipeline.fuse_qkv_projections):
        method()
        torch.testing.assert_close(
            tiny.generate_images(pipeline, "sd15", **call), plain, atol=1e-3, rtol=1e-3
        )


def test_user_lora_methods_do_not_affect_adapter(adapter, expected):
    pipeline = copy_pipeline()
    load_user_lora(pipeline, 0.1)
    style_alone = generate_latents(pipeline)
    wtaflow.attach(pipeline, adapter("lora"))
    both = generate_latents(pipeline)
    assert not torch.allclose(both, expected("lora"), atol=1e-3)
    assert pipeline.get_active_adapters() == ["style"]
    assert_latents_close(generate_latents(pipeline, joint_attention_kwargs={"scale": 0.0}), expected("lora"))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert_latents_close(generate_latents(pipeline), both)
    wtaflow.detach(pipeline)
    assert_latents_close(generate_latents(pipeline), style_alone)


def test_weight_replacement_rejects_fused_lora_and_disk_offload(adapter, expected, tmp_path):
    pipeline = copy_pipeline()
    wtaflow.attach(pipeline, adapter("all"))
    load_user_lora(pipeline, 0.1)
    pipeline.fuse_lora()
    with pytest.raises(WtaflowError, match="unfuse_lora"):
        wtaflow.detach(pipeline)
    pipeline.unfuse_lora()
    wtaflow.detach(pipeline)
    pipeline.unload_lora_weights()
    pipeline.transformer.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    with pytest.raises(WtaflowError, match="offloaded to disk"):
        wtaflow.attach(pipeline, adapter("all"))
    assert_latents_close(generate_latents(pipeline), expected())
    wtaflow.attach(pipeline, adapter("lora"))
    assert_latents_close(generate_latents(pipeline), expected("lora"))


def test_save_excludes_adapter_and_deepcopy_includes_it(adapter, expected, tmp_path):
    pipeline = copy_pipeline()
    wtaflow.attach(pipeline, adapter("lora"))
    pipeline.transformer.save_pretrained(tmp_path)
    assert has_same_weights(
        type(pipeline.transformer).from_pretrained(tmp_path), build_cached_pipeline("flux").transformer
    )
    clone = copy.deepcopy(pipeline)
    assert_latents_close(generate_latents(clone), expected("lora"))
    wtaflow.detach(clone)
    assert_latents_close(generate_latents(clone), expected())
    assert_latents_close(generate_latents(pipeline), expected("lora"))


def test_attach_applies_to_compiled_network(adapter, expected):
    pipeline = copy_pipeline()
    network = pipeline.transformer
    network.transformer_blocks[0].compile(backend="eager")
    generate_latents(pipeline)
    wtaflow.attach(pipeline, adapter("lora"))
    assert_latents_close(generate_latents(pipeline), expected("lora"))
    pipeline.transformer = torch.compile(network, backend="eager")
    wtaflow.detach(pipeline)
    with torch.compiler.set_stance("force_eager"):
        assert_latents_close(generate_latents(pipeline), expected())


@pytest.mark.parametrize("class_name", ["FluxImg2ImgPipeline", "FluxInpaintPipeline"])
def test_pipelines_sharing_network_get_new_codes_per_call(class_name, adapter):
    """Each call starts no nearer to noise than the last one ended, and on a scheduler of its own."""
    pipeline = copy_pipeline()
    attachment = wtaflow.attach(pipeline, adapter("lora"))
    other = getattr(diffusers, class_name).from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))
    other.set_progress_bar_config(disable=True)
    options = {"image": sample_normal(1, 3, 8, 8).sigmoid(), "strength": 0.5}
    options |= {"mask_image": torch.ones(1, 1, 8, 8)} if "Inpaint" in class_name else {}
    first = generate_latents(other, 1, **options)
    codes = attachment.codes
    generate_latents(pipeline, 2)
    generate_latents(other, 3, **options)
    assert not torch.equal(attachment.codes, codes)
    assert torch.equal(generate_latents(other, 1, **options), first)


def test_callback_can_raise_call_pipeline_or_set_code_scale(adapter, expected):
    pipeline = copy_pipeline()
    attachment = wtaflow.attach(pipeline, adapter("lora"))
    other = type(pipeline).from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))

    def generate_with_callback(action):
        return generate_latents(pipeline, callback_on_step_end=lambda *_: (action(), {})[1])

    with pytest.raises(ZeroDivisionError):
        generate_latents(pipeline, 5, callback_on_step_end=lambda *_: 1 / 0)
    assert torch.equal(generate_with_callback(lambda: generate_latents(other, 7)), expected("lora"))
    first_step_only = generate_with_callback(lambda: setattr(attachment, "code_scale", 0))
    assert not torch.equal(first_step_only, expected("lora"))
    assert not torch.equal(first_step_only, generate_latents(pipeline))


def test_codes_survive_skipped_guidance_branch(adapter):
    pipeline = copy_pipeline("sd3")
    rows = []
    wtaflow.attach(pipeline, adapter("codes", "sd3"))
    network = pipeline.transformer
    forward = network.forward

    def run_second_half(**kwargs):  # As FasterCache does, inside the network's forward pass.
        halves = {name: value[1:] if torch.is_tensor(value) else value for name, value in kwargs.items()}
        rows.append((forward(**halves)[0], forward(**kwargs)[0]))
        return (rows[-1][1],)

    network.forward = run_second_half
    negative = {
        "negative_prompt_embeds": sample_normal(1, 4, 32),
        "negative_pooled_prompt_embeds": sample_normal(1, 32),
    }
    generate_latents(pipeline, guidance_scale=2, **negative)
    assert_latents_close(rows[-1][0], rows[-1][1][1:])


def test_custom_sampling_loop_requires_trajectory_context(adapter):
    pipeline = copy_pipeline("sd3")
    attachment = wtaflow.attach(pipeline, adapter("codes", "sd3"))

    def run_forward_pass(seed):
        pipeline.transformer(
            sample_normal(1, 4, 4, 4, seed=seed), sample_normal(1, 4, 32), sample_normal(1, 32), torch.ones(1)
        )
        return attachment.codes

    with pytest.raises(WtaflowError, match=r"attachment\.trajectory"):
        run_forward_pass(0)
    with attachment.trajectory():
        first = run_forward_pass(0)
        assert torch.equal(run_forward_pass(1), first)
    with attachment.trajectory():
        assert not torch.equal(run_forward_pass(1), first)


def test_attached_hooks_match_trained_model(adapter):
    network = copy_pipeline("sd3").transformer
    trained = wtaflow.load(adapter("lora", "sd3"), module=network)
    x = sample_normal(2, 4, 4, 4)
    t = torch.full((2,), 0.25)
    conditions = {
        "encoder_hidden_states": sample_normal(2, 4, 32),
        "pooled_projections": sample_normal(2, 32),
    }
    attachment = wtaflow.attach(pipeline := copy_pipeline("sd3"), adapter("lora", "sd3"))
    with attachment.trajectory():
        output = pipeline.transformer(x, timestep=trained.flow.to_network_time(t), **conditions).sample
    assert_latents_close(-output, trained.velocity(x, t, conditions, attachment.codes))
