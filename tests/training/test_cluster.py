"""Real gloo processes under torchrun, against one process. The two-process job has two nodes."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import cluster_job
import numpy as np
import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, NULL_CONDITIONS, build_policy
from helpers import CLASSES, randomize_weights, read_log, write_image_directory

import wtaflow
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.sources import open_images
from wtaflow.sweeps.rows import read_rows
from wtaflow.sweeps.verdict import Findings

GREY = ImageFormat(size=8, channels=1)


def launch_torchrun(nodes, processes, *arguments, status=0):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        f"--nproc-per-node={processes}",
        *address,
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # The nodes share this machine's cores.
    jobs = [subprocess.Popen([*launch, f"--node-rank={node}", *arguments], env=env) for node in range(nodes)]
    with ThreadPoolExecutor(nodes) as pool:
        try:  # In the order that they end: torchrun waits minutes for a node that has failed.
            for ended in as_completed([pool.submit(job.wait) for job in jobs], timeout=300):
                assert ended.result() == status
        finally:
            for job in jobs:
                job.terminate()


@pytest.fixture(scope="module")
def single_process(tmp_path_factory):
    shared = tmp_path_factory.mktemp("cluster")
    architecture = wtaflow.Architecture(
        depth=2, width=16, num_heads=2, patch_size=4, image_size=8, channels=1
    )
    randomize_weights(wtaflow.create(architecture, CLASSES).add_codes()).save(shared / "start")
    pixels = np.random.default_rng(0).integers(0, 256, (23, 1, 8, 8), dtype=np.uint8)
    write_image_directory(shared / "images", wtaflow.ImageArray(pixels, np.arange(23) % 3, CLASSES))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        cluster_job.main(shared, shared / "1")
        yield shared / "1"


@pytest.fixture(scope="module", params=[(2, 1), (1, 3)], ids=["2 nodes", "3 processes"])
def multi_process(request, single_process):
    out = single_process.with_name(str(np.prod(request.param)))
    for name in ("resumed", "resumed-sharded"):
        shutil.copytree(single_process / "signalled", out / name)
    launch_torchrun(*request.param, cluster_job.__file__, single_process.parent, out)
    return out


def assert_same_model(first, second):
    """Compare outputs too: Adam turns rounding noise into whole steps in weights that have no effect."""
    outputs = [
        wtaflow.sample(wtaflow.load(run), count=6, steps=2, decode=False, precision="fp32")
        for run in (first, second)
    ]
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=0)
    weights = [
        {name: each for name, each in wtaflow.load(run).state_dict().items() if "qkv.bias" not in name}
        for run in (first, second)
    ]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("replicated", "replicated"),
        ("sharded", "replicated"),
        ("resumed", "replicated"),
        ("resumed-sharded", "replicated"),
        ("gmuon", "gmuon"),
        ("sharded-gmuon", "gmuon"),
        ("nan-batch", "nan-batch"),
        ("balanced", "balanced"),
        ("balanced-sharded", "balanced"),
        ("distilled", "distilled"),
    ],
)
def test_training_matches_single_process(single_process, multi_process, name, expected):
    assert_same_model(multi_process / name, single_process / expected)
    actual, reference = (read_log(run)[-1] for run in (multi_process / name, single_process / expected))
    metric = "match_gain" if "balanced" in name else "spread"
    assert (actual["step"], actual[metric]) == (6, pytest.approx(reference[metric], rel=1e-3))


@pytest.mark.parametrize("name", ["wrapped", "wrapped-sharded"])
def test_wrapped_module_matches_single_process(single_process, multi_process, name):
    actual, reference = (
        wtaflow.load(run, module=build_policy(), null=NULL_CONDITIONS)
        for run in (multi_process / name, single_process / "wrapped")
    )
    torch.testing.assert_close(actual.get_stored_weights(), reference.get_stored_weights(), atol=2e-5, rtol=0)


def test_improve_returns_same_verdict_on_every_rank(multi_process):
    findings = Findings.read_json(multi_process / "improved")
    assert {path.read_text() for path in multi_process.glob("verdicts-*")} == {repr(findings)}
    winner = wtaflow.load(multi_process / "improved/model", module=build_policy(), null=NULL_CONDITIONS)
    (verdict,) = findings.verdicts
    reevaluated = wtaflow.evaluate(winner, (ACTIONS, CONDITIONS), count=64, seed=1, **cluster_job.RUNTIME)
    assert reevaluated.score == pytest.approx(verdict.results[verdict.best].score, rel=1e-4)


def test_screened_selection_matches_single_process(single_process, multi_process):
    actual, reference = (read_log(each / "screened")[-1] for each in (multi_process, single_process))
    assert actual["fell_back"] == reference["fell_back"] == 0
    assert actual["gain_kept"] == pytest.approx(reference["gain_kept"], abs=1e-3)
    assert actual["loss"] == pytest.approx(reference["loss"], rel=1e-4)


def test_assert_same_model_detects_different_weights(single_process):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_model(single_process / "nan-batch", single_process / "replicated")


def test_signal_or_nan_on_one_rank_reaches_all_ranks(multi_process):
    assert RunDirectory(multi_process / "signalled").list_saved_steps() == [3]
    assert sum(line["skipped"] for line in read_log(multi_process / "nan-batch")) == 1


FAILING_JOB = """
import pathlib, sys, time, wtaflow
import torch.distributed as dist
from wtaflow.runtime.distributed import init_distributed

