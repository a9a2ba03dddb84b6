"""A round of tuning under Ray Tune, whose actors are reused from one candidate to the next."""

import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray import tune

from orchestrator.lanes.file_transfer import on_node
from orchestrator.lanes.messages import DIED, Ended, Event, Failed, Finished, Job, Layout, Notice, Requeued, Started
from orchestrator.lanes.worker import DriverInfo, Worker, WorkerFault
from trainables.trial import Trial

POLL_SECONDS = 0.1


class Mailbox:
    """Carries events from Tune's actors to the host. Outcomes are too large for Tune's own results."""

    def __init__(self, trials: list[Trial]) -> None:
        self._trials, self._unended = trials, {trial.id for trial in trials}
        self._last_fault: dict[str, WorkerFault] = {}  # of the trials that have begun
        self._events: list[Event] = []

    def begin(self, place: int) -> Trial | None:
        """None if it has ended: Tune tries again whatever it did not hear the end of."""
        if (trial := self._trials[place]).id not in self._unended:
            return None
        if trial.id in self._last_fault:
            self._events.append(Requeued(trial.id, self._last_fault[trial.id].reason))
        self._last_fault[trial.id] = WorkerFault(DIED, "")
        self._events.append(Started(trial.id))
        return trial

    def report(self, event: Event) -> None:
        if isinstance(event, Notice) or event.trial_id in self._unended:
            self._events.append(event)
        if isinstance(event, Finished | Failed):
            self._unended.discard(event.trial_id)

    def broke(self, trial_id: str, fault: WorkerFault) -> None:
        self._last_fault[trial_id] = fault

    def drain(self, is_over: bool) -> tuple[list[Event], int]:
        """The new events, and how many trials have not ended."""
        for trial_id in [each for each in self._last_fault if each in self._unended] if is_over else []:
            self.report(Failed(trial_id, *self._last_fault[trial_id][:2]))
        events, self._events = self._events, []
        return events, len(self._unended)


class Candidate(tune.Trainable):
    def setup(self, config: dict[str, Any], mailbox: Any = None, driver_info: Any = None) -> None:
        self._mailbox, self._worker = mailbox, Worker(driver_info, config["shape"], mailbox.report.remote)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # its process keeps torch, and the datasets

    def step(self) -> dict[str, Any]:
        if (trial := ray.get(self._mailbox.begin.remote(self.config["place"]))) is not None:
            if isinstance(result := self._worker.attempt(trial), WorkerFault):
                ray.get(self._mailbox.broke.remote(trial.id, result))
                raise RuntimeError(result.reason)  # Tune tries it again in a new process
            ray.get(self._mailbox.report.remote(result))
        return {"done": True}


def run_round(job: Job, layout: Layout, driver_info: DriverInfo, connection: Connection) -> Ended:
    mailbox = on_node(driver_info.driver_node)(Mailbox).remote([task.trial for task in job.tasks])
    shapes = [layout.shapes[task.request] for task in job.tasks]
    causes: list[str] = []
    trainable = tune.with_resources(
        tune.with_parameters(Candidate, mailbox=mailbox, driver_info=driver_info),
        lambda config: tune.PlacementGroupFactory([{"CPU": config["shape"][0], "GPU": config["shape"][1]}]),
    )
    tuner = tune.Tuner(
        trainable,
        param_space={
            "place": tune.grid_search(range(len(shapes))),
            "shape": tune.sample_from(lambda config: shapes[config["place"]]),
        },
        tune_config=tune.TuneConfig(
            reuse_actors=True, max_concurrent_trials=min(layout.most_lanes, sum(layout.room.values()))
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").absolute()),
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=job.attempts - 1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )

    def fit() -> None:
        try:
            causes.extend(map(str, tuner.fit().errors))
        except Exception:
            causes.append(traceback.format_exc())

    thread = threading.Thread(target=fit, daemon=True)
    thread.start()
    while not connection.poll(POLL_SECONDS):
        is_over = not thread.is_alive()
        events, n_left = ray.get(mailbox.drain.remote(is_over))
        for event in events:
            connection.send(event)
        if not n_left:
            break
        if is_over:
            return Ended(f"Ray Tune ended before its trials did: {causes[-1] if causes else 'it gave no reason'}")
    return Ended()
