"""Made this directory with wtaflow 0.4.0, run from inside it with tests/support on the PYTHONPATH."""

import shutil
import tempfile
from pathlib import Path

import version_3 as jobs
from helpers import randomised
from safetensors.torch import save_file

import wtaflow

architecture = wtaflow.Architecture(depth=1, width=4, num_heads=1, patch_size=4, image_size=8, channels=1)
randomised(wtaflow.create(architecture, jobs.IMAGES.class_names)).save("model")
wtaflow.prepare(jobs.IMAGES, "shards", quiet=True)

samples = {"model": jobs.draw_samples(wtaflow.load("model"), steps=2)}
samples["diffusion"] = jobs.draw_samples(jobs.wrap_diffusion(), steps=4)
with tempfile.TemporaryDirectory() as scratch:
    frozen = wtaflow.train(jobs.wrap_frozen(), jobs.POINTS, f"{scratch}/frozen", steps=4, **jobs.TRAINING)
    frozen.save("frozen")
    samples["frozen"] = jobs.draw_samples(frozen, steps=2)
    for name, run_job in jobs.RUNS.items():
        samples[name] = jobs.draw_samples(run_job(name, 2), steps=2)
        samples[f"{name}/continued"] = jobs.draw_samples(run_job(f"{scratch}/{name}", 4), steps=2)
    wtaflow.improve("model", None, f"{scratch}/without-data", **jobs.IMPROVE)
    shutil.copytree(f"{scratch}/without-data/own-samples", "without-data/own-samples")

wtaflow.sweep("run", jobs.IMAGES, "sweep", guide="model", **jobs.SWEEP)
improved = wtaflow.improve("model", jobs.IMAGES, "improved", **jobs.IMPROVE)
samples["improved"] = jobs.draw_samples(improved.model)
save_file(samples, "samples.safetensors")

for table in Path().glob("*/sweep.csv"):
    table.write_bytes(table.read_bytes().replace(bytes(Path.cwd()), b"/home/user/project"))
    shutil.rmtree(table.with_name("samples"))
for pattern in ("*/report.html", "*/*.png", "*/*.pdf", "**/.lock"):
    for path in Path().glob(pattern):
        path.unlink()
