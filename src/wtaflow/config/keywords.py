"""The settings as typed keyword arguments. `make keywords` writes this from the dataclasses."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from wtaflow.config import Precision, SelectionName, SolverName


class SolverKeywords(TypedDict, total=False):
    """The fields of `SolverConfig`."""

    solver: SolverName
    """euler is the paper's. multistep is second order at one network call a step, and heun at two. sde is
    SiT's stochastic sampler. dpm is DPM-Solver++ and plms is PNDM's, the defaults of models with those
    schedulers."""
    resample_codes: bool
    """Draw a new code at every step, not one for the trajectory."""
    guide_shares_code: bool
    """Give a guiding model the same code and λ, not λ = 0."""
    guidance_window: tuple[float, float]
    """Guide only between these times. 0 is noise."""
    window_rule: Literal["closed", "open", "step-start"]
    """closed includes the ends; open is JiT's rule; step-start, REPA's, tests where a step starts."""
    internal_guidance: float
    """γ of an early head's guidance, in addition to another guide's."""
    internal_window: tuple[float, float]
    """Its window."""
    time_shift: float | None
    """Shift of the time grid; 1 is uniform. Unset: the model's."""
    first_time: float | None
    """Start a diffusion model at this time, with trailing steps. 0 is noise. Unset: the model's own."""
    guided_channels: int | None
    """Guide only this many leading channels. SiT's own code guides 3. Unset: all."""
    sde_diffusion: float
    """The SDE's diffusion norm."""
    sde_last_step: float
    """Size of the SDE's last, noiseless step."""
    label_policy: Literal["balanced", "random"]
    """balanced cycles through the classes; SiT draws them at random."""
    seed: int
    """Seeds each sample's noise and code."""


class SamplingKeywords(SolverKeywords, total=False):
    """The fields of `SamplingConfig`."""

    steps: int
    """Sampling steps."""
    code_scale: float
    """λ, of either sign. 0 is the base model; training uses 1."""
    guidance: float
    """γ. 0 is off; the usual CFG scale is 1 + γ."""


class RuntimeKeywords(TypedDict, total=False):
    """The fields of `RuntimeConfig`."""

    device: str
    """cuda, mps, cpu or the like. auto takes the first of those that exists."""
    precision: Precision
    """auto is bfloat16 where the hardware is fast at it, for all but small models."""
    compile: bool | None
    """Compile the blocks. Unset: if the job is long enough to amortise it."""
    micro_batch_size: int | None
    """Examples on the device at once. Unset: chosen from the model's size."""
    quiet: bool
    """Show no progress bar."""


class GridKeywords(SolverKeywords, total=False):
    """The fields of `GridConfig`."""

    steps: int | Sequence[int]
    """Sampling steps. Each number gets its own frontier."""
    code_scales: float | Sequence[float]
    """The values of λ."""
    guidances: float | Sequence[float]
    """The values of γ."""
    count: int
    """Samples at each point. The paper's curves use 10,000."""
    budget: int | None
    """Search instead of measuring every point, with this many samples for each number of steps."""
    search_count: int | None
    """Samples at each point of a search. Unset: a fifth of count, but at least 1,000."""
    min_recall: float | None
    """Also find the best point at this recall or more. Unset: the unguided baseline's."""


class SignatureKeywords(SolverKeywords, total=False):
    """The fields of `SignatureConfig`."""

    steps: int
    """Sampling steps."""
    codes: int
    """Codes to tell apart."""
    signature_classes: int
    """Classes at most. Half give the signatures, and half test them."""
    noises: int
    """Noises for each class."""


class SelectionKeywords(TypedDict, total=False):
    """The fields of `SelectionConfig`."""

    pool: int | None
    """How many examples share their candidates in balanced competition, rounded up to whole steps. Unset:
    256 for each class, up to 65,536."""
    shortlist: int
    """Score this many of the best-ranked codes exactly. 1 takes the first."""
    audit_every: int
    """Steps between audits against exact scoring."""
    min_gain: float | None
    """Score exactly while audits find less of the exact winner's gain than this. Unset: 0.99 for
    quantized, and 0.7 for screened."""


