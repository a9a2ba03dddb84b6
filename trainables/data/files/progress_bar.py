"""Progress of packing and downloading, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LOG_LINES = 15


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. Outside a terminal, long work prints a line now and then."""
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
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if total and time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES:
            console.print(f"{description}: {done / total:.0%}")
            last_line = time.monotonic()

    yield advance
