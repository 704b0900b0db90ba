"""Formats metrics, numbers and points as the text of a report."""

import math

from wtaflow.sweeps.frontier import MeasurementSetup
from wtaflow.sweeps.rows import FD, Row

METRIC_DEFINITIONS = {
    FD: "measures how far the samples' mean and covariance are from those of real data, in a space of "
    "features. FID is FD in Inception's features.",
    "energy score": "is the mean distance from a sample to the real example with the same conditions, less "
    "half the mean distance between such samples.",
    "energy distance": "compares the mean distance from samples to real examples with the mean distances "
    "within each set. It is 0 for a perfect model, and noise can take it slightly below.",
}
FD_NAMES = {"fd_r6": "FD_r6", "fd_heldout6": "FD_heldout6", "inception": "FID", "": "FD"}
"""The name of FD in the feature spaces where it has its own."""
MAX_LABEL_LENGTH = 44
NON_BREAKING_EQUALS = "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"


def get_metric_name(metric: str) -> str:
    """Return the metric's short name, for a table heading."""
    return "FD" if metric == FD else metric


def get_full_metric_name(metric: str) -> str:
    """Return the metric's name with its abbreviation expanded."""
    return "Fréchet distance (FD)" if metric == FD else metric


def get_metric_definition(metric: str) -> str:
    """Return the continuation of a sentence that starts with "The" and the metric's name."""
    return METRIC_DEFINITIONS.get(metric, "score comes from the user's own function of that name.")


def format_score_title(setup: MeasurementSetup) -> str:
    """Return the axis title for this setup's scores."""
    space = setup.space.partition("+")[0]
    name = FD_NAMES.get(space, f"FD, {space}") if setup.metric == FD else setup.metric
    return f"{truncate_text(name, 24)} (lower is better)"


def format_number(value: float) -> str:
    """Return a value with two decimals or, below 1, with three significant digits."""
    return f"{value:.2f}" if 1 <= abs(value) < 1e6 else f"{value:#.3g}"


def format_error(error: float) -> str:
    """Return a standard error as "± 0.12", or an empty string if it is unknown."""
    if not math.isfinite(error):
        return ""
    return f"± {error:.0f}" if 100 <= error < 1e6 else f"± {error:.2g}"


def format_calls(calls: int) -> str:
    """Return a phrase such as "4 calls"."""
    return "1 call" if calls == 1 else f"{calls} calls"


def format_point_label(row: Row) -> str:
    """Return the row's code scale and guidance, as "λ = 0.5, γ = 2"."""
    return f"λ = {row.code_scale:g}, γ = {row.guidance:g}".replace(" = ", NON_BREAKING_EQUALS)


def format_tooltip(row: Row) -> list[str]:
    """Return the lines of the row's hover text."""
    metric = truncate_text(get_metric_name(row.metric))
    return [
        truncate_text(row.model),
        format_point_label(row),
        f"{metric} {format_number(row.score)} {format_error(row.score_error)}",
        f"recall {row.recall:.3f}, precision {row.precision:.3f}",
    ]


def format_setup(setup: MeasurementSetup) -> str:
    """Return how scores were measured, as "1,000 samples, seed 0, features dinov2"."""
    return ", ".join([f"{setup.count:,} samples", f"seed {setup.seed}", *setup.list_details()])


def truncate_text(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return the text on one line, with an ellipsis in the middle if it exceeds `max_length`."""
    line = " ".join(text.split())
    half = (max_length - 1) // 2
    return line if len(line) <= max_length else f"{line[:half]}…{line[-half:]}"
