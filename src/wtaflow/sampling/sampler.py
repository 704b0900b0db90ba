"""The sampler: from noise to samples, for any model, solver and guide."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from wtaflow.checkpoints.loading import ModelSource
from wtaflow.codecs.codecs import load_codec
from wtaflow.config import Precision, SamplingConfig, SolverConfig, validate_count
from wtaflow.config.keywords import SamplingKeywords
from wtaflow.core.batches import to_conditions
from wtaflow.core.conditioning import Conditions, get_row_counts, map_conditions
from wtaflow.core.flow import Flow
from wtaflow.core.labels import check_labels
from wtaflow.core.model import FlowModel
from wtaflow.data.classes import resolve_labels
from wtaflow.errors import require
from wtaflow.runtime import linears
from wtaflow.runtime.devices import get_device_lock
from wtaflow.runtime.modules import use_eval_mode
from wtaflow.runtime.precision import get_autocast_context
from wtaflow.runtime.randomness import KeyedRng, PerExampleRng, compute_content_keys
from wtaflow.sampling.guidance import Guide, GuidedVelocity, check_guide, is_in_window
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.solvers import InitialValueProblem, Velocity, find_solver

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplerInputs:
    """The inputs of a batch of trajectories. `draws` generates any noise and code that are None."""

    rng: PerExampleRng
    labels: Conditions = None
    noise: Tensor | None = None
    code: Tensor | None = None

    def split(self, size: int) -> Iterator["SamplerInputs"]:
        """Yield consecutive batches of at most `size` samples, each on the device of `draws`."""
        for rng in self.rng.split(size):
            offset = rng.start - self.rng.start
            rows = slice(offset, offset + rng.count)

            def select_rows(values: Any, rows: slice = rows) -> Any:
                return map_conditions(lambda leaf: leaf[rows].to(self.rng.device), values)

            yield SamplerInputs(
                rng, select_rows(self.labels), select_rows(self.noise), select_rows(self.code)
            )


def choose_labels(
    model: FlowModel, count: int, classes: Sequence[str | int], settings: SolverConfig
) -> Tensor | None:
    """Return labels [count] from `classes`, or from all the model's, or None if it has no classes.

    Balanced labels cycle through the classes, so that every prefix of the samples is balanced too.
    """
    cycle = torch.tensor(resolve_labels(classes, model) or range(model.backbone.num_classes))
    if not len(cycle):
        return None
    if settings.label_policy == "random":
        return cycle[(len(cycle) * PerExampleRng(settings.seed, 0, count).uniform("label").double()).long()]
    return cycle[torch.arange(count) % len(cycle)]


def get_sampling_flow(flow: Flow, settings: SamplingConfig, shape: Sequence[int]) -> Flow:
    """Return `flow` with the time grid that `settings` select for examples of `shape`."""
    flow = replace(flow, shift=settings.time_shift or flow.shift)
    if settings.first_time is None:
        return flow.adjust_for_steps(settings.steps, math.prod(shape))
    return flow.replace_start_time(settings.first_time)


def iterate_trajectory(
    model: FlowModel, guide: Guide, inputs: SamplerInputs, settings: SamplingConfig
) -> Iterator[Tensor]:
    """Yield the batch's state in model space after each solver step."""
    rng = inputs.rng
    shape = model.backbone.shape if inputs.noise is None else inputs.noise.shape[1:]
    require(
        shape, "The shape of this model's samples is not known yet. Pass noise, or wrap it with an example."
    )
    flow = get_sampling_flow(model.flow, settings, shape)

    @lru_cache(maxsize=1)
    def build_velocity(code_index: int) -> GuidedVelocity:
        code = inputs.code
        if code is None and model.code_dim:
            code = rng.normal("code", model.code_dim, step=code_index)
        return GuidedVelocity(model, guide, inputs.labels, code, settings)

    def get_velocity(step: int, start: float) -> Velocity:
        return partial(build_velocity(step if settings.resample_codes else 0), step_start=start)

    def get_active_guides(t: float) -> tuple[bool, bool]:
        is_guided = bool(settings.guidance) and is_in_window(
            t, settings.guidance_window, settings.window_rule
        )
        return is_guided, bool(settings.internal_guidance) and is_in_window(t, settings.internal_window)

    def is_discontinuous(t_previous: float, t: float) -> bool:
        return get_active_guides(t_previous) != get_active_guides(t) or bool(
            settings.resample_codes and model.code_dim and settings.code_scale
        )

    def draw_sde_noise(step: int) -> Tensor:
        return flow.noise_scale * rng.normal("sde noise", *shape, step=step)

    noise = rng.normal("noise", *shape) if inputs.noise is None else inputs.noise.float()
    x = flow.compute_initial_state(noise, flow.get_sampling_times(settings.steps)[0])
    problem = InitialValueProblem(x, get_velocity, is_discontinuous, draw_sde_noise, flow, settings)
    states = find_solver(settings.solver).solve(problem)
    return (flow.to_sample(x) if step == settings.steps else x for step, x in enumerate(states, 1))


