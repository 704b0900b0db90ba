"""`prepare`: decode, crop and encode a dataset once."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from wtaflow.checkpoints.loading import ModelSource, ensure_model_loaded
from wtaflow.codecs.codecs import get_model_space
from wtaflow.config import validate_value
from wtaflow.config.limits import MAX_IMAGE_SIZE
from wtaflow.core.image_format import ImageFormat
from wtaflow.core.model import require_image_format
from wtaflow.data.images import ImageDataset, log_skipped_images
from wtaflow.data.shard_writer import ShardWriter
from wtaflow.data.shards import MANIFEST, SHARDS_FORMAT, compute_vae_digest, get_shard_format, has_codec
from wtaflow.data.sources import ImageSource, open_training_images
from wtaflow.errors import WtaflowError, require
from wtaflow.migrations.prepare import complete_manifest, get_version_1_defaults, verify_version_1_shards
from wtaflow.runtime.devices import choose_device
from wtaflow.runtime.distributed import init_distributed, track_rank_failure
from wtaflow.runtime.progress import show_progress
from wtaflow.storage.hub_files import resolve_local_source
from wtaflow.storage.job_directory import JobFormat, check_job_directory, list_changes, open_job_directory
from wtaflow.storage.records import Record

SHARD_SIZE = 1024
MAX_DEFAULT_IMAGE_SIZE = 256
PREPARE_JOB = JobFormat(MANIFEST, SHARDS_FORMAT, has_progress=lambda out: any(out.glob("shard-*.npy")))

log = logging.getLogger(__name__)


@track_rank_failure
def prepare(
    data: ImageSource,
    out: str | Path,
    *,
    model: ModelSource | None = None,
    image_size: int | None = None,
    channels: int | None = None,
    codec: str | None = None,
    skip_damaged: bool = False,
    device: str = "auto",
    quiet: bool = False,
) -> Path:
    """Decode, crop and encode images once, into shards that `train` takes as its data.

    If the job is interrupted, the same call resumes it. Under torchrun, the processes share the work.

    Args:
        data: Any source of images.
        out: The output directory.
        model: Prepare for this model: its image size, and its VAE's latents if it has one.
        image_size: Without a model, the side in pixels; by default the images' median side, up to 256.
        channels: Without a model, 1 or 3; by default 1 only if every image is grayscale.
        codec: Without a model, "pixels" (the default), or a VAE's Hub id or directory.
        skip_damaged: Skip and count the images that cannot be read.
        device: The device on which a VAE runs.
        quiet: Show no progress bar.

    Returns:
        The directory of shards.

    Raises:
        WtaflowError: If a setting is out of range, an image is damaged, or `out` holds other files or the
            shards of other images or settings.

    Example:
        >>> shards = wtaflow.prepare("photos", "photos-shards", model="SiT-XL/2")
        >>> wtaflow.train("SiT-XL/2", shards, "runs/photos", new_classes=True)
    """
    require(
        model is None or (image_size, channels, codec) == (None,) * 3,
        f"Give model, or image_size, channels and codec, not both; got {image_size=}, {channels=}, {codec=}.",
    )
    image_size = validate_value("image_size", image_size, int | None, 1, MAX_IMAGE_SIZE)
    channels = None if channels is None else validate_value("channels", channels, Literal[1, 3])
    world = init_distributed()
    out = Path(out).expanduser()
    images = open_training_images(data)
    previous = check_job_directory(out, world, PREPARE_JOB)
    if model is not None:
        image_format = get_shard_format(require_image_format(ensure_model_loaded(model)))
    else:
        image_format = world.run_on_main(
            lambda: _choose_format(images, previous, image_size, channels, codec)
        )
    captions_digest = _compute_captions_digest(images)
    captions = images.captions if captions_digest else None
    writer = ShardWriter(images, captions, out, image_format, SHARD_SIZE, choose_device(device), skip_damaged)
    manifest = {
        "images": asdict(image_format),
        "codec_digest": compute_vae_digest(image_format),
        "source": world.run_on_main(images.compute_fingerprint),
        "captions": captions_digest,
        "class_names": list(images.class_names),
        "shards": writer.shard_count,
        "version_1": None,
    }
    images.log_conversion(image_format)

    def compare_manifest(stored: Record) -> list[str]:
        stored = complete_manifest(stored, manifest, images)
        changes = list_changes(stored, {key: manifest[key] for key in ("source", "captions", "shards")})
        changes += list_changes(
            stored["images"], {"size": image_format.size, "channels": image_format.channels}
        )
        if not has_codec(stored, image_format):
            changes.append(f"codec (stored {stored['images']['codec']}, now {image_format.codec})")
        return changes

    with open_job_directory(out, world, PREPARE_JOB, compare_manifest) as stored:
        if stored is None:
            world.run_on_main(lambda: PREPARE_JOB.write_manifest(out, manifest))
        else:
            verify_version_1_shards(stored, manifest, writer, world, quiet)
        assigned = world.run_on_main(writer.list_missing_shards)[world.rank :: world.size]
        total = sum(len(writer.get_indices(shard)) for shard in assigned)
        with show_progress("Preparing", total, quiet=quiet) as advance:
            for shard in assigned:
                writer.write_shard(shard)
                advance(len(writer.get_indices(shard)))
        errors = {
            index: error
            for skipped in world.gather_objects(writer.skipped)
            for index, error in skipped.items()
        }
        log_skipped_images(list(errors.values()))
        world.barrier()
    return out


def _choose_format(
    images: ImageDataset, stored: Record | None, size: int | None, channels: int | None, codec: str | None
) -> ImageFormat:
    if codec not in (None, "pixels"):
        channels = channels or 3
    defaults = get_version_1_defaults(stored)
    image_format = ImageFormat(
        size=size or defaults.get("size") or min(images.infer_format().size, MAX_DEFAULT_IMAGE_SIZE),
        channels=channels or defaults.get("channels") or (1 if images.is_grayscale() else 3),
        codec=resolve_local_source(codec) if codec else "pixels",
    )
    get_model_space(image_format)  # Raises if the codec cannot encode this format.
    return image_format


def _compute_captions_digest(images: ImageDataset) -> str | None:
    try:
        captions = images.captions
    except WtaflowError as error:  # Class-conditional training needs no captions, so the job continues.
        log.warning("The shards get no captions. %s", error)
        return None
    return None if captions is None else hashlib.sha256(json.dumps(captions).encode()).hexdigest()[:16]
