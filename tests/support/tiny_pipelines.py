"""Real diffusers pipelines with tiny random components, built without downloads."""

import accelerate
import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import wtaflow
from wtaflow.runtime.randomness import use_seed

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "owl", "on", "the", "roof"]
TEXT_ENCODER_CONFIG = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
}
DECODER_CONFIG = TEXT_ENCODER_CONFIG | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
TRANSFORMER_CONFIG = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
VAE_CONFIG = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 8],
    "norm_num_groups": 2,
    "latent_channels": 4,
}
DYNAMIC_SHIFT_CONFIG = {
    "use_dynamic_shifting": True,
    "base_shift": 0.4,
    "max_shift": 0.9,
    "base_image_seq_len": 4,
    "max_image_seq_len": 256,
}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def build_tokenizer(chat_template="{{ messages[-1].content[0].text }} a"):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        unk_token="<unk>",
        model_max_length=8,
        chat_template=chat_template,
    )


def build_clip(kind):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(
        transformers.CLIPTextConfig(**TEXT_ENCODER_CONFIG, **special, num_hidden_layers=2, projection_dim=16)
    )


def build_t5(width):
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=width, d_kv=8, d_ff=8, num_layers=1, num_heads=1
    )
    return transformers.T5EncoderModel(config)


def build_sd3():
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            **TRANSFORMER_CONFIG,
            sample_size=8,
            in_channels=4,
            out_channels=4,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pooled_projection_dim=32,
            pos_embed_max_size=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL(**VAE_CONFIG, scaling_factor=1.5, shift_factor=0.25),
        text_encoder=build_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=build_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_3=build_t5(32),
        **{name: build_tokenizer() for name in ("tokenizer", "tokenizer_2", "tokenizer_3")},
    )


def build_flux():
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            **TRANSFORMER_CONFIG,
            num_single_layers=1,
            in_channels=16,
            joint_attention_dim=8,
            pooled_projection_dim=16,
            axes_dims_rope=(4, 4, 8),
            guidance_embeds=True,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**DYNAMIC_SHIFT_CONFIG),
        vae=diffusers.AutoencoderKL(**VAE_CONFIG, scaling_factor=0.5, shift_factor=0.1),
        text_encoder=build_clip(transformers.CLIPTextModel),
        text_encoder_2=build_t5(8),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
    )


def build_flux2():
    vae = diffusers.AutoencoderKLFlux2(**VAE_CONFIG)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    return diffusers.Flux2Pipeline(
        transformer=diffusers.Flux2Transformer2DModel(
            **TRANSFORMER_CONFIG,
            num_single_layers=1,
            in_channels=16,
            joint_attention_dim=48,
            axes_dims_rope=(4, 4, 4, 4),
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**DYNAMIC_SHIFT_CONFIG),
        vae=vae,
        text_encoder=transformers.MistralForCausalLM(
            transformers.MistralConfig(**DECODER_CONFIG, num_hidden_layers=30)
        ),
        tokenizer=build_tokenizer(),
    )


def build_sana():
    stages = {
        "block_types": ("ResBlock",) * 2,
        "block_out_channels": (8, 8),
        "layers_per_block": (1, 1),
        "qkv_multiscales": ((), ()),
    }
    return diffusers.SanaPipeline(
        transformer=diffusers.SanaTransformer2DModel(
            **TRANSFORMER_CONFIG,
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_cross_attention_heads=2,
            cross_attention_head_dim=16,
            cross_attention_dim=32,
            caption_channels=16,
            timestep_scale=0.5,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=diffusers.AutoencoderDC(
            latent_channels=4,
            scaling_factor=0.4,
            **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stages.items()},
        ),
        text_encoder=transformers.Gemma2Model(
            transformers.Gemma2Config(**DECODER_CONFIG, num_hidden_layers=1)
        ),
        tokenizer=build_tokenizer(),
    )


def build_qwen():
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(
            **TRANSFORMER_CONFIG,
            in_channels=16,
            out_channels=4,
            joint_attention_dim=16,
            axes_dims_rope=(8, 4, 4),
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**DYNAMIC_SHIFT_CONFIG),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 2],
            num_res_blocks=1,
            temperal_downsample=[False],
            latents_mean=[0.1, -0.2, 0.3, 0.0],
            latents_std=[0.5, 1.0, 2.0, 1.5],
        ),
        text_encoder=transformers.Qwen2ForCausalLM(
            transformers.Qwen2Config(**DECODER_CONFIG, num_hidden_layers=1)
        ),
        tokenizer=build_tokenizer(),
    )


