"""The plan of a job: its step and sample counts, as a pure function of its config and measured throughput."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

import numpy as np

from wtaflow.config import ComparisonConfig
from wtaflow.errors import require
from wtaflow.sweeps.verdict import CONTINUED, DISTILLED, POST_TRAINED
from wtaflow.training.distillation import count_teacher_batches

log = logging.getLogger(__name__)

TIME_SHARES = {"trials": 8, "training": 32, "search": 22, "distillation": 16, "confirmation": 19, "report": 3}
"""Each stage's percentage of the job's time. The training stage covers two variants."""
DEFAULT_MINUTES = 2
MAX_OVERRUN_SECONDS = 120
"""A job is rejected if its minimum duration exceeds twice `minutes` by more than this many seconds."""

MIN_TRAINING_STEPS = 8
MIN_TRIAL_STEPS = 6
MAX_TRIAL_STEPS = 400
MIN_SEARCH_SAMPLES = 32
MAX_SEARCH_SAMPLES = 2000
MAX_CONFIRMATION_SAMPLES = 10_000
MAX_SAMPLES_PER_REFERENCE_EXAMPLE = 4
"""Standard errors count only the samples' noise. With many more samples, the reference's would dominate."""
TARGET_TRAINING_STEPS = 100
TARGET_SEARCH_SAMPLES = 64
"""Without `minutes`, the duration grows beyond `DEFAULT_MINUTES` until the job affords both targets."""

EXPECTED_TRIALS = 7
EXPECTED_RECHECKS = 0.5
"""For each number of calls, how many simpler variants are confirmed again at the winner's settings."""


