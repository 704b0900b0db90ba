"""`wta_loss`: the winner-take-all loss (Eq. 5), for a custom training loop."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from wtaflow.config import Precision, Recipe
from wtaflow.core.batches import split_batch
from wtaflow.core.conditioning import Conditions
from wtaflow.core.labels import check_labels
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, require
from wtaflow.objectives.batch import build_batch
from wtaflow.objectives.selector import Selector
from wtaflow.runtime.ddp import find_synchronising_module, unwrap_module
from wtaflow.runtime.distributed import World
from wtaflow.runtime.precision import get_autocast_context
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.wrappers.model_utils import register_batch, require_named_conditions


def wta_loss(
    model: nn.Module,
    data: Tensor | Mapping[str, Any],
    labels: Conditions = None,
    candidates: int = 8,
    *,
    selection: str | Selector = "exact",
    chunk_size: int | None = None,
    label_dropout: float = 0.1,
    precision: Precision = "auto",
    noise: Tensor | None = None,
    t: Tensor | None = None,
    codes: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return the batch's mean winner-take-all loss, for your own training loop.

    Each example's K random codes are scored without gradients on one noise and time. Only the best code
    is run again, with gradients.

    Args:
        model: A `FlowModel`, which needs codes unless `candidates` is 0. It may be inside
            `DistributedDataParallel` or prepared by Accelerate. With or without the wrapper, the backward
            pass synchronises its gradients.
        data: Clean examples in model space, on the model's device. Or one dict of those and their
            conditions, in which the key that `wrap(target=...)` named holds the examples.
        labels: One class for each example or, for a wrapped model, its conditions.
        candidates: K. 1 is the capacity control, and 0 is plain flow matching.
        selection: "exact" is the paper's objective, which increases the weight of rare modes.
            "quantized" and "screened" estimate its winners, once audits over successive calls accept them.
            "balanced" keeps the mode weights: the batch is a pool of one noise and code for each example,
            and each such pair wins once. Or give a `Selector`.
        chunk_size: Candidate-example pairs scored at once; by default chosen from the model's size.
        label_dropout: Fraction of examples given the null label, where the model has one.
        precision: "auto" keeps your autocast, or else uses bfloat16 where it is fast.
        noise: Unit Gaussian noise like `data`, in place of a random sample.
        t: Times [B] from 0 (noise) to 1 (data), likewise.
        codes: Codes [B, K, dim], likewise. Their K replaces `candidates`.
        generator: A CPU generator for the random samples; by default PyTorch's global one.

    Returns:
        A float32 scalar whose graph holds only the winners' passes.

    Raises:
        WtaflowError: If the batch does not suit the model, or a setting is out of range.

    Example:
        >>> model = wtaflow.load("demo").add_codes()
        >>> wtaflow.wta_loss(model, data, labels, candidates=8).backward()
    """
    Recipe(steps=1, candidates=candidates, label_dropout=label_dropout)  # Validates their ranges.
    wrapper = find_synchronising_module(model) if torch.is_grad_enabled() else unwrap_module(model)
    model = unwrap_module(model)
    if not isinstance(model, FlowModel):
        raise WtaflowError(
            f"model must be a FlowModel, not a {type(model).__name__}. Call wtaflow.wrap first."
        )
    data, labels = split_batch((data, labels), model.backbone.target)
    require_named_conditions(model, labels)
    check_labels(model.backbone, labels)
    register_batch(model, data, labels, checks_new_shape=False)
    require(chunk_size is None or chunk_size > 0, f"chunk_size must be at least 1, not {chunk_size}.")
    require(model.code_dim or not candidates, "This model has no codes. Call model.add_codes() first.")
    if isinstance(selection, str):
        if selection not in model.selectors:
            model.selectors[selection] = Selector(selection)
        selection = model.selectors[selection]
    strategy = cast(Selector, selection).strategy

    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    rng = PerExampleRng(seed, 0, len(data), data.device)
    given = {"noise": noise, "t": t, "codes": codes}
    batch = build_batch(
        model, data.float(), labels, rng, candidates=candidates, label_dropout=label_dropout, **given
    )
    profile = model.backbone.get_profile()
    with get_autocast_context(data.device, precision, profile.macs):
        chunk_size = chunk_size or profile.get_inference_batch_size(data.device)
        with torch.no_grad():
            strategy.begin_step(model, 0 if batch.codes is None else batch.codes.shape[1])
            winners = strategy.select_winners(model, batch, chunk_size)
        losses = winners.compute_losses(model, wrapper)
    strategy.end_step(World(), len(data))
    return losses.mean()
