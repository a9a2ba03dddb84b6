"""Show the progress of long work, such as packing and downloading, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LOG_LINES = 15


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances it by a given amount.

    If standard error is not a terminal, the description is printed once, and then a percentage every few seconds.
    """
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    bar = progress.Progress(
        *columns, progress.TaskProgressColumn(), progress.TimeRemainingColumn(), console=console, transient=True
    )
    task = bar.add_task(description, total=total)
    if console.is_terminal:
        with bar:
            yield lambda amount: bar.advance(task, amount)
        return
    console.print(description)
    done, last_printed_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_printed_at
        done += amount
        if total and time.monotonic() - last_printed_at > SECONDS_BETWEEN_LOG_LINES:
            console.print(f"{description}: {done / total:.0%}")
            last_printed_at = time.monotonic()

    yield advance