@dataclass(frozen=True)
class Plan:
    """The sizes of a job's stages. Each count is also a keyword of `improve`, and is None if unused.

    Attributes:
        seconds: The estimated duration of the whole job.
        batch_size: Examples in each training step.
        trial_steps: Steps of each learning-rate trial.
        continued_steps: Training steps of the continued model.
        post_trained_steps: Training steps of the post-trained model.
        search_samples: Samples at each point of the sampler search.
        confirmation_samples: Samples in each confirmation.
        distilled_steps: Training steps of the distilled model.
        synthetic_samples: Samples that the model generates in place of missing data.
    """

    seconds: float
    batch_size: int
    trial_steps: int
    continued_steps: int
    post_trained_steps: int
    search_samples: int
    confirmation_samples: int
    distilled_steps: int | None = None
    synthetic_samples: int | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The keywords of `improve` that repeat this plan on any machine."""
        return {name: value for name, value in asdict(self).items() if name != "seconds" and value}

    def __str__(self) -> str:
        flags = (f"  --{name.replace('_', '-')} {count}" for name, count in self.counts.items())
        return "\n".join([f"This job takes about {self.seconds / 60:.3g} minutes. Its plan is:", *flags])


@dataclass(frozen=True)
class Workload:
    """The properties of a job that determine its cost and do not depend on the machine.

    Attributes:
        example_count: The size of the training data, or None for an endless stream.
        reference_count: The size of the reference data.
        search_calls: The numbers of calls at which every variant but the distilled one is searched.
        points_per_search: The expected number of points for one variant at one number of calls.
        many_steps: The sampling steps of the pretrained model's many-step score.
        teacher_cost: The cost of sampling one batch from the distillation teacher, in training steps.
            It is None if nothing is distilled.
        synthetic_samples: How many samples are generated in place of missing data.
    """

    example_count: int | None
    reference_count: int
    search_calls: tuple[int, ...]
    points_per_search: float
    many_steps: int
    teacher_cost: float | None
    synthetic_samples: int | None = None

    @property
    def typical_calls(self) -> int:
        """The number of calls at which `Throughput.point_seconds` is measured."""
        return round(fmean(self.search_calls))

    @property
    def max_samples(self) -> int:
        """The largest useful number of samples at one point."""
        limit = max(MAX_SAMPLES_PER_REFERENCE_EXAMPLE * self.reference_count, 2 * MIN_SEARCH_SAMPLES)
        return min(limit, MAX_CONFIRMATION_SAMPLES)


@dataclass(frozen=True)
class Throughput:
    """Every timing that a plan depends on, in seconds.

    Attributes:
        batch_size: The batch size at which `step_seconds` was measured.
        step_seconds: The duration of one training step, by variant name.
        point_seconds: The duration of sampling and scoring one point, by ascending sample count.
        setup_seconds: The time before the first stage: opening the inputs, these measurements, and the
            estimate for generating any synthetic data.
    """

    batch_size: int
    step_seconds: Mapping[str, float]
    point_seconds: Mapping[int, float]
    setup_seconds: float

    def estimate_point_seconds(self, sample_count: int) -> float:
        """Interpolate `point_seconds`, or scale its last entry for a larger `sample_count`."""
        counts = list(self.point_seconds)
        seconds = np.maximum.accumulate(list(self.point_seconds.values()))
        return float(np.interp(sample_count, counts, seconds)) * max(1.0, sample_count / counts[-1])


def build_plan(config: ComparisonConfig, workload: Workload, throughput: Throughput) -> Plan:
    """Divide the job's time between its stages by `TIME_SHARES`. Counts that `config` sets are kept.

    Each stage gets its share of the time that the earlier ones leave, so later stages absorb the difference
    when a count is fixed or reaches a limit.
    """
    total_seconds = _choose_total_seconds(config, workload, throughput)
    step_seconds = throughput.step_seconds
    shares = _get_time_shares(workload)
    planned = {"setup": throughput.setup_seconds}

    def get_allowance(stage: str) -> float:
        pending_shares = sum(share for name, share in shares.items() if name not in planned)
        return max(0.0, total_seconds - sum(planned.values())) * shares[stage] / pending_shares

    trial_step_seconds = EXPECTED_TRIALS * fmean([step_seconds[CONTINUED], step_seconds[POST_TRAINED]])
    # Trials are compared by training loss, so they must be too short to memorize the data.
    two_epochs = 2 * (workload.example_count or math.inf) / throughput.batch_size
    affordable_steps = min(get_allowance("trials") / trial_step_seconds, two_epochs, MAX_TRIAL_STEPS)
    trial_steps = config.trial_steps or max(int(affordable_steps), MIN_TRIAL_STEPS)
    planned["trials"] = 0.0 if config.learning_rate else trial_steps * trial_step_seconds

    variant_seconds = get_allowance("training") / 2
    steps = {
        name: given or max(int(variant_seconds / step_seconds[name]), MIN_TRAINING_STEPS)
        for name, given in ((CONTINUED, config.continued_steps), (POST_TRAINED, config.post_trained_steps))
    }
    planned["training"] = sum(count * step_seconds[name] for name, count in steps.items())

    search_points = _count_search_points(config, workload)
    search_samples = config.search_samples or _find_largest_count(
        throughput.estimate_point_seconds,
        get_allowance("search") / search_points,
        MIN_SEARCH_SAMPLES,
        min(workload.max_samples, MAX_SEARCH_SAMPLES),
    )
    planned["search"] = search_points * throughput.estimate_point_seconds(search_samples)

    distilled_steps = config.distilled_steps
    if (teacher_cost := workload.teacher_cost) is not None:

        def estimate_distillation_seconds(count: int) -> float:
            return (count + teacher_cost * count_teacher_batches(count)) * step_seconds[DISTILLED]

        distilled_steps = distilled_steps or _find_largest_count(
            estimate_distillation_seconds, planned["training"] / 2, MIN_TRAINING_STEPS, steps[CONTINUED]
        )
        planned["distillation"] = estimate_distillation_seconds(distilled_steps)

    variant_count = 3 if teacher_cost is None else 4
    confirmed_calls = (variant_count + EXPECTED_RECHECKS) * sum(config.calls) + workload.many_steps
    confirmed_points = confirmed_calls / workload.typical_calls
    confirmation_samples = config.confirmation_samples or _find_largest_count(
        throughput.estimate_point_seconds,
        get_allowance("confirmation") / confirmed_points,
        max(2 * MIN_SEARCH_SAMPLES, search_samples),
        workload.max_samples,
    )
    planned["confirmation"] = confirmed_points * throughput.estimate_point_seconds(confirmation_samples)

    return Plan(
        seconds=sum(planned.values()) / (1 - shares["report"]),
        batch_size=throughput.batch_size,
        trial_steps=trial_steps,
        continued_steps=steps[CONTINUED],
        post_trained_steps=steps[POST_TRAINED],
        search_samples=search_samples,
        confirmation_samples=confirmation_samples,
        distilled_steps=distilled_steps,
        synthetic_samples=workload.synthetic_samples,
    )


def check_minimum_duration(config: ComparisonConfig, workload: Workload, throughput: Throughput) -> None:
    """Warn if the smallest possible job exceeds `config.minutes`, and raise if it does so by far."""
    if config.minutes is None:
        return
    training = 2 * MIN_TRAINING_STEPS * throughput.step_seconds[POST_TRAINED]
    search = _count_search_points(config, workload) * throughput.estimate_point_seconds(MIN_SEARCH_SAMPLES)
    # The factors cover the trials and distillation, and the confirmation.
    min_seconds = throughput.setup_seconds + 3 * training + 1.5 * search
    require_time(min_seconds, config.minutes)
    if min_seconds > 60 * config.minutes:
        log.warning("Even at its smallest, this job will take longer than %g minutes.", config.minutes)


def require_time(min_seconds: float, minutes: float) -> None:
    """Raise `WtaflowError` if `min_seconds` exceeds twice `minutes` by more than `MAX_OVERRUN_SECONDS`."""
    require(
        min_seconds <= 120 * minutes + MAX_OVERRUN_SECONDS,
        f"On this machine the job needs {math.ceil(min_seconds / 60)} minutes or more; got "
        f"minutes={minutes:g}. Increase minutes, reduce calls or batch_size, or choose a cheaper space.",
    )


def get_nominal_seconds(config: ComparisonConfig) -> float:
    """Return the job's duration before any measurement: `config.minutes`, or else `DEFAULT_MINUTES`."""
    return 60.0 * (config.minutes or DEFAULT_MINUTES)


