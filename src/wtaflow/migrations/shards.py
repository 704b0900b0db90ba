"""Reading shards of format version 1, which keep the fingerprint that their runs stored."""

from wtaflow.storage.records import Record

VERSION_1_FIELDS = "size channels codec mirror encoder decoder statistics decoder_heads"


def upgrade_version_1(manifest: Record) -> Record:
    """Move the sampled source fingerprint to `version_1`. `source` is None until `prepare` verifies it."""
    fields = ", ".join(f"{name}={manifest['images'][name]!r}" for name in VERSION_1_FIELDS.split())
    identity = {"source": manifest["source"], "format": f"ImageFormat({fields})"}
    return manifest | {"source": None, "captions": None, "codec_digest": None, "version_1": identity}


def get_version_1_digest(manifest: Record, image_count: int) -> bytes | None:
    """Return the content digest of shards that began as version 1, or None for any others."""
    identity = manifest["version_1"]
    return f"({identity['source']!r}, {identity['format']}, {image_count})".encode() if identity else None
