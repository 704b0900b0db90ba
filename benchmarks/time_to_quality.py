"""How soon the default reaches the quality of the paper's objective, against the tuned peer's time for that.

The goal is the 4-step FD of 1,000 exact updates of the embedded model, unguided and at the best of a few
guided points. The default's time is that of a whole `train` call; the peer's is of its updates alone.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
import tyro
from peer import Peer, PeerTrainer
from subjects import CachedLatents
from timing import DEVICE, measure_seconds

import wtaflow
from wtaflow.config.recipes import SMALL
from wtaflow.runtime.precision import allow_tf32, has_native_bfloat16
from wtaflow.runtime.randomness import PerExampleRng

TIMED_STEPS = 50
GUIDED = [{"guidance": guidance, "code_scale": scale} for guidance in (1.0, 2.0) for scale in (0.5, 1.0)]


def measure_peer_seconds() -> float:
    backbone = wtaflow.load("demo").backbone
    trainer = PeerTrainer(Peer(backbone.config, True, has_native_bfloat16(DEVICE)).to(DEVICE), True)
    batch = CachedLatents(backbone).load_batch(PerExampleRng(0, 0, SMALL.batch_size, DEVICE))
    update = partial(trainer.train_step, *batch, SMALL.candidates)
    with allow_tf32(DEVICE):
        update()  # Compiles
        return measure_seconds(lambda: [update() for _ in range(TIMED_STEPS)]) * 1000 / TIMED_STEPS


def evaluate_run(run: Path, space: str, count: int) -> torch.Tensor:
    """The FD without guidance, and the best with it."""
    options = {"space": space, "count": count, "steps": 4, "guide": "demo-guide", "quiet": True}
    unguided, *guided = (wtaflow.evaluate(run, "demo-reference", **options, **at).fd for at in [{}, *GUIDED])
    return torch.tensor([unguided, min(guided)])


def main(updates: tuple[int, ...] = (125, 250, 500, 1000), space: str = "fashion", count: int = 2000) -> None:
    """Try each number of `updates` of the default in turn, until one reaches the goal in this `space`."""
    peer = measure_peer_seconds()
    print(f"| Training | Seconds | × sooner than the peer | FD | Guided FD |\n{'|---' * 5}|")
    print(f"| Tuned peer, 1,000 updates | {peer:.1f} | 1 | | |", flush=True)
    with tempfile.TemporaryDirectory() as directory:

        def train_and_evaluate(name: str, **settings: object) -> torch.Tensor:
            run = Path(directory, name)
            duration = measure_seconds(partial(wtaflow.train, "demo", "demo", run, quiet=True, **settings))
            unguided, guided = scores = evaluate_run(run, space, count)
            print(
                f"| {name} | {duration:.1f} | {peer / duration:.2f} | {unguided:.1f} | {guided:.1f} |",
                flush=True,
            )
            return scores

        goal = train_and_evaluate("exact, 1,000 updates", selection="exact", steps=1000, compile=True)
        for steps in updates:
            if (train_and_evaluate(f"default, {steps} updates", steps=steps) <= goal).all():
                break


if __name__ == "__main__":
    tyro.cli(main)
