"""Print progress and warnings on standard error. Results go to standard output instead, through `cli.printing`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from pathlib import Path

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Stage(Enum):
    """How far a driver has come. Programs decide by this, and the text of a phase is only for people."""

    PREPARING = "preparing"
    AT_WORK = "at work"  # Ray has accepted work, or trials are being copied from other sweeps.


PhaseListener = Callable[[str, Stage | None], None]

_log_file: ContextVar[Path | None] = ContextVar("log_file", default=None)
_phase_listeners: ContextVar[tuple[PhaseListener, ...]] = ContextVar("phase_listeners", default=())


def say(text: str) -> None:
    console.print(text)
    log(text)


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def log(text: str) -> None:
    """Add a line to the sweep's log, if one is being kept. A full disk is reported by whatever else meets it."""
    if path := _log_file.get():
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")


def begin_phase(text: str, stage: Stage | None = None) -> None:
    """Say what the driver does from now on. `ordsweep status` shows it too. Without `stage`, the stage stays."""
    say(text)
    for listener in _phase_listeners.get():
        listener(text, stage)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Add everything that the block says to this file, and any error with which it ends."""
    token = _log_file.set(path)
    try:
        yield
    except BaseException as error:
        log(f"Stopped by {type(error).__name__}: {error}".rstrip(": "))
        raise
    finally:
        _log_file.reset(token)


@contextmanager
def on_each_phase(listener: PhaseListener) -> Iterator[None]:
    token = _phase_listeners.set((*_phase_listeners.get(), listener))
    try:
        yield
    finally:
        _phase_listeners.reset(token)


def format_duration(seconds: float) -> str:
    """Format a duration in a unit that suits its length, such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
