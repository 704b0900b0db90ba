"""Stable Diffusion 1.5 and XL, Klein and the compact bases on each device and precision."""

import pytest
import torch
from test_every_machine import machine, runtime  # noqa: F401

import wtaflow

tiny = pytest.importorskip("tiny_pipelines")


@pytest.mark.parametrize(
    ("family", "options"), [("sd15", {"quantize": "float8"}), ("sdxl", {"offload": True}), ("klein", {})]
)
def test_adapter_works_on_every_machine(machine, runtime, captioned_directory, tmp_path, family, options):  # noqa: F811
    for caption in captioned_directory.glob(
        "*.[tT][xX][tT]"
    ):  # One caption, as encoding each takes Klein long.
        caption.write_text("a cat")
    pipeline = tiny.build_pipeline(family).to(torch.bfloat16 if machine.has_bfloat16 else torch.float32)
    adapter = wtaflow.adapt(
        pipeline, captioned_directory, tmp_path / "out", **tiny.TRAINING | {"steps": 1} | options | runtime
    )
    pipeline.to(machine.device)
    call_options = {"seeds": (0,), "num_inference_steps": 1, "output_type": "latent", "height": 8, "width": 8}
    call_options |= tiny.UNGUIDED[family] | ({"max_sequence_length": 8} if family == "klein" else {})
    stock = tiny.generate_images(pipeline, family, **call_options)
    wtaflow.attach(pipeline, adapter, code_scale=20)
    adapted = tiny.generate_images(pipeline, family, **call_options)
    assert adapted.isfinite().all() and not torch.equal(adapted, stock)
