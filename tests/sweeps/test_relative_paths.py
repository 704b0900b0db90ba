"""A sweep's outputs hold no absolute path, and their commands work after the project has moved."""

import html
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import version_3 as jobs
from helpers import DATA, assert_matches
from PIL import Image

import wtaflow
from wtaflow.config import SamplingConfig
from wtaflow.migrations.sweep_table import upgrade_command
from wtaflow.storage.relative_paths import format_relative_path
from wtaflow.sweeps.command_paths import rebase_command
from wtaflow.sweeps.rows import read_rows
from wtaflow.sweeps.sample_commands import ModelSources
from wtaflow.sweeps.space_labels import label_columns, label_space

RECORDED_DIRECTORY = "/home/user/project"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("wtaflow.sweeps.reporting.save_figure", lambda *_: None)
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")
    return shutil.copytree(DATA / "version-3", tmp_path / "private project")


def read_commands(page):
    blocks = re.findall(r'<pre class="command">(.*?)</pre>', page.read_text("utf-8"))
    return [html.unescape(re.sub("</?span>", "", block)) for block in blocks]


def read_outputs(directory):
    return "".join(
        path.read_text("utf-8") for path in directory.glob("*") if path.suffix in (".csv", ".html")
    )


def run_grid_command(command, directory, run, monkeypatch):
    monkeypatch.chdir(directory)
    run(command.removeprefix("wtaflow "))
    return np.array(Image.open(shlex.split(command)[-1]))


def test_report_command_reproduces_grid_after_project_moves(project, tmp_path, run_cli, monkeypatch):
    rows = wtaflow.sweep(project / "run", jobs.IMAGES, project / "new", guide=project / "model", **jobs.SWEEP)
    wtaflow.report([project / "new", project / "improved"], project / "reports/both")
    moved = project.rename(tmp_path / "moved")
    assert "--guide ../model" in rows[-1].command
    for directory in (moved / "new", moved / "reports/both"):
        assert "private" not in read_outputs(directory) and tmp_path.name not in read_outputs(directory)
        command = read_commands(directory / "report.html")[len(rows) - 1]
        expected = Image.open(rows[-1].get_preview_path(moved / "new"))
        assert np.array_equal(run_grid_command(command, directory, run_cli, monkeypatch), expected)
    assert "post-trained · improved" in read_outputs(moved / "reports/both")


@pytest.mark.parametrize(("name", "model"), [("sweep", "../run"), ("improved", "./runs/distilled")])
def test_report_replaces_absolute_paths_of_moved_version_3_sweep(project, name, model, run_cli, monkeypatch):
    directory = (project / name).rename(project / "renamed")
    assert RECORDED_DIRECTORY in read_outputs(directory)
    rows = read_rows(directory / "sweep.csv")
    command = read_commands(wtaflow.report(directory))[-1]
    assert RECORDED_DIRECTORY not in read_outputs(directory)
    assert list(map(vars, read_rows(directory / "sweep.csv"))) == list(map(vars, rows))
    assert shlex.split(command)[2] == model
    assert run_grid_command(command, directory, run_cli, monkeypatch).std() > 0


def test_report_in_other_directory_leaves_version_3_table_unchanged(project):
    stored = (project / "sweep/sweep.csv").read_bytes()
    page = wtaflow.report(project / "sweep", project)
    assert RECORDED_DIRECTORY not in page.read_text("utf-8")
    assert read_commands(page)[-1].startswith("wtaflow sample ./run ")
    assert (project / "sweep/sweep.csv").read_bytes() == stored


