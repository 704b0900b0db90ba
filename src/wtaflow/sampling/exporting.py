"""`export`: the whole sampler as one file, which runs without wtaflow."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.config import SamplingConfig
from wtaflow.config.keywords import SamplingKeywords
from wtaflow.core.conditioning import Conditions, get_row_counts
from wtaflow.core.labels import check_labels
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError, get_first_line, require
from wtaflow.runtime.precision import get_autocast_context
from wtaflow.sampling.export_formats import ExportFormat, get_export_format
from wtaflow.sampling.guidance import get_string_conditions
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.sampler import choose_labels, validate_sampling_config
from wtaflow.sampling.sampler_module import SamplerModule
from wtaflow.sampling.tracing import trace_sampler
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.wrappers.wrapped import WrappedBackbone

log = logging.getLogger(__name__)

VALIDATION_BATCH_SIZES = (1, 3)
TOLERANCE = 1e-3
"""The maximum difference between the file's samples and `sample`'s, relative to their largest value."""


def export(
    model: ModelSource,
    out: str | Path,
    *,
    guide: ModelSource | None = None,
    protocol: str | None = None,
    conditions: Conditions | Sequence[int] = None,
    overwrite: bool = False,
    **options: Unpack[SamplingKeywords],
) -> Path:
    """Write the whole sampler, with its guidance, as a file that runs without wtaflow at any batch size.

    The program maps `(noise, code)`, or `(noise, code, conditions)` for a conditional model, to float32
    samples in model space. `noise` [B, ...] and `code` [B, code_dim] are unit Gaussian. A model without codes
    ignores `code`, which may then have any width. The file is kept only if it matches `sample`.

    Args:
        model: A model, which is left unchanged, or anything that `load` takes.
        out: The file: a `torch.export` program if it ends in .pt2, or ONNX if in .onnx.
        guide: "cfg", "internal" or a weaker model, as for `sample`.
        protocol: The name of published sampler settings, which the other arguments override.
        conditions: An example batch, for a wrapped model whose conditions are not class labels. The program
            takes tensors of the same names, order, shapes and types. Strings are not among its inputs: if
            the network reads them, give the same in every row, and they are built in.
        overwrite: Replace a file that an earlier export wrote.
        **options: Fields of `SamplingConfig`, such as steps, solver, code_scale and guidance. As in
            `sample`, the defaults are the model's own.

    Returns:
        The path that was written.

    Raises:
        WtaflowError: If the settings need fresh random numbers, `out` is taken, or the network cannot be
            exported faithfully. No file is then written.

    Example:
        >>> wtaflow.export("demo", "sampler.pt2", steps=4, solver="multistep", guidance=1.0)
        >>> sampler = torch.export.load("sampler.pt2").module()
        >>> x = sampler(torch.randn(3, 1, 28, 28), torch.randn(3, 8), torch.tensor([0, 1, 2]))
    """
    out = Path(out).expanduser()
    file_format = get_export_format(out)
    outputs = OutputManifest(out.parent, "exports")
    companions = [out.name + suffix for suffix in file_format.companions]
    outputs.check_writable([out.name, *companions], overwrite=overwrite)

    model = ensure_model_loaded(model)
    guide, merged_options = apply_protocol(model, protocol, guide, options)
    settings = SamplingConfig.from_options(merged_options)
    _check_exportable(model, settings)
    resolved_guide = resolve_guide(guide) if settings.guidance else "cfg"
    validate_sampling_config(model, resolved_guide, settings)
    sampler = SamplerModule(
        model, resolved_guide, settings, _build_example_conditions(model, conditions, settings)
    )

    with get_autocast_context(sampler.model.device, "fp32"):
        # Sampling comes first, so that any table which a network caches on first use holds real values.
        expected = sampler.compute_reference_samples(max(VALIDATION_BATCH_SIZES))
        require(expected.isfinite().all(), "The samples are not finite. Check the weights, λ and γ.")
        _check_strings(sampler)
        log.info("Exporting %d %s steps. The time grows with their number.", settings.steps, settings.solver)
        program = trace_sampler(sampler)
        with outputs.write_file(out.name) as temporary_path:
            file_format.write(program, temporary_path)
            _validate_file(file_format, temporary_path, sampler, expected)
            for name in companions:
                if temporary_path.with_name(name).exists():
                    with outputs.write_file(name) as companion:
                        temporary_path.with_name(name).replace(companion)
    return out


def _check_exportable(model: FlowModel, settings: SamplingConfig) -> None:
    reason = "but an exported sampler follows from its noise and code alone"
    require(
        settings.solver != "sde",
        f"The sde solver draws new noise at every step, {reason}. Choose euler, multistep or heun.",
    )
    require(not settings.resample_codes, f"resample_codes draws a code at every step, {reason}.")
    require(
        model.backbone.shape,
        "The shape of this model's samples is not known yet. Train it, or wrap it with an example.",
    )


def _build_example_conditions(
    model: FlowModel, conditions: Conditions | Sequence[int], settings: SamplingConfig
) -> Conditions:
    """Return a batch of the model's conditions, or None if it takes none."""
    backbone = model.backbone
    if conditions is None:
        require(
            backbone.num_classes or not backbone.takes_conditions,
            "This model takes conditions. Give an example batch of them as `conditions`, so that the "
            "program knows their names, shapes and types.",
        )
        return choose_labels(model, max(VALIDATION_BATCH_SIZES), (), settings)
    require(
        backbone.takes_conditions or isinstance(backbone, WrappedBackbone),
        "This model takes no conditions, so it needs no example of them.",
    )
    example = conditions if isinstance(conditions, Mapping) else torch.as_tensor(conditions)
    check_labels(backbone, example)
    rows = get_row_counts(example)
    require(
        len(rows) == 1 and 0 not in rows,
        f"Every condition needs one row for each example, and at least one. These have {sorted(rows)} rows.",
    )
    return example.long() if isinstance(example, Tensor) and backbone.num_classes else example


def _check_strings(sampler: SamplerModule) -> None:
    """Reject strings that differ between the example's rows, if the samples depend on them."""
    varying_paths = [
        path for path, strings in get_string_conditions(sampler.example).items() if len(set(strings)) > 1
    ]
    if varying_paths:
        (count,) = get_row_counts(sampler.example)
        require(
            torch.equal(
                sampler.compute_reference_samples(count),
                sampler.compute_reference_samples(count, own_strings=True),
            ),
            f"The samples depend on the strings in {', '.join(varying_paths)}, and an exported program takes "
            "only tensors. Pass an example with the same strings in every row, which are then built in, or "
            "have the network take a tensor instead.",
        )


def _validate_file(file_format: ExportFormat, path: Path, sampler: SamplerModule, expected: Tensor) -> None:
    """Reject a file that does not give `sample`'s result at batch sizes other than the traced one."""
    try:
        run = file_format.read(path)
        results = {count: run(*sampler.build_inputs(count)) for count in VALIDATION_BATCH_SIZES}
    except Exception as error:  # Neither runtime has a base class for its errors.
        raise WtaflowError(
            f"The exported program does not run, so it was not written: {get_first_line(error)}"
        ) from error
    max_error = TOLERANCE * float(expected.abs().max())
    for count, samples in results.items():
        require(
            samples.shape == expected[:count].shape and (samples - expected[:count]).abs().max() <= max_error,
            f"At a batch size of {count}, the exported program does not give the samples of wtaflow.sample, "
            "so it was not written. The network must not draw random numbers, keep state between calls, or "
            "mix the examples of a batch.",
        )
