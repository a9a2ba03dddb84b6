"""Show a sweep's progress on standard error, as a live display in a terminal and as plain lines in a log."""

import contextvars
import threading
import time
from collections import Counter, defaultdict
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from analysis.errors import abbreviate_list, pluralize
from analysis.stored.plan import StoredTrial
from orchestrator.console import console, format_duration, log, say, warn
from orchestrator.lanes import messages
from orchestrator.lanes.jobs import Extract, Job, Train
from orchestrator.planning.plan import PlannedTrial
from orchestrator.store.run_files import describe_failure
from trainables.outcome import ExternalOutputs

SECONDS_BETWEEN_LOG_LINES = 15
MAX_JOBS_IN_A_LINE = 8


class TimeLeft:
    """Estimates the time that a round still needs, from the durations of the jobs that have finished.

    `workloads` has each job's dataset and architecture, by its id. Durations are averaged for each workload, because
    one's jobs can take a hundred times as long as another's.
    """

    def __init__(self, workloads: dict[str, tuple[str, str]], n_lanes: int) -> None:
        self._workloads, self._n_lanes = workloads, n_lanes
        self._remaining = Counter(workloads.values())
        self._durations: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._started: dict[str, float] = {}  # for each running job

    def start(self, job_id: str, now: float) -> None:
        self._started[job_id] = now

    def end(self, job_id: str, seconds: float | None) -> None:
        """Record the end of a job. `seconds` is None if it failed, since a failure is no guide to the duration."""
        self._started.pop(job_id, None)
        self._remaining[self._workloads[job_id]] -= 1
        if seconds is not None:
            self._durations[self._workloads[job_id]].append(seconds)

    def seconds(self, now: float) -> float | None:
        """Return the estimated seconds left, or None if no job has finished yet or none remains."""
        means = {workload: fmean(times) for workload, times in self._durations.items()}
        if not means or not self._remaining.total():
            return None
        expected = {workload: means.get(workload, fmean(means.values())) for workload in self._remaining}
        total = sum(expected[workload] * count for workload, count in self._remaining.items())
        spent = sum(min(now - started, expected[self._workloads[job]]) for job, started in self._started.items())
        return (total - spent) / min(self._n_lanes, self._remaining.total())


class RoundProgress:
    """Shows one bar for a whole round, and one row for each job that is running. `trial_of` says whom each is for."""

    def __init__(self, jobs: list[Job], trial_of: dict[str, PlannedTrial], n_lanes: int) -> None:
        self._jobs, self._n_ended, self._n_failed = {job.id: job for job in jobs}, 0, 0
        self._noun = "shard" if isinstance(jobs[0], Extract) else "trial"
        self._time_left = TimeLeft({job.id: workload_of(trial_of[job.id].row) for job in jobs}, n_lanes)
        self._display = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._overall = self._display.add_task(f"starting {pluralize(n_lanes, 'worker')}", total=len(jobs))
        self._rows: dict[str, TaskID] = {}  # by job id
        self._running: dict[str, str] = {}  # the title and the epoch, by job id
        self._last_notice = ""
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

    def show(self, event: messages.JobEvent) -> None:
        job = self._jobs[event.job_id]
        match event:
            case messages.Started():
                self._time_left.start(job.id, time.monotonic())
                self._running[job.id] = f"{job.title}: epoch 1" if isinstance(job, Train) else job.title
                self._rows[job.id] = self._display.add_task(self._running[job.id], total=None)
            case messages.EpochsEnded(epochs=[*_, last]) if isinstance(job, Train):
                self._running[job.id] = f"{job.title}: epoch {min(last.number + 1, job.trial.recipe.max_epochs)}"
                text = f"{self._running[job.id]}, last val_qwk {last.val_qwk:.3f}"
                self._display.update(self._rows[job.id], description=text)
            case messages.Stalled(text=text):
                warn(f"{job.title} {text}")
            case messages.Requeued(reason=reason):
                self._remove_row(job)
                say(f"{job.title} will be tried again: {reason}")
            case messages.Finished(outcome=outcome):
                summary = f"{pluralize(len(outcome.epochs), 'epoch')} in {format_duration(outcome.seconds)}"
                if outcome.diverged_at is not None:
                    summary += f", diverged in epoch {outcome.diverged_at}"
                self._end(job, summary, outcome.seconds)
                _warn_of_failures(outcome.external, job)
            case messages.Scored(external=results, seconds=seconds):
                self._end(job, f"its kept weights were applied in {format_duration(seconds)}", seconds)
                _warn_of_failures(results, job)
            case messages.Computed(seconds=seconds):
                self._end(job, f"computed in {format_duration(seconds)}", seconds)
            case messages.Failed(error=error):
                self._end(job, f"FAILED with {error}", None)
        failed = f", {self._n_failed} failed" if self._n_failed else ""
        text = f"{self._n_ended} of {pluralize(len(self._jobs), self._noun)}{failed}{self._time_left_text()}"
        self._display.update(self._overall, completed=self._n_ended, description=text)

    def show_notice(self, text: str) -> None:
        if text != self._last_notice:  # Several lanes often report the same problem, and it is shown once.
            say(text)
        self._last_notice = text

    def _end(self, job: Job, summary: str, seconds: float | None) -> None:
        """Show that a job has finished, or that it has failed if `seconds` is None."""
        self._n_ended += 1
        self._n_failed += seconds is None
        self._time_left.end(job.id, seconds)
        self._remove_row(job)
        # Shards come in hundreds, and usually all fail for one cause. So only the log lists them, but for that cause.
        is_news = seconds is None and self._n_failed == 1
        is_shown = is_news if isinstance(job, Extract) else seconds is None or not console.is_terminal
        show = say if is_shown else log
        show(f"[{self._n_ended}/{len(self._jobs)}] {job.title}: {summary}{self._time_left_text()}")

    def _remove_row(self, job: Job) -> None:
        self._display.remove_task(self._rows.pop(job.id))
        del self._running[job.id]

    def _keep_logging(self) -> None:
        """Say every few seconds what is running, wherever the live display cannot be seen."""
        show = log if console.is_terminal else say
        while not self._has_ended.wait(SECONDS_BETWEEN_LOG_LINES):
            running = abbreviate_list(list(self._running.copy().values()), MAX_JOBS_IN_A_LINE, "; ")
            done = f" ({self._n_ended} of {pluralize(len(self._jobs), self._noun)} ended{self._time_left_text()})"
            show((f"Running {running}" if running else "Waiting for a worker") + done)

    def _time_left_text(self) -> str:
        seconds = self._time_left.seconds(time.monotonic())
        return "" if seconds is None else f"; about {format_duration(seconds)} left"


def _warn_of_failures(results: ExternalOutputs, job: Job) -> None:
    errors = filter(None, map(describe_failure, results.values()))
    warn(*(f"{job.title} could not score an external set: {error}" for error in errors))


def workload_of(trial: StoredTrial) -> tuple[str, str]:
    """Return the trial's dataset and architecture, which together largely decide how long an epoch takes."""
    return trial.dataset, trial.architecture
