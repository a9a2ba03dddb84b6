"""Turn the events of a round of jobs into its progress, lines for the log, and messages about what went wrong."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import fmean

from analysis.errors import pluralize
from orchestrator.console import Progress, format_duration, log, point_to_log, say, show_progress, warn
from orchestrator.lanes import messages
from orchestrator.lanes.jobs import Extract, Job, Train
from orchestrator.planning.plan import PlannedTrial
from orchestrator.store.run_files import describe_failure
from trainables.outcome import ExternalOutputs

Workload = tuple[object, ...]  # what largely decides how long a trial takes
# Each level of these is timed apart. Tuned values are not, since every candidate would need a timing run.
COSTLY_SETTINGS = ("batch_size", "max_epochs", "precision", "train_blocks", "images_per_case", "augment.crop")


class TimeLeft:
    """Estimates the time that a round still needs, from the durations of the jobs that have finished.

    `workloads` has each job's workload, by its id. Durations are averaged for each workload, because
    one's jobs can take a hundred times as long as another's.
    """

    def __init__(self, workloads: dict[str, Workload], n_lanes: int) -> None:
        self._workloads, self._n_lanes = workloads, n_lanes
        self._remaining = Counter(workloads.values())
        self._finished: dict[Workload, tuple[float, int]] = {}  # the seconds in all, and the number of jobs
        self._started: dict[str, float] = {}  # for each running job

    def start(self, job_id: str, now: float) -> None:
        self._started[job_id] = now

    def end(self, job_id: str, seconds: float | None) -> None:
        """Record the end of a job. `seconds` is None if it failed, since a failure is no guide to the duration."""
        self._started.pop(job_id, None)
        self._remaining[self._workloads[job_id]] -= 1
        if seconds is not None:
            total, count = self._finished.get(self._workloads[job_id], (0, 0))
            self._finished[self._workloads[job_id]] = total + seconds, count + 1

    def seconds(self, now: float) -> float | None:
        """Return the estimated seconds left, or None if no job has finished yet or none remains."""
        means = {workload: total / count for workload, (total, count) in self._finished.items()}
        if not means or not self._remaining.total():
            return None
        expected = dict.fromkeys(self._remaining, fmean(means.values())) | means
        total = sum(expected[workload] * count for workload, count in self._remaining.items())
        spent = sum(min(now - started, expected[self._workloads[job]]) for job, started in self._started.items())
        return (total - spent) / min(self._n_lanes, self._remaining.total())


class RoundProgress:
    """Follows one round. `trial_of` says, by job id, which trial each job is for."""

    def __init__(self, jobs: list[Job], trial_of: dict[str, PlannedTrial], n_lanes: int) -> None:
        self._jobs, self._n_ended, self._n_failed = {job.id: job for job in jobs}, 0, 0
        self._noun = "shard" if isinstance(jobs[0], Extract) else "trial"
        self._time_left = TimeLeft({job.id: workload_of(trial_of[job.id]) for job in jobs}, n_lanes)
        self._running: dict[str, str] = {}  # the title and the epoch, by job id
        self._last_notice = ""
        self._told: tuple[str | None, str] | None = None  # the group and the text of the latest trouble
        # Libraries print warnings too, to which nobody's attention need be drawn.
        self._awaits_printing = any(planned.trial.plugins for planned in trial_of.values())
        self._tracebacks: set[str] = set()  # those in the log

    def show(self, event: messages.Event | None = None) -> None:
        """Take in the event, if there is one, and show the round's progress."""
        if isinstance(event, messages.JobEvent):
            self._follow(self._jobs[event.job_id], event)
        elif isinstance(event, messages.Printed):
            log(f"{event.title} printed: {event.line}")
            if self._awaits_printing:
                point_to_log("What the trials print is")
            self._awaits_printing = False
        elif isinstance(event, messages.Notice) and event.text != self._last_notice:
            say(event.text)
            self._last_notice = event.text  # Several lanes often report the same problem, and it is shown once.
        summary = f"{self._n_ended:,} of {pluralize(len(self._jobs), self._noun)} ended"
        if self._n_failed:
            summary += f", {self._n_failed:,} failed"
        if (seconds := self._time_left.seconds(time.monotonic())) is not None:
            summary += f"; about {format_duration(seconds)} left"
        show_progress(Progress(self._n_ended, len(self._jobs), summary, list(self._running.values())))

    def _tell_once(self, job: Job, text: str, tell: Callable[[str], None]) -> None:
        """Show what befalls a whole group only for its first job. The log has it for the others."""
        (log if job.group_key and self._told == (job.group_key, text) else tell)(f"{job.title} {text}")
        self._told = job.group_key, text

    def _follow(self, job: Job, event: messages.JobEvent) -> None:
        match event:
            case messages.Started():
                self._told = None
                self._time_left.start(job.id, time.monotonic())
                self._running[job.id] = f"{job.title}: epoch 1" if isinstance(job, Train) else job.title
            case messages.EpochsEnded(epochs=[*_, last]) if isinstance(job, Train):
                epoch = min(last.number + 1, job.trial.recipe.max_epochs)
                self._running[job.id] = f"{job.title}: epoch {epoch}, last val_qwk {last.val_qwk:.3f}"
            case messages.Stalled(text=text):
                self._tell_once(job, text, warn)
            case messages.Requeued(reason=reason):
                del self._running[job.id]
                self._tell_once(job, f"will be tried again: {reason}", say)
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
            case messages.Failed(error=error, traceback=traceback):
                self._end(job, f"FAILED with {error}", None)
                if not self._tracebacks:
                    point_to_log("The tracebacks of failures are")
                if traceback not in self._tracebacks:
                    log(traceback.rstrip())
                self._tracebacks.add(traceback)

    def _end(self, job: Job, summary: str, seconds: float | None) -> None:
        """Log that a job has finished, or show that it has failed if `seconds` is None."""
        has_failed = seconds is None
        self._n_ended += 1
        self._n_failed += has_failed
        self._time_left.end(job.id, seconds)
        del self._running[job.id]
        # Shards come in hundreds, and usually all fail for one cause. So only the log lists those after the first.
        show = say if has_failed and (self._n_failed == 1 or not isinstance(job, Extract)) else log
        show(f"[{self._n_ended}/{len(self._jobs)}] {job.title}: {summary}")


def _warn_of_failures(results: ExternalOutputs, job: Job) -> None:
    errors = filter(None, map(describe_failure, results.values()))
    warn(*(f"{job.title} could not score an external set: {error}" for error in errors))


def workload_of(planned: PlannedTrial) -> Workload:
    row = planned.row
    levels = [(key, level) for key, level in row.levels.items() if key.endswith(COSTLY_SETTINGS)]
    return row.dataset, row.architecture, planned.trial.recipe.train_share, *levels
