"""The rows of a sweep directory. Each point is written when it is measured, and is never measured twice."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from wtaflow.config import SamplingConfig
from wtaflow.errors import WtaflowError, require
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.evaluation.scoring import Scorer
from wtaflow.migrations.sweep_fingerprints import upgrade_table
from wtaflow.migrations.sweep_report import archive_unlisted_report
from wtaflow.storage.output_manifest import OutputManifest, describe_foreign_file
from wtaflow.sweeps.command_paths import rebase_command
from wtaflow.sweeps.named_model import NamedModel
from wtaflow.sweeps.reporting import REPORT_FILES, get_report_outputs
from wtaflow.sweeps.rows import (
    PREVIEW_DIRECTORY_NAME,
    SWEEP_FILE_NAME,
    Row,
    is_sweep_table,
    read_rows,
    update_table,
    write_rows,
)
from wtaflow.sweeps.space_labels import label_columns, label_space


def check_sweep_directory(directory: Path, overwrite: bool) -> None:
    """Raise a WtaflowError if a sweep in `directory` would replace a file that it may not replace."""
    table_path = directory / SWEEP_FILE_NAME
    require(not table_path.exists() or is_sweep_table(table_path), describe_foreign_file(table_path))
    require(
        not (directory / PREVIEW_DIRECTORY_NAME).is_file(),
        describe_foreign_file(directory / PREVIEW_DIRECTORY_NAME),
    )
    archive_unlisted_report(directory, REPORT_FILES)
    get_report_outputs(directory).check_writable(
        REPORT_FILES, overwrite=overwrite, can_regenerate=table_path.exists()
    )


class ResultStore:
    """Measures points, with a directory's sweep.csv as the cache. The caller holds the directory's lock.

    Args:
        directory: The sweep's output directory.
        scorer: Scores the points that have no row yet.
        measured_models: The models that will be measured.
        overwrite: Discard the stored rows and their previews once the first new point has been measured.
        advance: The progress callback, which counts samples × steps.

    Attributes:
        rows: Every row of sweep.csv.
        used_rows: The rows that `measure_point` has returned.
    """

    def __init__(
        self,
        directory: Path,
        scorer: Scorer,
        measured_models: Sequence[ModelEvaluator],
        *,
        overwrite: bool = False,
        advance: Callable[..., None] = lambda *_: None,
    ) -> None:
        self.directory = directory
        self.scorer = scorer
        self._advance = advance
        self._table_path = directory / SWEEP_FILE_NAME
        self._previews = OutputManifest(directory, "previews")
        self._is_overwrite_pending = overwrite
        digests = "".join(
            space.compute_local_digest() for space in scorer.spaces if space.name in scorer.fd_space_names
        )
        self._space_weights = digests and f"e{hashlib.sha256(digests.encode()).hexdigest()[:16]}"
        self._metric_id = measured_models[-1].compute_metric_id(scorer)

        def read_stored_rows() -> list[Row]:
            if overwrite or not self._table_path.exists():
                return []
            upgrade_table(self._table_path, scorer, measured_models, self._space_weights)
            return read_rows(self._table_path)

        self.rows = scorer.world.run_on_main(read_stored_rows)
        self.used_rows: list[Row] = []

    def measure_point(self, model: NamedModel, point: SamplingConfig, count: int, stage: str) -> Row:
        """Return the row of `model` at `point` with `count` samples. It is measured only if not stored."""
        unmeasured = Row(
            model=model.name,
            count=count,
            fd=0,
            precision=0,
            recall=0,
            space=label_space(self.scorer.name),
            space_weights=self._space_weights,
            reference=self.scorer.fingerprint,
            stage=stage,
            objective=model.measured.model.objective,
            metric=self.scorer.metric,
            metric_id=self._metric_id,
            **model.measured.describe_point(point),
        )
        self._advance(
            0, f"{model.name}, {point.steps} steps, λ = {point.code_scale:g}, γ = {point.guidance:g}"
        )
        row = next((stored for stored in self.rows if stored.get_key() == unmeasured.get_key()), None)
        command = self._build_command(model, point, row or unmeasured)
        if row is None:
            row = self._measure_row(replace(unmeasured, command=command), model.measured, point)
        else:
            self._advance(count * point.steps)
            if row.command not in ("", command):  # The model has moved since the row was stored.
                row = self._update_command(row, command)
        if row not in self.used_rows:
            self.used_rows.append(row)
        return row

    def _build_command(self, model: NamedModel, point: SamplingConfig, row: Row) -> str:
        measured = model.measured
        preview_name = row.get_preview_path(self.directory).name if measured.preview_count else None
        count = min(row.count, measured.preview_count or row.count)
        classes = measured.find_classes_argument(point, count) if preview_name else []
        command = model.sources.build_command(
            measured.model, point, count, classes, row.numerics, preview_name
        )
        return rebase_command(command, Path.cwd(), self.directory)

    def _update_command(self, row: Row, command: str) -> Row:
        updated = replace(row, command=command)
        self.rows[self.rows.index(row)] = updated
        if self.scorer.world.is_main:
            update_table(self._table_path, lambda stored: updated if stored == row else stored)
        return updated

    def _measure_row(self, unmeasured: Row, measured: ModelEvaluator, point: SamplingConfig) -> Row:
        scores, preview = measured.measure_point(
            point, unmeasured.count, self.scorer, lambda count: self._advance(count * point.steps)
        )
        if scores.precision is None or scores.recall is None:
            raise WtaflowError("A frontier needs recall, which needs a reference with images.")
        row = replace(
            unmeasured.with_preview_id(),
            fd=scores.fd,
            precision=scores.precision,
            recall=scores.recall,
            more=dict(zip(label_columns(scores.more), scores.more.values(), strict=True)),
        )
        self.rows.append(row)
        if self.scorer.world.is_main:
            self._write_row(row, preview)
        return row

    def _write_row(self, row: Row, preview: Image.Image | None) -> None:
        if self._is_overwrite_pending:
            self._previews.remove_files()
        if preview is not None:
            with self._previews.write_file(
                f"{PREVIEW_DIRECTORY_NAME}/{row.get_preview_path(self.directory).name}"
            ) as temporary_path:
                preview.save(temporary_path)
        if self._is_overwrite_pending or not self._table_path.exists():
            write_rows(self._table_path, self.rows)
        else:  # The table is read again, because the user may have edited it during the sweep.
            update_table(self._table_path, added=[row])
        self._is_overwrite_pending = False
