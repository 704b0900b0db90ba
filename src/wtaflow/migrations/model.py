"""Upgrades of a model directory's config.json, and what its version 1 fingerprint needs."""

from wtaflow.storage.records import Upgrade

MODEL_UPGRADES: tuple[Upgrade, ...] = (
    lambda config: config | {"codec_files": {}, "objective": ""},
    lambda config: config | {"sampling": {}},
    lambda config: config,  # Version 4 adds fields whose defaults are the behaviour of version 3.
)


class MovedPath(str):
    """The current path of a codec's part. Version 1 fingerprints depend on `stored`, its recorded path."""

    stored: str
