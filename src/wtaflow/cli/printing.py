"""Results as tables in the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from wtaflow.sweeps.frontier import find_best_points, group_rows
from wtaflow.sweeps.rows import CONFIRMED, FD, PRETRAINED, Row

if TYPE_CHECKING:
    from wtaflow.evaluation.scoring import Scores
    from wtaflow.jobs.job import Improvement
    from wtaflow.sweeps.verdict import Result
    from wtaflow.training.planning import Plan


def print_best_points(rows: Sequence[Row], min_recall: float | None = None) -> None:
    """Print a sweep's best points, in a table for each setup. After a search, only confirmed ones count."""
    confirmed = [row for row in rows if row.stage == CONFIRMED]
    for setup, group in group_rows(confirmed or rows).items():
        lines = []
        for answer in find_best_points(group, min_recall):
            row = answer.row
            mark = "(short) " if answer.is_below_min_recall else ""
            score = _format_score(row.score, row.score_error)
            lines.append(
                (
                    answer.question,
                    row.model,
                    f"{row.code_scale:g}",
                    f"{row.guidance:g}",
                    score,
                    f"{row.precision:.3f}",
                    f"{mark}{row.recall:.3f}",
                )
            )
        _print_table(
            setup.format_title(),
            ("Best", "Model"),
            ("λ", "γ", _format_heading(row.metric), "Precision", "Recall"),
            lines,
        )


def print_improvement(result: "Improvement") -> None:
    """Print each model's score and settings, the verdicts, and how to use the winner."""
    findings = result.findings
    lines: list[tuple[str, ...]] = [
        _format_result(f"{name} (best)" if name == verdict.best else name, verdict.calls, entry)
        for verdict in findings.verdicts
        for name, entry in verdict.results.items()
    ]
    if many_step_result := findings.many_steps:
        lines.append(_format_result(PRETRAINED, many_step_result.settings["steps"], many_step_result))
    has_start_times = any(line[3] for line in lines)
    columns: tuple[str, ...] = ("Start", "λ", "γ", _format_heading(findings.metric))
    if not has_start_times:
        columns = columns[1:]
        lines = [line[:3] + line[4:] for line in lines]
    _print_table(None, ("Calls", "Model", "Solver"), columns, lines)
    for verdict in findings.verdicts:
        print(verdict.sentence(findings.metric))
    for note in findings.notes:
        print(note)
    print()
    for verdict in findings.verdicts:
        directory = result.report.parent / findings.get_model_directory_name(verdict)
        print(f"{directory} is the {verdict.best} model, with its settings for {verdict.calls} calls.")
    print(f"Open {result.report}")


def print_scores(scores: "Scores") -> None:
    """Print each metric with its standard error."""
    values = {"fd": scores.fd, "precision": scores.precision, "recall": scores.recall, **scores.more}
    values["metric_value_error"] = values.pop("metric_error", None)
    lines = [
        (
            scores.metric if name == "metric_value" else name,
            f"{value:.4f}",
            f"{values[f'{name}_error']:.4f}" if f"{name}_error" in values else "",
        )
        for name, value in values.items()
        if value is not None and not name.endswith("_error")
    ]
    _print_table(f"{scores.count:,} samples, {scores.space}", ("Metric",), ("Value", "Standard error"), lines)


def print_toy(metrics: Mapping[str, Mapping[str, float]]) -> None:
    """Print the toy experiment's metrics, with a line for each setting."""
    lines = [
        (name, f"{values['off_support']:.1%}", f"{values['minor_mode']:.1%}", f"{values['wasserstein']:.2f}")
        for name, values in metrics.items()
    ]
    _print_table(None, ("Setting",), ("Off support", "Minor mode (truth 25%)", "Wasserstein-1"), lines)


def print_plan(plan: "Plan") -> None:
    """Print a training run's settings and its estimated cost."""
    settings = [(name, str(value)) for name, value in vars(plan.recipe).items() if value not in (None, ())]
    _print_table(None, ("Setting",), ("Value",), settings)
    estimate = [
        ("examples in an epoch", f"{plan.examples:,}"),
        ("steps", f"{plan.steps:,}"),
        ("forward pass, F₀", f"{plan.plain_macs / 1e9:.3f} GMAC"),
        ("with codes, F₁", f"{plan.coded_macs / 1e9:.3f} GMAC"),
        ("whole run (Eq. 18)", f"{plan.flops:.3g} FLOP"),
        ("against plain training (Eq. 19)", f"{plan.cost_ratio:.3f}×"),
    ]
    if plan.share_of_pretraining is not None:
        estimate.append(("of the released model's pretraining (Eq. 20)", f"{plan.share_of_pretraining:.2%}"))
    _print_table(None, ("Estimate",), ("Value",), estimate)


def _format_result(name: str, calls: int, result: "Result") -> tuple[str, ...]:
    settings = result.settings
    start = f"{settings['first_time']:.3g}" if "first_time" in settings else ""
    scales = (f"{settings[key]:g}" for key in ("code_scale", "guidance"))
    return (str(calls), name, settings["solver"], start, *scales, _format_score(result.score, result.error))


def _format_heading(metric: str) -> str:
    return "FD" if metric == FD else metric


def _format_score(score: float, error: float) -> str:
    decimals = 2 if abs(score) >= 1 else 4
    return f"{score:.{decimals}f} ± {error:.{decimals}f}"


def _print_table(
    title: str | None,
    text_columns: Sequence[str],
    number_columns: Sequence[str],
    lines: Iterable[Sequence[str]],
) -> None:
    from rich import box, console, table  # Here, to keep it out of the time that --help takes.

    columns = [
        *map(table.Column, text_columns),
        *(table.Column(name, justify="right") for name in number_columns),
    ]
    rich_table = table.Table(
        *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for line in lines:
        rich_table.add_row(*line)
    console.Console(markup=False, emoji=False, highlight=False).print(rich_table)
