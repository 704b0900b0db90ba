"""Writing samples to files, and resuming a job."""

import json

import numpy as np
import pytest
import torch
from helpers import randomize_weights
from PIL import Image

import wtaflow
from wtaflow import WtaflowError
from wtaflow.data.sources import open_images
from wtaflow.sampling.output import SampleWriter

FAST_OPTIONS = {"steps": 2, "precision": "fp32", "device": "cpu", "quiet": True}


def test_pngs_npz_and_grid_hold_the_same_images(small_model, tmp_path):
    for name in ("pngs", "all.npz", "grid.PNG"):
        wtaflow.generate(small_model, tmp_path / name, count=7, micro_batch_size=3, **FAST_OPTIONS)
    expected = wtaflow.sample(small_model, count=7, steps=2, precision="fp32", batch_size=3)[:, 0].numpy()
    assert np.array_equal([Image.open(path) for path in sorted((tmp_path / "pngs").glob("*.png"))], expected)
    with np.load(tmp_path / "all.npz") as archive:
        assert archive["arr_0"].dtype == np.uint8
        assert np.array_equal(archive["arr_0"], expected[..., None].repeat(3, axis=-1))
        assert archive["arr_1"].tolist() == [0, 1, 2, 0, 1, 2, 0]
    grid = np.asarray(Image.open(tmp_path / "grid.PNG"))
    assert grid.shape == (28, 28) and np.array_equal(grid[10:18, 20:28], expected[5])


def test_classes_are_selected_by_name_or_index(small_model, tmp_path):
    wtaflow.generate(small_model, tmp_path / "some.npz", count=3, classes=["Owl", "1"], **FAST_OPTIONS)
    assert np.load(tmp_path / "some.npz")["arr_1"].tolist() == [2, 1, 2]
    with pytest.raises(WtaflowError, match=r"no class 'fox'.*'cat', 'dog', 'owl'"):
        wtaflow.generate(small_model, tmp_path / "none.npz", classes=["fox"], **FAST_OPTIONS)


def test_overwrite_is_required_and_removes_only_earlier_samples(small_model, tmp_path):
    wtaflow.generate(small_model, tmp_path, count=5, **FAST_OPTIONS)
    (tmp_path / "mine.png").write_bytes(b"mine")
    with pytest.raises(WtaflowError, match="already exists"):
        wtaflow.generate(small_model, tmp_path, count=1, **FAST_OPTIONS)
    wtaflow.generate(small_model, tmp_path, count=1, overwrite=True, **FAST_OPTIONS)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["mine.png", "sample-000000-class-0.png"]


def test_failed_job_leaves_no_partial_file(small_model, tmp_path):
    with pytest.raises(WtaflowError, match="not finite"):
        wtaflow.generate(randomize_weights(small_model, deviation=1e30), tmp_path / "bad.npz", **FAST_OPTIONS)
    assert not (tmp_path / "bad.npz").exists()


@pytest.mark.parametrize("name", ["all.npz", "pngs"])
def test_lock_rejects_concurrent_sampling_job(small_model, tmp_path, monkeypatch, name):
    write = SampleWriter.write

    def write_and_start_second_job(self, start, images):
        write(self, start, images)
        with pytest.raises(WtaflowError, match="Another job"):
            wtaflow.generate(small_model, tmp_path / name, count=6, seed=1, overwrite=True, **FAST_OPTIONS)

    monkeypatch.setattr(SampleWriter, "write", write_and_start_second_job)
    wtaflow.generate(small_model, tmp_path / name, count=6, micro_batch_size=3, **FAST_OPTIONS)
    expected = wtaflow.sample(small_model, count=6, steps=2, precision="fp32", batch_size=3)
    assert torch.equal(
        open_images(tmp_path / name).read_batch(np.arange(6), small_model.image_format), expected
    )


def test_interrupted_sampling_job_resumes(small_model, tmp_path, monkeypatch):
    expected = wtaflow.sample(small_model, count=9, steps=2, precision="fp32", batch_size=3)
    write = SampleWriter.write
    starts = []

    def interrupt_third_write(self, start, images):
        starts.append(start)
        if len(starts) % 4 == 3:
            raise KeyboardInterrupt
        write(self, start, images)

    monkeypatch.setattr(SampleWriter, "write", interrupt_third_write)
    for name in ("all.npz", "pngs"):
        with pytest.raises(KeyboardInterrupt):
            wtaflow.generate(small_model, tmp_path / name, count=9, micro_batch_size=3, **FAST_OPTIONS)
        with pytest.raises(WtaflowError, match="differs in its seed"):
            wtaflow.generate(small_model, tmp_path / name, count=9, seed=1, **FAST_OPTIONS)
        wtaflow.generate(small_model, tmp_path / name, count=9, **FAST_OPTIONS)
        assert torch.equal(
            open_images(tmp_path / name).read_batch(np.arange(9), small_model.image_format), expected
        )
    assert starts == [0, 3, 6, 6] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.npz", "pngs"]


@pytest.mark.parametrize(("seed", "expected_starts"), [(0, [3]), (1, [0, 3])])
def test_overwrite_restarts_only_if_settings_differ(
    small_model, tmp_path, monkeypatch, seed, expected_starts
):
    write = SampleWriter.write
    options = {"count": 6, "micro_batch_size": 3, **FAST_OPTIONS}

    def write_and_interrupt(self, start, images):
        write(self, start, images)
        raise KeyboardInterrupt

    monkeypatch.setattr(SampleWriter, "write", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        wtaflow.generate(small_model, tmp_path, **options)

    manifest_path = tmp_path / ".unfinished/job.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["settings"]["first_time"]  # As written by a release that lacked this setting.
    manifest_path.write_text(json.dumps(manifest))
    starts = []

    def record_write(self, start, images):
        starts.append(start)
        write(self, start, images)

    monkeypatch.setattr(SampleWriter, "write", record_write)
    wtaflow.generate(small_model, tmp_path, seed=seed, overwrite=True, **options)
    assert starts == expected_starts
    assert len(list(tmp_path.glob("*.png"))) == 6
