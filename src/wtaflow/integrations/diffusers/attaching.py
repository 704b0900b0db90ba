"""`attach` and `detach`: an adapter on a stock diffusers pipeline, applied by hooks on its network."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wtaflow.checkpoints.loading import resolve_model_directory
from wtaflow.checkpoints.model_directory import read_config
from wtaflow.core.conditioning import Conditioner, Offsets
from wtaflow.core.saving import WEIGHTS_NAME
from wtaflow.errors import WtaflowError, require
from wtaflow.integrations.diffusers.adapter_weights import AttachedLora, replace_weights
from wtaflow.integrations.diffusers.module_hooks import find_fused_layers
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.runtime.sharding import is_sharded
from wtaflow.storage.tensor_files import assign_weights, read_tensors, select_by_prefix
from wtaflow.wrappers.diffusers.pipelines import get_network, list_modules
from wtaflow.wrappers.diffusers.specs import get_diffusers_class_name
from wtaflow.wrappers.sites import (
    OffsetInjector,
    Sites,
    build_site_pathway,
    find_sites,
    get_base_layer,
    get_declared_width,
)
from wtaflow.wrappers.wrapped import WrappedConfig

HASHED_VALUE_COUNT = 4096
"""The number of initial noise values whose signs determine an image's code."""
ATTACHMENT_ATTRIBUTE = "_wtaflow_attachment"
"""The network holds its attachment, so that a deep copy of the pipeline has one too."""
PIPELINE_CLASS_NAMES = {"DiffusionPipeline", "ModularPipeline"}


@dataclass
class _BatchCodes:
    """The codes of the batch being generated, and their offsets at `code_scale`."""

    codes: Tensor
    code_scale: float = 0.0
    offsets: Offsets = field(default_factory=dict)


class Attachment:
    """An adapter in use, as `attach` returns it.

    Attributes:
        code_scale: λ. It can be set between calls of the pipeline, or from a callback between steps.
        codes: The codes [rows, dim] of the latest call, one for each row of the network's first input.
    """

    def __init__(self, conditioner: Conditioner, sites: Sites, lora: AttachedLora, code_scale: float) -> None:
        self.code_scale = code_scale
        self.codes = torch.empty(0, conditioner.dim)
        self._conditioner = conditioner.requires_grad_(False)
        self._sites = sites
        self._lora = lora
        self._call_state: dict[Any, Any] | None = None
        self._layers: list[nn.Module] = []
        self._layer_hooks: list[OffsetInjector | RemovableHandle] = []
        self._original_weights: dict[str, Tensor] = {}

    @contextmanager
    def trajectory(self) -> Iterator[None]:
        """Treat all forward passes in this block as steps of one batch, so that each image keeps its code.

        A pipeline call does not need this. Use it for a custom sampling loop, or to carry the codes from
        one call to another that finishes its images.

        Example:
            >>> with attachment.trajectory():
            ...     latents = base(prompt, denoising_end=0.8, output_type="latent").images
            ...     images = finisher(prompt, image=latents, denoising_start=0.8).images
        """
        outer = self._call_state
        self._call_state = {}
        try:
            yield
        finally:
            self._call_state = outer

    def _register_hooks(self, network: nn.Module) -> None:
        self._update_layer_hooks(network)
        self._hook = network.register_forward_pre_hook(self._set_offsets, with_kwargs=True)
        vars(network)[ATTACHMENT_ATTRIBUTE] = self

    def _remove_hooks(self, network: nn.Module) -> None:
        for hook in (self._hook, *self._layer_hooks):
            hook.remove()
        del vars(network)[ATTACHMENT_ATTRIBUTE]

    def _update_layer_hooks(self, network: nn.Module) -> None:
        """Hook the network's current layers. Fusing projections and dequantising replace layers."""
        require(
            not any(part in self._sites for parts in find_fused_layers(network).values() for part in parts),
            "The adapter's codes enter layers that are fused. Use a pipeline without fused projections.",
        )
        layers = [get_base_layer(network, name) for name in (*self._sites, *self._lora.find_layers(network))]
        require(
            not any(is_sharded(weight) for layer in layers for weight in layer.parameters()),
            "An adapter cannot act on a sharded network, such as one with tensor parallelism.",
        )
        if layers != self._layers:
            for hook in self._layer_hooks:
                hook.remove()
            # Guidance stacks its branches or runs them sequentially, and a cache may skip one.
            self._injector = OffsetInjector(network, self._sites, repeats=True)
            self._layers = layers
            self._layer_hooks = [self._injector, *self._lora.register_hooks(network)]

    @torch.compiler.disable(reason="A wtaflow adapter needs fullgraph=False, or compile_repeated_blocks().")
    def _set_offsets(self, network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x: Any = args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))
        call_state = _get_pipeline_call_state() if self._call_state is None else self._call_state
        if call_state is None:
            raise WtaflowError(
                "This network has an adapter, and was run outside a call of a pipeline. Put the loop that "
                "makes one batch of images inside `with attachment.trajectory():`, or call detach."
            )
        if self not in call_state:
            self._update_layer_hooks(network)
            self._lora.move_to(x.device)
            noises = x[:, kwargs.get("num_ref_tokens", 0) :]  # Klein's reference images can come first.
            call_state[self] = _BatchCodes(torch.cat([self._derive_code(noise) for noise in noises]))
        batch = call_state[self]
        if batch.code_scale != self.code_scale:
            offsets = self._conditioner(batch.codes, self.code_scale) if self.code_scale else {}
            batch.code_scale = self.code_scale
            batch.offsets = {name: offset.to(x.device) for name, offset in offsets.items()}
        self.codes = batch.codes
        self._injector.offsets = batch.offsets

    def _derive_code(self, noise: Tensor) -> Tensor:
        """Return a code [1, dim] from a hash of the noise's signs, which depends only on the image's seed."""
        signs = (noise.flatten()[:HASHED_VALUE_COUNT] > 0).cpu().numpy().tobytes()
        seed = int.from_bytes(hashlib.sha256(signs).digest()[:8])
        return PerExampleRng(seed, 0, 1).normal("code", self._conditioner.dim)


