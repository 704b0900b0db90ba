"""`wrap`: a FlowModel around the user's own network."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from torch import Tensor, nn

from wtaflow.core.batches import split_batch
from wtaflow.core.conditioning import Conditions
from wtaflow.core.discrete_diffusion import DiscreteDiffusion
from wtaflow.core.flow import Flow
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, require
from wtaflow.runtime.randomness import use_seed
from wtaflow.wrappers.diffusers import defaults, pipelines, schedulers
from wtaflow.wrappers.diffusers.specs import (
    ForwardFunction,
    get_diffusers_class_name,
    is_distilled,
    is_flow_network,
)
from wtaflow.wrappers.eval_modes import list_eval_modules, list_frozen_modules
from wtaflow.wrappers.lora import find_lora_targets
from wtaflow.wrappers.model_utils import require_named_conditions
from wtaflow.wrappers.sites import Sites, get_declared_width, suggest_sites
from wtaflow.wrappers.validation import check_wrapping, measure_site_shapes
from wtaflow.wrappers.wrapped import Trains, UserObjects, WrappedBackbone, WrappedConfig

log = logging.getLogger(__name__)

Example = tuple[Tensor, Conditions]


def wrap(
    module: Any,
    flow: Flow | schedulers.Scheduler | None = None,
    sites: str | Sequence[str] | None = None,
    *,
    example: Tensor | Example | Mapping[str, Any] | None = None,
    call: ForwardFunction | None = None,
    classes: int | Sequence[str] | None = None,
    null: int | Mapping[str, Any] | None = None,
    target: str | None = None,
    padding: str | None = None,
    image_format: ImageFormat | None = None,
    trains: Trains | None = None,
    lora_rank: int = 16,
    code_dim: int = 8,
    seed: int = 0,
) -> FlowModel:
    """Add codes to your own network, and return it as a model to train, sample and sweep.

    The network is not copied, and its output is unchanged until the codes are trained.

    Args:
        module: Any `nn.Module`. diffusers' pipelines and flow transformers need no other argument.
        flow: How the module was trained: a `Flow`, a `DiscreteDiffusion` or an `EDM`, or the diffusers
            scheduler that it was trained with, or that scheduler's config.
        sites: The submodules whose outputs get an offset, by name or by a pattern such as "blocks.*.norm".
            For diffusers' networks, the time embedding by default, or "modulation" for every block's own.
        example: A batch to validate the wrapping on: data [B, ...], a pair of that and its conditions, or a
            dict of both. Without one, the first training batch is used.
        call: `call(module, x, t, conditions)` gives the prediction. By default that is `module(x, t)`,
            `module(x, t, labels)` or `module(x, t, **conditions)`.
        classes: The number of classes or their names, for a module that takes labels.
        null: The label, or the conditions of one example, that mean "unconditional". Label dropout and
            classifier-free guidance use it. A dict may be nested, and may hold strings.
        target: The key that holds the data where a batch or an item of a `Dataset` is one dict. The other
            keys are the conditions. By default it is "data".
        padding: The boolean condition that is True where the data is padding, such as "action_is_pad", or
            "obs/is_pad" in a nested dict. Its shape is a prefix of the data's, such as [B, steps]. Padded
            positions are excluded from the loss and from the selection of winners.
        image_format: The size and channels of a model of images, so that it trains on image files and is
            scored as images.
        trains: Which weights train: "all", which become float32; a "lora"; or the "codes" alone. By default
            all, or the codes alone for a distilled network.
        lora_rank: The rank of the LoRA, if `trains` is "lora".
        code_dim: The dimension of the code.
        seed: The seed of the new weights, so that a script that wraps and trains can resume.

    Returns:
        A model whose backbone holds `module`.

    Raises:
        WtaflowError: If the flow or the sites are missing, a site does not exist or gets no gradient, or
            the module fails on the example.

    Example:
        >>> flow = wtaflow.Flow(noise_at=0, prediction="velocity")
        >>> model = wtaflow.wrap(net, flow=flow, sites=["first", "second"], example=data[:2])
        >>> trained = wtaflow.train(model, data, "runs/mine", steps=200)
    """
    pipeline = None if isinstance(module, nn.Module) else module
    module = module if pipeline is None else pipelines.get_network(pipeline)
    null = defaults.get_default_null(module) if null is None else null
    classes = defaults.get_default_class_count(module, null) if classes is None else classes
    if image_format is None and not pipelines.has_latent_space(pipeline):
        image_format = defaults.get_default_image_format(module)
    shape = defaults.get_default_shape(module, pipeline)
    batch = None if example is None else split_batch(example, target)
    shape = shape if batch is None else tuple(batch[0].shape[1:])
    flow = _resolve_flow(module, pipeline, flow, shape)
    names = defaults.resolve_sites(module, sites)
    trains = _resolve_trains(module, pipeline, trains)

    is_in_eval_mode = list_eval_modules(module) is None
    config = WrappedConfig(
        network=get_diffusers_class_name(module) or type(module).__name__,
        network_config=_get_diffusers_config(module),
        has_own_call=call is not None,
        sites={},
        trains=trains,
        num_classes=classes if isinstance(classes, int) else len(classes or ()),
        null_label=null if isinstance(null, int) else None,
        target=target,
        padding=padding,
        takes_timesteps=isinstance(flow, DiscreteDiffusion),
        eval_modules=list_frozen_modules(module) if is_in_eval_mode and trains == "all" else (),
    )
    own_code = UserObjects(module, call, null if isinstance(null, Mapping) else None)
    check_batch = batch or defaults.build_example_batch(module, shape, config.num_classes)
    config = replace(config, sites=_measure_sites(config, own_code, names, check_batch))
    if trains == "lora":
        require(lora_rank > 0, f"lora_rank must be at least 1, not {lora_rank}.")
        config = replace(config, lora_rank=lora_rank, lora_targets=find_lora_targets(module, names))
    with use_seed(seed):
        backbone = WrappedBackbone(config, own_code)
        class_names = None if isinstance(classes, int) else classes
        model = FlowModel(backbone, flow, image_format, class_names).add_codes(code_dim)
    if batch is not None:
        require_named_conditions(model, batch[1])
    if check_batch is not None:
        backbone.record_batch(check_wrapping(backbone, config.sites, *check_batch), shape, check_batch[1])
    return model


def _resolve_flow(module: nn.Module, pipeline: Any | None, flow: object, shape: tuple[int, ...]) -> Flow:
    if flow is None and pipeline is not None:
        return schedulers.build_flow(module, pipeline.scheduler, shape)
    if flow is None and is_flow_network(module):
        return schedulers.build_straight_flow(module, {}, shape)
    if isinstance(getattr(flow, "config", flow), Mapping):  # A scheduler or its config
        return schedulers.build_flow(module, flow, shape)
    if not isinstance(flow, Flow):
        raise WtaflowError(
            "State how the module was trained. With noise at t = 0 and a velocity as its output, that is "
            "flow=wtaflow.Flow(noise_at=0, prediction='velocity'). If it was trained with a diffusers "
            "scheduler, give that as flow."
        )
    return flow


def _get_diffusers_config(module: Any) -> dict[str, Any] | None:
    if not get_diffusers_class_name(module):
        return None
    # The private entries are omitted, because one is the path that the network was loaded from.
    return {name: value for name, value in json.loads(module.to_json_string()).items() if name[0] != "_"}


def _resolve_trains(module: nn.Module, pipeline: Any | None, trains: Trains | None) -> Trains:
    require(trains in (None, *get_args(Trains)), f"trains must be one of {get_args(Trains)}, not {trains!r}.")
    if not is_distilled(module, pipeline):
        return trains or "all"
    if trains in ("all", "lora"):
        log.warning("This network is distilled, and training its weights on a flow loss can undo that.")
    return trains or "codes"


def _measure_sites(
    config: WrappedConfig, own_code: UserObjects, names: Sequence[str], example: Example | None
) -> Sites:
    """Return each site's width and axis as its layers declare them, unless the example shows otherwise."""
    sites = {name: own_code.module.get_submodule(name) for name in names}
    shapes = (
        {} if example is None else measure_site_shapes(WrappedBackbone(config, own_code), sites, *example)
    )
    measured = {}
    for name, site in sites.items():
        declared = get_declared_width(site)
        if name in shapes:
            default_axis = 1 if len(shapes[name]) > 3 else -1
            axis = declared[1] if declared else default_axis
            measured[name] = (shapes[name][axis], axis)
        else:
            require(example is None, f"The site '{name}' never runs. {suggest_sites(own_code.module)}")
            if declared is None:
                raise WtaflowError(f"The width of the site '{name}' cannot be inferred. Give an example.")
            measured[name] = declared
    return measured
