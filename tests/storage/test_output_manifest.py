"""No command replaces or deletes a file that wtaflow did not write, or anything before its checks."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DATA, has_same_weights
from matplotlib.figure import Figure
from PIL import Image

import wtaflow
from wtaflow import WtaflowError, assets
from wtaflow.data.sources import open_images
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.storage.files import write_atomically
from wtaflow.storage.output_manifest import OUTPUT_MANIFEST, OutputManifest, list_generated_figures
from wtaflow.storage.tensor_files import write_array
from wtaflow.sweeps.rows import read_rows

FAST = {"steps": 2, "precision": "fp32", "device": "cpu", "quiet": True}
GRID = {**FAST, "code_scales": 1, "guidances": 0, "count": 9, "space": "fashion"}
RUN = DATA / "version-1/run"


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


@pytest.fixture
def version_1_outputs(tmp_path):
    return shutil.copytree(DATA / "version-1/outputs", tmp_path / "version_1_outputs")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            (f"sweep demo --reference demo-reference {flag}", name)
            for flag in ("", "--overwrite")
            for name in ("frontier.png", "trajectories.pdf", "report.html", "sweep.csv", "samples")
        ),
        ("report sweep.csv --overwrite", "report.html"),
        ("toy --quick", "metrics.json"),
        ("toy --quick", "figure.png"),
        ("sample demo --overwrite", "sample-000001-class-1.png"),
        ("sample demo --overwrite", ".unfinished/notes.txt"),
        ("codes demo --overwrite", "signatures.json"),
        ("diversity none --adapter none --prompts cat --overwrite", "report.html"),
        ("demo --overwrite", "frontier.pdf"),
        ("demo --overwrite", "runs/paper/run.json"),
        *(
            ("improve demo --data demo --overwrite", name)
            for name in ("verdict.json", "improve.json", "model/config.json", "runs/continued/run.json")
        ),
        ("import demo --overwrite", "config.json"),
        ("import demo --overwrite", "model.safetensors"),
        ("adapt none --data demo", "cache/notes.txt"),
        ("rebuild-assets --overwrite", "train.npz"),
        ("rebuild-assets --overwrite", "guide/config.json"),
    ],
)
def test_foreign_file_with_output_name_refuses_job(run_cli, tmp_path, command, name):
    shutil.copy(DATA / "version-1/sweep.csv", tmp_path)
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    before = read_files(tmp_path)
    message = run_cli(f"{command} --out out", status=1)
    assert "wtaflow did not write it" in message or "holds other files" in message
    assert read_files(tmp_path) == before


def test_sweep_table_does_not_allow_replacing_foreign_report(tmp_path):
    shutil.copy(DATA / "version-1/sweep.csv", tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(WtaflowError, match=r"report\.html is in the way"):
        wtaflow.report(tmp_path)


def test_modified_output_is_not_replaced_or_removed(tmp_path):
    outputs = OutputManifest(tmp_path, "report")
    outputs.write_text("page", "ours")
    outputs.check_writable(["page"], overwrite=False, can_regenerate=True)
    with pytest.raises(WtaflowError, match="already exists"):
        OutputManifest(tmp_path, "diversity").check_writable(["page"], overwrite=False, can_regenerate=True)
    (tmp_path / "page").write_text("mine")
    with pytest.raises(WtaflowError, match="in the way"):
        outputs.write_text("page", "ours again")
    outputs.remove_files()
    assert (tmp_path / "page").read_text() == "mine"


@pytest.mark.parametrize("rename_count", range(4))
def test_write_recovers_from_interrupt_at_any_rename(small_model, tmp_path, monkeypatch, rename_count):
    def write_pages():
        for text in ("first", "second"):
            OutputManifest(tmp_path / "figures", "report").write_text("page", text)

    def replace_or_interrupt(self, target, replace=Path.replace):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return replace(self, target)

    for job in (write_pages, lambda: small_model.save(tmp_path / "model", overwrite=True)):
        remaining = iter(range(rename_count))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", replace_or_interrupt)
            job()
        job()
    assert (tmp_path / "figures/page").read_text() == "second"
    assert has_same_weights(wtaflow.load(tmp_path / "model"), small_model)


def test_manifest_path_outside_directory_is_refused(small_model, tmp_path):
    (tmp_path / "mine").write_text("mine")
    wtaflow.generate(small_model, tmp_path / "out", count=1, **FAST)
    manifest = tmp_path / "out" / OUTPUT_MANIFEST
    record = json.loads(manifest.read_text())
    record["groups"]["samples"]["../mine"] = []
    manifest.write_text(json.dumps(record))
    with pytest.raises(WtaflowError, match="damaged"):
        wtaflow.generate(small_model, tmp_path / "out", count=1, overwrite=True, **FAST)
    assert (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    ("bad_options", "expected"),
    [
        ({"device": "cuda:99"}, "cannot be used"),
        ({"code_scale": 1e9, "guidance": 1, "guide": "x"}, "no model at x"),
        ({}, "not finite"),
    ],
)
def test_refused_sampling_job_deletes_nothing(small_model, tmp_path, bad_options, expected):
    wtaflow.generate(small_model, tmp_path, count=3, **FAST)
    before = read_files(tmp_path)
    if not bad_options:  # This shows only once a batch is decoded.
        next(small_model.parameters()).data.fill_(torch.nan)
    with pytest.raises(WtaflowError, match=expected):
        wtaflow.generate(small_model, tmp_path, count=3, overwrite=True, **FAST | bad_options)
    assert read_files(tmp_path) == before and not (tmp_path / ".unfinished").exists()


def test_overwrite_keeps_foreign_files_named_like_samples(tmp_path):
    out = tmp_path / "samples"
    user_files = ["sample-000007-class-1.png", "sample-20240105.png"]
    wtaflow.generate(RUN, out, count=4, **FAST)
    for name in user_files:
        (out / name).write_text("mine")
    wtaflow.generate(RUN, out, count=1, overwrite=True, **FAST)
    assert sorted(path.name for path in out.glob("*.png")) == ["sample-000000-class-0.png", *user_files]


def test_sweep_in_reference_directory_excludes_its_figures(image_directory):
    first = wtaflow.sweep(RUN, image_directory, image_directory, **GRID)
    assert (
        "frontier.png" in list_generated_figures(image_directory) and len(open_images(image_directory)) == 21
    )
    assert (
        wtaflow.sweep(RUN, image_directory, image_directory, **GRID)
        == first
        == read_rows(image_directory / "sweep.csv")
    )


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("delimiter", ",;")
def test_sweep_resume_preserves_user_columns(small_model, images, tmp_path, delimiter):
    def read_cells():
        with table.open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))

    table = tmp_path / "sweep.csv"
    options = GRID | {"guidances": (0, 1, 2)}
    wtaflow.sweep(small_model, images, tmp_path, **options)
    added = [
        ["Job ID", "", "Cost €"],
        ["007", " a; b", "1,200"],
        ["1e5", '"q"\nr', "=A2*2"],
        ["-", "'x", "5%"],
    ]
    lines = [[cells[0], *line, *cells[1:]] for cells, line in zip(added, read_cells(), strict=True)]
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["My title"], *lines])
    rows = wtaflow.sweep(small_model, images, tmp_path, **options | {"guidances": (0, 1, 2, 3)})
    title, *now, new = read_cells()
    assert (title, now) == (["My title"], lines)
    assert [new[0], *new[-2:]] == ["", "", ""] and read_rows(table) == rows


@pytest.mark.usefixtures("no_report")
def test_sweep_overwrite_deletes_previews_only_after_first_measurement(
    tmp_path, image_directory, monkeypatch
):
    out = tmp_path / "sweep"
    wtaflow.sweep(RUN, image_directory, out, **GRID)
    (out / "samples/mine.png").write_text("mine")
    before = read_files(out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ModelEvaluator, "measure_point", lambda *_: 1 / 0)
        wtaflow.sweep(RUN, image_directory, out, overwrite=True, **GRID)
    assert before.items() <= read_files(out).items()
    rows = wtaflow.sweep(RUN, image_directory, out, overwrite=True, **GRID | {"seed": 1})
    assert read_rows(out / "sweep.csv") == rows
    assert set((out / "samples").iterdir()) == {
        out / "samples/mine.png",
        *(row.get_preview_path(out) for row in rows),
    }


def test_version_1_sweep_resumes_without_measuring_and_keeps_old_report(
    version_1_outputs, image_directory, monkeypatch
):
    out = version_1_outputs / "sweep"
    before = read_rows(out / "sweep.csv")
    monkeypatch.setattr(ModelEvaluator, "measure_point", None)
    expected = {path.name: path.read_bytes() for path in out.glob("*.*") if path.suffix != ".csv"}
    rows = wtaflow.sweep(RUN, image_directory, out, **GRID)
    assert {path.name: path.read_bytes() for path in (out / "previous-report").iterdir()} == expected
    assert [row.fd for row in rows] == [row.fd for row in before] and read_rows(out / "sweep.csv") == rows
    assert {row.get_preview_path(out) for row in rows} == set((out / "samples").iterdir())
    assert (out / "report.html").read_text(encoding="utf-8").count("data:image/webp") == 2
    assert wtaflow.best_setting(out, RUN)["code_scale"] == 1


def test_version_1_sweep_is_reported_in_place(version_1_outputs):
    out = version_1_outputs / "sweep"
    (out / "frontier.png").write_text("edited")
    assert wtaflow.report(out).exists()
    assert (out / "previous-report/frontier.png").read_text() == "edited"


def test_embedded_assets_can_be_rebuilt_in_place(run_cli):
    assert "is missing" in run_cli(
        f"rebuild-assets --source none --out '{assets.DIRECTORY}' --overwrite", status=1
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, np.zeros(10**5)),
        lambda file: np.savez_compressed(file, np.zeros(10)),
        lambda file: Image.new("L", (9, 9)).save(file, "png"),
        lambda file: Figure().savefig(file, format="png"),
        lambda file: Figure().savefig(file, format="pdf"),
    ],
)
def test_full_disk_raises_os_error_and_keeps_previous_file(tmp_path, write):
    (tmp_path / "file").write_text("earlier")
    with (
        pytest.raises(OSError, match="No space left on device"),
        write_atomically(tmp_path / "file"),
        Path("/dev/full").open("wb") as full,
    ):
        write(full)
    assert read_files(tmp_path) == {tmp_path / "file": b"earlier"}


def test_safetensors_write_failure_raises_os_error(small_model, tmp_path, monkeypatch):
    def raise_full_disk(*_):
        raise wtaflow.storage.tensor_files.SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("wtaflow.storage.tensor_files.save_file", raise_full_disk)
    with pytest.raises(OSError, match=r"model\.safetensors cannot be written: .*No space left on device"):
        small_model.save(tmp_path)
    assert not read_files(tmp_path)


@pytest.mark.parametrize("array", [np.empty(0), np.arange(24).reshape(2, 3, 4).T, np.empty((0, 3), np.uint8)])
def test_write_array_round_trips(tmp_path, array):
    write_array(array, tmp_path / "array.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "array.npy"), array, strict=True)
