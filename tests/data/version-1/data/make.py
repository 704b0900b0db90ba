"""Writes the other files in this folder. Run it with the wtaflow that wrote format version 1."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tiny_pipelines
from PIL import Image
from wtaflow.data.captioned import CaptionedExamples
from wtaflow.evaluation.reference import Reference
from wtaflow.model import ImageFormat

import wtaflow
from wtaflow.data.images import Subset
from wtaflow.data.sources import open_images
from wtaflow.training import preparing

HERE = Path(__file__).parent
pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8), dtype=np.uint8)
labels = ["cat"] * 3 + ["dog"] * 3
files = [f"folder/{label}/{index}.png" for index, label in enumerate(labels)]
pictures = [Image.fromarray(image) for image in pixels]
pictures[0] = pictures[0].resize((6, 6))  # Version 1 took the smallest side for a set's size.
for file, picture in zip(files, pictures, strict=True):
    (HERE / file).parent.mkdir(parents=True, exist_ok=True)
    picture.save(HERE / file)
encoded = [(HERE / file).read_bytes() for file in files]

rows = [
    {"file": file, "label": label, "text": [f"a {label}", "a pet"]}
    for file, label in zip(files, labels, strict=True)
]
(HERE / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
with tarfile.open(HERE / "images.tar", "w") as archive:
    for ending, content in {"png": encoded[1], "cls": b"3", "txt": "\ufeffa cat\n".encode()}.items():
        member = tarfile.TarInfo(f"0.{ending}")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
table = pyarrow.table({"image": encoded, "label": labels, "text": [[f" a {label}"] for label in labels]})
pyarrow.parquet.write_table(table, HERE / "images.parquet", row_group_size=4)
np.savez_compressed(HERE / "images.npz", pixels, np.arange(6) // 3)

preparing.SHARD_IMAGES = 4
wtaflow.prepare(HERE / "folder", HERE / "unfinished-shards", quiet=True)

sources = ("folder", "list.jsonl", "images.tar", "images.parquet", "images.npz", "unfinished-shards")
sets = {name: open_images(HERE / name) for name in sources}
sets |= {
    "subset": Subset(sets["folder"], np.array([1, 4])),
    "data set": open_images(pictures),
    "demo": open_images("demo"),
}
fingerprints = {name: images.fingerprint() for name, images in sets.items()}
fingerprints["reference"] = Reference(HERE / "folder").fingerprint(ImageFormat(size=8, channels=1))
for name in ("list.jsonl", "images.tar", "images.parquet"):
    examples = CaptionedExamples(sets[name], tiny_pipelines.build("sd3"), 16, Path(tempfile.mkdtemp()), 0)
    fingerprints[f"captioned {name}"] = examples.fingerprint()
(HERE / "fingerprints.json").write_text(json.dumps(fingerprints, indent=2) + "\n")
for name in ("shard-00001.npy", "labels-00001.npy", ".lock"):
    (HERE / "unfinished-shards" / name).unlink(missing_ok=True)
