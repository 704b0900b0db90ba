"""The sampler as one module of tensors, which `export` traces."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wtaflow.config import SamplingConfig
from wtaflow.core.batches import to_conditions
from wtaflow.core.conditioning import (
    Conditions,
    flatten_with_paths,
    map_conditions,
    map_tensors,
    map_with_paths,
)
from wtaflow.core.model import FlowModel
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.guidance import Guide, get_string_conditions
from wtaflow.sampling.sampler import SamplerInputs, iterate_trajectory, sample_batch
from wtaflow.wrappers.wrapped import copy_with_shared_weights

UNUSED_CODE_WIDTH = 8


class SamplerModule(nn.Module):
    """From noise, code and the tensors of any conditions to samples, on float32 copies on the CPU.

    Args:
        model: The generator.
        guide: What supplies the guiding velocity.
        settings: The solver, λ and γ.
        example: A batch of the model's conditions, or None. The strings of its first row are built in.
    """

    def __init__(self, model: FlowModel, guide: Guide, settings: SamplingConfig, example: Conditions) -> None:
        super().__init__()
        self.model = _copy_for_export(model)
        self.settings = settings
        self.guide = _copy_for_export(guide) if isinstance(guide, FlowModel) else guide
        self.example = map_tensors(lambda values: values.detach().cpu(), example)

    def forward(self, noise: Tensor, code: Tensor, conditions: Conditions = None) -> Tensor:
        """Return samples like `noise`. `conditions` has the example's tensors, and none of its strings."""
        tensors = flatten_with_paths(conditions)
        labels = map_with_paths(
            lambda path, leaf: tensors[path] if path in tensors else leaf[:1], self.example
        )
        unused_rng = PerExampleRng(self.settings.seed, 0, 0)
        inputs = SamplerInputs(unused_rng, labels, noise, code if self.model.code_dim else None)
        return deque(iterate_trajectory(self.model, self.guide, inputs, self.settings), 1).pop()

    def build_inputs(self, count: int) -> tuple[Any, ...]:
        """Return arguments of `forward` for `count` samples. A smaller count gives their first rows."""
        noise, code = self._draw_noise_and_code(count)
        tensors = _remove_strings(self._get_conditions(count))
        return (noise, code) if tensors is None else (noise, code, tensors)

    def compute_reference_samples(self, count: int, *, own_strings: bool = False) -> Tensor:
        """Return what `sample` gives for `inputs(count)`, with the built-in strings or each row's own."""
        labels = self._get_conditions(count)
        if not own_strings:
            built_in = {path: [leaf[0]] * count for path, leaf in get_string_conditions(self.example).items()}
            labels = map_with_paths(lambda path, leaf: built_in.get(path, leaf), labels)
        noise, code = self._draw_noise_and_code(count)
        inputs = SamplerInputs(
            PerExampleRng(self.settings.seed, 0, count),
            to_conditions(labels),
            noise,
            code if self.model.code_dim else None,
        )
        return sample_batch(self.model, self.guide, inputs, self.settings, "fp32", decode=False)

    def _draw_noise_and_code(self, count: int) -> tuple[Tensor, Tensor]:
        rng = PerExampleRng(self.settings.seed, 0, count)
        width = self.model.code_dim or UNUSED_CODE_WIDTH
        return rng.normal("noise", *self.model.backbone.shape), rng.normal("code", width)

    def _get_conditions(self, count: int) -> Conditions:
        """Return the first `count` rows of the example, which repeats if it is too short."""
        return map_conditions(lambda values: values[torch.arange(count) % len(values)], self.example)


def _copy_for_export(model: FlowModel) -> FlowModel:
    """Return a copy that is not compiled, and shares the weights that are already float32 on the CPU."""
    copy = copy_with_shared_weights(model, shares_all=True).cpu().float().requires_grad_(False).eval()
    if nulls := copy.backbone.null_conditions:
        copy.backbone.null_conditions = tree_map_only(Tensor, Tensor.cpu, nulls)
    return copy


def _remove_strings(conditions: Any) -> Conditions:
    """Return the tensors of nested conditions, without any dict that is then empty."""
    if not isinstance(conditions, Mapping):
        return conditions if isinstance(conditions, Tensor) else None
    tensors = {key: _remove_strings(inner) for key, inner in conditions.items()}
    return {key: inner for key, inner in tensors.items() if inner is not None} or None