def build_klein(is_distilled=False):
    parts = build_flux2().components
    return diffusers.Flux2KleinPipeline(
        transformer=diffusers.Flux2Transformer2DModel.from_config(
            parts["transformer"].config, guidance_embeds=False
        ),
        scheduler=parts["scheduler"],
        vae=parts["vae"],
        text_encoder=transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(**DECODER_CONFIG, num_hidden_layers=27)
        ),
        tokenizer=build_tokenizer("{{ messages[-1].content }} a"),
        is_distilled=is_distilled,
    )


def build_text_unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **options,
    )


def build_sd15():
    return diffusers.StableDiffusionPipeline(
        unet=build_text_unet(cross_attention_dim=16),
        scheduler=diffusers.PNDMScheduler(**BETAS, skip_prk_steps=True),
        vae=diffusers.AutoencoderKL(**VAE_CONFIG),
        text_encoder=build_clip(transformers.CLIPTextModel),
        tokenizer=build_tokenizer(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_sdxl():
    return diffusers.StableDiffusionXLPipeline(
        unet=build_text_unet(
            cross_attention_dim=32,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=40,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading"),
        vae=diffusers.AutoencoderKL(
            **VAE_CONFIG, latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[0.5, 1, 2, 1.5]
        ),
        text_encoder=build_clip(transformers.CLIPTextModel),
        text_encoder_2=build_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
        add_watermarker=False,
    )


BUILDERS = {
    "sd3": build_sd3,
    "flux": build_flux,
    "flux2": build_flux2,
    "sana": build_sana,
    "qwen": build_qwen,
    "klein": build_klein,
    "sd15": build_sd15,
    "sdxl": build_sdxl,
}
GUIDED = {
    "sd3": {"guidance_scale": 3.0},
    "flux": {"true_cfg_scale": 3.0, "negative_prompt": "dog"},
    "flux2": {},
    "sana": {"guidance_scale": 3.0, "use_resolution_binning": False},
    "qwen": {"true_cfg_scale": 3.0, "negative_prompt": "dog"},
    **{family: {"guidance_scale": 3.0} for family in ("klein", "sd15", "sdxl")},
}
UNGUIDED = {
    "sd3": {"guidance_scale": 1.0},
    "flux": {"guidance_scale": 1.0},
    "flux2": {"guidance_scale": 1.0},
    "sana": {"guidance_scale": 1.0, "use_resolution_binning": False},
    "qwen": {"true_cfg_scale": 1.0},
    **{family: {"guidance_scale": 1.0} for family in ("klein", "sd15", "sdxl")},
}
SIZE = {"height": 32, "width": 32}
TRAINING = {"steps": 2, "batch_size": 2, "candidates": 2, "image_size": 8, "lora_rank": 2, "quiet": True}
TRAINING |= {"learning_rate": 1e-2, "warmup_steps": 0, "cooldown": 0, "precision": "fp32", "device": "cpu"}
"""Options of `adapt` under which a very short run has a visible effect."""


def build_pipeline(family, **options):
    with use_seed(0):
        pipeline = BUILDERS[family](**options)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def offload_sequentially(pipeline):
    """As `enable_sequential_cpu_offload` does. That method needs an accelerator."""
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            accelerate.cpu_offload(component, torch.device("cpu"))


def save_random_adapter(family, directory, **options):
    """Save an adapter whose trainable weights are all perturbed, and return its directory."""
    model = wtaflow.wrap(build_pipeline(family), lora_rank=2, **options)
    with use_seed(1), torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * weight.requires_grad * torch.randn_like(weight)
    model.save(directory)
    return directory


def generate_images(pipeline, family, seeds=(0, 1), **options):
    return pipeline(
        prompt="a cat",
        num_images_per_prompt=len(seeds),
        generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        **SIZE | GUIDED[family] | {"num_inference_steps": 2, "output_type": "pt"} | options,
    ).images
