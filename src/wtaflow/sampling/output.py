"""Writing samples: a directory of PNGs, one grid, or ADM's `.npz`."""

import math
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from wtaflow.config import SamplingConfig
from wtaflow.data.directories import ImageDirectory
from wtaflow.data.images import ImageDataset
from wtaflow.data.preprocessing import to_pil_image
from wtaflow.errors import require
from wtaflow.runtime.distributed import World
from wtaflow.storage.files import require_absent, write_atomically
from wtaflow.storage.job_directory import JobFormat, check_job_directory, list_changes, open_job_directory
from wtaflow.storage.output_manifest import OutputManifest
from wtaflow.storage.records import Record, RecordFormat
from wtaflow.storage.tensor_files import write_array

MAX_GRID_PIXELS = 2**26
MAX_FILE_COUNT = 2 * 10**6
GRID_GAP = 2
SAMPLE_NAME = re.compile(r"sample-(\d{6,})(?:-class-(\d+))?\.png")
MANIFEST_NAME = "job.json"
MANIFEST_FORMAT = RecordFormat("wtaflow-sampling-job")


class SampleWriter:
    """Writes batches of samples from any number of processes, and resumes an interrupted job.

    A directory gets its PNGs directly. A grid or an `.npz` is assembled from chunks once all are written.

    Args:
        out: The grid, the `.npz` or the directory.
        manifest: All that determines the samples, including their `count` and `settings`.
        size: The side of the images, in pixels.
        labels: Each sample's class [count], if the model has classes.
        overwrite: Replace the file `out`, or the samples that wtaflow wrote in the directory `out`.
    """

    def __init__(
        self, out: Path, manifest: Record, size: int, labels: Tensor | None, overwrite: bool
    ) -> None:
        self.out = out
        self.manifest = manifest
        self.count = manifest["count"]
        self.size = size
        self.labels = labels
        self.overwrite = overwrite
        self.suffix = out.suffix.lower()
        self.is_directory = self.suffix not in (".png", ".npz")
        self.work_directory = (
            out / ".unfinished" if self.is_directory else out.with_name(f".{out.name}.unfinished")
        )
        self._outputs = OutputManifest(out, "samples")
        self._job_format = JobFormat(
            MANIFEST_NAME, MANIFEST_FORMAT, self._has_progress, supports_overwrite=True
        )
        require(
            self.suffix not in (".jpg", ".jpeg", ".webp", ".npy", ".pt"),
            f"Samples are not written as {self.suffix}. Set out to a .png, an .npz or a directory.",
        )
        require(
            not out.exists() or out.is_dir() == self.is_directory,
            f"{out} is not a {'directory' if self.is_directory else 'file'}.",
        )
        max_grid_count = MAX_GRID_PIXELS // size**2
        require(
            self.suffix != ".png" or self.count <= max_grid_count,
            f"A grid holds {max_grid_count} such images, not {self.count}. Write an .npz or a directory.",
        )
        require(
            not self.is_directory or self.count <= MAX_FILE_COUNT,
            f"A directory holds {MAX_FILE_COUNT:,} samples, not count={self.count}. Write an .npz.",
        )

    def find_missing(self, world: World) -> list[range]:
        """Return the index ranges of the samples that the job has yet to generate. No file is changed.

        Raises:
            WtaflowError: If the job would replace files that it may not.
        """
        stored = check_job_directory(self.work_directory, world, self._job_format, self._list_conflicts)
        return world.run_on_main(lambda: self._find_missing(stored))

    @contextmanager
    def open(self, world: World, missing: list[range]) -> Iterator[None]:
        """Lock the output for `write`, and assemble it on exit. `missing` is from `find_missing`."""
        with open_job_directory(self.work_directory, world, self._job_format, self._list_conflicts) as stored:
            world.run_on_main(lambda: self._start_job(stored, missing))
            yield
            world.barrier()
            world.run_on_main(self._assemble_chunks)
        world.run_on_main(lambda: shutil.rmtree(self.work_directory))  # It holds the lock file.

    def write(self, start: int, images: Tensor) -> None:
        """Store uint8 images [N, C, S, S] as the samples from index `start` on."""
        if not self.is_directory:
            write_array(images.numpy(), self.work_directory / f"{start}-{start + len(images)}.npy")
            return
        for name, pixels in zip(self._file_names[start : start + len(images)], images.numpy(), strict=True):
            to_pil_image(pixels).save(self.work_directory / name, compress_level=1)
            (self.work_directory / name).replace(self.out / name)

    def _list_changes(self, stored: Record) -> list[str]:
        # A setting that was added after the manifest was written has its default.
        stored = asdict(SamplingConfig()) | stored.get("settings", {}) | stored
        current = self.manifest | self.manifest["settings"]
        del current["settings"]
        return list_changes(stored, current)

    def _list_conflicts(self, stored: Record) -> list[str]:
        return [] if self.overwrite else self._list_changes(stored)

    def _can_resume(self, stored: Record | None) -> bool:
        return stored is not None and not self._list_changes(stored)

    def _find_missing(self, stored: Record | None) -> list[range]:
        resumes = self._can_resume(stored)
        is_started = (self.work_directory / MANIFEST_NAME).exists()
        has_files = any(not path.name.startswith(".") for path in self.out.glob("*"))
        if not self.is_directory or (has_files and not is_started):
            require_absent(self.out, overwrite=self.overwrite)
        if self.is_directory:
            self._outputs.check_writable(self._file_names, overwrite=resumes or self.overwrite)
        missing = []
        start = 0
        for finished in [*(self._list_finished() if resumes else ()), range(self.count, self.count)]:
            if start < finished.start:
                missing.append(range(start, finished.start))
            start = finished.stop
        return missing

    def _start_job(self, stored: Record | None, missing: list[range]) -> None:
        """Delete another job's samples, and write this job's manifest. The caller holds the lock."""
        require(
            self._find_missing(stored) == missing, f"Another job has just written in {self.out}. Try again."
        )
        if not self._can_resume(stored):
            if self.is_directory:
                self._outputs.remove_files()
            for path in self._list_chunks().values():
                path.unlink()
        if self.is_directory:
            self._outputs.reserve_names(self._file_names)
        self._job_format.write_manifest(self.work_directory, self.manifest)

    def _assemble_chunks(self) -> None:
        chunks = (torch.from_numpy(np.load(path)) for path in self._list_chunks().values())
        if self.suffix == ".png":
            with write_atomically(self.out) as temporary_path:
                make_grid(torch.cat(list(chunks)), self.labels).save(temporary_path)
        elif self.suffix == ".npz":
            _write_npz(self.out, chunks, (self.count, self.size, self.size, 3), self.labels)

    @cached_property
    def _file_names(self) -> list[str]:
        if self.labels is None:
            return [f"sample-{index:06d}.png" for index in range(self.count)]
        return [f"sample-{index:06d}-class-{label}.png" for index, label in enumerate(self.labels.tolist())]

    def _list_chunks(self) -> dict[range, Path]:
        paths = self.work_directory.glob("[0-9]*-*.npy")
        chunks = {range(*map(int, path.stem.split("-"))): path for path in paths}
        return dict(sorted(chunks.items(), key=lambda chunk: chunk[0].start))

    def _has_progress(self, _directory: Path) -> bool:
        return bool(self._outputs.list_files() if self.is_directory else self._list_chunks())

    def _list_finished(self) -> list[range]:
        if not self.is_directory:
            return list(self._list_chunks())
        present = set(self._outputs.list_files())
        return [range(index, index + 1) for index, name in enumerate(self._file_names) if name in present]


