"""The host's work in a round of tuning. Ray Tune runs it, and reuses its actors from one candidate to the next."""

import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray import tune

from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.messages import (
    WORKER_DIED,
    Ended,
    Event,
    Failed,
    Finished,
    Job,
    Layout,
    Notice,
    Requeued,
    Started,
    TrialEvent,
)
from orchestrator.lanes.relay import relay
from orchestrator.lanes.worker import DriverInfo, Worker, WorkerFault
from trainables.features.feature_set import Shard
from trainables.trial import Trial

SECONDS_FOR_TUNE_TO_END = 30


class Mailbox:
    """Carries events from Tune's actors to the host, because a trial's outcome is too large for Tune's own results."""

    def __init__(self, trials: list[Trial | Shard]) -> None:
        self._trials, self._pending_ids = trials, {trial.id for trial in trials}
        self._last_fault: dict[str, WorkerFault] = {}  # by trial id, for every trial that a worker has now
        self._events: list[Event] = []

    def begin(self, task_index: int) -> Trial | Shard | None:
        """Record the start of a trial and return it, or return None if it has already ended.

        A trial that has ended can be asked for again, because Tune retries it if its actor died before telling Tune.
        """
        if (trial := self._trials[task_index]).id not in self._pending_ids:
            return None
        # A worker that dies cannot report it, so this is the cause until the worker reports another.
        self._last_fault[trial.id] = WorkerFault(WORKER_DIED, "")
        self._events.append(Started(trial.id))
        return trial

    def report(self, event: TrialEvent | Notice) -> None:
        """Keep an event for the host, unless it is about a trial that has already ended."""
        if isinstance(event, Notice) or event.trial_id in self._pending_ids:
            self._events.append(event)
        if isinstance(event, Finished | Failed):
            self._pending_ids.discard(event.trial_id)

    def give_up(self, failure: Failed) -> bool:
        """Fail a trial that has stalled. Return False if it has ended meanwhile."""
        is_pending = failure.trial_id in self._pending_ids
        self.report(failure)
        return is_pending

    def record_fault(self, trial_id: str, fault: WorkerFault) -> None:
        self._last_fault[trial_id] = fault

    def worker_lost(self, task_index: int, is_retried: bool) -> None:
        """Say at once that a trial has lost its worker, so that its wait for another is not taken for a stall."""
        trial_id = self._trials[task_index].id
        if fault := self._last_fault.pop(trial_id, None):
            if is_retried:
                self.report(Requeued(trial_id, fault.reason))
            else:
                self.report(Failed(trial_id, fault.reason, fault.traceback))

    def poll(self) -> tuple[list[Event], int]:
        """Return the events since the last poll, and the number of trials that have not ended."""
        events, self._events = self._events, []
        return events, len(self._pending_ids)


class LostWorkers(tune.Callback):
    """Tells the mailbox of each worker that Tune has lost."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        ray.get(self._mailbox.worker_lost.remote(trial.config["task_index"], is_retried=True))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        ray.get(self._mailbox.worker_lost.remote(trial.config["task_index"], is_retried=False))


class CandidateTrainable(tune.Trainable):
    """The actor that Tune runs. It trains one whole candidate in a single step."""

    def setup(self, config: dict[str, Any], mailbox: Any = None, driver_info: Any = None) -> None:
        node = ray.get_runtime_context().get_node_id()
        self._mailbox, self._worker = (
            mailbox,
            Worker(driver_info, config["lane_resources"], mailbox.report.remote, node),
        )

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # This lets Tune reuse the process, which has already imported torch and loaded the datasets.

    def step(self) -> dict[str, Any]:
        if (trial := ray.get(self._mailbox.begin.remote(self.config["task_index"]))) is not None:
            if isinstance(result := self._worker.attempt(trial), WorkerFault):
                ray.get(self._mailbox.record_fault.remote(trial.id, result))
                raise RuntimeError(result.reason)  # The error makes Tune retry the trial in a new process.
            ray.get(self._mailbox.report.remote(result))
        return {"done": True}


def run_round(job: Job, layout: Layout, driver_info: DriverInfo, connection: Connection) -> Ended:
    """Train the job's tuning runs with Ray Tune, and send their events to the driver until all have ended."""
    mailbox = on_node(driver_info.driver_node)(Mailbox).remote([task.trial for task in job.tasks])
    task_resources = [layout.resources[task.request] for task in job.tasks]
    tune_errors: list[str] = []
    trainable = tune.with_resources(
        tune.with_parameters(CandidateTrainable, mailbox=mailbox, driver_info=driver_info),
        lambda config: tune.PlacementGroupFactory(
            [{"CPU": config["lane_resources"][0], "GPU": config["lane_resources"][1]}]
        ),
    )
    tuner = tune.Tuner(
        trainable,
        param_space={
            "task_index": tune.grid_search(range(len(task_resources))),
            "lane_resources": tune.sample_from(lambda config: task_resources[config["task_index"]]),
        },
        tune_config=tune.TuneConfig(
            reuse_actors=True, max_concurrent_trials=min(layout.max_lanes, sum(layout.capacity.values()))
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").absolute()),
            verbose=0,
            callbacks=[LostWorkers(mailbox)],
            failure_config=tune.FailureConfig(max_failures=job.max_attempts - 1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )

    def run_tuner() -> None:
        try:
            tune_errors.extend(map(str, tuner.fit().errors))
        except Exception:
            tune_errors.append(traceback.format_exc())

    def poll() -> tuple[list[Event], Ended | None]:
        tune_has_ended = not thread.is_alive()
        events, n_pending = ray.get(mailbox.poll.remote())
        if n_pending and tune_has_ended:
            reason = tune_errors[-1] if tune_errors else "it gave no reason"
            return events, Ended(f"Ray Tune ended before its trials did: {reason}")
        return events, None if n_pending else Ended()

    (thread := threading.Thread(target=run_tuner, daemon=True)).start()
    ended = relay(job, driver_info.location, mailbox, poll, connection)
    if not connection.poll():  # The driver is still there, and its next job needs the CPUs and GPUs of Tune's actors.
        thread.join(SECONDS_FOR_TUNE_TO_END)
    ray.kill(mailbox)  # Tune keeps a handle to it, so it would otherwise cost one process for every round.
    return ended
