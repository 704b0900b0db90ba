"""Every number that a user gives has a type and a range, and an invalid one fails at once."""

import math
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import wtaflow
from wtaflow import WtaflowError, config

GROUPS = [
    group for group in vars(config).values() if isinstance(group, type) and issubclass(group, config.Settings)
]
NUMERIC_SETTINGS = [
    (group, setting)
    for group in GROUPS
    for setting in fields(group)
    if any(name in str(setting.type).replace("typing", "") for name in ("int", "float"))
    and "Literal" not in str(setting.type)
]
TRAIN = "train --init demo --data demo"
SWEEP = "sweep demo --reference demo-reference"
INVALID_COMMANDS = [
    *(
        f"{command} --count {count}"
        for command in (
            "sample demo",
            SWEEP,
            "evaluate demo --reference demo-reference",
            "diversity none --adapter none --prompts cat",
        )
        for count in (-5, 10**12)
    ),
    *(f"{command} --steps {10**12}" for command in ("sample demo", "codes demo", SWEEP, TRAIN)),
    f"codes demo --codes {10**12}",
    "codes demo --codes 60000 --noises 60000",
    f"{TRAIN} --candidates {10**7}",
    f"{TRAIN} --batch-size {10**9}",
    f"{TRAIN} --batch-size {10**6} --candidates 60000",
    f"{TRAIN} --epochs 1e308",
    f"{TRAIN} --learning-rate 1e308",
    "train --init scratch --data demo --scratch.image-size 8192",
    "train --init scratch --data demo --scratch.width 12288 --scratch.depth 1000",
    "diversity none --adapter none --prompts cat --image-size 100000",
    "toy --seed -1",
    "demo --seed -1",
    "rebuild-assets --length 1e308",
]
MEMORY_LIMITED_SCRIPT = """
import resource, sys
import wtaflow.training.job
from wtaflow.cli import main
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, used_bytes + 2**30))
sys.exit(any([main([*line.split(), "--out", "out"]) != 1 for line in sys.argv[1:]]))
"""


@pytest.mark.parametrize(
    "value", [10**400, 1e308, -(10**12), math.nan, math.inf, "3", True, 2j, object()], ids=type
)
def test_invalid_number_error_names_the_setting(value):
    assert len(NUMERIC_SETTINGS) > 70
    for group, setting in NUMERIC_SETTINGS:
        with pytest.raises(WtaflowError, match=f"^{setting.name} "):
            group(**{setting.name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 2.0},
        {"steps": None},
        {"guidance_window": (0.5,)},
        {"resample_codes": "no"},
        {"solver": ["sde"]},
    ],
)
def test_wrong_type_is_rejected(options):
    with pytest.raises(WtaflowError, match=next(iter(options))):
        config.SamplingConfig(**options)


def test_numpy_and_torch_values_convert_to_python_types():
    grid = config.GridConfig(
        steps=np.int64(4), code_scales=torch.tensor([0, 0.5]), guidances=np.arange(2), seed=np.uint8(3)
    )
    assert repr(grid) == repr(config.GridConfig(steps=(4,), code_scales=(0.0, 0.5), guidances=(0, 1), seed=3))
    assert config.RuntimeConfig(device=torch.device("cpu")).device == "cpu"
    assert config.Recipe(steps=1, rate_changes=[[5, 0.1]]).rate_changes == ((5, 0.1),)


@pytest.mark.parametrize("count", [0, 2.5, "3", 10**12])
def test_invalid_count_writes_nothing(small_model, tmp_path, count):
    with pytest.raises(WtaflowError, match="count must be"):
        wtaflow.generate(small_model, tmp_path / "out", count=count)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's RLIMIT_AS and /proc")
def test_out_of_range_flags_fail_within_memory_limit(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *INVALID_COMMANDS],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    errors = [line for line in result.stderr.splitlines() if line.startswith("wtaflow: ")]
    assert result.returncode == 0 and len(errors) == len(INVALID_COMMANDS), result.stderr
    assert all(" must be at " in line for line in errors), result.stderr
    assert not list(tmp_path.iterdir())
