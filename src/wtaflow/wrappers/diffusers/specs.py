"""The tables of diffusers' networks and pipelines.

In model space an example is always a grid [channels, height, width]. Flux, Flux 2 and Qwen-Image take
2 × 2 latents as one token, so their grid has four times the VAE's channels. Conditions are named as the
network's own arguments.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.errors import require

ForwardFunction = Callable[[Any, Tensor, Tensor, Any], Any]
"""A function from (module, x, the network's own time, conditions) to the module's prediction."""

TEXT_KEY = "encoder_hidden_states"
POOLED_KEY = "pooled_projections"
XL_POOLED_KEY = "text_embeds"
TIME_IDS_KEY = "time_ids"
"""SDXL's size condition: the original height and width, the crop's top and left, and the target size."""
XL_PIXELS_PER_CELL = 8


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """How to call one class of diffusers' networks, where codes enter it, and how its inputs are encoded.

    Attributes:
        call: Runs the network on a grid in model space, and returns its prediction. It takes the time in
            float32, whatever the dtype of the weights.
        time_site: The submodule that embeds the time, where codes enter by default.
        modulation_sites: Patterns for the modulation layer of every block. Empty where the blocks share one.
        is_always_flow: Whether every network of the class is a flow. If not, its scheduler decides.
        takes_sigma: Whether the network's time runs to 1, and not to the scheduler's number of timesteps.
        packs_latents: Whether its pipeline packs 2 × 2 latents into one cell of the grid, which is a token.
        encode: Maps (VAE, pixels in [−1, 1]) to model space.
        condition_widths: From the network's config, the width of each required condition.
    """

    call: ForwardFunction
    time_site: str
    modulation_sites: tuple[str, ...] = ()
    is_always_flow: bool = True
    takes_sigma: bool = False
    packs_latents: bool = False
    encode: Callable[[Any, Tensor], Tensor] | None = None
    condition_widths: Callable[[Any], dict[str, int]] = lambda config: {}

    def get_condition_shapes(self, config: Any, text_tokens: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of one example's conditions, for a caption of `text_tokens` tokens."""
        widths = self.condition_widths(config)
        return {
            name: (text_tokens, width) if name == TEXT_KEY else (width,) for name, width in widths.items()
        }


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    """How a pipeline class that `adapt` supports encodes its network's conditions.

    Attributes:
        prompt_outputs: The conditions that its `encode_prompt` returns, in order. Those that are not used
            have an empty name.
        negative_outputs: The same for the negative prompt, where `encode_prompt` returns that as well.
        max_text_tokens: The maximum number of tokens in a caption.
        takes_time_ids: Whether the network takes each image's size and crop.
    """

    prompt_outputs: tuple[str, ...]
    negative_outputs: tuple[str, ...] = ()
    max_text_tokens: int
    takes_time_ids: bool = False


def _call_unet(unet: Any, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
    is_table = unet.config.time_embedding_type == "learned"
    return _drop_variance(unet(x, t.round().long() if is_table else t, labels).sample, x)


def _call_dit(dit: Any, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
    for block in dit.transformer_blocks:
        block.norm1.emb.class_embedder.eval()  # In training, each block would drop labels at random.
    return _drop_variance(dit(x, t, labels).sample, x)


def _drop_variance(output: Tensor, x: Tensor) -> Tensor:
    """A network that learned its variance returns it in the second half of its channels."""
    return output[:, : x.shape[1]] if output.shape[1] == 2 * x.shape[1] else output


def _call_text_unet(unet: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    kwargs: dict[str, Any] = dict(conditions)
    if XL_POOLED_KEY in kwargs:
        if TIME_IDS_KEY not in kwargs:  # The pipeline's default: an uncropped image of this size.
            size = [XL_PIXELS_PER_CELL * side for side in x.shape[2:]]
            kwargs[TIME_IDS_KEY] = x.new_tensor([*size, 0, 0, *size]).expand(len(x), -1)
        kwargs["added_cond_kwargs"] = {name: kwargs.pop(name) for name in (XL_POOLED_KEY, TIME_IDS_KEY)}
    return unet(x, t, **kwargs).sample


def _call_on_grid(network: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    return network(hidden_states=x, timestep=t, **conditions).sample[:, : x.shape[1]]


def _call_on_tokens(network: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Any]) -> Tensor:
    if network.config.guidance_embeds:
        # At 1 a distilled network predicts the unguided velocity, which is what the flow loss asks for.
        conditions = {"guidance": torch.ones_like(t), **conditions}
    return network(hidden_states=x.flatten(2).mT, timestep=t, **conditions).sample.mT.reshape(x.shape)


def _build_position_ids(*sizes: int, like: Tensor) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(size, device=like.device) for size in sizes))


def _call_flux(network: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    text = x.new_zeros(conditions[TEXT_KEY].shape[1], 3, dtype=torch.long)
    ids = {"img_ids": _build_position_ids(1, *x.shape[2:], like=x), "txt_ids": text}
    return _call_on_tokens(network, x, t, {**ids, **conditions})


def _call_flux2(network: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    text = _build_position_ids(1, 1, 1, conditions[TEXT_KEY].shape[1], like=x)
    ids = {"img_ids": _build_position_ids(1, *x.shape[2:], 1, like=x), "txt_ids": text}
    return _call_on_tokens(network, x, t, {**ids, **conditions})


def _call_qwen(network: Any, x: Tensor, t: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    return _call_on_tokens(network, x, t, {"img_shapes": [[(1, *x.shape[2:])]] * len(x), **conditions})


def _encode_sd3(vae: Any, pixels: Tensor) -> Tensor:
    latents = vae.encode(pixels).latent_dist.mode().float()
    return (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor


def _encode_sd(vae: Any, pixels: Tensor) -> Tensor:
    latents = vae.encode(pixels).latent_dist.mode().float()
    config = vae.config
    if config.latents_mean is not None and config.latents_std is not None:  # As in some SDXL derivatives.
        latents = _standardize_latents(latents, config)
    return latents * config.scaling_factor


def _encode_flux2(vae: Any, pixels: Tensor) -> Tensor:
    grid = F.pixel_unshuffle(vae.encode(pixels).latent_dist.mode().float(), 2)
    mean, variance = vae.bn.running_mean.float(), vae.bn.running_var.float()
    return F.batch_norm(grid, mean, variance, eps=vae.config.batch_norm_eps)


def _encode_qwen(vae: Any, pixels: Tensor) -> Tensor:
    latents = vae.encode(pixels[:, :, None]).latent_dist.mode()[:, :, 0].float()  # A video of one frame.
    return F.pixel_unshuffle(_standardize_latents(latents, vae.config), 2)


def _standardize_latents(latents: Tensor, config: Any) -> Tensor:
    mean, deviation = latents.new_tensor([config.latents_mean, config.latents_std])[..., None, None]
    return (latents - mean) / deviation


def _get_text_and_pooled_widths(config: Any) -> dict[str, int]:
    return {TEXT_KEY: config.joint_attention_dim, POOLED_KEY: config.pooled_projection_dim}


def _get_unet_widths(config: Any) -> dict[str, int]:
    widths = {TEXT_KEY: config.cross_attention_dim}
    if config.addition_embed_type == "text_time":  # The six time_ids are embedded beside the text.
        time_ids_width = 6 * config.addition_time_embed_dim
        widths[XL_POOLED_KEY] = config.projection_class_embeddings_input_dim - time_ids_width
    return widths


JOINT_MODULATIONS = ("transformer_blocks.*.norm1*.linear", "norm_out.linear")
DIFFUSERS_NETWORKS = {
    "SD3Transformer2DModel": NetworkSpec(
        call=_call_on_grid,
        time_site="time_text_embed.timestep_embedder",
        modulation_sites=JOINT_MODULATIONS,
        encode=_encode_sd3,
        condition_widths=_get_text_and_pooled_widths,
    ),
    "FluxTransformer2DModel": NetworkSpec(
        call=_call_flux,
        time_site="time_text_embed.timestep_embedder",
        modulation_sites=(*JOINT_MODULATIONS, "single_transformer_blocks.*.norm.linear"),
        takes_sigma=True,
        packs_latents=True,
        encode=lambda vae, pixels: F.pixel_unshuffle(_encode_sd3(vae, pixels), 2),
        condition_widths=_get_text_and_pooled_widths,
    ),
    "Flux2Transformer2DModel": NetworkSpec(
        call=_call_flux2,
        time_site="time_guidance_embed.timestep_embedder",
        takes_sigma=True,
        packs_latents=True,
        encode=_encode_flux2,
        condition_widths=lambda config: {TEXT_KEY: config.joint_attention_dim},
    ),
    "SanaTransformer2DModel": NetworkSpec(
        call=_call_on_grid,
        time_site="time_embed.emb.timestep_embedder",
        encode=lambda vae, pixels: vae.encode(pixels).latent.float() * vae.config.scaling_factor,
        condition_widths=lambda config: {TEXT_KEY: config.caption_channels},
    ),
    "QwenImageTransformer2DModel": NetworkSpec(
        call=_call_qwen,
        time_site="time_text_embed.timestep_embedder",
        modulation_sites=("transformer_blocks.*.*_mod.1", "norm_out.linear"),
        takes_sigma=True,
        packs_latents=True,
        encode=_encode_qwen,
        condition_widths=lambda config: {TEXT_KEY: config.joint_attention_dim},
    ),
    "UNet2DConditionModel": NetworkSpec(
        call=_call_text_unet,
        time_site="time_embedding",
        modulation_sites=("**.time_emb_proj",),
        is_always_flow=False,
        encode=_encode_sd,
        condition_widths=_get_unet_widths,
    ),
    "UNet2DModel": NetworkSpec(
        call=_call_unet,
        time_site="time_embedding",
        modulation_sites=("**.time_emb_proj",),
        is_always_flow=False,
    ),
    "DiTTransformer2DModel": NetworkSpec(
        call=_call_dit,
        time_site="transformer_blocks.*.norm1.emb.timestep_embedder",
        modulation_sites=("transformer_blocks.*.norm1.linear", "proj_out_1"),
        is_always_flow=False,
    ),
}
DIFFUSERS_PIPELINES = {
    "StableDiffusionPipeline": PipelineSpec(
        prompt_outputs=(TEXT_KEY,), negative_outputs=("", TEXT_KEY), max_text_tokens=77
    ),
    "StableDiffusionXLPipeline": PipelineSpec(
        prompt_outputs=(TEXT_KEY, "", XL_POOLED_KEY),
        negative_outputs=("", TEXT_KEY, "", XL_POOLED_KEY),
        max_text_tokens=77,
        takes_time_ids=True,
    ),
    "StableDiffusion3Pipeline": PipelineSpec(
        prompt_outputs=(TEXT_KEY, "", POOLED_KEY),
        negative_outputs=("", TEXT_KEY, "", POOLED_KEY),
        max_text_tokens=333,
    ),
    "FluxPipeline": PipelineSpec(prompt_outputs=(TEXT_KEY, POOLED_KEY), max_text_tokens=512),
    "Flux2Pipeline": PipelineSpec(prompt_outputs=(TEXT_KEY,), max_text_tokens=512),
    "Flux2KleinPipeline": PipelineSpec(prompt_outputs=(TEXT_KEY,), max_text_tokens=512),
    "SanaPipeline": PipelineSpec(
        prompt_outputs=(TEXT_KEY, "encoder_attention_mask"),
        negative_outputs=("", "", TEXT_KEY, "encoder_attention_mask"),
        max_text_tokens=300,
    ),
    "QwenImagePipeline": PipelineSpec(
        prompt_outputs=(TEXT_KEY, "encoder_hidden_states_mask"), max_text_tokens=512
    ),
}


def get_diffusers_class_name(module: object) -> str:
    """Return the name of the class in `DIFFUSERS_NETWORKS` that a module is or derives from, or ""."""
    ancestors = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("diffusers."))
    return next((name for name in ancestors if name in DIFFUSERS_NETWORKS), "")


def get_network_spec(network: object) -> NetworkSpec:
    """Return the entry in `DIFFUSERS_NETWORKS` for `network`, which must have one."""
    return DIFFUSERS_NETWORKS[get_diffusers_class_name(network)]


def get_pipeline_spec(pipeline: object) -> PipelineSpec:
    """Return the entry in `DIFFUSERS_PIPELINES` for `pipeline`, or raise `WtaflowError` if it has none."""
    names = [cls.__name__ for cls in type(pipeline).__mro__ if cls.__name__ in DIFFUSERS_PIPELINES]
    require(
        names,
        f"A {type(pipeline).__name__} cannot be post-trained. These can: {', '.join(DIFFUSERS_PIPELINES)}.",
    )
    return DIFFUSERS_PIPELINES[names[0]]


def is_flow_network(network: object) -> bool:
    """Return whether `network` has a diffusers class whose models are all flow models."""
    return bool(get_diffusers_class_name(network)) and get_network_spec(network).is_always_flow


def is_distilled(network: nn.Module, pipeline: Any | None = None) -> bool:
    """Return whether a flow loss would undo a distillation, of guidance or of steps.

    For Flux 2 Klein, only the pipeline's config records that.
    """
    config: Any = getattr(network, "config", None)
    if not (name := get_diffusers_class_name(network)):
        return False
    is_declared = pipeline is not None and pipeline.config.get("is_distilled")
    embeds_guidance = config.get("guidance_embeds") or config.get("time_cond_proj_dim")
    return bool(name == "FluxTransformer2DModel" or is_declared or embeds_guidance)
