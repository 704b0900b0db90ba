"""WebDataset shards: uncompressed tar files in which the members of one sample share a name."""

import io
import json
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from wtaflow.data.annotations import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    encode_text_labels,
    get_field,
    normalize_keys,
    parse_label,
)
from wtaflow.data.directories import IMAGE_SUFFIXES
from wtaflow.data.images import ImageDataset
from wtaflow.data.preprocessing import open_image
from wtaflow.errors import WtaflowError, require
from wtaflow.storage.digests import compute_path_digest


class TarImages(ImageDataset):
    """The images in WebDataset tar files, which are indexed once and then read by offset.

    A sample's label is in its `.cls`, its caption in its `.txt`, or either in its `.json`.
    """

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self.members: list[tuple[Path, str, int, int]] = []
        """Each image's tar file, member name, offset and size."""
        labels = []
        captions = []
        for path in paths:
            try:
                for member, label, caption in _iter_samples(path):
                    self.members.append((path, member.name, member.offset_data, member.size))
                    labels.append(label)
                    captions.append(caption)
            except (tarfile.TarError, UnicodeDecodeError, json.JSONDecodeError) as error:
                raise WtaflowError(f"{path} is not a valid uncompressed WebDataset tar: {error}") from error
        require(self.members, f"There are no images in {name}.")
        super().__init__(name, *encode_text_labels(labels, name))
        self.caption_cells = captions
        self._paths = paths

    def __len__(self) -> int:
        return len(self.members)

    def load_image(self, index: int) -> Image.Image:
        path, name, *_ = self.members[index]
        return open_image(io.BytesIO(self.read_encoded_image(index)), f"{name} in {path}")

    def compute_digest(self) -> bytes:
        return "".join(map(compute_path_digest, self._paths)).encode()

    def read_encoded_image(self, index: int) -> bytes:
        """Return the bytes of one image file."""
        path, _, offset, size = self.members[index]
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _iter_samples(path: Path) -> Iterator[tuple[tarfile.TarInfo, str, Any]]:
    """Yield each sample's image member, label and stored caption."""
    with tarfile.open(path, "r:") as archive:
        samples: dict[str, dict[str, tarfile.TarInfo]] = {}
        for member in archive:
            directory, _, name = member.name.rpartition("/")
            stem, _, extension = name.partition(".")
            if member.isfile() and stem:
                samples.setdefault(f"{directory}/{stem}", {})[extension.lower()] = member
        with path.open("rb") as file:  # tarfile treats a truncated or corrupt header as the archive's end.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it is truncated at byte {archive.offset:,}")

        def read_text(member: tarfile.TarInfo | None) -> str:
            file = member and archive.extractfile(member)
            return file.read().decode().strip() if file else ""

        for key, members in samples.items():
            location = f"The sample {key.lstrip('/')} in {path}"
            images = [members[name] for name in members if f".{name.rpartition('.')[2]}" in IMAGE_SUFFIXES]
            require(len(images) < 2, f"{location} has {len(images)} images; expected one.")
            if images:
                content = json.loads(read_text(members.get("json")).encode() or b"{}")
                record = normalize_keys(content, f"{location}'s .json")
                label = read_text(members.get("cls")) or get_field(record, LABEL_COLUMNS, location)
                caption = read_text(members.get("txt")) or get_field(record, CAPTION_COLUMNS, location)
                yield images[0], parse_label(label, location), caption