def test_copied_version_3_job_uses_copied_models(project):
    table = project / "improved/sweep.csv"
    table.write_text(table.read_text().replace(f"{RECORDED_DIRECTORY}/improved/pretrained", "PLACEHOLDER"))
    table.write_text(table.read_text().replace("PLACEHOLDER", shlex.quote(str(table.parent / "pretrained"))))
    copied = shutil.copytree(table.parent, project / "copy")
    assert read_rows(copied / "sweep.csv")[0].command.startswith("wtaflow sample ./pretrained ")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("wtaflow sample /lost/net --classes /m/01", "wtaflow sample ./net --classes /m/01"),
        ("wtaflow sample org/net --guide cfg", "wtaflow sample org/net --guide cfg"),
        ("wtaflow sample demo --module /lost/n.py:f", "wtaflow sample demo --module ./n.py:f"),
        ("wtaflow.load('/lost/net', module='/lost/n.py:f')", "wtaflow.load('./net', module='./n.py:f')"),
        ("wtaflow sample 'unclosed", "wtaflow sample 'unclosed"),
    ],
)
def test_upgrade_command_changes_only_paths(tmp_path, stored, expected):
    assert upgrade_command(stored, tmp_path / "sweep.csv") == expected


@pytest.mark.parametrize("module", ["user_package/networks.py:Network", "user_package.networks:Network"])
def test_python_call_imports_module_after_project_moves(project, tmp_path, monkeypatch, module):
    (project / "user_package").mkdir()
    (project / "user_package/networks.py").write_text("from version_3 import Network\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(project)
    model = wtaflow.load("frozen", module=jobs.Network())
    command = ModelSources("frozen", "cfg", module).build_command(
        model, SamplingConfig(steps=2), 3, [], "fp32", None
    )
    command = rebase_command(command, project, project / "sweep")
    assert f"wtaflow.load('../frozen', module='../{module}')" in command
    monkeypatch.chdir(project.rename(tmp_path / "moved") / "sweep")
    samples = eval(command, {"wtaflow": wtaflow, "conditions": None})
    assert_matches(samples, jobs.draw_samples(model, steps=2))


def test_guide_module_path_is_relative_to_output_directory(project, small_model, monkeypatch):
    monkeypatch.chdir(project)
    sources = ModelSources("model", "run", "installed.networks:wide", f"{project}/make.py:narrow")
    shell, python = (
        rebase_command(
            sources.build_command(small_model, SamplingConfig(guidance=1), 3, [], "fp32", grid),
            project,
            Path("sweep"),
        )
        for grid in ("grid.png", None)
    )
    assert "--guide ../run --module installed.networks:wide --guide-module ../make.py:narrow" in shell
    assert "guide=wtaflow.load('../run', module='../make.py:narrow')" in python


def test_local_feature_space_label_omits_path_and_survives_move(project, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    transformers.ViTModel(config).save_pretrained(project / "encoder")

    def run_sweep(directory):
        options = jobs.SWEEP | {"guidances": 0, "space": [str(directory / "encoder"), "fashion"]}
        return wtaflow.sweep(directory / "model", jobs.IMAGES, directory / "new", **options)

    (row,) = run_sweep(project)
    assert row.space == "local:encoder" and "fd_local:encoder" in row.more
    assert "private" not in read_outputs(project / "new")
    table = project / "new/sweep.csv"  # As version 3 named the space.
    table.write_text(table.read_text().replace("local:encoder", str(project / "encoder")))
    monkeypatch.setattr(
        "wtaflow.sweeps.result_store.ResultStore._measure_row", lambda *_: pytest.fail("Measured again.")
    )
    assert run_sweep(project.rename(tmp_path / "moved")) == [row]
    assert "private" not in read_outputs(tmp_path / "moved/new")


def test_spaces_keep_distinct_labels():
    assert label_space("/a/dinov2@98+org/encoder") == "local:dinov2@98+org/encoder"
    assert label_columns(["fd_/a/x", "fd_/b/x", "fd_error"]) == ["fd_local:x", "fd_local:x#2", "fd_error"]


def test_relative_path_resolves_symlinks_and_omits_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    (tmp_path / "disk/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/deep")
    assert format_relative_path(tmp_path / "model", tmp_path / "link") == "../../model"
    assert format_relative_path(tmp_path / "link/model", tmp_path / "sweep") == "../link/model"
    assert format_relative_path(tmp_path / "alice/model", tmp_path / "sweep") == "~/model"
    assert format_relative_path(tmp_path / "alice/model", tmp_path / "alice/sweep") == "../model"
