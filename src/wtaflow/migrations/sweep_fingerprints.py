"""Replace the fingerprints in a version 1 sweep.csv, so that its points are not measured again.

Unlike the upgrades in `sweep_table`, this requires the models and the reference that were measured.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wtaflow.core.codec_files import get_local_parts
from wtaflow.core.model import FlowModel
from wtaflow.evaluation.base_reference import BaseReference, SampleFormat
from wtaflow.evaluation.image_reference import ImageReference
from wtaflow.evaluation.model_evaluator import ModelEvaluator, compute_weights_id
from wtaflow.evaluation.scoring import Scorer
from wtaflow.migrations.fingerprints import compute_version_1_fingerprint
from wtaflow.migrations.image_fingerprints import compute_images_fingerprint
from wtaflow.sweeps.rows import Row, has_absolute_paths, read_rows, update_table
from wtaflow.sweeps.space_labels import label_space


def upgrade_table(path: Path, scorer: Scorer, models: Sequence[ModelEvaluator], space_weights: str) -> None:
    """Rewrite the table at `path` if it has absolute paths, old fingerprints or no `space_weights`."""
    rows = read_rows(path)
    replacements = map_weights_fingerprints(model for each in models for model in (each.model, each.guide))
    if any(row.reference != scorer.fingerprint for row in rows):
        old_fingerprint = compute_reference_fingerprint(scorer.reference, models[-1].model.image_format)
        replacements[old_fingerprint] = scorer.fingerprint

    def upgrade_row(row: Row) -> Row:
        if row.space == label_space(scorer.name) and not row.space_weights:
            row = replace(row, space_weights=space_weights)
        return replace_fingerprints(row, replacements)

    if has_absolute_paths(path) or any(upgrade_row(row) != row for row in rows):
        update_table(path, upgrade_row)


def compute_reference_fingerprint(reference: BaseReference, image_format: SampleFormat) -> str:
    """Return the fingerprint that version 1 stored for `reference`."""
    if isinstance(reference, ImageReference) and reference.images is not None:
        return reference.combine_fingerprints(compute_images_fingerprint(reference.images), image_format)
    return reference.compute_fingerprint(image_format)


def map_weights_fingerprints(models: Iterable[object]) -> dict[str, str]:
    """Map each model's version 1 fingerprint to its current one. They differ only if its codec is local."""
    return {
        f"w{compute_version_1_fingerprint(model)}": compute_weights_id(model)
        for model in models
        if isinstance(model, FlowModel) and get_local_parts(model.image_format)
    }


def replace_fingerprints(row: Row, replacements: Mapping[str, str]) -> Row:
    """Return `row` with the fingerprints of its weights, guide and reference looked up in `replacements`."""
    weights, guide, reference = (
        " ".join(replacements.get(word, word) for word in text.split(" "))
        for text in (row.weights, row.guide, row.reference)
    )
    return replace(row, weights=weights, guide=guide, reference=reference)
