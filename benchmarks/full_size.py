"""A full-size SiT with random weights through the command line: import, one K = 8 update, and a sample.

Prints each command's time and peak memory. It fetches the Stable Diffusion VAE; XL needs 20 GB of disk.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import tyro
from matplotlib.cbook import get_sample_data
from PIL import Image

from wtaflow.backbones.sit import SIZES, SiT, SiTConfig
from wtaflow.checkpoints.original.key_maps import get_original_shapes


def write_checkpoint(size: str, path: Path) -> None:
    with torch.device("meta"):
        shapes = get_original_shapes(SiT(SiTConfig(**SIZES[size])))
    torch.manual_seed(0)
    torch.save({name: torch.randn(shape).mul_(0.01) for name, shape in shapes.items()}, path)


def time_command(line: str, directory: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "wtaflow", *line.split()], cwd=directory)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"wtaflow {line} failed")
    print(
        f"wtaflow {line}: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 2**20:.1f} GiB",
        flush=True,
    )


def main(size: str = "XL") -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint(size, Path(directory, "original.pt"))
        Path(directory, "photos/0").mkdir(parents=True)
        Image.open(get_sample_data("grace_hopper.jpg")).save(Path(directory, "photos/0/hopper.png"))
        time_command("import original.pt --family sit --out model", directory)
        time_command("train --init model --data photos --out run --steps 1 --batch-size 1", directory)
        time_command("sample run --out sample.png --count 1 --steps 4 --code-scale -1.25", directory)
        print(Path(directory, "run/log.jsonl").read_text(), Image.open(Path(directory, "sample.png")).size)


if __name__ == "__main__":
    tyro.cli(main)
