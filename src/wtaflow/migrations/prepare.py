"""Resuming a `prepare` job of format version 1.

Version 1 could miss an edit and decoded some files differently, so its shards are compared with the source
once. Until then, the upgraded manifest's `source` is None.
"""

import numpy as np

from wtaflow.data.array_files import memmap_npy
from wtaflow.data.images import ImageDataset
from wtaflow.data.shard_writer import ShardWriter
from wtaflow.data.shards import MANIFEST, SHARDS_FORMAT, get_shard_paths
from wtaflow.errors import WtaflowError, require
from wtaflow.migrations.image_fingerprints import compute_images_fingerprint
from wtaflow.runtime.distributed import World
from wtaflow.runtime.progress import show_progress
from wtaflow.storage.records import Record

MOMENTS_TOLERANCE = 0.02
"""The allowed error relative to an image's largest moment, since rounding depends on GPU and batch size."""


def get_version_1_defaults(stored: Record | None) -> Record:
    """Return the image format that a version-1 job chose by that version's defaults, or an empty dict."""
    return stored["images"] if stored and stored["version_1"] else {}


def complete_manifest(stored: Record, manifest: Record, images: ImageDataset) -> Record:
    """Fill in the entries that an unverified manifest lacks, so that it can be compared with `manifest`."""
    if stored["source"] is not None:
        return stored
    source = stored["version_1"]["source"]
    if source == compute_images_fingerprint(images):
        source = manifest["source"]
    return stored | {"source": source, "captions": manifest["captions"]}


def verify_version_1_shards(
    stored: Record, manifest: Record, writer: ShardWriter, world: World, quiet: bool
) -> None:
    """Add captions to unverified shards, delete stale ones, and write `manifest`. Every process must call it.

    Raises:
        WtaflowError: If a shard is stale and the job had finished, since a run may depend on its shards.
    """
    if stored["source"] is not None:
        return
    missing = world.run_on_main(writer.list_missing_shards)
    assigned = sorted(set(range(writer.shard_count)) - set(missing))[world.rank :: world.size]
    stale = []
    with show_progress("Verifying shards", len(assigned), quiet=quiet) as advance:
        for shard in assigned:
            if _is_current(writer, shard):
                writer.write_captions(shard)
            else:
                stale.append(shard)
            advance(1)
    stale = [shard for shards in world.gather_objects(stale) for shard in shards]

    def upgrade_directory() -> None:
        require(
            missing or not stale,
            f"{writer.directory} does not hold the images that {writer.images.name} gives now. "
            "Choose another directory.",
        )
        for shard in stale:
            get_shard_paths(writer.directory, shard).data.unlink()
        identity = None if stale else stored["version_1"]
        SHARDS_FORMAT.write(writer.directory / MANIFEST, manifest | {"version_1": identity})

    world.run_on_main(upgrade_directory)


def _is_current(writer: ShardWriter, shard: int) -> bool:
    try:
        stored = memmap_npy(get_shard_paths(writer.directory, shard).data)
    except WtaflowError:
        return False
    for batch in writer.encode_batches(shard):
        if not _is_close(stored[: len(batch)], batch):
            return False
        stored = stored[len(batch) :]
    return len(stored) == 0


def _is_close(stored: np.ndarray, batch: np.ndarray) -> bool:
    if stored.shape != batch.shape or batch.dtype == np.uint8:
        return np.array_equal(stored, batch)
    axes = tuple(range(1, batch.ndim))
    return bool((np.abs(stored - batch).max(axes) <= MOMENTS_TOLERANCE * np.abs(batch).max(axes)).all())
