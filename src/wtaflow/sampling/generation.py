"""`generate`: many samples, streamed in batches to PNGs, a grid or an `.npz`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.checkpoints.model_directory import compute_model_fingerprint
from wtaflow.config import RuntimeConfig, SamplingConfig, validate_count
from wtaflow.config.commands import GenerateConfig
from wtaflow.config.keywords import GenerateKeywords
from wtaflow.core.codec_files import compute_codec_digests
from wtaflow.core.conditioning import Conditions, get_row_counts, map_conditions
from wtaflow.core.model import FlowModel, require_image_format
from wtaflow.errors import require
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.progress import show_progress, track_batches
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.sampling.guidance import Guide
from wtaflow.sampling.output import SampleWriter
from wtaflow.sampling.protocols import apply_protocol, resolve_guide
from wtaflow.sampling.sampler import SamplerInputs, choose_labels, sample_batch, validate_sampling_config
from wtaflow.storage.files import require_absent
from wtaflow.storage.tensor_files import write_array


class SampleGenerator:
    """A model and its guide on the job's device, which generate samples in batches that fit its memory.

    Args:
        model: The model to sample. It is copied if it must be moved, compiled or put in eval mode.
        guide: What supplies the guiding velocity.
        runtime: The device, the precision, the batch size and whether to compile.
        evaluations: About how many forward passes the job takes, which decides whether compiling pays.
    """

    def __init__(self, model: FlowModel, guide: Guide, runtime: RuntimeConfig, evaluations: int) -> None:
        self.precision = runtime.precision
        device = choose_device(runtime.device)
        should_compile = model.backbone.get_profile().should_compile(runtime.compile, device, evaluations)
        self.batch_size = runtime.micro_batch_size or model.backbone.get_profile().get_inference_batch_size(
            device
        )

        def prepare_network(network: FlowModel) -> FlowModel:
            if should_compile or network.device != device or network.training:  # Do not modify the caller's.
                network = copy.deepcopy(network).to(device).eval()
            return network.compile() if should_compile else network

        self._codec_digests = compute_codec_digests(model.image_format)
        self.model = prepare_network(model)
        self.guide = prepare_network(guide) if isinstance(guide, FlowModel) else guide

    def generate_batches(
        self, settings: SamplingConfig, indices: range, labels: Conditions
    ) -> Iterator[Tensor]:
        """Yield the samples with these indices, in batches. `labels` has a row for each of the whole set."""
        rng = PerExampleRng(settings.seed, indices.start, len(indices), self.model.device)
        batch_labels = map_conditions(lambda values: values[indices.start : indices.stop], labels)
        return self.generate_from_inputs(SamplerInputs(rng, batch_labels), settings)

    def generate_from_inputs(self, inputs: SamplerInputs, settings: SamplingConfig) -> Iterator[Tensor]:
        """Yield a sample for each row of `inputs`: uint8 images [B, C, S, S], or else model space.

        Raises:
            WtaflowError: If the files of the model's codec are replaced meanwhile.
        """
        for batch in inputs.split(self.batch_size):
            samples = sample_batch(self.model, self.guide, batch, settings, self.precision, decode=True)
            is_same = compute_codec_digests(self.model.image_format) == self._codec_digests
            require(is_same, "The model's codec was replaced while this job ran. Start the job again.")
            yield samples


@track_rank_failure
def generate(
    model: ModelSource,
    out: str | Path,
    *,
    count: int = 100,
    classes: Sequence[str | int] = (),
    conditions: Conditions = None,
    guide: ModelSource | None = None,
    protocol: str | None = None,
    overwrite: bool = False,
    **options: Unpack[GenerateKeywords],
) -> Path:
    """Write samples to `out`: one grid if it ends in .png, ADM's layout if in .npz, else a directory of PNGs.

    The same call resumes an interrupted job. Under torchrun the processes share the samples. A model that
    makes no images writes its floats [count, ...] to an .npy file.

    Args:
        model: A model, or anything that `load` takes.
        out: The output file or directory.
        count: The number of samples.
        classes: Names or numbers of the classes to cycle through; by default all.
        conditions: For a wrapped model, conditions with one row for each example, to cycle through.
        guide: The guide: "cfg" (the null label), "internal" (the early head), or a
            weaker model for AutoGuidance. By default the protocol's, the model's own, or "cfg".
        protocol: The name of published sampler settings, such as "sit", which the other arguments override.
        overwrite: Replace the file `out`, or the samples that wtaflow wrote in the directory `out`.
        **options: Fields of `SamplingConfig` and `RuntimeConfig`.

    Returns:
        The path that was written.

    Raises:
        WtaflowError: If a setting is wrong, or `out` is taken. Earlier samples are then left as they were.

    Example:
        >>> wtaflow.generate("demo", "grid.png", count=40, steps=8, guidance=1.0)
    """
    model = ensure_model_loaded(model)
    guide, merged_options = apply_protocol(model, protocol, guide, options)
    config = GenerateConfig.from_options(merged_options)
    settings = config.sampling
    runtime = config.runtime
    out = Path(out).expanduser()
    world = init_distributed()
    validate_count(count)
    resolved_guide = resolve_guide(guide)
    validate_sampling_config(model, resolved_guide, settings)
    labels = choose_labels(model, count, classes, settings)
    if model.image_format is None:
        generator = SampleGenerator(model, resolved_guide, runtime, count * settings.steps // world.size)
        conditions = labels if conditions is None else _repeat_conditions(conditions, count)
        return _write_floats(generator, config, count, conditions, out, overwrite)
    require(
        conditions is None, "For an image model, generate takes classes. For conditions, use wtaflow.sample."
    )
    manifest = {
        "weights": [
            compute_model_fingerprint(model),
            compute_model_fingerprint(resolved_guide)
            if isinstance(resolved_guide, FlowModel)
            else resolved_guide,
        ],
        "settings": asdict(settings),
        "count": int(count),
        "classes": list(map(str, classes)),
        "precision": runtime.precision,
    }
    writer = SampleWriter(out, manifest, require_image_format(model).size, labels, overwrite)
    missing = writer.find_missing(world)
    parts = [gap[share.start : share.stop] for gap in missing for share in [world.get_local_range(len(gap))]]
    total = sum(map(len, parts))
    generator = SampleGenerator(model, resolved_guide, runtime, total * settings.steps)
    batches = chain.from_iterable(
        zip(part[:: generator.batch_size], generator.generate_batches(settings, part, labels), strict=True)
        for part in parts
    )
    with show_progress("Sampling", total, quiet=runtime.quiet) as advance:
        # Nothing is deleted until one batch has shown that the device, the guide and the codec work.
        first_batch = list(islice(batches, 1))
        world.barrier()
        with writer.open(world, missing):
            for start, batch in chain(first_batch, batches):
                writer.write(start, batch.cpu())
                advance(len(batch))
    return out


def _repeat_conditions(conditions: Conditions, count: int) -> Conditions:
    row_counts = get_row_counts(conditions)
    require(
        len(row_counts) == 1 and min(row_counts),
        "Each condition needs the same number of rows, and at least one.",
    )
    return map_conditions(lambda values: values[torch.arange(count) % min(row_counts)], conditions)


def _write_floats(
    generator: SampleGenerator,
    config: GenerateConfig,
    count: int,
    conditions: Conditions,
    out: Path,
    overwrite: bool,
) -> Path:
    world = init_distributed()
    require(out.suffix == ".npy", "This model makes no images, so its samples go in an .npy file.")
    require(generator.model.backbone.shape, "The shape of this model's samples is not known. Train it first.")
    world.run_on_main(lambda: require_absent(out, overwrite=overwrite))
    indices = world.get_local_range(count)
    with show_progress("Sampling", len(indices), quiet=config.runtime.quiet) as advance:
        batches = [
            batch.cpu()
            for batch in track_batches(
                generator.generate_batches(config.sampling, indices, conditions), advance
            )
        ]
    parts = world.gather_objects(batches)
    world.run_on_main(lambda: write_array(torch.cat(list(chain.from_iterable(parts))).numpy(), out))
    return out
