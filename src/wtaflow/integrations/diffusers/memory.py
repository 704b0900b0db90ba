"""`estimate_memory`: the GPU memory that `adapt` needs, and the settings that need less."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wtaflow.config import AdapterConfig, validate_value
from wtaflow.config.commands import AdaptConfig
from wtaflow.config.keywords import AdaptKeywords
from wtaflow.core.profile import count_parameters
from wtaflow.errors import WtaflowError
from wtaflow.integrations.diffusers.base_network import is_float8
from wtaflow.integrations.diffusers.device_placement import count_weight_bytes
from wtaflow.integrations.diffusers.meta_pipeline import build_meta_network, load_meta_pipeline
from wtaflow.integrations.diffusers.options import parse_options, resolve_config
from wtaflow.runtime.budgets import get_total_memory
from wtaflow.runtime.compact_layers import COMPACT_CLASSES
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed
from wtaflow.training.trainer import TRAINING_COPIES
from wtaflow.wrappers.diffusers import pipelines
from wtaflow.wrappers.diffusers.defaults import resolve_sites
from wtaflow.wrappers.diffusers.specs import get_network_spec, get_pipeline_spec
from wtaflow.wrappers.lora import find_lora_targets
from wtaflow.wrappers.profile import find_top_level_blocks
from wtaflow.wrappers.sites import build_site_pathway, get_declared_width
from wtaflow.wrappers.validation import ACTIVATIONS_PER_OUTPUT, register_forward_hooks

GB = 1e9
OVERHEAD_GB = 1.5
"""An allowance in GB for the CUDA context and allocator fragmentation."""
SHARD_COUNTS = (2, 4, 8)
NF4_BYTES = 0.5 + 4 / 64
"""Bytes per weight: 4 bits, and a float32 scale for every 64 weights."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory for post-training a pipeline, in GB of 10⁹ bytes. Only the weights are counted exactly.

    Attributes:
        frozen: The frozen weights that each GPU holds.
        trained: The trainable weights, with their gradients, optimiser state and EMA.
        working: Activations, temporary copies of weights, and an allowance for CUDA itself.
        host: The whole pipeline, which each process loads into the host's memory.
        available: The GPU's memory, or infinity if there is no GPU and none was stated.
        alternatives: The `total` under other settings that need less, keyed by their flags.
    """

    frozen: float
    trained: float
    working: float
    host: float
    available: float
    alternatives: dict[str, float]

    @property
    def total(self) -> float:
        """The memory that each GPU needs."""
        return self.frozen + self.trained + self.working

    def __str__(self) -> str:
        rows = {
            "Frozen weights": self.frozen,
            "Trained weights and their optimiser": self.trained,
            "Activations and the rest (estimated)": self.working,
            "Total on each GPU": self.total,
            **{f"  with {flags}": total for flags, total in self.alternatives.items()},
            "The pipeline in each process's host memory": self.host,
        }
        lines = [f"{name:<{max(map(len, rows))}} {size:7.1f} GB" for name, size in rows.items()]
        return "\n".join([*lines, "", self.describe_fit()])

    def describe_fit(self) -> str:
        """Return whether the job should fit, in words, with alternatives if it should not."""
        need = f"This job needs an estimated {self.total:.1f} GB on each GPU"
        if math.isinf(self.available):
            return f"{need}."
        if self.total <= self.available:
            return f"{need}, and should fit in {self.available:.1f} GB."
        return f"{need}, and there are {self.available:.1f} GB. {self.describe_alternatives()}"

    def describe_alternatives(self) -> str:
        """Return a sentence that lists the alternative settings that should fit."""
        fitting = [
            f"{flags} ({need:.1f} GB)" for flags, need in self.alternatives.items() if need <= self.available
        ]
        if not fitting:
            return "It needs a smaller --image-size or a larger GPU."
        return f"Each of these should fit: {'; '.join(fitting)}."


def estimate_memory(
    pipeline: pipelines.PipelineSource, *, gpu_memory: float | None = None, **options: Unpack[AdaptKeywords]
) -> MemoryEstimate:
    """Estimate the GPU memory that `adapt` needs with these options, without reading or downloading weights.

    Args:
        pipeline: A pipeline that `adapt` takes, its directory, or its Hub id.
        gpu_memory: The memory in GB of the target GPU, which is assumed to support bfloat16. The default
            is this machine's device.
        **options: As for `adapt`.

    Raises:
        WtaflowError: If a setting is invalid, or the pipeline cannot be found or post-trained.

    Example:
        >>> print(wtaflow.estimate_memory("black-forest-labs/FLUX.1-dev", gpu_memory=24))
    """
    config = parse_options(options)
    gpu_memory = validate_value("gpu_memory", gpu_memory, float | None, 0)
    device = choose_device(config.runtime.device)
    precision = "bf16" if gpu_memory and config.runtime.precision == "auto" else config.runtime.precision
    pipeline = load_meta_pipeline(pipeline, pipelines.get_weight_dtype(device, precision))
    return compute_memory_estimate(pipeline, config, gpu_memory or get_total_memory(device) / GB)


def compute_memory_estimate(pipeline: Any, config: AdaptConfig, available: float) -> MemoryEstimate:
    """Return the estimate for GPUs with `available` GB each. `pipeline` may be on the meta device."""
    footprint = Footprint(pipeline, config)

    def compute_sizes(settings: AdapterConfig, shard_count: int) -> tuple[float, float, float]:
        return (
            footprint.count_frozen_bytes(settings, shard_count) / GB,
            footprint.count_trained_bytes(settings, shard_count) / GB,
            footprint.estimate_working_bytes(settings, shard_count) / GB + OVERHEAD_GB,
        )

    sizes = compute_sizes(footprint.settings, footprint.shard_count)
    totals = {flags: sum(compute_sizes(*layout)) for flags, layout in _list_alternatives(footprint).items()}
    smaller = {flags: total for flags, total in totals.items() if total < sum(sizes)}
    host = count_weight_bytes(*pipelines.list_modules(pipeline)) / GB
    return MemoryEstimate(*sizes, host, available, smaller)


def check_weights_fit(pipeline: Any, config: AdaptConfig, available: float) -> None:
    """Raise `WtaflowError` if the weights alone exceed `available` GB. Activations are only estimated."""
    footprint = Footprint(pipeline, config)
    layout = (footprint.settings, footprint.shard_count)
    if (footprint.count_frozen_bytes(*layout) + footprint.count_trained_bytes(*layout)) / GB > available:
        raise WtaflowError(compute_memory_estimate(pipeline, config, available).describe_fit())


class Footprint:
    """Counts the bytes per GPU for post-training `pipeline`, which may be on the meta device.

    Each count takes the adapter `settings` to assume, and the number of GPUs that FSDP2 shards across.

    Attributes:
        settings: The job's own adapter settings.
        shard_count: The job's own number of shards.
        loaded_quantization: "nf4" or "float8" if the network is already quantised, and otherwise None.
    """

    def __init__(self, pipeline: Any, config: AdaptConfig) -> None:
        self.settings, self._recipe = resolve_config(config, pipeline)
        self.shard_count = init_distributed().size if config.runtime.fsdp else 1
        self._pipeline = pipeline
        self._runtime = config.runtime
        network = pipelines.get_network(pipeline)
        self._dtype = network.dtype
        self._network = build_meta_network(type(network), network.config, self._dtype)
        self._blocks = find_top_level_blocks(self._network)
        self.loaded_quantization = None
        if "quantization_config" in network.config:  # Assume the smallest format, so as to reject no job.
            self.loaded_quantization = "nf4"
        elif any(map(is_float8, network.parameters())):
            self.loaded_quantization = "float8"

    def count_frozen_bytes(self, settings: AdapterConfig, shard_count: int) -> float:
        """Return the bytes of the frozen weights on the GPU."""
        if settings.trains == "all":
            return 0
        quantization = settings.quantize or self.loaded_quantization
        block_layers = {layer for block in self._blocks for layer in block.modules()}
        total = float(sum(buffer.nbytes for buffer in self._network.buffers()))
        for name, layer in self._network.named_modules():
            is_compact = layer in block_layers and type(layer) in COMPACT_CLASSES
            item_size = self._dtype.itemsize
            if quantization == "nf4" and isinstance(layer, nn.Linear):
                item_size = NF4_BYTES
            elif is_compact and settings.offload:
                item_size = 0
            elif is_compact and quantization == "float8" and name in self._float8_layer_names:
                item_size = 1
            total += item_size * sum(weight.numel() for weight in layer.parameters(recurse=False))
        return total / shard_count

    def count_trained_bytes(self, settings: AdapterConfig, shard_count: int) -> float:
        """Return the bytes of the trainable weights, with their gradients, optimiser state and EMA."""
        network = self._network
        names = resolve_sites(network, None if settings.sites == "time" else settings.sites)
        sites: Any = {name: get_declared_width(network.get_submodule(name)) for name in names}
        with torch.device("meta"):
            count = count_parameters(build_site_pathway(sites, self._recipe.code_dim))
        if settings.trains == "lora":
            layers = map(network.get_submodule, find_lora_targets(network, names))
            count += settings.lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
        elif settings.trains == "all":
            count += count_parameters(network)
        return 4 * TRAINING_COPIES * count / shard_count

    def estimate_working_bytes(self, settings: AdapterConfig, shard_count: int) -> float:
        """Return the approximate bytes of one microbatch's activations and of temporary weight copies."""
        count = self._activation_count * (self._runtime.micro_batch_size or 1)
        block_sizes = [count_parameters(block) for block in self._blocks]
        if shard_count > 1:
            count += 2 * max(block_sizes)  # One block is gathered while another runs.
        elif settings.trains == "all":
            if self._dtype.itemsize < 4:  # Scoring casts the weights once per step.
                count += count_parameters(self._network)
        elif settings.offload or settings.quantize or self.loaded_quantization:
            count += max(block_sizes) if self._runtime.activation_checkpointing else sum(block_sizes)
        return self._dtype.itemsize * count

    @cached_property
    def _float8_layer_names(self) -> set[str]:
        """The layers that diffusers' layerwise casting stores in 8 bits."""
        network = build_meta_network(type(self._network), self._network.config, self._dtype)
        network.enable_layerwise_casting()
        return {name.rpartition(".")[0] for name, weight in network.named_parameters() if is_float8(weight)}

    @cached_property
    def _activation_count(self) -> int:
        """The approximate number of values that one example keeps for the backward pass."""
        sizes: dict[nn.Module, int] = {}

        def record_size(layer: nn.Module, inputs: Any, output: Any) -> None:
            sizes[layer] = sum(leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor))

        network = self._network
        spec = get_network_spec(network)
        shape = pipelines.get_latent_shape(self._pipeline, self.settings.image_size)
        shapes = spec.get_condition_shapes(network.config, get_pipeline_spec(self._pipeline).max_text_tokens)
        layers = [layer for layer in network.modules() if type(layer) in COMPACT_CLASSES] + self._blocks
        with torch.device("meta"), torch.no_grad(), register_forward_hooks(layers, record_size):
            conditions = {name: torch.empty(1, *size, dtype=self._dtype) for name, size in shapes.items()}
            spec.call(network, torch.empty(1, *shape, dtype=self._dtype), torch.ones(1), conditions)
        between = sum(sizes.pop(block) for block in self._blocks)
        inside = [sum(sizes.pop(layer, 0) for layer in block.modules()) for block in self._blocks]
        outside = sum(sizes.values())
        if self._runtime.activation_checkpointing:
            return between + ACTIVATIONS_PER_OUTPUT * (outside + max(inside))
        return ACTIVATIONS_PER_OUTPUT * (outside + sum(inside))


def _list_alternatives(footprint: Footprint) -> dict[str, tuple[AdapterConfig, int]]:
    """Return settings and shard counts by their flags. They replace `quantize`, `offload` and `fsdp`."""
    plain = frozen = replace(footprint.settings, quantize=None, offload=False)
    alternatives = {}
    prefix = ""
    if plain.trains == "all":
        frozen = replace(plain, trains="lora")
        prefix = "--trains lora "
        alternatives[prefix.strip()] = (frozen, 1)
    if footprint.loaded_quantization == "nf4":  # Such a network cannot be cast, offloaded or sharded.
        return alternatives
    return alternatives | {
        f"{prefix}--quantize float8": (replace(frozen, quantize="float8"), 1),
        f"{prefix}--quantize nf4": (replace(frozen, quantize="nf4"), 1),
        f"{prefix}--offload": (replace(frozen, offload=True), 1),
        **{f"--fsdp on {count} GPUs": (plain, count) for count in SHARD_COUNTS},
    }
