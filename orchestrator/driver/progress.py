"""Progress on standard error: a live display in a terminal, and plain lines in a log."""

import time
from collections import Counter, defaultdict
from statistics import fmean
from types import TracebackType
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from analysis.errors import pluralize
from analysis.results.stored_plan import StoredTrial
from orchestrator.console import console, format_duration, say
from orchestrator.planning.plan import PlannedTrial
from trainables.outcome import Epoch


class TimeLeft:
    """Estimated per (dataset, architecture), since their trials can differ in length a hundredfold."""

    def __init__(self, trials: list[StoredTrial], lanes: int) -> None:
        self._lanes = lanes
        self._left = Counter(_kind(trial) for trial in trials)
        self._took: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._running: dict[str, tuple[tuple[str, str], float]] = {}

    def start(self, trial: StoredTrial, now: float) -> None:
        self._running[trial.trial_id] = _kind(trial), now

    def end(self, trial: StoredTrial, seconds: float | None) -> None:
        """`seconds` is None for a failure, which says nothing of how long a trial takes."""
        self._running.pop(trial.trial_id, None)
        self._left[_kind(trial)] -= 1
        if seconds is not None:
            self._took[_kind(trial)].append(seconds)

    def seconds(self, now: float) -> float | None:
        means = {kind: fmean(times) for kind, times in self._took.items()}
        if not means or not self._left.total():
            return None
        expected = {kind: means.get(kind, fmean(means.values())) for kind in self._left}
        work = sum(expected[kind] * count for kind, count in self._left.items())
        spent = sum(min(now - started, expected[kind]) for kind, started in self._running.values())
        return (work - spent) / min(self._lanes, self._left.total())


class SweepProgress:
    def __init__(self, trials: list[PlannedTrial], lanes: int) -> None:
        self._total, self._ended, self._failed = len(trials), 0, 0
        self._time_left = TimeLeft([trial.row for trial in trials], lanes)
        self._display = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._overall = self._display.add_task(f"starting {pluralize(lanes, 'worker')}", total=self._total)
        self._rows: dict[str, TaskID] = {}
        self._last_notice = ""

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if console.is_terminal:
            self._display.stop()

    def started(self, trial: PlannedTrial) -> None:
        self._time_left.start(trial.row, time.monotonic())
        self._rows[trial.id] = self._display.add_task(trial.title, total=None)
        self._refresh()

    def requeued(self, trial: PlannedTrial, reason: str) -> None:
        self._display.remove_task(self._rows.pop(trial.id))
        say(f"{trial.title} will be tried again: {reason}")

    def notice(self, text: str) -> None:
        if text != self._last_notice:  # every lane meets the same fault
            say(text)
        self._last_notice = text

    def epoch_ended(self, trial: PlannedTrial, epoch: Epoch) -> None:
        text = f"{trial.title}: epoch {epoch.number}, val_qwk {epoch.val_qwk:.3f}"
        self._display.update(self._rows[trial.id], description=text)
        self._refresh()

    def ended(self, trial: PlannedTrial, summary: str, seconds: float | None) -> None:
        self._ended += 1
        self._failed += seconds is None
        self._time_left.end(trial.row, seconds)
        self._display.remove_task(self._rows.pop(trial.id))
        self._refresh()
        if seconds is None or not console.is_terminal:
            say(f"[{self._ended}/{self._total}] {trial.title}: {summary}{self._estimate()}")

    def _estimate(self) -> str:
        seconds = self._time_left.seconds(time.monotonic())
        return "" if seconds is None else f"; about {format_duration(seconds)} left"

    def _refresh(self) -> None:
        failed = f", {self._failed} failed" if self._failed else ""
        text = f"{self._ended} of {pluralize(self._total, 'trial')}{failed}{self._estimate()}"
        self._display.update(self._overall, completed=self._ended, description=text)


def _kind(trial: StoredTrial) -> tuple[str, str]:
    return trial.dataset, trial.architecture
