"""Run with wtaflow 0.2.0, in this folder: two runs that stop halfway, and how each would have ended."""

import shutil
import signal
from contextlib import suppress
from pathlib import Path

import wtaflow
from wtaflow.training.trainer import Trainer

OPTIONS = {"steps": 8, "batch_size": 24, "new_classes": True, "precision": "fp32", "device": "cpu"}
update = Trainer.update


def stopping(self, **options):
    if self.done == 3:
        signal.raise_signal(signal.SIGTERM)
    return update(self, **options)


for selection in ("exact", "screened"):
    arguments = {"init": "../run/pretrained", "data": "../data/folder", "selection": selection, **OPTIONS}
    Trainer.update = update
    wtaflow.train(out="unbroken", **arguments).save(f"{selection}-finished")
    shutil.rmtree("unbroken")
    Trainer.update = stopping
    with suppress(KeyboardInterrupt):
        wtaflow.train(out=selection, **arguments)
    Path(selection, ".lock").unlink(missing_ok=True)
