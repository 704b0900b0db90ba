"""`prepare` and the loader at one size and at ten times that: time for each image, and peak memory.

Also the time to list and fingerprint a directory of many files, without the index of digests and with it.
"""

import io
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tyro
from matplotlib.cbook import get_sample_data
from PIL import Image

import wtaflow
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.examples import ImageExamples
from wtaflow.data.sources import open_images
from wtaflow.runtime.randomness import PerExampleRng


def write_photos(directory: Path, count: int, size: tuple[int, int] = (375, 500)) -> None:
    """One photograph, as a JPEG by default of ImageNet's usual size, under many names."""
    encoded = io.BytesIO()
    Image.open(get_sample_data("grace_hopper.jpg")).resize(size).save(encoded, "jpeg", quality=90)
    for index in range(count):
        (directory / str(index % 10)).mkdir(parents=True, exist_ok=True)
        (directory / str(index % 10) / f"{index}.jpg").write_bytes(encoded.getvalue())


def prepare_shards(directory: Path, side: int) -> None:
    wtaflow.prepare(directory / "photos", directory / "shards", image_size=side, quiet=True)


def read_one_epoch(directory: Path, side: int) -> None:
    shards = open_images(directory / "shards")
    examples = ImageExamples(shards, range(10), ImageFormat(size=side, channels=3, mirror=True))
    for draws in PerExampleRng(0, 0, len(shards)).split(32):
        examples.load_batch(draws)


def time_listing(files: int, side: int) -> None:
    """The files are in the system's page cache, so this measures our work and not the disk's."""
    with tempfile.TemporaryDirectory() as directory:
        write_photos(Path(directory, "photos"), files, (side * 3 // 4, side))
        size = Path(directory, "photos/0/0.jpg").stat().st_size
        time.sleep(3)  # The index does not trust a file that has only just been written.
        seconds: dict[str, list[float]] = {"cold": [], "warm": []}
        for repeat in range(3):
            os.environ["XDG_CACHE_HOME"] = str(Path(directory, f"cache-{repeat}"))
            for times in seconds.values():
                start = time.perf_counter()
                open_images(Path(directory, "photos")).compute_fingerprint()
                times.append(time.perf_counter() - start)
    best = ", ".join(f"{index} index {min(times):.2f} s" for index, times in seconds.items())
    print(f"listing {files:,} files of {size / 1000:.0f} kB: {best}")


def measure_time_and_memory(
    work: Callable[[Path, int], None], directory: Path, side: int
) -> tuple[float, float]:
    start = time.perf_counter()
    work(directory, side)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main(count: int = 2000, side: int = 256, listed_files: int = 100_000, listed_side: int = 32) -> None:
    """Pass `--count 0` to time only the listing."""
    for images in (count, 10 * count) if count else ():
        with tempfile.TemporaryDirectory() as directory:
            write_photos(Path(directory, "photos"), images)
            for work in (prepare_shards, read_one_epoch):
                with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                    seconds, peak = fresh_process.apply(
                        measure_time_and_memory, (work, Path(directory), side)
                    )
                print(f"{work.__name__:15} {images:7,} images {images / seconds:6.0f}/s, {peak:.0f} MiB")
    time_listing(listed_files, listed_side)


if __name__ == "__main__":
    tyro.cli(main)
