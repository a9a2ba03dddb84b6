"""Show a sweep's progress on standard error, as a live display in a terminal and as plain lines in a log."""

import contextvars
import threading
import time
from collections import Counter, defaultdict
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from analysis.errors import abbreviate_list, pluralize
from analysis.results.stored_plan import StoredTrial
from orchestrator.console import console, format_duration, log, say
from orchestrator.planning.plan import PlannedTrial
from trainables.outcome import Epoch

SECONDS_BETWEEN_LOG_LINES = 15
MAX_TRIALS_IN_A_LINE = 8


class TimeLeft:
    """Estimates the time that a running sweep still needs, from the durations of the trials that have finished.

    Durations are averaged for each workload, which is a pair of dataset and architecture. One workload's trials can
    take a hundred times as long as another's.
    """

    def __init__(self, trials: list[StoredTrial], n_lanes: int) -> None:
        self._n_lanes = n_lanes
        self._remaining = Counter(workload_of(trial) for trial in trials)
        self._durations: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._running: dict[str, tuple[tuple[str, str], float]] = {}  # the workload and start time, by trial id

    def start(self, trial: StoredTrial, now: float) -> None:
        self._running[trial.trial_id] = workload_of(trial), now

    def end(self, trial: StoredTrial, seconds: float | None) -> None:
        """Record the end of a trial. `seconds` is None if it failed, since a failure is no guide to the duration."""
        self._running.pop(trial.trial_id, None)
        self._remaining[workload_of(trial)] -= 1
        if seconds is not None:
            self._durations[workload_of(trial)].append(seconds)

    def seconds(self, now: float) -> float | None:
        """Return the estimated seconds left, or None if no trial has finished yet or none remains."""
        means = {workload: fmean(times) for workload, times in self._durations.items()}
        if not means or not self._remaining.total():
            return None
        expected = {workload: means.get(workload, fmean(means.values())) for workload in self._remaining}
        total = sum(expected[workload] * count for workload, count in self._remaining.items())
        spent = sum(min(now - started, expected[workload]) for workload, started in self._running.values())
        return (total - spent) / min(self._n_lanes, self._remaining.total())


class SweepProgress:
    """Shows one bar for the whole list of trials, and one row for each trial that is training."""

    def __init__(self, trials: list[PlannedTrial], n_lanes: int) -> None:
        self._total, self._ended, self._failed = len(trials), 0, 0
        self._time_left = TimeLeft([trial.row for trial in trials], n_lanes)
        self._display = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._overall = self._display.add_task(f"starting {pluralize(n_lanes, 'worker')}", total=self._total)
        self._rows: dict[str, TaskID] = {}
        self._last_notice = ""
        self._current_epochs: dict[str, int] = {}  # by the title of each running trial
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        self._display.start()
        # The copied context tells the thread which log to write to.
        threading.Thread(target=contextvars.copy_context().run, args=(self._keep_logging,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if console.is_terminal:
            self._display.stop()

    def started(self, trial: PlannedTrial) -> None:
        self._time_left.start(trial.row, time.monotonic())
        self._rows[trial.id] = self._display.add_task(f"{trial.title}: epoch 1", total=None)
        self._current_epochs[trial.title] = 1
        self._refresh()

    def requeued(self, trial: PlannedTrial, reason: str) -> None:
        self._display.remove_task(self._rows.pop(trial.id))
        self._current_epochs.pop(trial.title, None)
        say(f"{trial.title} will be tried again: {reason}")

    def show_notice(self, text: str) -> None:
        if text != self._last_notice:  # Several lanes often report the same problem, and it is shown once.
            say(text)
        self._last_notice = text

    def epoch_ended(self, trial: PlannedTrial, epoch: Epoch) -> None:
        self._current_epochs[trial.title] = current = min(epoch.number + 1, trial.trial.recipe.max_epochs)
        text = f"{trial.title}: epoch {current}, last val_qwk {epoch.val_qwk:.3f}"
        self._display.update(self._rows[trial.id], description=text)
        self._refresh()

    def ended(self, trial: PlannedTrial, summary: str, seconds: float | None) -> None:
        """Show that a trial has finished, or that it has failed if `seconds` is None."""
        self._ended += 1
        if seconds is None:
            self._failed += 1
        self._time_left.end(trial.row, seconds)
        self._display.remove_task(self._rows.pop(trial.id))
        self._refresh()
        self._current_epochs.pop(trial.title, None)
        show = log if console.is_terminal and seconds is not None else say
        show(f"[{self._ended}/{self._total}] {trial.title}: {summary}{self._time_left_text()}")

    def _keep_logging(self) -> None:
        """Say every few seconds what is running, wherever the live display cannot be seen."""
        show = log if console.is_terminal else say
        while not self._has_ended.wait(SECONDS_BETWEEN_LOG_LINES):
            running = [f"{title}: epoch {epoch}" for title, epoch in self._current_epochs.copy().items()]
            show(
                f"Running {abbreviate_list(running, MAX_TRIALS_IN_A_LINE, '; ')}" if running else "Waiting for a worker"
            )

    def _time_left_text(self) -> str:
        seconds = self._time_left.seconds(time.monotonic())
        return "" if seconds is None else f"; about {format_duration(seconds)} left"

    def _refresh(self) -> None:
        failed = f", {self._failed} failed" if self._failed else ""
        text = f"{self._ended} of {pluralize(self._total, 'trial')}{failed}{self._time_left_text()}"
        self._display.update(self._overall, completed=self._ended, description=text)


def workload_of(trial: StoredTrial) -> tuple[str, str]:
    """Return the trial's dataset and architecture, which together largely decide how long an epoch takes."""
    return trial.dataset, trial.architecture