def _choose_total_seconds(config: ComparisonConfig, workload: Workload, throughput: Throughput) -> float:
    if config.minutes is not None:
        return 60.0 * config.minutes
    shares = _get_time_shares(workload)
    training = 2 * TARGET_TRAINING_STEPS * throughput.step_seconds[POST_TRAINED]
    search = _count_search_points(config, workload) * throughput.estimate_point_seconds(TARGET_SEARCH_SAMPLES)
    seconds = throughput.setup_seconds + max(training / shares["training"], search / shares["search"])
    return 60.0 * max(DEFAULT_MINUTES, round(seconds / 60))


def _get_time_shares(workload: Workload) -> dict[str, float]:
    """Return `TIME_SHARES` of the stages that the job has, normalized to sum to 1."""
    shares = TIME_SHARES | ({"distillation": 0} if workload.teacher_cost is None else {})
    return {stage: share / sum(shares.values()) for stage, share in shares.items()}


def _count_search_points(config: ComparisonConfig, workload: Workload) -> float:
    student_searches = 0 if workload.teacher_cost is None else len(config.calls)
    return (3 * len(workload.search_calls) + student_searches) * workload.points_per_search


def _find_largest_count(estimate: Callable[[int], float], seconds: float, minimum: int, maximum: int) -> int:
    """Return the largest count up to `maximum` whose estimate fits in `seconds`, but at least `minimum`."""
    return max(minimum, bisect_right(range(1, maximum + 1), seconds, key=estimate))
