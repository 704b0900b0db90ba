"""The program that each process runs in test_cluster.py. Usage: cluster_job.py SHARED OUT"""

import atexit
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy

import wtaflow
from wtaflow.data import preparation
from wtaflow.data.examples import ImageExamples
from wtaflow.objectives import matching
from wtaflow.runtime.distributed import init_distributed

# Neither the 23 images nor a batch of 7 divides evenly among 2 or 3 processes.
TRAIN_OPTIONS = {
    "selection": "exact",
    "steps": 6,
    "batch_size": 7,
    "micro_batch_size": 2,
    "clip_norm": 0.5,
    "warmup_steps": 0,
    "log_every": 2,
}
RUNTIME = {"device": "cpu", "precision": "fp32", "quiet": True}
IMPROVE_OPTIONS = {"minutes": 0.01, "calls": 2, "batch_size": 7, "learning_rate": 1e-3, **RUNTIME}
SAMPLE_OPTIONS = {"count": 13, "steps": 2, **RUNTIME}


def run_train(shared, out, **options):
    return wtaflow.train(shared / "start", shared / "images", out, **TRAIN_OPTIONS | RUNTIME | options)


def train_with_fault(shared, out, fault):
    """Apply `fault` to the data of the last process only, in the third step."""
    batch = ImageExamples.load_batch
    is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))

    def load_faulty_batch(self, rng):
        data, labels = batch(self, rng)
        is_hit = is_last and rng.start <= 20 < rng.start + rng.count and rng.start % 7
        return fault(data) if is_hit and torch.is_grad_enabled() else data, labels  # Not the health check's

    with mock.patch.object(ImageExamples, "load_batch", load_faulty_batch), suppress(KeyboardInterrupt):
        run_train(shared, out)


def send_sigterm(data):
    signal.raise_signal(signal.SIGTERM)
    return data


def main(shared, out):
    run_train(shared, out / "replicated")
    run_train(shared, out / "gmuon", optimizer="gmuon")
    run_train(shared, out / "sharded", fsdp=True)
    run_train(shared, out / "screened", selection="screened", steps=14, audit_every=3, min_gain=0)
    run_train(shared, out / "sharded-gmuon", fsdp=True, optimizer="gmuon", activation_checkpointing=True)
    for name, fsdp in (("wrapped", False), ("wrapped-sharded", True)):  # It has a tied and an unused weight.
        wtaflow.train(
            wrap_policy(trains="lora"),
            (ACTIONS, CONDITIONS),
            out / name,
            fsdp=fsdp,
            **TRAIN_OPTIONS | RUNTIME,
        )
    for name, fsdp in (("balanced", False), ("balanced-sharded", True)):
        with mock.patch.object(matching, "MAX_GROUP_SIZE", 6):  # Five groups, which no job divides evenly.
            run_train(shared, out / name, selection="balanced", pool=28, fsdp=fsdp)
    distill_options = {name: value for name, value in TRAIN_OPTIONS.items() if name != "selection"} | RUNTIME
    wtaflow.distill(shared / "start", out / "distilled", teacher_steps=3, guidance=1, **distill_options)
    train_with_fault(shared, out / "signalled", send_sigterm)
    train_with_fault(shared, out / "nan-batch", lambda data: data * torch.nan)
    for name in ("resumed", "resumed-sharded"):
        if (out / name).exists():
            run_train(shared, out / name, fsdp="sharded" in name)
    for name in ("samples.npz", "samples"):
        wtaflow.generate(shared / "start", out / name, **SAMPLE_OPTIONS)
    wtaflow.sweep(
        shared / "start",
        shared / "images",
        out / "sweep",
        code_scales=1,
        guidances=0,
        space="fashion",
        **SAMPLE_OPTIONS,
    )
    if "RANK" in os.environ:  # Its sizes follow a clock, so there is no one result to compare with.
        with (
            mock.patch("wtaflow.jobs.job.report", return_value=None),
            mock.patch("wtaflow.jobs.job_context.MIN_TEACHER_CALLS", 2),
        ):
            result = wtaflow.improve(
                wrap_policy(),
                (ACTIONS, CONDITIONS),
                out / "improved",
                reference=(ACTIONS, CONDITIONS),
                **IMPROVE_OPTIONS,
            )
        (out / f"verdicts-{os.environ['RANK']}").write_text(repr(result.findings))
    default_shard_size = preparation.SHARD_SIZE
    preparation.SHARD_SIZE = 4
    wtaflow.prepare(shared / "images", out / "shards", quiet=True)
    preparation.SHARD_SIZE = default_shard_size


if __name__ == "__main__":
    shared, out = map(Path, sys.argv[1:])
    # Registered before joining, so that it runs after leaving.
    atexit.register(lambda: (out / f"group-{world.rank}").write_text(str(world.host_group())))
    world = init_distributed()
    main(shared, out)