class RecipeKeywords(SelectionKeywords, total=False):
    """The fields of `Recipe`."""

    selection: SelectionName
    """balanced shares the candidates among a pool of examples, and keeps the mode weights. exact is the
    paper's best of K codes, which gives rare modes more weight. quantized scores those in 8 bits, and
    screened ranks them from one gradient."""
    steps: int | None
    """Length in steps."""
    epochs: float | None
    """Length in passes over the data, instead of steps."""
    batch_size: int
    """Examples in a step."""
    candidates: int
    """K, the codes that compete. 1 is the capacity control; 0 is plain flow matching. Unset: 8, or 64 for
    screened selection. In balanced competition, 0 assigns noise alone."""
    code_dim: int
    """Dimension of the code, for a model that has none yet."""
    code_variant: Literal["standard", "patch-tokens"]
    """patch-tokens is JiT's variant in Table 2."""
    optimizer: Literal["adamw", "gmuon"]
    """gmuon takes the hidden matrices, and leaves AdamW the rest."""
    learning_rate: float
    """The peak learning rate."""
    code_rate_factor: float
    """The code pathway learns this many times faster."""
    warmup_steps: int
    """Steps over which the learning rate rises from zero."""
    warmup_epochs: float
    """The same, in epochs."""
    code_warmup_steps: int | None
    """The code pathway's own warm-up."""
    cooldown: float
    """Final fraction of the run, over which the learning rate falls linearly."""
    final_rate_factor: float
    """The final learning rate, as a fraction of the peak."""
    rate_changes: Sequence[tuple[int, float]]
    """Pairs of a step count and the learning rate's factor from then on."""
    betas: tuple[float, float]
    """AdamW's moment coefficients."""
    weight_decay: float
    """Decoupled weight decay."""
    clip_norm: float
    """Limit on the gradient norm. 0 is none."""
    ema_decay: float
    """Decay of the weight average. 0 keeps the last weights."""
    ema_ramp: bool
    """Lower the decay so that the average spans the last tenth of the run."""
    label_dropout: float
    """Fraction of examples trained on the null label."""
    times: Literal["native", "uniform", "few-step"]
    """uniform replaces a logit-normal distribution of times. few-step, for distillation, trains mostly at
    the times that student_steps Euler steps visit."""
    student_steps: int
    """With few-step times, the sampling steps that the model is meant for."""
    seed: int
    """Seeds the data order, noise, times, codes and new weights."""


class TrainingRuntimeKeywords(RuntimeKeywords, total=False):
    """The fields of `TrainingRuntimeConfig`."""

    chunk_size: int | None
    """Candidate-example pairs scored at once. Unset: chosen from the model's size."""
    activation_checkpointing: bool
    """Recompute each block in the backward pass, to save memory."""
    fsdp: bool
    """Under torchrun, shard the model with FSDP2 instead of replicating it."""
    checkpoint_every: int
    """Steps between checkpoints."""
    keep_checkpoints: int
    """How many of the newest checkpoints stay on disk."""
    log_every: int
    """Steps between lines of log.jsonl."""
    tensorboard: bool
    """Also write TensorBoard logs."""
    preview_every: int
    """Steps between sample grids of the EMA. 0 is never."""
    evaluate_every: int
    """Steps between evaluations against the reference. 0 is never."""
    evaluate_count: int
    """Samples in each evaluation."""


class TeacherKeywords(SolverKeywords, total=False):
    """The fields of `TeacherConfig`."""

    teacher_steps: int
    """The teacher's sampling steps."""
    code_scale: float
    """The teacher's λ. The student has it built in."""
    guidance: float
    """The teacher's γ. The student needs no guide."""


