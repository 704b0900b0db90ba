"""Unfinished jobs of improve.json version 2 resume with the decisions that they had stored."""

import json
import shutil
from itertools import takewhile

import pytest
import version_3
from helpers import DATA

import wtaflow
from wtaflow.sweeps.rows import read_rows


@pytest.mark.parametrize(
    ("first_missing_decision", "missing_runs"),
    [
        ("updates of a trial", ["continued", "post-trained", "distilled"]),
        ("rate of post-trained", ["post-trained", "distilled"]),
        ("updates of distilled", ["distilled"]),
        ("samples of a confirmation", []),
    ],
)
def test_unfinished_version_2_job_resumes(tmp_path, first_missing_decision, missing_runs):
    directory = shutil.copytree(DATA / "version-3/improved", tmp_path / "improved")
    record = json.loads((directory / "improve.json").read_text())
    decisions = dict(takewhile(lambda item: item[0] != first_missing_decision, record["decisions"].items()))
    (directory / "improve.json").write_text(json.dumps(record | {"decisions": decisions}))
    (directory / "verdict.json").unlink()
    if "samples of a search" not in decisions:
        (directory / "sweep.csv").unlink()
    for name in ("model", *(f"runs/{run}" for run in missing_runs)):
        shutil.rmtree(directory / name)
    weights = {path: path.read_bytes() for path in directory.glob("runs/**/*.safetensors")}

    for _ in range(2):  # The second call reads the upgraded manifest.
        result = wtaflow.improve(DATA / "version-3/model", version_3.IMAGES, directory, **version_3.IMPROVE)
    assert all(path.read_bytes() == content for path, content in weights.items())
    assert len(result.findings.verdicts[0].results) == 4
    assert {row.count for row in read_rows(directory / "sweep.csv") if row.stage == "search"} == {32}
    if "trial of post-trained" in decisions:
        assert result.findings.training["post-trained"].learning_rate == decisions["trial of post-trained"][0]
