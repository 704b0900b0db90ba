"""verdict.json: which model is best at each number of network calls, and whether the gap is significant."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from wtaflow.errors import WtaflowError
from wtaflow.migrations.verdict import VERDICT_UPGRADES
from wtaflow.storage.records import RecordFormat
from wtaflow.sweeps.rows import FD, PRETRAINED

VERDICT_FILE = "verdict.json"
VERDICT_FORMAT = RecordFormat("wtaflow-verdict", VERDICT_UPGRADES)
CONTINUED = "continued"
POST_TRAINED = "post-trained"
DISTILLED = "distilled"
VARIANT_NAMES = (PRETRAINED, CONTINUED, POST_TRAINED, DISTILLED)
"""From the simplest model to the least simple. A tie goes to the earlier one."""
SIGNIFICANCE_Z_SCORE = 2
"""A gap is significant if it exceeds this many standard errors of the difference."""
MIN_MATCH_GAIN = 0.05
"""Below this `match_gain`, balanced competition trains on almost the same pairs as plain training."""


@dataclass(frozen=True)
class Result:
    """One model's score at its best sampling settings, measured on noise that the search did not use.

    Attributes:
        score: Lower is better.
        error: The score's standard error.
        settings: `steps`, `solver`, `code_scale`, `guidance` and the name of the `guide`.
        preview_id: Identifies the row of sweep.csv that holds this measurement.
    """

    score: float
    error: float
    settings: dict[str, Any]
    preview_id: str = ""

    def is_significantly_better(self, other: "Result") -> bool:
        """Return whether this score is significantly lower than that of `other`."""
        return other.score - self.score > SIGNIFICANCE_Z_SCORE * math.hypot(self.error, other.error)

    def format_score(self, metric: str) -> str:
        """Return the score with its metric and standard error, as "FD 3.8 ± 0.5"."""
        return f"{'FD' if metric == FD else metric} {self.score:.3g} ± {self.error:.2g}"


def select_simplest_best(results: Mapping[Any, Result]) -> Any:
    """Return the first key whose result is not significantly worse than any other."""
    return next(
        key
        for key, result in results.items()
        if not any(other.is_significantly_better(result) for other in results.values())
    )


@dataclass(frozen=True)
class Verdict:
    """The models' results at one number of network calls, by name and with the simplest first."""

    calls: int
    results: dict[str, Result]

    @property
    def best(self) -> str:
        """The name of the simplest model that is not significantly worse than any other."""
        return str(select_simplest_best(self.results))

    def sentence(self, metric: str) -> str:
        """Return the verdict in one sentence. `metric` is what the scores measure."""
        best = self.results[self.best]
        calls = "1 call" if self.calls == 1 else f"{self.calls} calls"
        others = {name: result for name, result in self.results.items() if name != self.best}
        other_scores = ", ".join(
            f"{name} {result.score:.3g}{'' if best.is_significantly_better(result) else ' (a tie)'}"
            for name, result in others.items()
        )
        finding = {
            PRETRAINED: "nothing helped, so keep the pretrained model",
            CONTINUED: "plain continued training is all that helped",
        }.get(self.best, f"the {self.best} model is best")
        if PRETRAINED in others and not best.is_significantly_better(others[PRETRAINED]):
            finding = f"the gaps are small, and the {self.best} model is the simplest that no other beats"
        return f"At {calls}, {finding}: {best.format_score(metric)}, against {other_scores}."


@dataclass(frozen=True)
class TrainingSummary:
    """A summary of one model's training.

    Attributes:
        match_gain: For balanced competition, the fraction by which the assignment reduced the squared
            distances from the candidates' predictions to the examples.
    """

    updates: int
    seconds: float
    learning_rate: float
    match_gain: float | None = None


@dataclass(frozen=True)
class Findings:
    """The contents of verdict.json.

    Attributes:
        metric: What the scores measure: "fd", "energy score", "energy distance" or the user's function.
        verdicts: One for each number of calls, from the fewest.
        training: How each model but the pretrained one was trained.
        many_steps: The pretrained model's result at the large step count in its `settings`.
    """

    metric: str
    verdicts: list[Verdict]
    training: dict[str, TrainingSummary]
    many_steps: Result | None = None

    @property
    def notes(self) -> list[str]:
        """Sentences that qualify the verdicts: the many-step score, and whether competition had no effect."""
        notes = []
        if many := self.many_steps:
            notes.append(
                f"For comparison, at {many.settings['steps']} calls the pretrained model scores "
                f"{many.format_score(self.metric)}."
            )
        gain = self.training[POST_TRAINED].match_gain if POST_TRAINED in self.training else None
        if gain is not None and gain < MIN_MATCH_GAIN:
            notes.append(
                f"Competition did nothing (match_gain {gain:.3f}), so post-training was close to "
                "plain training."
            )
        return notes

    @property
    def shipped(self) -> Verdict:
        """The verdict whose winner is the directory `model`: the lowest score, or a tie in fewer calls."""
        winners = {index: verdict.results[verdict.best] for index, verdict in enumerate(self.verdicts)}
        return self.verdicts[int(select_simplest_best(winners))]

    def get_model_directory_name(self, verdict: Verdict) -> str:
        """Return the name of the model directory, beside verdict.json, that holds this verdict's winner."""
        return "model" if verdict == self.shipped else f"model-{verdict.calls}-calls"

    def write_json(self, directory: Path) -> None:
        """Write verdict.json in `directory`."""
        verdicts = [
            {"calls": verdict.calls, "best": verdict.best, "model": self.get_model_directory_name(verdict)}
            | {"sentence": verdict.sentence(self.metric)}
            | {name: asdict(result) for name, result in verdict.results.items()}
            for verdict in self.verdicts
        ]
        training = {name: asdict(summary) for name, summary in self.training.items()}
        many_steps = self.many_steps and {
            "calls": self.many_steps.settings["steps"],
            **asdict(self.many_steps),
        }
        record = {"metric": self.metric, "verdicts": verdicts, "many_steps": many_steps, "notes": self.notes}
        VERDICT_FORMAT.write(directory / VERDICT_FILE, record | {"training": training})

    @classmethod
    def read_json(cls, directory: Path) -> "Findings | None":
        """Read the verdict.json in `directory`, or return None if wtaflow wrote none there."""
        if not VERDICT_FORMAT.is_format_of(path := directory / VERDICT_FILE):
            return None
        stored = VERDICT_FORMAT.read(path)
        try:
            verdicts = [
                Verdict(
                    entry["calls"], {name: Result(**entry[name]) for name in VARIANT_NAMES if name in entry}
                )
                for entry in stored["verdicts"]
            ]
            training = {name: TrainingSummary(**entry) for name, entry in stored["training"].items()}
            many = stored["many_steps"]
            many_steps = many and Result(**{name: value for name, value in many.items() if name != "calls"})
            return cls(stored["metric"], verdicts, training, many_steps)
        except (KeyError, TypeError) as error:
            raise WtaflowError(f"{path} has a missing or unknown entry: {error}") from error