class ComparisonKeywords(TypedDict, total=False):
    """The fields of `ComparisonConfig`."""

    minutes: float | None
    """The time for the whole job. Unset: 2, or more if the model needs it on this machine."""
    calls: int | Sequence[int]
    """The numbers of network calls for a sample. Each gets a verdict."""
    selection: SelectionName | None
    """The post-trained model's objective. exact is the paper's. Unset: as train chooses."""
    batch_size: int | None
    """Examples in a step. Unset: chosen from the model's size and the time."""
    learning_rate: float | None
    """For the continued and post-trained models. Unset: chosen for each by a short trial."""
    seed: int
    """Seeds the held-out split, the training and the noise."""
    trial_steps: int | None
    """Steps of each learning-rate trial. Unset: planned."""
    continued_steps: int | None
    """Training steps of the continued model. Unset: planned."""
    post_trained_steps: int | None
    """Training steps of the post-trained model. Unset: planned."""
    distilled_steps: int | None
    """Training steps of the distilled model. Unset: planned."""
    search_samples: int | None
    """Samples at each point of the sampler search. Unset: planned."""
    confirmation_samples: int | None
    """Samples in each confirmation. Unset: planned."""
    synthetic_samples: int | None
    """Without data, the generated samples that replace it. Unset: planned."""


class AdapterKeywords(TypedDict, total=False):
    """The fields of `AdapterConfig`."""

    trains: Literal["codes", "lora", "all", None]
    """The codes alone, with a LoRA, or with all the weights. Unset: lora, or codes if it is distilled."""
    sites: Literal["time", "modulation"]
    """Add the code to the time embedding, or to every block's modulation as the paper does."""
    lora_rank: int
    """Rank of the LoRA on the attention layers."""
    image_size: int | None
    """Images are scaled to about the area of a square with this side. Unset: the pipeline's own."""
    crop: Literal["buckets", "square", None]
    """buckets keeps each image near its own aspect ratio. Unset: buckets, but square for balanced
    selection and for a run that began with square crops."""
    quantize: Literal["float8", "nf4", None]
    """Keep the frozen weights in 8 bits, or in 4 with bitsandbytes, to save memory."""
    offload: bool
    """Keep the frozen blocks in the host's memory, and fetch each layer for use."""


class ImportKeywords(TypedDict, total=False):
    """The fields of `ImportConfig`."""

    family: Literal["sit", "repa", "jit", "rae", "raev2", None]
    """Unset: inferred from the file."""
    num_heads: int | Sequence[int]
    """Attention heads. rae and raev2 have two numbers."""
    in_context_start: int | None
    """jit: the first block with context tokens, from 0."""
    base_model_depth: int | None
    """raev2: the blocks before the early head."""
    vae: str | None
    """sit, repa: the VAE's Hub id or directory."""
    encoder: str | None
    """rae: DINOv2's Hub id or directory. raev2: DINOv3's file."""
    decoder: str | None
    """rae, raev2: the decoder's file."""
    statistics: str | None
    """rae, raev2: the file of latent statistics."""
    decoder_heads: int
    """rae, raev2: the decoder's attention heads."""


class GenerateKeywords(SamplingKeywords, RuntimeKeywords, total=False):
    """The settings of `GenerateConfig`."""


class EvaluateKeywords(SamplingKeywords, RuntimeKeywords, total=False):
    """The settings of `EvaluateConfig`."""


class SweepKeywords(GridKeywords, RuntimeKeywords, total=False):
    """The settings of `SweepConfig`."""


class CodesKeywords(SignatureKeywords, RuntimeKeywords, total=False):
    """The settings of `CodesConfig`."""


class TrainKeywords(RecipeKeywords, TrainingRuntimeKeywords, total=False):
    """The settings of `TrainConfig`."""


class DistillKeywords(TeacherKeywords, RecipeKeywords, TrainingRuntimeKeywords, total=False):
    """The settings of `DistillConfig`."""


class ImproveKeywords(ComparisonKeywords, TrainingRuntimeKeywords, total=False):
    """The settings of `ImproveConfig`."""


class AdaptKeywords(AdapterKeywords, RecipeKeywords, TrainingRuntimeKeywords, total=False):
    """The settings of `AdaptConfig`."""