world = init_distributed()
destroy = dist.destroy_process_group
# As NCCL's does, while another process is in a collective.
dist.destroy_process_group = lambda group: time.sleep(600) if group is dist.group.WORLD else destroy(group)
world.barrier()
if world.is_main:
    time.sleep(600)
if sys.argv[1] == "raises":
    raise RuntimeError(f"Rank {world.rank} is out of memory")
try:
    wtaflow.train("demo", "no such data", pathlib.Path(__file__).with_name("run"))
except wtaflow.WtaflowError as error:
    sys.exit(f"Rank {world.rank} was refused: {error}")
"""


@pytest.mark.parametrize(
    ("failure_mode", "expected"),
    [("raises", "Rank 1 is out of memory"), ("exits", "Rank 1 was refused: There are no images")],
)
def test_failing_rank_exits_without_waiting_for_other_ranks(tmp_path, capfd, failure_mode, expected):
    (tmp_path / "job.py").write_text(FAILING_JOB)
    launch_torchrun(1, 2, tmp_path / "job.py", failure_mode, status=1)
    assert expected in capfd.readouterr().err


SLOW_JOB = """
import datetime, pathlib, time, torch, wtaflow
import torch.distributed as dist
from wtaflow.runtime import distributed
from wtaflow.training.monitor import Monitor

architecture = wtaflow.Architecture(depth=1, width=4, num_heads=1, patch_size=4, image_size=8, channels=1)
model = wtaflow.create(architecture, ["cat"])
images = wtaflow.ImageArray(torch.zeros(8, 1, 8, 8, dtype=torch.uint8), [0] * 8, ["cat"])
world = distributed.init_distributed()
default_timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
assert default_timeout == datetime.timedelta(minutes=10)

def preview_slowly(monitor, step, ema):
    time.sleep(4)

def preview_with_short_timeout(monitor, step, ema, save_preview=Monitor.save_preview):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    save_preview(monitor, step, ema)
    dist.barrier()  # Simulates the next gradient all-reduce.
    dist.distributed_c10d._set_pg_timeout(default_timeout)

Monitor._write_preview = preview_slowly
Monitor.save_preview = preview_with_short_timeout
out = pathlib.Path(__file__).with_name("run")
wtaflow.train(model, images, out, steps=1, batch_size=4, preview_every=1, device="cpu", quiet=True)
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
if world.is_main:
    time.sleep(600)
print("Rank 1 has waited for the preview", flush=True)
dist.all_reduce(torch.zeros(1))
"""


def test_hung_rank_times_out_but_slow_preview_does_not(tmp_path, capfd):
    (tmp_path / "job.py").write_text(SLOW_JOB)
    launch_torchrun(1, 2, tmp_path / "job.py", status=1)
    output = capfd.readouterr()
    assert "Rank 1 has waited for the preview" in output.out, output.err
    assert "Timed out waiting 2000ms" in output.err


def test_host_group_is_destroyed_before_shutdown(multi_process):
    """Its thread would abort a job that had done all its work."""
    assert [path.read_text() for path in multi_process.glob("group-*")] == ["None"] * int(multi_process.name)


@pytest.mark.parametrize(("name", "count"), [("samples.npz", 13), ("samples", 13), ("shards", 23)])
def test_distributed_outputs_match_single_process(single_process, multi_process, name, count):
    actual, reference = (open_images(out / name) for out in (multi_process, single_process))
    assert len(actual) == len(reference) == count
    pixels = [each.read_batch(np.arange(count), GREY).int() for each in (actual, reference)]
    assert (pixels[0] - pixels[1]).abs().max() <= 1 and len(pixels[0].unique(dim=0)) == count


def test_distributed_sweep_matches_single_process(single_process, multi_process):
    (actual,), (reference,) = (read_rows(out / "sweep/sweep.csv") for out in (multi_process, single_process))
    assert actual.get_key() == reference.get_key() and actual.fd == pytest.approx(reference.fd, rel=1e-3)