@torch.no_grad()
def sample_batch(
    model: FlowModel,
    guide: Guide,
    inputs: SamplerInputs,
    settings: SamplingConfig,
    precision: Precision,
    decode: bool,
) -> Tensor:
    """Return one batch of samples on the model's device: uint8 images with `decode`, if it has a codec."""
    networks = nn.ModuleList([model, guide] if isinstance(guide, FlowModel) else [model])
    with (
        get_device_lock(model.device),
        get_autocast_context(model.device, precision, model.backbone.get_profile().macs),
        use_eval_mode(networks),
    ):
        weights = (
            linears.freeze_linear_weights(networks) if torch.is_autocast_enabled(model.device.type) else {}
        )
        with linears.substitute_weights(networks, weights):
            x = deque(iterate_trajectory(model, guide, inputs, settings), 1).pop()
    if not decode or model.image_format is None:
        return x
    # As uint8, NaN values would look like black images.
    require(x.isfinite().all(), "The samples are not finite. Check the weights, λ and γ.")
    with get_autocast_context(model.device, "fp32"):
        return load_codec(model.image_format, model.device).decode(x)


def validate_sampling_config(model: FlowModel, guide: Guide, settings: SamplingConfig) -> None:
    """Raise `WtaflowError` if the guide or the time grid does not suit the model, and warn of an unused λ."""
    get_sampling_flow(model.flow, settings, model.backbone.shape).get_sampling_times(settings.steps)
    if settings.guidance:
        check_guide(model, guide, settings.guide_shares_code)
    if not model.code_dim and settings.code_scale not in (0, 1):
        log.warning("λ = %g has no effect, as this model has no codes. Post-train it.", settings.code_scale)


def sample(
    model: FlowModel,
    *,
    labels: Conditions | Sequence[int] = None,
    noise: Tensor | None = None,
    code: Tensor | None = None,
    count: int | None = None,
    guide: ModelSource | None = None,
    protocol: str | None = None,
    decode: bool = True,
    precision: Precision = "auto",
    batch_size: int | None = None,
    **options: Unpack[SamplingKeywords],
) -> Tensor:
    """Generate samples on the model's device.

    Args:
        model: The generator.
        labels: One class for each sample; by default all in rotation. Or a wrapped model's conditions.
        noise: Unit Gaussian noise in model space; by default drawn from `seed`.
        code: [count, dim], or [dim] for one code in all samples. By default each sample's is drawn from
            `seed` and, if `noise` is given, from its noise, so that new noise gives a new code.
        count: The number of samples, if none of the above determines it.
        guide: "cfg" (the default), "internal", or a weaker model, which is moved to the model's device.
        decode: Return uint8 images [count, channels, size, size], not float32 in model space.
        precision: "auto" is bfloat16 where it is fast. The state is always float32.
        batch_size: Samples on the device at once. It does not change their noise or codes.
        protocol: The name of published sampler settings, which the other arguments override.
        **options: Fields of `SamplingConfig`: steps, solver, code_scale, guidance, seed and others.

    Returns:
        uint8 images or, without `decode` or an image format, float32 samples in model space.

    Raises:
        WtaflowError: If the arguments disagree with each other or with the model.

    Example:
        >>> images = wtaflow.sample(wtaflow.load("demo"), labels=[0, 1, 2], steps=8, solver="multistep")
    """
    guide, merged_options = apply_protocol(model, protocol, guide, options)
    settings = SamplingConfig.from_options(merged_options)
    inputs = _build_inputs(model, settings, count, to_conditions(labels), noise, code)
    resolved_guide = resolve_guide(guide) if settings.guidance else "cfg"
    validate_sampling_config(model, resolved_guide, settings)
    if isinstance(resolved_guide, FlowModel):
        resolved_guide.to(model.device)
    require(batch_size is None or batch_size > 0, f"batch_size must be at least 1, not {batch_size}.")
    size = batch_size or model.backbone.get_profile().get_inference_batch_size(model.device)
    return torch.cat(
        [
            sample_batch(model, resolved_guide, part, settings, precision, decode)
            for part in inputs.split(size)
        ]
    )


def _build_inputs(
    model: FlowModel,
    settings: SamplingConfig,
    count: int | None,
    labels: Conditions,
    noise: Tensor | None,
    code: Tensor | None,
) -> SamplerInputs:
    """Validate the caller's arguments against the model and each other, and fill in the defaults."""
    backbone = model.backbone
    check_labels(backbone, labels)
    counts = get_row_counts(labels) | get_row_counts(noise)
    if code is not None and code.ndim == 2:
        counts.add(len(code))
    if count is not None:
        counts.add(count)
    require(counts, "Pass labels, noise or count to set the number of samples.")
    require(
        len(counts) == 1, f"labels, noise, code and count disagree on the sample count: {sorted(counts)}."
    )
    (count,) = counts
    validate_count(count)
    if noise is not None:
        shape = tuple(noise.shape[1:])
        require(backbone.accepts_shape(shape), f"Each sample's noise must be {backbone.shape}, not {shape}.")
    if isinstance(labels, Tensor) and backbone.num_classes:
        labels = labels.long()
    require(code is None or not settings.resample_codes, "Set code or resample_codes, not both.")
    rng = PerExampleRng(settings.seed, 0, count, model.device)
    if noise is not None:  # Otherwise a loop over new noise would get the same code in every call.
        rng = KeyedRng(settings.seed, 0, count, model.device, compute_content_keys(noise))
    return SamplerInputs(
        rng,
        choose_labels(model, count, (), settings) if labels is None else labels,
        noise,
        None if code is None else code.float().expand(count, -1),
    )
