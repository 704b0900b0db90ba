"""A user's module as a backbone."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from wtaflow.core.backbone import Backbone
from wtaflow.core.conditioning import Conditions, Offsets, Pathway, flatten_with_paths, map_tensors
from wtaflow.core.group_keys import select_keywords
from wtaflow.core.profile import Profile
from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.runtime.devices import get_device_lock
from wtaflow.runtime.modules import alias_parameter
from wtaflow.wrappers.base_digests import compute_base_digests
from wtaflow.wrappers.diffusers.specs import DIFFUSERS_NETWORKS, ForwardFunction, NetworkSpec
from wtaflow.wrappers.eval_modes import apply_eval_modes, list_eval_modules
from wtaflow.wrappers.gradient_scaling import run_with_gradient_scaling
from wtaflow.wrappers.input_dtypes import (
    add_input_casts,
    cast_if_floating,
    get_weight_dtypes,
    suspend_bfloat16_autocast,
)
from wtaflow.wrappers.lora import add_lora, get_lora_weights
from wtaflow.wrappers.profile import WrappedProfile
from wtaflow.wrappers.sites import OffsetInjector, Sites, build_site_pathway, get_main_output
from wtaflow.wrappers.validation import CALL_HINT

Trains = Literal["all", "lora", "codes"]
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class WrappedConfig:
    """What a model directory stores of a wrapped module, besides its weights.

    Attributes:
        network: The name of the module's class, or of the diffusers class that it derives from.
        network_config: For one of diffusers' networks, the arguments of its constructor.
        has_own_call: Whether `wrap` was given a `call`, which `load` then needs too.
        sites: The submodules whose outputs get an offset, each with its width and axis.
        trains: Which weights train: "all", a "lora" and the codes, or the "codes" alone.
        lora_rank: The rank of the LoRA, or 0 if there is none.
        lora_targets: The names of the linear layers that have a LoRA.
        shape: The shape of the examples that are sampled by default. Without an example, it is empty
            until the first batch.
        num_classes: The number of classes, or 0 for a module that takes none.
        null_label: The label for unconditional prediction.
        target: The key that holds the data in a batch that is one dict.
        padding: The path of the boolean condition that is True where the data is padding.
        takes_conditions: Whether the last batch came with conditions.
        takes_timesteps: Whether the module's time is a diffusion's timestep. It enters the fingerprint.
        macs_per_value: A forward pass's multiply-accumulates per input value, or 0 before validation.
        activations_per_value: The floats kept for the backward pass, per input value.
        eval_modules: The names of the submodules that stay in eval mode while the others train.
        base_digests: Digests of a frozen module's weights, which `load` checks. Older models have none.
    """

    network: str
    network_config: Mapping[str, Any] | None = None
    has_own_call: bool = False
    sites: Sites
    trains: Trains
    lora_rank: int = 0
    lora_targets: Sequence[str] = ()
    shape: Sequence[int] = ()
    num_classes: int = 0
    null_label: int | None = None
    target: str | None = None
    padding: str | None = None
    takes_conditions: bool = False
    takes_timesteps: bool = False
    macs_per_value: float = 0.0
    activations_per_value: float = 0.0
    eval_modules: Sequence[str] = ()
    base_digests: Mapping[str, str] | None = None

    @property
    def network_spec(self) -> NetworkSpec | None:
        """The entry in `DIFFUSERS_NETWORKS`, or None if the module is not a diffusers network."""
        # A user's class may have the name of a diffusers class, but is stored without `network_config`.
        return DIFFUSERS_NETWORKS.get(self.network) if self.network_config else None


@dataclass(frozen=True)
class UserObjects:
    """The user's Python objects, which a model directory cannot hold and `load` must be given again.

    Attributes:
        module: The user's network.
        call: The function that runs it, as passed to `wrap(call=...)`.
        null: The conditions for unconditional prediction, as passed to `wrap(null=...)`.
    """

    module: nn.Module
    call: ForwardFunction | None = None
    null: Mapping[str, Any] | None = None


class WrappedBackbone(Backbone):
    """A backbone around the user's module, which gets the code's offsets through hooks on its sites.

    The module is changed in place: it is cast to float32 if all of it trains, and is otherwise frozen.
    """

    family = "wrapped"
    config: WrappedConfig

    def __init__(self, config: WrappedConfig, own_code: UserObjects) -> None:
        super().__init__()
        require(
            own_code.call or not config.has_own_call, "This model was wrapped with a `call`. Give it again."
        )
        require(
            config.padding not in flatten_with_paths(own_code.null),
            f"null cannot replace the padding mask '{config.padding}', which the loss needs.",
        )
        self.module = own_code.module
        self.custom_call = own_code.call
        self.null_conditions = own_code.null
        self.config = config
        self.shape = tuple(config.shape)
        self.target = config.target
        self.num_classes = config.num_classes
        self.null_label = config.null_label
        self._inspect_dtypes()  # Before any cast: the module's own code may still convert to 16 bits.
        if config.trains == "all":
            self.module.float()  # In 16 bits, small weight updates and the EMA would be rounded away.
            self._inspect_dtypes()
            eval_modules = dict.fromkeys([*config.eval_modules, *(list_eval_modules(self.module) or ())])
            self.config = replace(config, eval_modules=tuple(eval_modules))
            apply_eval_modes(self.module, eval_modules)
        else:
            add_lora(self.module, config.lora_targets, config.lora_rank)
            self.module.requires_grad_(False)
            for weight in get_lora_weights(self.module).values():
                weight.requires_grad_()
            self.module.eval()
        for layer in self.module.modules():
            if isinstance(layer, nn.TransformerEncoder):
                layer.use_nested_tensor = False  # Otherwise its sites return nested tensors during sampling.
        self.injector = OffsetInjector(self.module, config.sites)

    def forward(self, x: Tensor, t: Tensor, labels: Conditions, offsets: Offsets) -> tuple[Tensor]:
        spec = self.config.network_spec
        call = self.custom_call or (spec.call if spec else _call_module)
        if self.module.training and self.config.trains != "all":  # The user has called `module.train()`.
            self.module.eval()
        if self._get_first_dtype() != self._first_dtype:  # The module has been cast.
            self._inspect_dtypes()
        if len(self._weight_dtypes) == 1:
            (dtype,) = self._weight_dtypes
            x = x.to(dtype)
            labels = map_tensors(lambda values: cast_if_floating(values, dtype), labels)
            t = t.to(torch.promote_types(torch.float32, dtype))

        def run_module() -> Tensor:
            try:
                return get_main_output(call(self.module, x, t, labels))
            except (TypeError, KeyError, AttributeError) as error:
                raise WtaflowError(_describe_call_error(labels, error)) from error

        has_float16 = torch.float16 in self._weight_dtypes
        can_underflow = has_float16 and torch.is_grad_enabled()
        precision = suspend_bfloat16_autocast(x.device) if has_float16 else nullcontext()
        with get_device_lock(x.device), self.injector.add_offsets(offsets), precision:
            output = run_with_gradient_scaling(run_module) if can_underflow else run_module()
        self.injector.restore_in_backward(output, offsets)
        return (output,)

    def _get_first_dtype(self) -> torch.dtype:
        return next(weight.dtype for weight in self.module.parameters() if weight.is_floating_point())

    def _inspect_dtypes(self) -> None:
        self._first_dtype = self._get_first_dtype()
        self._weight_dtypes = get_weight_dtypes(self.module)
        casts_time_itself = self.config.network_spec is not None
        if len(self._weight_dtypes) > 1 or not (casts_time_itself or self._first_dtype == torch.float32):
            add_input_casts(self.module)

    @property
    def takes_conditions(self) -> bool:
        return self.config.takes_conditions or super().takes_conditions

    def get_padding_mask(self, conditions: Conditions, like: Tensor) -> Tensor | None:
        path = self.config.padding
        if path is None or (mask := flatten_with_paths(conditions).get(path)) is None:
            return None
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise WtaflowError(f"The padding mask '{path}' must be a boolean tensor that is True at padding.")
        require(
            mask.shape == like.shape[: mask.ndim],
            f"The padding mask '{path}' is {tuple(mask.shape)}. That must be how the data's shape, "
            f"{tuple(like.shape)}, begins.",
        )
        return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim)).to(like.device)

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return True  # Only a forward pass can reject a shape.

    def record_batch(self, costs: Mapping[str, Any], shape: Sequence[int], conditions: Conditions) -> None:
        """Record the shape to sample, whether a batch had conditions, and the costs from `check_wrapping`."""
        self.shape = tuple(shape)
        self.config = replace(self.config, shape=self.shape, takes_conditions=conditions is not None, **costs)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode.

        A frozen module, frozen batch norms and the submodules that the user put in eval mode stay in it.
        """
        is_frozen = self.config.trains != "all"
        if not is_frozen and (eval_modules := list_eval_modules(self.module)) is not None:
            self.config = replace(self.config, eval_modules=eval_modules)
        super().train(mode)
        if is_frozen:
            self.module.eval()
        elif mode:
            apply_eval_modes(self.module, self.config.eval_modules)
        return self

    def record_frozen_weights(self) -> None:
        if self.config.trains != "all":
            self.config = replace(self.config, base_digests=compute_base_digests(self.module))

    def build_code_pathways(self, dim: int, variant: str) -> list[Pathway]:
        return [build_site_pathway(self.config.sites, dim)]

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that a model directory holds. Of a frozen module, that is only its LoRA."""
        if self.config.trains == "all":
            return super().get_stored_weights()
        return {f"module.{name}": weight for name, weight in get_lora_weights(self.module).items()}

    def get_profile(self) -> Profile:
        values = math.prod(self.shape)
        config = self.config
        return WrappedProfile(
            self.module, config.macs_per_value * values, config.activations_per_value * values
        )


def _call_module(module: nn.Module, x: Tensor, t: Tensor, conditions: Conditions) -> Any:
    """Call a module as `wrap` does by default: with (x, t), then any labels or named conditions."""
    if isinstance(conditions, Mapping):
        return module(x, t, **select_keywords(module, conditions))
    return module(x, t) if conditions is None else module(x, t, conditions)


def _describe_call_error(conditions: Conditions, error: Exception) -> str:
    """Return the error message for a module that did not get the arguments that it needs."""
    cause = f"{type(error).__name__}: {get_first_line(error)}"
    if conditions is not None:
        paths = ", ".join(flatten_with_paths(conditions))
        return f"The module failed on the conditions {paths} ({cause}). {CALL_HINT}"
    return (
        f"The module failed without conditions ({cause}). If it takes conditions, give them: as labels to "
        f"sample or distill, and with the data or the reference elsewhere. {CALL_HINT}"
    )


def copy_with_shared_weights(module: Module, *, shares_all: bool = False) -> Module:
    """Return a copy that shares the memory of the frozen weights or, with `shares_all`, of every weight.

    Moving or freezing the copy does not affect the original.
    """
    shared = (weight for weight in module.parameters() if shares_all or not weight.requires_grad)
    return copy.deepcopy(module, {id(weight): alias_parameter(weight) for weight in shared})
