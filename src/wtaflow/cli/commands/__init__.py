"""The commands. Their signatures and docstrings are the flags and the help."""

from collections.abc import Callable

from wtaflow.cli.commands import demos, evaluation, sampling, training

COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__.strip("_").replace("_", "-"): command
    for command in (
        demos.demo,
        training.improve,
        sampling.sample,
        sampling.export,
        training.train,
        training.distill,
        evaluation.evaluate,
        evaluation.sweep,
        evaluation.report,
        evaluation.codes,
        sampling.import_,
        training.prepare,
        training.adapt,
        evaluation.diversity,
        sampling.push,
        demos.toy,
        demos.rebuild_assets,
    )
}