def attach(
    pipeline: Any, adapter: str | Path, code_scale: float = 1.0, *, revision: str | None = None
) -> Attachment:
    """Attach an adapter to a diffusers pipeline, so that each generated image gets its own code.

    The pipeline is changed in place, and any earlier adapter is replaced. `detach` undoes it. The adapter
    belongs to the pipeline's network, so it also acts in any other pipeline that shares that network.

    Args:
        pipeline: A diffusers pipeline. It may be offloaded or compiled, and may have LoRAs of your own.
        adapter: An adapter's directory or Hub id, or a run directory.
        code_scale: λ, which sets how strongly the code acts. It may have either sign.
        revision: For an adapter on the Hub, a branch, tag or commit hash. By default the latest commit.

    Returns:
        The attachment, whose `code_scale` can be set between calls of the pipeline.

    Raises:
        WtaflowError: If the adapter cannot be read, was made for a network of another class or size, or
            holds all the weights of a network whose own cannot be replaced.

    Example:
        >>> attachment = wtaflow.attach(pipeline, "runs/photos/adapter", code_scale=1.0)
        >>> images = pipeline("a lighthouse", num_images_per_prompt=4).images
        >>> attachment.code_scale = -0.5
    """
    network = get_network(pipeline)
    directory = resolve_model_directory(adapter, revision)
    stored = read_config(directory)
    source = directory / WEIGHTS_NAME
    class_name = stored["backbone"].get("network", stored["family"])
    require(
        class_name == get_diffusers_class_name(network) and stored["codes"],
        f"{adapter} is not an adapter for {get_diffusers_class_name(network)}: it is a {class_name} model.",
    )
    config = WrappedConfig(**stored["backbone"])
    weights = read_tensors(source)
    find_sites(network, [*config.sites, *config.lora_targets])
    for name, site in config.sites.items():
        has_same_width = get_declared_width(get_base_layer(network, name)) == tuple(site)
        require(has_same_width, f"{adapter} was made for a {class_name} of another size.")
    with torch.device("meta"):
        pathway = build_site_pathway(config.sites, stored["codes"]["dim"])
    conditioner = Conditioner(**stored["codes"], pathways=[pathway])
    assign_weights(conditioner, select_by_prefix(weights, "conditioner."), source)
    network_weights = select_by_prefix(weights, "backbone.module.")
    replaces_weights = config.trains == "all"
    lora = AttachedLora(network, config, {} if replaces_weights else network_weights, source)

    detach(pipeline)
    attachment = Attachment(conditioner, config.sites, lora, code_scale)
    attachment._register_hooks(network)
    try:
        if replaces_weights:
            attachment._original_weights = replace_weights(network, network_weights, source)
    except BaseException:
        attachment._remove_hooks(network)
        raise
    _reset_compiled_code(pipeline)
    return attachment


def detach(pipeline: Any) -> None:
    """Remove the adapter from a pipeline, and restore its weights. Without an adapter, this does nothing.

    Args:
        pipeline: A diffusers pipeline that was given to `attach`.

    Raises:
        WtaflowError: If the pipeline has no supported network, or the adapter holds all the
            weights and they cannot be replaced now. The adapter then stays.

    Example:
        >>> wtaflow.detach(pipeline)
        >>> stock_images = pipeline("a lighthouse").images
    """
    network = get_network(pipeline)
    if (attachment := get_attachment(network)) is None:
        return
    if attachment._original_weights:
        replace_weights(network, attachment._original_weights, Path("the pipeline's original weights"))
    attachment._remove_hooks(network)
    _reset_compiled_code(pipeline)


def get_attachment(network: nn.Module) -> Attachment | None:
    """Return the adapter attached to `network`, or None."""
    return vars(network).get(ATTACHMENT_ATTRIBUTE)


def _get_pipeline_call_state() -> dict[Any, Any] | None:
    """Return a dict that lives as long as the innermost pipeline call, or None outside any.

    Only the call stack identifies a call: pipelines can share a network, start at any timestep or abort.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            class_names = {cls.__name__ for cls in type(frame.f_locals.get("self")).__mro__}
            if class_names & PIPELINE_CLASS_NAMES:
                # Stored in the frame's locals, because a reference to the frame would keep its tensors alive.
                return frame.f_locals.setdefault("<wtaflow call state>", {})
        frame = frame.f_back
    return None


def _reset_compiled_code(pipeline: Any) -> None:
    """Compiled code does not guard on hooks, so force a recompilation."""
    if any(
        layer._compiled_call_impl or hasattr(layer.forward, "_torchdynamo_orig_callable")
        for module in list_modules(pipeline)
        for layer in module.modules()
    ):
        torch.compiler.reset()