def parse_file_name_labels(images: ImageDataset) -> np.ndarray | None:
    """Return the classes [N] in the file names of a directory that `generate` wrote, or else None."""
    files = images.files if isinstance(images, ImageDirectory) else []
    labels = [match[2] for file in files if (match := SAMPLE_NAME.fullmatch(file)) and match[2]]
    return np.array(labels, dtype=np.int64) if len(labels) == len(images) else None


def make_grid(images: Tensor, labels: Tensor | None = None) -> Image.Image:
    """Return a roughly square grid of uint8 images [N, C, S, S].

    Given their labels [N], classes in round-robin order line up in columns.
    """
    columns = math.ceil(math.sqrt(len(images)))
    class_count = 1 if labels is None else len(labels.unique())
    if class_count <= 2 * columns:
        columns = class_count * max(1, round(columns / class_count))
    blank_count = -len(images) % columns
    cells = F.pad(images, (0, GRID_GAP, 0, GRID_GAP, 0, 0, 0, blank_count), value=255)
    grid = cells.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return to_pil_image(grid[:, :-GRID_GAP, :-GRID_GAP].numpy())


def _write_npz(out: Path, batches: Iterable[Tensor], shape: tuple[int, ...], labels: Tensor | None) -> None:
    """Stream the archive: 50,000 images of 256 pixels are 9.8 GB. ADM's evaluator needs three channels."""
    with write_atomically(out) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "|u1", "fortran_order": False, "shape": shape}
            )
            for batch in batches:
                member.write(batch.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy().tobytes())
        if labels is not None:
            with archive.open("arr_1.npy", "w") as member:
                np.save(member, labels.numpy())
