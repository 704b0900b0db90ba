"""Whole updates and guided sampling, against the paper's procedure and a tuned peer, in one run.

A contender's first update or sample, which compiles, is not timed.
"""

import tempfile
from dataclasses import dataclass
from functools import partial

import torch
import tyro
from diffusers import AutoencoderKL
from peer import Peer, PeerTrainer
from subjects import SHAPES, CachedLatents, create_random_model, measure_step_time
from timing import DEVICE, get_peak_memory_gib, measure_matmul_flops, measure_seconds, run_isolated

import wtaflow
from wtaflow.backbones.sit import SiT
from wtaflow.core.image_format import ImageFormat
from wtaflow.data.examples import ImageExamples
from wtaflow.runtime import eight_bit
from wtaflow.runtime.precision import allow_tf32, has_native_bfloat16
from wtaflow.runtime.randomness import PerExampleRng
from wtaflow.training.trainer import count_forward_passes

IS_CUDA, HAS_BFLOAT16 = DEVICE.type == "cuda", has_native_bfloat16(DEVICE)
PAPER, TUNED, ONLINE = "paper's procedure", "tuned peer", "exact, online VAE"
STEPS, GUIDANCE = 50, 1.5
SELECTIONS = {
    "balanced": {"selection": "balanced"},
    "exact": {},
    "quantized": {"selection": "quantized"},
    "screened, K = 64": {"selection": "screened", "candidates": 64},
    "screened, K = 512": {"selection": "screened", "candidates": 512},
}


@dataclass(frozen=True)
class BenchmarkConfig:
    shape: str = "XL/2" if IS_CUDA else "S/2"
    """S/2, B/2, L/2, XL/2, odd or tiny."""
    batch_size: int = 32 if IS_CUDA else 4
    samples: int = 32 if IS_CUDA else 1
    repeats: int = 10 if IS_CUDA else 3
    only: tuple[str, ...] = ()
    """Time only the contenders whose names start with one of these."""

    def build_recipe(self, contender: str) -> wtaflow.Recipe:
        return wtaflow.Recipe(steps=1, batch_size=self.batch_size, **SELECTIONS.get(contender, {}))


def build_peer(job: BenchmarkConfig, contender: str) -> Peer:
    with DEVICE:
        return Peer(SHAPES[job.shape], contender == TUNED, HAS_BFLOAT16).to(DEVICE)


def build_model(job: BenchmarkConfig) -> wtaflow.FlowModel:
    with DEVICE:
        return create_random_model(SiT(SHAPES[job.shape]))


def measure_training(job: BenchmarkConfig, contender: str) -> tuple[float, float]:
    """Images a second, and peak memory."""
    config = SHAPES[job.shape]
    if contender in (PAPER, TUNED):
        trainer = PeerTrainer(build_peer(job, contender), contender == TUNED)
        with torch.device("meta"):
            examples = CachedLatents(SiT(config))
        update = partial(
            trainer.train_step, *examples.load_batch(PerExampleRng(0, 0, job.batch_size, DEVICE)), 8
        )
        with allow_tf32(DEVICE):
            update()
            duration = measure_seconds(lambda: [update() for _ in range(job.repeats)]) / job.repeats
        return job.batch_size / duration, get_peak_memory_gib()
    with tempfile.TemporaryDirectory() as directory:
        images = build_vae_examples(directory, 8 * config.input_size) if contender == ONLINE else None
        duration = measure_step_time(
            build_model(job), job.build_recipe(contender), job.repeats, images, compile=True
        )
    return job.batch_size / duration, get_peak_memory_gib()


def build_vae_examples(directory: str, side: int) -> ImageExamples:
    """Stable Diffusion's VAE with random weights, so that nothing is downloaded."""
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    ).save_pretrained(directory)
    images = wtaflow.ImageArray(torch.randint(256, (64, 3, side, side), dtype=torch.uint8))
    return ImageExamples(images, [0], ImageFormat(size=side, channels=3, codec=directory, mirror=True))


def measure_sampling(job: BenchmarkConfig, contender: str) -> tuple[float, float]:
    config = SHAPES[job.shape]
    noise = torch.randn(job.samples, config.channels, config.input_size, config.input_size, device=DEVICE)
    labels = torch.arange(job.samples, device=DEVICE)
    if contender in (PAPER, TUNED):
        sample = partial(build_peer(job, contender).sample, noise, labels)
    else:
        model = build_model(job).compile(dynamic=False)
        solver = "multistep" if contender.endswith("multistep") else "euler"
        sample = partial(wtaflow.sample, model, noise=noise, labels=labels, solver=solver)
    with allow_tf32(DEVICE):
        sample(steps=2, guidance=GUIDANCE)
        return job.samples / measure_seconds(
            partial(sample, steps=STEPS, guidance=GUIDANCE)
        ), get_peak_memory_gib()


def main(job: BenchmarkConfig) -> None:
    peaks = {
        dtype: run_isolated(measure_matmul_flops, dtype)
        for dtype in (torch.float32, torch.bfloat16)[: 1 + HAS_BFLOAT16]
    }
    with torch.device("meta"):
        flops = 2 * wtaflow.FlowModel(SiT(SHAPES[job.shape]), wtaflow.Flow()).count_macs()
    where = torch.cuda.get_device_name() if IS_CUDA else f"{torch.get_num_threads()} threads"
    print(f"{job} on {where}, PyTorch {torch.__version__}")
    print(
        "Matrix-product peak:",
        ", ".join(f"{peak / 1e9:,.0f} GFLOP/s in {each}" for each, peak in peaks.items()),
    )
    kernel = eight_bit.select_kernel(DEVICE, torch.bfloat16 if HAS_BFLOAT16 else torch.float32)
    print(f"Quantized selection uses {kernel or 'no 8-bit kernel, as none is faster here'}.")
    for work, contenders in (
        (measure_training, [PAPER, TUNED, *SELECTIONS, *[ONLINE] * IS_CUDA]),
        (measure_sampling, [PAPER, TUNED, "wtaflow", "wtaflow, multistep"]),
    ):
        print(f"\n| {work.__name__} | Images/s | × paper's | × tuned | Of peak | Peak GiB |\n{'|---' * 6}|")
        rates = {}
        for name in (name for name in contenders if name.startswith(job.only or "")):
            rate, memory = run_isolated(work, job, name)
            rates[name] = rate
            passes = count_forward_passes(job.build_recipe(name)) if work is measure_training else 2 * STEPS
            share = rate * passes * flops / (peaks[torch.float32] if name == PAPER else max(peaks.values()))
            ratios = [f"{rate / rates[each]:.2f}" if each in rates else "" for each in (PAPER, TUNED)]
            print(f"| {name} | {rate:.3g} | {' | '.join(ratios)} | {share:.0%} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(BenchmarkConfig))
