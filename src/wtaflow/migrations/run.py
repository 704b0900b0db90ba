"""Upgrades of run.json."""

from wtaflow.storage.records import Record


def upgrade_run_version_1(manifest: Record) -> Record:
    """Add the `defaults` and selection settings that version 1 lacks, and mark its fingerprints as old."""
    selection = {"selection": "exact", "shortlist": 1, "audit_every": 32, "min_gain": None}
    recipe = selection | manifest["recipe"]
    return manifest | {"recipe": recipe, "defaults": recipe, "fingerprint_version": 1}
