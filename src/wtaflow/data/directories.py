"""Image files in a directory."""

import logging
import posixpath
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from PIL import Image

from wtaflow.checkpoints.run_directory import RUN_FORMAT, RunDirectory
from wtaflow.data.annotations import Classes, encode_class_names
from wtaflow.data.images import ImageDataset
from wtaflow.data.preprocessing import open_image
from wtaflow.errors import require
from wtaflow.storage.csv_files import read_text
from wtaflow.storage.digests import compute_files_digest
from wtaflow.storage.directory_walk import walk_directory
from wtaflow.storage.output_manifest import list_generated_figures

IMAGE_SUFFIXES = set(".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
UNSUPPORTED_SUFFIXES = ".arw .cr2 .dcm .dng .exr .heic .heif .jp2 .jxl .nef .pbm .tga".split()  # noqa: SIM905
"""Image formats that are skipped with a warning."""
METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
UNFINISHED = ".unfinished"
"""A directory of samples has this subdirectory until its last image is written."""

log = logging.getLogger(__name__)


def scan_directory(directory: Path) -> tuple[list[str], list[str]]:
    """Return the image files and the metadata files at any depth, as sorted paths relative to `directory`.

    Hidden files and wtaflow's own figures and run directories are skipped.

    Raises:
        WtaflowError: If `directory` or a subdirectory holds the samples of an unfinished job.
    """
    images: list[str] = []
    metadata_files: list[str] = []
    unsupported: list[str] = []
    figures: set[str] = set()
    for prefix, subdirectories, names in walk_directory(directory):
        parent = directory / prefix
        require(
            not (parent / UNFINISHED).is_dir(),
            f"{parent} is not finished: the job that samples into it was stopped, or is still running. "
            "Run its wtaflow sample again.",
        )
        figures |= {prefix + name for name in list_generated_figures(parent)}
        subdirectories[:] = [
            name
            for name in subdirectories
            if prefix + name not in figures
            and not RUN_FORMAT.is_format_of(RunDirectory(parent / name).manifest)
        ]
        for name in names:
            suffix = name[name.rfind(".") :].lower()
            if suffix in IMAGE_SUFFIXES:
                images.append(prefix + name)
            elif name.lower() in METADATA_NAMES:
                metadata_files.append(prefix + name)
            elif suffix in UNSUPPORTED_SUFFIXES:
                unsupported.append(prefix + name)
            elif "." not in name and not (parent / name).exists():  # It may have been a class directory.
                log.warning("%s is a broken symbolic link, and is skipped.", parent / name)
    if unsupported:
        log.warning(
            "%s has %d images in unsupported formats, such as '%s'. Convert them to PNG or JPEG.",
            *(directory, len(unsupported), min(unsupported)),
        )
    return sorted(file for file in images if file not in figures), sorted(metadata_files)


class ImageFiles(ImageDataset):
    """The images in `files`, which are paths relative to `root`."""

    def __init__(self, name: str, root: Path, files: Sequence[str], classes: Classes) -> None:
        require(files, f"There are no images in {name}.")
        super().__init__(name, *classes)
        self.root = root
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def load_image(self, index: int) -> Image.Image:
        return open_image(self.root / self.files[index])

    def compute_digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        return compute_files_digest(self.root, self.files).encode()


class ImageDirectory(ImageFiles):
    """The image files of a directory. If all of them are in subdirectories, those are the classes."""

    def __init__(self, directory: Path, files: Sequence[str]) -> None:
        top_level = [file for file in files if "/" not in file]
        self.unlabeled_files = top_level if len(top_level) < len(files) else []
        """Top-level images beside subdirectories of images, which make the classes ambiguous."""
        classes = encode_class_names([] if top_level else [file.partition("/")[0] for file in files])
        super().__init__(str(directory), directory, files, classes)

    @cached_property
    def caption_cells(self) -> Sequence[str]:
        """The text file beside each image: cat.txt, cat.TXT or cat.png.txt for cat.png."""
        text_files = {
            posixpath.join(parent, path.stem): path
            for parent in {file.rpartition("/")[0] for file in self.files}
            for path in (self.root / parent).iterdir()
            if path.suffix.lower() == ".txt"
        }
        paths = [text_files.get(file.rpartition(".")[0]) or text_files.get(file) for file in self.files]
        if not any(paths):
            return ()
        for file, path in zip(self.files, paths, strict=True):
            require(path, f"'{file}' in {self.name} has no .txt with its caption, though other images do.")
        return [read_text(path) for path in paths if path]
