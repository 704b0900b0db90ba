"""Made this folder with wtaflow 0.3.0, run from inside it: a balanced run in mid-pool, and its sweep."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

import wtaflow

pixels = np.random.default_rng(0).integers(0, 256, (21, 1, 8, 8), dtype=np.uint8)
images, start = (
    wtaflow.ImageArray(pixels, np.arange(21) % 3, ("cat", "dog", "owl")),
    "../version-1/run/pretrained",
)
options = {"batch_size": 8, "learning_rate": 1e-2, "cooldown": 0, "pool": 24, "precision": "fp32"}
models = {"stored": wtaflow.train(start, images, "run", steps=2, **options)}
models["continued"] = wtaflow.train(start, images, "longer", steps=4, **options)
sampling = {"steps": 2, "precision": "fp32"}
save_file(
    {name: wtaflow.sample(model, count=3, decode=False, **sampling) for name, model in models.items()},
    "samples.safetensors",
)
wtaflow.sweep("run", images, "drawn", code_scales=1, guidances=0, count=6, space="fashion", **sampling)
Path("sweep").mkdir()
shutil.copy("drawn/sweep.csv", "sweep")
for folder in ("longer", "drawn"):
    shutil.rmtree(folder)
