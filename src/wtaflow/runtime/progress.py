"""A progress bar with the time left. Without a terminal, it prints a line periodically."""

import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from wtaflow.runtime.rank import is_main_process

LINE_INTERVAL_SECONDS = 30
Batch = TypeVar("Batch", bound=Sized)

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def show_progress(
    title: str, total: int, *, done: int = 0, quiet: bool = False, percent: bool = False
) -> Iterator[Callable[..., None]]:
    """Show a bar from `done` to `total`, and yield the function `advance(amount, status="")` that moves it.

    Nothing is shown if `quiet` is set, or by any process but the first.
    """
    quiet = quiet or not is_main_process()
    count_format = "{task.percentage:.0f}%" if percent else "{task.completed:.0f}/{task.total}"
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn(count_format),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=quiet or not (console.is_terminal or console.is_jupyter),
    )
    task_id = bar.add_task(title, total=total, completed=done, status="")
    task = bar.tasks[0]
    last_print_time = time.monotonic()

    def advance_bar(amount: int, status: str = "") -> None:
        nonlocal last_print_time
        bar.update(task_id, advance=amount, status=status or task.fields["status"])
        is_due = task.finished or time.monotonic() - last_print_time > LINE_INTERVAL_SECONDS
        if bar.disable and not quiet and is_due:
            last_print_time = time.monotonic()
            seconds, word = (task.elapsed, "taken") if task.finished else (task.time_remaining, "left")
            duration = "unknown time" if seconds is None else timedelta(seconds=round(seconds))
            count = count_format.format(task=task)
            console.print(f"{title} {count}, {duration} {word}  {task.fields['status']}")

    with bar:
        yield advance_bar


def track_batches(batches: Iterable[Batch], advance: Callable[[int], None]) -> Iterator[Batch]:
    """Yield `batches`, and call `advance` with each one's length after it has been consumed."""
    for batch in batches:
        yield batch
        advance(len(batch))
